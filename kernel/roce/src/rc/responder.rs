//! The half that carries out the peer's requests.

use core::ops::Range;

use winverbs_abi::{Access, Counter, QpEvents, Span, Status};
use winverbs_framework::Instant;
use winverbs_framework::heap::{self, Owned};

use super::acknowledger::Acknowledger;
use super::answers::Answers;
use super::digests::Digests;
use super::early::{EarlyPackets, RELEASES_AT_ONCE};
use super::{Failed, Path, Pause, Remote, WorkQueues};
use crate::placement::{Message, Refusal, check};
use crate::wire::{
    Aeth, Atomic, Batch, Headers, Incoming, Nak, Opcode, Operation, Position, Reception,
    SelectiveAck, Syndrome,
};
use crate::{Mtu, Psn};

/// How long a missing packet may be late before a peer that can only go back N gets a NAK.
const NAK_DELAY_NANOSECONDS: u64 = 500_000;
/// Reads that were held are carried out a little faster than they came, with pauses of these nanoseconds.
const READ_PAUSES: Range<u64> = 100_000..2_000_000;

pub(super) struct Responder {
    rnr_timer: u8,
    expected: Psn,
    completed_messages: u32,
    message: Message,
    gap: Gap,
    answers: Answers,
    acknowledger: Acknowledger,
    /// The NAK that has ended the connection.
    fatal_nak: Option<Nak>,
    /// The ACK did not fit the last batch, and must not wait behind a stream of full ones.
    ack_is_overdue: bool,
    /// Only from another machine.
    early: Option<Owned<EarlyPackets>>,
    /// When to carry out more of them, or to stop waiting for the one before them.
    early_due: Instant,
    /// What our selective ACKs say of us, once the peer has shown that it takes them.
    selective: Option<Reception>,
    owes_selective_ack: bool,
}

/// Why packets beyond the expected one are being dropped.
#[derive(Clone, Copy)]
enum Gap {
    None,
    Reported { newest: Psn },
    NotReady,
}

impl Responder {
    /// The most that it takes from the heap, beside its budget.
    pub(super) const HEAP_BYTES: usize =
        Answers::MOST_BYTES + size_of::<EarlyPackets>() + size_of::<Digests>();

    pub(super) fn new(
        expected: Psn,
        (resources, rnr_timer): (u8, u8),
        may_delay_acks: bool,
        remote: Option<&Remote>,
    ) -> Result<Self, Status> {
        Ok(Self {
            rnr_timer,
            expected,
            completed_messages: 0,
            message: Message::None,
            gap: Gap::None,
            answers: Answers::new(resources),
            acknowledger: Acknowledger::new(may_delay_acks),
            fatal_nak: None,
            ack_is_overdue: false,
            early: remote.map(|remote| heap::own(EarlyPackets::new(&remote.budget))).transpose()?,
            early_due: Instant::NEVER,
            selective: None,
            owes_selective_ack: false,
        })
    }

    /// The peer is WinVerbs, and wants to hear from us. With no memory for that, it stays unanswered.
    #[cold]
    pub(super) fn become_selective(&mut self, remote: &Remote) {
        if !self.is_selective() {
            let Ok(digests) = heap::own(Digests::new(&remote.budget)) else { return };
            self.answers.keep_digests(digests);
        }
        self.selective = Some(remote.reception);
        self.owes_selective_ack = true;
    }

    pub(super) fn is_selective(&self) -> bool {
        self.selective.is_some()
    }

    #[inline(always)]
    fn has_early(&self) -> bool {
        self.early.as_ref().is_some_and(|early| !early.is_empty())
    }

    pub(super) fn drop_early(&mut self) {
        self.early.iter_mut().for_each(|early| early.clear());
        (self.early_due, self.owes_selective_ack) = (Instant::NEVER, false);
    }

    pub(super) fn configure(&mut self, resources: u8, rnr_timer: u8) {
        (self.answers.resources, self.rnr_timer) = (resources, rnr_timer);
    }

    #[inline(always)]
    pub(super) fn expected(&self) -> Psn {
        self.expected
    }

    #[inline(always)]
    pub(super) fn handle_request(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<(), Failed> {
        match packet.headers.psn.ahead_of(self.expected) {
            1.. => self.take_early(now, packet, queues),
            ..0 => self.handle_duplicate(&packet.headers, mtu, queues),
            0 => match self.execute(now, packet, mtu, queues) {
                Ok(()) if self.has_early() => return self.release_early(now, mtu, queues),
                Ok(()) => self.gap = Gap::None,
                Err(refusal) => return self.refuse(refusal, queues),
            },
        }
        Ok(())
    }

    #[cold]
    fn take_early(&mut self, now: Instant, packet: &Incoming<'_>, queues: &mut impl WorkQueues) {
        queues.count(Counter::OutOfSequence);
        // One that finds no room behind others is found missing later.
        let may_wait = matches!(self.gap, Gap::None)
            && (self.early.as_mut().is_some_and(|early| early.hold(now, packet, self.expected))
                || self.has_early());
        if may_wait { self.await_gap(now) } else { self.report_gap(packet.headers.psn, queues) }
    }

    fn await_gap(&mut self, now: Instant) {
        match self.selective {
            Some(_) => self.owes_selective_ack = true,
            None => self.early_due = self.early_due.min(now.after(NAK_DELAY_NANOSECONDS)),
        }
    }

    /// Carries out the packets whose turn has come.
    #[inline(never)]
    fn release_early(
        &mut self,
        now: Instant,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<(), Failed> {
        let (mut first_read, mut pause) = (None::<Instant>, 0);
        for _ in 0..RELEASES_AT_ONCE {
            let Some(all) = &mut self.early else { break };
            // The requests have paced the responses, which must not all leave at once now.
            pause = first_read.zip(all.first_arrival()).map_or(0, |(a, b)| b.0.saturating_sub(a.0));
            let is_due = pause < READ_PAUSES.start;
            let Some(early) = is_due.then(|| all.take(self.expected)).flatten() else { break };
            first_read = first_read.or(early.is_read().then_some(early.arrived));
            if let Err(refusal) = self.execute(now, &early.packet(), mtu, queues) {
                return self.refuse(refusal, queues);
            }
            if queues.is_broken() {
                break;
            }
        }
        let has_more = self.early.as_mut().is_some_and(|early| early.has(self.expected));
        self.early_due = match has_more {
            true => now.after(pause.min(READ_PAUSES.end) * 3 / 4),
            false => Instant::NEVER,
        };
        if self.has_early() || self.is_selective() {
            self.await_gap(now);
        }
        Ok(())
    }

    #[cold]
    fn refuse(&mut self, refusal: Refusal, queues: &mut impl WorkQueues) -> Result<(), Failed> {
        self.drop_early();
        let (nak, event) = match refusal {
            Refusal::NotReady => {
                self.gap = Gap::NotReady;
                self.acknowledger.owe_at_once(Syndrome::NotReady { timer: self.rnr_timer });
                queues.count(Counter::RnrNaksSent);
                return Ok(());
            }
            Refusal::Invalid => (Nak::InvalidRequest, QpEvents::REQUEST_ERROR),
            Refusal::Denied => (Nak::RemoteAccess, QpEvents::ACCESS_ERROR),
            Refusal::Unacceptable => (Nak::InvalidRequest, QpEvents::empty()),
            Refusal::FaultyReceive => (Nak::RemoteOperation, QpEvents::empty()),
        };
        Err(self.fail(nak, event, queues))
    }

    fn fail(&mut self, nak: Nak, event: QpEvents, queues: &mut impl WorkQueues) -> Failed {
        self.fatal_nak = Some(nak);
        self.nak(nak, queues);
        queues.report(event);
        Failed
    }

    fn nak(&mut self, nak: Nak, queues: &mut impl WorkQueues) {
        self.acknowledger.owe_at_once(Syndrome::Nak(nak));
        queues.count(Counter::NaksSent);
    }

    /// One NAK for each pass of the requester: if the numbers fall back and the gap is still
    /// there, the retransmission was lost too, and waiting for a timeout would be slow.
    #[cold]
    fn report_gap(&mut self, psn: Psn, queues: &mut impl WorkQueues) {
        match self.gap {
            Gap::NotReady => return,
            Gap::Reported { newest } if psn.ahead_of(newest) >= 0 => {}
            _ => self.nak(Nak::Sequence, queues),
        }
        self.gap = Gap::Reported { newest: psn };
    }

    #[inline(always)]
    fn handle_duplicate(&mut self, headers: &Headers, mtu: Mtu, queues: &mut impl WorkQueues) {
        queues.count(Counter::Duplicates);
        let (psn, mut range) = (headers.psn, headers.reth);
        let is_repair = self.is_selective() && headers.is_repair();
        self.owes_selective_ack |= self.is_selective() && self.has_early();
        match headers.opcode.operation {
            Operation::ReadRequest => {
                let age = psn.ahead_of(self.expected).unsigned_abs();
                // A probe for one packet may have stood in for a lost request of many, whose repeat
                // is then partly new. That part is asked for again.
                if self.is_selective() {
                    range.length = range.length.min(age.saturating_mul(mtu.bytes()));
                }
                if mtu.packets_for(range.length) <= age && queues.allows(Access::REMOTE_READ) {
                    self.answers.repeat_read((psn, is_repair), range, mtu);
                }
            }
            Operation::CompareSwap | Operation::FetchAdd => {
                self.answers.repeat_atomic((psn, is_repair), mtu)
            }
            _ => self.acknowledger.owe_for_duplicate(),
        }
    }

    #[inline(always)]
    fn execute(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<(), Refusal> {
        let Headers { opcode, ack_request, .. } = packet.headers;
        if !matches!(opcode.operation, Operation::Send | Operation::Write) {
            return self.answer(&packet.headers, mtu, queues);
        }
        self.message = self.message.take(packet, mtu, queues)?;
        let ends_message = opcode.position.is_last();
        self.expected = self.expected.after(packet.numbers(mtu));
        self.completed_messages = self.completed_messages.wrapping_add(ends_message.into());
        self.acknowledger.note_packet(now, ack_request, ends_message);
        Ok(())
    }

    /// Takes a read or an atomic.
    fn answer(
        &mut self,
        headers: &Headers,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<(), Refusal> {
        if !matches!(self.message, Message::None) || !self.answers.has_room() {
            return Err(Refusal::Invalid);
        }
        let is_read = headers.opcode.operation == Operation::ReadRequest;
        if !self.answers.reserve(!is_read) {
            // As good as lost, so the requester sends it again.
            return Ok(());
        }
        let packets = if is_read {
            check(headers.reth, Access::REMOTE_READ, queues)?;
            self.answers.add_read(self.expected, headers.reth, mtu);
            mtu.packets_for(headers.reth.length)
        } else {
            self.answers.add_atomic(self.expected, execute_atomic(headers, queues)?);
            1
        };
        self.expected = self.expected.after(packets);
        self.completed_messages = self.completed_messages.wrapping_add(1);
        // The response acknowledges all that came before.
        self.acknowledger.settle();
        Ok(())
    }

    #[inline(never)]
    pub(super) fn poll_answers(
        &mut self,
        path: &Path,
        queues: &mut impl WorkQueues,
        batch: &mut Batch<'_>,
    ) -> Result<Pause, Failed> {
        match self.answers.poll_transmit(path, self.completed_messages, queues, batch) {
            Ok(Pause::Idle) if self.owes_selective_ack => Ok(self.poll_selective_ack(path, batch)),
            Ok(pause) => Ok(pause),
            Err(psn) => {
                self.expected = psn;
                Err(self.fail(Nak::RemoteAccess, QpEvents::ACCESS_ERROR, queues))
            }
        }
    }

    #[inline(never)]
    fn poll_selective_ack(&mut self, path: &Path, batch: &mut Batch<'_>) -> Pause {
        if let (Some(reception), Some(early)) = (self.selective, &self.early) {
            let (most, held) =
                (SelectiveAck::most_packets(path.mtu), || early.numbers(self.expected, path.mtu));
            let last = held().rfind(|numbers| numbers.start < most);
            let count = last.map_or(0, |last| last.end.min(most));
            let mut headers = self.ack(path, Syndrome::Ack);
            headers.opcode.operation = Operation::SelectiveAcknowledge;
            let fill = |into: Span<'_>| SelectiveAck::emit((reception, count), held(), into);
            if batch.push((&[], &headers), SelectiveAck::bytes_for(count), fill) == Ok(false) {
                return Pause::BatchFull;
            }
            if self.acknowledger.due() == Some(Syndrome::Ack) {
                self.acknowledger.settle();
            }
        }
        self.owes_selective_ack = false;
        Pause::Idle
    }

    /// Whether anything but the usual ACK waits to leave.
    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        self.ack_is_overdue || self.owes_selective_ack || !self.answers.is_empty()
    }

    #[inline(never)]
    pub(super) fn poll_overdue_ack(&mut self, path: &Path, batch: &mut Batch<'_>) -> Pause {
        if self.ack_is_overdue { self.poll_ack(path, batch) } else { Pause::Idle }
    }

    #[inline(always)]
    pub(super) fn poll_ack(&mut self, path: &Path, batch: &mut Batch<'_>) -> Pause {
        // An ACK that overtook the answer to a read or an atomic would say that it was lost.
        let due = self.acknowledger.due().filter(|_| self.answers.is_empty());
        let Some(due) = due else {
            self.ack_is_overdue = false;
            return Pause::Idle;
        };
        self.ack_is_overdue = !batch.push_bytes(&self.ack(path, due), &[]);
        if self.ack_is_overdue {
            return Pause::BatchFull;
        }
        self.acknowledger.settle();
        Pause::Idle
    }

    pub(super) fn final_ack(&mut self, path: &Path, repeat: bool) -> Option<Headers> {
        self.answers.clear();
        let last = self.fatal_nak.map_or(Syndrome::Ack, Syndrome::Nak);
        let owed = self.acknowledger.settle().or(repeat.then_some(last))?;
        Some(self.ack(path, owed))
    }

    #[inline(always)]
    pub(super) fn ack(&self, path: &Path, syndrome: Syndrome) -> Headers {
        let psn = if syndrome == Syndrome::Ack { self.expected.previous() } else { self.expected };
        let mut headers =
            path.headers(Opcode::reliable(Operation::Acknowledge, Position::Only), psn);
        headers.aeth = Aeth { syndrome, msn: self.completed_messages };
        headers
    }

    #[inline(always)]
    pub(super) fn note_own_request(&mut self, now: Instant) {
        self.acknowledger.note_own_request(now);
    }

    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        mtu: Mtu,
        queues: &mut impl WorkQueues,
    ) -> Result<(), Failed> {
        self.acknowledger.handle_timeout(now);
        let Some(early) = self.early.as_mut().filter(|_| self.early_due <= now) else {
            return Ok(());
        };
        if early.has(self.expected) || self.selective.is_some() {
            return self.release_early(now, mtu, queues);
        }
        // The peer will send them all again.
        let newest = early.newest();
        self.drop_early();
        newest.into_iter().for_each(|newest| self.report_gap(newest, queues));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        !self.has_backlog() && !self.acknowledger.is_urgent()
    }

    #[inline(always)]
    pub(super) fn hurry(&mut self) {
        self.acknowledger.hurry();
    }

    #[inline(always)]
    pub(super) fn deadline(&self) -> Instant {
        self.acknowledger.deadline().min(self.early_due)
    }
}

fn execute_atomic(headers: &Headers, queues: &mut impl WorkQueues) -> Result<u64, Refusal> {
    let Atomic { address, key, swap_or_add, compare } = headers.atomic;
    if !queues.allows(Access::REMOTE_ATOMIC) || !address.is_multiple_of(8) {
        return Err(Refusal::Invalid);
    }
    let update = |old: u64| match headers.opcode.operation {
        Operation::FetchAdd => Some(old.wrapping_add(swap_or_add)),
        _ => (old == compare).then_some(swap_or_add),
    };
    queues.update_remote(address, key, update).map_err(|_| Refusal::Denied)
}
