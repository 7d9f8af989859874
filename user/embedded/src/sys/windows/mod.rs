mod event;
mod inbox;
mod interfaces;
mod memory;
mod poller;
mod process;
mod shared;
mod stream;
mod udp;
mod undelivered;
mod wine;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::LazyLock;
use std::time::Instant;

use windows_sys::Win32::Networking::WinSock::{
    AF_INET, AF_INET6, SOCKADDR, SOCKADDR_IN, SOCKADDR_IN6, SOCKET_ERROR, WSA_NOT_ENOUGH_MEMORY,
    WSAEMFILE, WSAENOBUFS,
};

pub(crate) use inbox::Inbox;
pub(crate) use interfaces::interfaces;
pub(crate) use memory::is_accessible;
pub(crate) use poller::Poller;
pub(crate) use process::{prefer_prompt_wake_ups, set_process_hooks, spawn};
pub(crate) use shared::{AcceptsMemory, MemoryHandle, SharedMemory};
pub(crate) use stream::{Listener, Stream, Wakeup, Watched, wait_for_any};
pub(crate) use udp::Udp;

pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(WSAEMFILE | WSAENOBUFS | WSA_NOT_ENOUGH_MEMORY))
}

/// The monotonic clock.
#[inline]
pub(crate) fn nanoseconds() -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as u64
}

/// Turns a Winsock call's failure into its error.
fn checked(result: i32) -> io::Result<()> {
    if result == SOCKET_ERROR { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// `address` must point to a whole socket address of the family that it states.
unsafe fn socket_address(address: *const SOCKADDR) -> Option<SocketAddr> {
    // SAFETY: the caller promises a whole address, and its unions hold only integers.
    unsafe {
        match (*address).sa_family {
            AF_INET => {
                let v4 = address.cast::<SOCKADDR_IN>().read_unaligned();
                let ip = Ipv4Addr::from(v4.sin_addr.S_un.S_addr.to_ne_bytes());
                Some((ip, u16::from_be(v4.sin_port)).into())
            }
            AF_INET6 => {
                let v6 = address.cast::<SOCKADDR_IN6>().read_unaligned();
                let (ip, port) = (Ipv6Addr::from(v6.sin6_addr.u.Byte), u16::from_be(v6.sin6_port));
                Some(match ip.to_ipv4_mapped() {
                    Some(ip) => (ip, port).into(),
                    None => SocketAddrV6::new(ip, port, 0, v6.Anonymous.sin6_scope_id).into(),
                })
            }
            _ => None,
        }
    }
}
