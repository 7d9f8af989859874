//! What the latest responses to reads held.
//!
//! Reads are carried out in order, and programs rely on that: they read a version, then the data, then
//! the version again. A lost response that is read again alone would break the order, unless the memory
//! still holds what it did. So a lone repeat is answered only if its digest is unchanged.

use alloc::collections::VecDeque;
use core::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;
use winverbs_abi::Span;
use winverbs_framework::heap;

use super::budget::{Budget, Share};
use crate::Psn;

/// More than the largest window holds.
const MOST: usize = 8192;
/// The list may have room for twice as many as it holds.
const ENTRY_BYTES: usize = 2 * size_of::<(Psn, u32)>();
const ENTRIES_AT_ONCE: usize = 64;

pub(super) struct Digests {
    /// By sequence number.
    latest: VecDeque<(Psn, u32)>,
    /// The most responses that the peer has been able to wait for.
    wanted: usize,
    share: Share,
}

#[inline(never)]
fn digest(mut payload: Span<'_>) -> u32 {
    let (mut hasher, mut copy) = (FixedState::default().build_hasher(), [0; 256]);
    while payload.length() != 0 {
        let piece;
        (piece, payload) = payload.split_at(copy.len());
        let copy = copy.get_mut(..piece.length()).unwrap_or_default();
        let _has_the_length = piece.copy_out(0, copy);
        hasher.write(copy);
    }
    hasher.finish() as u32
}

impl Digests {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { latest: VecDeque::new(), wanted: 0, share: budget.share() }
    }

    pub(super) fn keep_at_least(&mut self, responses: usize) {
        self.wanted = self.wanted.max(responses).min(MOST);
    }

    /// What cannot be kept only makes a repeat go back N.
    pub(super) fn record(&mut self, psn: Psn, payload: Span<'_>) {
        // The requester has gone back, so it will ask for all of these again.
        while self.latest.back().is_some_and(|(last, _)| last.ahead_of(psn) >= 0) {
            self.latest.pop_back();
        }
        // Held packets come first, so they keep half of the budget.
        let has_room = self.latest.len() < self.share.bytes() / ENTRY_BYTES
            || (self.latest.len() < self.wanted
                && self.share.grow(ENTRIES_AT_ONCE * ENTRY_BYTES, Budget::BYTES / 2));
        if has_room || self.latest.pop_front().is_some() {
            let _ = heap::push_back(&mut self.latest, (psn, digest(payload)));
        }
    }

    pub(super) fn is_unchanged(&self, psn: Psn, payload: Span<'_>) -> bool {
        // Entries from a whole turn of the numbers ago can only make the search fail.
        let place = self.latest.binary_search_by_key(&0, |(known, _)| known.ahead_of(psn));
        place.is_ok_and(|place| self.latest.get(place) == Some(&(psn, digest(payload))))
    }
}
