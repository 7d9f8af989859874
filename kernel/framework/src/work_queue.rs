//! Requests that wait for a worker.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use winverbs_abi::Status;

use crate::{Accounted, IoQueue, Label, Platform, Request, Session};

/// First in, first out, with up to one worker for each processor. A waiting request sits in a
/// manual queue, so it can be cancelled.
pub struct WorkQueue<P: Platform> {
    waiting: IoQueue<P>,
    /// A bit for each worker that is neither scheduled nor running.
    idle: AtomicU64,
}

impl<P: Platform> WorkQueue<P> {
    pub fn new(session: &Accounted<P>, processors: usize) -> Result<Self, Status> {
        let idle = u64::MAX >> (64 - processors.clamp(1, 64));
        Ok(Self { waiting: IoQueue::new(session)?, idle: AtomicU64::new(idle) })
    }

    pub fn submit(
        &self,
        session: &P::Session,
        request: Request<P>,
    ) -> Result<(), (Request<P>, Status)> {
        self.waiting.forward(request)?;
        self.schedule_idle_worker(session);
        Ok(())
    }

    /// Takes back a request that no worker has taken yet.
    pub fn withdraw(&self, wanted: impl Fn(Label) -> bool) -> Option<Request<P>> {
        self.waiting.take(wanted)
    }

    /// The body of worker number `worker`: serves requests until none waits.
    pub fn run(&self, session: &P::Session, worker: usize, mut serve: impl FnMut(Request<P>)) {
        while let Some(request) = self.waiting.take_oldest() {
            serve(request);
        }
        self.idle.fetch_or(1 << (worker % 64), SeqCst);
        // A request that came just now may have found every worker busy.
        if !self.waiting.is_empty() {
            self.schedule_idle_worker(session);
        }
    }

    fn schedule_idle_worker(&self, session: &P::Session) {
        let without_lowest = |idle: u64| idle.checked_sub(1).map(|below| idle & below);
        if let Ok(idle) = self.idle.fetch_update(SeqCst, SeqCst, without_lowest) {
            session.schedule_worker(idle.trailing_zeros() as usize);
        }
    }
}
