use core::ops::Add;
use core::time::Duration;

/// Nanoseconds on the host's monotonic clock. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub u64);

impl Instant {
    /// Later than every deadline.
    pub const NEVER: Self = Self(u64::MAX);

    #[inline]
    #[must_use]
    pub const fn after(self, nanoseconds: u64) -> Self {
        Self(self.0.saturating_add(nanoseconds))
    }

    /// Zero if `earlier` is not.
    #[inline]
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, wait: Duration) -> Self {
        self.after(u64::try_from(wait.as_nanos()).unwrap_or(u64::MAX))
    }
}
