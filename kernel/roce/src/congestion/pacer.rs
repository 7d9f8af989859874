//! Spreading a window over its round trip, so that a short queue is not hit by all of it at once.

use winverbs_framework::Instant;

/// A timer may be this many nanoseconds late without costing any rate.
const CATCH_UP: u64 = 500_000;

/// So many bytes in so many nanoseconds. With no time, there is no limit.
#[derive(Clone, Copy)]
pub(super) struct Rate {
    pub(super) bytes: u64,
    pub(super) time: u64,
}

impl Rate {
    pub(super) fn bytes_in(self, time: u64) -> u64 {
        self.bytes.saturating_mul(time).checked_div(self.time).unwrap_or(u64::MAX)
    }

    fn time_for(self, bytes: u64) -> u64 {
        self.time.saturating_mul(bytes).checked_div(self.bytes).unwrap_or(0)
    }
}

#[derive(Default)]
pub(super) struct Pacer {
    /// When all that has been sent would have left, at the rate.
    free_at: Instant,
}

impl Pacer {
    pub(super) fn free_at(&self) -> Instant {
        self.free_at
    }

    /// What may leave now beyond one burst, unless the last has yet to leave. After a silence of two
    /// round trips that is `after_silence`, so that a lone short message is not spread out.
    pub(super) fn credit(&mut self, now: Instant, rate: Rate, after_silence: u64) -> Option<u64> {
        let idle = now.0.checked_sub(self.free_at.0)?;
        let is_silence = idle >= rate.time.saturating_mul(2);
        let kept = idle.min(if is_silence {
            rate.time_for(after_silence).max(CATCH_UP)
        } else {
            CATCH_UP
        });
        self.free_at = Instant(now.0 - kept);
        Some(rate.bytes_in(kept))
    }

    pub(super) fn spend(&mut self, rate: Rate, bytes: u64) {
        self.free_at = self.free_at.after(rate.time_for(bytes));
    }
}
