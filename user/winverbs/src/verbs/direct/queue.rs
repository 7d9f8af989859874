//! A send or receive queue: its locks, and the slots of its work.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use winverbs_locks::{Mutex, MutexGuard, ReentrantMutex};

use super::batch::OpenBatch;
use super::cq::Completions;
use super::ledger::{Ledger, Slot};
use super::report::{Note, Reporter};
use crate::verbs::entries::Work;

pub(super) struct Queue {
    posting: Mutex<()>,
    /// A list takes it first, and holds both while the caller's iterator runs, which may post too.
    listing: ReentrantMutex<OpenBatch>,
    /// The work of a list that is yet to be given to the provider.
    pub(super) batched: AtomicU32,
    pub(super) ledger: Ledger,
    depth: u32,
    pub(super) max_segments: u32,
    pub(super) cq: Arc<Completions>,
}

impl Queue {
    pub(super) fn new(
        cq: &Arc<Completions>,
        reporter: Reporter,
        depth: u32,
        max_segments: u32,
    ) -> Self {
        let (posting, listing) = (Mutex::new(()), ReentrantMutex::new(OpenBatch::default()));
        Self {
            posting,
            listing,
            batched: 0.into(),
            ledger: Ledger::new(reporter, depth as usize),
            depth,
            max_segments,
            cq: cq.clone(),
        }
    }

    /// The posting lock, if it is free.
    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, ()>> {
        self.posting.try_lock()
    }

    /// If this thread is in the middle of a list, it has the posting lock, and posts that list's work first.
    pub(super) fn lock(&self) -> (Option<MutexGuard<'_, ()>>, impl Deref<Target = OpenBatch>) {
        let listing = self.listing.lock();
        ((!listing.flush()).then(|| self.posting.lock()), listing)
    }

    pub(super) fn outstanding_or_batched(&self) -> u32 {
        self.ledger.outstanding() as u32 + self.batched.load(Relaxed)
    }

    /// For one more after `others` that are not posted yet. The caller holds the posting lock.
    pub(super) fn has_room(&self, others: usize) -> bool {
        others < self.depth as usize && self.slots().nth(others).is_some_and(Slot::is_free)
    }

    /// From that for the next work on.
    pub(super) fn slots(&self) -> impl Iterator<Item = &Slot> {
        std::iter::successors(Some(self.ledger.cursor()), |slot| Some(slot.next()))
    }

    /// Moves the memory of `works` into the next [slots](Self::slots), and has `post` give them to the
    /// device. Those from the position of a failure on are the caller's again, and the others never.
    ///
    /// # Safety
    /// The caller must hold the posting lock, and the queue must have room.
    pub(super) unsafe fn submit<'a, Why>(
        &self,
        works: &[ManuallyDrop<impl Work<'a>>],
        note: impl Fn(usize) -> Note,
        post: impl FnOnce() -> Result<(), (usize, Why)>,
    ) -> Result<(), (usize, Why)> {
        for (position, (work, slot)) in works.iter().zip(self.slots()).enumerate() {
            // SAFETY: as the caller promises.
            unsafe { slot.fill(work, note(position)) };
        }
        let result = post();
        let posted = result.as_ref().map_or_else(|(refused, _)| *refused, |()| works.len());
        // SAFETY: as the caller promises.
        unsafe { self.settle(works.len(), posted) };
        result
    }

    /// Moves on past the `posted` slots, and frees the rest of the `filled` ones.
    ///
    /// # Safety
    /// The caller must have held the posting lock since the fill, and the device must have refused that rest.
    #[inline(never)]
    pub(super) unsafe fn settle(&self, filled: usize, posted: usize) {
        // SAFETY: as the caller promises.
        self.slots().take(filled).skip(posted).for_each(|slot| unsafe { slot.unfill() });
        self.slots().nth(posted).into_iter().for_each(|next| self.ledger.move_to(next));
    }
}
