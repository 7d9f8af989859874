//! Packets that have come before their turn. They wait here, so that memory is written in order.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Range;

use winverbs_framework::{Instant, heap};

use super::budget::{Budget, Share};
use crate::wire::{Headers, Incoming, Operation};
use crate::{Mtu, Psn};

/// How many are carried out in one call. A timer brings the rest.
pub(super) const RELEASES_AT_ONCE: usize = 64;
/// For each half of a connection.
const MOST_BYTES: usize = Budget::BYTES / 4;
/// In sequence numbers. A packet from further ahead is more likely to be a stray.
const MOST_AHEAD: i32 = 1 << 16;

pub(super) struct EarlyPackets {
    /// By sequence number.
    packets: VecDeque<Early>,
    share: Share,
}

pub(super) struct Early {
    headers: Headers,
    payload: Vec<u8>,
    pub(super) arrived: Instant,
}

impl Early {
    pub(super) fn packet(&self) -> Incoming<'_> {
        Incoming::kept(self.headers, &self.payload)
    }

    pub(super) fn is_read(&self) -> bool {
        self.headers.opcode.operation == Operation::ReadRequest
    }
}

/// The list may have room for twice as many as it holds.
fn cost(payload_bytes: usize) -> usize {
    2 * size_of::<Early>() + payload_bytes
}

impl EarlyPackets {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { packets: VecDeque::new(), share: budget.share() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub(super) fn newest(&self) -> Option<Psn> {
        self.packets.back().map(|last| last.headers.psn)
    }

    pub(super) fn first_arrival(&self) -> Option<Instant> {
        self.packets.front().map(|first| first.arrived)
    }

    /// Tells whether the packet is here now.
    #[inline(never)]
    pub(super) fn hold(&mut self, now: Instant, packet: &Incoming<'_>, expected: Psn) -> bool {
        let ahead = |headers: &Headers| headers.psn.ahead_of(expected);
        let (key, bytes) = (ahead(&packet.headers), cost(packet.payload.length()));
        let Err(place) = self.packets.binary_search_by_key(&key, |one| ahead(&one.headers)) else {
            return true;
        };
        if key > MOST_AHEAD
            || self.share.bytes() + bytes > MOST_BYTES
            || !self.share.grow(bytes, Budget::BYTES)
        {
            return false;
        }
        let mut payload = Vec::new();
        if self.packets.try_reserve(1).is_err()
            || heap::append(&mut payload, packet.payload).is_err()
        {
            self.share.shrink(bytes);
            return false;
        }
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        self.packets.insert(place, Early { headers: packet.headers, payload, arrived: now });
        true
    }

    /// Whether the expected packet is here. Those before it are dropped.
    pub(super) fn has(&mut self, expected: Psn) -> bool {
        while self.packets.front().is_some_and(|first| first.headers.psn.ahead_of(expected) < 0) {
            self.pop();
        }
        self.packets.front().is_some_and(|first| first.headers.psn == expected)
    }

    pub(super) fn take(&mut self, expected: Psn) -> Option<Early> {
        self.has(expected).then(|| self.pop()).flatten()
    }

    fn pop(&mut self) -> Option<Early> {
        let first = self.packets.pop_front()?;
        self.share.shrink(cost(first.payload.len()));
        if self.packets.is_empty() {
            self.clear();
        }
        Some(first)
    }

    pub(super) fn clear(&mut self) {
        self.packets = VecDeque::new();
        self.share.shrink(self.share.bytes());
    }

    /// The numbers that each packet takes, counted from the expected one.
    pub(super) fn numbers(
        &self,
        expected: Psn,
        mtu: Mtu,
    ) -> impl DoubleEndedIterator<Item = Range<u32>> {
        self.packets.iter().filter_map(move |one| {
            let start = u32::try_from(one.headers.psn.ahead_of(expected)).ok()?;
            // A read request takes those of its responses.
            let count = if one.is_read() { mtu.packets_for(one.headers.reth.length) } else { 1 };
            Some(start..start + count)
        })
    }
}
