//! Ranges of packets that are missing while later ones have arrived.

use alloc::collections::VecDeque;
use core::ops::Range;

use winverbs_abi::Status;
use winverbs_framework::{Instant, heap};

use crate::rc::budget::{Budget, Share};

/// With more than this, the requester goes back N. It bounds the work for one packet too.
const MOST: usize = 2048;

pub(super) struct Holes {
    /// In order, and apart from each other.
    list: VecDeque<Hole>,
    share: Share,
}

#[derive(Clone, Copy)]
struct Hole {
    start: u64,
    end: u64,
    /// When it counts as lost, or came to.
    due: Instant,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It may only be late.
    Suspected,
    Lost,
    /// It has left again, before this packet.
    Resent {
        before: u64,
    },
}

impl Hole {
    fn packets(&self) -> u64 {
        self.end - self.start
    }
}

impl Holes {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { list: VecDeque::new(), share: budget.share() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.list = VecDeque::new();
        self.share.shrink(self.share.bytes());
    }

    /// The range must come after all holes.
    pub(super) fn add(
        &mut self,
        Range { start, end }: Range<u64>,
        due: Instant,
    ) -> Result<(), Status> {
        match self.list.back_mut() {
            _ if start >= end => Ok(()),
            Some(last) if (last.end, last.due, last.state) == (start, due, State::Suspected) => {
                last.end = end;
                Ok(())
            }
            _ => self.insert(self.list.len(), Hole { start, end, due, state: State::Suspected }),
        }
    }

    fn insert(&mut self, place: usize, hole: Hole) -> Result<(), Status> {
        let count = self.list.len();
        if count == self.list.capacity() {
            let more = count.max(4);
            if count >= MOST || !self.share.grow(more * size_of::<Hole>(), Budget::BYTES) {
                return Err(Status::INSUFFICIENT_RESOURCES);
            }
            self.list.try_reserve_exact(more).map_err(heap::exhausted)?;
        }
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        self.list.insert(place, hole);
        Ok(())
    }

    /// These packets have arrived. Returns the latest time at which some of them were given up as lost.
    pub(super) fn fill(&mut self, arrived: Range<u64>) -> Option<Instant> {
        let (mut place, mut given_up) =
            (self.list.partition_point(|it| it.end <= arrived.start), None);
        let overlaps = |hole: &&mut Hole| hole.start < arrived.end && !arrived.is_empty();
        while let Some(hole) = self.list.get_mut(place).filter(overlaps) {
            let old = *hole;
            given_up = given_up.max((old.state != State::Suspected).then_some(old.due));
            match (old.start < arrived.start, arrived.end < old.end) {
                (false, false) => drop(self.list.remove(place)),
                (false, true) => hole.start = arrived.end,
                (true, false) => (hole.end, place) = (arrived.start, place + 1),
                // If it cannot be split, what has arrived is sent again with the rest.
                (true, true) => {
                    if self.insert(place, Hole { end: arrived.start, ..old }).is_ok() {
                        self.list
                            .get_mut(place + 1)
                            .into_iter()
                            .for_each(|it| it.start = arrived.end);
                    }
                    break;
                }
            }
        }
        if self.is_empty() && self.share.bytes() != 0 {
            self.clear();
        }
        given_up
    }

    /// Packets before `end` have arrived, so what was resent before them should have too.
    pub(super) fn suspect_overtaken(&mut self, end: u64, due: Instant) {
        for hole in &mut self.list {
            if matches!(hole.state, State::Resent { before } if before < end) {
                (hole.state, hole.due) = (State::Suspected, due);
            }
        }
    }

    /// Gives up on those that are due. Returns how many holes and how many packets that is.
    pub(super) fn expire(&mut self, now: Instant) -> (u64, u64) {
        let due =
            self.list.iter_mut().filter(|hole| hole.state == State::Suspected && hole.due <= now);
        due.fold((0, 0), |(holes, packets), hole| {
            (hole.state, hole.due) = (State::Lost, now);
            (holes + 1, packets + hole.packets())
        })
    }

    pub(super) fn lose_all(&mut self) {
        self.list.iter_mut().for_each(|hole| hole.state = State::Lost);
    }

    pub(super) fn deadline(&self) -> Instant {
        let suspected = self.list.iter().filter(|hole| hole.state == State::Suspected);
        suspected.map(|hole| hole.due).min().unwrap_or(Instant::NEVER)
    }

    /// The packets that may still be on their way, and those that wait to be sent again.
    pub(super) fn count(&self) -> (u64, u64) {
        self.list.iter().fold((0, 0), |(on_the_way, lost), hole| match hole.state {
            State::Lost => (on_the_way, lost + hole.packets()),
            _ => (on_the_way + hole.packets(), lost),
        })
    }

    pub(super) fn has_resent(&self) -> bool {
        self.list.iter().any(|hole| matches!(hole.state, State::Resent { .. }))
    }

    pub(super) fn first_lost(&self) -> Option<Range<u64>> {
        self.list.iter().find(|hole| hole.state == State::Lost).map(|hole| hole.start..hole.end)
    }

    /// The [first lost](Self::first_lost) packets up to `end` have left again, before packet `before`.
    pub(super) fn note_resent(&mut self, end: u64, before: u64) {
        let Some(place) = self.list.iter().position(|hole| hole.state == State::Lost) else {
            return;
        };
        let Some(&lost) = self.list.get(place) else { return };
        let resent = Hole { end: end.min(lost.end), state: State::Resent { before }, ..lost };
        let joins = |it: &&mut Hole| (it.end, it.state) == (resent.start, resent.state);
        let rest = match place.checked_sub(1).and_then(|it| self.list.get_mut(it)).filter(joins) {
            Some(earlier) => {
                earlier.end = resent.end;
                Some(place)
            }
            None => self.insert(place, resent).is_ok().then_some(place + 1),
        };
        match (rest, self.list.get_mut(rest.unwrap_or(place))) {
            (Some(rest), _) if resent.end == lost.end => drop(self.list.remove(rest)),
            (Some(_), Some(rest)) => rest.start = resent.end,
            // It cannot be split. The rest of it is found missing again later.
            (None, Some(whole)) => whole.state = resent.state,
            (_, None) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_agree_with_a_state_for_each_packet() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let (mut holes, mut model) =
                (Holes::new(&Budget::new().unwrap()), alloc::vec::Vec::<Option<State>>::new());
            for step in 0..100 {
                let (now, length) = (Instant(step), model.len() as u64);
                match random.u8(..4) {
                    0 => {
                        let (arrived, missing) = (random.u64(..3), random.u64(..6));
                        holes.add(length + arrived..length + arrived + missing, now).unwrap();
                        model.extend((0..arrived).map(|_| None));
                        model.extend((0..missing).map(|_| Some(State::Suspected)));
                    }
                    1 => {
                        let start = random.u64(..=length);
                        let end = (start + random.u64(..5)).min(length);
                        holes.fill(start..end);
                        model[start as usize..end as usize].fill(None);
                    }
                    2 => {
                        holes.expire(now);
                        let suspected =
                            model.iter_mut().filter(|it| **it == Some(State::Suspected));
                        suspected.for_each(|it| *it = Some(State::Lost));
                    }
                    _ => {
                        let Some(lost) = holes.first_lost() else { continue };
                        let (end, before) = (random.u64(lost.start + 1..=lost.end), step / 20);
                        holes.note_resent(end, before);
                        model[lost.start as usize..end as usize]
                            .fill(Some(State::Resent { before }));
                    }
                }
                let mut flat = alloc::vec![None; model.len()];
                for hole in &holes.list {
                    assert!(hole.start < hole.end);
                    flat[hole.start as usize..hole.end as usize].fill(Some(hole.state));
                }
                let (on_the_way, lost) = holes.count();
                assert!(flat == model);
                assert_eq!((on_the_way + lost) as usize, model.iter().flatten().count());
            }
        }
    }
}
