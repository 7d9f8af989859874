//! The attributes of a queue pair, and changes to them.

use std::net::IpAddr;

use winverbs_abi::{self as abi, Access, QpKind, QpMask, QpState};

use crate::IpHeader;

/// A transition of a queue pair, for programs that connect without the connection manager.
///
/// | To | Datagrams need | A connection needs | A reliable one also needs |
/// |---|---|---|---|
/// | `Init` | `port`, `pkey_index`, `qkey` | `port`, `pkey_index`, `access` | |
/// | `ReadyToReceive` | | `path`, `mtu`, `peer_qp`, `receive_psn` | `responder_resources`, `rnr_timer` |
/// | `ReadyToSend` | `send_psn` | `send_psn` | `initiator_depth`, `ack_timeout`, `retry_count`, `rnr_retry_count` |
///
/// `SendDrained`, `Error` and `Reset` need nothing, nor does a return to `ReadyToSend`. Once it has
/// drained, a queue pair takes new values for all but its path, peer and sequence numbers.
///
/// ```
/// # use winverbs::*;
/// # let device = Provider::open()?.devices()?.remove(0);
/// # let qp = device.create_pd()?.create_qp(&QpConfig::new(&device.create_cq(16)?))?;
/// qp.modify(&QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::REMOTE_WRITE))?;
/// # Ok::<_, Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct QpChange {
    pub(super) state: Option<QpState>,
    pub(super) mask: QpMask,
    pub(super) attributes: abi::QpAttributes,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty => $bit:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.attributes.$name = $name;
            self.with(QpMask::$bit)
        }
    )*};
}

impl QpChange {
    /// A transition to `state`, with no attributes yet.
    pub fn to(state: QpState) -> Self {
        let attributes = abi::QpAttributes { state: state as u8, ..<_>::default() };
        Self { state: Some(state), mask: QpMask::STATE, attributes }
    }

    /// A change that leaves the state as it is.
    pub fn same_state() -> Self {
        Self { state: None, mask: QpMask::empty(), attributes: abi::QpAttributes::default() }
    }

    /// The values that it gives, with zeros for the others.
    pub fn attributes(&self) -> QpAttributes {
        QpAttributes::new(&self.attributes)
    }

    /// Which attributes it gives, with the bits of `ibv_qp_attr_mask`.
    pub fn mask(&self) -> u32 {
        self.mask.bits()
    }

    /// Has a transition to `ReadyToSend` fail unless it starts from `state`.
    pub fn expect_state(mut self, state: QpState) -> Self {
        self.attributes.expected_state = state as u8;
        self.with(QpMask::EXPECTED_STATE)
    }

    /// Has a transition to `SendDrained` raise [an event](crate::QpEvents::SEND_DRAINED).
    pub fn notify_when_drained(mut self, notify: bool) -> Self {
        self.attributes.notify_when_drained = notify.into();
        self.with(QpMask::NOTIFY_WHEN_DRAINED)
    }

    /// The transition from the state before, with the attributes that it needs.
    pub(crate) fn step_to(state: QpState, attributes: abi::QpAttributes) -> Option<Self> {
        let from = match state {
            QpState::Init => QpState::Reset,
            QpState::ReadyToReceive => QpState::Init,
            QpState::ReadyToSend => QpState::ReadyToReceive,
            _ => return None,
        };
        let (required, optional) = QpMask::for_transition(from, state)?;
        let mask = required | optional & (QpMask::STATE | QpMask::ACCESS);
        Some(Self {
            state: Some(state),
            mask,
            attributes: abi::QpAttributes { state: state as u8, ..attributes },
        })
    }

    /// What the peer may do to memory through this queue pair.
    pub fn access(mut self, access: Access) -> Self {
        self.attributes.access = access.bits();
        self.with(QpMask::ACCESS)
    }

    /// The local address by its index in the GID table, and the peer's address.
    pub fn path(mut self, gid_index: u16, peer: IpAddr) -> Self {
        (self.attributes.gid_index, self.attributes.peer_gid) = (gid_index, peer.into());
        self.with(QpMask::PATH)
    }

    /// The [peer's LID](crate::AddressPath::lid()) on InfiniBand. It is part of the [path](Self::path), so
    /// give both.
    pub fn lid(mut self, lid: u16, service_level: u8) -> Self {
        (self.attributes.peer_lid, self.attributes.service_level) = (lid, service_level);
        self
    }

    /// The traffic class, hop limit and flow label. They are part of the [path](Self::path), so give both.
    pub fn ip_header(mut self, IpHeader(ip): IpHeader) -> Self {
        self.attributes.ip = ip;
        self
    }

    setters! {
        /// The device's port, from 1.
        port: u8 => PORT;
        /// The entry of the partition table.
        pkey_index: u16 => PKEY_INDEX;
        /// What a datagram must carry to be received. One with the top bit set needs privilege.
        qkey: u32 => QKEY;
        /// The payload of a full packet: 256, 512, 1024, 2048 or 4096 bytes, the same at both ends.
        mtu: u16 => MTU;
        /// The peer's queue pair number.
        peer_qp: u32 => PEER_QP;
        /// The peer's first packet sequence number, in 24 bits.
        receive_psn: u32 => RECEIVE_PSN;
        /// Our first packet sequence number, in 24 bits.
        send_psn: u32 => SEND_PSN;
        /// Reads and atomics that the peer may have in flight.
        responder_resources: u8 => RESPONDER_RESOURCES;
        /// Reads and atomics that we may have in flight; no more than the peer's responder resources.
        initiator_depth: u8 => INITIATOR_DEPTH;
        /// How long the peer waits when no receive is posted: from 1 (0.01 ms) by about √2 a step
        /// to 31 (492 ms); 0 is 655 ms.
        rnr_timer: u8 => RNR_TIMER;
        /// The wait for an acknowledgement: 4.096 µs × 2 to this power, but at least 100 ms.
        /// 0 waits for ever.
        ack_timeout: u8 => ACK_TIMEOUT;
        /// Timeouts in a row that are survived, up to 7.
        retry_count: u8 => RETRY_COUNT;
        /// Retries while the peer has no receive posted, up to 6; 7 retries for ever.
        rnr_retry_count: u8 => RNR_RETRY_COUNT;
    }

    fn with(self, bit: QpMask) -> Self {
        Self { mask: self.mask | bit, ..self }
    }

    /// Names the attributes that are missing or unexpected in a transition.
    pub(super) fn mistakes(&self, kind: QpKind, from: QpState, to: QpState) -> Option<String> {
        let (required, optional) = QpMask::for_kind(kind, from, to)?;
        let wrong = match required - self.mask {
            missing if !missing.is_empty() => missing,
            _ => self.mask - required - optional,
        };
        let names: Vec<_> = wrong.iter_names().map(|(name, _)| name.to_lowercase()).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }
}

/// A queue pair's attributes. [`QpChange`] explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "documented once, on `QpChange`")]
pub struct QpAttributes {
    pub state: QpState,
    pub port: u8,
    pub pkey_index: u16,
    pub access: Access,
    pub gid_index: u16,
    pub peer: IpAddr,
    pub ip_header: IpHeader,
    pub lid: u16,
    pub service_level: u8,
    pub mtu: u16,
    pub peer_qp: u32,
    /// The next that is expected.
    pub receive_psn: u32,
    /// The next that has never been sent.
    pub send_psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub rnr_timer: u8,
    pub ack_timeout: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub qkey: u32,
    /// Sends that began before `SendDrained` are still in progress.
    pub is_draining: bool,
}

impl QpAttributes {
    pub(super) fn new(raw: &abi::QpAttributes) -> Self {
        Self {
            state: QpState::from_code(raw.state).unwrap_or(QpState::Error),
            port: raw.port,
            pkey_index: raw.pkey_index,
            access: Access::from_bits_retain(raw.access),
            gid_index: raw.gid_index,
            peer: raw.peer_gid.address(),
            ip_header: IpHeader(raw.ip),
            lid: raw.peer_lid,
            service_level: raw.service_level,
            mtu: raw.mtu,
            peer_qp: raw.peer_qp,
            receive_psn: raw.receive_psn,
            send_psn: raw.send_psn,
            responder_resources: raw.responder_resources,
            initiator_depth: raw.initiator_depth,
            rnr_timer: raw.rnr_timer,
            ack_timeout: raw.ack_timeout,
            retry_count: raw.retry_count,
            rnr_retry_count: raw.rnr_retry_count,
            qkey: raw.qkey,
            is_draining: raw.is_draining != 0,
        }
    }
}
