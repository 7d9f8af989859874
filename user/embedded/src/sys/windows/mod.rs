mod event;
mod faults;
mod inbox;
mod interfaces;
mod memory;
mod outside_port;
mod poller;
mod process;
mod raw;
mod shared;
mod stream;
mod udp;
mod undelivered;
mod user;
mod wine;

use std::io;

use std::sync::LazyLock;
use std::time::Instant;

use windows_sys::Win32::Networking::WinSock::{
    SOCKET_ERROR, WSA_NOT_ENOUGH_MEMORY, WSAEMFILE, WSAENOBUFS,
};

pub(crate) use faults::{ThreadFence, UnmapReports, catch_faults};
pub(crate) use inbox::Inbox;
pub(crate) use interfaces::interfaces;
pub(crate) use memory::is_accessible;
pub(crate) use poller::Poller;
pub(crate) use process::{Thread, prefer_prompt_wake_ups, set_process_hooks, spawn};
pub(crate) use shared::{Marker, MarkerProbe, MemoryHandle, SharedMemory};
pub(crate) use stream::{Listener, Stream, Wakeup, Watched, wait_for_any};
pub(crate) use udp::Udp;
pub(super) use udp::{SEGMENT_OPTION, SegmentBytes, set_fields};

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
