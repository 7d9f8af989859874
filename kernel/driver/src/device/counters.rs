//! Counts for the driver, its ports and its queue pairs.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use winverbs_abi::Counter;
use winverbs_abi::ring::SendOpcode;
use winverbs_abi::traffic::{Word, work_word};
use winverbs_framework::{Shared, TrafficLease};

#[derive(Default)]
pub(crate) struct Counters([AtomicU64; Counter::COUNT]);

impl Counters {
    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        if let Some(value) = self.0.get(counter as usize).filter(|_| amount != 0) {
            value.fetch_add(amount, Relaxed);
        }
    }

    /// For a counter that only one thread at a time adds to.
    #[inline]
    pub(crate) fn add_exclusively(&self, counter: Counter, amount: u64) {
        if let Some(value) = self.0.get(counter as usize) {
            value.store(value.load(Relaxed) + amount, Relaxed);
        }
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|value| value.load(Relaxed))
    }
}

/// What can happen to a queue pair, beside sending and receiving.
const RARE: [Counter; 15] = {
    use Counter::*;
    [
        BadPkey,
        Misdirected,
        Retransmissions,
        RnrNaksSent,
        RnrNaksReceived,
        NaksSent,
        NaksReceived,
        Timeouts,
        Duplicates,
        OutOfSequence,
        NoReceive,
        BadQkey,
        Refused,
        MarksReceived,
        CongestionNoticesReceived,
    ]
};

/// A queue pair's counts, which its port's and the driver's include. Packets are counted in plain
/// fields, and reach the shared counters only when somebody [asks](Self::report).
pub(crate) struct QpCounters {
    /// Packets sent and received.
    packets: [u64; 2],
    /// What the shared counters include of them.
    reported: [u64; 2],
    rare: [u64; RARE.len()],
    port: Shared<Counters>,
    driver: Shared<Counters>,
    pub(crate) traffic: Option<TrafficLease>,
}

impl QpCounters {
    pub(crate) fn new(port: Shared<Counters>, driver: Shared<Counters>) -> Self {
        Self { packets: [0; _], rare: [0; _], reported: [0; _], port, driver, traffic: None }
    }

    #[inline]
    pub(crate) fn add_sent(&mut self, packets: usize) {
        self.packets[0] += packets as u64;
        self.record(Word::PacketsSent, packets as u64);
    }

    #[inline]
    pub(crate) fn add_received(&mut self, packets: u32) {
        self.packets[1] += u64::from(packets);
        self.record(Word::PacketsReceived, packets.into());
    }

    #[inline(always)]
    pub(crate) fn record(&self, word: Word, amount: u64) {
        if let Some(record) = &self.traffic {
            record.add(word as usize, amount);
        }
    }

    #[inline(always)]
    pub(crate) fn record_work(&self, opcode: SendOpcode, bytes: u32) {
        self.record_message(work_word(opcode), bytes);
    }

    #[inline(always)]
    pub(crate) fn record_receive(&self, bytes: u32) {
        self.record_message(Word::Receives as usize, bytes);
    }

    #[inline(always)]
    fn record_message(&self, word: usize, bytes: u32) {
        if let Some(record) = &self.traffic {
            record.add(word, 1);
            record.add(word + 1, bytes.into());
        }
    }

    /// For what is rare.
    #[cold]
    pub(crate) fn add(&mut self, counter: Counter, amount: u64) {
        if let Some((_, value)) = RARE.iter().zip(&mut self.rare).find(|(own, _)| **own == counter)
        {
            *value += amount;
        }
        self.port.add(counter, amount);
        self.driver.add(counter, amount);
    }

    pub(crate) fn values(&self) -> [u64; Counter::COUNT] {
        let packets =
            [Counter::PacketsSent, Counter::PacketsReceived].into_iter().zip(self.packets);
        let all = packets.chain(RARE.into_iter().zip(self.rare));
        core::array::from_fn(|index| {
            all.clone().find(|(own, _)| *own as usize == index).map_or(0, |it| it.1)
        })
    }

    /// The driver counts what it receives by itself, as a multicast goes to many queue pairs.
    pub(crate) fn report(&mut self) {
        let [sent, received] = self.packets;
        let [were_sent, were_received] = core::mem::replace(&mut self.reported, [sent, received]);
        self.port.add(Counter::PacketsSent, sent - were_sent);
        self.port.add(Counter::PacketsReceived, received - were_received);
        self.driver.add(Counter::PacketsSent, sent - were_sent);
    }
}
