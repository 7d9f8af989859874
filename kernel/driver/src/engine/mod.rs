//! The bounded step that receives packets and serves deadlines.

use core::sync::atomic::Ordering::Relaxed;

use winverbs_abi::ring::MULTICAST_QP;
use winverbs_abi::{Counter, Span, Status};
use winverbs_framework::network::{Arrival, Flow, Network};
use winverbs_framework::{Instant, Passive, Platform, Shared};
use winverbs_roce::cm;
use winverbs_roce::wire::{Envelope, Opcode, Operation, Packet, Tally, Trailer, icrc};

use crate::Driver;
use crate::qp::{Arrived, Qp};

const TIMERS_PER_STEP: usize = 64;

/// The owner of a timer.
#[derive(Clone, Copy)]
pub(crate) enum TimerOwner {
    Qp { number: u32 },
    Connection { id: u32 },
    Rds { id: u32 },
}

impl<P: Platform> Driver<P> {
    /// Does a bounded amount of work, and tells whether there was any. Any thread may call it at
    /// any time. The host calls it again until it finds none, and then when a packet arrives or
    /// [`next_deadline`](Self::next_deadline) comes.
    pub fn step(&self, irql: &Passive) -> bool {
        self.receive(irql) | self.serve_deadlines(irql)
    }

    /// The second half of a [`step`](Self::step).
    pub fn serve_deadlines(&self, irql: &Passive) -> bool {
        if self.next_deadline() == Instant::NEVER {
            return false;
        }
        let (now, mut worked) = (self.host.now(), false);
        for owner in core::iter::from_fn(|| self.timers.pop_due(now)).take(TIMERS_PER_STEP) {
            worked = true;
            match owner {
                TimerOwner::Qp { number } => {
                    if let Some(qp) = self.find_qp(number) {
                        qp.handle_timer(irql, self, now);
                    }
                }
                TimerOwner::Connection { id } => crate::cm::handle_timer(irql, self, id),
                TimerOwner::Rds { id } => self.rds.handle_timer(irql, self, id),
            }
        }
        worked
    }

    pub fn next_deadline(&self) -> Instant {
        self.timers.earliest()
    }

    #[inline]
    pub(crate) fn find_qp(&self, number: u32) -> Option<Shared<Qp<P>>> {
        self.qps.read().get(number)
    }

    /// The first half of a [`step`](Self::step), which reads no clock while nothing arrives.
    pub fn receive(&self, irql: &Passive) -> bool {
        let Some(turn) = self.receiving.try_lock() else { return false };
        let mut run = Run { irql, driver: self, qp: None, has_proof: false };
        let worked = self.host.network().receive(irql, &mut |arrival| match arrival {
            Arrival::Datagrams { flow, bytes, segment_bytes } => {
                run.take_datagrams(&flow, bytes, segment_bytes);
            }
            Arrival::Shared { flow, batch, segment_bytes } => {
                run.take_shared(&flow, batch, segment_bytes);
            }
            Arrival::Undelivered { flow, bytes, cause } => {
                if cause == Status::PORT_UNREACHABLE {
                    self.destinations.handle_closed_port(&flow);
                }
                crate::cm::handle_undelivered(irql, self, &flow, bytes, cause);
            }
            Arrival::Departed { flow } => {
                run.finish();
                self.destinations.handle_closed_port(&flow);
                crate::cm::handle_departure(irql, self, &flow);
            }
        });
        if run.has_proof {
            crate::cm::release_held(irql, self);
        }
        drop(turn);
        run.finish();
        worked
    }
}

/// Packets in a row for one queue pair. It is served once after them, so they share one ACK.
struct Run<'a, P: Platform> {
    irql: &'a Passive,
    driver: &'a Driver<P>,
    qp: Option<Shared<Qp<P>>>,
    /// An address has answered a challenge.
    has_proof: bool,
}

impl<P: Platform> Run<'_, P> {
    #[inline]
    fn take_datagrams(&mut self, flow: &Flow, bytes: &[u8], segment_bytes: usize) {
        let (driver, now) = (self.driver, self.driver.host.now());
        if let Some(tally) = Tally::parse(bytes) {
            self.finish();
            let handled = driver.handle_tally(self.irql, now, flow, tally);
            return handled.unwrap_or_else(|reason| driver.counters.add(reason, 1));
        }
        let datagrams = bytes.chunks(segment_bytes.max(1));
        driver.counters.add(Counter::PacketsReceived, datagrams.len() as u64);
        for (index, datagram) in datagrams.enumerate() {
            let arrived = check::<P>(now, flow, index as u16, datagram);
            if let Err(reason) = arrived.and_then(|arrived| self.take_packet(&arrived)) {
                driver.counters.add(reason, 1);
                if let Ok(adapter) = driver.adapter_of(flow.destination, 0) {
                    adapter.counters.add(reason, 1);
                }
            }
        }
    }

    fn take_shared(&mut self, flow: &Flow, batch: Span<'_>, segment_bytes: usize) {
        let (counters, now) = (&self.driver.counters, self.driver.host.now());
        for offset in (0..batch.length()).step_by(segment_bytes.max(1)) {
            counters.add(Counter::PacketsReceived, 1);
            let bytes = segment_bytes.min(batch.length() - offset);
            let packet =
                batch.part(offset, bytes).ok().and_then(|one| Packet::parse_shared(one).ok());
            let taken = packet.ok_or(Counter::Malformed).and_then(|packet| {
                self.take_packet(&Arrived {
                    now,
                    flow,
                    envelope: &[],
                    identification: 0,
                    bytes,
                    packet,
                })
            });
            taken.unwrap_or_else(|reason| counters.add(reason, 1));
        }
    }

    /// The error is the counter of the reason for dropping a packet that no queue pair has seen.
    #[inline]
    fn take_packet(&mut self, arrived: &Arrived<'_>) -> Result<(), Counter> {
        let (driver, Arrived { flow, packet, .. }) = (self.driver, arrived);
        let number = packet.headers.destination_qp;
        if (number == MULTICAST_QP) != arrived.is_multicast() {
            return Err(Counter::Misdirected);
        }
        if self.qp.as_ref().is_none_or(|qp| qp.number != number) {
            self.finish();
            if cm::is_management(&packet.headers) {
                let from = (*flow, packet.headers.pkey);
                self.has_proof |=
                    crate::cm::handle_message(self.irql, driver, from, packet.payload)?;
                return Ok(());
            }
            if number == MULTICAST_QP {
                return self.take_multicast(arrived);
            }
            self.qp = driver.find_qp(number);
        }
        match self.qp.as_ref().ok_or(Counter::Misdirected)?.handle_packet(arrived) {
            Ok(Some(connection)) => crate::cm::handle_first_packet(self.irql, driver, connection),
            Ok(None) => {}
            Err(reason) => driver.counters.add(reason, 1),
        }
        let Opcode { operation, position, trailer, .. } = packet.headers.opcode;
        if operation == Operation::Write && position.is_last() && trailer == Trailer::None {
            driver.writes_received.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn take_multicast(&self, arrived: &Arrived<'_>) -> Result<(), Counter> {
        let Envelope { source, destination } = arrived.addresses();
        let mut result = Err(Counter::Misdirected);
        for qp in self.driver.members(destination, source) {
            if let Err(reason) = qp.handle_packet(arrived) {
                self.driver.counters.add(reason, 1);
            }
            qp.serve(self.irql, self.driver);
            result = Ok(());
        }
        result
    }

    #[inline]
    fn finish(&mut self) {
        if let Some(qp) = self.qp.take() {
            qp.serve(self.irql, self.driver);
        }
    }
}

/// The error is the counter of the reason for dropping the datagram.
#[inline]
fn check<'a, P: Platform>(
    now: Instant,
    flow: &'a Flow,
    likely_identification: u16,
    datagram: &'a [u8],
) -> Result<Arrived<'a>, Counter> {
    // Only another instance on this machine may speak for addresses that it did not send from.
    let enclosed = Envelope::open(datagram).filter(|_| flow.source.is_loopback());
    let (envelope, bytes) = enclosed.map_or((&[][..], datagram), |(_, inner)| (datagram, inner));
    let packet = Packet::parse(bytes).map_err(|_| Counter::Malformed)?;
    let identification = match flow.is_in_memory() {
        true => 0,
        false => {
            icrc::verify(P::crc32, flow, likely_identification, bytes).ok_or(Counter::BadIcrc)?
        }
    };
    Ok(Arrived { now, flow, envelope, identification, bytes: bytes.len(), packet })
}
