//! Posting to a queue pair's own rings.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use parking_lot::Mutex;
use winverbs_abi::ring::{Ring, Shape};
use winverbs_abi::{QpDoorbell, QpState};

use super::{QueuePair, Slots};
use crate::verbs::entries::{Bounds, Work};
use crate::{Error, ErrorKind, PostError, Result};

/// The library's end of a send or receive ring.
pub(super) struct WorkQueue {
    pub(super) offset: usize,
    pub(super) shape: Shape,
    pub(super) max_segments: usize,
    pub(super) slots: Arc<Slots>,
    /// The count of posted work. Its lock is the posting lock.
    pub(super) posted: Mutex<u32>,
}

impl WorkQueue {
    pub(super) fn new(offset: usize, shape: Shape, max_segments: usize) -> Self {
        let slots = Arc::new(Slots::new(shape.entries));
        Self { offset, shape, max_segments, slots, posted: 0.into() }
    }

    /// Where the next ring in the same pages may begin.
    pub(super) fn end(&self) -> usize {
        self.offset + self.shape.bytes() as usize
    }
}

impl QueuePair {
    /// Posts until the first failure, and then rings the doorbell once if the driver wants it.
    #[inline]
    pub(super) fn post<'a, W: Work<'a>>(
        &self,
        queue: &WorkQueue,
        works: impl IntoIterator<Item = W>,
    ) -> Result<(), PostError<W>> {
        let ring = self.pages.ring(queue.offset, queue.shape);
        let result = works.into_iter().try_for_each(|work| self.post_one(queue, &ring, work));
        fence(SeqCst);
        if ring.signal.load(Relaxed) != 0 {
            // It fails only where the driver no longer has the queue pair.
            let _ = self.object.session.call(W::ACTION, QpDoorbell { qp: self.object.handle });
        }
        result
    }

    /// The lock is not held while the caller's iterator runs, as that may post too.
    #[inline]
    fn post_one<'a, W: Work<'a>>(
        &self,
        queue: &WorkQueue,
        ring: &Ring<'_>,
        work: W,
    ) -> Result<(), PostError<W>> {
        let mut posted = queue.posted.lock();
        ring.prefetch_after(*posted);
        let state = QpState::from_code(ring.state.load(Acquire) as u8).unwrap_or(QpState::Error);
        let written = if !W::STATES.contains(&state) {
            let cause = format!("the queue pair is in the state {state:?}");
            Err(Error::new(ErrorKind::InvalidState, W::ACTION, cause))
        } else if queue.slots.room_after(*posted) == 0 {
            Err(W::queue_is_full())
        } else {
            let (pd, max_segments, max_inline) = (&self.pd, queue.max_segments, self.max_inline);
            work.write(
                &Bounds { pd, kind: self.kind, max_segments, max_inline },
                ring.entry(*posted),
            )
        };
        if let Err(error) = written {
            return Err(PostError { error, work });
        }
        let (memory, address) = work.into_parts();
        // SAFETY: we hold the posting lock, and have found room for the next index.
        unsafe { queue.slots.fill(*posted, memory, address) };
        *posted = posted.wrapping_add(1);
        ring.producer.store(*posted, Release);
        Ok(())
    }
}
