//! Finding out that the machine of an idle connection's peer has gone.
//!
//! A third of the time allowed can pass before a check, and another before one finds that nothing has
//! come. The last third is for the probes.

use core::time::Duration;

use winverbs_framework::Instant;

const PROBES: u32 = 10;

pub struct KeepAlive {
    allowed: Duration,
    due: Instant,
    /// Packets that had come at the last check.
    received: Option<u64>,
    /// Counted, not timed, so that time for which our own process was stopped costs none.
    probes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Alive,
    Probe,
    Gone,
}

impl KeepAlive {
    /// The verdict is [`Gone`](Verdict::Gone) at most `allowed` after the peer's last packet.
    pub fn new(now: Instant, allowed: Duration) -> Self {
        Self { allowed, due: now + allowed / 3, received: None, probes: 0 }
    }

    pub fn deadline(&self) -> Instant {
        self.due
    }

    /// For when the deadline has come. `received` counts the queue pair's packets, if it can be watched.
    pub fn check(&mut self, now: Instant, received: Option<u64>) -> Verdict {
        let is_silent =
            received.is_some() && core::mem::replace(&mut self.received, received) == received;
        self.probes = if is_silent { self.probes + 1 } else { 0 };
        self.due = now + self.allowed / if is_silent { 3 * PROBES } else { 3 };
        match self.probes {
            0 => Verdict::Alive,
            1..=PROBES => Verdict::Probe,
            _ => Verdict::Gone,
        }
    }
}
