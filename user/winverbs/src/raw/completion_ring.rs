//! The polling end of a completion ring. Polling is what frees the entries of work rings.

use std::mem::offset_of;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use winverbs_abi::ring::{
    CompletionEntry, CompletionFlags, CompletionKind, Ring, Shape, TIME_OFFSET, WorkStatus,
};
use winverbs_abi::{CqCreate, CqResize, Handle, Span, Status};
use winverbs_locks::Mutex;

use super::work_ring::Retired;
use crate::host::pages::sized;
use crate::host::ring_memory::{RingMemory, indexes};
use crate::host::session::Object;
use crate::{Device, Error, Result};

/// `T` is what the layer above keeps for each work queue that completes here.
pub struct CompletionRing<T> {
    pub(crate) object: Object,
    first: RingMemory,
    consumer: Mutex<Consumer<T>>,
    pub(crate) has_been_waited_on: AtomicBool,
    device: Device,
    shape: fn(u32) -> Shape,
}

struct Consumer<T> {
    /// Where the entries have been since a resize. The header stays, as it is read without a lock.
    moved: Option<RingMemory>,
    /// By place. A completion carries its queue's place: see [`driver_context`].
    queues: Vec<Option<WorkQueue<T>>>,
    free_places: Vec<u32>,
}

/// A send or receive queue that completes here.
pub(crate) struct WorkQueue<T> {
    pub(crate) qp: Handle,
    /// The application's, for its completions.
    pub(crate) context: u64,
    pub(crate) retired: Arc<Retired>,
    pub(crate) owner: T,
}

/// The context that the driver is given for a queue pair: the places of its two queues.
pub(crate) fn driver_context([sends, receives]: [u32; 2]) -> u64 {
    u64::from(receives) << 32 | u64::from(sends)
}

#[inline]
fn place_of(entry: &CompletionEntry) -> u32 {
    let is_receive = entry.kind >= CompletionKind::Receive as u32;
    (entry.qp_context >> if is_receive { 32 } else { 0 }) as u32
}

fn allocate(
    device: &Device,
    action: &'static str,
    depth: usize,
    shape: fn(u32) -> Shape,
) -> Result<RingMemory> {
    let most = device.object().session.limits.max_cq_depth;
    Error::check_limit(action, "its depth", depth, most as usize)?;
    device.allocate_ring(action, shape(depth.next_power_of_two() as u32))
}

impl<T> CompletionRing<T> {
    pub(crate) fn new(device: &Device, depth: usize, shape: fn(u32) -> Shape) -> Result<Self> {
        const ACTION: &str = "create a completion queue";
        let (Object { session, handle }, first) =
            (device.object(), allocate(device, ACTION, depth, shape)?);
        let created = session.call(ACTION, CqCreate { device: *handle, ring: first.place() })?;
        let consumer = Consumer { moved: None, queues: Vec::new(), free_places: Vec::new() }.into();
        let (object, has_been_waited_on) = (session.own(created.handle), false.into());
        Ok(Self { object, first, consumer, has_been_waited_on, device: device.clone(), shape })
    }

    #[inline]
    pub(crate) fn header(&self) -> &Ring<'_> {
        self.first.ring()
    }

    #[inline]
    fn entries<'a>(&'a self, consumer: &'a Consumer<T>) -> &'a RingMemory {
        consumer.moved.as_ref().unwrap_or(&self.first)
    }

    pub(crate) fn depth(&self) -> u32 {
        self.entries(&self.consumer.lock()).ring().depth()
    }

    pub(crate) fn resize(&self, depth: usize) -> Result<()> {
        const ACTION: &str = "resize the completion queue";
        let (memory, mut consumer) =
            (allocate(&self.device, ACTION, depth, self.shape)?, self.consumer.lock());
        let resize = CqResize { cq: self.object.handle, ring: memory.place() };
        let end = self.object.session.call(ACTION, resize)?.produced;
        memory.copy_entries(self.entries(&consumer), self.header().consumer.load(Relaxed), end);
        consumer.moved = Some(memory);
        Ok(())
    }

    /// This only reads memory.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.header().producer.load(Acquire) == self.header().consumer.load(Relaxed)
    }

    /// Whether an unpolled completion from the index `start` on passes `test`, and the index after the
    /// last completion. A `start` that has been polled stands for the oldest that has not.
    pub fn peek(&self, start: u32, test: impl Fn(&CompletionEntry) -> bool) -> (bool, u32) {
        let (header, consumer) = (self.header(), self.consumer.lock());
        let (oldest, end) = (header.consumer.load(Relaxed), header.producer.load(Acquire));
        let is_unpolled = start.wrapping_sub(oldest) <= end.wrapping_sub(oldest);
        let ring = self.entries(&consumer).ring();
        let mut unpolled = indexes(if is_unpolled { start } else { oldest }, end);
        (unpolled.any(|index| test(&sized(ring.entry(index).read(0)))), end)
    }

    /// Lends the thread to the driver. A caller that has armed the queue is about to sleep.
    #[inline]
    pub fn progress(&self) {
        self.object.session.host.progress(self.header().signal.load(Relaxed) == 0);
    }

    /// Fails if the queue has stopped, and all its completions have been taken.
    #[inline]
    pub fn check(&self) -> Result<()> {
        // Read first: the driver adds nothing after a fault, so none can then be overlooked.
        match Status(self.header().state.load(Acquire)).into_result() {
            Err(status) if self.is_empty() => Err(Error::driver("poll", status)),
            _ => Ok(()),
        }
    }

    /// Takes up to `most` completions, with one lock and one update of the index. `each` gets the
    /// position, the entry, and of its queue the `T`, the context and the oldest index that it frees.
    #[inline(always)]
    pub fn take(
        &self,
        most: usize,
        mut each: impl FnMut(usize, &CompletionEntry, (&T, u64, u32)),
    ) -> usize {
        self.take_slots(
            most,
            #[inline(always)]
            |position, entry, _, queue| each(position, entry, queue),
        )
    }

    /// The same for one completion, with its time. That is 0 unless the queue is timed.
    #[inline]
    pub fn take_timed(&self) -> Option<(CompletionEntry, u64)> {
        let mut taken = None;
        self.take_slots(1, |_, entry, slot, _| {
            taken = Some((*entry, slot.read(TIME_OFFSET).unwrap_or(0)))
        });
        taken
    }

    #[inline(always)]
    fn take_slots(
        &self,
        most: usize,
        mut each: impl FnMut(usize, &CompletionEntry, Span<'_>, (&T, u64, u32)),
    ) -> usize {
        let (header, consumer) = (self.header(), self.consumer.lock());
        let (entries, queues) = (*self.entries(&consumer).ring(), &consumer.queues[..]);
        let (mut next, end) = (header.consumer.load(Relaxed), header.producer.load(Acquire));
        let mut count = 0;
        while next != end && count < most {
            let slot = entries.entry(next);
            // SAFETY: the ring was made for these entries and is aligned for them. The driver leaves
            // this one alone until the consumer's index has passed it.
            let found = unsafe { &*slot.as_ptr().cast::<CompletionEntry>() };
            next = next.wrapping_add(1);
            // A queue pair that has been dropped or reset has withdrawn its completions.
            let Some(queue) = queue_of(queues, found) else { continue };
            let (oldest, index) = (queue.retired.count.load(Relaxed), found.index);
            if queue.retired.depth.is_some_and(|depth| index.wrapping_sub(oldest) >= depth.get()) {
                continue;
            }
            each(count, found, slot, (&queue.owner, queue.context, oldest));
            match queue.retired.depth {
                Some(_) => queue.retired.count.store(index.wrapping_add(1), Release),
                None => drop(queue.retired.count.fetch_add(1, Release)),
            }
            count += 1;
        }
        header.consumer.store(next, Release);
        count
    }

    /// A place for a work queue, until [`release`](Self::release).
    pub(crate) fn reserve(&self) -> u32 {
        let Consumer { queues, free_places, .. } = &mut *self.consumer.lock();
        free_places.pop().unwrap_or_else(|| {
            queues.push(None);
            queues.len() as u32 - 1
        })
    }

    pub(crate) fn attach(&self, place: u32, queue: WorkQueue<T>) {
        self.consumer.lock().queues[place as usize] = Some(queue);
    }

    pub(crate) fn release(&self, place: u32) {
        let mut consumer = self.consumer.lock();
        let _queue = consumer.queues[place as usize].take();
        consumer.free_places.push(place);
        drop(consumer);
    }

    /// Frees the entries of a queue pair's own ring up to `posted`, which the driver has forgotten,
    /// so that their completions are skipped. `each` gets the oldest index that is freed.
    pub(crate) fn withdraw_own(&self, place: u32, posted: u32, each: impl FnOnce(u32)) {
        if let Some(queue) = &self.consumer.lock().queues[place as usize] {
            each(queue.retired.count.load(Relaxed));
            queue.retired.count.store(posted, Release);
        }
    }

    /// Voids the unpolled completions of receives that a queue pair has taken from a shared queue.
    pub(crate) fn withdraw_shared(&self, place: u32, mut each: impl FnMut(&CompletionEntry, &T)) {
        let (header, consumer) = (self.header(), self.consumer.lock());
        for index in indexes(header.consumer.load(Relaxed), header.producer.load(Acquire)) {
            let bytes = self.entries(&consumer).ring().entry(index);
            let entry: CompletionEntry = sized(bytes.read(0));
            if let Some(queue) =
                queue_of(&consumer.queues, &entry).filter(|_| place_of(&entry) == place)
            {
                sized(bytes.write(offset_of!(CompletionEntry, qp), &Handle::NONE));
                each(&entry, &queue.owner);
                queue.retired.count.fetch_add(1, Release);
            }
        }
    }
}

impl<T> Drop for CompletionRing<T> {
    fn drop(&mut self) {
        // Its queue pairs are gone, and the driver touches the ring only for them.
        if !*self.has_been_waited_on.get_mut() {
            self.object.destroy_later();
        }
    }
}

#[inline]
fn queue_of<'a, T>(
    queues: &'a [Option<WorkQueue<T>>],
    entry: &CompletionEntry,
) -> Option<&'a WorkQueue<T>> {
    queues.get(place_of(entry) as usize)?.as_ref().filter(|queue| queue.qp == entry.qp)
}

/// The error of work that has failed. Making it logs it.
#[cold]
pub fn failure(entry: &CompletionEntry) -> Error {
    let action = match CompletionKind::from_code(entry.kind) {
        Some(CompletionKind::Send) => "send",
        Some(CompletionKind::Write) => "write",
        Some(CompletionKind::Read) => "read",
        Some(CompletionKind::CompareSwap) => "compare and swap",
        Some(CompletionKind::FetchAdd) => "fetch and add",
        Some(CompletionKind::BindWindow) => "bind the window",
        Some(CompletionKind::LocalInvalidate) => "invalidate the key",
        _ => "receive",
    };
    if entry.flags & CompletionFlags::DISCONNECTED.bits() != 0 {
        return Error::disconnect(action);
    }
    Error::work(action, WorkStatus::from_code(entry.status).unwrap_or(WorkStatus::LocalOperation))
}
