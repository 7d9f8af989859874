//! The control streams that this instance opens, one to each instance that it sends to.
//!
//! A stream ends when the other instance dies, and its first message can hand over a ring. So the
//! sender chooses and sets up each direction, and waits for nobody.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use winverbs_framework::network::Flow;

use super::PeerEvents;
use super::addresses::{self, memory_flow, udp_flow};
use super::message::ControlMessage;
use super::streams::{StreamWait, has_ended};
use crate::link::shm::OutboundRing;
use crate::sys::{AcceptsMemory, ControlAddress, Stream, Watched};

pub(crate) struct OutboundStreams {
    instance: u8,
    by_slot: HashMap<u8, OutboundStream>,
    rings_made: u16,
    events: Arc<PeerEvents>,
    wait: Arc<StreamWait>,
}

struct OutboundStream {
    stream: Stream,
    flow: Flow,
    ring: Option<Arc<OutboundRing>>,
}

impl OutboundStreams {
    pub(crate) fn new(instance: u8, events: Arc<PeerEvents>, wait: Arc<StreamWait>) -> Self {
        Self { instance, by_slot: HashMap::new(), rings_made: 0, events, wait }
    }

    /// The flow and the ring to the instance in a slot, whose death is reported from now on.
    pub(crate) fn reach(
        &mut self,
        slot: u8,
        shares_memory: bool,
    ) -> Option<(Flow, Option<Arc<OutboundRing>>)> {
        // The slot may have a new owner already.
        if self.by_slot.get(&slot).is_some_and(|known| has_ended(&known.stream)) {
            self.wait.pause();
            self.events.add_departures(self.by_slot.remove(&slot).map(OutboundStream::close));
        }
        let outbound = match self.by_slot.entry(slot) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                self.rings_made = self.rings_made.wrapping_add(1);
                let ring_serial = shares_memory.then_some(self.rings_made);
                let outbound = OutboundStream::open(self.instance, slot, ring_serial)?;
                self.wait.interrupt();
                place.insert(outbound)
            }
        };
        Some((outbound.flow, outbound.ring.clone()))
    }

    pub(crate) fn watched(&self) -> impl Iterator<Item = Watched> {
        self.by_slot.values().map(|outbound| outbound.stream.watched())
    }

    /// Reports the instances that have died, and those at the `corrupt` addresses, as departed.
    pub(crate) fn serve(&mut self, ready: &[Watched], corrupt: &[IpAddr]) {
        let gone = self.by_slot.extract_if(|slot, outbound| {
            corrupt.contains(&addresses::slot(*slot))
                || (ready.contains(&outbound.stream.watched()) && has_ended(&outbound.stream))
        });
        self.events.add_departures(gone.map(|(_, outbound)| outbound.close()));
    }
}

impl OutboundStream {
    /// `None` if nobody listens in the slot. With a `ring_serial`, memory is used where it can be.
    fn open(own: u8, slot: u8, ring_serial: Option<u16>) -> Option<Self> {
        let stream = Stream::connect(ControlAddress::Instance(slot)).ok()?;
        let serial =
            ring_serial.filter(|_| stream.is_own_user() && AcceptsMemory::is_announced(slot));
        let ring = serial.and_then(|serial| {
            let (ring, handle) = OutboundRing::create().ok()?;
            stream.send_message(ControlMessage::Ring { slot: own }.encode(), Some(&handle)).ok()?;
            Some((memory_flow(own, slot, serial), Some(Arc::new(ring))))
        });
        let (flow, ring) = ring.unwrap_or((udp_flow(own, slot), None));
        Some(Self { stream, flow, ring })
    }

    /// Returns the flow that led to the instance.
    fn close(self) -> Flow {
        self.ring.inspect(|ring| ring.has_ended.store(true, SeqCst));
        self.flow
    }
}
