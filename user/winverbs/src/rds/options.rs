use winverbs_abi::RdsOptions;

use super::{MAX_BYTES, NotifyWhen};

/// The settings of a [`Socket`](super::Socket).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options(pub(super) RdsOptions);

impl Options {
    /// Buffers of 1 MiB, and notification when the message is [sent](NotifyWhen::MessageSent).
    pub fn new() -> Self {
        let options = Self(RdsOptions::default()).notify_when(NotifyWhen::MessageSent);
        options.send_buffer(MAX_BYTES).receive_buffer(MAX_BYTES)
    }

    /// Sends wait while this much payload, up to 16 MiB, is unacknowledged. No message is longer.
    pub fn send_buffer(self, bytes: usize) -> Self {
        Self(RdsOptions { send_buffer: bytes.try_into().unwrap_or(u32::MAX), ..self.0 })
    }

    /// The port turns congested above this, up to 16 MiB, and clears below half of it. Each unread
    /// message counts as 256 bytes more than its length.
    pub fn receive_buffer(self, bytes: usize) -> Self {
        Self(RdsOptions { receive_buffer: bytes.try_into().unwrap_or(u32::MAX), ..self.0 })
    }

    /// When a transfer counts as done.
    pub fn notify_when(self, when: NotifyWhen) -> Self {
        Self(RdsOptions { notify_when: when as u8, ..self.0 })
    }

    /// Notifies of every transfer that fails, even if it did not ask.
    pub fn report_failures(self, is_on: bool) -> Self {
        Self(RdsOptions { report_failures: is_on.into(), ..self.0 })
    }

    /// Brings [`Event::Uncongested`](super::Event) when a port that has refused a send clears.
    pub fn monitor_congestion(self, is_on: bool) -> Self {
        Self(RdsOptions { monitor_congestion: is_on.into(), ..self.0 })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
