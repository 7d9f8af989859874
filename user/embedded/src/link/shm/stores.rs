//! Whether bulk data goes into a ring through the cache, or past it.
//!
//! Through is twice as fast if the reader shares a cache with the writer. If not, as on another
//! chiplet or socket, every line has to be taken from the reader first, and past is three times as
//! fast. Threads move, so the writer keeps timing both.

use winverbs_abi::Span;

const RECORDS_PER_TRIAL: u32 = 64;

#[derive(Default)]
pub(crate) struct Stores {
    /// Nanoseconds for a MiB, through the cache and past it; 0 until known.
    costs: [u64; 2],
    records: u32,
    /// The last record was bulk data, so the next is worth timing.
    is_in_bulk: bool,
    started: u64,
}

impl Stores {
    #[inline(always)]
    pub(super) fn begin_record(&mut self, now: impl FnOnce() -> u64) {
        if self.is_in_bulk {
            self.started = now();
        }
    }

    /// For this record. It takes a clear gain, as the reader must then fetch from main memory.
    #[inline(always)]
    pub(super) fn passes_cache(&self) -> bool {
        let [through, past] = self.costs;
        let is_trial = || self.records % RECORDS_PER_TRIAL == RECORDS_PER_TRIAL - 1;
        self.is_in_bulk && (past != 0 && past + past / 2 < through) != is_trial()
    }

    #[inline(always)]
    pub(super) fn end_record(&mut self, bytes: usize, now: impl FnOnce() -> u64) {
        let is_bulk = bytes >= Span::BULK_BYTES;
        if is_bulk && self.is_in_bulk {
            let sample = (now() - self.started).saturating_mul(1 << 20) / bytes as u64;
            let cost = &mut self.costs[usize::from(self.passes_cache())];
            // An interruption can only make a sample too long.
            *cost = if *cost == 0 { sample } else { (*cost + sample.min(*cost * 2)) / 2 }.max(1);
            self.records = self.records.wrapping_add(1);
        }
        self.is_in_bulk = is_bulk;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 640 records pass the cache, after as many to settle.
    fn passing(stores: &mut Stores, times: [u64; 2]) -> usize {
        let mut write = |record: u64| {
            stores.begin_record(|| 0);
            let passes = stores.passes_cache();
            let interruption = if record.is_multiple_of(97) { 1_000_000 } else { 0 };
            stores.end_record(32 << 10, || times[usize::from(passes)] + interruption);
            passes
        };
        (1..=1280).filter(|record| write(*record) && *record > 640).count()
    }

    #[test]
    fn the_faster_way_is_taken_but_for_trials_and_followed_when_it_changes() {
        let (mut stores, near, far) = (Stores::default(), [2000, 4000], [16_000, 4000]);
        assert_eq!([near, far, near].map(|times| passing(&mut stores, times)), [10, 630, 10]);
    }
}
