//! The ways to the driver, and what all of them offer: ioctls, operations in flight and pinned
//! memory.

mod choice;
pub(crate) mod dispatcher;
#[cfg(windows)]
mod driver;
#[cfg(feature = "embedded")]
mod embedded;
#[cfg(all(test, feature = "embedded"))]
pub(crate) mod intercepted;
pub(crate) mod pages;
pub(crate) mod pending;
pub(crate) mod ring_memory;
pub(crate) mod session;
#[cfg(all(feature = "system", target_os = "linux"))]
mod system;

use std::fmt;
use std::ptr::NonNull;
use std::time::Instant;

use winverbs_abi::{Handle, Status};

pub(crate) use crate::error::Failure;
pub(crate) use choice::{Choice, open, open_kind, open_software};

/// What serves a provider: the software adapter in one of two places, or the machine's own devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostKind {
    /// Inside this process, on UDP sockets.
    Embedded,
    /// In the Windows kernel, as `winverbs.sys`.
    Driver,
    /// The RDMA devices of a Linux machine, through its `libibverbs` and `librdmacm`.
    System,
}

impl fmt::Display for HostKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Embedded => "embedded",
            Self::Driver => "driver",
            Self::System => "system",
        })
    }
}

/// An open handle to the driver.
pub(crate) trait Host: Send + Sync {
    fn kind(&self) -> HostKind;

    /// An ioctl that never pends. Returns the length of its output.
    fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Failure>;

    /// # Safety
    /// If the ioctl locks pages, they must stay mapped with their rights until it completes.
    unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        output_capacity: usize,
    ) -> Result<Box<dyn Overlapped>, Status>;

    /// The way to have the driver look at the rings of a queue pair, if the host has rings.
    fn doorbell(&self, _qp: Handle) -> Result<Doorbell, Status> {
        Err(Status::UNSUPPORTED)
    }

    /// The devices whose queues are used directly, in place of rings.
    #[cfg(all(feature = "system", target_os = "linux"))]
    fn system(&self) -> Option<&winverbs_system::System> {
        None
    }

    /// Lends this thread to the driver for a moment, if the host can use it.
    fn progress(&self, _will_poll_again: bool) {}

    /// This thread is about to sleep.
    fn stop_polling(&self) {}

    fn has_lost_descriptors(&self) -> bool {
        false
    }

    /// Tells whether this host injects faults.
    #[cfg(feature = "embedded")]
    fn set_faults(&self, _: winverbs_embedded::faults::Plan) -> bool {
        false
    }

    #[cfg(feature = "embedded")]
    fn injected_faults(&self) -> u64 {
        0
    }

    /// A region's remote address and its memory must be equal modulo this.
    fn address_modulus(&self) -> usize {
        1
    }

    /// Zeroed memory that the driver can share, aligned for a ring. `bytes` is not 0.
    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>>;

    /// # Safety
    /// The arguments must be those of one `allocate`, and nothing may use the memory again.
    unsafe fn free(&self, start: NonNull<u8>, bytes: usize);
}

pub(crate) type Doorbell = Box<dyn Fn() -> Result<(), Status> + Send + Sync>;

pub(crate) type Callback = Box<dyn FnOnce(Status) + Send>;

/// An ioctl in flight. It owns its buffers, so dropping or leaking it is safe at any time.
pub(crate) trait Overlapped: Send + Sync {
    /// Makes no system call.
    fn status(&self) -> Status;

    /// What the host can add to a failure's status.
    fn detail(&self) -> Option<Box<str>> {
        None
    }

    fn read_output(&self, into: &mut [u8]);

    fn cancel(&self);

    /// Until it completes, or until the deadline.
    fn sleep(&self, deadline: Option<Instant>);

    /// Calls `callback` once it has completed, on any thread. `callback` must not call the driver,
    /// so it must own no object of the library's either.
    fn on_completion(&self, callback: Callback);
}
