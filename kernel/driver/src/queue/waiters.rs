//! Requests that wait for an object's events.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use winverbs_abi::Status;
use winverbs_framework::{Accounted, IoQueue, Label, Platform, Request};

pub(crate) struct Waiters<P: Platform> {
    pub(crate) queue: IoQueue<P>,
    /// Set under locks, where no request may complete.
    has_event: AtomicBool,
    /// The status that fails every wait from now on, or 0.
    ending: AtomicU32,
}

impl<P: Platform> Waiters<P> {
    pub(crate) fn new(session: &Accounted<P>) -> Result<Self, Status> {
        let (has_event, ending) = Default::default();
        Ok(Self { queue: IoQueue::new(session)?, has_event, ending })
    }

    pub(crate) fn park(&self, request: Request<P>) {
        self.queue.park(request);
        self.fail_if_ended();
    }

    /// Callable under a lock. [`deliver`](Self::deliver) must follow.
    pub(crate) fn raise(&self) {
        self.has_event.store(true, SeqCst);
    }

    /// Like [`raise`](Self::raise), but this and every later wait fails.
    pub(crate) fn raise_ending(&self, status: Status) {
        self.ending.store(status.0, SeqCst);
        self.raise();
    }

    /// Completes the `wanted` waiters if an event was raised. No lock may be held.
    #[inline]
    pub(crate) fn deliver(&self, wanted: impl Fn(Label) -> bool) {
        if self.has_event.load(Relaxed) && self.has_event.swap(false, SeqCst) {
            self.fail_if_ended();
            self.queue.complete_each(Status::SUCCESS, wanted);
        }
    }

    pub(crate) fn end(&self, status: Status) {
        self.ending.store(status.0, SeqCst);
        self.fail_if_ended();
    }

    pub(crate) fn cancel(&self) {
        self.queue.complete_all(Status::CANCELLED);
    }

    fn fail_if_ended(&self) {
        if let Err(status) = Status(self.ending.load(SeqCst)).into_result() {
            self.queue.complete_all(status);
        }
    }
}
