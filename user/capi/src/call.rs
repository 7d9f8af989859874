//! The way in from C, and rdma-core's three ways of reporting a failure.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use winverbs::log::{self, Level};
use winverbs::{ErrorKind, PostError};
use winverbs_abi::Status;

use crate::pointer::Ref;
use crate::sys;

pub(crate) type Result<T> = std::result::Result<T, Errno>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

impl Errno {
    pub(crate) const INVALID: Self = Self(libc::EINVAL);
    pub(crate) const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);
    pub(crate) const BUSY: Self = Self(libc::EBUSY);

    /// Logs the cause, which a number cannot carry.
    #[cold]
    pub(crate) fn because(self, cause: &str) -> Self {
        log::write(Level::Info, format_args!("{cause}"));
        self
    }

    /// Fails with this unless `holds`.
    #[inline]
    pub(crate) fn unless(self, holds: bool, cause: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.because(cause)) }
    }

    pub(crate) fn set(self) -> c_int {
        sys::set_errno(self.0);
        self.0
    }
}

impl From<&winverbs::Error> for Errno {
    fn from(error: &winverbs::Error) -> Self {
        Self(match (error.ntstatus().map(Status), error.kind()) {
            (Some(Status::ACCESS_VIOLATION), _) => libc::EFAULT,
            (Some(Status::OBJECT_LIMIT | Status::MULTICAST_LIMIT), _) => libc::ENOMEM,
            (Some(Status::NO_SUCH_DEVICE), _) => libc::ENODEV,
            (Some(Status::NETWORK_UNREACHABLE), _) => libc::ENETUNREACH,
            (_, ErrorKind::InvalidInput | ErrorKind::InvalidState) => libc::EINVAL,
            (_, ErrorKind::NotFound | ErrorKind::LimitExceeded) => libc::EINVAL,
            (_, ErrorKind::QueueFull | ErrorKind::OutOfResources) => libc::ENOMEM,
            (_, ErrorKind::AddressInUse) => libc::EADDRINUSE,
            (_, ErrorKind::AddressNotAvailable) => libc::EADDRNOTAVAIL,
            (_, ErrorKind::Unreachable) => libc::EHOSTUNREACH,
            (_, ErrorKind::Refused) => libc::ECONNREFUSED,
            (_, ErrorKind::TimedOut) => libc::ETIMEDOUT,
            (_, ErrorKind::Cancelled) => libc::ECANCELED,
            (_, ErrorKind::DeviceRemoved | ErrorKind::Unavailable) => libc::ENODEV,
            (_, ErrorKind::Overrun) => libc::EOVERFLOW,
            (_, ErrorKind::PermissionDenied) => libc::EPERM,
            _ => libc::EIO,
        })
    }
}

impl From<winverbs::Error> for Errno {
    fn from(error: winverbs::Error) -> Self {
        (&error).into()
    }
}

impl<Work> From<PostError<Work>> for Errno {
    fn from(refused: PostError<Work>) -> Self {
        refused.error().into()
    }
}

/// A panic becomes `EIO`. The thread cannot be cancelled meanwhile, as the library makes system
/// calls where a card's makes none, and holds locks across them.
#[inline]
pub(crate) fn guard<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    sys::without_cancellation(|| {
        catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno(libc::EIO)))
    })
}

pub(crate) fn or_null<T>(call: impl FnOnce() -> Result<Ref<T>>) -> Ref<T> {
    guard(call).map_err(Errno::set).unwrap_or(Ref::NULL)
}

#[inline]
pub(crate) fn or_errno(call: impl FnOnce() -> Result<()>) -> c_int {
    guard(call).map_or_else(Errno::set, |()| 0)
}

pub(crate) fn or_minus_one(call: impl FnOnce() -> Result<()>) -> c_int {
    minus_one_if(guard(call))
}

pub(crate) fn minus_one_if(result: Result<()>) -> c_int {
    result.map_err(Errno::set).map_or(-1, |()| 0)
}

/// Repeats `take` until it has something, and waits as a `read` of the descriptor would.
///
/// Call this outside [`guard`], and own nothing meanwhile: a thread that is cancelled in the wait
/// skips our destructors, and `catch_unwind` would abort the process.
pub(crate) fn wait_on<T>(descriptor: c_int, take: impl Fn() -> Result<Option<T>>) -> Result<T> {
    loop {
        match guard(&take)? {
            Some(taken) => return Ok(taken),
            None => sys::wait_until_readable(descriptor)?,
        }
    }
}
