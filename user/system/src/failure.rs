//! Why a call has failed.

use std::io;

use rustix::process::{Resource, getrlimit};
use winverbs_abi::Status;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// The status that the driver would give, and what only this host can add to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    pub detail: Option<Box<str>>,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { status, detail: None }
    }
}

impl Failure {
    pub(crate) fn new(status: Status, detail: impl Into<Box<str>>) -> Self {
        Self { status, detail: Some(detail.into()) }
    }

    /// `call` has set or returned `errno`, for `subject`.
    #[cold]
    pub(crate) fn of_call(subject: &str, call: &str, errno: i32) -> Self {
        let status = match errno {
            libc::EINVAL | libc::ERANGE => Status::INVALID_PARAMETER,
            libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT => Status::UNSUPPORTED,
            libc::ENOMEM | libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::ENOSPC => {
                Status::INSUFFICIENT_RESOURCES
            }
            libc::EPERM | libc::EACCES | libc::EBUSY => Status::ACCESS_DENIED,
            libc::EFAULT => Status::ACCESS_VIOLATION,
            libc::ENODEV | libc::ENXIO | libc::EIO => Status::DEVICE_REMOVED,
            libc::EADDRINUSE => Status::ADDRESS_ALREADY_EXISTS,
            libc::EADDRNOTAVAIL => Status::INVALID_ADDRESS_COMPONENT,
            libc::ENETUNREACH | libc::ENETDOWN => Status::NETWORK_UNREACHABLE,
            // What a call waits for in vain is a neighbour's hardware address.
            libc::EHOSTUNREACH | libc::ETIMEDOUT => Status::HOST_UNREACHABLE,
            libc::ECONNREFUSED => Status::CONNECTION_REFUSED,
            _ => Status::UNEXPECTED_NETWORK_ERROR,
        };
        Self::new(status, format!("{call} for {subject}: {}", io::Error::from_raw_os_error(errno)))
    }

    /// The same for a call that locks memory. The kernel does not say that the limit is the cause.
    #[cold]
    pub(crate) fn of_locking(subject: &str, call: &str, errno: i32) -> Self {
        match locked_memory_limit() {
            Some(bytes) if matches!(errno, libc::ENOMEM | libc::EAGAIN | libc::EPERM) => Self::new(
                Status::LOCKED_QUOTA,
                format!(
                    "{subject} may lock {} KiB for this process; raise that with `ulimit -l unlimited`, \
                     `memlock` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` for a service, or \
                     `--ulimit memlock=-1` for Docker",
                    bytes >> 10
                ),
            ),
            _ => Self::of_call(subject, call, errno),
        }
    }
}

pub(crate) fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub(crate) fn last_errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

/// The errno of a call that has failed. Some return it, some return it negated, and some set it.
pub(crate) fn errno_of(code: i32) -> i32 {
    if code == -1 { last_errno() } else { code.saturating_abs() }
}
