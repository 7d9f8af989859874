//! Datagrams in which one host tells another about packets that went between other addresses.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use siphasher::sip::SipHasher13;
use winverbs_abi::{Gid, IpFields};
use winverbs_framework::network::Flow;
use winverbs_locks::RwLock;
use winverbs_roce::UDP_PORT;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The first byte, which is no RoCE opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Kind {
    /// Packets from another machine, for the recipient's queue pairs.
    Packets = 0xE0,
    /// One CM message from another machine.
    Message = crate::sys::RELAYED_MESSAGE,
    /// The sender has received this request, and is where its duplicates should go.
    Taken = 0xE2,
    /// The recipient sent this to a closed port and a wildcard socket got it instead, or relayed it to
    /// an instance that does not use the address.
    Bounced = 0xE3,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    kind: Kind,
    traffic_class: u8,
    hop_limit: u8,
    reserved: u8,
    segment_bytes: U16,
    source_port: U16,
    source: [u8; 16],
    destination: [u8; 16],
    /// See [`RelayKeys`].
    tag: U64,
}

pub(crate) const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Relayed<'a> {
    pub(crate) kind: Kind,
    pub(crate) flow: Flow,
    /// The header has no room for the flow label.
    pub(crate) ip: IpFields,
    pub(crate) bytes: &'a [u8],
    pub(crate) segment_bytes: usize,
}

impl<'a> Relayed<'a> {
    #[inline]
    pub(crate) fn parse(datagram: &'a [u8]) -> Option<Self> {
        let (header, bytes) = Header::try_ref_from_prefix(datagram).ok()?;
        let flow = Flow {
            source: Gid { bytes: header.source }.address(),
            destination: Gid { bytes: header.destination }.address(),
            source_port: header.source_port.get(),
            destination_port: UDP_PORT,
        };
        let ip = IpFields::new(header.traffic_class, header.hop_limit, 0);
        Some(Self {
            kind: header.kind,
            flow,
            ip,
            bytes,
            segment_bytes: header.segment_bytes.into(),
        })
    }

    pub(crate) fn emit(&self, into: &mut Vec<u8>, tag: u64) {
        let header = Header {
            kind: self.kind,
            traffic_class: self.ip.traffic_class,
            hop_limit: self.ip.hop_limit,
            reserved: 0,
            segment_bytes: (self.segment_bytes as u16).into(),
            source_port: self.flow.source_port.into(),
            source: Gid::from(self.flow.source).bytes,
            destination: Gid::from(self.flow.destination).bytes,
            tag: tag.into(),
        };
        into.clear();
        into.extend_from_slice(header.as_bytes());
        into.extend_from_slice(self.bytes);
    }
}

#[inline]
pub(crate) fn is_relayed(datagram: &[u8]) -> bool {
    Header::try_ref_from_prefix(datagram).is_ok()
}

pub(super) type Key = [u8; 16];

/// The secrets that the instances on each outside address share. Any user can send to an instance, so
/// it believes only what has the tag that such a key gives.
#[derive(Default)]
pub(crate) struct RelayKeys(RwLock<HashMap<IpAddr, Key>>);

impl RelayKeys {
    pub(crate) fn set(&self, address: IpAddr, key: Option<Key>) {
        match key {
            Some(key) => self.0.write().insert(address, key),
            None => self.0.write().remove(&address),
        };
    }

    /// Covers the recipient and the whole of a CM message. `None` if we do not use the address.
    pub(crate) fn tag(&self, relayed: &Relayed<'_>, recipient: IpAddr) -> Option<u64> {
        const COVERED_BYTES: usize = 280;
        let Relayed { kind, flow, bytes, .. } = *relayed;
        let mut hasher = SipHasher13::new_with_key(self.0.read().get(&flow.destination)?);
        (kind as u8, flow, recipient, &bytes[..bytes.len().min(COVERED_BYTES)]).hash(&mut hasher);
        Some(hasher.finish())
    }

    /// Whether a datagram for `recipient` has its tag. `None` as above.
    pub(super) fn check(&self, datagram: &[u8], recipient: IpAddr) -> Option<bool> {
        let (header, _) = Header::try_ref_from_prefix(datagram).ok()?;
        Some(header.tag == self.tag(&Relayed::parse(datagram)?, recipient)?)
    }
}
