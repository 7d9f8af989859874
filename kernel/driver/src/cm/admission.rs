//! Keeps requests with forged source addresses away from listeners.
//!
//! Such a request would cost a program a place in its backlog and then a minute in accept. So only
//! a few are let in from addresses that have never answered us. Any more are held, and their senders
//! challenged with a DREQ for no connection, which every CM answers with the same transaction.

use alloc::collections::VecDeque;
use core::hash::{Hash, Hasher};
use core::net::IpAddr;
use core::time::Duration;

use siphasher::sip::SipHasher13;
use winverbs_framework::heap::{self, Map};
use winverbs_framework::network::Flow;
use winverbs_framework::{Instant, Platform};
use winverbs_roce::cm::Mad;

/// Requests that may be let in from addresses that have not answered.
const CREDITS: usize = 8;
/// How long an answer counts, and how long unproven senders must stay away for their credits to
/// return.
const MEMORY: Duration = Duration::from_secs(60);
/// A request that has been pushed out is let in when its sender repeats it.
const MAX_HELD: usize = 256;
const HOLD: Duration = Duration::from_secs(1);
const MAX_PROVEN: usize = 4096;

pub(super) struct Admission {
    key: [u64; 2],
    credited: [Option<IpAddr>; CREDITS],
    credits_return_at: Instant,
    /// Each with the end of its proof.
    proven: Map<IpAddr, Instant>,
    held: VecDeque<Held>,
}

/// A request as it arrived.
pub(super) struct Held {
    pub(super) flow: Flow,
    pub(super) pkey: u16,
    pub(super) mad: Mad,
    until: Instant,
}

impl Admission {
    pub(super) fn new(host: &impl Platform) -> Self {
        Self {
            key: [host.random(), host.random()],
            credited: [None; _],
            credits_return_at: Instant(0),
            proven: Map::new(host.random()),
            held: VecDeque::new(),
        }
    }

    /// Whether a new request may go to its listener.
    pub(super) fn admits(&mut self, now: Instant, source: IpAddr) -> bool {
        if source.is_loopback() || self.is_proven(now, source) {
            return true;
        }
        if core::mem::replace(&mut self.credits_return_at, now + MEMORY) <= now {
            (self.credited, self.held) = ([None; _], VecDeque::new());
        }
        let unused = self.credited.iter_mut().find(|credit| credit.is_none());
        unused.map(|credit| *credit = Some(source)).is_some()
    }

    /// Tells whether this has cost a request its place.
    #[inline(never)]
    pub(super) fn hold(&mut self, now: Instant, flow: &Flow, pkey: u16, mad: &Mad) -> bool {
        let is_full = self.held.len() == MAX_HELD;
        self.held.drain(..usize::from(is_full));
        let held = Held { flow: *flow, pkey, mad: *mad, until: now + HOLD };
        heap::push_back(&mut self.held, held).is_err() || is_full
    }

    /// The transaction of a challenge, which only those at the address get to see.
    pub(super) fn cookie(&self, now: Instant, source: IpAddr) -> u64 {
        let [first, second] = self.key;
        let mut hasher = SipHasher13::new_with_keys(first, second);
        (source, now.since(Instant(0)).as_secs() / MEMORY.as_secs()).hash(&mut hasher);
        hasher.finish()
    }

    /// The address has answered a challenge or a reply.
    pub(super) fn prove(&mut self, now: Instant, source: IpAddr) {
        self.credited.iter_mut().for_each(|credit| *credit = credit.filter(|to| *to != source));
        if self.proven.len() >= MAX_PROVEN {
            self.proven.retain(|_, _| false);
        }
        // Short of memory, the address is challenged again.
        let _ = self.proven.insert(source, now + MEMORY);
    }

    /// The oldest request that is still worth serving, and whose address has answered.
    pub(super) fn release(&mut self, now: Instant) -> Option<Held> {
        let is_wanted = |held: &Held| now < held.until && self.is_proven(now, held.flow.source);
        self.held.remove(self.held.iter().position(is_wanted)?)
    }

    fn is_proven(&self, now: Instant, source: IpAddr) -> bool {
        self.proven.get(&source).is_some_and(|end| now < *end)
    }
}
