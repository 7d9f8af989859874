//! Polling a completion ring, and giving the memory of its work back.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use winverbs_abi::ring::{Arm, CompletionEntry};
use winverbs_locks::Mutex;

use crate::Completion;
use crate::raw::CompletionRing;
use crate::verbs::slots::{SharedSlots, Slots};

pub(in crate::verbs) type Completions = CompletionRing<MemoryOwner>;

/// Who holds the memory of a queue's work.
pub(in crate::verbs) enum MemoryOwner {
    Queue(Slots),
    Shared(Arc<Mutex<SharedSlots>>),
}

impl MemoryOwner {
    /// For work that is posted on a raw ring, and holds nothing.
    pub(super) fn nobody() -> Self {
        Self::Queue(Slots::new(0))
    }
}

impl Completions {
    pub(in crate::verbs) fn arm(&self, arm: Arm) {
        self.header().signal.fetch_or(arm.bits(), SeqCst);
        fence(SeqCst);
        self.object.session.host.stop_polling();
    }

    #[inline]
    pub(in crate::verbs) fn poll(&self, completions: &mut [Completion]) -> usize {
        if self.is_empty() {
            self.progress();
        }
        self.take_into(completions)
    }

    #[inline]
    pub(in crate::verbs) fn take_into(&self, completions: &mut [Completion]) -> usize {
        if self.is_empty() {
            return 0;
        }
        self.take(completions.len(), |position, found, (owner, qp_context, oldest)| {
            let completion = &mut completions[position];
            let Completion { entry, memory } = completion;
            *entry = CompletionEntry { qp_context, ..*found };
            match owner {
                MemoryOwner::Queue(slots) => {
                    // SAFETY: we hold the queue's lock, and the driver is done with the work.
                    unsafe { slots.give_back(oldest, found.index, memory) };
                }
                MemoryOwner::Shared(slots) => {
                    memory.clear();
                    (entry.id, *memory) = slots.lock().remove(found.id);
                }
            }
            completion.fit_buffers();
        })
    }
}
