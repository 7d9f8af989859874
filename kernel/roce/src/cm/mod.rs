//! The InfiniBand connection manager, with the IP addressing that Linux's `rdma_cm` uses.

mod connection;
mod keep_alive;
mod layout;
mod lookup;
mod message;

pub use connection::{Connection, Event, Phase, WrongPhase};
pub use keep_alive::{KeepAlive, Verdict};
pub use lookup::{Answer, DATAGRAM_SPACE, LookupBody, LookupMessage, Question};
pub use message::{Answering, Body, Mad, Message, Offer, Reject, Reply, Request};
pub use winverbs_abi::cm::reason;

use crate::Psn;
use crate::wire::{Deth, Headers, Opcode, Operation, Position, Trailer, Transport};

/// The queue pair that carries management datagrams.
pub const GSI_QP: u32 = 1;
const GSI_QKEY: u32 = 0x8001_0000;
const SEND: Opcode = Opcode {
    transport: Transport::Datagram,
    operation: Operation::Send,
    position: Position::Only,
    trailer: Trailer::None,
};

/// The port space of reliable connections, `RDMA_PS_TCP`.
pub const CONNECTION_SPACE: u8 = 0x06;

/// The headers of the packet that carries a [`Mad`].
pub fn headers(pkey: u16) -> Headers {
    let deth = Deth { qkey: GSI_QKEY, source_qp: GSI_QP };
    Headers { deth, ..Headers::new(SEND, pkey, GSI_QP, Psn::new(0)) }
}

pub fn is_management_packet(packet: &[u8]) -> bool {
    Headers::parse(packet).is_ok_and(|(headers, ..)| is_management(&headers))
}

pub fn is_management(headers: &Headers) -> bool {
    headers.destination_qp == GSI_QP && headers.opcode == SEND && headers.deth.qkey == GSI_QKEY
}
