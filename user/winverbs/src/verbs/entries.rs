//! Checking work, and writing it into a ring.

use winverbs_abi::ring::{MULTICAST_QP, ReceiveEntry, Segment, SendEntry, SendFlags, SendOpcode};
use winverbs_abi::{OutOfBounds, QpKind, QpState, Span};

use crate::memory::Source;
use crate::{
    AddressHandle, Error, ErrorKind, Memory, ProtectionDomain, ReceiveWork, Result, SendWork,
};

/// What a queue takes.
pub(crate) struct Bounds<'a> {
    pub(crate) pd: &'a ProtectionDomain,
    pub(crate) kind: QpKind,
    pub(crate) max_segments: usize,
    pub(crate) max_inline: usize,
}

pub(crate) trait Work<'a> {
    const ACTION: &'static str;
    /// Those in which a queue pair takes it.
    const STATES: &'static [QpState];

    /// Checks the work, and writes it into a ring entry that the driver cannot see yet.
    fn write(&self, bounds: &Bounds<'_>, entry: Span<'_>) -> Result<()>;

    /// What must live until the work has completed.
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>);

    fn queue_is_full() -> Error {
        Error::new(ErrorKind::QueueFull, Self::ACTION, "the queue is full; poll its completions")
    }
}

pub(crate) fn sized<T>(access: Result<T, OutOfBounds>) -> T {
    access.expect("ring entries are sized for the limits that were checked")
}

/// The indexes of a ring from `start` up to `end`, across the wrap.
pub(crate) fn indexes(start: u32, end: u32) -> impl Iterator<Item = u32> {
    (0..end.wrapping_sub(start)).map(move |age| start.wrapping_add(age))
}

fn invalid(action: &'static str, cause: &'static str) -> Error {
    Error::new(ErrorKind::InvalidInput, action, cause)
}

/// Writes the scatter/gather list at `offset`, and returns its length.
#[inline]
fn write_segments<'a, W: Work<'a>>(
    bounds: &Bounds<'_>,
    memory: &Memory<'_>,
    for_receive: bool,
    entry: Span<'_>,
    offset: usize,
) -> Result<u32> {
    let check_count =
        |count| Error::check_limit(W::ACTION, "the count of segments", count, bounds.max_segments);
    let held = match &memory.0 {
        Source::Inline(_) => return Err(invalid(W::ACTION, "inline data cannot be written to")),
        Source::Raw(segments) => {
            check_count(segments.len())?;
            sized(entry.write(offset, *segments));
            return Ok(segments.len() as u32);
        }
        Source::Held(held) => held,
    };
    let most_bytes = bounds.pd.object().session.limits.max_message_bytes;
    let (count, pieces) = held.pieces(for_receive);
    check_count(count)?;
    for (position, (slice, length)) in pieces.enumerate() {
        // Keys mean something else in another provider.
        if slice.pd() != bounds.pd {
            return Err(invalid(W::ACTION, "the memory belongs to another protection domain"));
        }
        Error::check_limit(W::ACTION, "a segment's length", length, most_bytes as usize)?;
        let (address, key, _) = slice.place();
        let segment = Segment { address, length: length as u32, key };
        sized(entry.write(offset + position * size_of::<Segment>(), &segment));
    }
    Ok(count as u32)
}

#[inline]
fn checked_opcode(work: &SendWork<'_>, bounds: &Bounds<'_>) -> Result<SendOpcode, &'static str> {
    let opcode = match (work.opcode, work.immediate, work.invalidates) {
        (opcode, None, false) => opcode,
        (SendOpcode::Send, None, true) => SendOpcode::SendInvalidate,
        (_, _, true) => return Err("only a send without immediate data invalidates a peer's key"),
        (SendOpcode::Send, Some(_), _) => SendOpcode::SendImmediate,
        (SendOpcode::Write, Some(_), _) => SendOpcode::WriteImmediate,
        _ => return Err("only a send or a write has immediate data"),
    };
    match (&work.address, bounds.kind == QpKind::Datagram) {
        _ if !opcode.suits(bounds.kind) => Err("a queue pair of this kind cannot do that work"),
        (None, true) => Err("a datagram needs an address handle"),
        (Some(_), false) => Err("only a datagram has an address handle"),
        (Some(address), _) if address.pd() != bounds.pd => {
            Err("the address handle belongs to another protection domain")
        }
        (Some(_), _) if work.compare > MULTICAST_QP.into() => {
            Err("a queue pair's number has 24 bits")
        }
        _ => Ok(opcode),
    }
}

impl<'a> Work<'a> for SendWork<'a> {
    const ACTION: &'static str = "post a send";
    const STATES: &'static [QpState] =
        &[QpState::ReadyToSend, QpState::SendDrained, QpState::SendError, QpState::Error];

    #[inline]
    fn write(&self, bounds: &Bounds<'_>, entry: Span<'_>) -> Result<()> {
        let opcode = checked_opcode(self, bounds).map_err(|cause| invalid(Self::ACTION, cause))?;
        let (flags, count) = match self.memory.0 {
            _ if opcode.is_local() => (self.flags, 0),
            Source::Inline(data) if !opcode.fetches() => {
                Error::check_limit(
                    Self::ACTION,
                    "the inline data's length",
                    data.len(),
                    bounds.max_inline,
                )?;
                sized(entry.copy_in(size_of::<SendEntry>(), data));
                (self.flags | SendFlags::INLINE, data.len() as u32)
            }
            _ => (
                self.flags,
                write_segments::<Self>(bounds, &self.memory, false, entry, size_of::<SendEntry>())?,
            ),
        };
        let header = SendEntry {
            id: self.id,
            remote_address: self.remote.address,
            remote_key: self.remote.key,
            immediate: self.immediate.unwrap_or(self.operand),
            count,
            opcode: opcode as u8,
            flags: flags.bits(),
            compare: self.compare,
            swap_or_add: self.swap_or_add,
            reserved: [0; _],
        };
        sized(entry.write(0, &header));
        Ok(())
    }

    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>) {
        (self.memory, self.address)
    }
}

impl<'a> Work<'a> for ReceiveWork<'a> {
    const ACTION: &'static str = "post a receive";
    const STATES: &'static [QpState] = &[
        QpState::ReadyToSend,
        QpState::Init,
        QpState::ReadyToReceive,
        QpState::SendDrained,
        QpState::SendError,
        QpState::Error,
    ];

    #[inline]
    fn write(&self, bounds: &Bounds<'_>, entry: Span<'_>) -> Result<()> {
        let count =
            write_segments::<Self>(bounds, &self.memory, true, entry, size_of::<ReceiveEntry>())?;
        sized(entry.write(0, &ReceiveEntry { id: self.id, count, reserved: 0 }));
        Ok(())
    }

    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>) {
        (self.memory, None)
    }
}
