//! Putting the packets of sends and writes where they belong, for every transport.

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Access, Span, limits};

use crate::Mtu;
use crate::wire::{Headers, Incoming, Operation, Position, Reth, Trailer, Transport};
use crate::work::{Received, WorkQueues};

/// The message that has begun and not ended.
#[derive(Clone, Copy)]
pub(crate) enum Message {
    None,
    Send { placed: u32 },
    Write { range: Reth, placed: u32 },
}

/// Why a packet was not carried out.
pub(crate) enum Refusal {
    NotReady,
    Invalid,
    Denied,
    /// The message is at fault, and its receive has completed with the error.
    Unacceptable,
    /// The receive is at fault, and has completed with the error.
    FaultyReceive,
}

impl Message {
    /// Takes the next packet, and returns what is then unfinished.
    #[inline(always)]
    pub(crate) fn take(
        self,
        packet: &Incoming<'_>,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<Self, Refusal> {
        let (opcode, length) = (packet.headers.opcode, packet.payload.length() as u32);
        let full = || packet.numbers(mtu) * mtu.bytes();
        let has_right_length = match opcode.position {
            Position::First | Position::Middle => length == full(),
            Position::Last => (1..=full()).contains(&length),
            Position::Only => length <= mtu.bytes() || length <= full(),
        };
        if !has_right_length {
            return Err(Refusal::Invalid);
        }
        match (self, opcode.operation, opcode.position.is_first()) {
            (Self::None, Operation::Send, true) if !queues.begin_receive() => {
                Err(Refusal::NotReady)
            }
            (Self::None, Operation::Send, true) => receive(packet, 0, queues),
            (Self::Send { placed }, Operation::Send, false) => receive(packet, placed, queues),
            (Self::None, Operation::Write, true) => {
                check(packet.headers.reth, Access::REMOTE_WRITE, queues)?;
                write(packet, packet.headers.reth, 0, queues)
            }
            (Self::Write { range, placed }, Operation::Write, false) => {
                write(packet, range, placed, queues)
            }
            _ => Err(Refusal::Invalid),
        }
    }
}

/// An empty range needs the queue pair's right, but no key.
#[inline(always)]
pub(crate) fn check(
    range: Reth,
    right: Access,
    queues: &mut impl WorkQueues,
) -> Result<(), Refusal> {
    if !queues.allows(right) || range.length > limits::MESSAGE_BYTES {
        return Err(Refusal::Invalid);
    }
    if range.length == 0 {
        Ok(())
    } else {
        queues.check_remote(range, right).map_err(|_| Refusal::Denied)
    }
}

/// Puts bytes in the receive that has begun, and returns where they end.
#[inline(always)]
pub(crate) fn place(
    offset: u32,
    bytes: Span<'_>,
    queues: &mut impl WorkQueues,
) -> Result<u32, Refusal> {
    let placed = offset.saturating_add(bytes.length() as u32);
    let result = match placed {
        ..=limits::MESSAGE_BYTES => queues.place_receive(offset, bytes),
        _ => Err(WorkStatus::LocalLength),
    };
    result.map(|()| placed).map_err(|status| {
        queues.complete_receive(Err(status));
        let too_long = status == WorkStatus::LocalLength;
        if too_long { Refusal::Unacceptable } else { Refusal::FaultyReceive }
    })
}

#[inline(always)]
pub(crate) fn receive(
    packet: &Incoming<'_>,
    offset: u32,
    queues: &mut impl WorkQueues,
) -> Result<Message, Refusal> {
    let placed = place(offset, packet.payload, queues)?;
    if !packet.headers.opcode.position.is_last() {
        return Ok(Message::Send { placed });
    }
    let received = received(&packet.headers, placed);
    if received.trailer == Trailer::Invalidate && queues.invalidate_remote(received.word).is_err() {
        queues.complete_receive(Err(WorkStatus::RemoteInvalidRequest));
        return Err(Refusal::Unacceptable);
    }
    queues.complete_receive(Ok(received));
    Ok(Message::None)
}

#[inline(always)]
fn write(
    packet: &Incoming<'_>,
    range: Reth,
    offset: u32,
    queues: &mut impl WorkQueues,
) -> Result<Message, Refusal> {
    let opcode = packet.headers.opcode;
    let placed = offset.saturating_add(packet.payload.length() as u32);
    if placed > range.length || (placed == range.length) != opcode.position.is_last() {
        return Err(Refusal::Invalid);
    }
    let takes_receive = opcode.trailer == Trailer::Immediate;
    if takes_receive && !queues.begin_receive() {
        return Err(Refusal::NotReady);
    }
    if placed != offset {
        let address = range.address.wrapping_add(offset.into());
        queues.write_remote(address, range.key, packet.payload).map_err(|_| Refusal::Denied)?;
    }
    if takes_receive {
        queues.complete_receive(Ok(received(&packet.headers, placed)));
    }
    Ok(if opcode.position.is_last() { Message::None } else { Message::Write { range, placed } })
}

#[inline(always)]
fn received(headers: &Headers, length: u32) -> Received {
    let is_datagram = headers.opcode.transport == Transport::Datagram;
    Received {
        length,
        trailer: headers.opcode.trailer,
        word: headers.trailer,
        source_qp: is_datagram.then_some(headers.deth.source_qp),
        solicited: headers.solicited,
        by_write: headers.opcode.operation == Operation::Write,
    }
}
