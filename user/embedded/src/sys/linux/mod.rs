mod faults;
mod inbox;
mod interfaces;
mod marker;
mod memory;
mod outside_port;
mod poller;
mod private;
mod process;
mod shared;
mod stream;
mod udp;
mod unmaps;

use std::io;

use rustix::time::{ClockId, clock_gettime};

pub(crate) use faults::catch_faults;
pub(crate) use inbox::Inbox;
pub(crate) use interfaces::interfaces;
pub(crate) use marker::{Marker, MarkerProbe};
pub(crate) use memory::is_accessible;
pub(crate) use poller::{Poller, Wakeup};
pub(crate) use process::{Thread, prefer_prompt_wake_ups, set_process_hooks, spawn};
pub(crate) use shared::{MemoryHandle, SharedMemory};
pub(crate) use stream::{Listener, Stream, Watched, wait_for_any};
pub(crate) use udp::Udp;
pub(super) use udp::{SEGMENT_OPTION, SegmentBytes, set_fields};
pub(crate) use unmaps::{ThreadFence, UnmapReports};

pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// The monotonic clock. `std` takes as long again to convert and subtract.
#[inline]
pub(crate) fn nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Turns a system call's -1 into its error.
fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}
