//! One queue pair with its memory, and the model's record of its work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::ring::{CompletionEntry, SendOpcode};
use winverbs_abi::{Access, MrRegister, MrRegistered, MwCreate, QpKind, WindowKind};
use winverbs_sim::{Client, Plan, Side};

use crate::memory::Shadow;

pub(crate) const DEPTH: u32 = 8;
/// The most work of one queue.
pub(crate) const WORKS: usize = 14;
const GUARD_BYTES: usize = 64;

/// Where things lie in an end's memory. Work number *n* has slot *n* in each area.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) slot_bytes: usize,
}

impl Layout {
    pub(crate) fn local(self, slot: usize) -> usize {
        slot * self.slot_bytes
    }

    pub(crate) fn receive(self, slot: usize) -> usize {
        self.local(WORKS + slot)
    }

    /// The peer may only read this, and the guard after the open area.
    pub(crate) fn guard(self) -> usize {
        self.local(2 * WORKS)
    }

    /// The open area begins with this word.
    pub(crate) fn counter(self) -> usize {
        self.guard() + GUARD_BYTES
    }

    pub(crate) fn remote(self, slot: usize) -> usize {
        self.counter() + 8 + self.local(slot)
    }

    fn bytes(self) -> usize {
        self.remote(WORKS) + GUARD_BYTES
    }
}

pub(crate) struct Work {
    pub(crate) slot: usize,
    pub(crate) opcode: SendOpcode,
    pub(crate) is_signalled: bool,
    /// It breaks a rule, so it must not succeed, nor reach a byte that it may not.
    pub(crate) is_illegal: bool,
    /// What it carries, or is to fetch.
    pub(crate) bytes: Vec<u8>,
    /// How many of the peer's receives are taken once it has arrived.
    pub(crate) receives_taken: usize,
}

/// Something that takes one of the peer's receives.
pub(crate) struct Message {
    pub(crate) opcode: SendOpcode,
    pub(crate) slot: usize,
    pub(crate) bytes: Vec<u8>,
    pub(crate) is_illegal: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Window {
    Unbound,
    Binding,
    Bound,
    /// The peer has posted its invalidation.
    Returned,
}

pub(crate) struct End {
    pub(crate) side: Side,
    pub(crate) program: usize,
    pub(crate) shadow: Shadow,
    pub(crate) open: MrRegistered,
    pub(crate) read_only: MrRegistered,
    pub(crate) window_key: u32,
    pub(crate) window: Window,
    pub(crate) shares_receives: bool,
    pub(crate) may_send: bool,
    /// Its queue pair is destroyed, or its program closed.
    pub(crate) is_gone: bool,
    pub(crate) is_open_to_peer: bool,
    /// It has moved its own queue pair to the error state.
    pub(crate) has_quit: bool,
    pub(crate) has_failed: bool,
    pub(crate) works_wanted: usize,
    pub(crate) works_posted: usize,
    pub(crate) in_progress: VecDeque<Work>,
    pub(crate) messages: Vec<Message>,
    pub(crate) receives_posted: usize,
    pub(crate) receives_ended: usize,
    pub(crate) receives_filled: usize,
    pub(crate) atomics_posted: u64,
    pub(crate) atomics_done: u64,
}

impl End {
    pub(crate) fn new(
        (program, client): (usize, &Arc<Client>),
        kind: QpKind,
        layout: Layout,
        random: &mut fastrand::Rng,
    ) -> Self {
        let (memory_bytes, shares_receives) = (layout.bytes(), random.u8(..4) == 0);
        let side = Side::build(client, Plan { kind, depth: DEPTH, memory_bytes, shares_receives });
        let register = |start: usize, end: usize, access: Access| {
            let (offset, length, access) = (start as u64, (end - start) as u64, access.bits());
            let (pd, pin, address) = (side.pd, side.memory.id, offset);
            client.call(MrRegister { pd, pin, offset, length, address, access, ..<_>::default() })
        };
        let window = MwCreate { pd: side.pd, kind: WindowKind::Two as u8, ..MwCreate::default() };
        Self {
            program,
            shadow: Shadow::new(side.memory.span()),
            open: register(layout.counter(), layout.remote(WORKS), Access::all()).unwrap(),
            read_only: register(layout.guard(), memory_bytes, Access::REMOTE_READ).unwrap(),
            window_key: client.call(window).unwrap().key ^ 1,
            window: Window::Unbound,
            shares_receives,
            may_send: false,
            is_gone: false,
            is_open_to_peer: true,
            has_quit: false,
            has_failed: false,
            works_wanted: random.usize(..=WORKS),
            works_posted: 0,
            in_progress: VecDeque::new(),
            messages: Vec::new(),
            receives_posted: 0,
            receives_ended: 0,
            receives_filled: 0,
            atomics_posted: 0,
            atomics_done: 0,
            side,
        }
    }

    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.shadow.write(self.side.memory.span(), offset, bytes);
    }

    #[track_caller]
    pub(crate) fn close(&mut self, offset: usize, expected: Option<&[u8]>) {
        self.shadow.close(self.side.memory.span(), offset, expected);
    }

    /// Counts those whose completions are not yet polled too.
    pub(crate) fn messages_arrived(&self) -> usize {
        let ring = self.side.completion_ring();
        let unpolled = (ring.consumer.load(SeqCst)..ring.producer.load(SeqCst))
            .map(|index| ring.entry(index).read::<CompletionEntry>(0).unwrap());
        let is_message = |entry: &CompletionEntry| entry.kind & 128 != 0 && entry.status == 0;
        self.receives_filled + unpolled.filter(is_message).count()
    }

    pub(crate) fn can_post_send(&self) -> bool {
        let has_room = self.in_progress.len() < DEPTH as usize;
        self.may_send && !self.is_gone && has_room && self.works_posted < self.works_wanted
    }

    pub(crate) fn can_post_receive(&self) -> bool {
        let has_room = self.receives_posted - self.receives_ended < DEPTH as usize;
        !self.is_gone && has_room && self.receives_posted < WORKS
    }
}
