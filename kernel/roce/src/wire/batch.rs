//! Packets gathered for one segmented send, or for one record in shared memory.

use winverbs_abi::Span;
use winverbs_framework::network::Flow;

use super::headers::MAX_HEADER_BYTES;
use super::icrc::{self, Crc32};
use super::{Envelope, Headers, Room};
use crate::Mtu;

/// The payload of a full packet in shared memory. It takes a sequence number for each MTU in it.
const LARGE_BYTES: u32 = 32 << 10;
/// Up to this, a second copy costs less than writing piecemeal to a line that the peer polls.
const SMALL_BYTES: u32 = 1024;

/// Packets of one length, of which the last may be shorter, as UDP segmentation requires.
pub struct Batch<'a> {
    store: Room<'a>,
    used: usize,
    segment_bytes: usize,
    packets: usize,
    max_packets: usize,
    envelope: Option<Envelope>,
    /// A longer payload is left for a batch in shared memory.
    defers_above: Option<usize>,
    has_deferred: bool,
}

impl<'a> Batch<'a> {
    pub fn new(buffer: &'a mut [u8], max_packets: usize) -> Self {
        Self::in_store(Room::Own(buffer), max_packets.max(1))
    }

    /// For a reliable connection's packets, built where the peer reads them.
    pub fn shared(memory: Span<'a>) -> Self {
        Self::in_store(Room::Shared(memory), usize::MAX)
    }

    fn in_store(store: Room<'a>, max_packets: usize) -> Self {
        let (envelope, defers_above, has_deferred) = (None, None, false);
        Self {
            store,
            used: 0,
            segment_bytes: 0,
            packets: 0,
            max_packets,
            envelope,
            defers_above,
            has_deferred,
        }
    }

    /// Puts each packet of an empty batch in an envelope.
    pub fn enclosed(self, envelope: Option<Envelope>) -> Self {
        Self { envelope, ..self }
    }

    /// With an MTU, the batch takes only small packets, and notes a need for a [shared](Self::shared) one.
    #[inline]
    pub fn defer_large(&mut self, mtu: Option<Mtu>) {
        self.defers_above = mtu.map(|mtu| mtu.bytes().min(SMALL_BYTES) as usize);
    }

    pub fn has_deferred(&self) -> bool {
        self.has_deferred
    }

    /// How many sequence numbers one packet may take.
    #[inline]
    pub fn numbers_per_packet(&self, mtu: Mtu) -> u32 {
        let is_large = self.defers_above.is_some() || matches!(self.store, Room::Shared(_));
        if is_large { mtu.packets_for(LARGE_BYTES) } else { 1 }
    }

    fn envelope_bytes(&self) -> usize {
        self.envelope.map_or(0, |_| Envelope::BYTES)
    }

    pub fn packets(&self) -> usize {
        self.packets
    }

    /// The length of all packets, and that of the first.
    pub fn sizes(&self) -> (usize, usize) {
        (self.used, self.segment_bytes)
    }

    /// Adds a packet whose payload `fill` writes. `Ok(false)` means that it has to go in the
    /// next batch. If `fill` fails, nothing is added.
    #[inline]
    pub fn push_with<E>(
        &mut self,
        headers: &Headers,
        payload_bytes: usize,
        fill: impl FnOnce(Room<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        if self.defers_above.is_some_and(|most| payload_bytes > most) {
            self.has_deferred = true;
            return Ok(false);
        }
        let (header_bytes, pad) = (headers.length(), payload_bytes.wrapping_neg() % 4);
        let envelope_bytes = self.envelope_bytes();
        let length = envelope_bytes + header_bytes + payload_bytes + pad + icrc::BYTES;
        if self.packets == self.max_packets || (self.packets > 0 && length > self.segment_bytes) {
            return Ok(false);
        }
        match &mut self.store {
            #[expect(clippy::disallowed_methods, reason = "`length` is the sum of these parts")]
            Room::Own(buffer) => {
                let Some(packet) = buffer.get_mut(self.used..self.used + length) else {
                    return Ok(false);
                };
                let (front, packet) = packet.split_at_mut(envelope_bytes);
                self.envelope.iter().for_each(|envelope| envelope.emit(front));
                let (header, rest) = packet.split_at_mut(header_bytes);
                let (payload, tail) = rest.split_at_mut(payload_bytes);
                fill(Room::Own(payload))?;
                headers.emit(pad, header);
                tail.fill(0);
            }
            Room::Shared(memory) => {
                let mut header = [0; MAX_HEADER_BYTES];
                headers.emit(pad, &mut header);
                let payload = memory.part(self.used, length).and_then(|packet| {
                    packet.copy_in(0, header.get(..header_bytes).unwrap_or_default())?;
                    packet.part(header_bytes, payload_bytes)
                });
                let Ok(payload) = payload else { return Ok(false) };
                fill(Room::Shared(payload))?;
            }
        }
        self.used += length;
        self.packets += 1;
        if self.packets == 1 {
            self.segment_bytes = length;
        } else if length < self.segment_bytes {
            self.max_packets = self.packets;
        }
        Ok(true)
    }

    /// As [`push_with`](Self::push_with), for a batch that is not shared.
    #[inline]
    pub fn push<E>(
        &mut self,
        headers: &Headers,
        payload_bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        self.push_with(headers, payload_bytes, |room| fill(room.into_slice().unwrap_or_default()))
    }

    /// Adds a packet with a payload at hand, and tells whether it fitted.
    #[inline]
    pub fn push_bytes(&mut self, headers: &Headers, payload: &[u8]) -> bool {
        self.push_with(headers, payload.len(), |mut room| room.fill(0, payload.into())) == Ok(true)
    }

    /// Adds the ICRCs, and returns the bytes and the segment size to send them with.
    #[inline]
    pub fn seal(self, crc: impl Crc32, flow: &Flow) -> (&'a [u8], usize) {
        let envelope_bytes = self.envelope_bytes();
        let bytes =
            self.store.into_slice().and_then(|all| all.get_mut(..self.used)).unwrap_or_default();
        if flow.is_in_memory() {
            return (bytes, self.segment_bytes);
        }
        for (identification, packet) in (0..).zip(bytes.chunks_mut(self.segment_bytes.max(1))) {
            let packet = packet.get_mut(envelope_bytes..).unwrap_or_default();
            icrc::seal(crc, flow, identification, packet);
        }
        (bytes, self.segment_bytes)
    }
}
