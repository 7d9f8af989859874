//! Turning responses into completions, and going back N.

use winverbs_abi::Counter;
use winverbs_abi::ring::{SendOpcode, WorkStatus};
use winverbs_framework::Instant;

use super::{Active, Probe, Requester, psn_of};
use crate::rc::retry::{Expiry, PeerState};
use crate::rc::{Failed, WorkQueues};
use crate::wire::{Incoming, Nak, Operation, Syndrome};
use crate::{Mtu, Psn};

impl<Ticket> Requester<Ticket> {
    #[inline(always)]
    pub(in crate::rc) fn handle_response(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        mtu: Mtu,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), Failed> {
        let headers = &packet.headers;
        let number = self.number_of(headers.psn).filter(|number| *number < self.frontier);
        let Some(number) = number else { return Ok(()) };

        match headers.aeth.syndrome {
            Syndrome::Ack if self.recovery.is_some() => {
                return self.handle_remote_response(now, (packet, number), mtu, queues);
            }
            Syndrome::Ack => {}
            Syndrome::NotReady { .. } => queues.count(Counter::RnrNaksReceived),
            Syndrome::Nak(_) => queues.count(Counter::NaksReceived),
        }
        let is_ack = headers.opcode.operation == Operation::Acknowledge;
        let acknowledges_itself = is_ack && headers.aeth.syndrome == Syndrome::Ack;
        if !self.acknowledge(now, number + u64::from(acknowledges_itself), queues) {
            // The peer is past a read whose responses have not all come.
            if !self.is_recovering {
                self.handle_loss(now);
            }
            return Ok(());
        }
        let status = match headers.aeth.syndrome {
            Syndrome::Ack if is_ack => return Ok(()),
            Syndrome::Ack => match self.place_response(now, packet, mtu, queues) {
                Ok(()) => return Ok(()),
                Err(status) => status,
            },
            Syndrome::NotReady { .. } if self.retry.is_waiting_for_receiver() => return Ok(()),
            Syndrome::NotReady { timer } if self.retry.wait_for_receiver(now, timer) => {
                self.go_back_n(0);
                return Ok(());
            }
            Syndrome::NotReady { .. } => WorkStatus::RnrRetryExceeded,
            Syndrome::Nak(Nak::Sequence) => {
                self.handle_loss(now);
                return Ok(());
            }
            Syndrome::Nak(Nak::InvalidRequest) => WorkStatus::RemoteInvalidRequest,
            Syndrome::Nak(Nak::RemoteAccess) => WorkStatus::RemoteAccess,
            Syndrome::Nak(Nak::RemoteOperation) => WorkStatus::RemoteOperation,
        };
        Err(self.fail(status, queues))
    }

    /// `None` if it comes before the oldest packet.
    #[inline(always)]
    pub(super) fn number_of(&self, psn: Psn) -> Option<u64> {
        u64::try_from(psn.ahead_of(psn_of(self.oldest))).ok().map(|ahead| self.oldest + ahead)
    }

    #[inline]
    pub(super) fn place_response(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        mtu: Mtu,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), WorkStatus> {
        let active = self.active.front().ok_or(WorkStatus::BadResponse)?;
        let original = packet.headers.atomic_result.to_ne_bytes();
        let data = match (packet.headers.opcode.operation, active.work.opcode) {
            (Operation::ReadResponse, SendOpcode::Read) => packet.payload,
            (Operation::AtomicAcknowledge, opcode) if opcode.is_atomic() => {
                original.as_slice().into()
            }
            _ => return Err(WorkStatus::BadResponse),
        };
        let count = packet.numbers(mtu);
        let (offset, length) = active.bytes_at(self.oldest, count, mtu);
        let end = self.oldest + u64::from(count);
        if data.length() != length as usize || end > self.frontier {
            return Err(WorkStatus::BadResponse);
        }
        queues.scatter(&active.work.ticket, offset, data)?;
        self.feedback.has_fetched = true;
        self.advance(now, end, queues);
        Ok(())
    }

    /// Takes every packet below `end` as delivered. Only its own responses can acknowledge a
    /// read or an atomic, so this stops at one, and tells whether it got through.
    #[inline(always)]
    pub(super) fn acknowledge(
        &mut self,
        now: Instant,
        end: u64,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> bool {
        let reached =
            if self.fetches == 0 { end } else { self.first_fetch_before(end).unwrap_or(end) };
        if reached > self.oldest {
            self.feedback.has_delivered = true;
            self.advance(now, reached, queues);
        }
        self.oldest == end
    }

    #[inline(never)]
    fn first_fetch_before(&self, end: u64) -> Option<u64> {
        let mut covered = self.active.iter().take_while(|active| active.start < end);
        covered.find(|active| active.fetches()).map(|read| read.start)
    }

    #[inline(always)]
    fn advance(&mut self, now: Instant, to: u64, queues: &mut impl WorkQueues<Ticket = Ticket>) {
        let freed = if to < self.next { self.cost_before(to) } else { self.in_flight };
        self.in_flight -= freed;
        self.feedback.acknowledged += freed;
        (self.oldest, self.next) = (to, self.next.max(to));
        (self.probe, self.is_recovering) = (Probe::None, false);
        self.complete_through(to, queues);
        while self.reads.front().is_some_and(|end| *end <= to) {
            self.reads.pop_front();
        }
        if let Some((_, sent)) = self.timed.take_if(|(end, _)| end.get() <= to) {
            self.retry.note_round_trip(sent, now);
        }
        self.retry.note_progress(now, to < self.frontier);
    }

    /// What the packets from `oldest` to `end` cost in the window.
    #[inline(never)]
    pub(super) fn cost_before(&self, end: u64) -> u32 {
        let covered = self.active.iter().take_while(|active| active.start < end);
        let packets = |active: &Active<_>| active.end.min(end) - active.start.max(self.oldest);
        covered.map(|active| packets(active) as u32 * active.cost).sum()
    }

    #[inline(always)]
    pub(super) fn complete_through(
        &mut self,
        end: u64,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) {
        while let Some(done) = self.active.front().filter(|active| active.end <= end) {
            self.cursor = self.cursor.saturating_sub(1);
            self.fetches -= u32::from(done.fetches());
            queues.complete_send(&done.work, WorkStatus::Success);
            self.active.pop_front();
        }
    }

    #[cold]
    pub(super) fn handle_loss(&mut self, now: Instant) {
        // Going back N costs a window whatever the cause, so it always counts as congestion.
        (self.feedback.is_congested, self.probe) = (true, Probe::None);
        self.feedback.lost += 1;
        self.retry.note_nak(now);
        self.go_back_n(0);
    }

    pub(super) fn go_back_n(&mut self, ambiguous_below: u64) {
        (self.next, self.cursor, self.timed, self.in_flight) = (self.oldest, 0, None, 0);
        (self.is_recovering, self.ambiguous_below) = (true, ambiguous_below);
        self.forget_recovery();
    }

    pub(in crate::rc) fn handle_receipt(
        &mut self,
        now: Instant,
        expected: Psn,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) {
        if let Some(end) = self.number_of(expected).filter(|end| *end <= self.frontier) {
            self.acknowledge(now, end, queues);
        }
    }

    pub(in crate::rc) fn handle_timeout(
        &mut self,
        now: Instant,
        (peer, mtu): (PeerState, Mtu),
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<bool, Failed> {
        if self.recovery_due <= now {
            self.recover(now, mtu, queues)?;
        }
        let was_refused = self.retry.is_waiting_for_receiver();
        match self.retry.expire(now, peer) {
            None => Ok(false),
            Some(Expiry::Wait) => Ok(true),
            Some(Expiry::Probe) => {
                if !was_refused {
                    queues.count(Counter::Timeouts);
                }
                if self.is_selective() && !was_refused {
                    self.probe_selectively(mtu);
                } else {
                    self.feedback.lost += u32::from(!was_refused && self.probe == Probe::None);
                    self.go_back_n(self.frontier);
                }
                self.probe = Probe::Due;
                Ok(!was_refused)
            }
            Some(Expiry::Exhausted) => Err(self.fail(WorkStatus::RetryExceeded, queues)),
        }
    }
}
