//! Gathering the work of a list, so that it shares a doorbell.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::list::List;

/// The work that one call gives to the provider.
pub(super) const BATCH: usize = 16;

/// Work that has passed our checks and is not posted, with what it has written.
pub(super) struct Batch<W, H> {
    pub(super) works: heapless::Vec<ManuallyDrop<W>, BATCH>,
    pub(super) entries: heapless::Vec<(H, List), BATCH>,
}

impl<W, H> Default for Batch<W, H> {
    fn default() -> Self {
        Self { works: heapless::Vec::new(), entries: heapless::Vec::new() }
    }
}

impl<W, H> Batch<W, H> {
    pub(super) fn push(&mut self, work: W, header: H, list: List) {
        let has_room = self.works.push(ManuallyDrop::new(work)).is_ok()
            && self.entries.push((header, list)).is_ok();
        assert!(has_room, "a full batch is flushed");
    }
}

impl<W, H> Drop for Batch<W, H> {
    fn drop(&mut self) {
        self.works.drain(..).for_each(|work| drop(ManuallyDrop::into_inner(work)));
    }
}

/// The way to post the batch that is being gathered, for an iterator that posts to the same queue.
///
/// Invariant: it is set only during [`with`](Self::with), whose thread holds the lock around this.
#[derive(Default)]
pub(super) struct OpenBatch(Cell<Option<NonNull<dyn Fn()>>>);

// SAFETY: by the invariant, it is empty whenever another thread can reach it.
unsafe impl Send for OpenBatch {}

impl OpenBatch {
    pub(super) fn with<T>(&self, flush: &dyn Fn(), gather: impl FnOnce() -> T) -> T {
        /// It acts on a panic too.
        struct Restore<'a>(&'a OpenBatch, Option<NonNull<dyn Fn()>>);

        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.0.set(self.1);
            }
        }

        // SAFETY: only the lifetime changes, and the pointer is removed before this returns.
        let flush = unsafe {
            std::mem::transmute::<NonNull<dyn Fn() + '_>, NonNull<dyn Fn()>>(flush.into())
        };
        let _restore = Restore(self, self.0.replace(Some(flush)));
        gather()
    }

    /// Tells whether a list is being gathered.
    pub(super) fn flush(&self) -> bool {
        // SAFETY: by the invariant, its `with` is running further up this thread's stack.
        self.0.get().map(|flush| unsafe { flush.as_ref()() }).is_some()
    }
}
