//! Limits that both sides check. [`Hello`](crate::Hello) reports those of the running driver.

/// Objects of all kinds, pins included, in one provider.
pub const OBJECTS: u32 = 1 << 20;
/// Queue pairs in one instance of the driver: 16 bits of the number, less the reserved ones.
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
pub const READ_DEPTH: u8 = 16;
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
