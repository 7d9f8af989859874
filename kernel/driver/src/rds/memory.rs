//! The pinned memory that RDS's ioctls name.

use alloc::vec::Vec;

use winverbs_abi::{OutOfBounds, RdsRange, Span, Status, limits};
use winverbs_framework::{Pin, Platform, Shared, heap};
use winverbs_rds::Memory;
use zerocopy::{FromZeros, IntoBytes};

use crate::Provider;

/// The most that is copied in one hold of a pin's lock.
const COPY_BYTES: usize = 64 << 10;

/// Invariant: the range lies within the pin.
pub(crate) struct Piece<P: Platform> {
    /// Absent if the range is empty.
    pin: Option<Shared<Pin<P>>>,
    offset: usize,
    length: usize,
}

impl<P: Platform> Piece<P> {
    pub(super) fn new(
        provider: &Provider<P>,
        range: RdsRange,
        is_written: bool,
    ) -> Result<Self, Status> {
        if range.length == 0 {
            return Ok(Self { pin: None, offset: 0, length: 0 });
        }
        let pin = provider.objects.pin(range.pin)?;
        if range.offset.checked_add(range.length).is_none_or(|end| end > pin.length() as u64) {
            return Err(Status::INVALID_PARAMETER);
        }
        if is_written && !pin.is_writable() {
            return Err(Status::ACCESS_VIOLATION);
        }
        Ok(Self { pin: Some(pin), offset: range.offset as usize, length: range.length as usize })
    }

    pub(super) fn is_in(&self, pin: &Shared<Pin<P>>) -> bool {
        self.pin.as_ref().is_some_and(|own| Shared::ptr_eq(own, pin))
    }

    pub(super) fn append_to(&self, bytes: &mut Vec<u8>) -> Result<(), Status> {
        bytes.try_reserve_exact(self.length).map_err(heap::exhausted)?;
        let copied = (0..self.length).step_by(COPY_BYTES).try_for_each(|offset| {
            let length = COPY_BYTES.min(self.length - offset);
            self.with(|all| heap::append(bytes, all.part(offset, length)?).or(Err(OutOfBounds)))
        });
        copied.ok_or(Status::ACCESS_VIOLATION)
    }

    /// Copies in as much as fits.
    pub(super) fn fill_from(&self, bytes: &[u8]) -> Result<(), Status> {
        let kept = bytes.get(..self.length).unwrap_or(bytes);
        let mut parts = (0..).step_by(COPY_BYTES).zip(kept.chunks(COPY_BYTES));
        parts
            .try_for_each(|(offset, part)| self.place(offset, part.into()))
            .ok_or(Status::ACCESS_VIOLATION)
    }

    /// The pieces that this one lists.
    pub(super) fn to_list(
        &self,
        provider: &Provider<P>,
        are_written: bool,
    ) -> Result<Vec<Self>, Status> {
        const ENTRY: usize = size_of::<RdsRange>();
        if !self.length.is_multiple_of(ENTRY) {
            return Err(Status::INVALID_PARAMETER);
        }
        if self.length / ENTRY > limits::RDS_PIECES {
            return Err(Status::RDS_TRANSFER_LIMIT);
        }
        let mut pieces = Vec::new();
        pieces.try_reserve_exact(self.length / ENTRY).map_err(heap::exhausted)?;
        for offset in (0..self.length).step_by(ENTRY) {
            let mut range = RdsRange::new_zeroed();
            self.copy_out(offset, range.as_mut_bytes().into()).ok_or(Status::ACCESS_VIOLATION)?;
            heap::push(&mut pieces, Self::new(provider, range, are_written)?)?;
        }
        Ok(pieces)
    }

    #[inline]
    fn with(&self, copy: impl FnOnce(Span<'_>) -> Result<(), OutOfBounds>) -> Option<()> {
        self.pin.as_ref()?.access(|pages| copy(pages.part(self.offset, self.length)?))?.ok()
    }
}

impl<P: Platform> Memory for Piece<P> {
    fn length(&self) -> usize {
        self.length
    }

    #[inline]
    fn copy_out(&self, offset: usize, into: Span<'_>) -> Option<()> {
        self.with(|memory| into.copy_from(memory.part(offset, into.length())?))
    }

    #[inline]
    fn place(&self, offset: usize, from: Span<'_>) -> Option<()> {
        self.with(|memory| memory.part(offset, from.length())?.place_from(from))
    }
}
