//! Posting to a device's queue pair.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use winverbs_abi::QpState;
use winverbs_system::{Failure, Post, QueuePair};

use super::batch::{BATCH, Batch};
use super::ledger::Slot;
use super::list::{List, Request, Single};
use super::qp::Queues;
use crate::raw::{Header, Refusal};
use crate::verbs::entries::Work;
use crate::{Error, PostError, ProtectionDomain};

impl Queues {
    /// Plain work with one piece of memory is posted in the caller's own code, where most of it is constant.
    #[inline(always)]
    pub(in crate::verbs) fn post_one<'a, W: Work<'a, Header: Request>>(
        &self,
        pd: &ProtectionDomain,
        work: W,
    ) -> Result<(), PostError<W>>
    where
        QueuePair: Post<W::Header>,
    {
        // Once posted it holds nothing. A drop, even on a panic's path, would keep it out of registers.
        let (work, queue, qp) =
            (ManuallyDrop::new(work), &self.queues[W::Header::QUEUE], &*self.qp);
        let mut list = Single { segment: None, max_inline: self.max_inline };
        let Ok(header) = work.write(pd, qp.kind, &mut list) else {
            return self.post_in_full(pd, [ManuallyDrop::into_inner(work)]);
        };
        let Some(posting) = queue.try_lock() else {
            return self.post_in_full(pd, [ManuallyDrop::into_inner(work)]);
        };
        let (slot, segment) = (queue.ledger.cursor(), list.segment.unwrap_or_default());
        if !(slot.is_free() && qp.is_plain(&header, &[segment])) {
            drop(posting);
            return self.post_in_full(pd, [ManuallyDrop::into_inner(work)]);
        }
        let segments = &[segment][..usize::from(list.segment.is_some())];
        // SAFETY: we hold the posting lock, and the slot is the next free one. It keeps what the work names.
        let result = unsafe {
            slot.fill(&work, header.note());
            qp.post::<1>(
                1,
                #[inline(always)]
                |_| (header.with_id(slot.id()), segments),
            )
        };
        if let Err((position, errno)) = result {
            // SAFETY: we hold the posting lock still.
            unsafe { queue.settle(1, position) };
            drop(posting);
            let work = if position == 0 { Some(ManuallyDrop::into_inner(work)) } else { None };
            return Err(refusal(qp.refusal(errno), work));
        }
        queue.ledger.move_to(slot.next());
        drop(posting);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn post_in_full<'a, W: Work<'a, Header: Request>>(
        &self,
        pd: &ProtectionDomain,
        work: [W; 1],
    ) -> Result<(), PostError<W>>
    where
        QueuePair: Post<W::Header>,
    {
        let (_posting, [work]) = (self.queues[W::Header::QUEUE].lock(), work);
        self.post_alone(pd, work)
    }

    /// The caller holds the posting lock.
    fn post_alone<'a, W: Work<'a, Header: Request>>(
        &self,
        pd: &ProtectionDomain,
        work: W,
    ) -> Result<(), PostError<W>>
    where
        QueuePair: Post<W::Header>,
    {
        let (header, list) = match self.check(pd, &work, 0) {
            Ok(written) => written,
            Err(refusal) => return Err(PostError::refused(refusal.error::<W::Header>(), work)),
        };
        let (queue, works) = (&self.queues[W::Header::QUEUE], [ManuallyDrop::new(work)]);
        let id = queue.ledger.cursor().id();
        // SAFETY: the caller holds the posting lock, there is room, and the slot keeps what the work names.
        let result = unsafe {
            let post = || {
                self.qp.post_alone(header.with_id(id), list.segments(), queue.ledger.place_of(id))
            };
            queue.submit(&works, |_| header.note(), post)
        };
        result.map_err(|(position, why)| {
            refusal(why, works.into_iter().nth(position).map(ManuallyDrop::into_inner))
        })
    }

    /// Posts until the first refusal, a batch at a time.
    pub(in crate::verbs) fn post_list<'a, W: Work<'a, Header: Request>>(
        &self,
        pd: &ProtectionDomain,
        works: impl IntoIterator<Item = W>,
    ) -> Result<(), PostError<W>>
    where
        QueuePair: Post<W::Header>,
    {
        let queue = &self.queues[W::Header::QUEUE];
        let (locks, batch, failure) =
            (queue.lock(), RefCell::new(Batch::default()), Cell::new(None));
        let flush =
            || self.flush(&mut batch.borrow_mut()).unwrap_or_else(|it| failure.set(Some(it)));
        let check = || failure.take().map_or(Ok(()), Err);
        locks.1.with(&flush, || {
            for work in works {
                check()?;
                let others = batch.borrow().works.len();
                match self.check(pd, &work, others) {
                    Ok((header, list)) if self.qp.is_plain(&header, list.segments()) => {
                        batch.borrow_mut().push(work, header, list);
                        queue.batched.store(others as u32 + 1, Relaxed);
                        if others + 1 == BATCH {
                            flush();
                            check()?;
                        }
                    }
                    _ => {
                        flush();
                        check()?;
                        self.post_alone(pd, work)?;
                    }
                }
            }
            flush();
            check()
        })
    }

    /// The caller holds the posting lock. If the device refuses work that has passed our checks, the rest
    /// of the batch is dropped.
    fn flush<'a, W: Work<'a, Header: Request>>(
        &self,
        batch: &mut Batch<W, W::Header>,
    ) -> Result<(), PostError<W>>
    where
        QueuePair: Post<W::Header>,
    {
        let (queue, Batch { works, entries }) = (&self.queues[W::Header::QUEUE], batch);
        if works.is_empty() {
            return Ok(());
        }
        let ids: heapless::Vec<_, BATCH> = queue.slots().take(works.len()).map(Slot::id).collect();
        let request = |at: usize| (entries[at].0.with_id(ids[at]), entries[at].1.segments());
        // SAFETY: the caller holds the posting lock, nothing has been posted since room was found, and the
        // slots keep what the work names.
        let result = unsafe {
            queue.submit(
                works,
                |at| entries[at].0.note(),
                || self.qp.post::<BATCH>(ids.len(), request),
            )
        };
        queue.batched.store(0, Relaxed);
        entries.clear();
        let mut works = works.drain(..);
        result.map_err(|(position, errno)| {
            let mut refused = works.by_ref().skip(position).map(ManuallyDrop::into_inner);
            let first = refused.next();
            refused.for_each(drop);
            refusal(self.qp.refusal(errno), first)
        })
    }

    /// For one more after `others` that are not posted yet.
    #[inline(always)]
    fn check<'a, W: Work<'a, Header: Request>>(
        &self,
        pd: &ProtectionDomain,
        work: &W,
        others: usize,
    ) -> Result<(W::Header, List), Refusal> {
        let (queue, state) = (&self.queues[W::Header::QUEUE], self.qp.known_state());
        if W::Header::QUEUE == 1 && self.srq.is_some() {
            return Refusal::SharedReceives.fail();
        }
        if state < W::Header::FIRST_STATE as u8 {
            return Refusal::State(QpState::from_code(state).unwrap_or(QpState::Reset)).fail();
        }
        if !queue.has_room(others) {
            return Refusal::Full.fail();
        }
        let mut list = List::new(queue.max_segments as usize, self.max_inline);
        Ok((work.write(pd, self.qp.kind, &mut list)?, list))
    }
}

/// With no work, the provider has queued all of it, and has then failed to tell the device.
#[cold]
fn refusal<'a, W: Work<'a>>(why: Failure, work: Option<W>) -> PostError<W> {
    let error = Error::driver(W::Header::ACTION, why);
    PostError { error, is_posted: work.is_none(), work: work.unwrap_or_else(W::blank) }
}
