mod inbox;
mod interfaces;
mod memory;
mod poller;
mod private;
mod process;
mod shared;
mod stream;
mod udp;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

pub(crate) use inbox::Inbox;
pub(crate) use interfaces::interfaces;
pub(crate) use memory::is_accessible;
pub(crate) use poller::Poller;
pub(crate) use process::{prefer_prompt_wake_ups, set_process_hooks, spawn};
pub(crate) use shared::{MemoryHandle, SharedMemory};
pub(crate) use stream::{AcceptsMemory, Listener, Stream, Wakeup, Watched, wait_for_any};
pub(crate) use udp::Udp;

pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// The monotonic clock. `std` takes as long again to convert and subtract.
#[inline]
pub(crate) fn nanoseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to one time.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Turns a system call's -1 into its error.
fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `result` must be a descriptor that nobody owns, or the -1 of a call that has just failed.
unsafe fn owned(result: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the caller makes the same promise.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// # Safety
/// `address` must point to a whole socket address of the family that it states.
unsafe fn socket_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: every socket address begins with its family.
    match i32::from(unsafe { address.cast::<libc::sa_family_t>().read_unaligned() }) {
        libc::AF_INET => {
            // SAFETY: the caller promises a whole address of this family.
            let v4 = unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() };
            let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
            Some((ip, u16::from_be(v4.sin_port)).into())
        }
        libc::AF_INET6 => {
            // SAFETY: as above.
            let v6 = unsafe { address.cast::<libc::sockaddr_in6>().read_unaligned() };
            let (ip, port) = (Ipv6Addr::from(v6.sin6_addr.s6_addr), u16::from_be(v6.sin6_port));
            Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
        }
        _ => None,
    }
}
