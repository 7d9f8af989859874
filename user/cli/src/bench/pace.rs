//! For loops that poll something other than the connection over which the ends agreed.

use std::time::Instant;

use crate::failure::Result;
use crate::interrupt::TICK;
use crate::link::{Link, Spinner};

/// Paces a loop that spins, and keeps an eye on that connection.
pub(super) struct Pace {
    spinner: Spinner,
    next_check: Instant,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self { spinner: Spinner::default(), next_check: Instant::now() }
    }

    /// Returns the time.
    pub(super) fn turn(&mut self, control: &mut Link, has_work: bool) -> Result<Instant> {
        if has_work {
            self.spinner = Spinner::default();
        } else {
            self.spinner.miss();
        }
        let now = Instant::now();
        if now >= self.next_check || control.has_peer_left() {
            self.next_check = now + TICK;
            control.check()?;
        }
        Ok(now)
    }
}
