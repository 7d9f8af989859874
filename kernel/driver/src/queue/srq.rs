//! Shared receive queues.

use alloc::vec::Vec;

use winverbs_abi::ring::{Segment, Shape};
use winverbs_abi::{
    Created, Handle, Nothing, OutOfBounds, SrqCreate, SrqInfo, SrqNotify, SrqQuery, SrqResize,
    Status, limits,
};
use winverbs_framework::{Lock, Passive, Platform, Request, Shared, heap};

use crate::Provider;
use crate::device::adapter::Adapter;
use crate::ioctl::dispatch::{Pend, Serve, or_fail};
use crate::ioctl::objects::Object;
use crate::queue::ring::{MappedRing, Receive, WorkRing};
use crate::queue::waiters::Waiters;

pub(crate) struct Srq<P: Platform> {
    pub(crate) pd: Handle,
    pub(crate) max_segments: u32,
    adapter: Shared<Adapter<P>>,
    inner: Lock<P, Inner<P>>,
    pub(crate) waiters: Waiters<P>,
}

struct Inner<P: Platform> {
    ring: WorkRing<P>,
    /// 0 while nobody waits.
    limit: u32,
}

impl<P: Platform> Srq<P> {
    /// `segments` has room for the most that a receive may have.
    #[inline]
    pub(crate) fn pop(&self, segments: &mut Vec<Segment>) -> Result<Option<Receive>, OutOfBounds> {
        let mut inner = self.inner.lock();
        let receive = inner.ring.pop_receive(segments, self.max_segments)?;
        if inner.limit != 0 && inner.ring.waiting() < inner.limit {
            inner.limit = 0;
            self.waiters.raise();
        }
        Ok(receive)
    }

    /// Completes the waiters for an event that `pop` has raised. No lock may be held.
    #[inline]
    pub(crate) fn deliver(&self) {
        self.waiters.deliver(|_| true);
    }

    pub(crate) fn handle_adapter_change(&self) {
        if let Err(status) = self.adapter.check_present() {
            self.waiters.end(status);
        }
    }
}

impl<P: Platform> Serve<P> for SrqCreate {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Created, Status> {
        let adapter = provider.objects.pd(self.pd)?.adapter.clone();
        adapter.check_present()?;
        if u32::from(self.max_segments) > limits::SEGMENTS {
            return Err(Status::SEGMENT_LIMIT);
        }
        let shape = Shape::receives(self.ring.entries, self.max_segments);
        let ring = WorkRing::new(MappedRing::new(provider, self.ring, shape, limits::QUEUE_DEPTH)?);
        let srq = heap::share(Srq {
            pd: self.pd,
            max_segments: self.max_segments.into(),
            adapter,
            inner: Lock::new(Inner { ring, limit: 0 }),
            waiters: Waiters::new(&provider.session)?,
        })?;
        Ok(Created { handle: provider.objects.insert([self.pd], |_| Ok(Object::Srq(srq)))? })
    }
}

impl<P: Platform> Pend<P> for SrqNotify {
    fn begin(self, _: &Passive, provider: &Provider<P>, request: Request<P>) {
        let srq = or_fail!(request, provider.objects.srq(self.srq));
        if self.limit == 0 {
            return request.complete(Status::INVALID_PARAMETER);
        }
        srq.waiters.park(request);
        srq.inner.lock().limit = self.limit;
        srq.handle_adapter_change();
    }
}

impl<P: Platform> Serve<P> for SrqQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<SrqInfo, Status> {
        let srq = provider.objects.srq(self.srq)?;
        let limit = if srq.waiters.queue.is_empty() { 0 } else { srq.inner.lock().limit };
        Ok(SrqInfo { limit, reserved: [0; _] })
    }
}

impl<P: Platform> Serve<P> for SrqResize {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let srq = provider.objects.srq(self.srq)?;
        let shape = Shape::receives(self.ring.entries, srq.max_segments as u16);
        let memory = MappedRing::new(provider, self.ring, shape, limits::QUEUE_DEPTH)?;
        let mut inner = srq.inner.lock();
        if inner.ring.waiting() > shape.entries {
            return Err(Status::QUEUE_TOO_SMALL);
        }
        inner.ring.move_to(memory);
        Ok(Nothing {})
    }
}
