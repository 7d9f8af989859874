//! The half that turns posted work into packets, and responses into completions.
//!
//! Packets are numbered in 64 bits here, so nothing wraps; the low 24 bits are the PSN.

mod holes;
mod recovery;
mod responses;
mod transmit;

use alloc::collections::VecDeque;
use core::num::NonZeroU64;

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Status, limits};
use winverbs_framework::Instant;
use winverbs_framework::heap::{self, Owned};
use winverbs_framework::network::Window;

use super::budget::Budget;
use super::retry::Retry;
use super::{Failed, Feedback, SendWork, Terms, WorkQueues};
use crate::{Mtu, Psn};
use recovery::Recovery;

/// Invariant: `oldest <= next <= frontier`, and `next` lies in `active[cursor]` if that exists.
pub(super) struct Requester<Ticket> {
    /// Work taken from the ring and not completed. The queue's depth bounds it.
    active: VecDeque<Active<Ticket>>,
    cursor: usize,
    /// How many of them are reads and atomics.
    fetches: u32,
    /// The oldest packet that is not acknowledged.
    oldest: u64,
    next: u64,
    /// The first packet that was never sent.
    frontier: u64,
    /// Where each read or atomic request ends that has been sent and not wholly answered.
    reads: VecDeque<u64>,
    initiator_depth: u8,
    window: Window,
    /// What the packets from `oldest` to `next` cost in the window.
    in_flight: u32,
    /// How much of that is known to have arrived or to be lost.
    departed: u32,
    peer_acks_unasked: bool,
    probe: Probe,
    /// Has gone back, so signs of the same loss are ignored until there is progress.
    is_recovering: bool,
    since_ack_request: u32,
    /// Packets have left since the timers were last started.
    has_just_sent: bool,
    /// The end of the last of them that asks for an ACK.
    last_asking: Option<NonZeroU64>,
    /// The end of the packet whose round trip is being measured.
    timed: Option<(NonZeroU64, Instant)>,
    /// An answer to a packet below this could be to either of its copies, so it is not timed.
    ambiguous_below: u64,
    retry: Retry,
    feedback: Feedback,
    /// Only to another machine. On this one, packets keep their order and are seldom lost.
    recovery: Option<Owned<Recovery>>,
    /// What `recovery` waits for, kept here for the calls that every message makes.
    recovery_due: Instant,
    has_repairs: bool,
}

/// After a timer, one packet goes alone until the peer answers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    None,
    Due,
    Sent,
}

/// Local work that has been done has no packets.
struct Active<Ticket> {
    work: SendWork<Ticket>,
    start: u64,
    end: u64,
    /// What each of its packets costs in the window.
    cost: u32,
    /// A send or a write that nothing but the window can hold back.
    is_plain: bool,
}

impl<Ticket> Active<Ticket> {
    fn fetches(&self) -> bool {
        self.work.opcode.fetches()
    }

    /// The offset of `packet` in the message, and the bytes in it and the `count - 1` after it.
    fn bytes_at(&self, packet: u64, count: u32, mtu: Mtu) -> (u32, u32) {
        let offset = (packet - self.start) as u32 * mtu.bytes();
        (offset, (self.work.length - offset).min(count.saturating_mul(mtu.bytes())))
    }
}

fn psn_of(packet: u64) -> Psn {
    Psn::new(packet as u32)
}

impl<Ticket> Requester<Ticket> {
    /// The most that it takes from the heap, beside its record of each send and its budget.
    pub(super) const HEAP_BYTES: usize =
        size_of::<Recovery>() + limits::READ_DEPTH as usize * size_of::<u64>();

    pub(super) fn new(first: Psn, terms: Terms, budget: Option<&Budget>) -> Result<Self, Status> {
        let Terms { retry, initiator_depth, window, peer_acks_unasked } = terms;
        // With room for one, a later failure to grow only slows the connection.
        let (mut active, mut reads) = (VecDeque::new(), VecDeque::new());
        active.try_reserve_exact(1).map_err(heap::exhausted)?;
        reads.try_reserve_exact(initiator_depth.min(1).into()).map_err(heap::exhausted)?;
        let first = first.value().into();
        Ok(Self {
            active,
            cursor: 0,
            fetches: 0,
            oldest: first,
            next: first,
            frontier: first,
            reads,
            initiator_depth: initiator_depth.min(limits::READ_DEPTH),
            window,
            in_flight: 0,
            departed: 0,
            peer_acks_unasked,
            probe: Probe::None,
            is_recovering: false,
            since_ack_request: 0,
            has_just_sent: false,
            last_asking: None,
            timed: None,
            ambiguous_below: 0,
            retry: Retry::new(retry),
            feedback: Feedback::default(),
            recovery: budget.map(|budget| Recovery::new(first, budget)).transpose()?,
            recovery_due: Instant::NEVER,
            has_repairs: false,
        })
    }

    pub(super) fn next_new(&self) -> Psn {
        psn_of(self.frontier)
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.active.is_empty()
    }

    #[inline(always)]
    fn is_at_end(&self) -> bool {
        self.cursor == self.active.len()
    }

    #[inline(always)]
    pub(super) fn has_sent_all(&self) -> bool {
        self.is_at_end() && !self.has_repairs
    }

    /// The packets that have ever been sent are those before this one.
    pub(super) fn frontier(&self) -> u64 {
        self.frontier
    }

    pub(super) fn unacknowledged(&self) -> u64 {
        self.frontier - self.oldest
    }

    /// A number that the peer has seen already.
    pub(super) fn last_acknowledged(&self) -> Psn {
        psn_of(self.oldest).previous()
    }

    /// A probe does not count, so that connections to a dead peer cannot fill the window.
    #[inline(always)]
    pub(super) fn in_flight(&self) -> u32 {
        if self.probe == Probe::None { self.in_flight.saturating_sub(self.departed) } else { 0 }
    }

    pub(super) fn note_congestion(&mut self) {
        self.feedback.is_congested = true;
    }

    pub(super) fn take_feedback(&mut self) -> Feedback {
        core::mem::take(&mut self.feedback)
    }

    #[inline(always)]
    pub(super) fn deadline(&self) -> Instant {
        self.retry.deadline().min(self.recovery_due)
    }

    /// The caller must then [`flush`](Self::flush), as the invariant no longer holds.
    #[cold]
    fn fail(
        &mut self,
        status: WorkStatus,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Failed {
        if let Some(failed) = self.active.pop_front() {
            queues.complete_send(&failed.work, status);
        }
        Failed
    }

    pub(super) fn flush(self, queues: &mut impl WorkQueues<Ticket = Ticket>) {
        for active in self.active {
            queues.complete_send(&active.work, WorkStatus::Flushed);
        }
    }
}
