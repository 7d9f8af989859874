//! The ways that packets travel: UDP and shared memory, and the capture and faults around them.

pub(crate) mod capture;
pub mod faults;
pub(crate) mod shm;
pub(crate) mod sockets;
pub(crate) mod udp;
