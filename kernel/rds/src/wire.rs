//! The header of every send, and the private data of a connection's request and reply.

use core::net::IpAddr;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

pub const HEADER_BYTES: usize = 48;
/// The most payload after one header.
pub const FRAGMENT_BYTES: usize = 4096;
/// The payload in the first frame of a [long](Framing::Long) message. That frame fills whole packets
/// at every MTU, so it does not end a segmented send.
pub const FIRST_OF_LONG_BYTES: usize = FRAGMENT_BYTES - HEADER_BYTES;
/// A congestion map has a bit for each port.
pub const MAP_BYTES: usize = 8192;
/// The private data of a rejection. Linux tries again only after this one.
pub const REJECTION: [u8; 4] = [1, 0, 0, 0];

const CONGESTION_MAP: u8 = 0x01;
const ACK_REQUIRED: u8 = 0x02;
const RETRANSMITTED: u8 = 0x04;

const USED_KEY: u8 = 2;
const COOKIE: u8 = 3;

/// The minor versions 0 and 1.
const MINOR_VERSIONS: u16 = 0x0003;

/// Asks for long frames in a request, and agrees in a reply. Linux has padding there, which it
/// clears and never reads.
const LONG_FRAMES: [u8; 4] = *b"WVL1";

/// How a link cuts a message of more than [`FRAGMENT_BYTES`] into sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    /// Each send has the header and one fragment. Congestion maps always travel this way.
    #[default]
    Linux,
    /// The first send has the header, from which the receiver makes room. The second has all the
    /// rest and no header. A link with credits does not use this.
    Long,
}

impl Framing {
    /// How much of a message's `length` bytes the send that starts at `offset` carries.
    pub(crate) fn payload_bytes(self, length: usize, offset: usize) -> usize {
        match self {
            Self::Long if offset != 0 => length - offset,
            Self::Long if length > FRAGMENT_BYTES => FIRST_OF_LONG_BYTES,
            _ => FRAGMENT_BYTES.min(length - offset),
        }
    }

    pub(crate) fn header_bytes(self, offset: usize) -> usize {
        if self == Self::Long && offset != 0 { 0 } else { HEADER_BYTES }
    }
}

/// The port of the connection manager on which every node listens.
pub const fn service_port(address: IpAddr) -> u16 {
    if address.is_ipv4() { 18634 } else { 16385 }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub sequence: u64,
    /// The last message that the sender has received whole.
    pub ack: u64,
    /// Of the whole message.
    pub length: u32,
    pub source_port: u16,
    pub destination_port: u16,
    pub is_map: bool,
    pub wants_ack: bool,
    pub is_retransmitted: bool,
    pub credits: u8,
    /// The key of the transfer that went just ahead.
    pub used_key: Option<u32>,
    /// A key in the low half, and an offset in the high half.
    pub cookie: Option<u64>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct HeaderLayout {
    sequence: U64,
    ack: U64,
    length: U32,
    source_port: U16,
    destination_port: U16,
    flags: u8,
    credits: u8,
    padding: [u8; 4],
    checksum: U16,
    extensions: [u8; 16],
}

impl Header {
    /// Splits a send into its header and its payload, unless it is short or its checksum is wrong.
    pub fn parse(frame: &[u8]) -> Option<(Self, &[u8])> {
        let (wire, payload) = HeaderLayout::read_from_prefix(frame).ok()?;
        if wire.checksum != 0 && checksum(&wire) != 0 {
            return None;
        }
        let mut header = Self {
            sequence: wire.sequence.get(),
            ack: wire.ack.get(),
            length: wire.length.get(),
            source_port: wire.source_port.get(),
            destination_port: wire.destination_port.get(),
            is_map: wire.flags & CONGESTION_MAP != 0,
            wants_ack: wire.flags & ACK_REQUIRED != 0,
            is_retransmitted: wire.flags & RETRANSMITTED != 0,
            credits: wire.credits,
            used_key: None,
            cookie: None,
        };
        let mut extensions = wire.extensions.as_slice();
        while let Some(rest) = header.take_extension(extensions) {
            extensions = rest;
        }
        Some((header, payload))
    }

    /// No length travels, so an unknown type ends the list.
    fn take_extension<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        match bytes.split_first()? {
            (&USED_KEY, body) => {
                let (key, rest) = U32::read_from_prefix(body).ok()?;
                self.used_key = Some(key.get());
                Some(rest)
            }
            (&COOKIE, body) => {
                let (key_and_offset, rest) = U64::read_from_prefix(body).ok()?;
                self.cookie = Some(key_and_offset.get().rotate_left(32));
                Some(rest)
            }
            // A version, a generation and a count of paths, which only RDS over TCP uses.
            (1 | 6, body) => body.get(4..),
            (5, body) => body.get(2..),
            _ => None,
        }
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut wire = HeaderLayout {
            sequence: self.sequence.into(),
            ack: self.ack.into(),
            length: self.length.into(),
            source_port: self.source_port.into(),
            destination_port: self.destination_port.into(),
            flags: (u8::from(self.is_map) * CONGESTION_MAP)
                | (u8::from(self.wants_ack) * ACK_REQUIRED)
                | (u8::from(self.is_retransmitted) * RETRANSMITTED),
            credits: self.credits,
            padding: [0; _],
            checksum: U16::ZERO,
            extensions: [0; _],
        };
        let mut room = wire.extensions.iter_mut();
        if let Some(key) = self.used_key {
            append(&mut room, &[&[USED_KEY], &key.to_be_bytes()]);
        }
        if let Some(cookie) = self.cookie {
            append(&mut room, &[&[COOKIE], &cookie.rotate_left(32).to_be_bytes()]);
        }
        wire.checksum = checksum(&wire).into();
        transmute!(wire)
    }

    /// It carries nothing but its `ack` and its credits.
    pub fn is_bare_ack(&self) -> bool {
        (self.length, self.source_port, self.destination_port) == (0, 0, 0)
    }
}

fn append(room: &mut core::slice::IterMut<'_, u8>, parts: &[&[u8]]) {
    parts.iter().copied().flatten().zip(room).for_each(|(from, to)| *to = *from);
}

/// The Internet checksum.
fn checksum(header: &HeaderLayout) -> u16 {
    let (words, _) = header.as_bytes().as_chunks();
    let sum: u32 = words.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let folded = (sum & 0xFFFF) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

/// What each side says of itself when a link is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub sender: IpAddr,
    pub receiver: IpAddr,
    /// Major and minor. Those that [`parse`](Self::parse) gives all have the same framing.
    pub version: (u8, u8),
    pub ack: u64,
    /// 0 turns flow control off.
    pub credits: u32,
    pub framing: Framing,
}

/// What follows the two addresses.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct HelloLayout {
    major: u8,
    minor: u8,
    minor_versions: U16,
    type_of_service: u8,
    padding: [u8; 3],
    ack: U64,
    credits: U32,
    framing: [u8; 4],
}

impl Hello {
    /// What Linux proposes.
    pub const VERSION: (u8, u8) = (3, 1);

    /// Gives the version to agree on. There is one connection to a peer, so another type of
    /// service than 0 is refused.
    pub fn parse(data: &[u8], is_ipv4: bool) -> Option<Self> {
        let ([sender, receiver], rest) =
            if is_ipv4 { addresses::<4>(data)? } else { addresses::<16>(data)? };
        let (wire, _) = HelloLayout::read_from_prefix(rest).ok()?;
        let version = match (wire.major, wire.minor) {
            Self::VERSION => Self::VERSION,
            (4, _) => (4, (wire.minor_versions.get() & MINOR_VERSIONS).checked_ilog2()? as u8),
            _ => return None,
        };
        let (ack, credits) = (wire.ack.get(), wire.credits.get());
        let is_long = wire.framing == LONG_FRAMES && credits == 0;
        let framing = if is_long { Framing::Long } else { Framing::Linux };
        let hello = Self { sender, receiver, version, ack, credits, framing };
        (wire.type_of_service == 0).then_some(hello)
    }

    /// Padded with zeros, as private data is.
    pub fn encode(&self) -> [u8; 56] {
        let mut bytes = [0; _];
        let mut room = bytes.iter_mut();
        for address in [self.sender, self.receiver] {
            match address {
                IpAddr::V4(address) => append(&mut room, &[&address.octets()]),
                IpAddr::V6(address) => append(&mut room, &[&address.octets()]),
            }
        }
        let wire = HelloLayout {
            major: self.version.0,
            minor: self.version.1,
            minor_versions: MINOR_VERSIONS.into(),
            type_of_service: 0,
            padding: [0; _],
            ack: self.ack.into(),
            credits: self.credits.into(),
            framing: if self.framing == Framing::Long { LONG_FRAMES } else { [0; _] },
        };
        append(&mut room, &[wire.as_bytes()]);
        bytes
    }
}

fn addresses<const BYTES: usize>(data: &[u8]) -> Option<([IpAddr; 2], &[u8])>
where
    IpAddr: From<[u8; BYTES]>,
{
    let (both, rest) = <[[u8; BYTES]; 2]>::read_from_prefix(data).ok()?;
    Some((both.map(IpAddr::from), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_survives_its_encoding_and_no_flipped_bit_does() {
        let header = Header {
            sequence: u64::MAX,
            ack: 7,
            length: 9,
            source_port: 1,
            destination_port: 2,
            wants_ack: true,
            credits: 255,
            used_key: Some(0xAABB_CCDD),
            cookie: Some(0x0000_0123_8899_AABB),
            ..Header::default()
        };
        let bytes = header.encode();
        assert_eq!(bytes[37..46], [3, 0x88, 0x99, 0xAA, 0xBB, 0, 0, 1, 0x23]);
        assert_eq!(Header::parse(&bytes), Some((header, &[][..])));
        assert_eq!(Header::parse(&bytes[..47]), None);
        for bit in 0..8 * HEADER_BYTES {
            let mut damaged = bytes;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Header::parse(&damaged), None, "bit {bit}");
        }
        let mut unchecked = bytes;
        unchecked[30..32].fill(0);
        assert_eq!(Header::parse(&unchecked).unwrap().0, header);
    }

    #[test]
    fn versions_are_agreed_as_linux_does() {
        let [sender, receiver] = ["fd00::1", "fd00::2"].map(|text| text.parse().unwrap());
        let (version, framing) = (Hello::VERSION, Framing::Linux);
        let hello = Hello { sender, receiver, version, ack: 5, credits: 6, framing };
        assert_eq!(Hello::parse(&hello.encode(), false), Some(hello));
        let agreed = |fields: [u8; 5]| {
            let mut bytes = hello.encode();
            bytes[32..37].copy_from_slice(&fields);
            Hello::parse(&bytes, false).map(|hello| hello.version)
        };
        assert_eq!(agreed([4, 2, 0, 7, 0]), Some((4, 1)));
        assert_eq!(agreed([4, 0, 0, 1, 0]), Some((4, 0)));
        for refused in [[4, 2, 0, 4, 0], [3, 0, 0, 3, 0], [5, 1, 0, 3, 0], [3, 1, 0, 3, 1]] {
            assert_eq!(agreed(refused), None);
        }
    }
}
