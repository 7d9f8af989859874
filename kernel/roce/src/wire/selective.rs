//! The payload of a selective ACK, which only WinVerbs sends and takes.
//!
//! Its headers are an ACK's. Then come big-endian words: the sender's room; a byte of flags and a count of
//! packets; and a bit for each of those packets, lowest first, which is set if it has arrived. The first
//! of them is the one after that which the header acknowledges.

use core::ops::Range;

use winverbs_abi::{OutOfBounds, Span};

use crate::Mtu;

const HEAD_BYTES: usize = 8;
const SEES_MARKS: u32 = 1 << 24;

/// What a host can take from another machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reception {
    /// Its socket buffer, in the [link's bytes](winverbs_framework::network::Window).
    pub room: u32,
    /// It sees ECN marks, and so can answer them.
    pub sees_marks: bool,
}

pub struct SelectiveAck<'a> {
    pub reception: Reception,
    /// How many packets it tells of.
    pub packets: u32,
    bits: Span<'a>,
}

fn place_of(packet: u32) -> usize {
    packet as usize / 32 * 4
}

impl<'a> SelectiveAck<'a> {
    pub fn parse(payload: Span<'a>) -> Option<Self> {
        let [room, count] = payload.read::<[u32; 2]>(0).ok()?.map(u32::from_be);
        let reception = Reception { room, sees_marks: count & SEES_MARKS != 0 };
        let (packets, bits) = (count & 0xFF_FFFF, payload.after(HEAD_BYTES).ok()?);
        let is_whole = payload.length() == Self::bytes_for(packets) as usize;
        is_whole.then_some(Self { reception, packets, bits })
    }

    /// The first packet from this one on that has arrived, or that has not, or else the end.
    pub fn find(&self, has_arrived: bool, mut from: u32) -> u32 {
        while let Ok(word) = self.bits.read(place_of(from)).map(u32::from_be) {
            let rest = if has_arrived { word } else { !word } >> (from % 32);
            if rest != 0 {
                return self.packets.min(from + rest.trailing_zeros());
            }
            from = (from + 1).next_multiple_of(32);
        }
        self.packets
    }

    pub fn most_packets(mtu: Mtu) -> u32 {
        8 * (mtu.bytes() - HEAD_BYTES as u32)
    }

    pub fn bytes_for(packets: u32) -> u32 {
        HEAD_BYTES as u32 + 4 * packets.div_ceil(32)
    }

    pub fn emit(
        (reception, packets): (Reception, u32),
        arrived: impl Iterator<Item = Range<u32>>,
        into: Span<'_>,
    ) -> Result<(), OutOfBounds> {
        let flags = if reception.sees_marks { SEES_MARKS } else { 0 };
        into.write(0, &[reception.room, flags | packets].map(u32::to_be))?;
        let bits = into.after(HEAD_BYTES)?;
        (0..packets).step_by(32).try_for_each(|packet| bits.write(place_of(packet), &0_u32))?;
        // Ranges that overlap must not multiply the work.
        let mut done = 0;
        for range in arrived {
            for packet in range.start.max(done)..range.end.min(packets) {
                let word = bits.read::<u32>(place_of(packet))?;
                bits.write(place_of(packet), &(word | (1_u32 << (packet % 32)).to_be()))?;
            }
            done = done.max(range.end);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn what_has_arrived_survives_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(2);
        for packets in 0..200 {
            let chance = random.f32();
            let arrived: Vec<_> = (0..packets).map(|_| random.f32() < chance).collect();
            let reception = Reception { room: random.u32(..), sees_marks: random.bool() };
            let mut bytes = alloc::vec![0xEE; SelectiveAck::bytes_for(packets) as usize];
            let ranges = (0..packets).filter(|it| arrived[*it as usize]).map(|it| it..it + 1);
            SelectiveAck::emit((reception, packets), ranges, bytes.as_mut_slice().into()).unwrap();
            let ack = SelectiveAck::parse(bytes.as_slice().into()).unwrap();
            assert_eq!((ack.reception, ack.packets), (reception, packets));
            for (from, wanted) in (0..=packets).flat_map(|from| [(from, true), (from, false)]) {
                let plain = (from..packets).find(|it| arrived[*it as usize] == wanted);
                assert_eq!(ack.find(wanted, from), plain.unwrap_or(packets));
            }
            assert!(SelectiveAck::parse(bytes[..bytes.len() - 4].into()).is_none());
        }
    }
}
