//! Socket addresses, and `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::net::{SocketAddr, SocketAddrV6};

use crate::abi::*;
use crate::call::guard;
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref};
use crate::sys;

/// `sockaddr_in` and `sockaddr_in6`, which are the same on both systems but for the family.
#[repr(C)]
struct V4 {
    family: u16,
    port: [u8; 2],
    address: [u8; 4],
    zeros: [u8; 8],
}

#[repr(C)]
struct V6 {
    family: u16,
    port: [u8; 2],
    flow: [u8; 4],
    address: [u8; 16],
    scope: [u8; 4],
}

const FAMILIES: [u16; 2] = [sys::AF_INET as _, sys::AF_INET6 as _];

impl Ref<sockaddr_storage> {
    /// `None` if it is null or has no family. Reads no more than the family needs.
    pub(crate) fn optional_address(self) -> Result<Option<SocketAddr>> {
        // SAFETY: every socket address begins with its family.
        let family = unsafe { self.cast::<u16>() }.optional();
        Ok(Some(match family.copied() {
            None | Some(0) => return Ok(None),
            Some(family) if family == FAMILIES[0] => {
                // SAFETY: the family says so.
                let V4 { port, address, .. } = *unsafe { self.cast() }.get()?;
                (address, u16::from_be_bytes(port)).into()
            }
            Some(family) if family == FAMILIES[1] => {
                // SAFETY: the family says so.
                let V6 { port, address, scope, .. } = *unsafe { self.cast() }.get()?;
                SocketAddrV6::new(
                    address.into(),
                    u16::from_be_bytes(port),
                    0,
                    u32::from_ne_bytes(scope),
                )
                .into()
            }
            _ => return Err(Errno(libc::EAFNOSUPPORT).because("an address is IPv4 or IPv6")),
        }))
    }

    pub(super) fn address(self) -> Result<SocketAddr> {
        self.optional_address()?.ok_or(Errno::INVALID)
    }
}

impl From<SocketAddr> for sockaddr_storage {
    fn from(address: SocketAddr) -> Self {
        let (mut storage, port) = (Self::default(), address.port().to_be_bytes());
        let place = &raw mut storage;
        match address {
            SocketAddr::V4(it) => {
                let v4 = V4 { family: FAMILIES[0], port, address: it.ip().octets(), zeros: [0; _] };
                // SAFETY: the storage is larger, and aligned for anything.
                unsafe { place.cast::<V4>().write(v4) };
            }
            SocketAddr::V6(it) => {
                let (address, scope) = (it.ip().octets(), it.scope_id().to_ne_bytes());
                let v6 = V6 { family: FAMILIES[1], port, flow: [0; _], address, scope };
                // SAFETY: as above.
                unsafe { place.cast::<V6>().write(v6) };
            }
        }
        storage
    }
}

impl sockaddr_storage {
    /// In network order, as C wants it.
    pub(super) fn port(&self) -> u16 {
        // SAFETY: it outlives the pointer.
        unsafe { Ref::new(self) }.address().map_or(0, |address| address.port().to_be())
    }
}

/// The first address of a name and a service, or else an `EAI_` code.
///
/// # Safety
/// Each text must be null or end in a zero.
unsafe fn look_up(
    node: Ref<c_char>,
    service: Ref<c_char>,
    hints: &rdma_addrinfo,
) -> std::result::Result<SocketAddr, c_int> {
    // SAFETY: each field is a number or a pointer.
    let mut wanted: sys::AddressInfo = unsafe { std::mem::zeroed() };
    for (ours, theirs) in [(RAI_PASSIVE, sys::AI_PASSIVE), (RAI_NUMERICHOST, sys::AI_NUMERICHOST)] {
        wanted.ai_flags |= if hints.ai_flags & ours != 0 { theirs as c_int } else { 0 };
    }
    (wanted.ai_family, wanted.ai_socktype) = (hints.ai_family, sys::SOCK_STREAM);
    let mut found = std::ptr::null_mut();
    // SAFETY: as the caller promises. Success gives a list with an address, which is ours to free.
    unsafe {
        let code = sys::getaddrinfo(node.as_ptr(), service.as_ptr(), &wanted, &mut found);
        if code != 0 {
            return Err(code);
        }
        let address = Ref::<sockaddr_storage>::new((*found).ai_addr.cast()).address();
        sys::freeaddrinfo(found);
        address.map_err(Errno::set).map_err(|_| -1)
    }
}

/// With `malloc`, as some programs add parts of their own before `rdma_freeaddrinfo`.
fn allocate<T>(value: T) -> Result<Ref<T>> {
    // SAFETY: `malloc` aligns for anything, and the memory stays until C frees it.
    unsafe {
        let place =
            std::ptr::NonNull::new(libc::malloc(size_of::<T>())).ok_or(Errno(libc::ENOMEM))?;
        place.cast().write(value);
        Ok(Ref::new(place.as_ptr().cast()))
    }
}

fn describe(hints: &rdma_addrinfo, found: Option<SocketAddr>) -> Result<Ref<rdma_addrinfo>> {
    let is_passive = hints.ai_flags & RAI_PASSIVE != 0;
    let side = |is_named: bool, given: Ref<sockaddr_storage>, length: u32| match found
        .filter(|_| is_named)
    {
        None if length != 0 => given.optional_address(),
        found => Ok(found),
    };
    let source = side(is_passive, hints.ai_src_addr, hints.ai_src_len)?;
    let destination = side(!is_passive, hints.ai_dst_addr, hints.ai_dst_len)?;
    let copy = |address: Option<SocketAddr>| match address {
        None => Ok((0, Ref::NULL)),
        Some(it) => {
            let length = if it.is_ipv4() { size_of::<V4>() } else { size_of::<V6>() };
            allocate(it.into()).map(|place| (length as u32, place))
        }
    };
    let ((ai_src_len, ai_src_addr), (ai_dst_len, ai_dst_addr)) =
        (copy(source)?, copy(destination)?);
    let is_datagram = hints.ai_qp_type == IBV_QPT_UD || hints.ai_port_space == RDMA_PS_UDP;
    let (qp_type, space) =
        if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    let family_of = |address: SocketAddr| FAMILIES[usize::from(address.is_ipv6())].into();
    allocate(rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: destination.or(source).map_or(hints.ai_family, family_of),
        ai_qp_type: if hints.ai_qp_type == 0 { qp_type } else { hints.ai_qp_type },
        ai_port_space: if hints.ai_port_space == 0 { space } else { hints.ai_port_space },
        ai_src_len,
        ai_src_addr,
        ai_dst_len,
        ai_dst_addr,
        ..<_>::default()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_getaddrinfo(
    node: Ref<c_char>,
    service: Ref<c_char>,
    hints: Ref<rdma_addrinfo>,
    out: Out<Ref<rdma_addrinfo>>,
) -> c_int {
    let code = guard(|| {
        let (is_named, out) = (!node.is_null() || !service.is_null(), out.check()?);
        Errno::INVALID.unless(is_named || !hints.is_null(), "there is nothing to look up")?;
        let hints = hints.optional().copied().unwrap_or_default();
        // SAFETY: C's texts end in a zero.
        match is_named.then(|| unsafe { look_up(node, service, &hints) }).transpose() {
            Ok(found) => out.put(describe(&hints, found)?).map(|()| 0),
            Err(code) => Ok(code),
        }
    });
    code.map_err(Errno::set).unwrap_or(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_freeaddrinfo(mut list: Ref<rdma_addrinfo>) {
    while let Some(&info) = list.optional() {
        let addresses = [info.ai_src_addr, info.ai_dst_addr].map(|it| it.as_ptr().cast::<()>());
        let names = [info.ai_src_canonname, info.ai_dst_canonname].map(|it| it.as_ptr().cast());
        let parts = addresses.into_iter().chain(names).chain([list.as_ptr().cast()]);
        for part in parts.map(|part| part.cast_mut().cast()).chain([info.ai_route, info.ai_connect])
        {
            // SAFETY: each is null or from `malloc`, and C is done with it.
            unsafe { libc::free(part) };
        }
        list = info.ai_next;
    }
}
