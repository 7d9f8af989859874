//! The global routing header that a datagram's receiver is given.

use core::net::IpAddr;

use winverbs_abi::Gid;
use winverbs_abi::ring::ROUTING_HEADER_BYTES;

use super::Writer;

/// The IP header of a packet of `packet_bytes`. IPv4's takes the last 20 bytes, after zeros. A
/// socket shows neither the traffic class nor the hop limit, so these are the usual values.
pub fn routing_header(
    (from, to): (IpAddr, IpAddr),
    identification: u16,
    packet_bytes: usize,
) -> [u8; ROUTING_HEADER_BYTES] {
    const UDP: u8 = 17;
    const HOP_LIMIT: u8 = 64;
    let udp_length = (packet_bytes as u16).wrapping_add(8);
    let mut header = [0; _];
    let mut writer = Writer(&mut header);
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (from, to) else {
        writer.put([0x60, 0, 0, 0]);
        writer.put(udp_length.to_be_bytes());
        writer.put([UDP, HOP_LIMIT]);
        writer.put(Gid::from(from).bytes);
        writer.put(Gid::from(to).bytes);
        return header;
    };
    let (source, destination) = (source.to_bits(), destination.to_bits());
    let before_checksum = [
        0x4500,
        udp_length.wrapping_add(20),
        identification,
        0x4000,
        u16::from_be_bytes([HOP_LIMIT, UDP]),
    ];
    let halves = [source >> 16, source, destination >> 16, destination].map(|half| half as u16);
    let sum: u32 = before_checksum.iter().chain(&halves).copied().map(u32::from).sum();
    let folded = (sum >> 16) + (sum & 0xFFFF);
    let checksum = !((folded >> 16) + folded) as u16;
    writer.put([0; 20]);
    for word in before_checksum.into_iter().chain([checksum]).chain(halves) {
        writer.put(word.to_be_bytes());
    }
    header
}
