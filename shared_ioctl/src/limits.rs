//! Limits that both sides check. [`Hello`](crate::Hello) reports those of the running driver.

/// Objects of all kinds in one provider, and as many pins.
pub const OBJECTS: u32 = 1 << 20;
/// Pending requests of one provider. Each pin is one.
pub const REQUESTS: u32 = 1 << 21;
/// The most queue pairs that an instance of the driver can have: 16 bits, less the reserved numbers.
pub const QUEUE_PAIRS: u32 = 65_520;
/// Entries in a send or receive queue.
pub const QUEUE_DEPTH: u32 = 1 << 15;
/// Entries in a completion queue.
pub const CQ_DEPTH: u32 = 1 << 20;
/// Scatter/gather segments in one work request.
pub const SEGMENTS: u32 = 32;
/// Bytes of inline data in one work request.
pub const INLINE_BYTES: u32 = 1024;
/// RDMA reads and atomics in flight on one queue pair, in each direction.
pub const READ_DEPTH: u8 = 128;
/// Bytes in one message.
pub const MESSAGE_BYTES: u32 = 1 << 31;
/// Connection requests that wait unseen at one listener.
pub const BACKLOG: u32 = 1024;
/// Entries in a port's partition table.
pub const PKEYS: u16 = 128;
/// Entries in a port's GID table.
pub const GIDS: u16 = 256;
/// Multicast groups that one instance of the driver has joined.
pub const GROUPS: u32 = 512;
/// Queue pairs attached to one multicast group.
pub const GROUP_MEMBERS: u32 = 256;

/// Bytes of private data in a connection request.
pub const REQUEST_DATA: usize = 56;
/// Bytes of private data in a lookup of a datagram service.
pub const LOOKUP_DATA: usize = 180;
/// Bytes of private data in the answer to a lookup, or in its refusal.
pub const ANSWER_DATA: usize = 136;
/// Bytes of private data in a reply.
pub const REPLY_DATA: usize = 196;
/// Bytes of private data in a rejection.
pub const REJECT_DATA: usize = 148;

/// Bytes in an RDS message, region or transfer.
pub const RDS_MESSAGE_BYTES: usize = 1 << 20;
/// Pieces of local memory in one transfer.
pub const RDS_PIECES: usize = 1024;
/// Bytes in a socket's send buffer, and in its receive buffer.
pub const RDS_BUFFER_BYTES: usize = 16 << 20;
/// Messages in a socket's send buffer, however short they are.
pub const RDS_SEND_MESSAGES: usize = 1024;
/// What a message counts for beyond its payload, everywhere but in a socket's send buffer.
pub const RDS_MESSAGE_OVERHEAD: usize = 256;
/// Bytes that a congested socket takes beyond its receive buffer. Then the sender has to wait.
pub const RDS_OVERRUN_BYTES: usize = 16 << 20;
/// Unread bytes from one peer, in all sockets of an address.
pub const RDS_PEER_BYTES: usize = 64 << 20;
/// Bytes that all sockets of the driver have queued to send, and as many unread.
pub const RDS_DRIVER_BYTES: usize = 256 << 20;
/// Notifications of one socket that are owed or unread.
pub const RDS_NOTIFICATIONS: usize = 2048;
/// Pending waits for one socket.
pub const RDS_WAITS: usize = 256;
/// Regions of one socket.
pub const RDS_SOCKET_REGIONS: usize = 1024;
/// Regions of all sockets of the driver.
pub const RDS_REGIONS: usize = 16_384;
/// Sockets in one instance of the driver.
pub const RDS_SOCKETS: usize = 4096;
/// Local addresses on which they are bound.
pub const RDS_ADDRESSES: usize = 256;
/// Pairs of addresses with a connection. At the limit an idle one makes way.
pub const RDS_CONNECTIONS: usize = 2048;
/// Answers to one peer's pings that it has not acknowledged. Further pings go unanswered.
pub const RDS_PONGS: usize = 256;
