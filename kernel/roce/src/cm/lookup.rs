//! Finding a datagram service's queue pair: SIDR_REQ and SIDR_REP.

use core::net::{IpAddr, Ipv6Addr};

use winverbs_abi::limits::LOOKUP_DATA;
use zerocopy::{FromBytes, FromZeros, transmute, transmute_mut, transmute_ref};

use super::Mad;
use super::layout::{self, LookupDatagram};
use super::message::{CM_SEND, copy_start, ip_header_form, parse_service, service_id};
use crate::wire::WireError;

const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// The port space of datagram services, `RDMA_PS_UDP`.
pub const DATAGRAM_SPACE: u8 = 0x11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupMessage<'a> {
    pub transaction: u64,
    /// The asking side's identifier, in both directions.
    pub asker: u32,
    /// The port space and port, if the service is one that IP addresses name.
    pub service: Option<(u8, u16)>,
    pub body: LookupBody<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupBody<'a> {
    Question(Question),
    Answer(Answer<'a>),
}

/// Owns its data, because it may wait in a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    pub source: IpAddr,
    pub source_port: u16,
    pub destination: IpAddr,
    pub pkey: u16,
    pub data: [u8; LOOKUP_DATA],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer<'a> {
    pub status: u8,
    pub qp: u32,
    pub qkey: u32,
    pub data: &'a [u8],
}

impl<'a> Answer<'a> {
    pub const FOUND: u8 = 0;
    pub const NO_SERVICE: u8 = 1;
    pub const REJECTED: u8 = 2;

    pub const fn refusal(status: u8, data: &'a [u8]) -> Self {
        Self { status, qp: 0, qkey: 0, data }
    }
}

impl<'a> LookupMessage<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, WireError> {
        let datagram = LookupDatagram::ref_from_bytes(bytes).map_err(|_| WireError::Length)?;
        if datagram.kind != CM_SEND {
            return Err(WireError::Version);
        }
        let (service, body) = match datagram.attribute.get() {
            SIDR_REQ => {
                let wire: &layout::Question = transmute_ref!(&datagram.body);
                let service = parse_service(wire.service_id.get());
                let service = service.filter(|_| wire.ip_header_version == 0);
                (service, LookupBody::Question(Question::parse(wire)))
            }
            SIDR_REP => {
                let wire: &layout::Answer = transmute_ref!(&datagram.body);
                let (status, qp, qkey) = (wire.status, wire.qp.get() >> 8, wire.qkey.get());
                let answer = Answer { status, qp, qkey, data: &wire.data };
                (parse_service(wire.service_id.get()), LookupBody::Answer(answer))
            }
            _ => return Err(WireError::Opcode),
        };
        let (transaction, asker) = (datagram.transaction.get(), datagram.asker.get());
        Ok(Self { transaction, asker, service, body })
    }

    pub fn answer<'b>(&self, answer: Answer<'b>) -> LookupMessage<'b> {
        let Self { transaction, asker, service, .. } = *self;
        LookupMessage { transaction, asker, service, body: LookupBody::Answer(answer) }
    }

    /// Private data beyond its field is cut off.
    pub fn encode(&self) -> Mad {
        let mut datagram = LookupDatagram::new_zeroed();
        datagram.kind = CM_SEND;
        datagram.transaction.set(self.transaction);
        datagram.asker.set(self.asker);
        let service = self.service.map_or(0, service_id);
        match &self.body {
            LookupBody::Question(question) => {
                datagram.attribute.set(SIDR_REQ);
                let wire: &mut layout::Question = transmute_mut!(&mut datagram.body);
                wire.service_id.set(service);
                question.emit(wire);
            }
            LookupBody::Answer(answer) => {
                datagram.attribute.set(SIDR_REP);
                let wire: &mut layout::Answer = transmute_mut!(&mut datagram.body);
                wire.service_id.set(service);
                wire.status = answer.status;
                wire.qp.set(answer.qp << 8);
                wire.qkey.set(answer.qkey);
                copy_start(&mut wire.data, answer.data);
            }
        }
        transmute!(datagram)
    }
}

impl Question {
    fn parse(wire: &layout::Question) -> Self {
        let address = |bytes: [u8; 16]| match (wire.ip_version >> 4, bytes) {
            (4, [.., a, b, c, d]) => IpAddr::from([a, b, c, d]),
            _ => Ipv6Addr::from(bytes).to_canonical(),
        };
        Self {
            source: address(wire.source_ip),
            source_port: wire.source_port.get(),
            destination: address(wire.destination_ip),
            pkey: wire.pkey.get(),
            data: wire.data,
        }
    }

    fn emit(&self, wire: &mut layout::Question) {
        wire.pkey.set(self.pkey);
        wire.ip_version = if self.source.is_ipv4() { 4 << 4 } else { 6 << 4 };
        wire.source_port.set(self.source_port);
        wire.source_ip = ip_header_form(self.source);
        wire.destination_ip = ip_header_form(self.destination);
        wire.data = self.data;
    }
}
