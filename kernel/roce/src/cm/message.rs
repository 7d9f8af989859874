//! The CM's messages as meaning.

use core::mem::offset_of;
use core::net::IpAddr;

use winverbs_abi::Gid;
use winverbs_abi::limits::REQUEST_DATA;
use zerocopy::{FromBytes, FromZeros, transmute, transmute_mut, transmute_ref};

use super::layout::{self, BODY_BYTES, Datagram};
use crate::wire::{USUAL_HOP_LIMIT, WireError};
use crate::{Mtu, Psn};

/// A management datagram.
pub type Mad = [u8; size_of::<Datagram>()];

/// About 4.3 s, as on Linux.
pub(super) const RESPONSE_TIMEOUT: u8 = 20;
pub(super) const MAX_RETRIES: u8 = 15;

/// Base version 1, the CM's class, class version 2, the method "send".
pub(super) const CM_SEND: [u8; 4] = [1, 7, 2, 3];
/// Goes in a field of the common header that the CM does not use, and that other stacks ignore.
const WINVERBS_MARK: u16 = u16::from_be_bytes(*b"WV");
const IP_SERVICE_PREFIX: u64 = 1;
const PERMISSIVE_LID: u16 = 0xFFFF;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub transaction: u64,
    /// Communication identifiers. A sender that has not heard from the recipient gives 0.
    pub sender: u32,
    pub recipient: u32,
    pub body: Body<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    Request(Request),
    /// An MRA: the message has arrived, and its answer may take this long.
    Receipt {
        answering: Answering,
        timeout: u8,
    },
    Reject(Reject<'a>),
    Reply(Reply<'a>),
    ReadyToUse,
    DisconnectRequest {
        recipient_qp: u32,
    },
    DisconnectReply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answering {
    Request = 0,
    Reply = 1,
    Other = 2,
}

/// What each side tells the other about its queue pair, from the sender's point of view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub guid: u64,
    pub qp: u32,
    /// What the sender expects to receive first.
    pub psn: Psn,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    /// For the recipient's requests.
    pub rnr_retry_count: u8,
}

/// Owns its data, because it may wait in a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The port space and port, if the service is one that IP addresses name.
    pub service: Option<(u8, u16)>,
    pub is_reliable: bool,
    pub source: IpAddr,
    pub source_port: u16,
    pub destination: IpAddr,
    pub pkey: u16,
    pub mtu: Mtu,
    pub ack_timeout: u8,
    pub retry_count: u8,
    /// For the packets of both ends.
    pub traffic_class: u8,
    pub flow_label: u32,
    pub offer: Offer,
    pub data: [u8; REQUEST_DATA],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply<'a> {
    pub offer: Offer,
    pub data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reject<'a> {
    pub answering: Answering,
    pub reason: u16,
    /// The specification's additional information for the reason.
    pub detail: &'a [u8],
    pub data: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, WireError> {
        let datagram = Datagram::ref_from_bytes(bytes).map_err(|_| WireError::Length)?;
        if datagram.kind != CM_SEND {
            return Err(WireError::Version);
        }
        let bytes = &datagram.body;
        let body = match datagram.attribute.get() {
            REQ => Body::Request(Request::parse(transmute_ref!(bytes))?),
            MRA => {
                let receipt: &layout::Receipt = transmute_ref!(bytes);
                let answering = Answering::parse(receipt.answering);
                Body::Receipt { answering, timeout: receipt.service_timeout >> 3 }
            }
            REJ => Body::Reject(Reject::parse(transmute_ref!(bytes))),
            REP => Body::Reply(Reply::parse(transmute_ref!(bytes))),
            RTU => Body::ReadyToUse,
            DREQ => {
                let request: &layout::DisconnectRequest = transmute_ref!(bytes);
                Body::DisconnectRequest { recipient_qp: request.recipient_qp.get() >> 8 }
            }
            DREP => Body::DisconnectReply,
            _ => return Err(WireError::Opcode),
        };
        let (sender, recipient) = (datagram.sender.get(), datagram.recipient.get());
        Ok(Self { transaction: datagram.transaction.get(), sender, recipient, body })
    }

    /// The sender's identifier, from as much of a message as an ICMP error quotes.
    pub fn sender_of(start: &[u8]) -> Option<u32> {
        let sender = start.get(offset_of!(Datagram, sender)..)?;
        sender.first_chunk().map(|bytes| u32::from_be_bytes(*bytes))
    }

    /// Whether these are the bytes of a request or a reply whose sender has a shared receive queue.
    pub fn declares_shared_receives(bytes: &[u8]) -> bool {
        let bit = shared_receives_bit(bytes);
        bit.is_some_and(|(index, mask)| bytes.get(index).is_some_and(|byte| byte & mask != 0))
    }

    pub fn is_from_winverbs(bytes: &[u8]) -> bool {
        Datagram::ref_from_bytes(bytes).is_ok_and(|it| it.class_specific.get() == WINVERBS_MARK)
    }

    /// An answer from a side that keeps no state for the connection.
    pub fn answer<'b>(&self, body: Body<'b>) -> Message<'b> {
        let is_request = matches!(self.body, Body::Request(_));
        let sender = if is_request { 0 } else { self.recipient };
        Message { transaction: self.transaction, sender, recipient: self.sender, body }
    }

    /// Private data beyond its field is cut off.
    pub fn encode(&self) -> Mad {
        let mut datagram = Datagram::new_zeroed();
        datagram.kind = CM_SEND;
        datagram.class_specific.set(WINVERBS_MARK);
        datagram.transaction.set(self.transaction);
        datagram.sender.set(self.sender);
        datagram.recipient.set(self.recipient);
        let attribute = self.body.emit(&mut datagram.body);
        datagram.attribute.set(attribute);
        transmute!(datagram)
    }
}

impl Body<'_> {
    /// An MRA that asks for about 69 s, as Linux's does.
    pub const fn receipt(answering: Answering) -> Self {
        Self::Receipt { answering, timeout: 24 }
    }

    pub const fn reject(answering: Answering, reason: u16) -> Self {
        Self::Reject(Reject::new(answering, reason))
    }

    fn emit(&self, bytes: &mut [u8; BODY_BYTES]) -> u16 {
        match self {
            Self::Request(request) => {
                request.emit(transmute_mut!(bytes));
                REQ
            }
            Self::Receipt { answering, timeout } => {
                let receipt: &mut layout::Receipt = transmute_mut!(bytes);
                receipt.answering = (*answering as u8) << 6;
                receipt.service_timeout = timeout << 3;
                MRA
            }
            Self::Reject(reject) => {
                reject.emit(transmute_mut!(bytes));
                REJ
            }
            Self::Reply(reply) => {
                reply.emit(transmute_mut!(bytes));
                REP
            }
            Self::ReadyToUse => RTU,
            Self::DisconnectRequest { recipient_qp } => {
                let request: &mut layout::DisconnectRequest = transmute_mut!(bytes);
                request.recipient_qp.set(recipient_qp << 8);
                DREQ
            }
            Self::DisconnectReply => DREP,
        }
    }
}

impl Answering {
    fn parse(byte: u8) -> Self {
        match byte >> 6 {
            0 => Self::Request,
            1 => Self::Reply,
            _ => Self::Other,
        }
    }
}

impl Request {
    /// The addresses come from the path's GIDs, which the IP header only repeats on RoCE.
    fn parse(wire: &layout::Request) -> Result<Self, WireError> {
        Ok(Self {
            service: parse_service(wire.service_id.get()).filter(|_| wire.ip_header_version == 0),
            is_reliable: wire.timeout_transport_flow & 6 == 0 && wire.retries_srq_extended & 7 == 0,
            source: Gid { bytes: wire.primary.local_gid }.address(),
            source_port: wire.source_port.get(),
            destination: Gid { bytes: wire.primary.remote_gid }.address(),
            pkey: wire.pkey.get(),
            mtu: Mtu::from_code(wire.mtu_rdc_rnr >> 4).ok_or(WireError::Value)?,
            ack_timeout: wire.primary.ack_timeout >> 3,
            retry_count: wire.psn_timeout_retries.get() as u8 & 7,
            traffic_class: wire.primary.traffic_class,
            flow_label: wire.primary.flow_label_rate.get() >> 12,
            offer: Offer {
                guid: wire.guid.get(),
                qp: wire.qp_resources.get() >> 8,
                psn: Psn::new(wire.psn_timeout_retries.get() >> 8),
                responder_resources: wire.qp_resources.get() as u8,
                initiator_depth: wire.eec_depth.get() as u8,
                rnr_retry_count: wire.mtu_rdc_rnr & 7,
            },
            data: wire.data,
        })
    }

    fn emit(&self, wire: &mut layout::Request) {
        const RATE_10_GBPS: u32 = 3;
        let offer = &self.offer;
        wire.service_id.set(self.service.map_or(0, service_id));
        wire.guid.set(offer.guid);
        wire.qp_resources.set(offer.qp << 8 | u32::from(offer.responder_resources));
        wire.eec_depth.set(offer.initiator_depth.into());
        wire.timeout_transport_flow = RESPONSE_TIMEOUT << 3 | u8::from(!self.is_reliable) << 1;
        let timeout_retries = RESPONSE_TIMEOUT << 3 | self.retry_count & 7;
        wire.psn_timeout_retries.set(offer.psn.value() << 8 | u32::from(timeout_retries));
        wire.pkey.set(self.pkey);
        wire.mtu_rdc_rnr = self.mtu.code() << 4 | offer.rnr_retry_count & 7;
        wire.retries_srq_extended = MAX_RETRIES << 4;
        let path = &mut wire.primary;
        path.local_lid.set(PERMISSIVE_LID);
        path.remote_lid.set(PERMISSIVE_LID);
        path.local_gid = Gid::from(self.source).bytes;
        path.remote_gid = Gid::from(self.destination).bytes;
        path.flow_label_rate.set(self.flow_label << 12 | RATE_10_GBPS);
        (path.traffic_class, path.hop_limit) = (self.traffic_class, USUAL_HOP_LIMIT);
        path.ack_timeout = self.ack_timeout << 3;
        wire.ip_version = if self.source.is_ipv4() { 4 << 4 } else { 6 << 4 };
        wire.source_port.set(self.source_port);
        wire.source_ip = ip_header_form(self.source);
        wire.destination_ip = ip_header_form(self.destination);
        wire.data = self.data;
    }
}

pub(super) fn service_id((space, port): (u8, u16)) -> u64 {
    IP_SERVICE_PREFIX << 24 | u64::from(space) << 16 | u64::from(port)
}

pub(super) fn parse_service(id: u64) -> Option<(u8, u16)> {
    (id >> 24 == IP_SERVICE_PREFIX).then_some(((id >> 16) as u8, id as u16))
}

/// The place in a request or a reply of the bit for a shared receive queue, and its mask.
pub(super) fn shared_receives_bit(mad: &[u8]) -> Option<(usize, u8)> {
    let (offset, mask) = match Datagram::ref_from_bytes(mad).ok()?.attribute.get() {
        REQ => (offset_of!(layout::Request, retries_srq_extended), 0x08),
        REP => (offset_of!(layout::Reply, rnr_srq), 0x10),
        _ => return None,
    };
    Some((offset_of!(Datagram, body) + offset, mask))
}

/// Unlike a GID, this has only zeros before an IPv4 address.
pub(super) fn ip_header_form(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl<'a> Reply<'a> {
    fn parse(wire: &'a layout::Reply) -> Self {
        let offer = Offer {
            guid: wire.guid.get(),
            qp: wire.qp.get() >> 8,
            psn: Psn::new(wire.psn.get() >> 8),
            responder_resources: wire.responder_resources,
            initiator_depth: wire.initiator_depth,
            rnr_retry_count: wire.rnr_srq >> 5,
        };
        Self { offer, data: &wire.data }
    }

    fn emit(&self, wire: &mut layout::Reply) {
        /// About 134 ms, as Soft-RoCE declares.
        const TARGET_ACK_DELAY: u8 = 15;
        wire.qp.set(self.offer.qp << 8);
        wire.psn.set(self.offer.psn.value() << 8);
        wire.responder_resources = self.offer.responder_resources;
        wire.initiator_depth = self.offer.initiator_depth;
        wire.delay_failover_flow = TARGET_ACK_DELAY << 3;
        wire.rnr_srq = self.offer.rnr_retry_count << 5;
        wire.guid.set(self.offer.guid);
        copy_start(&mut wire.data, self.data);
    }
}

impl<'a> Reject<'a> {
    pub const fn new(answering: Answering, reason: u16) -> Self {
        Self { answering, reason, detail: &[], data: &[] }
    }

    fn parse(wire: &'a layout::Reject) -> Self {
        Self {
            answering: Answering::parse(wire.answering),
            reason: wire.reason.get(),
            detail: wire.detail.get(..usize::from(wire.detail_length >> 1)).unwrap_or(&wire.detail),
            data: &wire.data,
        }
    }

    fn emit(&self, wire: &mut layout::Reject) {
        wire.answering = (self.answering as u8) << 6;
        wire.detail_length = (self.detail.len().min(wire.detail.len()) as u8) << 1;
        wire.reason.set(self.reason);
        copy_start(&mut wire.detail, self.detail);
        copy_start(&mut wire.data, self.data);
    }
}

pub(super) fn copy_start(field: &mut [u8], data: &[u8]) {
    field.iter_mut().zip(data).for_each(|(to, from)| *to = *from);
}
