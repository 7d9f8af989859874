//! Taking packets that nobody will send again.

use winverbs_abi::Counter;
use winverbs_abi::ring::ROUTING_HEADER_BYTES;

use crate::placement::{self, Message, Refusal};
use crate::wire::Incoming;
use crate::work::WorkQueues;
use crate::{Mtu, Psn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    /// The queue pair goes on: a peer's mistake must not end it.
    Because(Counter),
    /// The posted receive was faulty, so the queue pair must go to the error state.
    Fatally,
}

impl From<Refusal> for Dropped {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotReady => Self::Because(Counter::NoReceive),
            Refusal::FaultyReceive => Self::Fatally,
            _ => Self::Because(Counter::Refused),
        }
    }
}

/// The receiving half of an unreliable connection.
pub struct Receiver {
    expected: Psn,
    message: Message,
}

impl Receiver {
    pub const fn new(expected: Psn) -> Self {
        Self { expected, message: Message::None }
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    /// The start of a message is taken whatever its number, and ends any that is unfinished.
    #[inline]
    pub fn handle_packet(
        &mut self,
        packet: &Incoming<'_>,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<(), Dropped> {
        let unfinished = core::mem::replace(&mut self.message, Message::None);
        let message = match unfinished {
            _ if packet.headers.opcode.position.is_first() => Message::None,
            Message::Send { .. } | Message::Write { .. } if packet.headers.psn == self.expected => {
                unfinished
            }
            _ => return Err(Dropped::Because(Counter::OutOfSequence)),
        };
        self.expected = packet.headers.psn.after(1);
        self.message = message.take(packet, mtu, queues)?;
        Ok(())
    }
}

#[inline]
pub fn receive_datagram(
    packet: &Incoming<'_>,
    routing_header: &[u8; ROUTING_HEADER_BYTES],
    qkey: u32,
    queues: &mut impl WorkQueues,
) -> Result<(), Dropped> {
    if packet.headers.deth.qkey != qkey {
        return Err(Dropped::Because(Counter::BadQkey));
    }
    if !queues.begin_receive() {
        return Err(Refusal::NotReady.into());
    }
    placement::place(0, routing_header.as_slice().into(), queues)?;
    placement::receive(packet, ROUTING_HEADER_BYTES as u32, queues)?;
    Ok(())
}
