//! Posting to a device's queue pair, and holding the memory of its work until that has completed.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use winverbs_abi::{QpKind, QpState};
use winverbs_locks::ReentrantMutex;
use winverbs_system::{Post, QpShape, QueuePair, System};

use super::batch::{BATCH, Batch, OpenBatch};
use super::cq::{Completions, Ledger, Note, Reporter};
use super::post::{List, Request};
use super::srq;
use crate::host::session::Object;
use crate::raw::{Header, Refusal};
use crate::verbs::entries::Work;
use crate::verbs::slots::Slots;
use crate::{Error, PostError, ProtectionDomain, QpConfig, Result};

pub(in crate::verbs) struct Queues {
    qp: Arc<QueuePair>,
    /// For sends, and for its own receives.
    queues: [Queue; 2],
    max_inline: usize,
    srq: Option<Arc<srq::Receives>>,
}

struct Queue {
    /// It is held while the caller's iterator runs, and that may post too.
    posting: ReentrantMutex<OpenBatch>,
    posted: AtomicU32,
    /// The work of a list that is yet to be given to the provider.
    batched: AtomicU32,
    ledger: Ledger,
    max_segments: usize,
    /// In the completion queue's table.
    place: u32,
    cq: Arc<Completions>,
}

impl Queues {
    /// The queues of `config` must be of the domain's provider.
    pub(in crate::verbs) fn new(
        action: &'static str,
        system: &System,
        pd: &ProtectionDomain,
        config: &QpConfig<'_>,
        init: Option<(u8, u16)>,
    ) -> Result<(Object, Self)> {
        let Object { session, handle } = pd.object();
        let cqs =
            [config.send_cq, config.receive_cq].map(|cq| cq.direct().expect("the provider's own"));
        let (srq, max_inline) =
            (config.srq.and_then(|srq| srq.direct()).cloned(), config.max_inline);
        let shape = QpShape {
            kind: config.kind,
            cqs: cqs.map(|cq| &cq.queue),
            depths: [config.send_depth, config.receive_depth],
            segments: [config.max_send_segments, config.max_receive_segments],
            srq: srq.as_ref().map(|srq| &srq.queue),
            max_inline,
            init,
        };
        let (handle, qp) =
            system.create_qp(*handle, &shape).map_err(|why| Error::driver(action, why))?;
        let reporter = || Reporter { qp: qp.clone(), context: config.context };
        let queues = [0, 1].map(|which| {
            let (depth, cq) = (qp.depths[which], cqs[which].clone());
            let ledger = Ledger {
                slots: Slots::new(depth.next_power_of_two()),
                retired: Arc::default(),
                depth,
            };
            let (place, max_segments) =
                (cq.attach(reporter(), ledger.clone()), shape.segments[which]);
            Queue {
                posting: ReentrantMutex::new(OpenBatch::default()),
                batched: 0.into(),
                posted: 0.into(),
                ledger,
                max_segments,
                place,
                cq,
            }
        });
        srq.iter().for_each(|srq| cqs[1].attach_sharer(reporter(), srq.clone()));
        Ok((session.own(handle), Self { qp, queues, max_inline, srq }))
    }

    pub(in crate::verbs) fn number(&self) -> u32 {
        self.qp.number
    }

    pub(in crate::verbs) fn kind(&self) -> QpKind {
        self.qp.kind
    }

    pub(in crate::verbs) fn depths(&self) -> [u32; 2] {
        self.qp.depths
    }

    pub(in crate::verbs) fn outstanding_sends(&self) -> u32 {
        self.queues[0].outstanding() + self.queues[0].batched.load(Relaxed)
    }

    pub(in crate::verbs) fn state(&self) -> QpState {
        self.qp.state()
    }

    #[inline(always)]
    pub(in crate::verbs) fn post_one<'a, W: Work<'a, Header: Request>>(
        &self,
        pd: &ProtectionDomain,
        mut work: W,
    ) -> Result<(), PostError<W>>
    where
        QueuePair: Post<W::Header>,
    {
        let queue = &self.queues[W::Header::QUEUE];
        let (_posting, mut list) = (queue.lock(), List::new(queue.max_segments, self.max_inline));
        let written =
            self.check_room::<W::Header>(0).and_then(|()| work.write(pd, self.kind(), &mut list));
        let header = match written {
            Ok(header) => header,
            Err(refusal) => return Err(PostError::refused(refusal.error::<W::Header>(), work)),
        };
        // SAFETY: we hold the posting lock, and there is room.
        match unsafe { self.submit::<W, 1>(std::slice::from_mut(&mut work), |_| (header, &list)) } {
            Ok(()) => Ok(()),
            Err((position, error)) => Err(refusal(error, (position == 0).then_some(work))),
        }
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
        let (posting, batch, failure) =
            (queue.lock(), RefCell::new(Batch::default()), Cell::new(None));
        let flush =
            || self.flush(&mut batch.borrow_mut()).unwrap_or_else(|it| failure.set(Some(it)));
        let check = || failure.take().map_or(Ok(()), Err);
        posting.with(&flush, || {
            for work in works {
                check()?;
                let (mut list, others) =
                    (List::new(queue.max_segments, self.max_inline), batch.borrow().works.len());
                match self
                    .check_room::<W::Header>(others)
                    .and_then(|()| work.write(pd, self.kind(), &mut list))
                {
                    Ok(header) if self.qp.is_plain(&header, list.segments()) => {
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
                        self.post_one(pd, work)?;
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
        if batch.works.is_empty() {
            return Ok(());
        }
        let Batch { works, entries } = batch;
        // SAFETY: the caller holds the posting lock, and nothing has been posted since room was found.
        let result =
            unsafe { self.submit::<W, BATCH>(works, |at| (entries[at].0, &entries[at].1)) };
        self.queues[W::Header::QUEUE].batched.store(0, Relaxed);
        let result = result.map_err(|(position, error)| {
            refusal(error, (position < works.len()).then(|| works.swap_remove(position)))
        });
        works.clear();
        entries.clear();
        result
    }

    /// For one more after `others` that are not posted yet.
    #[inline(always)]
    fn check_room<H: Request>(&self, others: usize) -> Result<(), Refusal> {
        let queue = &self.queues[H::QUEUE];
        if self.qp.known_state() >= H::FIRST_STATE as u8
            && queue.outstanding() + (others as u32) < queue.ledger.depth
        {
            return Ok(());
        }
        Err(self.lack_of_room(H::QUEUE, H::FIRST_STATE))
    }

    #[cold]
    fn lack_of_room(&self, queue: usize, first_state: QpState) -> Refusal {
        match QpState::from_code(self.qp.known_state()) {
            _ if queue == 1 && self.srq.is_some() => Refusal::SharedReceives,
            Some(state) if (state as u8) < first_state as u8 => Refusal::State(state),
            _ => Refusal::Full,
        }
    }

    /// Leaves those that are not posted as they were. A failure has the position of the first of those.
    ///
    /// # Safety
    /// The caller must hold the posting lock, and the queue must have room. `entry` must give what each
    /// work has written.
    #[inline(always)]
    unsafe fn submit<'a, 'b, W: Work<'a, Header: Request>, const MOST: usize>(
        &self,
        works: &mut [W],
        entry: impl Fn(usize) -> (W::Header, &'b List),
    ) -> Result<(), (usize, Error)>
    where
        QueuePair: Post<W::Header>,
    {
        let Queue { posted, ledger, place, .. } = &self.queues[W::Header::QUEUE];
        let first = posted.load(Relaxed);
        let index_of = |position: usize| first.wrapping_add(position as u32);
        // Before the post, since another thread may poll the completion at once.
        for (position, work) in works.iter_mut().enumerate() {
            let (id, kind, length) = entry(position).0.summary();
            // SAFETY: as the caller promises.
            unsafe {
                ledger.slots.fill(index_of(position), work, Note { id, kind: kind as u32, length })
            };
        }
        posted.store(index_of(works.len()), Release);
        let request = |position| {
            let (header, list) = entry(position);
            (
                header.with_id(u64::from(*place) << 32 | u64::from(index_of(position))),
                list.segments(),
            )
        };
        // SAFETY: the slots keep what the work names, and the caller promises the rest.
        unsafe { self.qp.post::<MOST>(works.len(), request) }.map_err(|(refused, why)| {
            for (position, work) in works.iter_mut().enumerate().skip(refused) {
                // SAFETY: the device has not taken it.
                unsafe { ledger.slots.empty(index_of(position), work) };
            }
            posted.store(index_of(refused), Release);
            (refused, Error::driver(W::Header::ACTION, why))
        })
    }

    /// Keeps other threads from posting, for a reset.
    pub(in crate::verbs) fn stop_posting(&self) -> impl Sized {
        let locks = self.queues.each_ref().map(Queue::lock);
        self.srq.iter().for_each(|_| self.queues[1].cq.keep_completions());
        locks
    }

    /// Before a destroy. That could remove the completions which tell what it has taken from a shared
    /// queue, or give its number to another queue pair.
    pub(in crate::verbs) fn return_shared_receives(&self) {
        if let Some(srq) = &self.srq {
            self.qp.fail();
            self.queues[1].cq.withdraw_shared(&self.qp, srq);
        }
    }

    /// Drops the memory of all unpolled work, and its completions.
    ///
    /// # Safety
    /// The device must have forgotten that work, and nothing may be posted meanwhile.
    pub(in crate::verbs) unsafe fn withdraw(&self) {
        for Queue { cq, place, ledger, posted, .. } in &self.queues {
            // SAFETY: as the caller promises.
            unsafe { cq.withdraw(*place, ledger, posted.load(Acquire)) };
        }
        self.srq.iter().for_each(|srq| self.queues[1].cq.withdraw_shared(&self.qp, srq));
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.queues[1].cq.release_sharer(&self.qp);
        self.queues.iter().for_each(|queue| queue.cq.release(queue.place));
    }
}

impl Queue {
    /// If this thread is in the middle of a list, the work that has come so far is posted first.
    #[inline(always)]
    fn lock(&self) -> impl std::ops::Deref<Target = OpenBatch> {
        let posting = self.posting.lock();
        posting.flush();
        posting
    }

    #[inline(always)]
    fn outstanding(&self) -> u32 {
        let retired = self.ledger.retired.load(Acquire);
        self.posted.load(Acquire).wrapping_sub(retired)
    }
}

/// With no work, the provider has queued all of it, and has then failed to tell the device.
#[cold]
fn refusal<'a, W: Work<'a>>(error: Error, work: Option<W>) -> PostError<W> {
    PostError { error, is_posted: work.is_none(), work: work.unwrap_or_else(W::blank) }
}
