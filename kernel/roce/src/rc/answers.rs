//! The responses to reads and atomics that have yet to leave.

use alloc::collections::VecDeque;

use winverbs_abi::{Counter, Span, limits};
use winverbs_framework::heap::{self, Owned};

use super::digests::Digests;
use super::{Path, Pause, WorkQueues};
use crate::wire::{Batch, Nak, Opcode, Operation, Position, Reth, Syndrome};
use crate::{Mtu, Psn};

const DEPTH: usize = limits::READ_DEPTH as usize;

/// Each list grows to at most `DEPTH`, and takes no memory if the peer never needs it.
pub(super) struct Answers {
    /// Repairs, and then the others in the order of their sequence numbers.
    waiting: VecDeque<Answer>,
    /// What the latest atomics found. A requester can still be waiting only for these.
    results: VecDeque<(Psn, u64)>,
    /// Only for a peer that may ask for repairs.
    digests: Option<Owned<Digests>>,
    pub(super) resources: u8,
}

struct Answer {
    /// Of its next packet.
    psn: Psn,
    content: Content,
    cause: Cause,
}

/// Only a new answer holds a resource, since the requester may have had the others already.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    New,
    /// The requester has gone back, and will ask again for everything from here on.
    Repeat,
    /// The requester keeps the responses that came after this one.
    Repair,
}

enum Content {
    Read {
        remaining: Reth,
        has_begun: bool,
    },
    Atomic {
        original: u64,
    },
    /// A repair has found that the memory has changed, so the requester must go back N.
    Nak,
}

/// Why a response could not be made.
enum Obstacle {
    Denied,
    Changed,
}

impl Answer {
    fn last_psn(&self, mtu: Mtu) -> Psn {
        match self.content {
            Content::Read { remaining, .. } => {
                self.psn.after(mtu.packets_for(remaining.length) - 1)
            }
            Content::Atomic { .. } | Content::Nak => self.psn,
        }
    }
}

impl Answers {
    pub(super) const MOST_BYTES: usize = DEPTH * (size_of::<Answer>() + size_of::<(Psn, u64)>());

    pub(super) const fn new(resources: u8) -> Self {
        Self { waiting: VecDeque::new(), results: VecDeque::new(), digests: None, resources }
    }

    pub(super) fn keep_digests(&mut self, digests: Owned<Digests>) {
        self.digests = Some(digests);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        let (most, is_new) = (self.resources.into(), |it: &&Answer| it.cause == Cause::New);
        self.waiting.len() < most || self.waiting.iter().filter(is_new).count() < most
    }

    /// False if memory is too short to take one more request.
    pub(super) fn reserve(&mut self, is_atomic: bool) -> bool {
        fn reserve<T>(list: &mut VecDeque<T>) -> bool {
            list.len() == DEPTH || list.try_reserve(1).is_ok()
        }
        reserve(&mut self.waiting) && (!is_atomic || reserve(&mut self.results))
    }

    pub(super) fn clear(&mut self) {
        self.waiting.clear();
    }

    pub(super) fn add_read(&mut self, psn: Psn, remaining: Reth, mtu: Mtu) {
        if let Some(digests) = &mut self.digests {
            let packets = mtu.packets_for(remaining.length) as usize;
            digests.keep_at_least(packets.saturating_mul(self.resources.into()));
        }
        let content = Content::Read { remaining, has_begun: false };
        self.push(Answer { psn, content, cause: Cause::New });
    }

    pub(super) fn add_atomic(&mut self, psn: Psn, original: u64) {
        if self.results.len() == DEPTH {
            self.results.pop_front();
        }
        let _is_reserved = heap::push_back(&mut self.results, (psn, original));
        self.push(Answer { psn, content: Content::Atomic { original }, cause: Cause::New });
    }

    /// A read is done again.
    pub(super) fn repeat_read(&mut self, request: (Psn, bool), remaining: Reth, mtu: Mtu) {
        self.repeat(request, Content::Read { remaining, has_begun: false }, mtu);
    }

    /// An atomic is only answered again, and one that is too old to be awaited not at all.
    pub(super) fn repeat_atomic(&mut self, request @ (psn, _): (Psn, bool), mtu: Mtu) {
        if let Some(&(_, original)) = self.results.iter().rev().find(|(done, _)| *done == psn) {
            self.repeat(request, Content::Atomic { original }, mtu);
        }
    }

    fn repeat(&mut self, (psn, is_repair): (Psn, bool), content: Content, mtu: Mtu) {
        if is_repair {
            // The original of a probe may still be waiting here.
            let is_coming =
                |it: &Answer| psn.ahead_of(it.psn) >= 0 && it.last_psn(mtu).ahead_of(psn) >= 0;
            let place = self.waiting.iter().take_while(|it| it.cause == Cause::Repair).count();
            if self.waiting.len() < DEPTH
                && !self.waiting.iter().any(is_coming)
                && self.waiting.try_reserve(1).is_ok()
            {
                #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
                self.waiting.insert(place, Answer { psn, content, cause: Cause::Repair });
            }
            return;
        }
        while self.waiting.back().is_some_and(|last| last.last_psn(mtu).ahead_of(psn) >= 0) {
            self.waiting.pop_back();
        }
        self.push(Answer { psn, content, cause: Cause::Repeat });
    }

    fn push(&mut self, answer: Answer) {
        if self.waiting.len() == DEPTH
            && self.waiting.front().is_some_and(|oldest| oldest.cause != Cause::New)
        {
            self.waiting.pop_front();
        }
        // If there is no room even so, the requester's retry brings the request back.
        if self.waiting.len() < DEPTH {
            let _ = heap::push_back(&mut self.waiting, answer);
        }
    }

    /// The error is the packet at which a read has lost its memory. Nothing is left waiting then.
    #[inline]
    pub(super) fn poll_transmit(
        &mut self,
        path: &Path,
        msn: u32,
        queues: &mut impl WorkQueues,
        batch: &mut Batch<'_>,
    ) -> Result<Pause, Psn> {
        while let Some(answer) = self.waiting.front_mut() {
            let (psn, cause) = (answer.psn, answer.cause);
            let headers = |operation, position| {
                let mut headers = path.headers(Opcode::reliable(operation, position), psn);
                headers.aeth.msn = msn;
                headers
            };
            let (remaining, has_begun) = match &mut answer.content {
                Content::Read { remaining, has_begun } => (remaining, has_begun),
                Content::Atomic { original } => {
                    let mut headers = headers(Operation::AtomicAcknowledge, Position::Only);
                    headers.atomic_result = *original;
                    if !batch.push_bytes(&headers, &[]) {
                        return Ok(Pause::BatchFull);
                    }
                    self.waiting.pop_front();
                    continue;
                }
                Content::Nak => {
                    let mut headers = headers(Operation::Acknowledge, Position::Only);
                    headers.aeth.syndrome = Syndrome::Nak(Nak::Sequence);
                    if !batch.push_bytes(&headers, &[]) {
                        return Ok(Pause::BatchFull);
                    }
                    queues.count(Counter::NaksSent);
                    self.waiting.pop_front();
                    continue;
                }
            };
            let length =
                remaining.length.min(batch.numbers_per_packet(path.mtu) * path.mtu.bytes());
            let position = Position::new(!*has_begun, length == remaining.length);
            let fill = |into: Span<'_>| {
                if length != 0 {
                    let read = queues.read_remote(remaining.address, remaining.key, into);
                    read.map_err(|_| Obstacle::Denied)?;
                }
                match (&mut self.digests, cause) {
                    (Some(digests), Cause::Repair) if !digests.is_unchanged(psn, into) => {
                        return Err(Obstacle::Changed);
                    }
                    (Some(digests), Cause::New | Cause::Repeat) => digests.record(psn, into),
                    _ => {}
                }
                Ok(())
            };
            match batch.push((&[], &headers(Operation::ReadResponse, position)), length, fill) {
                Ok(false) => return Ok(Pause::BatchFull),
                Ok(true) if position.is_last() => drop(self.waiting.pop_front()),
                Ok(true) => {
                    remaining.address = remaining.address.wrapping_add(length.into());
                    remaining.length -= length;
                    (answer.psn, *has_begun) = (psn.after(path.mtu.packets_for(length)), true);
                }
                Err(Obstacle::Changed) => answer.content = Content::Nak,
                // The region may have been deregistered once the first answer was through, so a
                // stale repeat proves nothing. A requester that still waits times out.
                Err(Obstacle::Denied) if cause != Cause::New => drop(self.waiting.pop_front()),
                Err(Obstacle::Denied) => {
                    self.waiting.clear();
                    return Err(psn);
                }
            }
        }
        Ok(Pause::Idle)
    }
}
