//! Counts for the driver, its ports and its queue pairs.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use winverbs_abi::Counter;
use winverbs_framework::{Platform, Shared};

use crate::device::adapter::Adapter;

#[derive(Default)]
pub(crate) struct Counters([AtomicU64; Counter::COUNT]);

impl Counters {
    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        if let Some(value) = self.0.get(counter as usize).filter(|_| amount != 0) {
            value.fetch_add(amount, Relaxed);
        }
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|value| value.load(Relaxed))
    }
}

/// A queue pair's counts, which its port's include.
pub(crate) struct QpCounters<P: Platform> {
    pub(crate) values: [u64; Counter::COUNT],
    adapter: Shared<Adapter<P>>,
    driver: Shared<Counters>,
}

impl<P: Platform> QpCounters<P> {
    pub(crate) fn new(adapter: Shared<Adapter<P>>, driver: Shared<Counters>) -> Self {
        Self { values: [0; _], adapter, driver }
    }

    #[inline]
    pub(crate) fn add(&mut self, counter: Counter, amount: u64) {
        self.add_own(counter, amount);
        self.driver.add(counter, amount);
    }

    /// For packets and drops, which the driver counts as it sends and receives.
    #[inline]
    pub(crate) fn add_own(&mut self, counter: Counter, amount: u64) {
        if let Some(value) = self.values.get_mut(counter as usize) {
            *value += amount;
        }
        self.adapter.counters.add(counter, amount);
    }
}
