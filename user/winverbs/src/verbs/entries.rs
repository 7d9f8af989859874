//! Checking work, and writing it into a ring.

use winverbs_abi::ring::{ReceiveEntry, Segment, SendEntry, SendFlags, SendOpcode};

use crate::memory::Source;
use crate::raw::{Entry, Header, Refusal, WorkRings};
use crate::{AddressHandle, Memory, ProtectionDomain, ReceiveWork, SendWork};

pub(super) trait Work<'a> {
    type Header: Header;

    /// Checks the work, writes its list or its data into the entry, and returns the entry's header.
    fn write(
        &self,
        pd: &ProtectionDomain,
        rings: &WorkRings,
        entry: &Entry<'_, Self::Header>,
    ) -> Result<Self::Header, Refusal>;

    /// What must live until the work has completed.
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>);

    /// Work with no memory.
    fn blank() -> Self;
}

/// Writes the scatter/gather list, and returns its length.
#[inline]
pub(super) fn put_segments<H: Header>(
    entry: &Entry<'_, H>,
    pd: &ProtectionDomain,
    memory: &Memory<'_>,
    for_receive: bool,
) -> Result<u32, Refusal> {
    let held = match &memory.0 {
        Source::Held(held) => held,
        Source::Raw(segments) => return entry.put_segments(segments.iter().copied().map(Ok)),
        Source::Inline(_) => return Err(Refusal::Invalid("inline data cannot be written to")),
    };
    let most_bytes = pd.object().session.limits.max_message_bytes as usize;
    entry.put_segments(held.pieces(for_receive).map(|(slice, length)| {
        // Keys mean something else in another provider.
        if slice.pd() != pd {
            return Err(Refusal::Invalid("the memory belongs to another protection domain"));
        }
        Refusal::above("a segment's length", length, most_bytes)?;
        let (address, key, _) = slice.place();
        Ok(Segment { address, length: length as u32, key })
    }))
}

#[inline]
fn opcode_of(work: &SendWork<'_>) -> Result<SendOpcode, &'static str> {
    match (work.opcode, work.immediate, work.invalidates) {
        (opcode, None, false) => Ok(opcode),
        (SendOpcode::Send, None, true) => Ok(SendOpcode::SendInvalidate),
        (_, _, true) => Err("only a send without immediate data invalidates a peer's key"),
        (SendOpcode::Send, Some(_), _) => Ok(SendOpcode::SendImmediate),
        (SendOpcode::Write, Some(_), _) => Ok(SendOpcode::WriteImmediate),
        _ => Err("only a send or a write has immediate data"),
    }
}

impl<'a> Work<'a> for SendWork<'a> {
    type Header = SendEntry;

    #[inline]
    fn write(
        &self,
        pd: &ProtectionDomain,
        rings: &WorkRings,
        entry: &Entry<'_, SendEntry>,
    ) -> Result<SendEntry, Refusal> {
        let opcode = opcode_of(self).map_err(Refusal::Invalid)?;
        rings.check(opcode, self.address.as_ref().map(|to| (self.compare, to.pd() == pd)))?;
        let (flags, count) = match self.memory.0 {
            _ if opcode.is_local() => (self.flags, 0),
            Source::Inline(data) if !opcode.fetches() => {
                (self.flags | SendFlags::INLINE, entry.put_inline(0, data)?)
            }
            _ => (self.flags, put_segments(entry, pd, &self.memory, false)?),
        };
        Ok(SendEntry { opcode: opcode as u8, flags: flags.bits(), count, ..self.header() })
    }

    #[inline]
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>) {
        (self.memory, self.address)
    }

    fn blank() -> Self {
        Self::write(Memory::default(), <_>::default()).unsignalled()
    }
}

impl<'a> Work<'a> for ReceiveWork<'a> {
    type Header = ReceiveEntry;

    #[inline]
    fn write(
        &self,
        pd: &ProtectionDomain,
        _: &WorkRings,
        entry: &Entry<'_, ReceiveEntry>,
    ) -> Result<ReceiveEntry, Refusal> {
        let count = put_segments(entry, pd, &self.memory, true)?;
        Ok(ReceiveEntry { id: self.id, count, reserved: 0 })
    }

    #[inline]
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>) {
        (self.memory, None)
    }

    fn blank() -> Self {
        Self::new(Memory::default())
    }
}
