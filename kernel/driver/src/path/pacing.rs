//! Keeping unreliable packets from overflowing a socket on this machine.
//!
//! A full socket drops without a word, so the sender keeps within a share of it, and learns from
//! the answers to its [`PacingMessage`] questions how much has been taken out. Reliable
//! connections ask too, to tell a peer that does not run from one that does not answer.

use core::mem::replace;
use core::time::Duration;

use winverbs_abi::{Counter, IpFields};
use winverbs_framework::heap::Map;
use winverbs_framework::network::instance;
use winverbs_framework::network::{Flow, Network, PacingMessage, Recipient, Route, Window};
use winverbs_framework::{Instant, Passive, Platform};
use winverbs_roce::Mtu;

use super::Paths;
use crate::device::Socket;

/// How long a share holds, and how long its holder is counted among the senders at least.
const SHARE_LIFETIME: Duration = Duration::from_millis(100);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(20);
/// As on a lossless fabric, a receiver that has stopped holds the queue up for only so long.
const STALL_LIMIT: Duration = Duration::from_secs(2);

/// The sender's side. Amounts are in the bytes that the link charges.
pub(crate) struct Pacer {
    window: u64,
    sent: u64,
    asked: u64,
    taken: u64,
    share: u64,
    share_ends: Instant,
    ask_again_at: Instant,
    give_up_at: Instant,
    /// Queue pairs, by number.
    waiters: Map<u32, ()>,
    /// Empty. It takes the place of `waiters` while they are served, so that neither is made anew.
    spare: Map<u32, ()>,
}

impl Pacer {
    pub(crate) fn new(window: Window) -> Self {
        Self {
            window: window.bytes.into(),
            sent: 0,
            asked: 0,
            taken: 0,
            share: 0,
            share_ends: Instant(0),
            ask_again_at: Instant(0),
            give_up_at: Instant::NEVER,
            waiters: Map::new(0),
            spare: Map::new(0),
        }
    }

    /// The floor keeps a burst within the receives that a program usually has posted.
    #[inline]
    pub(crate) fn cost(window: &Window, payload_bytes: u32) -> u64 {
        window.cost(payload_bytes, payload_bytes + Mtu::MIN.bytes()).max(window.bytes / 256).into()
    }

    #[inline]
    pub(crate) fn room(&self, now: Instant) -> u64 {
        match self.give_up_at <= now {
            true => u64::MAX,
            false => self.share(now).saturating_sub(self.sent - self.taken),
        }
    }

    /// Returns the count to ask about, after the packets, if it is time to.
    #[inline]
    pub(crate) fn spend(&mut self, now: Instant, cost: u64) -> Option<u64> {
        self.sent += cost;
        (self.sent - self.asked >= self.share(now) / 2).then(|| self.ask(now))
    }

    /// There is no room. Returns the count to ask about, if any, and when to look again unless an
    /// answer comes first.
    pub(crate) fn wait(&mut self, now: Instant, qp: u32) -> (Option<u64>, Instant) {
        // Short of memory, the queue pair waits for its timer.
        let _ = self.waiters.insert(qp, ());
        self.give_up_at = self.give_up_at.min(now + STALL_LIMIT);
        let must_ask = self.asked < self.sent || self.ask_again_at <= now;
        (must_ask.then(|| self.ask(now)), self.ask_again_at)
    }

    /// Returns a count to ask about, which only an answer to this question or a later one reaches.
    pub(crate) fn mark(&mut self, now: Instant) -> u64 {
        self.sent += 1;
        self.ask(now)
    }

    pub(crate) fn has_taken(&self, count: u64) -> bool {
        self.taken >= count
    }

    fn share(&self, now: Instant) -> u64 {
        if now < self.share_ends { self.share } else { self.window / 32 }
    }

    fn ask(&mut self, now: Instant) -> u64 {
        (self.asked, self.ask_again_at) = (self.sent, now + ASK_AGAIN_AFTER);
        self.sent
    }

    /// Returns the waiters.
    fn handle_answer(&mut self, now: Instant, senders: u8, taken: u64) -> Map<u32, ()> {
        if (self.taken..=self.asked).contains(&taken) {
            (self.taken, self.give_up_at) = (taken, Instant::NEVER);
            self.share = self.window / 2 / u64::from(senders.max(1));
            self.share_ends = now + SHARE_LIFETIME;
        }
        replace(&mut self.waiters, replace(&mut self.spare, Map::new(0)))
    }
}

/// The receiver's side: the instances that have asked in this period, and in the one before.
#[derive(Default)]
pub(crate) struct SenderCount {
    periods: [[u64; instance::SMALL.end.div_ceil(64) as usize]; 2],
    period_ends: Instant,
}

impl SenderCount {
    fn count_with(&mut self, now: Instant, instance: u16) -> u8 {
        let [current, earlier] = &mut self.periods;
        if self.period_ends <= now {
            let was_recent = now < self.period_ends + SHARE_LIFETIME;
            *earlier = if was_recent { *current } else { [0; _] };
            (*current, self.period_ends) = ([0; _], now + SHARE_LIFETIME);
        }
        if let Some(word) = current.get_mut(usize::from(instance / 64)) {
            *word |= 1 << (instance % 64);
        }
        let count: u32 = current.iter().zip(earlier).map(|(a, b)| (a | *b).count_ones()).sum();
        count.try_into().unwrap_or(u8::MAX)
    }
}

impl<P: Platform> Paths<P> {
    pub(crate) fn ask_for_room(&self, irql: &Passive, route: &Route<Socket<P>>, sent: u64) {
        let instance = self.host.network().instance();
        self.send_pacing(irql, route, PacingMessage::Question { instance, sent });
    }

    /// `resume` is called for each queue pair that has been waiting for this answer.
    pub(crate) fn handle_pacing(
        &self,
        irql: &Passive,
        now: Instant,
        flow: &Flow,
        message: PacingMessage,
        resume: impl Fn(u32),
    ) -> Result<(), Counter> {
        let (ours, theirs) = (flow.destination, flow.source);
        self.adapter_of(theirs, 0).map_err(|_| Counter::Malformed)?;
        match message {
            PacingMessage::Question { instance, sent } => {
                let adapter = self.adapter_of(ours, 0).map_err(|_| Counter::Misdirected)?;
                let (network, recipient) = (self.host.network(), Recipient::Instance(instance));
                let route = network.route(irql, adapter.interface, ours, theirs, recipient).ok();
                let route = route.filter(|route| route.flow.destination == theirs);
                let route = route.ok_or(Counter::Misdirected)?;
                let senders = self.senders.lock().count_with(now, instance);
                self.send_pacing(irql, &route, PacingMessage::Answer { senders, sent });
            }
            PacingMessage::Answer { senders, sent } => {
                let back = Flow { source: ours, destination: theirs, ..*flow };
                let Some(destination) = self.destinations.get(&back) else { return Ok(()) };
                let mut waiters = destination.pacer.lock().handle_answer(now, senders, sent);
                waiters.iter().for_each(|(number, ())| resume(*number));
                waiters.retain(|_, ()| false);
                destination.pacer.lock().spare = waiters;
            }
        }
        Ok(())
    }

    /// If it is lost, the question is asked again.
    fn send_pacing(&self, irql: &Passive, route: &Route<Socket<P>>, message: PacingMessage) {
        let bytes = message.encode();
        let _ = self.host.network().send(irql, (route, IpFields::DEFAULT), &bytes, bytes.len());
    }
}
