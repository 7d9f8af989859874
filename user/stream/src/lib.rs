//! The rsockets protocol, as Linux's `librdmacm` speaks it, with no I/O and no clock.
//!
//! Each end offers pieces of its receive buffer to the other, which fills them in order with RDMA
//! writes. A write's immediate data says how many bytes it has brought. Each such message takes one
//! of the peer's receives, and so needs a *credit*.
//!
//! The owner of a [`Connection`] makes the queue pair and the memory that its [`Config`] asks for,
//! reports each completion, and then calls [`Connection::transmit`].

#![forbid(unsafe_code)]

mod config;
mod connection;
pub mod datagram;
mod incoming;
mod mappings;
mod outgoing;
mod source;
mod transport;
pub mod wire;

pub use config::Config;
pub use connection::{Connection, Failure, Readiness, Stop};
pub use source::Source;
pub use transport::{Payload, Transport, Work};
