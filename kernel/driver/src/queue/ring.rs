//! The driver's end of a send or receive ring. It keeps its own index and trusts nothing in the ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::fence;

use winverbs_abi::ring::{ReceiveEntry, Segment};
use winverbs_abi::{OutOfBounds, Span};
use winverbs_framework::{PinnedRing, Platform};

use crate::memory::MemoryHold;

pub(crate) struct WorkRing {
    memory: PinnedRing,
    consumed: u32,
    /// What we last wrote to the ring's signal word.
    wants_doorbell: bool,
}

/// A receive that has left its ring.
pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) index: u32,
    /// Of its segments, as the entry claims.
    pub(crate) count: u32,
}

impl WorkRing {
    pub(crate) fn new(memory: PinnedRing) -> Self {
        Self { memory, consumed: 0, wants_doorbell: false }
    }

    #[inline]
    pub(crate) fn depth(&self) -> u32 {
        self.memory.depth()
    }

    /// The producer has copied its index and the entries that wait.
    pub(crate) fn move_to(&mut self, memory: PinnedRing) {
        self.memory = memory;
    }

    /// Takes the next entry, if there is one, with its index. It fails if the memory is revoked, or
    /// the ring impossible. The producer can still change the entry: copy it out, then check it.
    #[inline(always)]
    pub(crate) fn pop<'h, P: Platform>(
        &mut self,
        hold: &'h MemoryHold<'_, P>,
    ) -> Result<Option<(u32, Span<'h>)>, OutOfBounds> {
        let (ring, index) = (self.memory.get(hold).ok_or(OutOfBounds)?, self.consumed);
        match ring.producer.load(Acquire).wrapping_sub(index) {
            0 => Ok(None),
            waiting if waiting > ring.depth() => Err(OutOfBounds),
            _ => {
                self.consumed = index.wrapping_add(1);
                Ok(Some((index, ring.entry(index))))
            }
        }
    }

    /// Takes the next entry of a receive ring. `segments` is as long as one may have, and its start
    /// gets those of this one.
    #[inline(always)]
    pub(crate) fn pop_receive<P: Platform>(
        &mut self,
        hold: &MemoryHold<'_, P>,
        segments: &mut [Segment],
    ) -> Result<Option<Receive>, OutOfBounds> {
        let Some((index, slot)) = self.pop(hold)? else { return Ok(None) };
        let ReceiveEntry { id, count, .. } = slot.read(0)?;
        let segment = |position: usize| {
            slot.read(size_of::<ReceiveEntry>() + position * size_of::<Segment>())
        };
        match segments.get_mut(..count as usize) {
            Some([only]) => *only = segment(0)?,
            list => (0..)
                .zip(list.unwrap_or_default())
                .try_for_each(|(position, to)| segment(position).map(|it| *to = it))?,
        }
        Ok(Some(Receive { id, index, count }))
    }

    /// Entries that are posted and not taken.
    pub(crate) fn waiting<P: Platform>(&self, hold: &MemoryHold<'_, P>) -> u32 {
        self.posted(hold).map_or(0, |posted| posted.wrapping_sub(self.consumed))
    }

    /// Nothing is posted, and the next post will ring the doorbell.
    #[inline(always)]
    pub(crate) fn is_idle<P: Platform>(&self, hold: &MemoryHold<'_, P>) -> bool {
        self.wants_doorbell && self.posted(hold) == Some(self.consumed)
    }

    /// Lends an entry that was taken and has not completed. Its producer may have changed it.
    #[inline]
    pub(crate) fn revisit<'h, P: Platform>(
        &self,
        hold: &'h MemoryHold<'_, P>,
        index: u32,
    ) -> Result<Span<'h>, OutOfBounds> {
        self.memory.get(hold).map(|ring| ring.entry(index)).ok_or(OutOfBounds)
    }

    /// Returns true if this turns the doorbell on. The caller must then look at the ring once
    /// more, as an entry may have been posted without one.
    #[inline]
    pub(crate) fn want_doorbell<P: Platform>(
        &mut self,
        hold: &MemoryHold<'_, P>,
        wanted: bool,
    ) -> bool {
        if self.wants_doorbell == wanted {
            return false;
        }
        self.wants_doorbell = wanted;
        self.memory.get(hold).inspect(|ring| ring.signal.store(wanted.into(), Relaxed));
        fence(SeqCst);
        wanted
    }

    pub(crate) fn publish_state<P: Platform>(&self, hold: &MemoryHold<'_, P>, state: u32) {
        self.memory.get(hold).inspect(|ring| ring.state.store(state, Release));
    }

    /// Drops all posted entries without completing them.
    pub(crate) fn discard<P: Platform>(&mut self, hold: &MemoryHold<'_, P>) {
        self.consumed = self.posted(hold).unwrap_or(0);
    }

    #[inline(always)]
    fn posted<P: Platform>(&self, hold: &MemoryHold<'_, P>) -> Option<u32> {
        self.memory.get(hold).map(|ring| ring.producer.load(Acquire))
    }
}
