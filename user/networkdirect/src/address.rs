//! Socket addresses, to and from the program.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use socket2::{SockAddr, SockAddrStorage};
use windows_sys::Win32::Networking::WinSock::{SOCKADDR_STORAGE, SOCKET_ADDRESS};
use winverbs::Device;

use crate::call::{exchange_size, put_bytes};
use crate::spi::{SOCKADDR, SOCKET_ADDRESS_LIST};
use crate::status::{Result, Status, require};

/// A device has one.
pub(crate) const PORT: u8 = 1;

/// The device's own, with port 0.
pub(crate) fn addresses_of(device: &Device) -> Result<Vec<SocketAddr>> {
    let with_scope = |ip| match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, 0, 0, device.interface_index()).into()
        }
        _ => SocketAddr::new(ip, 0),
    };
    Ok(device.gids(PORT)?.into_iter().flatten().map(with_scope).collect())
}

pub(crate) fn has_address(device: &Device, address: SocketAddr) -> Result<bool> {
    let is_elsewhere = matches!(address, SocketAddr::V6(it)
        if it.ip().is_unicast_link_local() && ![0, device.interface_index()].contains(&it.scope_id()));
    Ok(!is_elsewhere && device.gids(PORT)?.contains(&Some(address.ip().to_canonical())))
}

/// # Safety
/// `address` must be null or `size` bytes long.
pub(crate) unsafe fn read(address: *const SOCKADDR, size: u32) -> Result<SocketAddr> {
    require(!address.is_null(), Status::INVALID_ADDRESS)?;
    let mut storage = SockAddrStorage::zeroed();
    let size = size.min(storage.size_of() as u32);
    // SAFETY: both have that many bytes. `as_socket` reads the family first, and the rest is zeros.
    let given = unsafe {
        let place = std::ptr::from_mut(storage.view_as::<SOCKADDR_STORAGE>());
        place.cast::<u8>().copy_from_nonoverlapping(address.cast(), size as usize);
        SockAddr::new(storage, size as _)
    };
    let is_whole = |address: &SocketAddr| SockAddr::from(*address).len() <= given.len();
    given.as_socket().filter(is_whole).ok_or(Status::INVALID_ADDRESS)
}

fn bytes_of(address: &SockAddr) -> &[u8] {
    // SAFETY: that many bytes of it are set.
    unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.len() as usize) }
}

/// # Safety
/// As for [`put_bytes`].
pub(crate) unsafe fn write(buffer: *mut SOCKADDR, size: *mut u32, address: SocketAddr) -> Result {
    // SAFETY: the caller makes the same promise.
    unsafe { put_bytes(buffer.cast(), size, bytes_of(&address.into())) }
}

/// The addresses follow the entries that point to them.
///
/// # Safety
/// As for [`put_bytes`].
pub(crate) unsafe fn write_list(
    list: *mut SOCKET_ADDRESS_LIST,
    size: *mut u32,
    addresses: Vec<SocketAddr>,
) -> Result {
    let addresses: Vec<_> = addresses.into_iter().map(SockAddr::from).collect();
    let first_entry = std::mem::offset_of!(SOCKET_ADDRESS_LIST, Address);
    let mut next = first_entry + addresses.len() * size_of::<SOCKET_ADDRESS>();
    let needed = next + addresses.iter().map(|address| bytes_of(address).len()).sum::<usize>();
    // SAFETY: as the caller promises.
    require(needed <= unsafe { exchange_size(list, size, needed) }?, Status::BUFFER_OVERFLOW)?;
    // SAFETY: the list starts with its count.
    unsafe { list.cast::<i32>().write_unaligned(addresses.len() as i32) };
    for (index, bytes) in addresses.iter().map(bytes_of).enumerate() {
        // SAFETY: `needed` covers this entry and its address.
        unsafe {
            let place = list.cast::<u8>().add(next);
            place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            let entry =
                SOCKET_ADDRESS { lpSockaddr: place.cast(), iSockaddrLength: bytes.len() as i32 };
            list.byte_add(first_entry).cast::<SOCKET_ADDRESS>().add(index).write_unaligned(entry);
        }
        next += bytes.len();
    }
    Ok(())
}
