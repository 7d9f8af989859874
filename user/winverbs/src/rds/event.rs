use std::net::SocketAddr;

use winverbs_abi::{RdsEvent, RdsEventKind};

use super::{Cookie, TransferStatus};

/// What a socket receives. Notifications come first, then cleared ports, then messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A message, of which as much as fits is in the buffer.
    Message(Received),
    /// A transfer has ended.
    Notification(Notification),
    /// Ports that have refused a send take messages again. It comes only with
    /// [`monitor_congestion`](super::Options::monitor_congestion).
    Uncongested(Ports),
}

/// A message that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The socket that sent it. The answer to a ping is from port 0.
    pub source: SocketAddr,
    /// Of the whole message. If the buffer was shorter, the rest is cut off.
    pub length: usize,
    /// Memory that the sender lends.
    pub cookie: Option<Cookie>,
}

/// The end of a [`Transfer`](super::Transfer). The transfer touches its memory no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The one that the transfer was given.
    pub token: u64,
    /// What success means depends on [`NotifyWhen`](super::NotifyWhen).
    pub status: TransferStatus,
}

/// Ports of any peer, known only modulo 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports(u64);

impl Ports {
    /// Whether this port may be one of them.
    pub fn may_contain(self, port: u16) -> bool {
        self.0 >> (port % 64) & 1 != 0
    }
}

impl Event {
    pub(super) fn from_abi(event: &RdsEvent) -> Option<Self> {
        Some(match RdsEventKind::from_code(event.kind)? {
            RdsEventKind::Message => Self::Message(Received {
                source: event.source.into(),
                length: event.length as usize,
                cookie: (event.value != 0).then_some(Cookie(event.value)),
            }),
            RdsEventKind::Notification => Self::Notification(Notification {
                token: event.value,
                status: TransferStatus::from_code(event.status).unwrap_or(TransferStatus::Other),
            }),
            RdsEventKind::Uncongested => Self::Uncongested(Ports(event.value)),
            _ => return None,
        })
    }
}
