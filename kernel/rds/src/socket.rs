//! One socket: what waits to be received, and the account of what it has sent.

use alloc::collections::VecDeque;

use core::net::IpAddr;

use winverbs_abi::{RdsNotifyWhen, RdsReady, RdsTransferStatus, Status, limits};
use winverbs_framework::{Shared, heap};

use crate::Buffer;
use crate::list::List;
use crate::quota::Charge;

/// Never names a later socket on the same port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketId {
    pub port: u16,
    pub(crate) serial: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub send_buffer: usize,
    pub receive_buffer: usize,
    pub notify_when: RdsNotifyWhen,
    pub report_failures: bool,
    pub monitor_congestion: bool,
}

/// A message that has arrived.
pub struct Incoming {
    pub source: (IpAddr, u16),
    pub cookie: Option<u64>,
    pub payload: Buffer,
    /// To the peer and to the driver.
    pub(crate) _charges: [Charge; 2],
}

impl Incoming {
    pub(crate) const fn cost(length: usize) -> usize {
        length + limits::RDS_MESSAGE_OVERHEAD
    }
}

/// In the order in which they are received.
pub enum Event {
    Notification {
        token: u64,
        status: RdsTransferStatus,
    },
    /// Has the bit `port % 64` of each port.
    Uncongested {
        mask: u64,
    },
    Message(Shared<Incoming>),
}

pub(crate) struct Socket {
    pub(crate) id: SocketId,
    pub(crate) options: Options,
    messages: List<Shared<Incoming>>,
    pub(crate) receive_bytes: usize,
    /// It has room for those that are owed.
    notifications: VecDeque<(u64, RdsTransferStatus)>,
    notifications_owed: usize,
    pub(crate) send_bytes: usize,
    send_messages: usize,
    /// Counts those that have left the send buffer to wait for a congested port, too.
    unacknowledged: usize,
    /// Masks of the ports that have refused a send, and of those among them that have cleared.
    pub(crate) refused_by: u64,
    cleared: u64,
    /// [`RdsReady`] bits: what somebody waits for, and what they are to be woken for.
    pub(crate) awaited: u8,
    pub(crate) woken: u8,
    _charge: Charge,
}

impl Options {
    pub(crate) fn check(&self) -> Result<(), Status> {
        let sizes = [self.send_buffer, self.receive_buffer];
        let fit = sizes.iter().all(|size| (1..=limits::RDS_BUFFER_BYTES).contains(size));
        if fit { Ok(()) } else { Err(Status::RDS_BUFFER_LIMIT) }
    }
}

impl Socket {
    pub(crate) fn new(id: SocketId, options: Options, charge: Charge) -> Self {
        Self {
            id,
            options,
            messages: List::new(),
            receive_bytes: 0,
            notifications: VecDeque::new(),
            notifications_owed: 0,
            send_bytes: 0,
            send_messages: 0,
            unacknowledged: 0,
            refused_by: 0,
            cleared: 0,
            awaited: 0,
            woken: 0,
            _charge: charge,
        }
    }

    /// The [`RdsReady`] bits that hold now, whatever the congestion of peers.
    pub(crate) fn readiness(&self) -> u8 {
        (u8::from(self.has_event()) * RdsReady::Receive as u8)
            | (u8::from(self.has_send_room()) * RdsReady::Send as u8)
            | (u8::from(self.unacknowledged == 0) * RdsReady::Flushed as u8)
    }

    pub(crate) fn has_event(&self) -> bool {
        !self.notifications.is_empty() || self.cleared != 0 || !self.messages.is_empty()
    }

    /// One message may overshoot.
    pub(crate) fn has_send_room(&self) -> bool {
        self.send_bytes < self.options.send_buffer && self.send_messages < limits::RDS_SEND_MESSAGES
    }

    /// Makes room for one more notification.
    pub(crate) fn prepare_notification(&mut self) -> Result<(), Status> {
        if self.notifications.len() + self.notifications_owed >= limits::RDS_NOTIFICATIONS {
            return Err(Status::RDS_NOTIFICATION_LIMIT);
        }
        self.notifications.try_reserve(self.notifications_owed + 1).map_err(heap::exhausted)
    }

    /// Tells whether the send buffer is half full now.
    pub(crate) fn note_queued(&mut self, length: usize, may_notify: bool) -> bool {
        self.send_bytes += length;
        self.send_messages += 1;
        self.unacknowledged += 1;
        self.notifications_owed += usize::from(may_notify);
        2 * self.send_bytes >= self.options.send_buffer
            || 2 * self.send_messages >= limits::RDS_SEND_MESSAGES
    }

    pub(crate) fn free_send_room(&mut self, length: usize) {
        self.send_bytes -= length;
        self.send_messages -= 1;
    }

    pub(crate) fn note_message_ended(&mut self) {
        self.unacknowledged -= 1;
    }

    /// Settles a notification that was owed, with nothing if it turns out not to be wanted.
    pub(crate) fn notify(&mut self, notification: Option<(u64, RdsTransferStatus)>) {
        self.notifications_owed -= 1;
        if let Some(notification) = notification {
            #[expect(clippy::disallowed_methods, reason = "room is reserved for all that is owed")]
            self.notifications.push_back(notification);
        }
    }

    pub(crate) fn note_cleared(&mut self, mask: u64) {
        if self.options.monitor_congestion {
            self.cleared |= self.refused_by & mask;
        }
        self.refused_by &= !mask;
    }

    /// The hard limit, which only a sender that ignores congestion should meet.
    pub(crate) fn can_take(&self, cost: usize) -> bool {
        self.receive_bytes + cost <= self.options.receive_buffer + limits::RDS_OVERRUN_BYTES
    }

    pub(crate) fn is_congested(&self, was_congested: bool) -> bool {
        match was_congested {
            true => 2 * self.receive_bytes >= self.options.receive_buffer,
            false => self.receive_bytes > self.options.receive_buffer,
        }
    }

    pub(crate) fn prepare_delivery(&mut self) -> Result<(), Status> {
        self.messages.reserve()
    }

    pub(crate) fn deliver(&mut self, message: Shared<Incoming>) {
        let cost = Incoming::cost(message.payload.len());
        self.receive_bytes += self.messages.push(message).map_or(0, |_| cost);
    }

    pub(crate) fn peek(&self) -> Option<Event> {
        match (self.notifications.front(), self.cleared) {
            (Some(&(token, status)), _) => Some(Event::Notification { token, status }),
            (None, 0) => self.messages.front().cloned().map(Event::Message),
            (None, mask) => Some(Event::Uncongested { mask }),
        }
    }

    /// Drops what [`peek`](Self::peek) gives.
    pub(crate) fn consume(&mut self) {
        if self.notifications.pop_front().is_none()
            && core::mem::take(&mut self.cleared) == 0
            && let Some(message) = self.messages.remove(0)
        {
            self.receive_bytes -= Incoming::cost(message.payload.len());
        }
    }
}
