//! NetworkDirect's results, which are NTSTATUS values, and how the library's errors map to them.

use windows_core::HRESULT;
use windows_sys::Win32::Foundation::*;
use winverbs::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(pub(crate) NTSTATUS);

pub(crate) type Result<T = ()> = std::result::Result<T, Status>;

macro_rules! statuses {
    ($($name:ident = $code:ident,)*) => {
        impl Status { $(pub(crate) const $name: Self = Self($code);)* }
    };
}

statuses! {
    SUCCESS = STATUS_SUCCESS,
    PENDING = STATUS_PENDING,
    ACCESS_VIOLATION = STATUS_ACCESS_VIOLATION,
    ADDRESS_ALREADY_ASSOCIATED = STATUS_ADDRESS_ALREADY_ASSOCIATED,
    BAD_NETWORK_NAME = STATUS_BAD_NETWORK_NAME,
    BUFFER_OVERFLOW = STATUS_BUFFER_OVERFLOW,
    CANCELED = STATUS_CANCELLED,
    CONNECTION_ABORTED = STATUS_CONNECTION_ABORTED,
    CONNECTION_ACTIVE = STATUS_CONNECTION_ACTIVE,
    CONNECTION_INVALID = STATUS_CONNECTION_INVALID,
    CONNECTION_REFUSED = STATUS_CONNECTION_REFUSED,
    DATA_OVERRUN = STATUS_DATA_OVERRUN,
    DEVICE_BUSY = STATUS_DEVICE_BUSY,
    DEVICE_NOT_READY = STATUS_DEVICE_NOT_READY,
    DEVICE_REMOVED = STATUS_DEVICE_REMOVED,
    HOST_UNREACHABLE = STATUS_HOST_UNREACHABLE,
    INSUFFICIENT_RESOURCES = STATUS_INSUFFICIENT_RESOURCES,
    INTERNAL_ERROR = STATUS_INTERNAL_ERROR,
    INVALID_ADDRESS = STATUS_INVALID_ADDRESS,
    INVALID_BUFFER_SIZE = STATUS_INVALID_BUFFER_SIZE,
    INVALID_DEVICE_REQUEST = STATUS_INVALID_DEVICE_REQUEST,
    INVALID_DEVICE_STATE = STATUS_INVALID_DEVICE_STATE,
    INVALID_HANDLE = STATUS_INVALID_HANDLE,
    INVALID_PARAMETER = STATUS_INVALID_PARAMETER,
    IO_TIMEOUT = STATUS_IO_TIMEOUT,
    NETWORK_UNREACHABLE = STATUS_NETWORK_UNREACHABLE,
    NO_INTERFACE = E_NOINTERFACE,
    NO_MORE_ENTRIES = STATUS_NO_MORE_ENTRIES,
    REMOTE_ERROR = STATUS_REMOTE_RESOURCES,
    SHARING_VIOLATION = STATUS_SHARING_VIOLATION,
    TOO_MANY_ADDRESSES = STATUS_TOO_MANY_ADDRESSES,
    UNSUCCESSFUL = STATUS_UNSUCCESSFUL,
}

impl Status {
    /// `ND_INVALID_PARAMETER_1` and so on.
    pub(crate) const fn parameter(position: i32) -> Self {
        Self(STATUS_INVALID_PARAMETER_1 + position - 1)
    }

    pub(crate) fn of(result: Result) -> Self {
        result.err().unwrap_or(Self::SUCCESS)
    }
}

#[inline(always)]
pub(crate) fn require(condition: bool, otherwise: Status) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl From<Status> for HRESULT {
    fn from(status: Status) -> Self {
        Self(status.0)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use winverbs_abi::Status as Driver;
        match error.ntstatus().map(Driver) {
            Some(Driver::ACCESS_VIOLATION) => return Self::ACCESS_VIOLATION,
            Some(Driver::HOST_UNREACHABLE) => return Self::HOST_UNREACHABLE,
            Some(Driver::TOO_MANY_ADDRESSES) => return Self::TOO_MANY_ADDRESSES,
            Some(Driver::QUEUE_TOO_SMALL) => return Self::BUFFER_OVERFLOW,
            Some(Driver::RING_CORRUPT) => return Self::INTERNAL_ERROR,
            Some(Driver::DIFFERENT_DEVICE) => return Self::NETWORK_UNREACHABLE,
            _ => {}
        }
        match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::NotFound => Self::INVALID_PARAMETER,
            ErrorKind::InvalidState => Self::INVALID_DEVICE_STATE,
            // The limits on arguments have been checked by now, so this is a quota.
            ErrorKind::LimitExceeded | ErrorKind::OutOfResources => Self::INSUFFICIENT_RESOURCES,
            ErrorKind::AddressInUse => Self::SHARING_VIOLATION,
            ErrorKind::AddressNotAvailable => Self::INVALID_ADDRESS,
            ErrorKind::Unreachable => Self::NETWORK_UNREACHABLE,
            ErrorKind::Refused => Self::CONNECTION_REFUSED,
            ErrorKind::TimedOut => Self::IO_TIMEOUT,
            ErrorKind::Cancelled => Self::CANCELED,
            ErrorKind::DeviceRemoved => Self::DEVICE_REMOVED,
            ErrorKind::Overrun => Self::BUFFER_OVERFLOW,
            _ => Self::UNSUCCESSFUL,
        }
    }
}
