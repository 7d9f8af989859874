//! A queue pair's rings, memory and completion queues, as the transport uses them.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;

use winverbs_abi::ring::{
    CompletionEntry, CompletionFlags, CompletionKind, Segment, SendEntry, SendFlags, SendOpcode,
    WorkStatus,
};
use winverbs_abi::{
    Access, Counter, Handle, QpAttributes, QpCreate, QpEvents, QpKind, QpState, Status, limits,
};
use winverbs_framework::{Platform, Shared, heap};
use winverbs_roce::rc::{Received, SendWork, WorkQueues, WorkResult};
use winverbs_roce::wire::{Payload, Reth, Room};

use super::segments::{Source, Ticket, for_each_piece, place, send_segment, send_segments};
use crate::device::counters::QpCounters;
use crate::memory::keys::Domain;
use crate::memory::window::Asker;
use crate::queue::cq::Cq;
use crate::queue::ring::{Receive, WorkRing};
use crate::queue::srq::Srq;

/// Entries of each ring flushed in one hold of the lock.
const FLUSH_BATCH: usize = 128;

pub(super) struct Queues<P: Platform> {
    pub(super) counters: QpCounters<P>,
    pub(super) events: QpEvents,
    /// Some of `events` have come since a waiter was last looked for.
    pub(super) has_news: bool,
    kind: QpKind,
    /// No send may begin.
    is_paused: bool,
    sends: WorkRing<P>,
    receives: Receives<P>,
    send_cq: Shared<Cq<P>>,
    receive_cq: Shared<Cq<P>>,
    domain: Domain<P>,
    max_send_segments: u32,
    max_inline_bytes: u32,
    max_receive_segments: u32,
    /// The fields that all completions of this queue pair have in common.
    template: CompletionEntry,
    peer_rights: Access,
    receive: Option<Receive>,
    /// The segments of `receive`. It has room for the most that one may have.
    receive_segments: Vec<Segment>,
    /// A ring or a completion queue has failed, so the queue pair must.
    is_broken: bool,
}

/// Where a queue pair's receives come from.
pub(super) enum Receives<P: Platform> {
    Own(WorkRing<P>),
    Shared(Shared<Srq<P>>),
}

impl<P: Platform> Queues<P> {
    pub(super) fn new(
        create: &QpCreate,
        mut sends: WorkRing<P>,
        receives: Receives<P>,
        [send_cq, receive_cq]: [Shared<Cq<P>>; 2],
        domain: Domain<P>,
        counters: QpCounters<P>,
    ) -> Result<Self, Status> {
        let mut receive_segments = Vec::new();
        let max_receive_segments = match &receives {
            Receives::Own(_) => create.max_receive_segments.into(),
            Receives::Shared(srq) => srq.max_segments,
        };
        receive_segments
            .try_reserve_exact(max_receive_segments as usize)
            .map_err(heap::exhausted)?;
        sends.want_doorbell(true);
        Ok(Self {
            counters,
            events: QpEvents::empty(),
            has_news: false,
            kind: QpKind::from_code(create.kind).ok_or(Status::INVALID_PARAMETER)?,
            is_paused: false,
            sends,
            receives,
            send_cq,
            receive_cq,
            domain,
            max_send_segments: create.max_send_segments.into(),
            max_inline_bytes: create.max_inline_bytes,
            max_receive_segments,
            template: CompletionEntry { qp_context: create.context, ..<_>::default() },
            peer_rights: Access::empty(),
            receive: None,
            receive_segments,
            is_broken: false,
        })
    }

    pub(super) fn name(&mut self, handle: Handle, number: u32) {
        (self.template.qp, self.template.qp_number) = (handle, number);
        self.domain.qp = handle;
    }

    pub(super) fn pd(&self) -> Handle {
        self.domain.pd
    }

    pub(super) fn shares_receives(&self) -> bool {
        matches!(self.receives, Receives::Shared(_))
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub(super) fn configure(&mut self, state: QpState, attributes: &QpAttributes) {
        self.peer_rights = Access::from_bits_truncate(attributes.access);
        self.is_paused = state == QpState::SendDrained;
        self.template.peer_qp = attributes.peer_qp;
        self.template.pkey_index = attributes.pkey_index;
        self.sends.publish_state(state as u32);
        if let Receives::Own(receives) = &mut self.receives {
            receives.publish_state(state as u32);
            // A receive needs attention only to be flushed.
            receives.want_doorbell(state == QpState::Error);
        }
    }

    /// The driver is sure to come back to the send ring, so posting need not call it.
    pub(super) fn silence_doorbell(&mut self) {
        self.sends.want_doorbell(false);
    }

    /// Forgets all posted work.
    pub(super) fn reset(&mut self) {
        self.sends.discard();
        match self.receives {
            Receives::Own(ref mut receives) => receives.discard(),
            // Only a completion can tell the shared queue's owner which receive this was.
            Receives::Shared(_) => self.complete_receive(Err(WorkStatus::Flushed)),
        }
        self.sends.want_doorbell(true);
        (self.receive, self.is_broken, self.events) = (None, false, QpEvents::empty());
    }

    /// Completes some posted work as flushed, and tells whether there may be more.
    pub(super) fn flush(&mut self, receives_too: bool) -> bool {
        for _ in 0..FLUSH_BATCH {
            let send = self.next_send().map(|work| self.complete_send(work, WorkStatus::Flushed));
            let may_begin = self.receive.is_some() || !self.shares_receives();
            if receives_too && may_begin && self.begin_receive() {
                self.complete_receive(Err(WorkStatus::Flushed));
            } else if send.is_none() {
                return false;
            }
        }
        true
    }

    /// The next entry's index and header, and its first segment, which every entry has room for.
    #[inline]
    fn pop_send(&mut self) -> Option<(u32, SendEntry, Segment)> {
        loop {
            match self.sends.pop(|index, slot| Ok((index, slot.read(0)?, send_segment(slot, 0)?))) {
                Ok(Some(posted)) => return Some(posted),
                popped => self.is_broken |= popped.is_err(),
            }
            if !self.sends.want_doorbell(true) {
                return None;
            }
        }
    }

    #[inline(always)]
    fn decode(&self, (index, entry, first): (u32, SendEntry, Segment)) -> SendWork<Ticket> {
        let mut work = SendWork {
            ticket: Ticket { id: entry.id, index, source: Source::Inline },
            opcode: SendOpcode::from_code(entry.opcode).unwrap_or(SendOpcode::Send),
            flags: SendFlags::from_bits_truncate(entry.flags),
            length: 0,
            remote_address: entry.remote_address,
            remote_key: entry.remote_key,
            immediate: entry.immediate,
            compare: entry.compare,
            swap_or_add: entry.swap_or_add,
            fault: None,
        };
        let is_inline = work.flags.contains(SendFlags::INLINE);
        if (work.opcode as u8, work.flags.bits()) != (entry.opcode, entry.flags)
            || entry.count > if is_inline { self.max_inline_bytes } else { self.max_send_segments }
            || (is_inline && work.opcode.fetches())
            || !work.opcode.suits(self.kind)
        {
            work.fault = Some(WorkStatus::LocalOperation);
        } else if work.opcode.is_local() {
            // It has no memory of its own, whatever the entry says.
        } else if is_inline {
            work.length = entry.count;
        } else if entry.count == 1 {
            work.ticket.source = Source::One(first);
        } else {
            work.ticket.source = Source::List { count: entry.count };
        }
        work
    }

    /// Checks all segments, so that faulty work sends nothing, and returns their length.
    #[inline]
    fn measure(&mut self, ticket: Ticket, opcode: SendOpcode) -> Result<u32, WorkStatus> {
        let rights = if opcode.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
        let mut total = 0;
        for segment in send_segments(&self.sends, &ticket) {
            let Segment { address, length, key } = segment?;
            if length != 0 {
                self.domain.access(key, address, length as usize, rights, |_| Ok(()))?;
            }
            total += u64::from(length);
        }
        let total = u32::try_from(total).ok().filter(|total| *total <= limits::MESSAGE_BYTES);
        total.ok_or(WorkStatus::LocalLength)
    }
}

impl<P: Platform> WorkQueues for Queues<P> {
    type Ticket = Ticket;

    #[inline]
    fn send_depth(&self) -> usize {
        self.sends.depth() as usize
    }

    #[inline]
    fn has_nothing_to_send(&self) -> bool {
        self.sends.is_idle()
    }

    /// Inlined, the work is built where the transport keeps it. A copy would stall on its fields.
    #[inline(always)]
    fn next_send(&mut self) -> Option<SendWork<Ticket>> {
        if self.is_paused {
            return None;
        }
        let posted = self.pop_send()?;
        let mut work = self.decode(posted);
        if !matches!(work.ticket.source, Source::Inline) {
            match self.measure(work.ticket, work.opcode) {
                Ok(length) => work.length = length,
                Err(status) => work.fault = Some(status),
            }
        }
        Some(work)
    }

    #[inline]
    fn gather(&mut self, work: &Ticket, offset: u32, mut into: Room<'_>) -> WorkResult {
        if let Source::Inline = work.source {
            let start = size_of::<SendEntry>() + offset as usize;
            let copied = self
                .sends
                .revisit(work.index, |slot| into.fill(0, slot.part(start, into.length())?));
            return copied.map_err(|_| WorkStatus::LocalOperation);
        }
        let (segments, range) = (send_segments(&self.sends, work), (offset, into.length()));
        for_each_piece(&mut self.domain, segments, range, Access::empty(), |memory, range| {
            into.fill(range.start, memory)
        })
    }

    #[inline]
    fn scatter(&mut self, work: &Ticket, offset: u32, from: Payload<'_>) -> WorkResult {
        place(&mut self.domain, send_segments(&self.sends, work), offset, from)
    }

    #[inline]
    fn complete_send(&mut self, work: SendWork<Ticket>, status: WorkStatus) {
        if status == WorkStatus::Success && !work.flags.contains(SendFlags::SIGNALLED) {
            return;
        }
        let kind = match work.opcode {
            SendOpcode::Write | SendOpcode::WriteImmediate => CompletionKind::Write,
            SendOpcode::Read => CompletionKind::Read,
            SendOpcode::CompareSwap => CompletionKind::CompareSwap,
            SendOpcode::FetchAdd => CompletionKind::FetchAdd,
            SendOpcode::BindWindow => CompletionKind::BindWindow,
            SendOpcode::LocalInvalidate => CompletionKind::LocalInvalidate,
            _ => CompletionKind::Send,
        };
        let entry = CompletionEntry {
            id: work.ticket.id,
            index: work.ticket.index,
            kind: kind as u32,
            status: status as u32,
            length: if status == WorkStatus::Success { work.length } else { 0 },
            ..self.template
        };
        self.is_broken |= self.send_cq.push(&entry, false).is_err();
    }

    fn work_locally(&mut self, work: &SendWork<Ticket>) -> WorkResult {
        match work.opcode {
            SendOpcode::BindWindow => self.domain.bind(work),
            _ => self.domain.invalidate(work.immediate, Asker::Owner),
        }
    }

    #[inline]
    fn begin_receive(&mut self) -> bool {
        if self.receive.is_some() {
            return true;
        }
        let (segments, most) = (&mut self.receive_segments, self.max_receive_segments);
        let popped = match &mut self.receives {
            Receives::Own(ring) => ring.pop_receive(segments, most),
            Receives::Shared(srq) => srq.pop(segments),
        };
        self.is_broken |= popped.is_err();
        self.receive = popped.ok().flatten();
        self.receive.is_some()
    }

    #[inline]
    fn place_receive(&mut self, offset: u32, from: Payload<'_>) -> WorkResult {
        if self.receive.as_ref().is_none_or(|receive| !receive.is_valid) {
            return Err(WorkStatus::LocalOperation);
        }
        place(&mut self.domain, self.receive_segments.iter().copied().map(Ok), offset, from)
    }

    #[inline]
    fn complete_receive(&mut self, outcome: Result<Received, WorkStatus>) {
        let Some(Receive { id, index, .. }) = self.receive.take() else { return };
        let kind = CompletionKind::Receive as u32;
        let mut entry = CompletionEntry { id, index, kind, ..self.template };
        match &outcome {
            Ok(received) => {
                entry.length = received.length;
                if received.by_write {
                    entry.kind = CompletionKind::ReceiveWrite as u32;
                }
                let mut flags = CompletionFlags::empty();
                flags.set(CompletionFlags::IMMEDIATE, received.immediate.is_some());
                flags.set(CompletionFlags::INVALIDATED, received.invalidated.is_some());
                flags.set(CompletionFlags::ROUTING_HEADER, received.source_qp.is_some());
                entry.flags = flags.bits();
                entry.immediate = received.immediate.or(received.invalidated).unwrap_or(0);
                entry.peer_qp = received.source_qp.unwrap_or(entry.peer_qp);
            }
            Err(status) => entry.status = *status as u32,
        }
        let solicited = outcome.is_ok_and(|received| received.solicited);
        self.is_broken |= self.receive_cq.push(&entry, solicited).is_err();
    }

    fn allows(&self, right: Access) -> bool {
        self.peer_rights.contains(right)
    }

    #[inline]
    fn check_remote(&mut self, range: Reth, right: Access) -> WorkResult {
        self.domain.access(range.key, range.address, range.length as usize, right, |_| Ok(()))
    }

    #[inline]
    fn write_remote(&mut self, address: u64, key: u32, from: Payload<'_>) -> WorkResult {
        let length = from.length();
        self.domain
            .access(key, address, length, Access::REMOTE_WRITE, |to| from.place(0..length, to))
    }

    #[inline]
    fn read_remote(&mut self, address: u64, key: u32, mut into: Room<'_>) -> WorkResult {
        let length = into.length();
        self.domain.access(key, address, length, Access::REMOTE_READ, |from| into.fill(0, from))
    }

    fn update_remote(
        &mut self,
        address: u64,
        key: u32,
        update: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, WorkStatus> {
        self.domain.access(key, address, size_of::<u64>(), Access::REMOTE_ATOMIC, |memory| {
            let (Ok(old) | Err(old)) = memory.double_word(0)?.fetch_update(SeqCst, SeqCst, update);
            Ok(old)
        })
    }

    fn invalidate_remote(&mut self, key: u32) -> WorkResult {
        self.domain.invalidate(key, Asker::Peer)
    }

    fn count(&mut self, counter: Counter) {
        self.counters.add(counter, 1);
    }

    fn report(&mut self, event: QpEvents) {
        (self.events, self.has_news) = (self.events | event, true);
    }
}
