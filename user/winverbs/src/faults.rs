//! Faults on request.

use std::str::FromStr;
use std::time::Duration;

use winverbs_embedded::faults::Plan;

use crate::{Error, ErrorKind, Provider, Result};

const ACTION: &str = "inject faults";

/// What is to go wrong with the packets that this process receives, for testing a program's error
/// paths. Each rate is a chance for every packet, from 0 to 1. The default is no faults.
///
/// ```
/// use winverbs::{Faults, HostKind, Provider};
///
/// let faults = Faults::new().seed(7).loss(0.01);
/// assert_eq!(faults, "seed=7,loss=1%".parse()?); // The form of `WINVERBS_FAULTS`.
/// Provider::open_on(HostKind::Embedded)?.set_faults(&faults)?;
/// # Ok::<_, winverbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Faults(Plan);

impl Faults {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one seed, the same packets in the same order meet the same faults.
    pub fn seed(self, seed: u64) -> Self {
        Self(Plan { seed, ..self.0 })
    }

    /// The packet is dropped.
    pub fn loss(self, loss: f64) -> Self {
        Self(Plan { loss, ..self.0 })
    }

    /// The packet comes twice.
    pub fn duplicate(self, duplicate: f64) -> Self {
        Self(Plan { duplicate, ..self.0 })
    }

    /// One of its bits flips, so that its ICRC drops it.
    pub fn corrupt(self, corrupt: f64) -> Self {
        Self(Plan { corrupt, ..self.0 })
    }

    /// It comes up to 5 ms late, after others.
    pub fn reorder(self, reorder: f64) -> Self {
        Self(Plan { reorder, ..self.0 })
    }

    /// It is a reliable connection's, and from then on its queue pair receives nothing. Work at
    /// either end fails with [`RetryExceeded`](crate::WorkStatus::RetryExceeded).
    pub fn breakage(self, breakage: f64) -> Self {
        Self(Plan { breakage, ..self.0 })
    }

    /// Every packet comes this much later, up to 10 s.
    pub fn delay(self, delay: Duration) -> Self {
        Self(Plan { delay, ..self.0 })
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, ACTION, cause)
}

impl FromStr for Faults {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(invalid)
    }
}

impl Provider {
    /// How many packets of this process the faults have lost, repeated, corrupted or reordered. It shows
    /// that a test has met some. A count of retransmissions does not, as a busy machine causes those too.
    pub fn injected_faults(&self) -> u64 {
        self.session.host.injected_faults()
    }

    /// Replaces the faults of the whole process, those of `WINVERBS_FAULTS` too, and mends the
    /// connections that they had broken. Only the embedded host injects faults.
    pub fn set_faults(&self, Faults(plan): &Faults) -> Result<()> {
        plan.check().map_err(invalid)?;
        let cause = format!("the {} host injects none; use the embedded host", self.host());
        let is_set = self.session.host.set_faults(*plan);
        if is_set { Ok(()) } else { Err(Error::new(ErrorKind::Unavailable, ACTION, cause)) }
    }
}
