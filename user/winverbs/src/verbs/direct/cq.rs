//! Polling a device's completion queue, and giving the memory of its work back.

use std::collections::VecDeque;
use std::sync::Arc;

use winverbs_abi::Status;
use winverbs_abi::ring::{Arm, CompletionKind};
use winverbs_locks::Mutex;
use winverbs_system::{Polled, QueuePair, System};

use super::ledger::{self, Ledger};
use super::report::{Note, Reporter};
use super::srq;
use crate::host::session::Object;
use crate::{Completion, Device, Error, Result};

/// Completions that one call takes from the device.
const BATCH: usize = 16;

pub(in crate::verbs) struct Completions {
    pub(in crate::verbs) object: Object,
    pub(super) queue: Arc<winverbs_system::CompletionQueue>,
    consumer: Mutex<Consumer>,
    _device: Device,
}

/// Invariant: the id of each completion, here or in the device's queue, is that of a shared receive or the
/// address of a slot. A ledger is [withdrawn](Completions::withdraw) before it is freed.
#[derive(Default)]
struct Consumer {
    sharers: Sharers,
    room: [Polled; BATCH],
    /// Taken from the device to get at those of a queue pair that has gone. They come first.
    held: VecDeque<Polled>,
}

/// The queue pairs whose receives come from a shared queue, by number.
#[derive(Default)]
struct Sharers(foldhash::HashMap<u32, (Reporter, Arc<srq::Receives>)>);

impl Completions {
    pub(in crate::verbs) fn new(system: &System, device: &Device, depth: usize) -> Result<Self> {
        const ACTION: &str = "create a completion queue";
        let Object { session, handle } = device.object();
        Error::check_limit(ACTION, "its depth", depth, session.limits.max_cq_depth as usize)?;
        let (handle, queue) =
            system.create_cq(*handle, depth).map_err(|why| Error::driver(ACTION, why))?;
        Ok(Self {
            object: session.own(handle),
            queue,
            consumer: Mutex::default(),
            _device: device.clone(),
        })
    }

    pub(in crate::verbs) fn depth(&self) -> u32 {
        self.queue.depth()
    }

    pub(in crate::verbs) fn resize(&self, depth: usize) -> Result<()> {
        const ACTION: &str = "resize the completion queue";
        Error::check_limit(
            ACTION,
            "its depth",
            depth,
            self.object.session.limits.max_cq_depth as usize,
        )?;
        // A device says only that a size is invalid, and its queue may be larger than we have asked.
        let mut consumer = self.consumer.lock();
        if depth < self.depth() as usize {
            self.hold_back(&mut consumer);
        }
        if consumer.held.len() > depth.next_power_of_two() {
            return Err(Error::driver(ACTION, Status::QUEUE_TOO_SMALL));
        }
        self.queue.resize(depth).map_err(|why| Error::driver(ACTION, why))
    }

    pub(in crate::verbs) fn arm(&self, arm: Arm) {
        self.queue.arm(arm);
    }

    /// Successes of a queue pair's own queues are delivered in the caller's own code.
    #[inline(always)]
    pub(in crate::verbs) fn poll(&self, completions: &mut [Completion]) -> usize {
        let Some(mut consumer) = self.consumer.try_lock() else {
            return self.take_into(completions);
        };
        let Consumer { sharers, room, held } = &mut *consumer;
        if !held.is_empty() || completions.len() > BATCH {
            drop(consumer);
            return self.take_into(completions);
        }
        let found = self.queue.poll(&mut room[..completions.len()]);
        for (position, (polled, completion)) in found.iter().zip(&mut *completions).enumerate() {
            // SAFETY: we hold the lock, and the invariant holds.
            if !unsafe { ledger::deliver_next(polled, completion) } {
                // SAFETY: as above.
                return position
                    + unsafe {
                        sharers.deliver_all(&found[position..], &mut completions[position..])
                    };
            }
        }
        found.len()
    }

    #[inline]
    pub(in crate::verbs) fn check(&self) -> Result<()> {
        self.queue.check().map_err(|status| Error::driver("poll", status))
    }

    #[inline(never)]
    pub(in crate::verbs) fn take_into(&self, completions: &mut [Completion]) -> usize {
        let (Consumer { sharers, room, held }, mut count) = (&mut *self.consumer.lock(), 0);
        while let Some(polled) = held.pop_front_if(|_| count < completions.len()) {
            // SAFETY: we hold the lock, and the invariant holds.
            count += unsafe { sharers.deliver_all(&[polled], &mut completions[count..]) };
        }
        while count < completions.len() {
            let wanted = BATCH.min(completions.len() - count);
            let found = self.queue.poll(&mut room[..wanted]);
            // SAFETY: as above.
            count += unsafe { sharers.deliver_all(found, &mut completions[count..]) };
            if found.len() < wanted {
                break;
            }
        }
        count
    }

    /// Takes all that the device's queue holds now.
    fn hold_back(&self, Consumer { room, held, .. }: &mut Consumer) {
        // The child of a fork would take them from its parent.
        let is_ours =
            self.object.session.host.system().is_some_and(|system| !system.is_inherited());
        for _ in (0..=self.queue.capacity()).step_by(BATCH).take_while(|_| is_ours) {
            let found = self.queue.poll(room);
            held.extend(found);
            if found.len() < BATCH {
                break;
            }
        }
    }

    pub(super) fn attach_sharer(&self, reporter: Reporter, srq: Arc<srq::Receives>) {
        let _gone = self.consumer.lock().sharers.0.insert(reporter.qp.number, (reporter, srq));
    }

    pub(super) fn release_sharer(&self, qp: &Arc<QueuePair>) {
        let mut consumer = self.consumer.lock();
        let _sharer = consumer.sharers.has(qp).then(|| consumer.sharers.0.remove(&qp.number));
        drop(consumer);
    }

    /// Drops the memory of a queue's unpolled work, and its completions. Some devices leave those in the
    /// queue, where they would later free the memory of other work.
    ///
    /// # Safety
    /// The device must have forgotten that work, and nothing may be posted to the queue meanwhile.
    pub(super) unsafe fn withdraw(&self, ledger: &Ledger) {
        let mut consumer = self.consumer.lock();
        self.hold_back(&mut consumer);
        consumer.held.retain(|polled| !ledger.has(polled.id()));
        // SAFETY: we hold the lock, and the caller promises the rest.
        unsafe { ledger.clear() };
    }

    /// Keeps the device's completions from a reset or a destroy, which may remove some.
    pub(super) fn keep_completions(&self) {
        self.hold_back(&mut self.consumer.lock());
    }

    /// Drops the receives that a queue pair has taken from a shared queue, and their completions.
    pub(super) fn withdraw_shared(&self, qp: &Arc<QueuePair>, srq: &srq::Receives) {
        let mut consumer = self.consumer.lock();
        if !consumer.sharers.has(qp) {
            return;
        }
        self.hold_back(&mut consumer);
        consumer.held.retain(|polled| {
            let is_its = srq.has_posted(polled.id()) && polled.qp_number() == qp.number;
            is_its.then(|| srq.take_back(polled.id())).is_none()
        });
    }
}

impl Sharers {
    /// Once it is destroyed, another queue pair may get its number.
    fn has(&self, qp: &Arc<QueuePair>) -> bool {
        self.0.get(&qp.number).is_some_and(|(reporter, _)| Arc::ptr_eq(&reporter.qp, qp))
    }

    /// Returns how many were of work that is posted.
    ///
    /// # Safety
    /// The caller must hold the consumer's lock, and the completions must be the queue's.
    #[inline(never)]
    unsafe fn deliver_all(&self, found: &[Polled], completions: &mut [Completion]) -> usize {
        found.iter().fold(0, |count, polled| {
            let completion = &mut completions[count];
            // SAFETY: as the caller promises.
            count
                + usize::from(
                    unsafe { ledger::deliver(polled, completion) }
                        || self.deliver(polled, completion),
                )
        })
    }

    fn deliver(&self, polled: &Polled, completion: &mut Completion) -> bool {
        let sharer = self.0.get(&polled.qp_number()).filter(|(_, srq)| srq.has_posted(polled.id()));
        let Some((reporter, srq)) = sharer else { return false };
        let (id, memory) = srq.take_back(polled.id());
        completion.memory = memory;
        reporter.describe(
            polled,
            Note { id, kind: CompletionKind::Receive as u32, length: 0 },
            completion,
        );
        true
    }
}
