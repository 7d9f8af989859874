use winverbs_abi::RdsTransferFlags as Flags;

use crate::Slice;

/// Names memory that a socket lends to peers: a key in the low half, an offset in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(pub u64);

/// Something to [send](super::Socket::send).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Message<'a> {
    pub(super) payload: &'a [u8],
    pub(super) cookie: Option<Cookie>,
    pub(super) transfer: Option<Transfer<'a>>,
}

impl<'a> Message<'a> {
    /// Sending copies the payload, which may be empty.
    pub const fn new(payload: &'a [u8]) -> Self {
        Self { payload, cookie: None, transfer: None }
    }

    /// Passes the cookie of one of the sending socket's [registrations](super::Registration).
    pub const fn cookie(self, cookie: Cookie) -> Self {
        Self { cookie: Some(cookie), ..self }
    }

    /// Has a transfer go just ahead. Such a message is not sent again after a broken connection.
    pub const fn transfer(self, transfer: Transfer<'a>) -> Self {
        Self { transfer: Some(transfer), ..self }
    }
}

/// An RDMA write or read between local memory and the memory behind a peer's cookie.
///
/// Keep the local [`Region`](crate::Region)s until it has ended: dropping one cancels it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Transfer<'a> {
    pub(super) pieces: &'a [Slice],
    pub(super) cookie: Cookie,
    pub(super) offset: u64,
    pub(super) token: u64,
    pub(super) flags: Flags,
}

impl<'a> Transfer<'a> {
    /// Writes the pieces, one after another. The message arrives after all of them.
    pub const fn write(from: &'a [Slice], to: Cookie) -> Self {
        Self { pieces: from, cookie: to, offset: 0, token: 0, flags: Flags::WRITE }
    }

    /// Fills the pieces. Without a [`fence`](Self::fence) the message can arrive before that ends.
    pub const fn read(into: &'a [Slice], from: Cookie) -> Self {
        Self { flags: Flags::READ, ..Self::write(into, from) }
    }

    /// Starts this many bytes into the peer's memory.
    pub const fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Asks for exactly one [`Notification`](super::Notification), whatever the result.
    pub const fn notify(self, token: u64) -> Self {
        self.token(token).with(Flags::NOTIFY)
    }

    /// Names the transfer for [`report_failures`](super::Options::report_failures), and asks for
    /// nothing more.
    pub const fn token(self, token: u64) -> Self {
        Self { token, ..self }
    }

    /// Holds the message back until a read has finished, so that the peer may reuse its memory.
    pub const fn fence(self) -> Self {
        self.with(Flags::FENCE)
    }

    /// Leaves the message out if it has neither payload nor cookie. The transfer then counts as
    /// done when it completes, whatever the socket's [`NotifyWhen`](super::NotifyWhen).
    pub const fn silent(self) -> Self {
        self.with(Flags::SILENT)
    }

    const fn with(self, flag: Flags) -> Self {
        Self { flags: self.flags.union(flag), ..self }
    }
}
