//! Results of ioctls.

use core::fmt;

/// An NTSTATUS. Causes that Windows has no code for carry the customer bit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        impl Status {
            $(#[doc = $text] pub const $name: Self = Self($code);)*

            const fn name_and_text(self) -> Option<(&'static str, &'static str)> {
                match self.0 {
                    $($code => Some((stringify!($name), $text)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0x0000_0000, "success";
    PENDING = 0x0000_0103, "the operation is still in progress";
    INFO_LENGTH_MISMATCH = 0xC000_0004, "the input has the wrong size";
    ACCESS_VIOLATION = 0xC000_0005, "the memory is not mapped with the rights asked for";
    INVALID_PARAMETER = 0xC000_000D, "a parameter is invalid";
    NO_SUCH_DEVICE = 0xC000_000E, "there is no such device";
    INVALID_DEVICE_REQUEST = 0xC000_0010, "the driver does not know this request";
    ACCESS_DENIED = 0xC000_0022, "the object is in use, or the caller lacks the right";
    BUFFER_TOO_SMALL = 0xC000_0023, "the output buffer is too small";
    REVISION_MISMATCH = 0xC000_0059, "the driver and the library are different versions; install them together";
    INSUFFICIENT_RESOURCES = 0xC000_009A, "out of memory or another system resource";
    IO_TIMEOUT = 0xC000_00B5, "the peer did not answer in time";
    NOT_SUPPORTED = 0xC000_00BB, "the object's state does not allow this";
    TOO_MANY_COMMANDS = 0xC000_00C1, "another connect or accept is in progress on the endpoint";
    UNEXPECTED_NETWORK_ERROR = 0xC000_00C4, "the network stack reported an unexpected error";
    INTERNAL_ERROR = 0xC000_00E5, "the driver dropped the request";
    INVALID_PARAMETER_1 = 0xC000_00EF, "the device has no such port; ports count from 1";
    INVALID_PARAMETER_2 = 0xC000_00F0, "the index is past the end of the port's table";
    CONNECTION_IN_USE = 0xC000_0108, "the spare endpoint is not idle";
    CANCELLED = 0xC000_0120, "the operation was cancelled";
    FILE_CLOSED = 0xC000_0128, "the provider is closed";
    INVALID_ADDRESS = 0xC000_0141, "the port's table has no such entry";
    INVALID_DEVICE_STATE = 0xC000_0184, "the object is in the wrong state";
    INVALID_BUFFER_SIZE = 0xC000_0206, "the private data is too long";
    INVALID_ADDRESS_COMPONENT = 0xC000_0207, "no interface of this machine has the address";
    TOO_MANY_ADDRESSES = 0xC000_0209, "no port is free";
    ADDRESS_ALREADY_EXISTS = 0xC000_020A, "the port is already in use";
    NOT_FOUND = 0xC000_0225, "there is no such object";
    CONNECTION_REFUSED = 0xC000_0236, "the peer refused the connection";
    NETWORK_UNREACHABLE = 0xC000_023C, "there is no route from the local address to the peer";
    HOST_UNREACHABLE = 0xC000_023D, "the peer's machine is unreachable";
    PORT_UNREACHABLE = 0xC000_023F, "nothing listens for RoCE on that address (UDP port 4791 is closed)";
    DEVICE_REMOVED = 0xC000_02B6, "the network interface or its address has gone, or the driver was removed";

    ROCE_PORT_IN_USE = 0xE000_0001, "another process holds UDP port 4791 on the address";
    TOO_MANY_PROCESSES = 0xE000_0002, "1150 processes on this machine already use WinVerbs";
    CQ_OVERRUN = 0xE000_0003, "the completion queue overflowed";
    RING_CORRUPT = 0xE000_0004, "a shared ring holds an impossible index, or its memory was revoked";
    QP_TRANSITION_ILLEGAL = 0xE000_0005, "a queue pair cannot go from its state to that one";
    QP_ATTRIBUTE_MISSING = 0xE000_0006, "the transition needs an attribute that was not given";
    QP_ATTRIBUTE_UNEXPECTED = 0xE000_0007, "the transition does not take an attribute that was given";
    DIFFERENT_DEVICE = 0xE000_0008, "the objects belong to different devices";
    FORKED = 0xE000_0009, "the object belongs to the parent process; open a new provider after fork";
    LOOPBACK_DOWN = 0xE000_000A, "the loopback interface is down or lacks 127.0.0.0/8";
    PORT_HELD_EVERYWHERE = 0xE000_000B, "the port is already in use, on every address";
    ADDRESS_OF_ANOTHER_USER = 0xE000_000C, "another user's process has the address open to other machines, and would see our packets";
    PORT_CLAIMED_TWICE = 0xE000_000D, "two processes claim that port, so one of them is posing as the other";
    BAD_SETTING = 0xE000_0050, "an environment variable has a bad value";
    UNSUPPORTED = 0xE000_0052, "not supported";
    CAPTURE_FAILED = 0xE000_0051, "the capture file cannot be written";
    WRONG_QP_KIND = 0xE000_0010, "the queue pair is of the wrong kind for this";
    NOT_MULTICAST = 0xE000_0011, "the address is not that of a multicast group";
    GROUP_ELSEWHERE = 0xE000_0012, "the multicast group is joined on another network interface";
    QUEUE_TOO_SMALL = 0xE000_0013, "the queue holds more entries than its new depth";
    OBJECT_LIMIT = 0xE000_0101, "over the limit on objects, or on queue pairs";
    QUEUE_DEPTH_LIMIT = 0xE000_0102, "over the limit on a queue's depth or a backlog";
    SEGMENT_LIMIT = 0xE000_0103, "over the limit on scatter/gather segments";
    INLINE_LIMIT = 0xE000_0104, "over the limit on inline data";
    READ_DEPTH_LIMIT = 0xE000_0105, "over the limit on RDMA reads in flight";
    MTU_LIMIT = 0xE000_0106, "the MTU is larger than the port's";
    REQUEST_LIMIT = 0xE000_0111, "over the limit on a provider's pending requests";
    MEMORY_QUOTA = 0xE000_0112, "over the limit on the driver's memory for one user";
    MACHINE_MEMORY_QUOTA = 0xE000_0113, "over the limit on the driver's memory for all users";
    LOCKED_QUOTA = 0xE000_0114, "over the limit on locked memory for one user";
    MACHINE_LOCKED_QUOTA = 0xE000_0115, "over the limit on locked memory for all users";
    MULTICAST_LIMIT = 0xE000_0110, "over the limit on multicast groups, or on a group's members";

    RDS_SEND_BUFFER_FULL = 0xE000_0030, "the socket's send buffer is full";
    RDS_PORT_CONGESTED = 0xE000_0031, "the peer's port is congested";
    RDS_ADDRESS_TAKEN = 0xE000_0032, "address in use: RDS on it belongs to another process";
    RDS_UNKNOWN_COOKIE = 0xE000_0033, "the cookie names no region of this socket";
    RDS_BAD_ADDRESS = 0xE000_0034, "RDS needs a specific unicast address, and keeps port 1 for itself";
    RDS_MESSAGE_LIMIT = 0xE000_0130, "the message is longer than 1 MiB or than the send buffer";
    RDS_TRANSFER_LIMIT = 0xE000_0131, "a region or transfer has 1 byte to 1 MiB, in up to 1,024 pieces";
    RDS_BUFFER_LIMIT = 0xE000_0132, "a socket's buffers hold from 1 byte to 16 MiB";
    RDS_NOTIFICATION_LIMIT = 0xE000_0133, "too many notifications are owed or unread; receive some";
    RDS_SOCKET_LIMIT = 0xE000_0134, "over the limit on RDS sockets, or on their addresses";
    RDS_CONNECTION_LIMIT = 0xE000_0135, "over the limit on RDS connections";
    RDS_REGION_LIMIT = 0xE000_0136, "over the limit on RDS regions";
    RDS_MEMORY_LIMIT = 0xE000_0137, "the send buffers of all RDS sockets together are over their limit";
    RDS_WAIT_LIMIT = 0xE000_0138, "over the limit on waits for one RDS socket";
}

impl Status {
    /// `Ok` for [`Status::SUCCESS`] alone.
    pub const fn into_result(self) -> Result<(), Self> {
        if self.0 == Self::SUCCESS.0 { Ok(()) } else { Err(self) }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name_and_text() {
            Some((name, _)) => formatter.write_str(name),
            None => write!(formatter, "Status({:#010X})", self.0),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name_and_text() {
            Some((_, text)) => formatter.write_str(text),
            None => write!(formatter, "NTSTATUS {:#010X}", self.0),
        }
    }
}

impl core::error::Error for Status {}
