//! The window that all queue pairs to one peer share, and their turns at it.
//!
//! On this machine it is what the peer's socket buffer or ring holds. To another machine a
//! [congestion controller](Controller) sets it, and paces the packets too.

use alloc::collections::VecDeque;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use winverbs_abi::Status;
use winverbs_framework::heap::{self, Owned};
use winverbs_framework::network::Window;
use winverbs_framework::{Instant, Lock, Platform};
use winverbs_roce::Mtu;
use winverbs_roce::congestion::{Controller, Feedback};
use winverbs_roce::rc::Allowance;
use winverbs_roce::wire::Reception;

/// On this machine, loss means that other senders have filled the buffer. The window then halves, down
/// to this many packets, and grows by one for so many acknowledged.
const MIN_LOCAL_PACKETS: u32 = 8;
const ACKS_PER_GROWTH: u32 = 8;
/// Small messages that may pass the waiting queue pairs between two turns, which keeps those moving.
const PASSES_PER_TURN: u32 = 4;

/// Amounts are in the link's bytes.
pub(crate) struct SendWindow<P: Platform> {
    link: Window,
    /// Threads may overshoot by a batch each; the window is no hard limit.
    bytes: AtomicU32,
    /// What must be free before a waiter gets its turn, so that the turn is worth a batch.
    burst: AtomicU32,
    in_flight: AtomicU32,
    /// Queue pairs that the window has stopped, by number, oldest first.
    waiters: Lock<P, VecDeque<u32>>,
    waiter_count: AtomicUsize,
    passes: AtomicU32,
    controller: Option<Owned<Lock<P, Controller>>>,
}

impl<P: Platform> SendWindow<P> {
    pub(super) fn new(link: Window, is_local: bool, mtu: Mtu) -> Result<Self, Status> {
        let controller = (!is_local).then(|| Controller::new(link.bytes, packet_cost(link, mtu)));
        let sizes = controller.as_ref().map(|it| (it.window(), it.burst()));
        let (bytes, burst) = sizes.unwrap_or((link.bytes, link.bytes / 4));
        Ok(Self {
            link,
            bytes: bytes.into(),
            burst: burst.into(),
            in_flight: AtomicU32::new(0),
            waiters: Lock::new(VecDeque::new()),
            waiter_count: AtomicUsize::new(0),
            passes: PASSES_PER_TURN.into(),
            controller: controller.map(Lock::new).map(heap::own).transpose()?,
        })
    }

    /// A queue pair passes those that wait only when it is its turn.
    #[inline(always)]
    pub(crate) fn allowance(&self, has_turn: bool, host: &P) -> Allowance {
        let (window, burst) = (self.bytes.load(Relaxed), self.burst.load(Relaxed));
        let may_send = has_turn || self.waiter_count.load(Relaxed) == 0;
        let bytes = if may_send { window.saturating_sub(self.in_flight.load(Relaxed)) } else { 0 };
        let allowance = Allowance { bytes, window, burst, admits_lone_packet: false };
        let Some(controller) = &self.controller else { return allowance };
        crate::apart(|| {
            let now = host.now();
            let bytes = bytes.min(controller.lock().paced_bytes(now));
            Allowance { bytes, admits_lone_packet: self.passes.load(Relaxed) != 0, ..allowance }
        })
    }

    /// Replaces what a queue pair was `charged` with what it has in flight now, and returns the growth.
    #[inline(always)]
    pub(crate) fn charge(&self, charged: &mut u32, in_flight: u32) -> u32 {
        let before = core::mem::replace(charged, in_flight);
        if in_flight != before {
            self.in_flight.fetch_add(in_flight.wrapping_sub(before), SeqCst);
        }
        in_flight.saturating_sub(before)
    }

    /// `bytes` have left, under an allowance of `allowed`.
    #[inline(always)]
    pub(crate) fn note_sent(&self, bytes: u32, allowed: u32) {
        if let Some(controller) = self.controller.as_ref().filter(|_| bytes != 0) {
            crate::apart(|| {
                controller.lock().note_sent(bytes);
                if allowed == 0 {
                    let _ = self.passes.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
                }
            });
        }
    }

    /// When the pace next lets anything leave, if it does not now.
    #[inline(never)]
    pub(crate) fn paused_until(&self, host: &P) -> Option<Instant> {
        let resumes_at = self.controller.as_ref()?.lock().resumes_at();
        (host.now() < resumes_at).then_some(resumes_at)
    }

    /// It comes before the [charge](Self::charge) that the same packets change.
    #[inline(always)]
    pub(crate) fn adapt(
        &self,
        host: &P,
        feedback: Feedback,
        (mtu, peer): (Mtu, impl FnOnce() -> Option<Reception>),
    ) {
        match &self.controller {
            Some(controller) => self.control(controller, host, feedback, (mtu, peer())),
            None if feedback.lost == 0 && self.bytes.load(Relaxed) == self.link.bytes => {}
            None => self.adapt_locally(feedback, mtu),
        }
    }

    #[inline(never)]
    fn control(
        &self,
        controller: &Lock<P, Controller>,
        host: &P,
        feedback: Feedback,
        (mtu, peer): (Mtu, Option<Reception>),
    ) {
        if feedback == Feedback::default() {
            return;
        }
        let is_limiting = self.waiter_count.load(Relaxed) != 0
            || self.in_flight.load(Relaxed) >= self.bytes.load(Relaxed) / 2;
        let (now, mut controller) = (host.now(), controller.lock());
        peer.into_iter().for_each(|peer| controller.set_peer_room(peer.room));
        controller.handle_feedback(now, feedback, packet_cost(self.link, mtu), is_limiting);
        self.bytes.store(controller.window(), Relaxed);
        self.burst.store(controller.burst(), Relaxed);
    }

    #[inline(never)]
    fn adapt_locally(&self, feedback: Feedback, mtu: Mtu) {
        let old = self.bytes.load(Relaxed);
        let new = match feedback.lost {
            0 => old.saturating_add(feedback.acknowledged / ACKS_PER_GROWTH),
            _ => (old / 2).max(MIN_LOCAL_PACKETS * packet_cost(self.link, mtu)),
        };
        self.bytes.store(new.min(self.link.bytes), Relaxed);
        self.burst.store(new.min(self.link.bytes) / 4, Relaxed);
    }

    /// One that has had its turn and could not use it keeps its place.
    pub(crate) fn wait(&self, qp: u32, is_first: bool) -> Result<(), Status> {
        let mut waiters = self.waiters.lock();
        heap::push_back(&mut waiters, qp)?;
        waiters.rotate_right(is_first.into());
        self.waiter_count.store(waiters.len(), SeqCst);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn has_turn_to_give(&self) -> bool {
        self.waiter_count.load(SeqCst) != 0 && {
            // A window of a few packets is used to the last fraction of one.
            let (window, burst) = (self.bytes.load(Relaxed), self.burst.load(Relaxed));
            let wanted = if burst > window / 4 { 1 } else { burst.max(1) };
            self.in_flight.load(SeqCst) <= window.saturating_sub(wanted)
        }
    }

    pub(crate) fn next_turn(&self) -> Option<u32> {
        if !self.has_turn_to_give() {
            return None;
        }
        let mut waiters = self.waiters.lock();
        let next = waiters.pop_front();
        self.waiter_count.store(waiters.len(), SeqCst);
        next
    }

    /// A queue pair has sent in its turn.
    pub(crate) fn note_turn_used(&self) {
        self.passes.store(PASSES_PER_TURN, Relaxed);
    }
}

fn packet_cost(link: Window, mtu: Mtu) -> u32 {
    link.cost(mtu.bytes(), mtu.bytes())
}
