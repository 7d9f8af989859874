//! The driver's end of the shared rings. It keeps its own indexes and trusts nothing in them.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::fence;

use winverbs_abi::ring::{ReceiveEntry, Ring, Segment, Shape};
use winverbs_abi::{OutOfBounds, RingPlace, Span, Status};
use winverbs_framework::{Pin, Platform, Shared};

use crate::Provider;

pub(crate) struct MappedRing<P: Platform> {
    pin: Shared<Pin<P>>,
    offset: usize,
    bytes: usize,
    pub(crate) shape: Shape,
}

impl<P: Platform> MappedRing<P> {
    /// `shape` is what `place` must have for the entries that the caller asked for.
    pub(crate) fn new(
        provider: &Provider<P>,
        place: RingPlace,
        shape: Shape,
        max_entries: u32,
    ) -> Result<Self, Status> {
        if place.entries > max_entries {
            return Err(Status::QUEUE_DEPTH_LIMIT);
        }
        let is_well_formed = place.entries.is_power_of_two()
            && place.entry_bytes == shape.entry_bytes
            && place.offset.is_multiple_of(winverbs_abi::ring::ALIGNMENT as u64);
        let offset = usize::try_from(place.offset).ok().filter(|_| is_well_formed);
        let (offset, bytes) =
            offset.zip(usize::try_from(shape.bytes()).ok()).ok_or(Status::INVALID_PARAMETER)?;
        let ring = Self { pin: provider.objects.pin(place.pin)?, offset, bytes, shape };
        ring.with(|_| Ok(())).map_err(|_| Status::INVALID_PARAMETER)?;
        Ok(ring)
    }

    /// Fails if the memory is revoked or `access` finds the ring impossible.
    #[inline(always)]
    pub(crate) fn with<T>(
        &self,
        access: impl FnOnce(Ring<'_>) -> Result<T, OutOfBounds>,
    ) -> Result<T, OutOfBounds> {
        let ring =
            |pages: Span<'_>| access(Ring::new(pages.part(self.offset, self.bytes)?, self.shape)?);
        self.pin.access(ring).unwrap_or(Err(OutOfBounds))
    }
}

/// A send or receive ring.
pub(crate) struct WorkRing<P: Platform> {
    memory: MappedRing<P>,
    consumed: u32,
    /// What we last wrote to the ring's signal word.
    wants_doorbell: bool,
}

/// A receive that has left its ring.
pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) index: u32,
    pub(crate) is_valid: bool,
}

impl<P: Platform> WorkRing<P> {
    pub(crate) fn new(memory: MappedRing<P>) -> Self {
        Self { memory, consumed: 0, wants_doorbell: false }
    }

    pub(crate) fn depth(&self) -> u32 {
        self.memory.shape.entries
    }

    /// The producer has copied its index and the entries that wait.
    pub(crate) fn move_to(&mut self, memory: MappedRing<P>) {
        self.memory = memory;
    }

    /// Takes the next entry, if there is one, and has `copy` copy it out.
    #[inline(always)]
    pub(crate) fn pop<T>(
        &mut self,
        copy: impl FnOnce(u32, Span<'_>) -> Result<T, OutOfBounds>,
    ) -> Result<Option<T>, OutOfBounds> {
        let (index, entries) = (self.consumed, self.memory.shape.entries);
        let entry =
            self.memory.with(|ring| match ring.producer.load(Acquire).wrapping_sub(index) {
                0 => Ok(None),
                waiting if waiting > entries => Err(OutOfBounds),
                _ => copy(index, ring.entry(index)).map(Some),
            })?;
        self.consumed = index.wrapping_add(entry.is_some().into());
        Ok(entry)
    }

    /// Takes the next entry of a receive ring. `segments` has room for the `most` that it may have.
    #[inline]
    pub(crate) fn pop_receive(
        &mut self,
        segments: &mut Vec<Segment>,
        most: u32,
    ) -> Result<Option<Receive>, OutOfBounds> {
        self.pop(|index, slot| {
            let entry: ReceiveEntry = slot.read(0)?;
            segments.clear();
            for position in 0..entry.count.min(most) as usize {
                let offset = size_of::<ReceiveEntry>() + position * size_of::<Segment>();
                #[expect(clippy::disallowed_methods, reason = "the caller has reserved the room")]
                segments.push(slot.read(offset)?);
            }
            Ok(Receive { id: entry.id, index, is_valid: entry.count <= most })
        })
    }

    /// Entries that are posted and not taken.
    pub(crate) fn waiting(&self) -> u32 {
        self.memory
            .with(|ring| Ok(ring.producer.load(Acquire).wrapping_sub(self.consumed)))
            .unwrap_or(0)
    }

    /// Nothing is posted, and the next post will ring the doorbell.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.wants_doorbell
            && self.memory.with(|ring| Ok(ring.producer.load(Acquire))) == Ok(self.consumed)
    }

    /// Lends an entry that was taken and has not completed. Its producer may have changed it.
    #[inline]
    pub(crate) fn revisit<T>(
        &self,
        index: u32,
        copy: impl FnOnce(Span<'_>) -> Result<T, OutOfBounds>,
    ) -> Result<T, OutOfBounds> {
        self.memory.with(|ring| copy(ring.entry(index)))
    }

    /// Returns true if this turns the doorbell on. The caller must then look at the ring once
    /// more, as an entry may have been posted without one.
    #[inline]
    pub(crate) fn want_doorbell(&mut self, wanted: bool) -> bool {
        if self.wants_doorbell == wanted {
            return false;
        }
        self.wants_doorbell = wanted;
        self.publish(|ring| ring.signal.store(wanted.into(), Relaxed));
        fence(SeqCst);
        wanted
    }

    pub(crate) fn publish_state(&self, state: u32) {
        self.publish(|ring| ring.state.store(state, Release));
    }

    /// Drops all posted entries without completing them.
    pub(crate) fn discard(&mut self) {
        self.consumed = self.memory.with(|ring| Ok(ring.producer.load(Acquire))).unwrap_or(0);
    }

    fn publish(&self, store: impl FnOnce(Ring<'_>)) {
        // A revoked ring has no reader.
        let _ = self.memory.with(|ring| {
            store(ring);
            Ok(())
        });
    }
}
