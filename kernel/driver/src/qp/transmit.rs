//! Sending what a reliable connection has to send, a batch at a time, and its timer.

use core::time::Duration;

use winverbs_abi::{QpKind, QpState};
use winverbs_framework::network::Network;
use winverbs_framework::{Instant, Passive, Platform, Shared};
use winverbs_roce::rc::{Pause, PeerState, WorkQueues};

use super::source::visit;
use super::{Inner, Qp, QueuePairs, Reliable, WindowTurn};

use crate::path::destination::Destination;
use crate::path::output::{Carriage, Departure};

/// Batches in one call; the engine takes over after that.
pub(super) const BATCH_BUDGET: usize = 32;
const OUT_OF_MEMORY_PAUSE: Duration = Duration::from_millis(1);

impl<P: Platform> Qp<P> {
    /// Sends what can be sent, raises completion events, and lets others use the window that
    /// this has freed.
    #[inline]
    pub(crate) fn serve(&self, irql: &Passive, qps: &QueuePairs<P>) {
        if self.kind != QpKind::Reliable {
            self.transmit_unreliable(irql, qps);
        } else if let Some(destination) = self.transmit_reliable(irql, qps) {
            give_turns(irql, qps, &destination);
        }
    }

    pub(crate) fn handle_timer(&self, irql: &Passive, qps: &QueuePairs<P>, now: Instant) {
        let mut guard = self.inner.lock();
        let (inner, mut needs_service, mut question) = (&mut *guard, true, None);
        inner.timer.fired();
        if let Some(reliable) = inner.reliable.as_deref_mut() {
            let (peer, transport) = (reliable.peer_state(), &mut reliable.transport);
            let (result, is_idle) = visit!(&mut inner.source, |queues| (
                transport.handle_timeout(now, peer, queues),
                queues.has_nothing_to_send()
            ));
            let destination = &*reliable.destination;
            if result == Ok(true) && qps.host.network().is_watched(&destination.route) {
                let count = destination.pacer.lock().mark(now);
                if peer == PeerState::Running {
                    reliable.last_probe = count;
                }
                question = Some((destination.clone(), count));
            }
            needs_service = inner.settle(qps, result.is_err(), !is_idle);
        }
        drop(guard);
        if needs_service {
            self.serve(irql, qps);
        }
        // Behind the probe, so that the answer shows that the peer has read it.
        if let Some((destination, count)) = question {
            qps.ask_for_room(irql, &destination.route, count);
        }
    }

    pub(crate) fn hurry_ack(&self, irql: &Passive, qps: &QueuePairs<P>) {
        if let Some(reliable) = &mut self.inner.lock().reliable {
            reliable.transport.hurry_ack();
        }
        self.serve(irql, qps);
    }

    /// Tells whether it waits for the window, and so will be served by then and give turns.
    fn wake_by(&self, qps: &QueuePairs<P>, due: Instant) -> bool {
        let inner = &mut *self.inner.lock();
        let waits = inner.reliable.as_ref().is_some_and(|it| it.turn == WindowTurn::Awaited);
        if waits {
            qps.timers.set(&qps.host, &mut inner.timer, due);
        }
        waits
    }

    /// Returns the destination if it has room for a queue pair that waits.
    #[inline(never)]
    fn transmit_reliable(
        &self,
        irql: &Passive,
        qps: &QueuePairs<P>,
    ) -> Option<Shared<Destination<P>>> {
        let mut inner = self.inner.lock();
        if inner.is_transmitting {
            inner.wants_another_look = true;
            self.deliver(qps, inner);
            return None;
        }
        let mut resting_until = None;
        for _ in 0..BATCH_BUDGET {
            let mut departure = None;
            let pause = match self.build_batch(qps, &mut inner, &mut departure) {
                Ok(pause) => pause,
                Err(wait) => {
                    resting_until = Some(qps.host.now() + wait);
                    break;
                }
            };
            if departure.is_some() || pause == Pause::BatchFull {
                let destination = inner
                    .reliable
                    .as_ref()
                    .map(|it| (Shared::clone(&it.destination), it.carriage()));
                (inner.is_transmitting, inner.wants_another_look) = (true, false);
                drop(inner);
                if let Some(((destination, carriage), departure)) = destination.zip(departure) {
                    qps.dispatch(irql, (&destination.route, carriage), departure);
                }
                inner = self.inner.lock();
                inner.is_transmitting = false;
                if inner.wants_another_look || pause == Pause::BatchFull {
                    continue;
                }
            }
            resting_until = Some(inner.come_to_rest(qps, self.number, pause));
            break;
        }
        let wake_at = resting_until.unwrap_or_else(|| qps.host.now());
        qps.timers.set(&qps.host, &mut inner.timer, wake_at);
        let destination = inner.reliable.as_ref().map(|it| &*it.destination);
        let with_room = destination.filter(|to| to.window.has_turn_to_give()).cloned();
        self.deliver(qps, inner);
        with_room
    }

    /// [`Pause::BatchFull`] also stands for "call again" after a failure or a part of a flush.
    /// The error is how long to wait for a place to build in.
    #[inline(always)]
    fn build_batch<'a>(
        &self,
        qps: &'a QueuePairs<P>,
        inner: &mut Inner<P>,
        departure: &mut Option<Departure<'a>>,
    ) -> Result<Pause, Duration> {
        let pause = self.build_packets(qps, inner, departure);
        if inner.state == QpState::Error && inner.flush() { Ok(Pause::BatchFull) } else { pause }
    }

    #[inline(always)]
    fn build_packets<'a>(
        &self,
        qps: &'a QueuePairs<P>,
        inner: &mut Inner<P>,
        departure: &mut Option<Departure<'a>>,
    ) -> Result<Pause, Duration> {
        let Some(reliable) = inner.reliable.as_deref_mut() else { return Ok(Pause::Idle) };
        let Reliable { transport, destination, turn, .. } = reliable;
        let allowance = destination
            .window
            .allowance(matches!(turn, WindowTurn::Ours | WindowTurn::Used), &qps.host);
        transport.path.pkey = self.adapter.pkey(inner.attributes.pkey_index);
        let mut output = qps.output(&destination.route, self.number)?;
        let (result, packets) = visit!(&mut inner.source, |queues| {
            let mut batch = output.batch();
            let result = transport.poll_transmit(allowance, queues, &mut batch);
            let sizes = batch.sizes();
            // Before the visit ends. Unlocking waits for the stores so far, and a reader that polls
            // would take the line away between them and the last one.
            *departure = output.finish(sizes);
            (result, sizes.packets)
        });
        reliable.transport.note_sent(|| qps.host.now());
        inner.source.counters().add_sent(packets);
        let sent = reliable.charge();
        reliable.destination.window.note_sent(sent, allowance.bytes);
        if reliable.turn == WindowTurn::Ours && sent != 0 {
            reliable.turn = WindowTurn::Used;
            reliable.destination.window.note_turn_used();
        }
        inner.fail_if(result.is_err());
        Ok(result.unwrap_or(Pause::BatchFull))
    }
}

/// Each turn uses up room or a waiter, so this ends. If the pace holds the waiters back, it ends when one
/// of them has set its timer for that.
#[inline(never)]
pub(super) fn give_turns<P: Platform>(
    irql: &Passive,
    qps: &QueuePairs<P>,
    destination: &Destination<P>,
) {
    while let Some(number) = destination.window.next_turn() {
        if let Some(qp) = qps.find_qp(number).filter(|qp| qp.kind == QpKind::Reliable) {
            if let Some(reliable) = &mut qp.inner.lock().reliable {
                reliable.turn = WindowTurn::Ours;
            }
            qp.transmit_reliable(irql, qps);
            if destination
                .window
                .paused_until(&qps.host)
                .is_some_and(|until| qp.wake_by(qps, until))
            {
                return;
            }
        }
    }
}

impl<P: Platform> Inner<P> {
    /// After packets or a timeout. Tells whether the queue pair has to be served, and if not, does the
    /// little that serving it would.
    #[inline(always)]
    pub(super) fn settle(
        &mut self,
        qps: &QueuePairs<P>,
        has_failed: bool,
        may_have_sends: bool,
    ) -> bool {
        if let Some(reliable) = self.reliable.as_deref_mut() {
            let Reliable { transport, destination, .. } = reliable;
            let feedback = transport.take_feedback();
            let path = (transport.path.mtu, || transport.peer_reception());
            destination.window.adapt(&qps.host, feedback, path);
            reliable.charge();
        }
        self.fail_if(has_failed);
        let is_raised = self.source.rings().is_none_or(|rings| rings.state.is_raised);
        if is_raised || self.state == QpState::Error || self.attributes.is_draining != 0 {
            return true;
        }
        let Some(Reliable { transport, destination, .. }) = self.reliable.as_deref() else {
            return false;
        };
        let needs_service =
            may_have_sends || !transport.is_quiet() || destination.window.has_turn_to_give();
        if !needs_service {
            qps.timers.set(&qps.host, &mut self.timer, transport.deadline());
        }
        needs_service
    }

    /// Nothing more can be sent now. Returns when to look again.
    #[inline(always)]
    fn come_to_rest(&mut self, qps: &QueuePairs<P>, number: u32, pause: Pause) -> Instant {
        let Some(reliable) = self.reliable.as_deref_mut() else { return Instant::NEVER };
        let is_first = reliable.turn == WindowTurn::Ours;
        if reliable.turn != WindowTurn::Awaited {
            reliable.turn = WindowTurn::NotNeeded;
        }
        if pause == Pause::WindowClosed {
            if reliable.turn == WindowTurn::NotNeeded {
                if reliable.destination.window.wait(number, is_first).is_err() {
                    return qps.host.now() + OUT_OF_MEMORY_PAUSE;
                }
                reliable.turn = WindowTurn::Awaited;
            }
            self.source
                .rings()
                .into_iter()
                .for_each(|rings| rings.visit(|it| it.silence_doorbell()));
        }
        reliable.transport.deadline()
    }
}

impl<P: Platform> Reliable<P> {
    fn peer_state(&self) -> PeerState {
        if self.destination.is_gone() {
            PeerState::Gone
        } else if self.last_probe == 0 || self.destination.pacer.lock().has_taken(self.last_probe) {
            PeerState::Running
        } else {
            PeerState::Behind
        }
    }

    /// Has the destination's window count what is in flight now.
    #[inline(always)]
    pub(super) fn charge(&mut self) -> u32 {
        self.destination.window.charge(&mut self.charged, self.transport.in_flight())
    }

    /// Packets are ECN-capable if the peer has said that it answers marks.
    #[inline(always)]
    pub(super) fn carriage(&self) -> Carriage {
        let peer = self.transport.peer_reception();
        let is_answered = peer.is_some_and(|peer| peer.sees_marks);
        let ip = if is_answered { self.ip.ecn_capable() } else { self.ip };
        Carriage { to_winverbs: self.peer_is_winverbs || peer.is_some(), ip }
    }
}
