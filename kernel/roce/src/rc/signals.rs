//! What a connection to another machine sends beside its requests and responses: greetings, congestion
//! notices and keep-alive probes.
//!
//! A greeting is how WinVerbs ends find each other, however they were connected. It is an ACK of a packet
//! far in the past, which the standard has every other peer drop in silence. WinVerbs knows it by its
//! message count, and answers with a selective ACK.

use winverbs_framework::Instant;

use super::budget::Budget;
use super::{Path, Pause};
use crate::Psn;
use crate::wire::{Batch, Headers, Opcode, Operation, Position, Reception};

/// `WV`, and the version of all that follows from a greeting. Builds that differ stay with the standard.
const GREETING_COUNT: u32 = u32::from_be_bytes([0, b'W', b'V', 1]);
/// In sequence numbers: beyond any duplicate, and well within the half that counts as the past.
const GREETING_AGE: u32 = 1 << 22;
/// An unanswered greeting is repeated each time that the connection has sent this many times as much.
const GREETING_BACKOFF: u64 = 4;
/// As cards have it by default.
const NOTICE_INTERVAL_NANOSECONDS: u64 = 50_000;
const NOTICE_BYTES: usize = 16;

/// What a connection to another machine has to work with.
#[derive(Clone)]
pub struct Remote {
    pub reception: Reception,
    pub budget: Budget,
}

pub(super) struct Signals {
    pub(super) own: Remote,
    /// Known once the peer has sent a selective ACK.
    pub(super) peer: Option<Reception>,
    /// The requester's frontier at the first greeting, and that at which the next is due.
    greetings: Option<(u64, u64)>,
    owes_notice: bool,
    next_notice_at: Instant,
    owes_probe: bool,
}

/// `past` is a number that the peer has acknowledged, if it has been sent any.
pub(super) fn is_greeting(headers: &Headers, past: impl FnOnce() -> Option<Psn>) -> bool {
    let is_old = |past: Psn| past.ahead_of(headers.psn).unsigned_abs() > GREETING_AGE / 2;
    headers.aeth.msn == GREETING_COUNT && past().is_none_or(is_old)
}

impl Signals {
    pub(super) fn new(own: Remote) -> Self {
        let (owes_notice, next_notice_at, owes_probe) = Default::default();
        Self { own, peer: None, greetings: None, owes_notice, next_notice_at, owes_probe }
    }

    pub(super) fn is_quiet(&self) -> bool {
        !(self.owes_notice || self.owes_probe)
    }

    pub(super) fn note_mark(&mut self, now: Instant) {
        if self.next_notice_at <= now {
            (self.owes_notice, self.next_notice_at) =
                (true, now.after(NOTICE_INTERVAL_NANOSECONDS));
        }
    }

    pub(super) fn owe_probe(&mut self) {
        self.owes_probe = true;
    }

    /// A connection that never has two packets in flight gains nothing from selective ACKs.
    pub(super) fn wants_to_greet(&self, frontier: u64, unacknowledged: u64) -> bool {
        let is_due = self.greetings.is_none_or(|(_, next)| frontier >= next);
        self.peer.is_none() && unacknowledged > 1 && is_due
    }

    /// `ack` is the one that the responder would send now.
    pub(super) fn greet(
        &mut self,
        mut ack: Headers,
        frontier: u64,
        batch: &mut Batch<'_>,
    ) -> Pause {
        (ack.psn, ack.aeth.msn) = (ack.psn.after(GREETING_AGE.wrapping_neg()), GREETING_COUNT);
        if !batch.push_bytes(&ack, &[]) {
            return Pause::BatchFull;
        }
        let first = self.greetings.map_or(frontier, |(first, _)| first);
        self.greetings = Some((first, first + (frontier - first + 4) * GREETING_BACKOFF));
        Pause::Idle
    }

    /// `past` is as for [`is_greeting`].
    pub(super) fn poll_transmit(
        &mut self,
        path: &Path,
        past: Option<Psn>,
        batch: &mut Batch<'_>,
    ) -> Pause {
        let headers =
            |operation, psn| path.headers(Opcode::reliable(operation, Position::Only), psn);
        if self.owes_notice {
            let notice = headers(Operation::CongestionNotice, Psn::new(0));
            self.owes_notice = !batch.push_bytes(&notice, &[0; NOTICE_BYTES]);
        }
        // Any responder acknowledges a duplicate, and does nothing else with it.
        let probe = past.filter(|_| self.owes_probe).map(|psn| headers(Operation::Write, psn));
        self.owes_probe = probe
            .is_some_and(|probe| !batch.push_bytes(&Headers { ack_request: true, ..probe }, &[]));
        if self.is_quiet() { Pause::Idle } else { Pause::BatchFull }
    }
}
