//! Polling a device's completion queue, and giving the memory of its work back.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use winverbs_abi::Status;
use winverbs_abi::ring::{Arm, CompletionEntry, CompletionFlags, CompletionKind, WorkStatus};
use winverbs_locks::Mutex;
use winverbs_system::{Polled, QueuePair, System};

use super::srq;
use crate::host::session::Object;
use crate::verbs::slots::Slots;
use crate::{Completion, Device, Error, Result};

/// Completions that one call takes from the device.
const BATCH: usize = 32;

pub(in crate::verbs) struct Completions {
    pub(in crate::verbs) object: Object,
    pub(super) queue: Arc<winverbs_system::CompletionQueue>,
    consumer: Mutex<Consumer>,
    _device: Device,
}

#[derive(Default)]
struct Consumer {
    /// By place, which is the upper half of their work's ids.
    queues: Vec<Option<(Reporter, Ledger)>>,
    free_places: Vec<u32>,
    /// The queue pairs whose receives come from a shared queue, by number.
    sharers: foldhash::HashMap<u32, (Reporter, Arc<srq::Receives>)>,
    /// Taken from the device to get at those of a queue pair that has gone. They come first.
    held: VecDeque<Polled>,
}

/// A queue pair that completes here.
pub(super) struct Reporter {
    pub(super) qp: Arc<QueuePair>,
    pub(super) context: u64,
}

/// What a work queue shares with its completion queue.
#[derive(Clone)]
pub(super) struct Ledger {
    pub(super) slots: Slots<Note>,
    /// The count of entries that polling has freed.
    pub(super) retired: Arc<AtomicU32>,
    pub(super) depth: u32,
}

/// What a device does not report of all work.
#[derive(Clone, Copy, Default)]
pub(super) struct Note {
    pub(super) id: u64,
    pub(super) kind: u32,
    pub(super) length: u32,
}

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

    #[inline]
    pub(in crate::verbs) fn take_into(&self, completions: &mut [Completion]) -> Result<usize> {
        let (mut consumer, mut room) = (self.consumer.lock(), [MaybeUninit::uninit(); BATCH]);
        let mut count = if consumer.held.is_empty() { 0 } else { consumer.take_held(completions) };
        while count < completions.len() {
            let wanted = BATCH.min(completions.len() - count);
            let found = self.queue.poll(&mut room[..wanted]);
            for polled in found {
                count += usize::from(consumer.deliver(polled, &mut completions[count]));
            }
            if found.len() < wanted {
                break;
            }
        }
        drop(consumer);
        match count {
            0 => self.queue.check().map(|()| 0).map_err(|status| Error::driver("poll", status)),
            _ => Ok(count),
        }
    }

    /// Takes all that the device's queue holds now.
    fn hold_back(&self, consumer: &mut Consumer) {
        let mut room = [MaybeUninit::uninit(); BATCH];
        // The child of a fork would take them from its parent.
        let is_ours =
            self.object.session.host.system().is_some_and(|system| !system.is_inherited());
        for _ in (0..=self.queue.capacity()).step_by(BATCH).take_while(|_| is_ours) {
            let found = self.queue.poll(&mut room);
            consumer.held.extend(found);
            if found.len() < BATCH {
                break;
            }
        }
    }

    /// Gives a work queue its place, until [`release`](Self::release).
    pub(super) fn attach(&self, reporter: Reporter, ledger: Ledger) -> u32 {
        let Consumer { queues, free_places, .. } = &mut *self.consumer.lock();
        let place = free_places.pop().unwrap_or(queues.len() as u32);
        queues.resize_with(queues.len().max(place as usize + 1), || None);
        queues[place as usize] = Some((reporter, ledger));
        place
    }

    pub(super) fn release(&self, place: u32) {
        let mut consumer = self.consumer.lock();
        let _queue = consumer.queues[place as usize].take();
        consumer.free_places.push(place);
        drop(consumer);
    }

    pub(super) fn attach_sharer(&self, reporter: Reporter, srq: Arc<srq::Receives>) {
        let _gone = self.consumer.lock().sharers.insert(reporter.qp.number, (reporter, srq));
    }

    pub(super) fn release_sharer(&self, qp: &Arc<QueuePair>) {
        let mut consumer = self.consumer.lock();
        let _sharer = consumer.has_sharer(qp).then(|| consumer.sharers.remove(&qp.number));
        drop(consumer);
    }

    /// Drops the memory of a queue's work up to `posted`, and its completions. Some devices leave those
    /// in the queue, where they would later free the memory of other work in the same slots.
    ///
    /// # Safety
    /// The device must have forgotten that work, and nothing may be posted to the queue meanwhile.
    pub(super) unsafe fn withdraw(&self, place: u32, ledger: &Ledger, posted: u32) {
        let mut consumer = self.consumer.lock();
        let oldest = ledger.retired.load(Relaxed);
        if oldest != posted {
            self.hold_back(&mut consumer);
            consumer.held.retain(|polled| polled.id() >> 32 != u64::from(place));
            // SAFETY: we hold the lock, and the caller promises the rest.
            unsafe { ledger.slots.clear(oldest, posted) };
            ledger.retired.store(posted, Release);
        }
    }

    /// Keeps the device's completions from a reset or a destroy, which may remove some.
    pub(super) fn keep_completions(&self) {
        self.hold_back(&mut self.consumer.lock());
    }

    /// Drops the receives that a queue pair has taken from a shared queue, and their completions.
    pub(super) fn withdraw_shared(&self, qp: &Arc<QueuePair>, srq: &srq::Receives) {
        let mut consumer = self.consumer.lock();
        if !consumer.has_sharer(qp) {
            return;
        }
        self.hold_back(&mut consumer);
        consumer.held.retain(|polled| {
            let is_its = srq.has_posted(polled.id()) && polled.qp_number() == qp.number;
            is_its.then(|| srq.take_back(polled.id())).is_none()
        });
    }
}

impl Consumer {
    /// Once it is destroyed, another queue pair may get its number.
    fn has_sharer(&self, qp: &Arc<QueuePair>) -> bool {
        self.sharers.get(&qp.number).is_some_and(|(reporter, _)| Arc::ptr_eq(&reporter.qp, qp))
    }

    #[cold]
    fn take_held(&mut self, completions: &mut [Completion]) -> usize {
        let mut count = 0;
        while let Some(polled) = self.held.pop_front_if(|_| count < completions.len()) {
            count += usize::from(self.deliver(&polled, &mut completions[count]));
        }
        count
    }

    /// Tells whether the completion is of work that is posted.
    #[inline(always)]
    fn deliver(&self, polled: &Polled, completion: &mut Completion) -> bool {
        let (place, index) = ((polled.id() >> 32) as usize, polled.id() as u32);
        let Some(Some((reporter, ledger))) = self.queues.get(place) else {
            return self.deliver_shared(polled, completion);
        };
        let oldest = ledger.retired.load(Relaxed);
        if index.wrapping_sub(oldest) >= ledger.depth {
            return false;
        }
        // SAFETY: we hold the lock, and the device is done with the work and with all before it.
        let note = unsafe { ledger.slots.give_back(oldest, index, &mut completion.memory) };
        ledger.retired.store(index.wrapping_add(1), Release);
        reporter.describe(polled, note, completion);
        true
    }

    #[inline(never)]
    fn deliver_shared(&self, polled: &Polled, completion: &mut Completion) -> bool {
        let sharer =
            self.sharers.get(&polled.qp_number()).filter(|(_, srq)| srq.has_posted(polled.id()));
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

impl Reporter {
    #[inline(always)]
    fn describe(
        &self,
        polled: &Polled,
        Note { id, kind, length }: Note,
        completion: &mut Completion,
    ) {
        let (qp_context, qp_number) = (self.context, polled.qp_number());
        if !polled.has_succeeded() {
            self.describe_failure(polled, id, kind, completion);
        } else if kind < CompletionKind::Receive as u32 {
            completion.entry =
                CompletionEntry { id, kind, length, qp_number, qp_context, ..<_>::default() };
        } else {
            completion.entry =
                CompletionEntry { id, qp_number, qp_context, ..polled.received(self.qp.kind) };
            completion.fit_buffers();
        }
    }

    #[cold]
    fn describe_failure(&self, polled: &Polled, id: u64, kind: u32, completion: &mut Completion) {
        let mut flags = CompletionFlags::empty();
        flags.set(
            CompletionFlags::DISCONNECTED,
            self.qp.note_failure() && polled.status() == WorkStatus::Flushed,
        );
        completion.entry = CompletionEntry {
            id,
            kind,
            status: polled.status() as u32,
            flags: flags.bits(),
            qp_number: self.qp.number,
            qp_context: self.context,
            ..CompletionEntry::default()
        };
        completion.fit_buffers();
    }
}
