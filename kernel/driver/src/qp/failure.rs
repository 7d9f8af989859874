//! The error state and the reset: flushing work, and the last ACK.

use winverbs_abi::{QpEvents, QpState};
use winverbs_framework::network::Network;
use winverbs_framework::{Passive, Platform, Shared};
use winverbs_roce::wire::Headers;

use super::source::{Source, visit};
use super::transmit::give_turns;
use super::unreliable::Unreliable;
use super::{Inner, Qp, QueuePairs};
use crate::path::destination::Destination;
use crate::path::output::Carriage;

impl<P: Platform> Qp<P> {
    pub(crate) fn fail(&self, irql: &Passive, qps: &QueuePairs<P>) {
        self.stop(irql, qps, |inner| (inner.state != QpState::Reset).then_some(QpState::Error));
    }

    /// Flushes its work with that cause, if it is still working for this connection.
    #[inline(never)]
    pub(crate) fn handle_disconnect(&self, irql: &Passive, qps: &QueuePairs<P>, connection: u32) {
        self.stop(irql, qps, |inner| {
            inner
                .reliable
                .as_ref()
                .filter(|it| it.made_for == Some(connection) && inner.state != QpState::Error)?;
            inner.source.rings()?.state.note_disconnect();
            Some(QpState::Error)
        });
    }

    /// Moves to the state that `decide` picks, error or reset, having sent the ACK that is owed.
    pub(super) fn stop(
        &self,
        irql: &Passive,
        qps: &QueuePairs<P>,
        decide: impl FnOnce(&mut Inner<P>) -> Option<QpState>,
    ) {
        let mut inner = self.inner.lock();
        let Some(state) = decide(&mut inner) else { return };
        let ack = inner.take_final_ack();
        let destination = inner.reliable.as_ref().map(|it| Shared::clone(&it.destination));
        if state == QpState::Reset {
            inner.reset()
        } else {
            inner.fail()
        }
        drop(inner);
        if let Some((destination, carriage, ack)) = ack {
            qps.send_small(irql, (&destination.route, carriage), &ack, &[]);
        }
        self.serve(irql, qps);
        if let Some(destination) = destination {
            qps.host.network().withdraw_receipt(&destination.route, self.number);
            give_turns(irql, qps, &destination);
        }
    }

    pub(crate) fn send_final_ack(&self, irql: &Passive, qps: &QueuePairs<P>) {
        let ack = self.inner.lock().take_final_ack();
        if let Some((destination, carriage, ack)) = ack {
            qps.send_small(irql, (&destination.route, carriage), &ack, &[]);
        }
    }
}

impl<P: Platform> Inner<P> {
    /// Enters the error state if the transport `has_failed`, or a ring or a completion queue has.
    #[inline(always)]
    pub(super) fn fail_if(&mut self, has_failed: bool) {
        if has_failed || self.has_just_broken() {
            self.fail();
        }
    }

    #[inline(always)]
    fn has_just_broken(&mut self) -> bool {
        self.source.rings().is_some_and(|rings| rings.state.is_broken)
            && self.state != QpState::Error
    }

    #[cold]
    fn fail(&mut self) {
        if self.has_just_broken() {
            self.source.report(QpEvents::FATAL);
        }
        self.enter(QpState::Error);
        if let Some(reliable) = self.reliable.as_deref_mut() {
            let transport = &mut reliable.transport;
            visit!(&mut self.source, |queues| transport.halt(queues));
            reliable.charge();
        }
    }

    /// Flushes some work in either error state, and tells whether there may be more.
    #[cold]
    pub(super) fn flush(&mut self) -> bool {
        let receives_too = self.state == QpState::Error;
        let Some(rings) = self.source.rings() else { return false };
        let (has_more, shares_receives) = rings.visit(|visit| {
            if let Some(Unreliable { sender: Some(sender), .. }) = self.unreliable.as_deref_mut() {
                sender.flush(visit);
            }
            (visit.flush(receives_too), visit.shares_receives())
        });
        if receives_too && !has_more && shares_receives {
            self.report_once(QpEvents::LAST_RECEIVE);
        }
        has_more
    }

    fn reset(&mut self) {
        if let Some(reliable) = self.reliable.take().as_deref_mut() {
            reliable.destination.window.charge(&mut reliable.charged, 0);
        }
        (self.attributes, self.awaiting_first_packet) = (<_>::default(), None);
        (self.unreliable, self.reported) = (None, QpEvents::empty());
        self.source.rings().into_iter().for_each(|rings| rings.visit(|visit| visit.reset()));
        self.enter(QpState::Reset);
    }

    pub(super) fn enter(&mut self, state: QpState) {
        self.state = state;
        match &mut self.source {
            Source::Rings(rings) => rings.visit(|visit| visit.configure(state, &self.attributes)),
            Source::Rds(work) => work.configure(state),
        }
    }

    fn take_final_ack(&mut self) -> Option<(Shared<Destination<P>>, Carriage, Headers)> {
        let reliable = self.reliable.as_mut()?;
        // An ACK or NAK in another thread's batch might leave after the disconnect request, or never.
        let ack = reliable.transport.final_ack(self.is_transmitting)?;
        self.source.counters().add_sent(1);
        Some((Shared::clone(&reliable.destination), reliable.carriage(), ack))
    }
}
