//! Turning posted work into packets that nobody will acknowledge.

use alloc::vec::Vec;

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Span, Status};
use winverbs_framework::heap;

use crate::Psn;
use crate::wire::{Batch, Deth, Transport};
use crate::work::{Path, SendWork, WorkQueues};

/// Bounds the work in one batch, local work included.
const WORK_AT_ONCE: usize = 64;

pub struct Sender<Ticket> {
    next: Psn,
    /// With the bytes of it that have been sent.
    current: Option<(SendWork<Ticket>, u32)>,
    /// Work whose last packet is in the batch. It completes once that has left, since its owner
    /// may then exit.
    leaving: Vec<SendWork<Ticket>>,
}

/// Where the current work goes.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub path: Path,
    /// What goes before each packet.
    pub prefix: &'a [u8],
    /// Present for a datagram.
    pub deth: Option<Deth>,
}

/// Why no packet was added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Send the batch, which may be empty, and call again.
    BatchFull,
    /// The work has completed with an error, so the send queue must stop.
    Failed,
}

impl<Ticket> Sender<Ticket> {
    pub fn new(first: Psn) -> Result<Self, Status> {
        // With room for one, a later failure to grow only makes the batches smaller.
        let mut leaving = Vec::new();
        leaving.try_reserve_exact(1).map_err(heap::exhausted)?;
        Ok(Self { next: first, current: None, leaving })
    }

    pub fn next_psn(&self) -> Psn {
        self.next
    }

    pub fn is_busy(&self) -> bool {
        self.current.is_some() || !self.leaving.is_empty()
    }

    /// The last batch has left.
    #[inline]
    pub fn note_sent(&mut self, queues: &mut impl WorkQueues<Ticket = Ticket>) {
        self.leaving.drain(..).for_each(|work| queues.complete_send(&work, WorkStatus::Success));
    }

    /// The work that the next packet belongs to. The caller may give it a fault.
    #[inline]
    pub fn current(
        &mut self,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Option<&mut SendWork<Ticket>> {
        if self.current.is_none() {
            self.current = queues.next_send().map(|work| (work, 0));
        }
        self.current.as_mut().map(|(work, _)| work)
    }

    /// Adds one packet of the current work, or does that work if it is local, and returns the
    /// bytes of payload added.
    #[inline]
    pub fn push(
        &mut self,
        Target { path, prefix, deth }: &Target<'_>,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
        batch: &mut Batch<'_>,
    ) -> Result<u32, Stop> {
        let has_room = self.leaving.len() < WORK_AT_ONCE && self.leaving.try_reserve(1).is_ok();
        let (work, offset) = self.current.as_mut().filter(|_| has_room).ok_or(Stop::BatchFull)?;
        let length = (work.length - *offset).min(path.mtu.bytes());
        let pushed = match work.fault {
            Some(status) => Err(status),
            None if deth.is_some() && length < work.length => Err(WorkStatus::LocalLength),
            None if work.opcode.is_local() => queues.work_locally(work).map(|()| true),
            None => {
                let transport = deth.map_or(Transport::Unreliable, |_| Transport::Datagram);
                let (bytes, kind) =
                    ((*offset, length), (work.opcode, work.position((*offset, length))));
                let mut headers = work.headers((transport, path), self.next, kind, bytes);
                headers.deth = deth.unwrap_or_default();
                let fill = |into: Span<'_>| queues.gather(&work.ticket, *offset, into);
                let pushed = batch.push((prefix, &headers), length, fill);
                self.next = self.next.after((pushed == Ok(true)).into());
                pushed
            }
        };
        match pushed {
            Ok(true) => *offset += length,
            Ok(false) => return Err(Stop::BatchFull),
            Err(status) => return Err(self.fail(status, queues)),
        }
        let done = self.current.take_if(|(work, offset)| *offset == work.length);
        #[expect(clippy::disallowed_methods, reason = "room is reserved before work is taken")]
        self.leaving.extend(done.map(|(work, _)| work));
        Ok(length)
    }

    /// Fails the current work in its turn.
    pub fn fail(
        &mut self,
        status: WorkStatus,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Stop {
        match self.current.take_if(|_| self.leaving.is_empty()) {
            Some((work, _)) => {
                queues.complete_send(&work, status);
                Stop::Failed
            }
            None => {
                self.current.iter_mut().for_each(|(work, _)| work.fault = Some(status));
                Stop::BatchFull
            }
        }
    }

    pub fn flush(&mut self, queues: &mut impl WorkQueues<Ticket = Ticket>) {
        self.note_sent(queues);
        if let Some((work, _)) = self.current.take() {
            queues.complete_send(&work, WorkStatus::Flushed);
        }
    }
}
