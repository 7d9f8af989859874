//! The unreliable transports: connections and datagrams. Nothing is acknowledged or repeated, and
//! a message that loses a packet is dropped.

mod receiver;
mod sender;

pub use receiver::{Dropped, Receiver, receive_datagram};
pub use sender::{Sender, Stop, Target};
