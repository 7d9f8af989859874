//! What callers and the engine's thread tell each other.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};

use winverbs_framework::Instant;

use super::machine::Seen;
use crate::sys::Poller;

const POLLED: u8 = 1;
const STOPPED: u8 = 2;
const POSTED: u8 = 4;
const STANDING_BY: u8 = 8;

pub(crate) struct Signals {
    /// All but `STANDING_BY` are since the engine's thread last looked.
    flags: AtomicU8,
    /// When the watching thread will wake unaided; 0 while it does not watch.
    planned_wake: AtomicU64,
    last_poll: AtomicU64,
    poller: Arc<Poller>,
}

impl Signals {
    pub(crate) fn new(poller: Arc<Poller>) -> Self {
        let (flags, planned_wake, last_poll) = Default::default();
        Self { flags, planned_wake, last_poll, poller }
    }

    #[inline]
    pub(crate) fn note_poll(&self) {
        self.note(POLLED);
    }

    pub(super) fn note_time_of_poll(&self, now: Instant) {
        self.last_poll.store(now.0, Relaxed);
    }

    #[inline]
    pub(crate) fn note_post(&self) {
        self.note(POSTED);
    }

    #[inline(always)]
    fn note(&self, flag: u8) {
        if self.flags.load(Relaxed) & flag == 0 {
            self.flags.fetch_or(flag, SeqCst);
        }
    }

    /// The caller will not poll for a while.
    pub(crate) fn stop_polling(&self) {
        let stop = |flags| Some(flags & !(POLLED | STANDING_BY) | STOPPED);
        if self.flags.fetch_update(SeqCst, SeqCst, stop).is_ok_and(|old| old & STANDING_BY != 0) {
            self.poller.interrupt();
        }
    }

    pub(crate) fn wake_by(&self, deadline: Instant) {
        if deadline.0 < self.planned_wake.load(SeqCst) && self.planned_wake.swap(0, SeqCst) != 0 {
            self.poller.interrupt();
        }
    }

    /// For the engine's thread, as are the calls below.
    pub(super) fn take(&self, has_received: bool) -> Seen {
        let flags = self.flags.swap(0, SeqCst);
        let [has_poller, has_stopped, has_posted] =
            [POLLED, STOPPED, POSTED].map(|flag| flags & flag != 0);
        let last_poll = Instant(self.last_poll.load(Relaxed));
        Seen { has_poller, last_poll, has_stopped, has_posted, has_received }
    }

    /// False if a caller has stopped polling since the last look, and so would not wake the thread.
    pub(super) fn begin_standing_by(&self) -> bool {
        self.flags.fetch_or(STANDING_BY, SeqCst) & STOPPED == 0
    }

    /// Publishes when the thread will wake. A deadline set after `next_deadline` was read finds the
    /// thread planning never to wake, and interrupts it.
    pub(super) fn plan_wake(&self, next_deadline: impl FnOnce() -> Instant) -> Instant {
        self.planned_wake.store(Instant::NEVER.0, SeqCst);
        let deadline = next_deadline();
        self.planned_wake.fetch_min(deadline.0, SeqCst);
        deadline
    }

    pub(super) fn note_awake(&self) {
        self.planned_wake.store(0, SeqCst);
    }
}
