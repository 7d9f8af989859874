//! Addresses with their lengths, as the calls of sockets pass them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::system::{self, socklen_t};
use crate::abi::sockaddr_storage;
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref};

pub(super) fn unspecified(is_ipv6: bool) -> SocketAddr {
    let ip: IpAddr =
        if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    (ip, 0).into()
}

/// Of `sockaddr_in6` or `sockaddr_in`.
fn length_of(is_ipv6: bool) -> usize {
    if is_ipv6 { 28 } else { 16 }
}

/// `None` if it is null or has no family. An IPv4 address comes out as such, also if it was mapped.
pub(super) fn read(
    address: Ref<sockaddr_storage>,
    length: socklen_t,
    is_ipv6: bool,
) -> Result<Option<SocketAddr>> {
    let check_length =
        |least| Errno::INVALID.unless(length as usize >= least, "the address is too short");
    if address.is_null() {
        return Ok(None);
    }
    check_length(size_of::<u16>())?;
    // SAFETY: every socket address begins with its family.
    match (*unsafe { address.cast::<u16>() }.get()?).into() {
        system::AF_UNSPEC => return Ok(None),
        system::AF_INET => check_length(length_of(false))?,
        system::AF_INET6 if is_ipv6 => check_length(length_of(true))?,
        _ => return Err(Errno(libc::EAFNOSUPPORT).because("the address is of another family")),
    }
    Ok(address.optional_address()?.map(|address| match address.ip().to_canonical() {
        IpAddr::V4(ip) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }))
}

/// As a socket of this family names it.
pub(super) fn in_family(address: SocketAddr, is_ipv6: bool) -> SocketAddr {
    match address {
        SocketAddr::V4(it) if is_ipv6 => (it.ip().to_ipv6_mapped(), it.port()).into(),
        _ => address,
    }
}

/// Room for an address: as much as fits is written, and its whole length is reported.
#[derive(Clone, Copy)]
pub(super) struct Room(Out<u8>, Out<socklen_t>);

impl Room {
    pub(super) const NONE: Self = Self(Out::NULL, Out::NULL);

    /// # Safety
    /// Unless one of them is null, `length` must hold the count of bytes at `address`.
    pub(super) unsafe fn new(address: Out<u8>, length: Out<socklen_t>) -> Self {
        Self(address, length)
    }

    pub(super) fn put(self, address: SocketAddr) {
        // SAFETY: as the maker has promised.
        let Ok(room) = (unsafe { self.1.get_mut() }) else { return };
        let (storage, length) = (sockaddr_storage::from(address), length_of(address.is_ipv6()));
        // SAFETY: as the maker has promised. Programs pass null to learn the length alone.
        let _ = unsafe { Out::put_sized(self.0.cast(), 0, &storage, length.min(*room as usize)) };
        *room = length as socklen_t;
    }
}

pub(super) fn bind(udp: &UdpSocket, address: SocketAddr) -> Result<()> {
    let (storage, length) = (sockaddr_storage::from(address), length_of(address.is_ipv6()));
    // SAFETY: the storage holds an address of that length.
    let result =
        unsafe { system::bind(system::number(udp), (&raw const storage).cast(), length as _) };
    Errno::of_call(result).map(drop)
}
