//! Whoever is on the wire: forges packets that pass the ICRC, and checks all that the driver sends.

use std::net::IpAddr;
use std::time::Duration;

use winverbs_embedded::crc32;
use winverbs_framework::Instant;
use winverbs_framework::network::{AddressHeader, Flow, PacingMessage};
use winverbs_roce::UDP_PORT;
use winverbs_roce::wire::{Batch, Headers, Packet, icrc};
use winverbs_sim::{Datagram, World};

use crate::memory::SECRET;

/// Long enough for a packet and its answer to arrive.
pub(crate) const FLIGHT: Duration = Duration::from_micros(40);
/// More than all rings of a stage can ask for. Time stands still while the driver works.
const MAX_PACKETS_AT_ONCE: usize = 8192;

pub fn flow(source: IpAddr, destination: IpAddr) -> Flow {
    Flow { source, destination, source_port: UDP_PORT, destination_port: UDP_PORT }
}

/// A packet with room for its ICRC.
pub fn encode(headers: &Headers, payload: &[u8]) -> Vec<u8> {
    let mut buffer = vec![0; payload.len() + 64];
    let mut batch = Batch::new(&mut buffer, 1);
    assert!(batch.push_bytes(headers, payload));
    let length = batch.sizes().bytes;
    buffer.truncate(length);
    buffer
}

pub fn sealed(flow: &Flow, mut packet: Vec<u8>) -> Vec<u8> {
    if packet.len() >= 16 {
        icrc::seal(crc32, flow, 0, &mut packet);
    }
    packet
}

pub fn inject(world: &World, flow: Flow, bytes: Vec<u8>) {
    world.inject(Datagram { flow, ip: <_>::default(), bytes, send: 0, sent_at: Instant(0) });
}

pub(crate) fn enclosed(header: AddressHeader, packet: &[u8]) -> Vec<u8> {
    [&header.encode(), packet].concat()
}

pub(crate) struct Observer {
    world: World,
    /// An input that holds the secret can have it sent back.
    knows_secret: bool,
}

impl Observer {
    pub(crate) fn new(world: &World, input: &[u8]) -> Self {
        let knows_secret = input.array_windows().any(|pair| *pair == [SECRET; 2]);
        Self { world: world.clone(), knows_secret }
    }

    /// What was sent since the last call. It is bounded and well-formed, and tells no secret.
    pub(crate) fn take(&self) -> Vec<Datagram> {
        let sent = self.world.take_log();
        let longest = sent.chunk_by(|a, b| a.sent_at == b.sent_at).map(<[_]>::len).max();
        assert!(longest <= Some(MAX_PACKETS_AT_ONCE), "{longest:?} packets at once");
        for datagram in
            sent.iter().filter(|one| PacingMessage::parse(one.bytes.as_slice().into()).is_none())
        {
            let bytes =
                AddressHeader::open(&datagram.bytes).map_or(&*datagram.bytes, |(_, in_it)| in_it);
            let packet = Packet::parse(bytes).expect("the driver has sent a malformed packet");
            assert!(icrc::verify(crc32, &datagram.flow, 0, bytes).is_some());
            let tells = packet.payload.contains(&SECRET)
                && packet.payload.array_windows().any(|run| *run == [SECRET; 8]);
            assert!(self.knows_secret || !tells, "forbidden memory was sent: {:?}", packet.headers);
        }
        sent
    }

    /// Left alone, the drivers finish what they have begun and fall silent.
    pub(crate) fn assert_comes_to_rest(&self) {
        crate::heap::end_shortage();
        self.world.hold_workers(false);
        self.world.settle();
        self.take();
    }
}
