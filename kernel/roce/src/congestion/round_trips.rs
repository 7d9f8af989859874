//! What round trips say about the path's queue. Times are in nanoseconds.

use winverbs_framework::Instant;

/// The least round trip is forgotten after one to two of these, as the route may have changed.
const EPOCH: u64 = 10_000_000_000;
/// Less delay than this can come from our own bursts, or from a peer that waits for a processor.
const SMALLEST_QUEUE: u64 = 400_000;
const ROUND_TRIPS_TO_BE_SURE: u64 = 64;

#[derive(Default)]
pub(super) struct RoundTrips {
    /// 0 until the first sample.
    mean: u64,
    latest: [u64; 3],
    /// Of this epoch and of the one before.
    least: [u64; 2],
    epoch_ends: Instant,
    /// When a queue last showed, or else the first sample came.
    queued_at: Instant,
}

impl RoundTrips {
    pub(super) fn add(&mut self, now: Instant, sample: u64) {
        if self.mean == 0 {
            (self.mean, self.least, self.queued_at) = (sample, [sample; 2], now);
        }
        let [current, earlier] = self.least;
        self.least = [current.min(sample), earlier];
        if self.epoch_ends <= now {
            (self.least, self.epoch_ends) = ([sample, current], now.after(EPOCH));
        }
        let [_, older, old] = self.latest;
        (self.mean, self.latest) = ((7 * self.mean + sample) / 8, [older, old, sample]);
        if self.shows_queue() {
            self.queued_at = now;
        }
    }

    /// A sender that joins others on a full queue takes that for the path's own delay at first. It takes
    /// a while without any sign to be sure that there is none.
    pub(super) fn rules_out_queue(&self, now: Instant) -> bool {
        self.queued_at.after(ROUND_TRIPS_TO_BE_SURE * self.mean) <= now
    }

    pub(super) fn mean(&self) -> u64 {
        self.mean
    }

    /// Three samples in a row must show it, since one can be a hiccup.
    pub(super) fn shows_queue(&self) -> bool {
        let least = self.least[0].min(self.least[1]);
        self.latest.iter().all(|sample| *sample > least + (least / 8).max(SMALLEST_QUEUE))
    }
}
