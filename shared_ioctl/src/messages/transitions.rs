//! The specification's rules for changing a queue pair.

use super::{QpKind, QpState};

bitflags::bitflags! {
    /// Names fields of [`QpAttributes`](crate::QpAttributes), with the bits of `ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct QpMask: u32 {
        const STATE = 1;
        const EXPECTED_STATE = 1 << 1;
        const NOTIFY_WHEN_DRAINED = 1 << 2;
        const ACCESS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        /// `peer_gid` and `gid_index`.
        const PATH = 1 << 7;
        const MTU = 1 << 8;
        const ACK_TIMEOUT = 1 << 9;
        const RETRY_COUNT = 1 << 10;
        const RNR_RETRY_COUNT = 1 << 11;
        const RECEIVE_PSN = 1 << 12;
        const INITIATOR_DEPTH = 1 << 13;
        const RNR_TIMER = 1 << 15;
        const SEND_PSN = 1 << 16;
        const RESPONDER_RESOURCES = 1 << 17;
        const PEER_QP = 1 << 20;
    }
}

impl QpMask {
    /// [`for_kind`](Self::for_kind), for a reliable connection.
    pub fn for_transition(from: QpState, to: QpState) -> Option<(Self, Self)> {
        Self::for_kind(QpKind::Reliable, from, to)
    }

    /// The attributes that a transition requires, and those that it also takes; `None` if the
    /// specification does not allow the transition.
    pub fn for_kind(kind: QpKind, from: QpState, to: QpState) -> Option<(Self, Self)> {
        use QpState::{Error, Init, ReadyToReceive, ReadyToSend, Reset, SendDrained, SendError};
        let identity = Self::PKEY_INDEX | Self::PORT | Self::ACCESS | Self::QKEY;
        let peer = Self::PATH | Self::MTU | Self::PEER_QP | Self::RECEIVE_PSN;
        let responding = Self::RESPONDER_RESOURCES | Self::RNR_TIMER;
        let requesting =
            Self::ACK_TIMEOUT | Self::RETRY_COUNT | Self::RNR_RETRY_COUNT | Self::INITIATOR_DEPTH;
        let running = Self::EXPECTED_STATE | Self::ACCESS | Self::QKEY | Self::RNR_TIMER;
        let (required, optional) = match (from, to) {
            (Reset, Error) => return None,
            (_, Reset | Error) => (Self::empty(), Self::empty()),
            (Reset, Init) => (identity, Self::empty()),
            (Init, Init) => (Self::empty(), identity),
            (Init, ReadyToReceive) => (peer | responding, identity - Self::PORT),
            (ReadyToReceive, ReadyToSend) => (Self::SEND_PSN | requesting, running),
            (ReadyToSend | SendDrained | SendError, ReadyToSend) => (Self::empty(), running),
            (ReadyToSend, SendDrained) => (Self::empty(), Self::NOTIFY_WHEN_DRAINED),
            (SendDrained, SendDrained) => (Self::empty(), identity | requesting | responding),
            _ => return None,
        };
        let meaningless = match kind {
            QpKind::Reliable => Self::QKEY,
            QpKind::Unreliable => Self::QKEY | requesting | responding,
            QpKind::Datagram => Self::ACCESS | peer | requesting | responding,
        };
        Some((required - meaningless, (optional - meaningless) | Self::STATE))
    }
}
