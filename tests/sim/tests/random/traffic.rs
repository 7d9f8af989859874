//! The model of the verbs: random work between two ends, and what its completions must say.

use winverbs_abi::ring::SendOpcode::*;
use winverbs_abi::ring::{
    CompletionEntry, CompletionFlags, ROUTING_HEADER_BYTES, Segment, SendEntry, SendFlags,
    WorkStatus,
};
use winverbs_abi::{Access, QpKind};
use zerocopy::IntoBytes;

use crate::end::{End, Layout, Message, WORKS, Window, Work};
use crate::memory::Change;
use crate::run::Seen;

/// Two ends, seen from the one that acts.
pub(crate) struct Traffic<'a> {
    pub(crate) own: &'a mut End,
    pub(crate) peer: &'a mut End,
    pub(crate) layout: Layout,
    pub(crate) mtu: usize,
    /// Something has happened that may fail work.
    pub(crate) is_disturbed: &'a mut bool,
    pub(crate) seen: &'a Seen,
}

impl Traffic<'_> {
    fn kind(&self) -> QpKind {
        self.own.side.kind
    }

    /// A receive leaves the end of its slot alone.
    fn capacity(&self) -> usize {
        self.layout.slot_bytes - 8
    }

    /// A range in up to three pieces.
    fn pieces(&self, offset: usize, length: usize, random: &mut fastrand::Rng) -> Vec<Segment> {
        let mut cuts: Vec<_> = (0..random.u8(..3)).map(|_| random.usize(..=length)).collect();
        cuts.extend([0, length]);
        cuts.sort_unstable();
        cuts.windows(2).map(|cut| self.own.side.segment(offset + cut[0], cut[1] - cut[0])).collect()
    }

    pub(crate) fn post_receive(&mut self, random: &mut fastrand::Rng) {
        let (offset, length) = (self.layout.receive(self.own.receives_posted), self.capacity());
        self.own.shadow.open(offset, Change::Any { length });
        self.own.receives_posted += 1;
        self.own.side.post_receive(&self.pieces(offset, length, random));
    }

    /// `datagram` addresses the work of a datagram queue pair.
    pub(crate) fn post_send(&mut self, datagram: Option<SendEntry>, random: &mut fastrand::Rng) {
        let (layout, slot) = (self.layout, self.own.works_posted);
        let choices = [
            Send,
            SendImmediate,
            Write,
            WriteImmediate,
            Read,
            FetchAdd,
            CompareSwap,
            BindWindow,
            SendInvalidate,
        ];
        let opcode = random
            .choice(choices.into_iter().filter(|one| self.may_post(*one)).collect::<Vec<_>>())
            .unwrap();
        let most = if datagram.is_some() {
            self.capacity() - ROUTING_HEADER_BYTES
        } else {
            self.capacity()
        };
        let length = match opcode {
            FetchAdd | CompareSwap => 8,
            BindWindow => 0,
            _ if random.bool() => random.usize(..=most),
            _ => (self.mtu * random.usize(..4) + random.usize(..3)).saturating_sub(1).min(most),
        };
        let mut bytes = vec![0; if datagram.is_some() { length.min(4096) } else { length }];
        random.fill(&mut bytes);
        let is_last = slot + 1 == self.own.works_wanted;
        let is_signalled = is_last || slot % 4 == 3 || opcode.fetches() || random.bool();
        let mut entry = SendEntry {
            opcode: opcode as u8,
            flags: (SendFlags::SIGNALLED.bits() * u8::from(is_signalled))
                | random
                    .choice([0, 0, SendFlags::FENCE.bits(), SendFlags::SOLICITED.bits()])
                    .unwrap(),
            immediate: slot as u32,
            ..datagram.unwrap_or(SendEntry {
                remote_address: layout.remote(slot) as u64,
                remote_key: self.peer.open.remote_key,
                ..SendEntry::default()
            })
        };
        let mut work =
            Work { slot, opcode, is_signalled, is_illegal: false, bytes, receives_taken: 0 };
        if datagram.is_none() && random.u8(..40) == 0 {
            self.break_a_rule(&mut work, &mut entry, random);
        }
        self.prepare(&mut work, &mut entry, random);

        let (offset, length) = (layout.local(slot), work.bytes.len());
        let inline =
            (!opcode.fetches() && length <= 600 && random.u8(..4) == 0).then(|| work.bytes.clone());
        self.own.in_progress.push_back(work);
        self.own.works_posted += 1;
        match inline {
            Some(bytes) => {
                (entry.count, entry.flags) =
                    (length as u32, entry.flags | SendFlags::INLINE.bits());
                self.own.side.post_send_bytes(entry, &bytes);
            }
            None => self.own.side.post_send(entry, &self.pieces(offset, length, random)),
        }
    }

    fn may_post(&self, opcode: winverbs_abi::ring::SendOpcode) -> bool {
        match opcode {
            _ if !opcode.suits(self.kind()) => false,
            // The immediate data tells which message an unreliable one is.
            Send => self.kind() == QpKind::Reliable,
            BindWindow => self.own.window == Window::Unbound,
            SendInvalidate => self.peer.window == Window::Bound,
            _ => true,
        }
    }

    fn break_a_rule(&mut self, work: &mut Work, entry: &mut SendEntry, random: &mut fastrand::Rng) {
        let (layout, length) = (self.layout, work.bytes.len() as u64);
        match (work.opcode, random.u8(..5)) {
            (Send, _) => work.bytes.resize(self.capacity() + 1, 1),
            (SendImmediate | SendInvalidate | BindWindow, _) => return,
            (Write | WriteImmediate | Read, _) if length == 0 => return,
            (Write, 0) if self.peer.window == Window::Returned => {
                entry.remote_key = self.peer.window_key
            }
            (Write | WriteImmediate | Read, 1) => {
                entry.remote_address = layout.remote(WORKS) as u64 - length + 1;
                // A long read goes in pieces, of which only the last is refused.
                if work.opcode == Read {
                    let permitted = Change::Any { length: work.bytes.len() - 1 };
                    self.own.shadow.open(layout.local(work.slot), permitted);
                }
            }
            (Write | WriteImmediate | Read, 2) => {
                entry.remote_address = layout.counter() as u64 - 1
            }
            (opcode, 3) if opcode != Read => entry.remote_key = self.peer.read_only.remote_key,
            _ => entry.remote_key ^= 1 << random.u8(..8),
        }
        self.seen.note("illegal work");
        work.is_illegal = true;
        *self.is_disturbed |= self.kind() == QpKind::Reliable;
    }

    /// Sets both ends' memory up for the work, and records what it may change.
    fn prepare(&mut self, work: &mut Work, entry: &mut SendEntry, random: &mut fastrand::Rng) {
        let (own, peer, layout) = (&mut *self.own, &mut *self.peer, self.layout);
        let (local, remote) = (layout.local(work.slot), layout.remote(work.slot));
        let is_permitted = !work.is_illegal && peer.is_open_to_peer && !peer.is_gone;
        match work.opcode {
            BindWindow => {
                (entry.remote_key, entry.immediate) = (own.window_key, Access::REMOTE_WRITE.bits());
                (entry.remote_address, own.window) = (layout.remote(0) as u64, Window::Binding);
                entry.compare = layout.local(WORKS) as u64;
                entry.swap_or_add = own.open.local_key.into();
            }
            Read => peer.write(remote, &work.bytes),
            FetchAdd | CompareSwap => {
                let held = own.atomics_posted;
                work.bytes = held.as_bytes().to_vec();
                (entry.remote_address, entry.compare) = (layout.counter() as u64, held);
                entry.swap_or_add = if work.opcode == FetchAdd { 1 } else { held + 1 };
                if is_permitted && held == 0 {
                    peer.shadow.open(layout.counter(), Change::Any { length: 8 });
                }
                own.atomics_posted += u64::from(!work.is_illegal);
            }
            Write | WriteImmediate if is_permitted => {
                peer.shadow.open(remote, Change::To(work.bytes.clone()));
                if peer.window == Window::Bound && random.bool() {
                    entry.remote_key = peer.window_key;
                    self.seen.note("a write through a window");
                }
            }
            SendInvalidate => (entry.immediate, peer.window) = (peer.window_key, Window::Returned),
            _ => {}
        }
        if !work.opcode.fetches() {
            own.write(local, &work.bytes);
        } else if !work.is_illegal {
            own.shadow.open(local, Change::To(work.bytes.clone()));
        }
        if matches!(work.opcode, Send | SendImmediate | SendInvalidate | WriteImmediate) {
            let Work { opcode, slot, is_illegal, .. } = *work;
            own.messages.push(Message { opcode, slot, is_illegal, bytes: work.bytes.clone() });
        }
        work.receives_taken = own.messages.len();
    }

    /// Checks the completions that are there, and tells whether there were any.
    pub(crate) fn poll(&mut self) -> bool {
        let all: Vec<_> = std::iter::from_fn(|| self.own.side.poll()).collect();
        for entry in &all {
            assert!(!self.own.is_gone, "a completion after the queue pair's end");
            let status = WorkStatus::from_code(entry.status).unwrap();
            let is_short = status == WorkStatus::WindowBind && winverbs_sim::heap::failures() > 0;
            *self.is_disturbed |= is_short;
            let has_cause = *self.is_disturbed || self.own.has_quit;
            assert!(status == WorkStatus::Success || has_cause, "{status:?} with no cause");
            if entry.kind & 128 == 0 {
                self.end_send(entry, status)
            } else {
                self.end_receive(entry, status)
            }
        }
        !all.is_empty()
    }

    fn end_send(&mut self, entry: &CompletionEntry, status: WorkStatus) {
        let is_earlier = |work: &mut Work| (work.slot as u64) < entry.id;
        while let Some(work) = self.own.in_progress.pop_front_if(is_earlier) {
            assert!(!work.is_signalled, "work {} was passed over", work.slot);
            self.succeed(&work);
        }
        let work = self.own.in_progress.pop_front().filter(|work| work.slot as u64 == entry.id);
        let work = work.expect("a completion came twice, or for no work");
        if status == WorkStatus::Success {
            assert!(work.is_signalled && entry.length as usize == work.bytes.len());
            return self.succeed(&work);
        }
        assert!(
            !self.own.has_failed || status == WorkStatus::Flushed,
            "{status:?} after a failure"
        );
        self.seen.note(match status {
            WorkStatus::Flushed => "a flush",
            WorkStatus::RetryExceeded => "retries exceeded",
            WorkStatus::RemoteAccess => "a remote access error",
            _ => "another error",
        });
        self.own.has_failed = true;
        self.reclaim(&work, None);
    }

    fn succeed(&mut self, work: &Work) {
        assert!(!self.own.has_failed, "work {} succeeded after a failure", work.slot);
        self.reclaim(work, Some(&work.bytes));
        if work.opcode == BindWindow {
            self.own.window = Window::Bound;
        }
        if self.kind() != QpKind::Reliable {
            return;
        }
        assert!(!work.is_illegal, "illegal work {} succeeded", work.slot);
        self.own.atomics_done += u64::from(work.opcode.is_atomic());
        let Self { layout, seen, .. } = *self;
        let has_arrived = self.peer.messages_arrived() >= work.receives_taken;
        assert!(has_arrived, "a send succeeded and did not arrive");
        if work.opcode == Write {
            self.peer.close(layout.remote(work.slot), Some(&work.bytes));
        }
        seen.note("reliable work");
    }

    /// Its open region is deregistered, so the peer's work may change no more of it.
    pub(crate) fn revoke_peers_access(&mut self) {
        let open_area = self.layout.counter()..self.layout.remote(WORKS);
        self.own.is_open_to_peer = false;
        self.own.shadow.seal(self.own.side.memory.span(), open_area);
    }

    fn reclaim(&mut self, work: &Work, fetched: Option<&[u8]>) {
        let (offset, memory) = (self.layout.local(work.slot), self.own.side.memory.span());
        match work.opcode.fetches() {
            true => self.own.close(offset, fetched),
            false => self.own.shadow.scribble(memory, offset, work.bytes.len()),
        }
    }

    fn end_receive(&mut self, entry: &CompletionEntry, status: WorkStatus) {
        let (kind, own, layout) = (self.kind(), &mut *self.own, self.layout);
        assert_eq!(entry.id as usize, own.receives_ended, "receives complete once, in order");
        assert!(own.receives_ended < own.receives_posted);
        let offset = layout.receive(own.receives_ended);
        own.receives_ended += 1;
        if status != WorkStatus::Success {
            return own.close(offset, None);
        }
        let messages = &self.peer.messages;
        let message = match kind {
            QpKind::Reliable => messages
                .get(own.receives_filled)
                .filter(|_| entry.id as usize == own.receives_filled),
            _ => messages.iter().find(|message| message.slot == entry.immediate as usize),
        };
        let Message { opcode, slot, bytes, is_illegal } = message.expect("nobody sent this");
        own.receives_filled += 1;
        let header = if kind == QpKind::Datagram { ROUTING_HEADER_BYTES } else { 0 };
        let (flags, immediate) = match opcode {
            Send => (CompletionFlags::empty(), 0),
            SendInvalidate => (CompletionFlags::INVALIDATED, own.window_key),
            _ => (CompletionFlags::IMMEDIATE, *slot as u32),
        };
        let expected =
            (flags.bits() | u32::from(header != 0), immediate, header + bytes.len(), false);
        assert_eq!((entry.flags, entry.immediate, entry.length as usize, *is_illegal), expected);
        assert_eq!(entry.peer_qp, self.peer.side.number);
        let place = if *opcode == WriteImmediate { layout.remote(*slot) } else { offset + header };
        assert!(own.side.read(place, bytes.len()) == *bytes, "message {slot} has the wrong bytes");
        own.close(offset, None);
        self.seen.note(match kind {
            QpKind::Reliable if *opcode == SendInvalidate => "a remote invalidation",
            QpKind::Reliable => "a reliable message",
            QpKind::Unreliable => "an unreliable message",
            _ => "a datagram",
        });
    }
}
