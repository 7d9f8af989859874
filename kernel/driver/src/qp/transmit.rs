//! The data path of a queue pair: packets in, batches out, and its timer.

use core::time::Duration;

use winverbs_abi::{Counter, Nothing, QpDoorbell, QpEvents, QpKind, QpState, Status};
use winverbs_framework::network::{Flow, Network};
use winverbs_framework::{Instant, Passive, Platform, Shared};
use winverbs_roce::Mtu;
use winverbs_roce::rc::{Failed, Pause, WorkQueues};
use winverbs_roce::wire::{Batch, Envelope, Packet, Transport};

use super::rings::Queues;
use super::unreliable::Unreliable;
use super::{Inner, Qp, WindowTurn};
use crate::ioctl::dispatch::Serve;
use crate::path::destination::Destination;
use crate::{Driver, Provider};

/// Batches in one call; the engine takes over after that.
pub(super) const BATCH_BUDGET: usize = 32;
const OUT_OF_MEMORY_PAUSE: Duration = Duration::from_millis(1);

/// A packet whose ICRC is right.
pub(crate) struct Arrived<'a> {
    pub(crate) now: Instant,
    pub(crate) flow: &'a Flow,
    /// The whole datagram if it begins with an envelope, or else nothing.
    pub(crate) envelope: &'a [u8],
    pub(crate) identification: u16,
    pub(crate) bytes: usize,
    pub(crate) packet: Packet<'a>,
}

impl Arrived<'_> {
    /// Those of the flow, unless the packet came in an envelope.
    pub(crate) fn addresses(&self) -> Envelope {
        let Flow { source, destination, .. } = *self.flow;
        Envelope::open(self.envelope).map_or(Envelope { source, destination }, |(real, _)| real)
    }

    #[inline]
    pub(crate) fn is_multicast(&self) -> bool {
        match self.envelope {
            [] => self.flow.destination.is_multicast(),
            _ => self.addresses().destination.is_multicast(),
        }
    }
}

impl<P: Platform> Qp<P> {
    /// Returns the connection that this packet establishes, if it does. The caller must
    /// [`serve`](Self::serve) the queue pair afterwards.
    #[inline]
    pub(crate) fn handle_packet(&self, arrived: &Arrived<'_>) -> Result<Option<u32>, Counter> {
        let inner = &mut *self.inner.lock();
        inner.queues.counters().add_own(Counter::PacketsReceived, 1);
        let state = inner.state;
        match (state, self.kind) {
            (QpState::Error, _) => Err(Counter::Misdirected),
            (_, QpKind::Reliable) => self.take_reliable(inner, arrived),
            _ => self.take_unreliable(inner, arrived),
        }
        .inspect_err(|reason| inner.queues.counters().add_own(*reason, 1))?;
        if state == QpState::ReadyToReceive && self.kind != QpKind::Datagram {
            inner.report_once(QpEvents::ESTABLISHED);
        }
        Ok(inner.awaiting_first_packet.take())
    }

    #[inline]
    fn take_reliable(&self, inner: &mut Inner<P>, arrived: &Arrived<'_>) -> Result<(), Counter> {
        let Arrived { now, flow, packet, .. } = arrived;
        let link = inner.link.as_mut().filter(|link| {
            link.destination.is_source_of(flow)
                && packet.headers.opcode.transport == Transport::Reliable
        });
        let link = link.ok_or(Counter::Misdirected)?;
        self.adapter.check_pkey(inner.attributes.pkey_index, packet.headers.pkey)?;
        let result = link.transport.handle_packet(*now, packet, &mut inner.queues);
        inner.fail_if(result.err());
        Ok(())
    }

    pub(crate) fn handle_timer(&self, irql: &Passive, driver: &Driver<P>, now: Instant) {
        let mut guard = self.inner.lock();
        let inner = &mut *guard;
        inner.timer.fired();
        if let Some(link) = &mut inner.link {
            let gone = link.destination.is_gone();
            let result = link.transport.handle_timeout(now, gone, &mut inner.queues);
            inner.fail_if(result.err());
        }
        drop(guard);
        self.serve(irql, driver);
    }

    /// Sends what can be sent, raises completion events, and lets others use the window that
    /// this has freed.
    #[inline]
    pub(crate) fn serve(&self, irql: &Passive, driver: &Driver<P>) {
        if let Some(destination) = self.transmit(irql, driver) {
            give_turns(irql, driver, &destination);
        }
    }

    /// Returns the destination if it has room for a queue pair that waits.
    fn transmit(&self, irql: &Passive, driver: &Driver<P>) -> Option<Shared<Destination<P>>> {
        if self.kind != QpKind::Reliable {
            self.transmit_unreliable(irql, driver);
            return None;
        }
        self.transmit_reliable(irql, driver)
    }

    #[inline(never)]
    fn transmit_reliable(
        &self,
        irql: &Passive,
        driver: &Driver<P>,
    ) -> Option<Shared<Destination<P>>> {
        let mut inner = self.inner.lock();
        let (mut buffer, mut resting_until, mut is_bulk) = (None, None, false);
        let rounds = if inner.is_transmitting { 0 } else { BATCH_BUDGET };
        for _ in 0..rounds {
            if inner.is_quiet() {
                resting_until = Some(inner.come_to_rest(driver, self.number, Pause::Idle));
                break;
            }
            buffer = buffer.or_else(|| driver.take_batch_buffer(self.number));
            let Some(buffer) = &mut buffer else { break };
            let (network, now) = (driver.host.network(), driver.host.now());
            let pkey = self.adapter.pkey(inner.attributes.pkey_index);
            let built = is_bulk.then(|| inner.fill_in_place(driver, now, pkey)).flatten();
            let route = inner.link.as_ref().map(|link| &link.destination.route);
            let mut batch = Batch::new(buffer, route.map_or(1, |to| network.max_segments(to)));
            // If the shared memory is full, the packets are made as usual, and lost.
            batch.defer_large(inner.mtu_if_in_memory().filter(|_| !is_bulk));
            let (pause, must_wake) =
                built.unwrap_or_else(|| (inner.fill(now, pkey, &mut batch), false));
            is_bulk = batch.has_deferred() || (built.is_some() && pause == Pause::BatchFull);
            let link = inner.link.as_ref().filter(|_| batch.packets() > 0 || must_wake);
            let destination = link.map(|link| Shared::clone(&link.destination));
            if destination.is_none() && pause != Pause::BatchFull {
                resting_until = Some(inner.come_to_rest(driver, self.number, pause));
                break;
            }
            inner.account();
            inner.queues.counters().add_own(Counter::PacketsSent, batch.packets() as u64);
            inner.is_transmitting = true;
            drop(inner);
            match destination {
                Some(destination) if must_wake => network.wake_peer(irql, &destination.route),
                Some(destination) => driver.send(irql, &destination.route, batch),
                None => {}
            }
            inner = self.inner.lock();
            inner.is_transmitting = false;
        }
        if rounds > 0 {
            inner.account();
            let wake_at = resting_until.unwrap_or_else(|| driver.host.now());
            driver.timers.set(&driver.host, &mut inner.timer, wake_at);
        }
        let destination = inner.link.as_ref().map(|link| &*link.destination);
        let with_room = destination.filter(|to| to.has_turn_to_give()).cloned();
        drop(buffer);
        self.deliver(driver, inner);
        with_room
    }

    /// Moves to the state that `decide` picks, error or reset, having sent the ACK that is owed.
    pub(super) fn stop(
        &self,
        irql: &Passive,
        driver: &Driver<P>,
        decide: impl FnOnce(&mut Inner<P>) -> Option<QpState>,
    ) {
        let mut inner = self.inner.lock();
        let Some(state) = decide(&mut inner) else { return };
        let ack = inner.take_final_ack();
        let destination = inner.link.as_ref().map(|link| Shared::clone(&link.destination));
        if state == QpState::Reset {
            inner.reset()
        } else {
            inner.fail_if(Some(Failed))
        }
        drop(inner);
        if let Some((destination, ack)) = ack {
            driver.send_small(irql, &destination.route, &ack, &[]);
        }
        self.transmit(irql, driver);
        if let Some(destination) = destination {
            give_turns(irql, driver, &destination);
        }
    }

    pub(crate) fn hurry_ack(&self, irql: &Passive, driver: &Driver<P>) {
        if let Some(link) = &mut self.inner.lock().link {
            link.transport.hurry_ack();
        }
        self.serve(irql, driver);
    }

    pub(crate) fn send_final_ack(&self, irql: &Passive, driver: &Driver<P>) {
        let ack = self.inner.lock().take_final_ack();
        if let Some((destination, ack)) = ack {
            driver.send_small(irql, &destination.route, &ack, &[]);
        }
    }
}

/// Each turn uses up room or a waiter, so this ends.
fn give_turns<P: Platform>(irql: &Passive, driver: &Driver<P>, destination: &Destination<P>) {
    while let Some(number) = destination.next_turn() {
        if let Some(qp) = driver.find_qp(number) {
            if let Some(link) = &mut qp.inner.lock().link {
                link.turn = WindowTurn::Ours;
            }
            qp.transmit(irql, driver);
        }
    }
}

impl<P: Platform> Inner<P> {
    /// Most looks find nothing to send, and this finds that out with no clock, buffer or batch.
    #[inline]
    fn is_quiet(&self) -> bool {
        self.state != QpState::Error
            && self.link.as_ref().is_some_and(|link| link.transport.is_quiet())
            && self.queues.has_nothing_to_send()
    }

    /// [`Pause::BatchFull`] also stands for "call again" after a failure or a part of a flush.
    #[inline]
    fn fill(&mut self, now: Instant, pkey: u16, batch: &mut Batch<'_>) -> Pause {
        let mut pause = Pause::Idle;
        if let Some(link) = self.link.as_deref_mut() {
            let (mtu, destination) = (link.transport.path.mtu, &link.destination);
            destination.charge(&mut link.charged, link.transport.in_flight(), mtu);
            let allowance = destination.allowance(mtu, link.turn == WindowTurn::Ours);
            link.transport.path.pkey = pkey;
            let result = link.transport.poll_transmit(now, allowance, &mut self.queues, batch);
            pause = result.unwrap_or(Pause::BatchFull);
            self.fail_if(result.err());
        }
        if self.state == QpState::Error && self.flush() { Pause::BatchFull } else { pause }
    }

    /// RDS gives its data only to a slice.
    #[inline]
    fn mtu_if_in_memory(&mut self) -> Option<Mtu> {
        let link = self.link.as_ref().filter(|link| link.destination.route.flow.is_in_memory())?;
        self.queues.rings().map(|_| link.transport.path.mtu)
    }

    /// Builds a batch where the peer reads it, if there is room, and tells whether to wake the peer.
    fn fill_in_place(
        &mut self,
        driver: &Driver<P>,
        now: Instant,
        pkey: u16,
    ) -> Option<(Pause, bool)> {
        let destination = Shared::clone(&self.link.as_ref()?.destination);
        let mut pause = Pause::Idle;
        let must_wake =
            driver.host.network().build_in_place(&destination.route, &mut |memory| {
                let mut batch = Batch::shared(memory);
                pause = self.fill(now, pkey, &mut batch);
                self.queues.counters().add(Counter::PacketsSent, batch.packets() as u64);
                batch.sizes()
            })?;
        Some((pause, must_wake))
    }

    /// Flushes some work in either error state, and tells whether there may be more.
    pub(super) fn flush(&mut self) -> bool {
        if let Some(Unreliable { sender: Some(sender), .. }) = self.unreliable.as_deref_mut() {
            sender.flush(&mut self.queues);
        }
        let receives_too = self.state == QpState::Error;
        let Some(rings) = self.queues.rings() else { return false };
        let has_more = rings.flush(receives_too);
        if receives_too && !has_more && rings.shares_receives() {
            self.report_once(QpEvents::LAST_RECEIVE);
        }
        has_more
    }

    fn report_once(&mut self, event: QpEvents) {
        if !self.reported.contains(event) {
            self.reported |= event;
            self.queues.report(event);
        }
    }

    /// Nothing more can be sent now. Returns when to look again.
    #[inline]
    fn come_to_rest(&mut self, driver: &Driver<P>, number: u32, pause: Pause) -> Instant {
        let Some(link) = self.link.as_deref_mut() else { return Instant::NEVER };
        if link.turn == WindowTurn::Ours {
            link.turn = WindowTurn::NotNeeded;
        }
        if pause == Pause::WindowClosed && link.turn == WindowTurn::NotNeeded {
            if link.destination.wait(number).is_err() {
                return driver.host.now() + OUT_OF_MEMORY_PAUSE;
            }
            link.turn = WindowTurn::Awaited;
        }
        if pause == Pause::WindowClosed {
            self.queues.rings().into_iter().for_each(Queues::silence_doorbell);
        }
        link.transport.deadline()
    }

    #[inline]
    fn account(&mut self) {
        if let Some(link) = self.link.as_deref_mut() {
            let (mtu, feedback) = (link.transport.path.mtu, link.transport.take_feedback());
            link.destination.adapt(feedback, mtu);
            link.destination.charge(&mut link.charged, link.transport.in_flight(), mtu);
            self.queues.counters().add(Counter::Retransmissions, feedback.retransmitted.into());
        }
    }

    #[inline]
    pub(super) fn fail_if(&mut self, failed: Option<Failed>) {
        let has_broken = self.queues.is_broken() && self.state != QpState::Error;
        if failed.is_some() || has_broken {
            self.fail(has_broken);
        }
    }

    #[cold]
    fn fail(&mut self, has_broken: bool) {
        if has_broken {
            self.queues.report(QpEvents::FATAL);
        }
        self.enter(QpState::Error);
        if let Some(link) = self.link.as_deref_mut() {
            link.transport.halt(&mut self.queues);
        }
    }

    fn reset(&mut self) {
        if let Some(link) = self.link.take().as_deref_mut() {
            link.destination.charge(&mut link.charged, 0, link.transport.path.mtu);
        }
        (self.attributes, self.awaiting_first_packet) = (<_>::default(), None);
        (self.unreliable, self.reported) = (None, QpEvents::empty());
        self.queues.rings().into_iter().for_each(Queues::reset);
        self.enter(QpState::Reset);
    }

    pub(super) fn enter(&mut self, state: QpState) {
        self.state = state;
        self.queues.configure(state, &self.attributes);
    }

    fn take_final_ack(&mut self) -> Option<(Shared<Destination<P>>, winverbs_roce::wire::Headers)> {
        let link = self.link.as_mut()?;
        // An ACK in another thread's batch might leave after the disconnect request, or never.
        let ack = link.transport.final_ack(self.is_transmitting)?;
        self.queues.counters().add_own(Counter::PacketsSent, 1);
        Some((Shared::clone(&link.destination), ack))
    }
}

impl<P: Platform> Serve<P> for QpDoorbell {
    #[inline]
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        provider.objects.qp(self.qp)?.serve(irql, &provider.driver);
        Ok(Nothing {})
    }
}

/// Does what [`QpDoorbell`] does for one queue pair, for a host in the caller's own process.
pub struct Doorbell<P: Platform> {
    driver: Shared<Driver<P>>,
    qp: Shared<Qp<P>>,
}

impl<P: Platform> Provider<P> {
    pub fn doorbell(&self, qp: winverbs_abi::Handle) -> Result<Doorbell<P>, Status> {
        Ok(Doorbell { driver: self.driver.clone(), qp: self.objects.qp(qp)? })
    }
}

impl<P: Platform> Doorbell<P> {
    #[inline]
    pub fn ring(&self, irql: &Passive) {
        self.qp.serve(irql, &self.driver);
    }
}
