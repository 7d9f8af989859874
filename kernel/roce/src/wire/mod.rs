//! Packets as bytes: the UDP payload of RoCEv2.

mod batch;
mod headers;
pub mod icrc;

mod opcode;
pub mod raw;
mod routing;
mod selective;
mod train;

pub use batch::{Batch, Sizes};
pub use headers::{Aeth, Atomic, Deth, Headers, Incoming, Nak, Packet, Reth, Syndrome};

pub use opcode::{Opcode, Operation, Position, Trailer, Transport};

pub use routing::{USUAL_HOP_LIMIT, routing_header};
pub use selective::{Reception, SelectiveAck};
pub use train::unannounced_segment_bytes;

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

/// Drops what does not fit.
struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        if let Some((target, rest)) = core::mem::take(&mut self.0).split_first_chunk_mut() {
            (*target, self.0) = (bytes, rest);
        }
    }
}
