//! The transport headers.

use winverbs_abi::{OutOfBounds, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::opcode::Extension;
use super::{Opcode, Operation, Transport, WireError, icrc};
use crate::{Mtu, Psn};

pub(super) const BTH_BYTES: usize = 12;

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
    pub payload: &'a [u8],
}

/// A packet as the transports take it. The peer may still be changing its payload, so that is only
/// ever copied, and just once.
pub struct Incoming<'a> {
    pub headers: Headers,
    pub payload: Span<'a>,
    /// It came through memory on a reliable connection, and so may be longer than the MTU.
    may_be_large: bool,
}

impl Syndrome {
    #[inline(always)]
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

    #[inline(always)]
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
    #[inline(always)]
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

    /// Between WinVerbs ends, a read or an atomic has this bit if it is repeated without those after
    /// it. The standard gives the bit no meaning there.
    #[inline]
    pub(crate) fn mark_as_repair(&mut self) {
        self.solicited = true;
    }

    #[inline]
    pub(crate) fn is_repair(&self) -> bool {
        self.solicited
    }

    /// Parses the start of a packet, and returns the pad count and what follows the headers.
    pub fn parse(bytes: &[u8]) -> Result<(Self, usize, &[u8]), WireError> {
        let (headers, pad, rest) = Self::read(bytes.into(), None)?;
        Ok((headers, pad, bytes.get(bytes.len() - rest.length()..).unwrap_or_default()))
    }

    /// As [`parse`](Self::parse). It reads no byte twice.
    #[inline(always)]
    fn read(packet: Span<'_>, known: Option<Opcode>) -> Result<(Self, usize, Span<'_>), WireError> {
        let mut reader = Reader(packet);
        let [start, destination_qp, sequence] = reader.take::<[u32; 3]>()?.map(u32::from_be);
        let flags = (start >> 16) as u8;
        if flags & 0x0F != 0 {
            return Err(WireError::Version);
        }
        let opcode = known.map_or_else(|| Opcode::parse((start >> 24) as u8), Ok)?;
        let mut headers =
            Self::new(opcode, start as u16, destination_qp & 0xFF_FFFF, Psn::new(sequence));
        headers.solicited = flags & 0x80 != 0;
        headers.ack_request = sequence >> 31 != 0;
        match opcode.extension() {
            Extension::None => {}
            Extension::Deth => {
                headers.deth = Deth { qkey: reader.u32()?, source_qp: reader.u32()? & 0xFF_FFFF };
            }
            Extension::Reth => {
                let (address, key) = (reader.u64()?, reader.u32()?);
                headers.reth = Reth { address, key, length: reader.u32()? };
            }
            Extension::Atomic => {
                let (address, key, swap_or_add) = (reader.u64()?, reader.u32()?, reader.u64()?);
                headers.atomic = Atomic { address, key, swap_or_add, compare: reader.u64()? };
            }
            extension @ (Extension::Aeth | Extension::AtomicResult) => {
                let word = reader.u32()?;
                let syndrome = Syndrome::parse((word >> 24) as u8)?;
                headers.aeth = Aeth { syndrome, msn: word & 0xFF_FFFF };
                if extension == Extension::AtomicResult {
                    headers.atomic_result = reader.u64()?;
                }
            }
        }
        if opcode.has_trailer() {
            headers.trailer = reader.u32()?;
        }
        Ok((headers, usize::from(flags >> 4 & 3), reader.0))
    }

    #[inline(always)]
    pub(super) fn length(&self) -> usize {
        BTH_BYTES + self.opcode.extension() as usize + 4 * usize::from(self.opcode.has_trailer())
    }

    #[inline(always)]
    pub(super) fn emit(&self, pad: usize, into: Span<'_>) -> Result<(), OutOfBounds> {
        // Without an alternate path, the specification's state is "migrated".
        const MIGRATED: u8 = 0x40;
        let flags = u8::from(self.solicited) << 7 | MIGRATED | (pad as u8) << 4;
        let start = u32::from_be_bytes([self.opcode.byte(), flags, 0, 0]) | u32::from(self.pkey);
        let sequence = u32::from(self.ack_request) << 31 | self.psn.value();
        let backward_notice = u32::from(self.opcode.operation == Operation::CongestionNotice) << 30;
        let destination = backward_notice | self.destination_qp & 0xFF_FFFF;
        into.write(0, &[start, destination, sequence].map(u32::to_be))?;
        let word = |offset: usize, value: u32| into.write(BTH_BYTES + offset, &value.to_be());
        let double = |offset: usize, value: u64| into.write(BTH_BYTES + offset, &value.to_be());
        let extension = self.opcode.extension();
        match extension {
            Extension::None => {}
            Extension::Deth => {
                word(0, self.deth.qkey)?;
                word(4, self.deth.source_qp & 0xFF_FFFF)?;
            }
            Extension::Reth => {
                double(0, self.reth.address)?;
                word(8, self.reth.key)?;
                word(12, self.reth.length)?;
            }
            Extension::Atomic => {
                double(0, self.atomic.address)?;
                word(8, self.atomic.key)?;
                double(12, self.atomic.swap_or_add)?;
                double(20, self.atomic.compare)?;
            }
            Extension::Aeth | Extension::AtomicResult => {
                word(0, u32::from(self.aeth.syndrome.byte()) << 24 | self.aeth.msn & 0xFF_FFFF)?;
                if extension == Extension::AtomicResult {
                    double(4, self.atomic_result)?;
                }
            }
        }
        if self.opcode.has_trailer() { word(extension as usize, self.trailer) } else { Ok(()) }
    }
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. The ICRC at its end is left to [`icrc::verify`].
    pub fn parse(bytes: &'a [u8]) -> Result<Self, WireError> {
        let Incoming { headers, payload, .. } = Incoming::parse(bytes.into(), false, None)?;
        let payload = bytes.get(headers.length()..).and_then(|rest| rest.get(..payload.length()));
        Ok(Self { headers, payload: payload.ok_or(WireError::Truncated)? })
    }
}

impl<'a> Incoming<'a> {
    /// Parses a copy of the headers of a UDP payload, or of a packet in a
    /// [shared](super::Batch::shared) batch. A caller that has read the opcode passes it as `known`.
    /// If that is a constant, all that depends on it is decided when the caller is compiled.
    #[inline(always)]
    pub fn parse(
        packet: Span<'a>,
        is_shared: bool,
        known: Option<Opcode>,
    ) -> Result<Self, WireError> {
        let (headers, pad, rest) = Headers::read(packet, known)?;
        let payload = rest.length().checked_sub(pad + icrc::BYTES).map(|end| rest.part(0, end));
        let Some(Ok(payload)) = payload else { return Err(WireError::Truncated) };
        let may_be_large = is_shared && headers.opcode.transport == Transport::Reliable;
        let has_payload = matches!(
            headers.opcode.operation,
            Operation::Send
                | Operation::Write
                | Operation::ReadResponse
                | Operation::CongestionNotice
                | Operation::SelectiveAcknowledge
        );
        let fits = packet.length().is_multiple_of(4)
            && (may_be_large || packet.length() <= MAX_PACKET_BYTES)
            && (has_payload || payload.length() == 0);
        if fits { Ok(Self { headers, payload, may_be_large }) } else { Err(WireError::Length) }
    }

    /// A packet that came from a socket, and has been kept.
    pub(crate) fn kept(headers: Headers, payload: &'a [u8]) -> Self {
        Self { headers, payload: payload.into(), may_be_large: false }
    }

    /// The queue pair that a packet names, before anything is checked.
    #[inline(always)]
    pub fn peek_destination(packet: Span<'_>) -> Option<u32> {
        packet.read(4).ok().map(|word| u32::from_be(word) & 0xFF_FFFF)
    }

    /// How many sequence numbers its payload takes.
    #[inline(always)]
    pub fn numbers(&self, mtu: Mtu) -> u32 {
        if self.may_be_large { mtu.packets_for(self.payload.length() as u32) } else { 1 }
    }
}

struct Reader<'a>(Span<'a>);

impl Reader<'_> {
    #[inline(always)]
    fn take<T: FromBytes + IntoBytes>(&mut self) -> Result<T, WireError> {
        let taken = self.0.read(0).and_then(|taken| Ok((taken, self.0.after(size_of::<T>())?)));
        let (taken, rest) = taken.map_err(|OutOfBounds| WireError::Truncated)?;
        self.0 = rest;
        Ok(taken)
    }

    #[inline(always)]
    fn u32(&mut self) -> Result<u32, WireError> {
        self.take().map(u32::from_be_bytes)
    }

    #[inline(always)]
    fn u64(&mut self) -> Result<u64, WireError> {
        self.take().map(u64::from_be_bytes)
    }
}
