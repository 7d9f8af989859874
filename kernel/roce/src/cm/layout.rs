//! The bytes of the CM's messages, from chapter 12 and annex A11 of the specification.
//!
//! A field whose name joins several holds them as bit fields, highest first.

use winverbs_abi::limits::{ANSWER_DATA, LOOKUP_DATA, REJECT_DATA, REPLY_DATA, REQUEST_DATA};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) const BODY_BYTES: usize = 224;
const LOOKUP_BODY_BYTES: usize = 228;

macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident = $bytes:expr => {
        $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(super) struct $name { $($(#[$field_meta])* pub(super) $field: $type,)* }
        const _: () = assert!(size_of::<$name>() == $bytes);
    )*};
}

layouts! {
    /// The common header, and the two identifiers with which every CM message begins.
    Datagram = 256 => {
        /// Base version, class, class version and method.
        kind: [u8; 4],
        status: U16,
        class_specific: U16,
        transaction: U64,
        attribute: U16,
        reserved: U16,
        attribute_modifier: U32,
        sender: U32,
        recipient: U32,
        body: [u8; BODY_BYTES],
    }

    Request = BODY_BYTES => {
        service_id: U64,
        guid: U64,
        reserved: U32,
        qkey: U32,
        qp_resources: U32,
        eec_depth: U32,
        remote_eec: [u8; 3],
        /// 5, 2 and 1 bits.
        timeout_transport_flow: u8,
        /// 24, 5 and 3 bits.
        psn_timeout_retries: U32,
        pkey: U16,
        /// 4, 1 and 3 bits.
        mtu_rdc_rnr: u8,
        /// 4, 1 and 3 bits.
        retries_srq_extended: u8,
        primary: Path,
        alternate: Path,
        ip_header_version: u8,
        ip_version: u8,
        source_port: U16,
        source_ip: [u8; 16],
        destination_ip: [u8; 16],
        data: [u8; REQUEST_DATA],
    }

    Path = 44 => {
        local_lid: U16,
        remote_lid: U16,
        local_gid: [u8; 16],
        remote_gid: [u8; 16],
        flow_label_rate: U32,
        traffic_class: u8,
        hop_limit: u8,
        service_level: u8,
        /// In the top 5 bits.
        ack_timeout: u8,
    }

    Receipt = BODY_BYTES => {
        /// In the top 2 bits.
        answering: u8,
        /// In the top 5 bits.
        service_timeout: u8,
        data: [u8; 222],
    }

    Reject = BODY_BYTES => {
        /// In the top 2 bits.
        answering: u8,
        /// In the top 7 bits.
        detail_length: u8,
        reason: U16,
        detail: [u8; 72],
        data: [u8; REJECT_DATA],
    }

    Reply = BODY_BYTES => {
        qkey: U32,
        /// In the top 24 bits, as are the next two.
        qp: U32,
        eec: U32,
        psn: U32,
        responder_resources: u8,
        initiator_depth: u8,
        /// 5, 2 and 1 bits.
        delay_failover_flow: u8,
        /// 3 and 1 bits.
        rnr_srq: u8,
        guid: U64,
        data: [u8; REPLY_DATA],
    }

    DisconnectRequest = BODY_BYTES => {
        /// In the top 24 bits.
        recipient_qp: U32,
        data: [u8; 220],
    }

    /// The common header, and the one identifier with which a lookup's messages begin.
    LookupDatagram = 256 => {
        kind: [u8; 4],
        status: U16,
        class_specific: U16,
        transaction: U64,
        attribute: U16,
        reserved: U16,
        attribute_modifier: U32,
        asker: U32,
        body: [u8; LOOKUP_BODY_BYTES],
    }

    Question = LOOKUP_BODY_BYTES => {
        pkey: U16,
        reserved: U16,
        service_id: U64,
        ip_header_version: u8,
        ip_version: u8,
        source_port: U16,
        source_ip: [u8; 16],
        destination_ip: [u8; 16],
        data: [u8; LOOKUP_DATA],
    }

    Answer = LOOKUP_BODY_BYTES => {
        status: u8,
        detail_length: u8,
        reserved: U16,
        /// In the top 24 bits.
        qp: U32,
        service_id: U64,
        qkey: U32,
        detail: [u8; 72],
        data: [u8; ANSWER_DATA],
    }
}
