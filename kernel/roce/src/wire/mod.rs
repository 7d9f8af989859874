//! Packets as bytes: the UDP payload of RoCEv2.

mod batch;
mod headers;
pub mod icrc;
mod local;
mod opcode;
mod payload;
mod routing;

pub use batch::Batch;
pub use headers::{Aeth, Atomic, Deth, Headers, Nak, Packet, Reth, Syndrome};
pub use local::{Envelope, Tally};
pub use opcode::{Opcode, Operation, Position, Trailer, Transport};
pub use payload::{Payload, Room};
pub use routing::routing_header;

/// Why bytes are not a packet or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireError {
    Truncated,
    /// The length does not fit the opcode, the padding or any MTU.
    Length,
    Version,
    Opcode,
    /// A field holds a reserved or unsupported value.
    Value,
}
