//! Turning work into packets.

use winverbs_abi::ring::{PREFETCH_DISTANCE, SendFlags, SendOpcode, WorkStatus};
use winverbs_abi::{Counter, prefetch};
use winverbs_framework::{Instant, heap};

use super::{Active, Probe, Requester, psn_of};
use crate::Mtu;
use crate::rc::{Allowance, Failed, Path, Pause, WorkQueues};
use crate::wire::{Batch, Position, Transport};

/// Local work takes no room in the window, so this bounds how much of it one call does, and how
/// much waits to complete behind other work.
const LOCAL_WORK_AT_ONCE: usize = 128;

/// Why the work at the cursor sends no packet now.
enum Held {
    /// It is done or has changed, so look again.
    Next,
    Until(Pause),
}

impl<Ticket> Requester<Ticket> {
    #[inline(always)]
    pub(in crate::rc) fn poll_transmit(
        &mut self,
        path: &Path,
        mut allowance: Allowance,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
        batch: &mut Batch<'_>,
    ) -> Result<Pause, Failed> {
        if self.has_repairs
            && let Some(pause) = self.poll_repairs(path, &mut allowance, queues, batch)
        {
            return Ok(pause);
        }
        let mut local_work = 0;
        loop {
            if self.retry.is_waiting_for_receiver() || self.probe == Probe::Sent {
                return Ok(Pause::Idle);
            }
            if self.is_at_end()
                && (queues.has_nothing_to_send() || !self.take_work(path.mtu, queues))
            {
                return Ok(Pause::Idle);
            }
            let Some(active) = self.active.get(self.cursor) else { return Ok(Pause::Idle) };
            let (opcode, is_single) =
                (active.work.opcode, active.is_plain && active.end - active.start == 1);
            if !active.is_plain {
                match self.hold(&mut local_work, queues)? {
                    Some(Held::Next) => continue,
                    Some(Held::Until(pause)) => return Ok(pause),
                    None => {}
                }
            }
            if allowance.bytes == 0 && !self.may_pass_window(&allowance) {
                return Ok(Pause::WindowClosed);
            }
            // Most work is one of these two, so they are compiled for what is then known.
            let allowance = &mut allowance;
            let has_fitted = match opcode {
                SendOpcode::Send if is_single => {
                    self.send(Some(SendOpcode::Send), path, allowance, queues, batch)
                }
                SendOpcode::Write if is_single => {
                    self.send(Some(SendOpcode::Write), path, allowance, queues, batch)
                }
                _ => self.send_any(path, allowance, queues, batch),
            };
            if !has_fitted {
                return Ok(Pause::BatchFull);
            }
        }
    }

    /// A probe may, and with the allowance's leave so may a lone message of one packet.
    #[inline(never)]
    fn may_pass_window(&self, allowance: &Allowance) -> bool {
        let is_small = self.active.get(self.cursor).is_some_and(|it| it.end - it.start == 1);
        self.probe == Probe::Due
            || (allowance.admits_lone_packet && is_small && self.oldest == self.frontier)
    }

    /// Sees to all that can keep the work at the cursor from sending its next packet, but the window.
    #[inline(never)]
    fn hold(
        &mut self,
        local_work: &mut usize,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<Option<Held>, Failed> {
        const IDLE: Result<Option<Held>, Failed> = Ok(Some(Held::Until(Pause::Idle)));
        let is_crowded = self.active.len() > LOCAL_WORK_AT_ONCE;
        let Some(active) = self.active.get_mut(self.cursor) else { return IDLE };
        if active.start == active.end {
            self.cursor += 1;
            return Ok(Some(Held::Next));
        }
        match active.work.fault {
            Some(status) if self.cursor == 0 => return Err(self.fail(status, queues)),
            Some(_) => return IDLE,
            None => {}
        }
        let is_fenced = self.next == active.start && active.work.flags.contains(SendFlags::FENCE);
        let is_new_read = active.fetches() && self.next == self.frontier;
        if (is_fenced && self.reads.front().is_some_and(|end| *end <= self.next))
            || (is_new_read
                && (self.reads.len() >= self.initiator_depth.into()
                    || self.reads.try_reserve(1).is_err()))
        {
            return IDLE;
        }
        if !active.work.opcode.is_local() {
            return Ok(None);
        }
        *local_work += 1;
        if is_crowded || *local_work > LOCAL_WORK_AT_ONCE {
            return if is_crowded { IDLE } else { Ok(Some(Held::Until(Pause::BatchFull))) };
        }
        match queues.work_locally(&active.work) {
            Ok(()) => active.end = active.start,
            Err(status) => active.work.fault = Some(status),
        }
        self.complete_through(self.oldest, queues);
        Ok(Some(Held::Next))
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        path: &Path,
        allowance: &mut Allowance,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
        batch: &mut Batch<'_>,
    ) -> bool {
        self.send(None, path, allowance, queues, batch)
    }

    /// Adds the next packet of the work at the cursor, or gives that work a fault. False if the batch
    /// is full. `single` is the work's opcode, if it is known to be a send or write of one packet.
    #[inline(always)]
    fn send(
        &mut self,
        single: Option<SendOpcode>,
        path: &Path,
        allowance: &mut Allowance,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
        batch: &mut Batch<'_>,
    ) -> bool {
        let Some(active) = self.active.get(self.cursor) else { return true };
        let (work, end, is_probe) = (&active.work, active.end, self.probe == Probe::Due);
        let (opcode, mut count, mut bytes, mut position) =
            (single.unwrap_or(work.opcode), 1, (0, work.length), Position::Only);
        if single.is_none() {
            let most = match (opcode.fetches(), is_probe) {
                (true, true) if self.is_selective() => 1,
                (true, _) => self.read_packets(active, allowance),
                (false, true) => 1,
                // Large packets have fixed ends, so that a repeat is all new to the peer or all old.
                (false, false) => {
                    let whole = batch.numbers_per_packet(path.mtu);
                    whole - (self.next - active.start) as u32 % whole
                }
            };
            count = most.min((end - self.next) as u32);
            bytes = active.bytes_at(self.next, count, path.mtu);
            position = work.position(bytes);
        }
        let (cost, is_awaited) = (count * active.cost, work.flags.contains(SendFlags::SIGNALLED));
        let mut headers =
            work.headers((Transport::Reliable, path), psn_of(self.next), (opcode, position), bytes);
        headers.ack_request = (position.is_last()
            && (is_awaited || opcode.fetches() || !self.peer_acks_unasked))
            || is_probe
            || allowance.bytes <= cost
            || self.since_ack_request + cost >= allowance.window / 4;
        if opcode.fetches() && is_probe && self.is_selective() {
            headers.mark_as_repair();
        }
        let payload_bytes = if opcode.fetches() { 0 } else { bytes.1 };
        match batch.push(
            (&[], &headers),
            payload_bytes,
            #[inline(always)]
            |into| queues.gather(&work.ticket, bytes.0, into),
        ) {
            Ok(true) => {}
            Ok(false) => return false,
            Err(status) => {
                self.blame(self.cursor, status);
                return true;
            }
        }
        allowance.bytes = allowance.bytes.saturating_sub(cost);
        if self.next < self.frontier {
            queues.count(Counter::Retransmissions);
        } else if opcode.fetches() {
            let _hold_has_reserved = heap::push_back(&mut self.reads, self.next + u64::from(count));
        }
        if is_probe {
            self.probe = Probe::Sent;
        }
        self.note_sent((count, cost), headers.ack_request);
        self.cursor += usize::from(self.next == end);
        true
    }

    /// How much of a read the next request asks for. Nothing but the requests paces the responses, so
    /// it is about one burst, or more if the depth allows too few such pieces to fill the window.
    fn read_packets(&self, read: &Active<Ticket>, allowance: &Allowance) -> u32 {
        if let Some(end) = self.end_of_request(self.next) {
            return (end - self.next) as u32;
        }
        let depth = u32::from(self.initiator_depth);
        let pieces = (depth / 2).max(depth.clamp(2, 4));
        allowance.burst.max(allowance.window / pieces).div_ceil(read.cost.max(1)).max(1)
    }

    /// For a packet of a read that has been asked for. A repeat must lie within its original.
    pub(super) fn end_of_request(&self, packet: u64) -> Option<u64> {
        self.reads.get(self.reads.partition_point(|end| *end <= packet)).copied()
    }

    /// The work fails in its turn.
    #[cold]
    pub(super) fn blame(&mut self, index: usize, status: WorkStatus) {
        if let Some(active) = self.active.get_mut(index) {
            (active.work.fault, active.is_plain) = (Some(status), false);
        }
    }

    /// Tells whether there was any.
    #[inline(always)]
    fn take_work(&mut self, mtu: Mtu, queues: &mut impl WorkQueues<Ticket = Ticket>) -> bool {
        if self.active.len() >= queues.send_depth() || self.active.try_reserve(1).is_err() {
            return false;
        }
        let Some(mut work) = queues.next_send() else { return false };
        let mut is_plain = work.fault.is_none()
            && !work.flags.contains(SendFlags::FENCE)
            && !work.opcode.is_local();
        if work.opcode.fetches() {
            (self.fetches, is_plain) = (self.fetches + 1, false);
            if self.initiator_depth == 0 {
                work.fault = work.fault.or(Some(WorkStatus::LocalOperation));
            }
            if work.opcode.is_atomic() && work.length as usize != size_of::<u64>() {
                work.fault = work.fault.or(Some(WorkStatus::LocalLength));
            }
        }
        let (start, end) = (self.next, self.next + u64::from(mtu.packets_for(work.length)));
        let cost = self.window.cost(work.length.min(mtu.bytes()), mtu.bytes());
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        let taken = self.active.push_back_mut(Active { work, start, end, cost, is_plain });
        let ahead = core::ptr::from_mut(taken).wrapping_add(PREFETCH_DISTANCE as usize);
        prefetch(ahead);
        prefetch(ahead.wrapping_byte_add(64));
        true
    }

    #[inline(always)]
    fn note_sent(&mut self, (count, cost): (u32, u32), ack_request: bool) {
        (self.in_flight, self.since_ack_request) =
            (self.in_flight + cost, self.since_ack_request + cost);
        if ack_request {
            (self.since_ack_request, self.last_asking) = (0, (self.next + 1).try_into().ok());
        }
        self.next += u64::from(count);
        (self.frontier, self.has_just_sent) = (self.frontier.max(self.next), true);
    }

    #[inline(always)]
    pub(in crate::rc) fn has_just_sent(&self) -> bool {
        self.has_just_sent
    }

    /// For the packets that have [just left](Self::has_just_sent).
    #[inline(always)]
    pub(in crate::rc) fn start_timers(&mut self, now: Instant) {
        let asking = self.last_asking.take().filter(|end| end.get() > self.ambiguous_below);
        match (asking, &mut self.recovery) {
            (Some(end), Some(recovery)) => recovery.time(end.get() - 1, now, &self.retry),
            (Some(end), None) if self.retry.wants_round_trip(now) => {
                self.timed = self.timed.or(Some((end, now)));
            }
            _ => {}
        }
        self.retry.note_sent(now);
        self.has_just_sent = false;
    }
}
