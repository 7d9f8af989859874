//! Reliable datagram sockets (RDS), with the wire format of Linux's `rds_rdma`.
//!
//! A [`Node`] is RDS on one local address: its sockets, its regions, and a connection to each peer.
//! A connection outlives its *links*, the reliable queue pairs that carry it one after another.
//! The node's owner makes the links that it asks for, and has them pull work from it.
//!
//! Nothing here does I/O or reads a clock, every allocation can fail, and no input causes a panic.

#![no_std]
#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
#![deny(clippy::unreachable, clippy::todo, clippy::unimplemented, clippy::string_slice)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_macros))]
#![cfg_attr(not(test), deny(clippy::disallowed_types))]

extern crate alloc;

mod buffer;
mod congestion;
mod connection;
mod list;
mod local;
mod memory;
mod message;
mod node;
mod quota;
mod socket;
pub mod wire;

pub use buffer::Buffer;
pub use connection::{Attempt, LinkId, Ticket, Work};
pub use memory::Memory;
pub use message::{Message, Transfer};
pub use node::Node;
pub use quota::Quotas;
pub use socket::{Event, Incoming, Options, SocketId};
