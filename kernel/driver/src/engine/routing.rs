//! Taking each packet that arrives to its queue pair, its group or the connection manager.

use winverbs_abi::ring::MULTICAST_QP;
use winverbs_abi::{Counter, IpFields, Span, Status};
use winverbs_framework::network::{AddressHeader, Arrival, Flow, Network, PacingMessage, Receipt};
use winverbs_framework::{Instant, Passive, Platform, Shared};
use winverbs_roce::cm::{Mad, is_management};
use winverbs_roce::wire::Incoming;

use crate::cm::{self, ConnectionManager};
use crate::path::arrivals::Arrivals;
use crate::path::destination::Destination;
use crate::qp::Qp;

/// Routes the batches of one step. A queue pair that has something to send is served once, after
/// all batches in a row that are for it, so they share one ACK.
pub(super) struct Router<'a, P: Platform> {
    irql: &'a Passive,
    manager: &'a ConnectionManager<P>,
    unserved: Option<Shared<Qp<P>>>,
    /// An address has answered a challenge.
    pub(super) has_proof: bool,
}

impl<'a, P: Platform> Router<'a, P> {
    #[inline(always)]
    pub(super) fn new(irql: &'a Passive, manager: &'a ConnectionManager<P>) -> Self {
        Self { irql, manager, unserved: None, has_proof: false }
    }

    #[inline(always)]
    pub(super) fn take(&mut self, arrival: Arrival<'_>) {
        match arrival {
            Arrival::Datagrams { flow, ip, bytes, segment_bytes } => {
                self.route((&flow, ip), (bytes.into(), Some(bytes)), segment_bytes)
            }
            Arrival::Shared { flow, batch, segment_bytes } => {
                self.route((flow, IpFields::DEFAULT), (batch, None), segment_bytes)
            }
            Arrival::Undelivered { flow, bytes, cause } => self.take_report(&flow, bytes, cause),
            Arrival::Receipt { flow, from_qp, receipt } => {
                self.take_receipt((&flow, from_qp), receipt)
            }
            Arrival::Departed { flow } => self.take_departure(&flow),
        }
    }

    #[inline(never)]
    fn take_report(&self, flow: &Flow, bytes: &[u8], cause: Status) {
        // The end of a watched peer is reported anyway, and only after its receipts.
        let is_watched =
            |to: Shared<Destination<P>>| self.manager.host.network().is_watched(&to.route);
        if cause == Status::PORT_UNREACHABLE
            && !self.manager.destinations.get(flow).is_some_and(is_watched)
        {
            self.manager.destinations.handle_closed_port(self.manager.host.network(), flow);
        }
        cm::handle_undelivered(self.irql, self.manager, flow, bytes, cause);
    }

    #[inline(never)]
    fn take_receipt(&self, from: (&Flow, u32), receipt: Receipt) {
        if let Some(qp) = self.manager.find_qp(receipt.to_qp) {
            qp.take_receipt(self.manager, from, receipt);
            qp.serve(self.irql, self.manager);
        }
    }

    #[inline(never)]
    fn take_departure(&mut self, flow: &Flow) {
        self.finish();
        self.manager.destinations.handle_closed_port(self.manager.host.network(), flow);
        cm::handle_departure(self.irql, self.manager, flow);
    }

    /// A batch from a socket comes with its bytes, whose ICRCs are to be checked.
    #[inline(never)]
    fn route(
        &mut self,
        (flow, ip): (&Flow, IpFields),
        batch: (Span<'_>, Option<&[u8]>),
        segment_bytes: usize,
    ) {
        let (manager, now) = (self.manager, self.manager.host.now());
        if let Some(message) = PacingMessage::parse(batch.0) {
            return self.take_pacing(now, flow, message);
        }
        let mut arrivals = Arrivals::new(now, (flow, ip), batch, segment_bytes);
        while !arrivals.is_empty() {
            let number = arrivals.peek_destination();
            if self.unserved.as_ref().is_some_and(|qp| Some(qp.number) != number) {
                self.finish();
            }
            let Some(qp) = self.unserved.take().or_else(|| manager.find_qp(number?)) else {
                self.take_other(&mut arrivals)
                    .unwrap_or_else(|reason| manager.count_drop(flow, reason));
                continue;
            };
            let follow_up = qp.receive(manager, &mut arrivals);
            if let Some(connection) = follow_up.first_packet_of {
                crate::apart(|| cm::handle_first_packet(self.irql, manager, connection));
            }
            // What made it need service before is still so, if it has not been served.
            self.unserved = follow_up.needs_service.then_some(qp);
        }
        match P::Network::LANES {
            1 => manager.counters.add_exclusively(Counter::PacketsReceived, arrivals.taken.into()),
            _ => manager.counters.add(Counter::PacketsReceived, arrivals.taken.into()),
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self) {
        if let Some(qp) = self.unserved.take() {
            qp.serve(self.irql, self.manager);
        }
    }

    #[inline(never)]
    fn take_pacing(&mut self, now: Instant, flow: &Flow, message: PacingMessage) {
        self.finish();
        let (irql, manager) = (self.irql, self.manager);
        let resume = |number| manager.find_qp(number).iter().for_each(|qp| qp.serve(irql, manager));
        if let Err(reason) = manager.handle_pacing(irql, now, flow, message, resume) {
            manager.counters.add(reason, 1);
        }
    }

    /// Takes a packet that names none of our queue pairs. The error is the counter of the reason
    /// for dropping it.
    #[inline(always)]
    fn take_other(&mut self, arrivals: &mut Arrivals<'_>) -> Result<(), Counter> {
        if arrivals.peek_destination() == Some(MULTICAST_QP) {
            self.take_multicast(arrivals)
        } else {
            self.take_management(arrivals)
        }
    }

    #[inline(never)]
    fn take_management(&mut self, arrivals: &mut Arrivals<'_>) -> Result<(), Counter> {
        let mut mad: Mad = [0; _];
        let pkey = crate::apart(|| {
            let arrived = arrivals.take::<P>(None)?;
            let Incoming { headers, payload, .. } = &arrived.packet;
            arrived.addresses(arrivals.flow)?;
            if !is_management(headers) {
                return Err(Counter::Misdirected);
            }
            let is_copied = payload.length() == mad.len() && payload.copy_out(0, &mut mad).is_ok();
            is_copied.then_some(headers.pkey).ok_or(Counter::Malformed)
        })?;
        self.has_proof |= cm::handle_message(self.irql, self.manager, (arrivals.flow, pkey), &mad)?;
        Ok(())
    }

    #[inline(never)]
    fn take_multicast(&self, arrivals: &mut Arrivals<'_>) -> Result<(), Counter> {
        let arrived = &crate::apart(|| arrivals.take::<P>(None))?;
        let AddressHeader { source, destination, .. } = arrived.addresses(arrivals.flow)?;
        let (manager, mut result) = (self.manager, Err(Counter::Misdirected));
        // No lock is held between members.
        let members =
            (0..).map_while(|index| manager.groups.read().member(destination, source, index));
        for qp in members.filter_map(|number| manager.find_qp(number)) {
            qp.receive_multicast(manager, arrivals.flow, arrived);
            qp.serve(self.irql, manager);
            result = Ok(());
        }
        result
    }
}
