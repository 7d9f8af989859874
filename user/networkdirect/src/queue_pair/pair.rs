//! A queue pair, as its interface and its connector share it.

use std::sync::{Arc, Weak};

use winverbs::{Access, QpChange, QpConfig, QpState, SharedReceiveQueue};
use winverbs_abi::limits::{INLINE_BYTES, QUEUE_DEPTH, SEGMENTS};
use winverbs_abi::ring::{Segment, SendEntry, SendFlags};
use winverbs_locks::Mutex;

use crate::address::PORT;
use crate::domain::Domain;
use crate::results::Results;
use crate::spi::Sge;
use crate::status::{Result, Status, require};
use crate::work::{next_entry, put_inline, put_segments, write_receive};

/// What fits into a send entry of two cache lines. Every queue pair has room for this much inline
/// data, and for as many segments as fit there.
pub(crate) const INLINE_THRESHOLD: u32 = 80;

/// The connector that has a queue pair.
pub(crate) trait Owner: Send + Sync {
    /// The program has released the queue pair.
    fn let_go(&self);
}

pub(crate) struct Pair {
    pub(crate) qp: winverbs::QueuePair,
    /// Whoever holds it may post to the send ring.
    sends: Mutex<Sends>,
    /// The same for the receive ring.
    receives: Mutex<()>,
    /// Those of the receives, and of the initiator.
    queues: [Arc<Results>; 2],
    owner: Mutex<Option<Weak<dyn Owner>>>,
    pub(crate) domain: Arc<Domain>,
}

#[derive(Default)]
struct Sends {
    is_disconnected: bool,
    /// How many silent requests have been posted since the last that was not.
    silent: u32,
}

pub(crate) enum Receives<'a> {
    Own { depth: u32, segments: u32 },
    Shared(&'a SharedReceiveQueue),
}

impl Pair {
    /// The last array is the initiator's depth, its segments and its inline bytes.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        queues: [Arc<Results>; 2],
        context: usize,
        receives: Receives<'_>,
        [depth, segments, inline_bytes]: [u32; 3],
    ) -> Result<Self> {
        let check = |value, most, position| require(value <= most, Status::parameter(position));
        let config = QpConfig::new(&queues[1].cq).receive_cq(&queues[0].cq);
        let (config, position_of_segments) = match receives {
            Receives::Own { depth, segments } => {
                check(depth, QUEUE_DEPTH, 5)?;
                check(segments, SEGMENTS, 7)?;
                let config = config.max_receive_segments(segments.max(1) as usize);
                (config.receive_depth(depth as usize), 8)
            }
            Receives::Shared(srq) => (config.shared_receives(srq), 7),
        };
        check(depth, QUEUE_DEPTH, 6)?;
        check(segments, SEGMENTS, position_of_segments)?;
        check(inline_bytes, INLINE_BYTES, position_of_segments + 1)?;
        let config =
            config
                .send_depth(depth as usize)
                .max_send_segments(
                    segments.max(INLINE_THRESHOLD / size_of::<Segment>() as u32) as usize
                )
                .max_inline(inline_bytes.max(INLINE_THRESHOLD) as usize)
                .context(context as u64);
        // SAFETY: this crate posts only on raw rings.
        let qp = domain.pd.create_qp(&unsafe { config.posts_raw() })?;
        // Receives can be posted from here on. Connecting sets the peer's rights.
        qp.modify(&QpChange::to(QpState::Init).port(PORT).pkey_index(0).access(Access::empty()))?;
        let (sends, receives, owner) = Default::default();
        Ok(Self { qp, sends, receives, queues, owner, domain: domain.clone() })
    }

    /// # Safety
    /// If the request is inline, each piece must be null or memory of this process.
    #[inline(always)]
    pub(crate) unsafe fn post(&self, header: SendEntry, flags: SendFlags, list: &[Sge]) -> Result {
        let (ring, mut sends) = (&self.qp.raw().sends, self.sends.lock());
        require(!sends.is_disconnected, Status::CONNECTION_INVALID)?;
        // SAFETY: we hold the ring's lock.
        let entry = unsafe { next_entry(ring) }?;
        let count = match flags.contains(SendFlags::INLINE) {
            // SAFETY: as the caller promises.
            true => unsafe { put_inline(&entry, list) }?,
            false => put_segments(&entry, list)?,
        };
        sends.silent = if flags.contains(SendFlags::SIGNALLED) { 0 } else { sends.silent + 1 };
        // SAFETY: we hold the ring's lock, and no Rust reference covers the program's memory.
        let needs_doorbell = unsafe {
            entry.commit(&SendEntry { count, flags: flags.bits(), ..header });
            ring.publish()
        };
        drop(sends);
        self.ring_doorbell_if(needs_doorbell)
    }

    #[inline(always)]
    pub(crate) fn post_receive(&self, context: usize, list: &[Sge]) -> Result {
        let ring = self.qp.raw().receives().map_err(|_| Status::INVALID_DEVICE_REQUEST)?;
        let posting = self.receives.lock();
        // SAFETY: we hold the ring's lock.
        let needs_doorbell =
            unsafe { write_receive(ring, context, list).map(|()| ring.publish()) }?;
        drop(posting);
        self.ring_doorbell_if(needs_doorbell)
    }

    #[inline(always)]
    fn ring_doorbell_if(&self, is_needed: bool) -> Result {
        if is_needed { Ok(self.qp.raw().ring_doorbell()?) } else { Ok(()) }
    }

    pub(crate) fn flush(&self) -> Result {
        Ok(self.qp.modify(&QpChange::to(QpState::Error))?)
    }

    /// Later requests of the initiator are refused, where a flush alone would have them cancelled.
    pub(crate) fn note_disconnect(&self) {
        self.sends.lock().is_disconnected = true;
    }

    /// Fails if another connector has it, or if it has been connected or flushed.
    pub(crate) fn claim(&self, new: Weak<dyn Owner>) -> Result {
        let mut owner = self.owner.lock();
        if owner.is_some() || self.qp.state() != QpState::Init {
            // The driver's removal flushes it too, and is the better cause to give.
            return self.qp.query().map_err(Status::from).and(Err(Status::CONNECTION_ACTIVE));
        }
        *owner = Some(new);
        Ok(())
    }

    pub(crate) fn unclaim(&self) {
        *self.owner.lock() = None;
    }

    /// Disconnects it, and leaves a result for each outstanding request in its completion queue.
    pub(crate) fn close(&self) {
        let owner = self.owner.lock().take();
        owner.as_ref().and_then(Weak::upgrade).inspect(|owner| owner.let_go());
        let (rings, silent) = (self.qp.raw(), self.sends.lock().silent);
        let is_flushing = self.flush().is_ok();
        // The driver flushes long queues in steps. Silent requests may have succeeded already.
        loop {
            self.queues.iter().for_each(|queue| queue.save());
            let receives = rings.receives().map_or(0, |ring| ring.outstanding());
            let is_done = receives == 0 && rings.sends.outstanding() <= silent;
            let is_stuck = || self.queues.iter().any(|queue| queue.has_stopped());
            if is_done || !is_flushing || is_stuck() || rings.ring_doorbell().is_err() {
                return;
            }
            std::thread::yield_now();
        }
    }
}
