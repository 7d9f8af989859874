//! Errors that say what failed and why.

use std::borrow::Cow;
use std::{fmt, io};

use winverbs_abi::Status;
use winverbs_abi::cm::reason;
use winverbs_abi::ring::WorkStatus;

use crate::log::{self, Level};

/// The result of most calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What could not be done, and the cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    /// Follows "cannot".
    action: Cow<'static, str>,
    cause: Cause,
}

#[derive(Clone, Debug)]
enum Cause {
    Driver(Status, Option<Box<str>>),
    Work(WorkStatus),
    /// Work was flushed for that.
    Disconnect,
    Rejected(Box<Rejection>),
    Text(Cow<'static, str>),
}

/// The kinds of [`Error`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong.
    InvalidInput,
    /// The object's state does not allow the call.
    InvalidState,
    /// There is no such device, object or table entry.
    NotFound,
    /// A value is past one of the [`Limits`](crate::Limits), or of a queue pair's own.
    LimitExceeded,
    /// The queue holds as much work as it may; poll completions to make room.
    QueueFull,
    /// Memory, threads, sockets or ports have run out.
    OutOfResources,
    /// The port is taken, or another user or a program outside WinVerbs holds RoCE's UDP port on the
    /// address.
    AddressInUse,
    /// No interface of this machine has the address.
    AddressNotAvailable,
    /// The network cannot reach the peer.
    Unreachable,
    /// Nothing listens there, or the peer said no; see [`Error::rejection`].
    Refused,
    /// The timeout ran out, or the peer did not answer.
    TimedOut,
    /// The operation was cancelled, or its object dropped.
    Cancelled,
    /// The network interface or its address has gone.
    DeviceRemoved,
    /// A completion queue has overflowed, and has stopped for good.
    Overrun,
    /// A work request has failed; see [`Error::work_status`].
    Work,
    /// The caller lacks the right.
    PermissionDenied,
    /// The driver cannot be used here.
    Unavailable,
    /// Something else.
    Other,
    /// The peer's RDS port takes no more messages until its socket has received some.
    Congested,
    /// The device lacks the feature. The message names both.
    Unsupported,
}

/// Why a host has refused an ioctl.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) detail: Option<Box<str>>,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { status, detail: None }
    }
}

/// A peer's refusal of a connection or of a lookup.
#[derive(Clone, PartialEq, Eq)]
pub struct Rejection {
    pub(crate) reason: u16,
    pub(crate) private_data: Vec<u8>,
    pub(crate) is_lookup: bool,
}

impl Rejection {
    /// The [`reason`](Self::reason) when nothing listens on the port.
    pub const NO_LISTENER: u16 = reason::INVALID_SERVICE_ID;
    /// The [`reason`](Self::reason) when the peer's application refused.
    pub const BY_APPLICATION: u16 = reason::CONSUMER;

    /// The InfiniBand CM's code. For a lookup it is 1 if nothing listens, and 2 for a refusal.
    pub fn reason(&self) -> u16 {
        self.reason
    }

    /// The peer's data, padded with zeros: no length travels with it.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

impl fmt::Debug for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.private_data.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let data = self.private_data[..used].escape_ascii();
        write!(formatter, "Rejection(reason {}, \"{data}\")", self.reason)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.reason {
            1 if self.is_lookup => "no datagram service listens on that address and port",
            2 if self.is_lookup => "the service refused the lookup",
            status if self.is_lookup => {
                return write!(formatter, "the peer refused the lookup (status {status})");
            }
            Self::NO_LISTENER => "nothing listens on that address and port",
            Self::BY_APPLICATION => "the peer rejected the connection",
            reason::NO_RESOURCES => "the peer could not set up its side of the connection",
            reason::TIMEOUT | reason::INVALID_COMMUNICATION_ID | reason::STALE_CONNECTION => {
                "the peer has given up on the connection"
            }
            reason::INVALID_MTU => "the peer's link has a smaller MTU; lower this side's",
            reason => {
                return write!(formatter, "the peer rejected the connection (reason {reason})");
            }
        })
    }
}

impl Error {
    /// The kind of cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The peer's answer, if it rejected a connection.
    pub fn rejection(&self) -> Option<&Rejection> {
        match &self.cause {
            Cause::Rejected(rejection) => Some(rejection),
            _ => None,
        }
    }

    /// How the work request failed, if one did.
    pub fn work_status(&self) -> Option<WorkStatus> {
        match self.cause {
            Cause::Work(status) => Some(status),
            Cause::Disconnect => Some(WorkStatus::Flushed),
            _ => None,
        }
    }

    /// Whether work was flushed because the peer has disconnected, or has ended. That is how a wait for
    /// the next message learns that none will come.
    pub fn is_disconnect(&self) -> bool {
        matches!(self.cause, Cause::Disconnect)
    }

    /// The driver's NTSTATUS, if the error is the driver's.
    pub fn ntstatus(&self) -> Option<u32> {
        self.status().map(|status| status.0)
    }

    pub(crate) fn status(&self) -> Option<Status> {
        match self.cause {
            Cause::Driver(status, _) => Some(status),
            _ => None,
        }
    }

    pub(crate) fn new(
        kind: ErrorKind,
        action: impl Into<Cow<'static, str>>,
        cause: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self { kind, action: action.into(), cause: Cause::Text(cause.into()) }.logged()
    }

    pub(crate) fn driver(
        action: impl Into<Cow<'static, str>>,
        failure: impl Into<Failure>,
    ) -> Self {
        let Failure { status, detail } = failure.into();
        Self { kind: kind_of(status), action: action.into(), cause: Cause::Driver(status, detail) }
            .logged()
    }

    pub(crate) fn work(action: &'static str, status: WorkStatus) -> Self {
        Self { kind: ErrorKind::Work, action: action.into(), cause: Cause::Work(status) }.logged()
    }

    pub(crate) fn disconnect(action: &'static str) -> Self {
        Self { kind: ErrorKind::Work, action: action.into(), cause: Cause::Disconnect }.logged()
    }

    pub(crate) fn rejected(self, rejection: Rejection) -> Self {
        log::write(self.level(), format_args!("  {rejection}"));
        Self { cause: Cause::Rejected(Box::new(rejection)), ..self }
    }

    /// Adds what the first cause could not say.
    pub(crate) fn explained(mut self, more: impl Into<Box<str>>) -> Self {
        let level = self.level();
        let more = more.into();
        log::write(level, format_args!("  {more}"));
        match &mut self.cause {
            Cause::Driver(_, Some(detail)) => *detail = format!("{detail}; {more}").into(),
            Cause::Driver(_, none) => *none = Some(more),
            Cause::Text(text) => *text = format!("{text}; {more}").into(),
            _ => {}
        }
        self
    }

    pub(crate) fn doing(self, action: impl Into<Cow<'static, str>>) -> Self {
        let action = action.into();
        log::write(self.level(), format_args!("  while trying to {action}"));
        Self { action, ..self }
    }

    /// An error is logged when it is made, so make one only to return it.
    fn logged(self) -> Self {
        log::write(self.level(), format_args!("{self}"));
        self
    }

    fn level(&self) -> Level {
        match (self.kind, &self.cause) {
            (ErrorKind::QueueFull | ErrorKind::Congested | ErrorKind::Cancelled, _)
            | (ErrorKind::TimedOut, Cause::Text(_))
            | (_, Cause::Work(WorkStatus::Flushed) | Cause::Disconnect) => Level::Debug,
            _ => Level::Info,
        }
    }

    /// Refuses a `value` above `most`.
    #[inline]
    pub(crate) fn check_limit(
        action: &'static str,
        what: &str,
        value: usize,
        most: usize,
    ) -> Result<()> {
        if value <= most { Ok(()) } else { Err(Self::past_limit(action, what, value, most)) }
    }

    #[cold]
    pub(crate) fn past_limit(action: &'static str, what: &str, value: usize, most: usize) -> Self {
        Self::new(
            ErrorKind::LimitExceeded,
            action,
            format!("{what} is {value}; the limit is {most}"),
        )
    }
}

/// Whether the same call may succeed later.
pub(crate) fn is_lack_of_room(status: Status) -> bool {
    matches!(kind_of(status), ErrorKind::OutOfResources | ErrorKind::LimitExceeded)
}

fn kind_of(status: Status) -> ErrorKind {
    use Status as S;
    match status {
        S::INVALID_PARAMETER
        | S::BAD_SETTING
        | S::CAPTURE_FAILED
        | S::INVALID_PARAMETER_1
        | S::INVALID_PARAMETER_2
        | S::ACCESS_VIOLATION
        | S::QP_ATTRIBUTE_MISSING
        | S::QP_ATTRIBUTE_UNEXPECTED
        | S::WRONG_QP_KIND
        | S::NOT_MULTICAST
        | S::QUEUE_TOO_SMALL
        | S::DIFFERENT_DEVICE => ErrorKind::InvalidInput,
        S::NOT_SUPPORTED
        | S::INVALID_DEVICE_STATE
        | S::TOO_MANY_COMMANDS
        | S::CONNECTION_IN_USE
        | S::QP_TRANSITION_ILLEGAL
        | S::FILE_CLOSED
        | S::FORKED => ErrorKind::InvalidState,
        S::NOT_FOUND | S::NO_SUCH_DEVICE | S::INVALID_ADDRESS => ErrorKind::NotFound,
        S::OBJECT_LIMIT
        | S::QUEUE_DEPTH_LIMIT
        | S::SEGMENT_LIMIT
        | S::INLINE_LIMIT
        | S::READ_DEPTH_LIMIT
        | S::MTU_LIMIT
        | S::MULTICAST_LIMIT
        | S::REQUEST_LIMIT
        | S::MEMORY_QUOTA
        | S::MACHINE_MEMORY_QUOTA
        | S::LOCKED_QUOTA
        | S::MACHINE_LOCKED_QUOTA
        | S::INVALID_BUFFER_SIZE => ErrorKind::LimitExceeded,
        S::INSUFFICIENT_RESOURCES | S::TOO_MANY_ADDRESSES | S::TOO_MANY_PROCESSES => {
            ErrorKind::OutOfResources
        }
        S::ADDRESS_ALREADY_EXISTS
        | S::PORT_HELD_EVERYWHERE
        | S::ADDRESS_OF_ANOTHER_USER
        | S::ROCE_PORT_IN_USE
        | S::GROUP_ELSEWHERE => ErrorKind::AddressInUse,
        S::INVALID_ADDRESS_COMPONENT => ErrorKind::AddressNotAvailable,
        S::NETWORK_UNREACHABLE | S::HOST_UNREACHABLE => ErrorKind::Unreachable,
        S::CONNECTION_REFUSED | S::PORT_UNREACHABLE => ErrorKind::Refused,
        S::IO_TIMEOUT => ErrorKind::TimedOut,
        S::CANCELLED => ErrorKind::Cancelled,
        S::DEVICE_REMOVED => ErrorKind::DeviceRemoved,
        S::UNSUPPORTED => ErrorKind::Unsupported,
        S::CQ_OVERRUN => ErrorKind::Overrun,
        S::ACCESS_DENIED | S::PORT_CLAIMED_TWICE => ErrorKind::PermissionDenied,
        S::REVISION_MISMATCH | S::LOOPBACK_DOWN => ErrorKind::Unavailable,
        S::RDS_SEND_BUFFER_FULL => ErrorKind::QueueFull,
        S::RDS_PORT_CONGESTED => ErrorKind::Congested,
        S::RDS_ADDRESS_TAKEN => ErrorKind::AddressInUse,
        S::RDS_UNKNOWN_COOKIE | S::RDS_BAD_ADDRESS => ErrorKind::InvalidInput,
        S::RDS_MESSAGE_LIMIT
        | S::RDS_TRANSFER_LIMIT
        | S::RDS_BUFFER_LIMIT
        | S::RDS_NOTIFICATION_LIMIT
        | S::RDS_SOCKET_LIMIT
        | S::RDS_CONNECTION_LIMIT
        | S::RDS_REGION_LIMIT
        | S::RDS_MEMORY_LIMIT
        | S::RDS_WAIT_LIMIT => ErrorKind::LimitExceeded,
        _ => ErrorKind::Other,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: ", self.action)?;
        match &self.cause {
            Cause::Driver(status, None) => status.fmt(formatter),
            Cause::Driver(status, Some(more)) => write!(formatter, "{status}; {more}"),
            Cause::Work(status) => status.fmt(formatter),
            Cause::Disconnect => formatter.write_str("the peer has disconnected"),
            Cause::Rejected(rejection) => rejection.fmt(formatter),
            Cause::Text(text) => formatter.write_str(text),
        }
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidInput | ErrorKind::LimitExceeded => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::QueueFull | ErrorKind::Congested => io::ErrorKind::WouldBlock,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::AddressNotAvailable => io::ErrorKind::AddrNotAvailable,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            _ if error.is_disconnect()
                || error.work_status() == Some(WorkStatus::RetryExceeded) =>
            {
                io::ErrorKind::ConnectionReset
            }
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Work that was not posted, with its memory; or a driver that could not be told of posted work.
pub struct PostError<Work> {
    pub(crate) error: Error,
    pub(crate) work: Work,
    pub(crate) is_posted: bool,
}

impl<Work> PostError<Work> {
    #[cold]
    pub(crate) fn refused(error: Error, work: Work) -> Self {
        Self { error, work, is_posted: false }
    }

    /// Whether all the work is posted, and only telling the driver has failed, as it does in the
    /// child of a `fork`. The queue then keeps the memory until the work completes or the queue
    /// pair is dropped. Posting more, or an empty list, tries again.
    pub fn is_posted(&self) -> bool {
        self.is_posted
    }

    /// What has failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The work, to post again or to take the memory from. If it [is posted](Self::is_posted), this
    /// is a blank with no memory.
    pub fn into_work(self) -> Work {
        self.work
    }
}

impl<Work> From<PostError<Work>> for Error {
    fn from(refused: PostError<Work>) -> Self {
        refused.error
    }
}

impl<Work> From<PostError<Work>> for io::Error {
    fn from(refused: PostError<Work>) -> Self {
        refused.error.into()
    }
}

impl<Work> fmt::Debug for PostError<Work> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl<Work> fmt::Display for PostError<Work> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, formatter)
    }
}

impl<Work> std::error::Error for PostError<Work> {}
