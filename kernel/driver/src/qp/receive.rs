//! Packets that arrive for a queue pair, taken under one hold of its lock.

use winverbs_abi::{Counter, QpEvents, QpKind, QpState};
use winverbs_framework::network::Flow;
use winverbs_framework::{Instant, Platform};
use winverbs_roce::rc::WorkQueues;
use winverbs_roce::wire::Transport;

use super::{Inner, Qp, QueuePairs};
use crate::path::arrivals::{Arrivals, Arrived};

/// What the caller must do for a queue pair that has taken packets.
pub(crate) struct FollowUp {
    /// [Serve](Qp::serve) it, now or after more packets.
    pub(crate) needs_service: bool,
    /// Tell this connection that it is established.
    pub(crate) first_packet_of: Option<u32>,
}

impl<P: Platform> Qp<P> {
    /// Takes the next packet, and those after it that name this queue pair too.
    #[inline(never)]
    pub(crate) fn receive(&self, qps: &QueuePairs<P>, arrivals: &mut Arrivals<'_>) -> FollowUp {
        let (now, flow, first) = (arrivals.now, arrivals.flow, arrivals.taken);
        let next = || {
            while arrivals.taken == first || arrivals.peek_destination() == Some(self.number) {
                match arrivals.take::<P>() {
                    Ok(arrived) => return Some(arrived),
                    Err(reason) => qps.count_drop(flow, reason),
                }
            }
            None
        };
        self.receive_each(qps, now, flow, next)
    }

    /// Takes a datagram for a group. The caller must serve the queue pair afterwards.
    #[inline(never)]
    pub(crate) fn receive_multicast(
        &self,
        qps: &QueuePairs<P>,
        now: Instant,
        flow: &Flow,
        arrived: &Arrived<'_>,
    ) {
        let mut once = Some(*arrived);
        self.receive_each(qps, now, flow, || once.take());
    }

    #[inline(always)]
    fn receive_each<'a>(
        &self,
        qps: &QueuePairs<P>,
        now: Instant,
        flow: &Flow,
        mut next: impl FnMut() -> Option<Arrived<'a>>,
    ) -> FollowUp {
        let inner = &mut *self.inner.lock();
        let Inner { state, attributes, source, reliable, unreliable, .. } = inner;
        let is_working = *state != QpState::Error;
        let mut reliable =
            reliable.as_deref_mut().filter(|it| is_working && it.destination.is_source_of(flow));
        let (mut visit, mut has_taken, mut has_failed) = (source.visit(), false, false);
        while !(has_failed || (is_working && visit.is_broken()))
            && let Some(arrived) = next()
        {
            visit.counters().add_received();
            let packet = &arrived.packet;
            let taken = match (&mut reliable, packet.headers.opcode.transport) {
                (Some(reliable), Transport::Reliable) => self
                    .adapter
                    .check_pkey(attributes.pkey_index, packet.headers.pkey)
                    .map(|()| reliable.transport.handle_packet(now, packet, &mut visit).is_err()),
                _ => match unreliable.as_deref_mut().filter(|_| is_working) {
                    Some(it) => it.receive(&self.adapter, attributes, (flow, &arrived), &mut visit),
                    None => Err(Counter::Misdirected),
                },
            };
            match taken {
                Ok(is_fatal) => (has_taken, has_failed) = (true, is_fatal),
                Err(reason) => visit.counters().add(reason, 1),
            }
        }
        let has_nothing_to_send = visit.has_nothing_to_send();
        drop(visit);
        if has_taken && inner.state == QpState::ReadyToReceive && self.kind != QpKind::Datagram {
            inner.report_once(QpEvents::ESTABLISHED);
        }
        inner.fail_if(has_failed);
        let mut needs_service = inner.state == QpState::Error
            || inner.attributes.is_draining != 0
            || inner.source.rings().is_none_or(|rings| rings.state.is_raised);
        if let Some(reliable) = inner.reliable.as_deref_mut() {
            reliable.account(inner.source.counters());
            needs_service |= !has_nothing_to_send
                || !reliable.transport.is_quiet()
                || reliable.destination.has_turn_to_give();
            if !needs_service {
                qps.timers.set(&qps.host, &mut inner.timer, reliable.transport.deadline());
            }
        }
        FollowUp {
            needs_service,
            first_packet_of: inner.awaiting_first_packet.take_if(|_| has_taken),
        }
    }
}
