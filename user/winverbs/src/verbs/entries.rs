//! Checking work, and writing it into an entry.

use winverbs_abi::QpKind;
use winverbs_abi::ring::{ReceiveEntry, Segment, SendEntry, SendFlags, SendOpcode};

use crate::memory::{Held, Source};
use crate::raw::work_ring::check_send;
use crate::raw::{Entry, Header, Refusal};
use crate::{AddressHandle, Memory, ProtectionDomain, ReceiveWork, SendWork};

/// Where the list or the data of some work goes. Each call returns the header's count.
pub(super) trait Tail {
    fn put_segments(
        &mut self,
        list: impl ExactSizeIterator<Item = Result<Segment, Refusal>>,
    ) -> Result<u32, Refusal>;

    fn put_inline(&mut self, data: &[u8]) -> Result<u32, Refusal>;
}

impl<H: Header> Tail for Entry<'_, H> {
    #[inline(always)]
    fn put_segments(
        &mut self,
        list: impl ExactSizeIterator<Item = Result<Segment, Refusal>>,
    ) -> Result<u32, Refusal> {
        Entry::put_segments(self, list)
    }

    #[inline(always)]
    fn put_inline(&mut self, data: &[u8]) -> Result<u32, Refusal> {
        Entry::put_inline(self, 0, data)
    }
}

pub(super) trait Work<'a> {
    type Header: Header;

    /// Checks the work, writes its list or its data into the entry, and returns the entry's header.
    fn write(
        &self,
        pd: &ProtectionDomain,
        kind: QpKind,
        entry: &mut impl Tail,
    ) -> Result<Self::Header, Refusal>;

    /// What must live until the work has completed.
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>);

    /// The same, for a holder that may have to give them back.
    #[cfg(all(feature = "system", target_os = "linux"))]
    fn parts(&self) -> (&Memory<'a>, Option<&AddressHandle>);

    /// Work with no memory.
    fn blank() -> Self;
}

/// Writes the scatter/gather list, and returns its length.
#[inline(always)]
pub(super) fn put_segments(
    entry: &mut impl Tail,
    pd: &ProtectionDomain,
    memory: &Memory<'_>,
    for_receive: bool,
) -> Result<u32, Refusal> {
    let held = match &memory.0 {
        Source::Held(held) => held,
        Source::Raw(segments) => return entry.put_segments(segments.iter().copied().map(Ok)),
        Source::Inline(_) => return Err(Refusal::Invalid("inline data cannot be written to")),
    };
    entry.put_segments(held.pieces(for_receive).map(
        #[inline(always)]
        |(slice, length)| {
            // Keys mean something else in another provider.
            if slice.pd() != pd {
                return Err(Refusal::Invalid("the memory belongs to another protection domain"));
            }
            // A buffer was checked when it was made.
            if !matches!(held, Held::Buffer(_)) {
                let most_bytes = pd.object().session.limits.max_message_bytes as usize;
                Refusal::above("a segment's length", length, most_bytes)?;
            }
            let (address, key, _) = slice.place();
            Ok(Segment { address, length: length as u32, key })
        },
    ))
}

#[inline(always)]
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

    #[inline(always)]
    fn write(
        &self,
        pd: &ProtectionDomain,
        kind: QpKind,
        entry: &mut impl Tail,
    ) -> Result<SendEntry, Refusal> {
        let opcode = opcode_of(self).map_err(Refusal::Invalid)?;
        check_send(kind, opcode, self.address.as_ref().map(|to| (self.compare, to.pd() == pd)))?;
        let (flags, count) = match self.memory.0 {
            _ if opcode.is_local() => (self.flags, 0),
            Source::Inline(data) if !opcode.fetches() => {
                (self.flags | SendFlags::INLINE, entry.put_inline(data)?)
            }
            _ => (self.flags, put_segments(entry, pd, &self.memory, false)?),
        };
        Ok(SendEntry { opcode: opcode as u8, flags: flags.bits(), count, ..self.header() })
    }

    #[inline(always)]
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>) {
        (self.memory, self.address)
    }

    #[cfg(all(feature = "system", target_os = "linux"))]
    #[inline(always)]
    fn parts(&self) -> (&Memory<'a>, Option<&AddressHandle>) {
        (&self.memory, self.address.as_ref())
    }

    fn blank() -> Self {
        Self::write(Memory::default(), <_>::default()).unsignalled()
    }
}

impl<'a> Work<'a> for ReceiveWork<'a> {
    type Header = ReceiveEntry;

    #[inline(always)]
    fn write(
        &self,
        pd: &ProtectionDomain,
        _: QpKind,
        entry: &mut impl Tail,
    ) -> Result<ReceiveEntry, Refusal> {
        let count = put_segments(entry, pd, &self.memory, true)?;
        Ok(ReceiveEntry { id: self.id, count, reserved: 0 })
    }

    #[inline(always)]
    fn into_parts(self) -> (Memory<'a>, Option<AddressHandle>) {
        (self.memory, None)
    }

    #[cfg(all(feature = "system", target_os = "linux"))]
    #[inline(always)]
    fn parts(&self) -> (&Memory<'a>, Option<&AddressHandle>) {
        (&self.memory, None)
    }

    fn blank() -> Self {
        Self::new(Memory::default())
    }
}
