//! The memory of posted work, passed from the posting thread to the polling thread.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::AddressHandle;
use crate::memory::Held;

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
    #[inline]
    pub(super) unsafe fn fill(&self, index: u32, kept: Slot) {
        // SAFETY: by the invariant the slot is the caller's. Retiring has left nothing to drop.
        unsafe { self.slot(index).write(kept) };
    }

    /// Frees the slots up to and including `index`, and returns the memory of that one. `None`
    /// if it was freed before.
    ///
    /// # Safety
    /// The caller must hold the completion queue's lock. `index` must have been posted, and the
    /// driver must be done with it and all before it.
    #[inline]
    pub(crate) unsafe fn retire_through(&self, index: u32) -> Option<Held> {
        let oldest = self.retired.load(Relaxed);
        let earlier =
            Some(index.wrapping_sub(oldest)).filter(|n| (*n as usize) < self.held.len())?;
        // SAFETY: by the invariant these slots are the caller's.
        let take = |index| std::mem::take(unsafe { &mut *self.slot(index) }).0;
        (0..earlier).for_each(|step| take(oldest.wrapping_add(step)).release());
        let memory = take(index);
        self.retired.store(index.wrapping_add(1), Release);
        Some(memory)
    }

    fn slot(&self, index: u32) -> *mut Slot {
        self.held[index as usize & (self.held.len() - 1)].get()
    }
}
