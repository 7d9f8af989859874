//! What the ends of a stream tell each other.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u8 = 1;
const IS_BIG_ENDIAN: u8 = 1;
const HAS_MAPPINGS: u8 = 2;

/// The immediate data of a write: an operation in the top three bits, and its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The write has brought this many bytes of the stream.
    Data(u32),
    /// The count of messages, modulo 2^16, up to which the peer may send. If the write is not empty,
    /// it has put a [`Target`] into the next slot of the table.
    Grant(u16),
    /// The write has put a [`Mapping`] at this index.
    Mapping(u16),
    /// The sender neither writes nor reads any more.
    Disconnect,
    KeepAlive,
    /// The sender writes no more.
    Shutdown,
}

impl Message {
    pub fn encode(self) -> u32 {
        let (operation, operand) = match self {
            Self::Data(length) => (0, length),
            Self::Grant(limit) => (4, limit.into()),
            Self::Mapping(index) => (6, index.into()),
            Self::Disconnect => (7, 0),
            Self::KeepAlive => (7, 1),
            Self::Shutdown => (7, 2),
        };
        operation << 29 | operand
    }

    pub fn parse(immediate: u32) -> Option<Self> {
        Some(match (immediate >> 29, immediate & 0x1FFF_FFFF) {
            (0, length) => Self::Data(length),
            // Linux's sum may carry into bit 16.
            (4, limit) => Self::Grant(limit as u16),
            (6, index) => Self::Mapping(index as u16),
            (7, 0) => Self::Disconnect,
            (7, 1) => Self::KeepAlive,
            (7, 2) => Self::Shutdown,
            _ => return None,
        })
    }
}

/// Memory that the other end may write to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

/// A [`Target`] that a program has mapped at an offset, for writes outside the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub offset: u64,
    pub target: Target,
}

/// Entries of a table are in the order of the machine that holds the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    fn arrange<const N: usize>(self, mut little_endian: [u8; N]) -> [u8; N] {
        if self == Self::Big {
            little_endian.reverse();
        }
        little_endian
    }
}

impl Target {
    pub const BYTES: usize = 16;

    pub fn encode(self, order: ByteOrder) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&order.arrange(self.address.to_le_bytes()));
        bytes[8..12].copy_from_slice(&order.arrange(self.key.to_le_bytes()));
        bytes[12..].copy_from_slice(&order.arrange(self.length.to_le_bytes()));
        bytes
    }

    /// From this machine's own table.
    pub fn parse(bytes: [u8; Self::BYTES]) -> Self {
        let [address, rest]: [u64; 2] = zerocopy::transmute!(bytes);
        let [key, length]: [u32; 2] = zerocopy::transmute!(rest);
        Self { address, key, length }
    }

    /// What is left after `bytes`, which are at most its length.
    pub(crate) fn after(self, bytes: u32) -> Self {
        let address = self.address.wrapping_add(bytes.into());
        Self { address, length: self.length - bytes, ..self }
    }
}

impl Mapping {
    pub const BYTES: usize = 24;

    pub fn encode(self, order: ByteOrder) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&order.arrange(self.offset.to_le_bytes()));
        bytes[8..].copy_from_slice(&self.target.encode(order));
        bytes
    }

    /// From this machine's own table.
    pub fn parse(bytes: [u8; Self::BYTES]) -> Self {
        let [offset, target @ ..]: [u64; 3] = zerocopy::transmute!(bytes);
        Self { offset, target: Target::parse(zerocopy::transmute!(target)) }
    }
}

/// The private data of a connection's request, and of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub order: ByteOrder,
    /// Messages that the other end may send before the first [grant](Message::Grant).
    pub credits: u16,
    /// Where grants go. Its length counts slots.
    pub table: Target,
    /// Room for this many mappings follows the slots.
    pub mappings: u16,
    /// The first piece of the receive buffer. It stands for slot 0 of the other end's table.
    pub buffer: Target,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawOffer {
    version: u8,
    flags: u8,
    credits: U16,
    reserved: [u8; 3],
    mappings: u8,
    table_and_buffer: [RawTarget; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawTarget(U64, U32, U32);

impl Offer {
    pub const BYTES: usize = 40;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let raw = |it: Target| RawTarget(it.address.into(), it.key.into(), it.length.into());
        zerocopy::transmute!(RawOffer {
            version: VERSION,
            flags: HAS_MAPPINGS | if self.order == ByteOrder::Big { IS_BIG_ENDIAN } else { 0 },
            credits: self.credits.into(),
            reserved: [0; _],
            mappings: scale(self.mappings),
            table_and_buffer: [self.table, self.buffer].map(raw),
        })
    }

    /// `None` unless the peer speaks this protocol, on terms with which data can flow.
    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let (raw, _padding) = RawOffer::read_from_prefix(private_data).ok()?;
        let [table, buffer] = raw.table_and_buffer.map(|RawTarget(address, key, length)| Target {
            address: address.get(),
            key: key.get(),
            length: length.get(),
        });
        let offer = Self {
            order: if raw.flags & IS_BIG_ENDIAN != 0 { ByteOrder::Big } else { ByteOrder::Little },
            credits: raw.credits.get(),
            table,
            mappings: if raw.flags & HAS_MAPPINGS != 0 { unscale(raw.mappings) } else { 0 },
            buffer,
        };
        let is_usable = offer.credits > 0 && table.length >= 2 && buffer.length > 0;
        (raw.version == VERSION && is_usable).then_some(offer)
    }
}

/// One byte holds a count up to 128, or else a multiple of 256. This rounds down.
pub(crate) fn scale(count: u16) -> u8 {
    match count {
        0..256 => count.min(128) as u8,
        _ => 0x80 | (count >> 8).min(0x7F) as u8,
    }
}

pub(crate) fn unscale(byte: u8) -> u16 {
    if byte <= 0x80 { byte.into() } else { u16::from(byte & 0x7F) << 8 }
}
