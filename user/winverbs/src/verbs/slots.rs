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
struct Slot<T>(UnsafeCell<(Held, Option<AddressHandle>, T)>);

// SAFETY: by the invariant of `Slots` it has one owner at a time, and its contents may change threads.
unsafe impl<T: Send> Sync for Slot<T> {}

/// One for each entry of a queue pair's queue, with a note `T` about its work. Clones share them.
///
/// Invariant: the slots of work that is posted and not yet polled belong to whoever holds the
/// completion queue's lock, and all others to whoever holds the posting lock.
#[derive(Clone)]
pub(super) struct Slots<T = ()>(Arc<[Slot<T>]>);

impl<T: Copy + Default> Slots<T> {
    /// `depth` is a power of two.
    pub(super) fn new(depth: u32) -> Self {
        Self((0..depth).map(|_| Slot::default()).collect())
    }

    /// Takes from the work what must live until it has completed.
    ///
    /// # Safety
    /// The caller must hold the posting lock. `index` must be that of work that is about to be posted.
    #[inline(always)]
    pub(super) unsafe fn fill<'a>(&self, index: u32, work: &mut impl Work<'a>, note: T) {
        // SAFETY: by the invariant the slot is the caller's.
        let (slot, (memory, address)) = (unsafe { &mut *self.slot(index) }, work.parts());
        // A free slot holds nothing, so there is nothing to drop.
        if let Source::Held(held) = &mut memory.0 {
            std::mem::forget(std::mem::replace(&mut slot.0, std::mem::take(held)));
        }
        std::mem::forget(std::mem::replace(&mut slot.1, address.and_then(Option::take)));
        slot.2 = note;
    }

    /// Undoes [`fill`](Self::fill).
    ///
    /// # Safety
    /// The caller must still hold the posting lock, and the work must not have been posted.
    #[cfg(all(feature = "system", target_os = "linux"))]
    #[inline(always)]
    pub(super) unsafe fn empty<'a>(&self, index: u32, work: &mut impl Work<'a>) {
        // SAFETY: by the invariant the slot is the caller's.
        let (slot, (memory, address)) = (unsafe { &mut *self.slot(index) }, work.parts());
        if let Source::Held(held) = &mut memory.0 {
            std::mem::swap(held, &mut slot.0);
        }
        address.into_iter().for_each(|address| *address = slot.1.take());
    }

    /// Puts the memory of the work at `index` into `memory`, and drops that of the work from `oldest` up
    /// to it.
    ///
    /// # Safety
    /// As for [`clear`](Self::clear).
    #[inline(always)]
    pub(super) unsafe fn give_back(&self, oldest: u32, index: u32, memory: &mut Held) -> T {
        memory.clear();
        if oldest != index {
            // SAFETY: as the caller promises.
            unsafe { self.clear(oldest, index) };
        }
        // SAFETY: by the invariant the slot is the caller's.
        let (held, address, note) = unsafe { &mut *self.slot(index) };
        std::mem::forget(std::mem::replace(memory, std::mem::take(held)));
        if address.is_some() {
            *address = None;
        }
        *note
    }

    /// Drops the memory of the work from `start` up to `end`.
    ///
    /// # Safety
    /// The caller must hold the completion queue's lock. That work must be posted and not yet
    /// polled, and the driver must be done with it.
    pub(super) unsafe fn clear(&self, start: u32, end: u32) {
        for index in indexes(start, end) {
            // SAFETY: by the invariant the slot is the caller's.
            let (held, address, _) = unsafe { &mut *self.slot(index) };
            held.clear();
            *address = None;
        }
    }

    /// For whoever is at `index`.
    #[inline(always)]
    pub(super) fn prefetch_after(&self, index: u32) {
        prefetch(self.slot(index.wrapping_add(PREFETCH_DISTANCE)));
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> *mut (Held, Option<AddressHandle>, T) {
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
