//! The packets of a batch that has arrived, each parsed and checked as it is taken.

use winverbs_abi::ring::MULTICAST_QP;
use winverbs_abi::{Counter, IpFields, Span};
use winverbs_framework::network::{AddressHeader, Flow};
use winverbs_framework::{Instant, Platform};
use winverbs_roce::wire::{Incoming, Opcode, icrc};

pub(crate) struct Arrivals<'a> {
    pub(crate) now: Instant,
    pub(crate) flow: &'a Flow,
    pub(crate) ip: IpFields,
    /// The packets that have not been taken.
    rest: Span<'a>,
    segment_bytes: usize,
    /// The whole batch, if it came through a socket and so has ICRCs.
    datagrams: Option<&'a [u8]>,
    pub(crate) taken: u32,
}

/// A packet that is well-formed, and whose ICRC is right.
pub(crate) struct Arrived<'a> {
    pub(crate) packet: Incoming<'a>,
    /// Its real addresses, if they are not those of the flow.
    enclosure: Option<Span<'a>>,
    ip: IpFields,
    pub(crate) identification: u16,
    pub(crate) bytes: usize,
}

impl<'a> Arrivals<'a> {
    #[inline(always)]
    pub(crate) fn new(
        now: Instant,
        (flow, ip): (&'a Flow, IpFields),
        (batch, datagrams): (Span<'a>, Option<&'a [u8]>),
        segment_bytes: usize,
    ) -> Self {
        let segment_bytes = segment_bytes.max(1);
        Self { now, flow, ip, rest: batch, segment_bytes, datagrams, taken: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.rest.length() == 0
    }

    /// The queue pair that the next packet names. Nothing about the packet has been checked, and
    /// the peer may yet change it.
    #[inline(always)]
    pub(crate) fn peek_destination(&self) -> Option<u32> {
        Incoming::peek_destination(self.open(self.rest).1)
    }

    /// The first byte of the next packet, if that is for this queue pair and has no address header.
    #[inline(always)]
    pub(crate) fn peek_opcode(&self, qp: u32) -> Option<u8> {
        let opcode = self.rest.read(0).ok().filter(|byte| *byte != AddressHeader::MARK[0]);
        opcode.filter(|_| Incoming::peek_destination(self.rest) == Some(qp))
    }

    /// Takes the next packet, whose opcode may be [`known`](Incoming::parse). The error is the counter
    /// of the reason for dropping it.
    #[inline(always)]
    pub(crate) fn take<P: Platform>(
        &mut self,
        known: Option<Opcode>,
    ) -> Result<Arrived<'a>, Counter> {
        let (whole, rest) = self.rest.split_at(self.segment_bytes);
        (self.rest, self.taken) = (rest, self.taken + 1);
        let (enclosure, bytes) = if known.is_some() { (None, whole) } else { self.open(whole) };
        let packet = Incoming::parse(bytes, self.datagrams.is_none(), known)
            .map_err(|_| Counter::Malformed)?;
        let mut identification = 0;
        if let Some(all) = self.datagrams {
            identification = self.verify::<P>(all, bytes.length()).ok_or(Counter::BadIcrc)?;
        }
        Ok(Arrived { packet, enclosure, ip: self.ip, identification, bytes: bytes.length() })
    }

    /// Checks the ICRC of the packet that was just taken, and returns its IPv4 identification.
    #[inline(never)]
    fn verify<P: Platform>(&self, all: &[u8], length: usize) -> Option<u16> {
        let end = all.len() - self.rest.length();
        icrc::verify(P::crc32, self.flow, (self.taken - 1) as u16, all.get(end - length..end)?)
    }

    /// Splits off the address header, if there is one. Only another instance on this machine may
    /// speak for addresses that it did not send from.
    #[inline(always)]
    fn open(&self, bytes: Span<'a>) -> (Option<Span<'a>>, Span<'a>) {
        if bytes.read(0) == Ok(AddressHeader::MARK) && self.flow.source.is_loopback() {
            let (header, packet) = bytes.split_at(AddressHeader::BYTES);
            return (Some(header), packet);
        }
        (None, bytes)
    }
}

impl Arrived<'_> {
    /// Where a datagram comes from and goes to. It is for a group exactly if it names the groups'
    /// queue pair.
    pub(crate) fn addresses(&self, flow: &Flow) -> Result<AddressHeader, Counter> {
        let Flow { source, destination, .. } = *flow;
        let addresses = self
            .enclosure
            .map_or(Some(AddressHeader { source, destination, ip: self.ip }), AddressHeader::parse);
        let addresses = addresses.ok_or(Counter::Malformed)?;
        let is_for_group = self.packet.headers.destination_qp == MULTICAST_QP;
        if is_for_group == addresses.destination.is_multicast() {
            Ok(addresses)
        } else {
            Err(Counter::Misdirected)
        }
    }
}
