//! UDP sockets on Winsock Kernel, and the buffer that they receive into.

pub(crate) mod inbox;
mod irp;
mod multicast;
pub(crate) mod sockets;
pub(crate) mod udp;
