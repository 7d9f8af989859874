//! Shared receive queues.

use winverbs_abi::ring::Segment;
use winverbs_abi::{Handle, OutOfBounds, Status};
use winverbs_framework::{Lock, PinnedRing, Platform, Request, Shared};

use super::ring::{Receive, WorkRing};
use super::waiters::Waiters;
use crate::device::adapter::Adapter;
use crate::memory::MemoryHold;

pub(crate) struct Srq<P: Platform> {
    pub(crate) pd: Handle,
    pub(crate) max_segments: u16,
    pub(crate) waiters: Waiters<P>,
    adapter: Shared<Adapter<P>>,
    inner: Lock<P, Inner>,
}

struct Inner {
    ring: WorkRing,
    /// 0 while nobody waits.
    limit: u32,
}

impl<P: Platform> Srq<P> {
    pub(crate) fn new(
        (pd, adapter): (Handle, Shared<Adapter<P>>),
        ring: PinnedRing,
        max_segments: u16,
        waiters: Waiters<P>,
    ) -> Self {
        let inner = Lock::new(Inner { ring: WorkRing::new(ring), limit: 0 });
        Self { pd, max_segments, waiters, adapter, inner }
    }

    /// As [`WorkRing::pop_receive`]. It sets `is_raised` if [`deliver`](Self::deliver) must follow.
    pub(crate) fn pop(
        &self,
        hold: &MemoryHold<'_, P>,
        segments: &mut [Segment],
        is_raised: &mut bool,
    ) -> Result<Option<Receive>, OutOfBounds> {
        let mut inner = self.inner.lock();
        let receive = inner.ring.pop_receive(hold, segments)?;
        if inner.limit != 0 && inner.ring.waiting(hold) < inner.limit {
            (inner.limit, *is_raised) = (0, true);
            self.waiters.raise();
        }
        Ok(receive)
    }

    pub(crate) fn resize(&self, hold: &MemoryHold<'_, P>, ring: PinnedRing) -> Result<(), Status> {
        let mut inner = self.inner.lock();
        if inner.ring.waiting(hold) > ring.depth() {
            return Err(Status::QUEUE_TOO_SMALL);
        }
        inner.ring.move_to(ring);
        Ok(())
    }

    pub(crate) fn notify(&self, request: Request<P>, limit: u32) {
        self.waiters.park(request);
        self.inner.lock().limit = limit;
        self.handle_adapter_change();
    }

    pub(crate) fn limit(&self) -> u32 {
        if self.waiters.queue.is_empty() { 0 } else { self.inner.lock().limit }
    }

    /// Completes the waiters for an event that `pop` has raised. No lock may be held.
    pub(crate) fn deliver(&self) {
        self.waiters.deliver(|_| true);
    }

    pub(crate) fn handle_adapter_change(&self) {
        if let Err(status) = self.adapter.check_present() {
            self.waiters.end(status);
        }
    }
}
