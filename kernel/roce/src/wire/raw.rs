//! The headers that a host writes and reads itself, on raw sockets.

use winverbs_abi::IpFields;
use winverbs_framework::network::Flow;

use super::{Writer, routing_header};
use crate::UDP_PORT;

pub const UDP_HEADER_BYTES: usize = 8;
/// IPv4's and UDP's.
pub const HEADER_BYTES: usize = 20 + UDP_HEADER_BYTES;
/// Windows would put a number of its own in place of 0.
pub(super) const FIRST_IDENTIFICATION: u16 = 1;

/// Each packet of a [sealed](super::Sizes::seal_raw) batch, with the headers that go before it.
pub fn ipv4_packets<'a>(
    (flow, fields): (&'a Flow, IpFields),
    batch: &'a [u8],
    segment_bytes: usize,
) -> impl Iterator<Item = ([u8; HEADER_BYTES], &'a [u8])> {
    batch.chunks(segment_bytes.max(1)).zip(FIRST_IDENTIFICATION..).map(
        move |(packet, identification)| {
            let ip = routing_header(
                (flow.source, flow.destination),
                (identification, fields),
                packet.len(),
            );
            let mut headers = [0; _];
            let mut writer = Writer(&mut headers);
            writer.put::<20>(ip.last_chunk().copied().unwrap_or_default());
            // The checksum stays 0, as RoCE has it.
            let length = (UDP_HEADER_BYTES + packet.len()) as u16;
            for word in [flow.source_port, flow.destination_port, length] {
                writer.put(word.to_be_bytes());
            }
            (headers, packet)
        },
    )
}

/// The source port of a UDP datagram of `bytes`, if it is RoCE and has no checksum. Over IPv6 the
/// system gives no such datagram to a UDP socket, and all others to both.
pub fn source_port_if_unchecked(header: [u8; UDP_HEADER_BYTES], bytes: usize) -> Option<u16> {
    let words: [[u8; 2]; 4] = zerocopy::transmute!(header);
    let [source, destination, length, checksum] = words.map(u16::from_be_bytes);
    (destination == UDP_PORT && usize::from(length) == bytes && checksum == 0).then_some(source)
}
