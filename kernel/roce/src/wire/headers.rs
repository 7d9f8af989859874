//! The transport headers.

use winverbs_abi::Span;

use super::{Opcode, Payload, Transport, WireError, icrc};
use crate::{Mtu, Psn};

pub(super) const BTH_BYTES: usize = 12;
/// Those of an atomic request.
pub(super) const MAX_HEADER_BYTES: usize = BTH_BYTES + 28;
/// The longest packet: an RDMA write of a full MTU with immediate data.
pub(super) const MAX_PACKET_BYTES: usize = BTH_BYTES + 20 + Mtu::MAX.bytes() as usize + icrc::BYTES;

/// All headers of a packet. Those that the opcode does not have are ignored, and parse as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    pub opcode: Opcode,
    pub solicited: bool,
    pub ack_request: bool,
    pub pkey: u16,
    pub destination_qp: u32,
    pub psn: Psn,
    pub deth: Deth,
    pub reth: Reth,
    pub atomic: Atomic,
    pub aeth: Aeth,
    pub atomic_result: u64,
    /// The immediate data, or the key to invalidate.
    pub trailer: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deth {
    pub qkey: u32,
    pub source_qp: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Atomic {
    pub address: u64,
    pub key: u32,
    pub swap_or_add: u64,
    pub compare: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The count of messages completed, in 24 bits.
    pub msn: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syndrome {
    /// Credit counts are neither given nor used: RNR NAKs do that job.
    #[default]
    Ack,
    NotReady {
        timer: u8,
    },
    Nak(Nak),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub headers: Headers,
    /// Empty if the data is in shared memory.
    pub payload: &'a [u8],
    shared: Option<Span<'a>>,
}

impl Syndrome {
    #[inline]
    fn parse(byte: u8) -> Result<Self, WireError> {
        Ok(match byte & 0x7F {
            0x00..=0x1F => Self::Ack,
            0x20..=0x3F => Self::NotReady { timer: byte & 0x1F },
            0x60 => Self::Nak(Nak::Sequence),
            0x61 => Self::Nak(Nak::InvalidRequest),
            0x62 => Self::Nak(Nak::RemoteAccess),
            0x63 => Self::Nak(Nak::RemoteOperation),
            _ => return Err(WireError::Value),
        })
    }

    fn byte(self) -> u8 {
        const NO_CREDIT_COUNT: u8 = 0x1F;
        match self {
            Self::Ack => NO_CREDIT_COUNT,
            Self::NotReady { timer } => 0x20 | timer & 0x1F,
            Self::Nak(nak) => 0x60 | nak as u8,
        }
    }
}

impl Headers {
    #[inline]
    pub fn new(opcode: Opcode, pkey: u16, destination_qp: u32, psn: Psn) -> Self {
        Self {
            opcode,
            solicited: false,
            ack_request: false,
            pkey,
            destination_qp,
            psn,
            deth: Deth::default(),
            reth: Reth::default(),
            atomic: Atomic::default(),
            aeth: Aeth::default(),
            atomic_result: 0,
            trailer: 0,
        }
    }

    /// Parses the start of a packet, and returns the pad count and what follows the headers.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<(Self, usize, &[u8]), WireError> {
        let mut reader = Reader(bytes);
        let [opcode, flags, pkey @ ..] = reader.take::<4>()?;
        if flags & 0x0F != 0 {
            return Err(WireError::Version);
        }
        let opcode = Opcode::parse(opcode)?;
        let (destination_qp, sequence) = (reader.u32()? & 0xFF_FFFF, reader.u32()?);
        let pkey = u16::from_be_bytes(pkey);
        let mut headers = Self::new(opcode, pkey, destination_qp, Psn::new(sequence));
        headers.solicited = flags & 0x80 != 0;
        headers.ack_request = sequence >> 31 != 0;
        if opcode.has_deth() {
            headers.deth = Deth { qkey: reader.u32()?, source_qp: reader.u32()? & 0xFF_FFFF };
        }
        if opcode.has_reth() {
            let (address, key) = (reader.u64()?, reader.u32()?);
            headers.reth = Reth { address, key, length: reader.u32()? };
        }
        if opcode.has_atomic() {
            let (address, key, swap_or_add) = (reader.u64()?, reader.u32()?, reader.u64()?);
            headers.atomic = Atomic { address, key, swap_or_add, compare: reader.u64()? };
        }
        if opcode.has_aeth() {
            let word = reader.u32()?;
            let syndrome = Syndrome::parse((word >> 24) as u8)?;
            headers.aeth = Aeth { syndrome, msn: word & 0xFF_FFFF };
        }
        if opcode.has_atomic_result() {
            headers.atomic_result = reader.u64()?;
        }
        if opcode.has_trailer() {
            headers.trailer = reader.u32()?;
        }
        Ok((headers, usize::from(flags >> 4 & 3), reader.0))
    }

    #[inline]
    pub(super) fn length(&self) -> usize {
        let opcode = self.opcode;
        BTH_BYTES
            + 8 * usize::from(opcode.has_deth())
            + 16 * usize::from(opcode.has_reth())
            + 28 * usize::from(opcode.has_atomic())
            + 4 * usize::from(opcode.has_aeth())
            + 8 * usize::from(opcode.has_atomic_result())
            + 4 * usize::from(opcode.has_trailer())
    }

    /// `into` holds [`length`](Self::length) bytes.
    #[inline(always)]
    pub(super) fn emit(&self, pad: usize, into: &mut [u8]) {
        // Without an alternate path, the specification's state is "migrated".
        const MIGRATED: u8 = 0x40;
        let opcode = self.opcode;
        let mut writer = Writer(into);
        writer.put([opcode.byte(), u8::from(self.solicited) << 7 | MIGRATED | (pad as u8) << 4]);
        writer.put(self.pkey.to_be_bytes());
        writer.u32(self.destination_qp & 0xFF_FFFF);
        writer.u32(u32::from(self.ack_request) << 31 | self.psn.value());
        if opcode.has_deth() {
            writer.u32(self.deth.qkey);
            writer.u32(self.deth.source_qp & 0xFF_FFFF);
        }
        if opcode.has_reth() {
            writer.u64(self.reth.address);
            writer.u32(self.reth.key);
            writer.u32(self.reth.length);
        }
        if opcode.has_atomic() {
            writer.u64(self.atomic.address);
            writer.u32(self.atomic.key);
            writer.u64(self.atomic.swap_or_add);
            writer.u64(self.atomic.compare);
        }
        if opcode.has_aeth() {
            writer.u32(u32::from(self.aeth.syndrome.byte()) << 24 | self.aeth.msn & 0xFF_FFFF);
        }
        if opcode.has_atomic_result() {
            writer.u64(self.atomic_result);
        }
        if opcode.has_trailer() {
            writer.u32(self.trailer);
        }
    }
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. The ICRC at its end is left to [`icrc::verify`].
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, WireError> {
        let (headers, pad, rest) = Headers::parse(bytes)?;
        let end = rest.len().checked_sub(pad + icrc::BYTES).ok_or(WireError::Truncated)?;
        let payload = rest.get(..end).ok_or(WireError::Truncated)?;
        let fits = bytes.len().is_multiple_of(4) && bytes.len() <= MAX_PACKET_BYTES;
        if !fits || !(payload.is_empty() || headers.opcode.has_payload()) {
            return Err(WireError::Length);
        }
        Ok(Self { headers, payload, shared: None })
    }

    /// Parses a copy of the headers of a packet from a [shared](super::Batch::shared) batch.
    #[inline]
    pub fn parse_shared(packet: Span<'a>) -> Result<Self, WireError> {
        let mut copy = [0; MAX_HEADER_BYTES];
        let start = copy.get_mut(..packet.length().min(MAX_HEADER_BYTES)).unwrap_or_default();
        packet.copy_out(0, start).map_err(|_| WireError::Truncated)?;
        let (headers, pad, _) = Headers::parse(start)?;
        let length = packet.length().checked_sub(headers.length() + pad + icrc::BYTES);
        let data = length.and_then(|length| packet.part(headers.length(), length).ok());
        let data = data.ok_or(WireError::Truncated)?;
        if headers.opcode.transport != Transport::Reliable {
            return Err(WireError::Opcode);
        }
        if data.length() != 0 && !headers.opcode.has_payload() {
            return Err(WireError::Length);
        }
        Ok(Self { headers, payload: &[], shared: Some(data) })
    }

    #[inline]
    pub fn data(&self) -> Payload<'a> {
        self.shared.map_or(Payload::Own(self.payload), Payload::Shared)
    }

    /// How many sequence numbers its data takes. Only in shared memory can that be several.
    #[inline]
    pub fn numbers(&self, mtu: Mtu) -> u32 {
        self.shared.map_or(1, |data| mtu.packets_for(data.length() as u32))
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(WireError::Truncated)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline]
    fn u32(&mut self) -> Result<u32, WireError> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline]
    fn u64(&mut self) -> Result<u64, WireError> {
        self.take().map(u64::from_be_bytes)
    }
}

/// Drops what does not fit.
pub(super) struct Writer<'a>(pub(super) &'a mut [u8]);

impl Writer<'_> {
    pub(super) fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        if let Some((target, rest)) = core::mem::take(&mut self.0).split_first_chunk_mut() {
            (*target, self.0) = (bytes, rest);
        }
    }

    fn u32(&mut self, value: u32) {
        self.put(value.to_be_bytes());
    }

    fn u64(&mut self, value: u64) {
        self.put(value.to_be_bytes());
    }
}
