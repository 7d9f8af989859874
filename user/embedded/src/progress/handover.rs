//! Who drives the engine: a polling caller, or the engine's own thread.
//!
//! While callers poll, that thread *stands by*: it leaves the sockets alone, so that no packet
//! pays for waking it, and only checks now and then that they still poll. Otherwise it *watches*
//! the sockets and the deadlines. A caller that is about to sleep calls it back at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use winverbs_framework::Instant;

use crate::sys::Poller;

/// A caller has polled since the thread last looked.
const POLLED: u8 = 1;
const STANDING_BY: u8 = 2;
const CALLED_BACK: u8 = 4;

pub(crate) struct Handover {
    flags: AtomicU8,
    /// When the watching thread will wake unaided; 0 while it is awake or standing by.
    planned_wake: AtomicU64,
    has_promise: AtomicBool,
    poller: Arc<Poller>,
}

/// How standing by has ended.
#[derive(PartialEq, Eq)]
pub(crate) enum Return {
    CalledBack,
    /// The callers stopped polling without a word.
    Deserted,
}

impl Handover {
    pub(crate) fn new(poller: Arc<Poller>) -> Self {
        let (flags, planned_wake, has_promise) = Default::default();
        Self { flags, planned_wake, has_promise, poller }
    }

    #[inline]
    pub(crate) fn note_poll(&self) {
        if self.flags.load(Relaxed) & POLLED == 0 {
            self.flags.fetch_or(POLLED, SeqCst);
        }
    }

    /// This caller will [call back](Self::call_back) when it stops, whatever others have done.
    #[inline]
    pub(crate) fn promise_to_poll(&self) {
        if !self.is_standing_by() {
            self.has_promise.store(true, Relaxed);
        }
    }

    pub(crate) fn take_promise(&self) -> bool {
        self.has_promise.swap(false, Relaxed)
    }

    /// The caller will not poll for a while.
    pub(crate) fn call_back(&self) {
        let next =
            |flags| Some(if flags & STANDING_BY != 0 { STANDING_BY | CALLED_BACK } else { 0 });
        let old = self.flags.fetch_update(SeqCst, SeqCst, next);
        if old.is_ok_and(|flags| flags & STANDING_BY != 0) {
            self.poller.interrupt();
        }
    }

    pub(crate) fn has_poller(&self) -> bool {
        self.flags.load(Relaxed) & POLLED != 0
    }

    pub(crate) fn is_standing_by(&self) -> bool {
        self.flags.load(SeqCst) & STANDING_BY != 0
    }

    pub(crate) fn wake_by(&self, deadline: Instant) {
        if deadline.0 < self.planned_wake.load(SeqCst) && self.planned_wake.swap(0, SeqCst) != 0 {
            self.poller.interrupt();
        }
    }

    /// Publishes when the watching thread will wake. A deadline set after `next_deadline` was
    /// read finds the thread planning never to wake, and interrupts it.
    pub(crate) fn plan_wake(&self, next_deadline: impl FnOnce() -> Instant) -> Instant {
        self.planned_wake.store(Instant::NEVER.0, SeqCst);
        let deadline = next_deadline();
        self.planned_wake.fetch_min(deadline.0, SeqCst);
        deadline
    }

    pub(crate) fn note_awake(&self) {
        self.planned_wake.store(0, SeqCst);
    }

    /// Stands by if a caller has polled since the last call.
    pub(crate) fn try_stand_by(&self) -> bool {
        self.flags.compare_exchange(POLLED, STANDING_BY, SeqCst, SeqCst).is_ok()
    }

    /// Stops standing by, unless a caller has polled since the last call.
    pub(crate) fn check_on_callers(&self) -> Option<Return> {
        let next = |flags| Some(if flags & POLLED != 0 { STANDING_BY } else { 0 });
        match self.flags.fetch_update(SeqCst, SeqCst, next).unwrap_or_default() {
            flags if flags & POLLED != 0 => None,
            flags if flags & CALLED_BACK != 0 => Some(Return::CalledBack),
            _ => Some(Return::Deserted),
        }
    }
}
