//! Completion queues.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::fence;

use winverbs_abi::ring::{Arm, CompletionEntry, Ring, Shape, WorkStatus};
use winverbs_abi::{CqCreate, CqNotify, CqResize, CqResized, Created, OutOfBounds, Status, limits};
use winverbs_framework::{Lock, Passive, Platform, Request, Shared, heap};

use crate::Provider;
use crate::device::adapter::Adapter;
use crate::ioctl::dispatch::{Pend, Serve, or_fail};
use crate::ioctl::objects::Object;
use crate::queue::ring::MappedRing;
use crate::queue::waiters::Waiters;

/// The tag of a waiter that an ordinary completion wakes.
const WANTS_COMPLETIONS: u64 = 1;

pub(crate) struct Cq<P: Platform> {
    pub(crate) adapter: Shared<Adapter<P>>,
    pub(crate) waiters: Waiters<P>,
    ring: MappedRing<P>,
    producer: Lock<P, Producer<P>>,
}

struct Producer<P: Platform> {
    produced: u32,
    /// Where the entries have been since a resize. The header stays, as it is read without a lock.
    moved: Option<MappedRing<P>>,
    /// What has stopped the queue for good.
    health: Result<(), Status>,
}

impl<P: Platform> Cq<P> {
    /// Fails if the queue has stopped, in which case the queue pair must stop too.
    #[inline]
    pub(crate) fn push(&self, entry: &CompletionEntry, solicited: bool) -> Result<(), Status> {
        let Producer { produced, moved, health } = &mut *self.producer.lock();
        (*health)?;
        let is_urgent = solicited || entry.status != WorkStatus::Success as u32;
        let (index, wakes) = (*produced, if is_urgent { Arm::all() } else { Arm::ANY });
        let depth = moved.as_ref().unwrap_or(&self.ring).shape.entries;
        let check_room = |ring: &Ring<'_>| match index.wrapping_sub(ring.consumer.load(Acquire)) {
            waiting if waiting < depth => Ok(()),
            waiting if waiting == depth => Err(Status::CQ_OVERRUN),
            _ => Err(Status::RING_CORRUPT),
        };
        let write = |ring: &Ring<'_>| {
            ring.prefetch_after(index);
            ring.entry(index).write(0, entry)
        };
        let publish = |ring: &Ring<'_>| {
            ring.producer.store(index.wrapping_add(1), Release);
            fence(SeqCst);
            if ring.signal.load(Relaxed) & wakes.bits() != 0 {
                ring.signal.store(0, SeqCst);
                self.waiters.raise();
            }
        };
        let corrupt = |OutOfBounds| Status::RING_CORRUPT;
        *health = match moved {
            None => self.header(|ring| {
                check_room(ring)?;
                write(ring).map(|()| publish(ring)).map_err(corrupt)
            }),
            Some(moved) => self.header(check_room).and_then(|()| {
                moved.with(|ring| write(&ring)).map_err(corrupt)?;
                self.header(|ring| {
                    publish(ring);
                    Ok(())
                })
            }),
        };
        *produced = index.wrapping_add(1);
        health.inspect_err(|status| self.announce_stop(*status))
    }

    /// Completes the waiters for an event that `push` has raised. No lock may be held.
    #[inline]
    pub(crate) fn deliver(&self) {
        self.waiters.deliver(|label| label.tag == WANTS_COMPLETIONS);
    }

    /// The queue goes on taking flushed work, so that buffers return to their owners.
    pub(crate) fn handle_adapter_change(&self) {
        if let Err(status) = self.adapter.check_present() {
            self.waiters.end(status);
        }
    }

    #[inline]
    fn header<T>(&self, access: impl FnOnce(&Ring<'_>) -> Result<T, Status>) -> Result<T, Status> {
        self.ring.with(|ring| Ok(access(&ring))).unwrap_or(Err(Status::RING_CORRUPT))
    }

    fn announce_stop(&self, status: Status) {
        self.waiters.raise_ending(status);
        // A revoked ring has no reader.
        let _ = self.header(|ring| {
            ring.state.store(status.0, Release);
            Ok(())
        });
    }
}

impl<P: Platform> Serve<P> for CqCreate {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let adapter = provider.objects.device(self.device)?.adapter.clone();
        adapter.check_present()?;
        let shape = Shape::completions(self.ring.entries);
        let cq = heap::share(Cq {
            adapter,
            ring: MappedRing::new(provider, self.ring, shape, limits::CQ_DEPTH)?,
            producer: Lock::new(Producer { produced: 0, moved: None, health: Ok(()) }),
            waiters: Waiters::new(&provider.session)?,
        })?;
        Ok(Created { handle: provider.objects.insert([self.device], |_| Ok(Object::Cq(cq)))? })
    }
}

impl<P: Platform> Serve<P> for CqResize {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<CqResized, Status> {
        let (cq, shape) = (provider.objects.cq(self.cq)?, Shape::completions(self.ring.entries));
        let ring = MappedRing::new(provider, self.ring, shape, limits::CQ_DEPTH)?;
        let mut producer = cq.producer.lock();
        producer.health?;
        let consumed = cq.header(|ring| Ok(ring.consumer.load(Acquire)))?;
        if producer.produced.wrapping_sub(consumed) > shape.entries {
            return Err(Status::QUEUE_TOO_SMALL);
        }
        producer.moved = Some(ring);
        Ok(CqResized { produced: producer.produced, reserved: 0 })
    }
}

impl<P: Platform> Pend<P> for CqNotify {
    fn begin(self, _: &Passive, provider: &Provider<P>, mut request: Request<P>) {
        let cq = or_fail!(request, provider.objects.cq(self.cq));
        if !or_fail!(request, crate::flag(self.errors_only)) {
            request.set_tag(WANTS_COMPLETIONS);
        }
        cq.waiters.park(request);
        cq.handle_adapter_change();
    }
}
