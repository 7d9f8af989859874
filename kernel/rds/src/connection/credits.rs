//! Flow control, for a link whose two ends both ask for it. One credit pays for one send.

/// What this side offers.
pub(super) const INITIAL_CREDITS: u32 = 256;
/// With this many to give back, an ack leaves just for them.
const GRANT_THRESHOLD: u32 = 16;

/// The default has flow control off.
#[derive(Default)]
pub(super) struct Credits {
    is_on: bool,
    left: u32,
    to_grant: u32,
}

impl Credits {
    pub(super) const fn new(from_peer: u32) -> Self {
        Self { is_on: from_peer != 0, left: from_peer, to_grant: 0 }
    }

    /// The last credit is kept for a send that grants some, or both sides could run dry.
    pub(super) const fn allow_send(&self) -> bool {
        !self.is_on || self.left > 1 || (self.left == 1 && self.to_grant > 0)
    }

    /// Returns the credits that the send grants.
    pub(super) fn spend(&mut self) -> u8 {
        let granted = u8::try_from(self.to_grant).unwrap_or(u8::MAX);
        self.left = self.left.saturating_sub(1);
        self.to_grant -= u32::from(granted);
        granted
    }

    pub(super) fn note_receive(&mut self, granted: u8) {
        if self.is_on {
            self.left = self.left.saturating_add(granted.into());
            self.to_grant = self.to_grant.saturating_add(1);
        }
    }

    pub(super) const fn force_ack(&self) -> bool {
        self.to_grant >= GRANT_THRESHOLD
    }
}
