//! Errors as C has them.

use std::collections::BTreeSet;
use std::ffi::c_int;

use winverbs::ErrorKind;
use winverbs::log::{self, Level};
use winverbs_abi::Status;
use winverbs_locks::Mutex;

use crate::sys;

pub(crate) type Result<T, E = Errno> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

impl Errno {
    pub(crate) const INVALID: Self = Self(libc::EINVAL);
    pub(crate) const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);
    pub(crate) const BUSY: Self = Self(libc::EBUSY);

    /// Logs the cause, which a number cannot carry.
    #[cold]
    pub(crate) fn because(self, cause: &str) -> Self {
        sys::without_cancellation(|| log::write(Level::Info, format_args!("{cause}")));
        self
    }

    /// For what a card might do, and we cannot. The program may go on without RDMA and say nothing, so
    /// each cause is a warning once.
    #[cold]
    pub(crate) fn lacking(cause: &'static str) -> Self {
        static TOLD: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let level = if TOLD.lock().insert(cause) { Level::Warn } else { Level::Debug };
        sys::without_cancellation(|| log::write(level, format_args!("not supported: {cause}")));
        Self::UNSUPPORTED
    }

    pub(crate) fn lacking_unless(holds: bool, cause: &'static str) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::lacking(cause)) }
    }

    /// Fails with this unless `holds`.
    #[inline]
    pub(crate) fn unless(self, holds: bool, cause: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.because(cause)) }
    }

    /// The result of a call of the system's that fails with -1.
    pub(crate) fn of_call(result: c_int) -> Result<c_int> {
        let code = || std::io::Error::last_os_error().raw_os_error();
        if result == -1 { Err(Self(code().map_or(libc::EIO, sys::errno_of))) } else { Ok(result) }
    }

    #[cold]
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

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind as Kind;
        if let Some(ours) = error.get_ref().and_then(|it| it.downcast_ref::<winverbs::Error>()) {
            return ours.into();
        }
        let errno = error.raw_os_error().map(sys::errno_of).unwrap_or(match error.kind() {
            Kind::BrokenPipe => libc::EPIPE,
            Kind::ConnectionReset => libc::ECONNRESET,
            Kind::InvalidData => libc::EPROTO,
            Kind::InvalidInput => libc::EINVAL,
            Kind::NotConnected => libc::ENOTCONN,
            _ => libc::EIO,
        });
        Self(errno).because(&error.to_string())
    }
}

impl From<winverbs::Error> for Errno {
    fn from(error: winverbs::Error) -> Self {
        (&error).into()
    }
}
