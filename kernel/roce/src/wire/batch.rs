//! Packets gathered for one segmented send.

use core::convert::Infallible;

use winverbs_framework::network::Flow;

use super::icrc::{self, Crc32};
use super::{Envelope, Headers};

/// Packets of one length, of which the last may be shorter, as UDP segmentation requires.
pub struct Batch<'a> {
    buffer: &'a mut [u8],
    used: usize,
    segment_bytes: usize,
    packets: usize,
    max_packets: usize,
    envelope: Option<Envelope>,
}

impl<'a> Batch<'a> {
    pub fn new(buffer: &'a mut [u8], max_packets: usize) -> Self {
        let max_packets = max_packets.max(1);
        Self { buffer, used: 0, segment_bytes: 0, packets: 0, max_packets, envelope: None }
    }

    /// Puts each packet of an empty batch in an envelope.
    pub fn enclosed(self, envelope: Option<Envelope>) -> Self {
        Self { envelope, ..self }
    }

    fn envelope_bytes(&self) -> usize {
        self.envelope.map_or(0, |_| Envelope::BYTES)
    }

    pub fn packets(&self) -> usize {
        self.packets
    }

    /// Adds a packet whose payload `fill` writes. `Ok(false)` means that it has to go in the
    /// next batch. If `fill` fails, nothing is added.
    #[inline]
    pub fn push<E>(
        &mut self,
        headers: &Headers,
        payload_bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        let (header_bytes, pad) = (headers.length(), payload_bytes.wrapping_neg() % 4);
        let envelope_bytes = self.envelope_bytes();
        let length = envelope_bytes + header_bytes + payload_bytes + pad + icrc::BYTES;
        if self.packets == self.max_packets || (self.packets > 0 && length > self.segment_bytes) {
            return Ok(false);
        }
        let Some(packet) = self.buffer.get_mut(self.used..self.used + length) else {
            return Ok(false);
        };
        let (front, packet) = packet.split_at_mut(envelope_bytes);
        self.envelope.iter().for_each(|envelope| envelope.emit(front));
        let (header, rest) = packet.split_at_mut(header_bytes);
        let (payload, tail) = rest.split_at_mut(payload_bytes);
        fill(payload)?;
        headers.emit(pad, header);
        tail.fill(0);
        self.used += length;
        self.packets += 1;
        if self.packets == 1 {
            self.segment_bytes = length;
        } else if length < self.segment_bytes {
            self.max_packets = self.packets;
        }
        Ok(true)
    }

    /// Adds a packet with a payload at hand, and tells whether it fitted.
    #[inline]
    pub fn push_bytes(&mut self, headers: &Headers, payload: &[u8]) -> bool {
        let Ok(pushed) = self.push(headers, payload.len(), |into| {
            into.copy_from_slice(payload);
            Ok::<(), Infallible>(())
        });
        pushed
    }

    /// Adds the ICRCs, and returns the bytes and the segment size to send them with.
    #[inline]
    pub fn seal(self, crc: impl Crc32, flow: &Flow) -> (&'a [u8], usize) {
        let envelope_bytes = self.envelope_bytes();
        let bytes = self.buffer.get_mut(..self.used).unwrap_or_default();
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
