//! Between machines: bearing with responses that come out of order, measuring round trips, and with a
//! WinVerbs peer sending again only what was lost.
//!
//! Two kinds of packet can be missing. The peer's selective ACKs tell of requests that it lacks. Its
//! responses and ACKs tell how far it has got, and so which responses we lack.

use core::ops::Range;

use winverbs_abi::{Counter, Status};
use winverbs_framework::Instant;
use winverbs_framework::heap::{self, Owned};

use super::holes::Holes;
use super::{Probe, Requester, psn_of};
use crate::congestion::MOST_BYTES;
use crate::rc::budget::Budget;
use crate::rc::early::{EarlyPackets, RELEASES_AT_ONCE};
use crate::rc::retry::Retry;
use crate::rc::{Allowance, Failed, Path, Pause, WorkQueues};
use crate::wire::{Batch, Incoming, Operation, SelectiveAck, Transport};
use crate::{Mtu, Psn};

const SAMPLES_PER_ROUND_TRIP: usize = 8;
/// A missing packet is waited for between one quarter of a round trip and this many, as in TCP's RACK.
const MOST_QUARTERS: u64 = 8;
/// The wait shortens again after this many losses in a row were real.
const LOSSES_TO_SHORTEN_WAIT: u8 = 16;

/// Invariant, after each call: `oldest <= executed <= reported <= next`.
pub(super) struct Recovery {
    /// The peer has sent a selective ACK.
    is_selective: bool,
    /// The peer has carried out all packets before this one.
    executed: u64,
    /// The peer has all before this one, but for `requests`.
    reported: u64,
    requests: Holes,
    /// Before `executed`.
    responses: Holes,
    early: EarlyPackets,
    /// Packets whose round trips are being measured, oldest first.
    timed: heapless::Deque<(u64, Instant), SAMPLES_PER_ROUND_TRIP>,
    /// It has gone back for a probe, and the peer may yet show that nothing was lost.
    may_undo: bool,
    wait_quarters: u64,
    real_losses: u8,
}

impl Recovery {
    #[inline(never)]
    pub(super) fn new(first: u64, budget: &Budget) -> Result<Owned<Self>, Status> {
        heap::own(Self {
            is_selective: false,
            executed: first,
            reported: first,
            requests: Holes::new(budget),
            responses: Holes::new(budget),
            early: EarlyPackets::new(budget),
            timed: heapless::Deque::new(),
            may_undo: false,
            wait_quarters: 1,
            real_losses: 0,
        })
    }

    pub(super) fn time(&mut self, packet: u64, now: Instant, retry: &Retry) {
        let spacing = retry.round_trip() / SAMPLES_PER_ROUND_TRIP as u64;
        if self.timed.back().is_none_or(|(_, last)| last.after(spacing) <= now) {
            let _may_be_full = self.timed.push_back((packet, now));
        }
    }

    /// When a packet that is found missing now counts as lost.
    fn due(&self, now: Instant, retry: &Retry) -> Instant {
        now.after(retry.round_trip() * self.wait_quarters / 4)
    }

    /// A packet has arrived that was `given_up` at some time. If that was just now, it was only late.
    fn adapt_wait(&mut self, now: Instant, given_up: Option<Instant>, retry: &Retry) {
        let Some(given_up) = given_up else { return };
        self.real_losses += 1;
        if now < given_up.after(retry.round_trip() / 2) {
            (self.wait_quarters, self.real_losses) =
                ((self.wait_quarters + 1).min(MOST_QUARTERS), 0);
        } else if self.real_losses == LOSSES_TO_SHORTEN_WAIT {
            (self.wait_quarters, self.real_losses) = ((self.wait_quarters - 1).max(1), 0);
        }
    }

    fn next_repair(&self) -> Option<(Range<u64>, bool)> {
        let response = self.responses.first_lost().map(|lost| (lost, true));
        response.or_else(|| self.requests.first_lost().map(|lost| (lost, false)))
    }
}

impl<Ticket> Requester<Ticket> {
    pub(super) fn is_selective(&self) -> bool {
        self.recovery.as_ref().is_some_and(|recovery| recovery.is_selective)
    }

    /// For an ACK, or a response with data, to packet `number`.
    #[inline(never)]
    pub(super) fn handle_remote_response(
        &mut self,
        now: Instant,
        (packet, number): (&Incoming<'_>, u64),
        mtu: Mtu,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), Failed> {
        let has_data = packet.headers.opcode.operation != Operation::Acknowledge;
        let before = number + u64::from(!has_data);
        let is_in_order = self.acknowledge_remote(now, (before, number + 1), queues);
        if has_data && is_in_order {
            self.place_response(now, packet, mtu, queues).map_err(|it| self.fail(it, queues))?;
        } else if has_data && !self.is_recovering {
            self.hold_response(now, packet, number);
        }
        self.recover(now, mtu, queues)
    }

    /// `psn` is that of its header: the last packet that the peer has carried out.
    #[inline(never)]
    pub(in crate::rc) fn handle_selective_ack(
        &mut self,
        now: Instant,
        (psn, ack): (Psn, &SelectiveAck<'_>),
        mtu: Mtu,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), Failed> {
        self.recovery.iter_mut().for_each(|recovery| recovery.is_selective = true);
        let Some(executed) = self.number_of(psn.after(1)) else { return Ok(()) };
        let end = executed + u64::from(ack.packets);
        if end > self.frontier || self.retry.is_waiting_for_receiver() {
            return Ok(());
        }
        let is_in_order = self.acknowledge_remote(now, (executed, end), queues);
        if is_in_order || !self.is_recovering {
            self.take_gaps(now, executed, ack);
        }
        self.recover(now, mtu, queues)
    }

    /// The peer has carried out all packets before `executed`, and has the one before `end`. Tells
    /// whether we have all responses before `executed`.
    fn acknowledge_remote(
        &mut self,
        now: Instant,
        (executed, end): (u64, u64),
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> bool {
        self.note_arrival(now, end);
        let is_in_order = self.acknowledge(now, executed, queues);
        // After going back N, responses to the requests of before are still coming.
        if !is_in_order && !self.is_recovering && self.miss_responses(now, executed).is_err() {
            self.handle_loss(now);
        }
        is_in_order
    }

    /// The packet before `end` has reached the peer.
    fn note_arrival(&mut self, now: Instant, end: u64) {
        let Some(recovery) = self.recovery.as_deref_mut() else { return };
        let mut latest = None;
        while recovery.timed.front().is_some_and(|(packet, _)| *packet < end) {
            latest = recovery.timed.pop_front();
        }
        if let Some((packet, sent)) = latest {
            self.retry.note_round_trip(sent, now);
            if packet >= self.ambiguous_below {
                self.feedback.round_trip =
                    now.0.saturating_sub(sent.0).clamp(1, u32::MAX.into()) as u32;
            }
        }
        if end <= recovery.reported {
            return;
        }
        self.retry.note_arrival(now);
        // We have not sent that packet again, so the first copies are arriving.
        let was_spurious = core::mem::take(&mut recovery.may_undo).then_some(end > self.next);
        match was_spurious {
            Some(true) => self.move_to(self.frontier),
            Some(false) => self.feedback.lost += 1,
            None => {}
        }
    }

    /// Notes the responses before `executed` that have not come.
    fn miss_responses(&mut self, now: Instant, executed: u64) -> Result<(), Status> {
        let Some(recovery) = self.recovery.as_deref_mut() else { return Ok(()) };
        let (from, due) = (recovery.executed.max(self.oldest), recovery.due(now, &self.retry));
        let first = self.active.partition_point(|active| active.end <= from);
        let covered = (first..).map_while(|index| self.active.get(index));
        for read in covered.take_while(|it| it.start < executed).filter(|it| it.fetches()) {
            recovery.responses.add(read.start.max(from)..read.end.min(executed), due)?;
        }
        recovery.executed = recovery.executed.max(executed);
        Ok(())
    }

    /// If there is no room for it, it counts as missing.
    fn hold_response(&mut self, now: Instant, packet: &Incoming<'_>, number: u64) {
        let Some(recovery) = self.recovery.as_deref_mut() else { return };
        if recovery.early.hold(now, packet, psn_of(self.oldest)) {
            let given_up = recovery.responses.fill(number..number + 1);
            recovery.adapt_wait(now, given_up, &self.retry);
            (recovery.executed, self.probe) = (recovery.executed.max(number + 1), Probe::None);
        } else if self.miss_responses(now, number + 1).is_err() {
            self.handle_loss(now);
        }
    }

    /// The ACK tells of the packets from `executed` on.
    fn take_gaps(&mut self, now: Instant, executed: u64, ack: &SelectiveAck<'_>) {
        let Some(recovery) = self.recovery.as_deref_mut() else { return };
        let (due, number) = (recovery.due(now, &self.retry), |packet| executed + u64::from(packet));
        let mut from = 0;
        while from < ack.packets {
            let arrived = ack.find(true, from);
            let (gap, end) = (number(from)..number(arrived), ack.find(false, arrived));
            if recovery.requests.add(gap.start.max(recovery.reported)..gap.end, due).is_err() {
                return self.handle_loss(now);
            }
            let given_up = recovery.requests.fill(gap.end..number(end));
            recovery.adapt_wait(now, given_up, &self.retry);
            (recovery.reported, from) = (recovery.reported.max(number(end)), end);
        }
        if ack.packets != 0 {
            self.probe = Probe::None;
        }
    }

    /// Places the responses whose turn has come, and gives up on the packets that are overdue.
    #[inline(never)]
    pub(super) fn recover(
        &mut self,
        now: Instant,
        mtu: Mtu,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), Failed> {
        let has_released_all = self.release_responses(now, mtu, queues)?;
        let Some(recovery) = self.recovery.as_deref_mut() else { return Ok(()) };
        recovery.executed = recovery.executed.max(self.oldest);
        recovery.reported = recovery.reported.max(recovery.executed);
        let (executed, reported) = (recovery.executed, recovery.reported);
        let due = recovery.due(now, &self.retry);
        if !(recovery.requests.is_empty() && recovery.responses.is_empty()) {
            let given_up =
                recovery.requests.fill(0..executed).max(recovery.responses.fill(0..self.oldest));
            recovery.adapt_wait(now, given_up, &self.retry);
            recovery.requests.suspect_overtaken(reported, due);
            recovery.responses.suspect_overtaken(executed, due);
            let (holes, packets) = recovery.requests.expire(now);
            // One request of a read stands for many packets.
            let lost =
                recovery.responses.expire(now).1 + if self.fetches == 0 { packets } else { holes };
            if lost != 0 && recovery.is_selective {
                self.feedback.lost += lost as u32;
                self.retry.note_nak(now);
            } else if lost != 0 {
                self.handle_loss(now);
                return Ok(());
            }
        }
        if reported > self.next {
            self.move_to(self.resumption_after(reported));
        }
        self.summarise_recovery(mtu);
        if !has_released_all {
            self.recovery_due = now;
        }
        Ok(())
    }

    /// Where to go on from, when the peer turns out to have all packets before `reported`.
    ///
    /// Soft-RoCE refuses a repeat of a read that starts before the last one did, and going back N would need
    /// that. So other peers are asked for the rest of a request only from the oldest packet.
    fn resumption_after(&self, reported: u64) -> u64 {
        let last = self.active.get(self.active.partition_point(|active| active.end < reported));
        let skips_rest = last.is_some_and(|it| it.fetches()) && !self.is_selective();
        self.end_of_request(reported - 1).filter(|_| skips_rest).unwrap_or(reported)
    }

    /// Tells whether that was all of them.
    fn release_responses(
        &mut self,
        now: Instant,
        mtu: Mtu,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<bool, Failed> {
        for _ in 0..RELEASES_AT_ONCE {
            let executed = self.recovery.as_ref().map_or(0, |recovery| recovery.executed);
            if executed > self.oldest {
                self.acknowledge(now, executed, queues);
            }
            let expected = psn_of(self.oldest);
            let Some(early) = self.recovery.as_mut().and_then(|it| it.early.take(expected)) else {
                return Ok(true);
            };
            let placed = self.place_response(now, &early.packet(), mtu, queues);
            placed.map_err(|status| self.fail(status, queues))?;
        }
        Ok(false)
    }

    fn summarise_recovery(&mut self, mtu: Mtu) {
        let Some(recovery) = self.recovery.as_deref() else { return };
        let (requests, responses) = (recovery.requests.count(), recovery.responses.count());
        // The responses to a read that the peer holds have yet to flow.
        let beyond = match self.fetches {
            0 => (recovery.reported - recovery.executed).saturating_sub(requests.0),
            _ => requests.1,
        };
        let departed = (recovery.executed - self.oldest).saturating_sub(responses.0) + beyond;
        // Beyond a whole window they count again, so that one missing response bounds what follows it.
        let cost = self.window.cost(mtu.bytes(), mtu.bytes());
        self.departed = (departed * u64::from(cost)).min(MOST_BYTES.into()) as u32;
        self.has_repairs = requests.1 + responses.1 != 0;
        self.recovery_due = recovery.requests.deadline().min(recovery.responses.deadline());
    }

    /// For going back N.
    pub(super) fn forget_recovery(&mut self) {
        let Some(recovery) = self.recovery.as_deref_mut() else { return };
        (recovery.executed, recovery.reported, recovery.may_undo) =
            (self.oldest, self.oldest, false);
        recovery.requests.clear();
        recovery.responses.clear();
        recovery.early.clear();
        // Answers to the first copies may still be coming, even after a NAK.
        self.ambiguous_below = self.frontier;
        (self.departed, self.has_repairs, self.recovery_due) = (0, false, Instant::NEVER);
        self.stop_timing();
    }

    /// An answer may now be to either copy of a packet. Until a first round trip is known the timers may
    /// be too short for the path, so then one that is too long is better than none.
    fn stop_timing(&mut self) {
        if self.retry.has_round_trip() {
            self.recovery.iter_mut().for_each(|recovery| recovery.timed.clear());
        }
    }

    /// Goes back only to what the peer has not carried out. Its answer tells what it holds of that.
    pub(super) fn probe_selectively(&mut self, mtu: Mtu) {
        let Some(recovery) = self.recovery.as_deref_mut() else { return };
        // A first probe counts as a loss only when the answer has shown that it was one.
        self.feedback.lost += u32::from(core::mem::replace(&mut recovery.may_undo, true));
        recovery.executed = recovery.executed.max(self.oldest);
        recovery.reported = recovery.executed;
        recovery.requests.clear();
        recovery.responses.lose_all();
        let executed = recovery.executed;
        self.ambiguous_below = self.frontier;
        self.stop_timing();
        self.move_to(executed);
        self.summarise_recovery(mtu);
    }

    /// Sends on from a packet that has been sent before, or from the frontier.
    fn move_to(&mut self, packet: u64) {
        self.cursor = self.active.partition_point(|active| active.end <= packet);
        (self.next, self.in_flight) = (packet, self.cost_before(packet));
    }

    /// Sends lost packets again. Returns a pause if other packets must not follow.
    #[cold]
    pub(super) fn poll_repairs(
        &mut self,
        path: &Path,
        allowance: &mut Allowance,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
        batch: &mut Batch<'_>,
    ) -> Option<Pause> {
        let pause = loop {
            let recovery = self.recovery.as_deref()?;
            let Some((lost, is_response)) = recovery.next_repair() else { break None };
            // All that follows waits for the first, so that one does not wait for the window.
            let is_first = !(recovery.requests.has_resent() || recovery.responses.has_resent());
            if self.probe == Probe::Sent {
                break Some(Pause::Idle);
            } else if allowance.bytes == 0 && !is_first {
                break Some(Pause::WindowClosed);
            }
            let index = self.active.partition_point(|active| active.end <= lost.start);
            let active = self.active.get(index)?;
            let (work, start) = (&active.work, lost.start);
            let end = match self.end_of_request(start).filter(|_| active.fetches()) {
                Some(end) if self.probe == Probe::None => {
                    let burst = u64::from(allowance.burst.div_ceil(active.cost.max(1)).max(1));
                    end.min(lost.end).min(if is_response { start + burst } else { end })
                }
                _ => start + 1,
            };
            let count = (end - start) as u32;
            let bytes = active.bytes_at(start, count, path.mtu);
            let what = (work.opcode, work.position(bytes));
            let mut headers = work.headers((Transport::Reliable, path), psn_of(start), what, bytes);
            headers.ack_request = true;
            if active.fetches() {
                headers.mark_as_repair();
            }
            let (payload_bytes, cost) = (if active.fetches() { 0 } else { bytes.1 }, active.cost);
            let gather = |into: winverbs_abi::Span<'_>| queues.gather(&work.ticket, bytes.0, into);
            match batch.push((&[], &headers), payload_bytes, gather) {
                Ok(true) => queues.count(Counter::Retransmissions),
                Ok(false) => break Some(Pause::BatchFull),
                Err(status) => {
                    self.blame(index, status);
                    self.go_back_n(self.frontier);
                    break None;
                }
            }
            allowance.bytes = allowance.bytes.saturating_sub(count * cost);
            let recovery = self.recovery.as_deref_mut()?;
            let holes = if is_response { &mut recovery.responses } else { &mut recovery.requests };
            holes.note_resent(end, self.frontier);
            self.has_just_sent = true;
            if self.probe == Probe::Due {
                self.probe = Probe::Sent;
            }
        };
        // Responses that wait to be placed have set it, and must not be forgotten.
        let due = self.recovery_due;
        self.summarise_recovery(path.mtu);
        self.recovery_due = self.recovery_due.min(due);
        pause
    }
}
