//! The memory of posted work, passed from the posting thread to the polling thread.

use std::cell::UnsafeCell;
use std::sync::Arc;

use winverbs_abi::prefetch;
use winverbs_abi::ring::PREFETCH_DISTANCE;

use super::entries::Work;
use crate::AddressHandle;
use crate::host::ring_memory::indexes;
use crate::memory::{Held, Source};

#[derive(Default)]
struct Slot(UnsafeCell<(Held, Option<AddressHandle>)>);

// SAFETY: by the invariant of `Slots` it has one owner at a time, and `Held` may change threads.
unsafe impl Sync for Slot {}

/// One for each entry of a queue pair's ring. Clones share them.
///
/// Invariant: the slots of work that is posted and not yet polled belong to whoever holds the
/// completion queue's lock, and all others to whoever holds the posting lock.
#[derive(Clone)]
pub(super) struct Slots(Arc<[Slot]>);

impl Slots {
    /// `depth` is a power of two.
    pub(super) fn new(depth: u32) -> Self {
        Self((0..depth).map(|_| Slot::default()).collect())
    }

    /// # Safety
    /// The caller must hold the posting lock. `index` must be the next to post, and have room.
    #[inline(always)]
    pub(super) unsafe fn fill<'a>(&self, index: u32, work: impl Work<'a>) {
        let (memory, address) = work.into_parts();
        prefetch(self.slot(index.wrapping_add(PREFETCH_DISTANCE)));
        // SAFETY: by the invariant the slot is the caller's.
        let slot = unsafe { &mut *self.slot(index) };
        // A free slot holds nothing, so there is nothing to drop.
        if let Source::Held(held) = memory.0 {
            std::mem::forget(std::mem::replace(&mut slot.0, held));
        }
        std::mem::forget(std::mem::replace(&mut slot.1, address));
    }

    /// Puts the memory of the work at `index` into `memory`, and drops that of the work from `oldest` up
    /// to it.
    ///
    /// # Safety
    /// As for [`clear`](Self::clear).
    #[inline]
    pub(super) unsafe fn give_back(&self, oldest: u32, index: u32, memory: &mut Held) {
        memory.clear();
        // SAFETY: as the caller promises.
        unsafe {
            self.clear(oldest, index);
            std::mem::swap(memory, self.take(index));
        }
        prefetch(self.slot(index.wrapping_add(PREFETCH_DISTANCE)));
    }

    /// Drops the memory of the work from `start` up to `end`.
    ///
    /// # Safety
    /// The caller must hold the completion queue's lock. That work must be posted and not yet
    /// polled, and the driver must be done with it.
    #[inline]
    pub(super) unsafe fn clear(&self, start: u32, end: u32) {
        // SAFETY: as the caller promises.
        indexes(start, end).for_each(|index| unsafe { self.take(index) }.clear());
    }

    /// # Safety
    /// As for [`clear`](Self::clear).
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the caller holds the lock")]
    unsafe fn take(&self, index: u32) -> &mut Held {
        // SAFETY: by the invariant the slot is the caller's.
        let (held, address) = unsafe { &mut *self.slot(index) };
        *address = None;
        held
    }

    #[inline]
    fn slot(&self, index: u32) -> *mut (Held, Option<AddressHandle>) {
        self.0[index as usize & (self.0.len() - 1)].0.get()
    }
}

/// For a shared queue, whose receives complete in any order. The ring's entry carries the slot's
/// number as its id, and the slot keeps the application's.
#[derive(Default)]
pub(super) struct SharedSlots {
    slots: Vec<(u64, Held)>,
    free: Vec<usize>,
}

impl SharedSlots {
    /// So that neither posting nor polling allocates.
    pub(super) fn make_room(&mut self, depth: usize) {
        self.slots.reserve(depth.saturating_sub(self.slots.len()));
        self.free.reserve(depth.saturating_sub(self.free.len()));
    }

    /// The receives that are posted and not yet polled.
    #[cfg(all(feature = "system", target_os = "linux"))]
    pub(super) fn outstanding(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(super) fn insert(&mut self, id: u64, memory: Held) -> u64 {
        let number = self.free.pop().unwrap_or(self.slots.len());
        match self.slots.get_mut(number) {
            Some(slot) => *slot = (id, memory),
            None => self.slots.push((id, memory)),
        }
        number as u64
    }

    pub(super) fn remove(&mut self, number: u64) -> (u64, Held) {
        self.free.push(number as usize);
        std::mem::take(&mut self.slots[number as usize])
    }
}
