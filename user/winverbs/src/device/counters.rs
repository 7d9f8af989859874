//! What the driver counts.

use winverbs_abi::{Counter, CounterValue, Listing, PortCounterList};

use crate::host::session::{Object, Session};
use crate::{Device, Result};

/// The counters of the driver, a port or a queue pair at one moment.
#[derive(Clone)]
pub struct Counters(pub(crate) Vec<u64>);

impl Counters {
    pub(crate) fn read(
        session: &Session,
        list: impl Listing<Entry = CounterValue>,
    ) -> Result<Self> {
        let values = session.list("read the counters", list, Counter::COUNT)?;
        Ok(Self(values.iter().map(|counter| counter.value).collect()))
    }

    /// The value of one counter.
    pub fn get(&self, counter: Counter) -> u64 {
        self.0.get(counter as usize).copied().unwrap_or(0)
    }

    /// Every counter with its value.
    pub fn iter(&self) -> impl Iterator<Item = (Counter, u64)> {
        (0..=u8::MAX).map_while(Counter::from_code).zip(self.0.iter().copied())
    }
}

impl std::fmt::Debug for Counters {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_map().entries(self.iter().filter(|(_, value)| *value != 0)).finish()
    }
}

impl Device {
    /// What the port's queue pairs have counted, and the packets for it that reached none of them.
    pub fn counters(&self, port: u8) -> Result<Counters> {
        let Object { session, handle } = self.object();
        Counters::read(session, PortCounterList { device: *handle, port, ..<_>::default() })
    }
}
