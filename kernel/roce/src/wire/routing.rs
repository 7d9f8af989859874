//! The global routing header that a datagram's receiver is given.

use core::net::IpAddr;

use winverbs_abi::ring::ROUTING_HEADER_BYTES;
use winverbs_abi::{Gid, IpFields};

use super::Writer;

/// It stands in where the program has chosen none, or the system does not show it.
pub const USUAL_HOP_LIMIT: u8 = 64;

/// The IP header of a packet of `packet_bytes`. IPv4's takes the last 20 bytes, after zeros.
pub fn routing_header(
    (from, to): (IpAddr, IpAddr),
    (identification, ip): (u16, IpFields),
    packet_bytes: usize,
) -> [u8; ROUTING_HEADER_BYTES] {
    const UDP: u8 = 17;
    let hop_limit = if ip.hop_limit == 0 { USUAL_HOP_LIMIT } else { ip.hop_limit };
    let udp_length = (packet_bytes as u16).wrapping_add(8);
    let mut header = [0; _];
    let mut writer = Writer(&mut header);
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (from, to) else {
        writer.put((6 << 28 | u32::from(ip.traffic_class) << 20 | ip.flow_label).to_be_bytes());
        writer.put(udp_length.to_be_bytes());
        writer.put([UDP, hop_limit]);
        writer.put(Gid::from(from).bytes);
        writer.put(Gid::from(to).bytes);
        return header;
    };
    let (source, destination) = (source.to_bits(), destination.to_bits());
    let before_checksum = [
        0x4500 | u16::from(ip.traffic_class),
        udp_length.wrapping_add(20),
        identification,
        0x4000,
        u16::from_be_bytes([hop_limit, UDP]),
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
