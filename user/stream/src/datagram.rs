//! The headers of datagram rsockets.
//!
//! Each such socket has an ordinary UDP socket. The first datagrams to a peer go there, with the
//! number of the sender's queue pair, and the peer answers with its own. Later ones go between
//! those queue pairs.

use std::net::{IpAddr, SocketAddr};

/// The size of Linux's buffers, for a datagram with either header.
pub const MOST_BYTES: usize = 2048;

const TAG: [u8; 4] = [0x55; 4];
const DATA: u8 = 0;
const ANSWER: u8 = 7;

/// What a datagram on the UDP socket begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpHeader {
    /// It carries no datagram, and is not answered.
    pub is_answer: bool,
    pub qp_number: u32,
    pub source: IpAddr,
}

impl UdpHeader {
    pub fn length(is_ipv4: bool) -> usize {
        if is_ipv4 { 16 } else { 28 }
    }

    pub fn encode(&self, into: &mut Vec<u8>) {
        let operation = if self.is_answer { ANSWER } else { DATA };
        let length = Self::length(self.source.is_ipv4()) as u8;
        into.extend(TAG);
        into.extend([version(self.source), operation, length, 0]);
        into.extend(self.qp_number.to_be_bytes());
        put_address(self.source, into);
    }

    /// With the payload.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, operation, length, _, _, a, b, c], rest) =
            bytes.strip_prefix(&TAG)?.split_first_chunk()?;
        let (source, payload) = take_address(version, rest)?;
        let (is_answer, qp_number) = (operation != DATA, u32::from_be_bytes([0, a, b, c]));
        (usize::from(length) == bytes.len() - payload.len())
            .then_some((Self { is_answer, qp_number, source }, payload))
    }
}

/// What a datagram between queue pairs begins with: the address and port of its sender.
pub fn encode_source(source: SocketAddr, into: &mut Vec<u8>) {
    into.extend([version(source.ip()), if source.is_ipv4() { 8 } else { 24 }]);
    into.extend(source.port().to_be_bytes());
    if source.is_ipv6() {
        // The flow label.
        into.extend([0; 4]);
    }
    put_address(source.ip(), into);
}

/// With the payload.
pub fn parse_source(bytes: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let (&[version, length, high, low], rest) = bytes.split_first_chunk()?;
    let (ip, payload) = take_address(version, rest.get(if version == 6 { 4 } else { 0 }..)?)?;
    (usize::from(length) == bytes.len() - payload.len())
        .then_some(((ip, u16::from_be_bytes([high, low])).into(), payload))
}

fn version(address: IpAddr) -> u8 {
    if address.is_ipv4() { 4 } else { 6 }
}

fn put_address(address: IpAddr, into: &mut Vec<u8>) {
    match address {
        IpAddr::V4(address) => into.extend(address.octets()),
        IpAddr::V6(address) => into.extend(address.octets()),
    }
}

fn take_address(version: u8, bytes: &[u8]) -> Option<(IpAddr, &[u8])> {
    match version {
        4 => bytes.split_first_chunk::<4>().map(|(address, rest)| ((*address).into(), rest)),
        6 => bytes.split_first_chunk::<16>().map(|(address, rest)| ((*address).into(), rest)),
        _ => None,
    }
}
