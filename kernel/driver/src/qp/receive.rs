//! Packets that arrive for a queue pair, taken under one hold of its lock.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use winverbs_abi::{Counter, QpEvents, QpKind, QpState};
use winverbs_framework::Platform;
use winverbs_framework::network::{Flow, Network, Receipt};
use winverbs_roce::Psn;
use winverbs_roce::rc::{self, WorkQueues};
use winverbs_roce::wire::{Opcode, Transport};

use super::segments::Ticket;
use super::source::{Source, visit};
use super::{Inner, Qp, QueuePairs, Reliable};
use crate::path::arrivals::{Arrivals, Arrived};

// The commonest packets. The transport's code for each is compiled with its opcode known.
const SEND_ONLY: u8 = 0x04;
const WRITE_ONLY: u8 = 0x0A;
const ACKNOWLEDGE: u8 = 0x11;
/// No opcode, so the packet's own is looked up.
const ANY: u8 = 0xFF;

/// What the caller must do for a queue pair that has taken packets.
pub(crate) struct FollowUp {
    /// [Serve](Qp::serve) it, now or after more packets.
    pub(crate) needs_service: bool,
    /// Tell this connection that it is established.
    pub(crate) first_packet_of: Option<u32>,
}

/// What some packets have done.
#[derive(Clone, Copy, Default)]
struct Outcome {
    /// They were well-formed, and so count as the queue pair's.
    packets: u32,
    has_taken: bool,
    has_failed: bool,
    may_have_sends: bool,
}

impl Outcome {
    /// `taken` tells whether the queue pair must fail, or why the packet was dropped.
    #[inline(always)]
    fn note(&mut self, taken: Result<bool, Counter>, queues: &mut impl WorkQueues) {
        self.packets += 1;
        match taken {
            Ok(is_fatal) => (self.has_taken, self.has_failed) = (true, is_fatal),
            Err(reason) => queues.count(reason),
        }
    }
}

/// A reliable connection, while it takes the packets of one batch.
struct Reception<'a, 'b, P: Platform> {
    qps: &'a QueuePairs<P>,
    qp: &'a Qp<P>,
    pkey_index: u16,
    transport: &'a mut rc::Transport<Ticket>,
    receipt: Option<&'a AtomicU64>,
    arrivals: &'a mut Arrivals<'b>,
    outcome: Outcome,
}

impl<P: Platform> Reception<'_, '_, P> {
    #[inline(always)]
    fn take_all(mut self, queues: &mut impl WorkQueues<Ticket = Ticket>) -> Outcome {
        let mut opcode = self.arrivals.peek_opcode(self.qp.number);
        loop {
            match opcode {
                Some(SEND_ONLY) => self.take::<SEND_ONLY>(queues),
                Some(ACKNOWLEDGE) => self.take::<ACKNOWLEDGE>(queues),
                Some(WRITE_ONLY) => self.take::<WRITE_ONLY>(queues),
                _ => self.take::<ANY>(queues),
            }
            opcode = self.arrivals.peek_opcode(self.qp.number);
            if opcode.is_none() || self.outcome.has_failed || queues.is_broken() {
                return Outcome { may_have_sends: !queues.has_nothing_to_send(), ..self.outcome };
            }
        }
    }

    #[inline(never)]
    fn take<const OPCODE: u8>(&mut self, queues: &mut impl WorkQueues<Ticket = Ticket>) {
        let packet = match self.arrivals.take::<P>(const { Opcode::meaning_of(OPCODE) }) {
            Ok(arrived) => arrived.packet,
            Err(reason) => return self.qps.count_drop(self.arrivals.flow, reason),
        };
        let checked = match packet.headers.opcode.transport {
            Transport::Reliable => self.qp.adapter.check_pkey(self.pkey_index, packet.headers.pkey),
            _ => Err(Counter::Misdirected),
        };
        let taken = match checked {
            Ok(()) => Ok(self.transport.handle_packet(self.arrivals.now, &packet, queues).is_err()),
            Err(reason) => Err(reason),
        };
        if self.arrivals.ip.is_marked() && taken.is_ok() {
            self.transport.handle_mark(self.arrivals.now, packet.headers.opcode, queues);
        }
        // Before the completions are published, after which the program may end at any moment.
        if let Some(receipt) = self.receipt.filter(|_| OPCODE != ACKNOWLEDGE) {
            let (to_qp, expected) =
                (self.transport.path.peer_qp, self.transport.expected().value());
            receipt.store(Receipt { to_qp, expected }.encode(), Relaxed);
        }
        self.outcome.note(taken, queues);
    }
}

impl<P: Platform> Qp<P> {
    /// Takes the next packet, and those after it that name this queue pair too.
    #[inline(never)]
    pub(crate) fn receive(&self, qps: &QueuePairs<P>, arrivals: &mut Arrivals<'_>) -> FollowUp {
        let inner = &mut *self.inner.lock();
        let outcome = match inner.reliable.as_deref_mut() {
            Some(it)
                if inner.state != QpState::Error && it.destination.is_source_of(arrivals.flow) =>
            {
                let (pkey_index, transport, outcome) =
                    (inner.attributes.pkey_index, &mut it.transport, Outcome::default());
                let receipt = qps.host.network().receipt(&it.destination.route, self.number);
                visit!(&mut inner.source, |queues| Reception {
                    qps,
                    qp: self,
                    pkey_index,
                    transport,
                    receipt,
                    arrivals,
                    outcome
                }
                .take_all(queues))
            }
            _ => self.receive_others(qps, inner, arrivals),
        };
        self.conclude(qps, inner, outcome)
    }

    /// Takes the receipt of a peer that has ended. The caller must serve the queue pair afterwards.
    #[inline(never)]
    pub(crate) fn take_receipt(
        &self,
        qps: &QueuePairs<P>,
        (flow, from_qp): (&Flow, u32),
        receipt: Receipt,
    ) {
        let (inner, now) = (&mut *self.inner.lock(), qps.host.now());
        let Some(Reliable { transport, destination, .. }) = inner.reliable.as_deref_mut() else {
            return;
        };
        if transport.path.peer_qp == from_qp && destination.is_source_of(flow) {
            let expected = Psn::new(receipt.expected);
            visit!(&mut inner.source, |queues| transport.handle_receipt(now, expected, queues));
            inner.settle(qps, false, true);
        }
    }

    /// Takes a datagram for a group. The caller must serve the queue pair afterwards.
    #[inline(never)]
    pub(crate) fn receive_multicast(
        &self,
        qps: &QueuePairs<P>,
        flow: &Flow,
        arrived: &Arrived<'_>,
    ) {
        let (inner, mut outcome) = (&mut *self.inner.lock(), Outcome::default());
        self.receive_unreliable(inner, &mut outcome, |take| _ = take(flow, arrived));
        self.conclude(qps, inner, outcome);
    }

    /// For an unreliable queue pair, or a reliable one that must drop what comes from this sender.
    #[inline(never)]
    fn receive_others(
        &self,
        qps: &QueuePairs<P>,
        inner: &mut Inner<P>,
        arrivals: &mut Arrivals<'_>,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        self.receive_unreliable(inner, &mut outcome, |take| {
            loop {
                let may_go_on =
                    arrivals.take::<P>(None).map(|arrived| take(arrivals.flow, &arrived));
                let may_go_on =
                    may_go_on.inspect_err(|reason| qps.count_drop(arrivals.flow, *reason));
                if may_go_on == Ok(false) || arrivals.peek_destination() != Some(self.number) {
                    break;
                }
            }
        });
        // A reliable one may have been left unserved by the packets before these.
        Outcome { may_have_sends: true, ..outcome }
    }

    /// Lends `each` a function that takes one packet, and tells whether more may follow.
    #[inline(always)]
    fn receive_unreliable(
        &self,
        inner: &mut Inner<P>,
        outcome: &mut Outcome,
        each: impl FnOnce(&mut dyn FnMut(&Flow, &Arrived<'_>) -> bool),
    ) {
        let Inner { state, attributes, source, unreliable, .. } = inner;
        match (unreliable.as_deref_mut().filter(|_| *state != QpState::Error), source) {
            (Some(unreliable), Source::Rings(rings)) => rings.visit(|visit| {
                each(&mut |flow, arrived| {
                    outcome.note(
                        unreliable.receive(&self.adapter, attributes, (flow, arrived), visit),
                        visit,
                    );
                    !outcome.has_failed && !visit.is_broken()
                });
            }),
            (_, source) => each(&mut |_, _| {
                outcome.packets += 1;
                source.counters().add(Counter::Misdirected, 1);
                true
            }),
        }
    }

    #[inline(always)]
    fn conclude(&self, qps: &QueuePairs<P>, inner: &mut Inner<P>, outcome: Outcome) -> FollowUp {
        inner.source.counters().add_received(outcome.packets);
        if inner.state == QpState::ReadyToReceive
            && outcome.has_taken
            && self.kind != QpKind::Datagram
        {
            inner.report_once(QpEvents::ESTABLISHED);
        }
        FollowUp {
            needs_service: inner.settle(qps, outcome.has_failed, outcome.may_have_sends),
            first_packet_of: inner.awaiting_first_packet.take_if(|_| outcome.has_taken),
        }
    }
}
