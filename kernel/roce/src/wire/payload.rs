//! A packet's data, in the driver's own memory or in memory that it shares with the peer.
//!
//! The peer can change shared bytes at any moment, so they are only ever copied, and just once.

use core::ops::Range;

use winverbs_abi::{OutOfBounds, Span};

/// Data that has arrived.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Own(&'a [u8]),
    Shared(Span<'a>),
}

/// The place for data that is to leave.
pub enum Room<'a> {
    Own(&'a mut [u8]),
    Shared(Span<'a>),
}

impl Payload<'_> {
    #[inline]
    pub fn length(self) -> usize {
        match self {
            Self::Own(bytes) => bytes.len(),
            Self::Shared(span) => span.length(),
        }
    }

    /// Copies a part to the start of `to`, its last byte last.
    #[inline]
    pub fn place(self, part: Range<usize>, to: Span<'_>) -> Result<(), OutOfBounds> {
        match self {
            Self::Own(bytes) => to.place(0, bytes.get(part).ok_or(OutOfBounds)?),
            Self::Shared(span) => to.place_from(span.part(part.start, part.len())?),
        }
    }

    /// For a taker of slices, which gets each with its offset. Shared data comes in small copies.
    #[inline]
    pub fn in_slices(self, mut take: impl FnMut(u32, &[u8]) -> Option<()>) -> Option<()> {
        match self {
            Self::Own(bytes) => take(0, bytes),
            Self::Shared(span) => copy_in_slices(span, &mut take),
        }
    }
}

#[inline(never)]
fn copy_in_slices(from: Span<'_>, take: &mut dyn FnMut(u32, &[u8]) -> Option<()>) -> Option<()> {
    const SLICE_BYTES: usize = 256;
    let mut copy = [0; SLICE_BYTES];
    (0..from.length().max(1)).step_by(SLICE_BYTES).try_for_each(|offset| {
        let slice = copy.get_mut(..SLICE_BYTES.min(from.length() - offset))?;
        from.copy_out(offset, slice).ok()?;
        take(offset as u32, slice)
    })
}

impl<'a> Room<'a> {
    #[inline]
    pub fn length(&self) -> usize {
        match self {
            Self::Own(bytes) => bytes.len(),
            Self::Shared(span) => span.length(),
        }
    }

    /// Copies all of `from` to `offset`.
    #[inline]
    pub fn fill(&mut self, offset: usize, from: Span<'_>) -> Result<(), OutOfBounds> {
        match self {
            Self::Own(bytes) => {
                let rest = bytes.get_mut(offset..).ok_or(OutOfBounds)?;
                from.copy_out(0, rest.get_mut(..from.length()).ok_or(OutOfBounds)?)
            }
            Self::Shared(span) => span.part(offset, from.length())?.copy_from(from),
        }
    }

    /// For a giver of slices, which must not be given a shared batch.
    #[inline]
    pub fn into_slice(self) -> Option<&'a mut [u8]> {
        if let Self::Own(bytes) = self { Some(bytes) } else { None }
    }
}
