//! A queue pair's rings, and holding the memory of their work until that has completed.

use std::sync::Arc;

use winverbs_abi::ring::{ReceiveEntry, Shape};
use winverbs_abi::{Handle, QpCreate, QpKind, QpState};
use winverbs_locks::ReentrantMutex;

use super::cq::{Completions, MemoryOwner};
use super::srq;
use crate::host::session::Object;
use crate::raw::completion_ring::{WorkQueue, driver_context};
use crate::raw::work_ring::Receives;
use crate::raw::{Header, WorkRing, WorkRings};
use crate::verbs::entries::Work;
use crate::verbs::slots::Slots;
use crate::{Error, PostError, ProtectionDomain, QpConfig, ReceiveWork, Result, SendWork};

pub(in crate::verbs) struct Queues {
    /// Dropped before `receives`, which keeps the memory that is posted to a shared ring.
    pub(in crate::verbs) rings: WorkRings,
    sends: Queue,
    receives: Queue,
}

/// What the safe layer adds to a send or a receive ring.
struct Queue {
    /// It is held while the caller's iterator runs, and that may post too.
    posting: ReentrantMutex<()>,
    /// Absent if the ring is shared or raw.
    slots: Option<Slots>,
    cq: Arc<Completions>,
    /// In the completion queue's table.
    place: u32,
}

impl Queue {
    fn on(cq: &Arc<Completions>) -> Self {
        Self { posting: ReentrantMutex::new(()), slots: None, cq: cq.clone(), place: cq.reserve() }
    }

    fn attach_own(&mut self, qp: Handle, config: &QpConfig<'_>, ring: &WorkRing<impl Header>) {
        self.slots = (!config.posts_raw).then(|| Slots::new(ring.depth()));
        let owner = self.slots.clone().map_or_else(MemoryOwner::nobody, MemoryOwner::Queue);
        let (context, retired) = (config.context, ring.retired.clone());
        self.cq.attach(self.place, WorkQueue { qp, context, retired, owner });
    }

    fn attach_shared(&self, qp: Handle, config: &QpConfig<'_>, srq: &srq::Receives) {
        let owner = if config.posts_raw {
            MemoryOwner::nobody()
        } else {
            MemoryOwner::Shared(srq.slots.clone())
        };
        let (context, retired) = (config.context, srq.ring.ring.lock().retired.clone());
        self.cq.attach(self.place, WorkQueue { qp, context, retired, owner });
    }

    /// # Safety
    /// As for [`Queues::withdraw`].
    unsafe fn withdraw_own(&self, posted: u32) {
        self.cq.withdraw_own(self.place, posted, |oldest| {
            // SAFETY: this runs under the completion queue's lock, and the caller promises the rest.
            self.slots.iter().for_each(|slots| unsafe { slots.clear(oldest, posted) });
        });
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.cq.release(self.place);
    }
}

#[expect(clippy::result_large_err, reason = "refused work comes back without an allocation")]
impl Queues {
    /// The queues of `config` must be of the domain's provider.
    pub(in crate::verbs) fn new(
        action: &'static str,
        pd: &ProtectionDomain,
        config: &QpConfig<'_>,
        init: Option<(u8, u16)>,
    ) -> Result<(Object, Self)> {
        let Object { session, handle } = pd.object();
        let QpConfig { kind, max_send_segments, max_receive_segments, max_inline, .. } = *config;
        let entries = |depth: usize| depth.next_power_of_two() as u32;
        let allocate = |shape| pd.device().allocate_ring(action, shape);
        let shape =
            Shape::sends(entries(config.send_depth), max_send_segments as u16, max_inline as u16);
        let send_ring = WorkRing::new(allocate(shape)?, max_send_segments, max_inline);
        let (mut sends, mut receives) =
            (Queue::on(config.send_cq.on_rings()), Queue::on(config.receive_cq.on_rings()));
        let mut create = QpCreate {
            pd: *handle,
            send_cq: config.send_cq.object().handle,
            receive_cq: config.receive_cq.object().handle,
            context: driver_context([sends.place, receives.place]),
            send_ring: send_ring.memory.place(),
            max_inline_bytes: max_inline as u32,
            max_send_segments: max_send_segments as u16,
            kind: kind as u8,
            ..QpCreate::default()
        };
        (create.init_port, create.pkey_index) = init.unwrap_or_default();
        let receive_ring = if let Some(srq) = config.srq {
            create.srq = srq.object().handle;
            Receives::Shared { _ring: srq.on_rings().ring.clone() }
        } else {
            create.max_receive_segments = max_receive_segments as u16;
            let shape = Shape::receives(entries(config.receive_depth), create.max_receive_segments);
            let ring = WorkRing::new(allocate(shape)?, max_receive_segments, 0);
            create.receive_ring = ring.memory.place();
            Receives::Own(ring)
        };

        let created = session.call(action, create)?;
        let (qp, object) = (created.handle, session.own(created.handle));
        let doorbell = session.host.doorbell(qp).map_err(|status| Error::driver(action, status))?;
        sends.attach_own(qp, config, &send_ring);

        config.srq.inspect(|srq| receives.attach_shared(qp, config, srq.on_rings()));
        let number = created.number;
        let rings = WorkRings { sends: send_ring, receives: receive_ring, kind, number, doorbell };
        rings.receives().iter().for_each(|ring| receives.attach_own(qp, config, ring));
        Ok((object, Self { rings, sends, receives }))
    }

    pub(in crate::verbs) fn number(&self) -> u32 {
        self.rings.number
    }

    pub(in crate::verbs) fn kind(&self) -> QpKind {
        self.rings.kind
    }

    /// Of the sends, and of its own receives.
    pub(in crate::verbs) fn depths(&self) -> [u32; 2] {
        [self.rings.sends.depth(), self.rings.receives().map_or(0, WorkRing::depth)]
    }

    pub(in crate::verbs) fn outstanding_sends(&self) -> u32 {
        self.rings.sends.outstanding()
    }

    pub(in crate::verbs) fn state(&self) -> QpState {
        self.rings.sends.state()
    }

    pub(in crate::verbs) fn posts_raw(&self) -> bool {
        self.sends.slots.is_none()
    }

    #[inline]
    pub(in crate::verbs) fn post_sends<'a>(
        &self,
        pd: &ProtectionDomain,
        works: impl IntoIterator<Item = SendWork<'a>>,
    ) -> Result<(), PostError<SendWork<'a>>> {
        self.post(pd, &self.sends, &self.rings.sends, works)
    }

    #[inline]
    pub(in crate::verbs) fn post_receives<'a>(
        &self,
        pd: &ProtectionDomain,
        works: impl IntoIterator<Item = ReceiveWork<'a>>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        match self.rings.receives() {
            Ok(ring) => self.post(pd, &self.receives, ring, works),
            Err(refusal) => works.into_iter().next().map_or(Ok(()), |work| {
                Err(PostError::refused(refusal.error::<ReceiveEntry>(), work))
            }),
        }
    }

    /// Posts until the first refusal, and then rings the doorbell once if the driver wants it.
    #[inline]
    fn post<'a, W: Work<'a>>(
        &self,
        pd: &ProtectionDomain,
        queue: &Queue,
        ring: &WorkRing<W::Header>,
        works: impl IntoIterator<Item = W>,
    ) -> Result<(), PostError<W>> {
        let slots = queue.slots.as_ref().expect("a queue pair that posts raw has no safe posts");
        let (posting, mut refused) = (queue.posting.lock(), None);
        for work in works {
            // SAFETY: we hold the posting lock.
            let written = unsafe { ring.next_entry() }
                .and_then(|mut entry| Ok((work.write(pd, self.rings.kind, &mut entry)?, entry)));
            let (header, entry) = match written {
                Ok(written) => written,
                Err(refusal) => {
                    refused = Some((refusal, work));
                    break;
                }
            };
            // SAFETY: we hold the posting lock, the entry is the next, and its slot keeps the memory.
            unsafe {
                slots.fill(entry.index, work);
                entry.commit(&header);
            }
        }
        // SAFETY: we hold the posting lock.
        let needs_doorbell = unsafe { ring.publish() };
        drop(posting);
        match (if needs_doorbell { self.rings.ring_doorbell() } else { Ok(()) }, refused) {
            (Ok(()), None) => Ok(()),
            (Ok(()), Some((why, work))) => Err(PostError::refused(why.error::<W::Header>(), work)),
            (Err(error), Some((_, work))) => Err(PostError::refused(error, work)),
            (Err(error), None) => Err(PostError { error, work: W::blank(), is_posted: true }),
        }
    }

    /// Keeps other threads from posting. A list that this thread is in the middle of is published,
    /// so that a reset has the driver forget it too.
    pub(in crate::verbs) fn stop_posting(&self) -> impl Sized {
        let locks = (self.sends.posting.lock(), self.receives.posting.lock());
        // SAFETY: we hold both posting locks.
        unsafe {
            self.rings.sends.publish();
            self.rings.receives().ok().map(|ring| ring.publish());
        }
        locks
    }

    /// Drops the memory of all unpolled work, whose completions are then skipped.
    ///
    /// # Safety
    /// The driver must have forgotten that work, and nothing may be posted meanwhile.
    pub(in crate::verbs) unsafe fn withdraw(&self) {
        // SAFETY: as the caller promises.
        unsafe { self.sends.withdraw_own(self.rings.sends.posted()) };
        match self.rings.receives().ok() {
            // SAFETY: as above.
            Some(ring) => unsafe { self.receives.withdraw_own(ring.posted()) },
            None => self.receives.cq.withdraw_shared(self.receives.place, |entry, owner| {
                if let MemoryOwner::Shared(slots) = owner {
                    let _memory = slots.lock().remove(entry.id);
                }
            }),
        }
    }
}
