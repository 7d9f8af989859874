//! Completion queues.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_abi::ring::{Arm, CompletionEntry, CompletionKind, Ring, Shape};
use winverbs_abi::{CqCreate, CqNotify, CqResize, Handle, Status};

use crate::host::pending::{Deadline, timed_out};
use crate::host::session::{Object, Session};
use crate::memory::{Held, Pages};
use crate::verbs::entries::{indexes, sized};
use crate::verbs::qp::Slots;
use crate::{Completion, Device, Error, Pending, Result, SharedReceiveQueue};

const WAIT: &str = "wait for a completion";

/// Where the work of any number of queue pairs reports its end. Clones share the queue.
///
/// ```
/// # let cq = winverbs::Provider::open()?.devices()?[0].create_cq(64)?;
/// let mut completions: [winverbs::Completion; 16] = Default::default();
/// let count = cq.poll(&mut completions)?;
/// for completion in &mut completions[..count] {
///     println!("connection {}: {:?}", completion.qp_context(), completion.result());
/// }
/// # Ok::<_, winverbs::Error>(())
/// ```
#[derive(Clone)]
pub struct CompletionQueue(Arc<Inner>);

struct Inner {
    object: Object,
    pages: Pages,
    shape: Shape,
    consumer: Mutex<Consumer>,
    _device: Device,
}

#[derive(Default)]
struct Consumer {
    /// By queue pair, and whether it is the receive queue.
    queues: foldhash::HashMap<(Handle, bool), Lender>,
    /// Where the entries have been since a resize. The header stays, as it is read without a lock.
    moved: Option<(Pages, Shape)>,
}

impl Consumer {
    #[inline]
    fn entries<'a>(&'a self, first: &Ring<'a>) -> Ring<'a> {
        self.moved.as_ref().map_or(*first, |(pages, shape)| pages.ring(0, *shape))
    }
}

/// Who holds the memory of a queue's work.
pub(crate) enum Lender {
    Queue(Arc<Slots>),
    Shared(SharedReceiveQueue),
}

#[inline]
fn entry_at(ring: &Ring<'_>, index: u32) -> (CompletionEntry, CompletionKind) {
    let entry: CompletionEntry = sized(ring.entry(index).read(0));
    (entry, CompletionKind::from_code(entry.kind).unwrap_or(CompletionKind::Send))
}

fn allocate(session: &Arc<Session>, action: &'static str, depth: usize) -> Result<(Pages, Shape)> {
    Error::check_limit(action, "its depth", depth, session.limits.max_cq_depth as usize)?;
    let shape = Shape::completions(depth.next_power_of_two() as u32);
    Ok((Pages::allocate(session, action, shape.bytes() as usize)?, shape))
}

/// What a notification waits for. A failure of the queue itself ends each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NotifyOn {
    /// The next completion.
    Completion,
    /// The next receive of a [solicited](crate::SendWork::solicited) message, or failed work.
    Solicited,
    /// Nothing else.
    Failure,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, depth: usize) -> Result<Self> {
        const ACTION: &str = "create a completion queue";
        let Object { session, handle } = device.object();
        let (pages, shape) = allocate(session, ACTION, depth)?;
        let created =
            session.call(ACTION, CqCreate { device: *handle, ring: pages.ring_place(0, shape) })?;
        let (object, consumer) = (session.own(created.handle), Mutex::default());
        Ok(Self(Arc::new(Inner { object, pages, shape, consumer, _device: device.clone() })))
    }

    /// How many completions it can hold.
    pub fn depth(&self) -> usize {
        self.0.consumer.lock().moved.as_ref().map_or(self.0.shape, |moved| moved.1).entries as usize
    }

    /// Gives it room for at least `depth` completions, while it is in use. It fails, and changes
    /// nothing, if it holds more than the new room.
    pub fn resize(&self, depth: usize) -> Result<()> {
        const ACTION: &str = "resize the completion queue";
        let Object { session, handle } = self.object();
        let (pages, shape) = allocate(session, ACTION, depth)?;
        let (header, mut consumer) = (self.ring(), self.0.consumer.lock());
        let resize = CqResize { cq: *handle, ring: pages.ring_place(0, shape) };
        let end = session.call(ACTION, resize)?.produced;
        let (old, new) = (consumer.entries(&header), pages.ring(0, shape));
        for index in indexes(header.consumer.load(Relaxed), end) {
            sized(new.entry(index).write(0, &entry_at(&old, index).0));
        }
        consumer.moved = Some((pages, shape));
        Ok(())
    }

    /// Fills the start of `completions`, oldest first, and returns how many there were. It never
    /// blocks or allocates. If there are none it first lends the thread to the driver.
    ///
    /// Failed work is a completion like any other. An error means that the queue itself has
    /// failed, and comes only after every completion before that has been returned.
    #[inline]
    pub fn poll(&self, completions: &mut [Completion]) -> Result<usize> {
        let ring = self.ring();
        // Who has armed the queue polls once more and then sleeps.
        self.poll_ring(&ring, completions, ring.signal.load(Relaxed) == 0)
    }

    /// Like [`poll`](Self::poll), but waits for at least one completion.
    pub fn wait(&self, completions: &mut [Completion], timeout: Duration) -> Result<usize> {
        let is_pointless = completions.is_empty();
        let (ring, deadline) = (self.ring(), Deadline::after(timeout));
        let mut attempt =
            |will_poll_again| match self.poll_ring(&ring, completions, will_poll_again) {
                Ok(0) if !is_pointless => None,
                result => Some(result),
            };
        if let Some(result) = deadline.spin(|| attempt(true)) {
            return result;
        }
        while !deadline.has_passed() {
            let event = self.start_notify(NotifyOn::Completion)?;
            if let Some(result) = attempt(false) {
                return result;
            }
            event.sleep(deadline);
            if let Some(result) = attempt(false) {
                return result;
            }
            if event.is_complete() {
                event.wait(Duration::ZERO)?;
            }
        }
        Err(timed_out(WAIT, timeout))
    }

    /// Waits for an event that comes after this call, as [`start_notify`](Self::start_notify) does.
    pub fn notify(&self, on: NotifyOn, timeout: Duration) -> Result<()> {
        self.start_notify(on)?.wait(timeout)
    }

    /// Arms the queue. Completions that are in it already raise no event, so poll once more
    /// before you wait. An event ends every notification that waits for completions.
    pub fn start_notify(&self, on: NotifyOn) -> Result<Pending<()>> {
        let Object { session, handle } = &self.0.object;
        let arm = match on {
            NotifyOn::Completion => Arm::ANY,
            NotifyOn::Solicited => Arm::SOLICITED,
            NotifyOn::Failure => Arm::empty(),
        };
        let notify = CqNotify { cq: *handle, errors_only: arm.is_empty().into(), ..<_>::default() };
        let event = Pending::start(session, WAIT, notify, |done| done.map(drop))?;
        if !arm.is_empty() {
            self.ring().signal.fetch_or(arm.bits(), SeqCst);
            fence(SeqCst);
            session.host.stop_polling();
        }
        Ok(event)
    }

    #[inline]
    fn poll_ring(
        &self,
        ring: &Ring<'_>,
        completions: &mut [Completion],
        will_poll_again: bool,
    ) -> Result<usize> {
        let is_empty = || ring.producer.load(Acquire) == ring.consumer.load(Relaxed);
        if is_empty() {
            self.0.object.session.host.progress(will_poll_again);
        }
        // Read first: the driver adds nothing after a fault, so none can then be overlooked.
        let fault = Status(ring.state.load(Acquire)).into_result();
        match if is_empty() { 0 } else { self.drain(ring, completions) } {
            0 if is_empty() => fault.map(|()| 0).map_err(|status| Error::driver("poll", status)),
            count => Ok(count),
        }
    }

    /// One lock and one update of the index, however many are taken.
    #[inline]
    fn drain(&self, ring: &Ring<'_>, completions: &mut [Completion]) -> usize {
        let consumer = self.0.consumer.lock();
        let (queues, entries) = (&consumer.queues, consumer.entries(ring));
        let (mut next, end) = (ring.consumer.load(Relaxed), ring.producer.load(Acquire));
        let mut count = 0;
        while let Some(completion) = completions.get_mut(count).filter(|_| next != end) {
            let (entry, kind) = entry_at(&entries, next);
            next = next.wrapping_add(1);
            let memory = &mut completion.memory;
            let retired = match queues.get(&(entry.qp, kind.is_receive())) {
                // SAFETY: we hold the lock of the slots' queue, and the driver is done with the work.
                Some(Lender::Queue(slots)) => unsafe { slots.retire_through(entry.index, memory) },
                Some(Lender::Shared(srq)) => srq.retire(entry.index).map(|held| *memory = held),
                None => None,
            };
            // Its queue pair has been dropped or reset.
            let Some(()) = retired else { continue };
            if kind.is_receive() {
                let is_placed = kind == CompletionKind::Receive;
                memory.set_received(if is_placed { entry.length as usize } else { 0 });
            }
            completion.entry = entry;
            count += 1;
        }
        ring.consumer.store(next, Release);
        count
    }

    #[inline]
    fn ring(&self) -> Ring<'_> {
        self.0.pages.ring(0, self.0.shape)
    }

    pub(crate) fn object(&self) -> &Object {
        &self.0.object
    }

    pub(crate) fn attach(&self, queue: (Handle, bool), lender: Lender) {
        self.0.consumer.lock().queues.insert(queue, lender);
    }

    pub(crate) fn detach(&self, queue: (Handle, bool)) {
        self.0.consumer.lock().queues.remove(&queue);
    }

    /// Drops the memory of a queue's unpolled work, whose completions are then skipped. A queue of
    /// its own needs this only if it lives on, and then gives its count of `posted` work.
    ///
    /// # Safety
    /// The driver must have forgotten that work, and nothing may be posted to the queue meanwhile.
    pub(crate) unsafe fn withdraw(&self, queue: (Handle, bool), posted: Option<u32>) {
        let (consumer, ring) = (self.0.consumer.lock(), self.ring());
        match (consumer.queues.get(&queue), posted) {
            (Some(Lender::Queue(slots)), Some(posted)) => {
                // SAFETY: we hold the lock of the slots' queue, and the caller promises the rest.
                unsafe { slots.retire_through(posted.wrapping_sub(1), &mut Held::Nothing) };
            }
            (Some(Lender::Shared(srq)), _) => {
                for index in indexes(ring.consumer.load(Relaxed), ring.producer.load(Acquire)) {
                    let (entry, kind) = entry_at(&consumer.entries(&ring), index);
                    if (entry.qp, kind.is_receive()) == queue {
                        srq.retire(entry.index);
                    }
                }
            }
            _ => {}
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "CompletionQueue(depth {})", self.depth())
    }
}
