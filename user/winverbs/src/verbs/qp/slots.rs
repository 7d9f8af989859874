//! The memory of posted work, passed from the posting thread to the polling thread.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use winverbs_abi::prefetch;
use winverbs_abi::ring::PREFETCH_DISTANCE;

use crate::memory::{Held, Source};
use crate::{AddressHandle, Memory};

type Slot = (Held, Option<AddressHandle>);

/// Invariant: the slots from `retired` up to the queue's count of posted work belong to whoever
/// holds the completion queue's lock, and all others to whoever holds the posting lock.
pub(crate) struct Slots {
    /// A power of two of them.
    held: Box<[UnsafeCell<Slot>]>,
    retired: AtomicU32,
}

// SAFETY: by the invariant each slot has one owner at a time, and `Held` may change threads.
unsafe impl Sync for Slots {}

impl Slots {
    pub(super) fn new(depth: u32) -> Self {
        Self {
            held: (0..depth).map(|_| UnsafeCell::default()).collect(),
            retired: AtomicU32::new(0),
        }
    }

    /// The free slots, given the count of posted work.
    #[inline]
    pub(super) fn room_after(&self, posted: u32) -> usize {
        self.held.len().saturating_sub(posted.wrapping_sub(self.retired.load(Acquire)) as usize)
    }

    /// # Safety
    /// The caller must hold the posting lock. `index` must be the next to post, and have room.
    #[inline(always)]
    pub(super) unsafe fn fill(
        &self,
        index: u32,
        memory: Memory<'_>,
        address: Option<AddressHandle>,
    ) {
        prefetch(self.slot(index.wrapping_add(PREFETCH_DISTANCE)));
        // SAFETY: by the invariant the slot is the caller's.
        let slot = unsafe { &mut *self.slot(index) };
        if let Source::Held(held) = memory.0 {
            // A free slot holds nothing.
            std::mem::forget(std::mem::replace(&mut slot.0, held));
        }
        slot.1 = address;
    }

    /// Frees the slots up to and including `index`, and moves the memory of that one `into` a place.
    /// `None` if it was freed before.
    ///
    /// # Safety
    /// The caller must hold the completion queue's lock. `index` must have been posted, and the
    /// driver must be done with it and all before it.
    #[inline]
    pub(crate) unsafe fn retire_through(&self, index: u32, into: &mut Held) -> Option<()> {
        let oldest = self.retired.load(Relaxed);
        let earlier =
            Some(index.wrapping_sub(oldest)).filter(|n| (*n as usize) < self.held.len())?;
        let take = |index| {
            // SAFETY: by the invariant the slot is the caller's.
            let (held, address) = unsafe { &mut *self.slot(index) };
            *address = None;
            held
        };
        (0..earlier).for_each(|step| take(oldest.wrapping_add(step)).clear());
        into.clear();
        std::mem::swap(into, take(index));
        prefetch(self.slot(index.wrapping_add(PREFETCH_DISTANCE)));
        self.retired.store(index.wrapping_add(1), Release);
        Some(())
    }

    fn slot(&self, index: u32) -> *mut Slot {
        self.held[index as usize & (self.held.len() - 1)].get()
    }
}
