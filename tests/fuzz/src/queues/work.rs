//! What the program does.

use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::ring::{
    HEADER_BYTES, MULTICAST_QP, Segment, SendEntry, SendFlags, SendOpcode, ZERO_BASED,
};
use winverbs_abi::{
    Access, CqNotify, CqResize, Destroy, MwQuery, QpDetach, QpKind, QpNotify, QpState, RingPlace,
    SrqNotify, SrqResize,
};
use zerocopy::IntoBytes;

use super::{Interruption, Stage};
use crate::input::Input;
use crate::memory::Memory;
use crate::queue::{DEPTH, INLINE_BYTES, SEGMENTS, ring_at};

impl Stage {
    fn segments(&self, input: &mut Input<'_>, length: usize) -> Vec<Segment> {
        let count = if input.one_in(3) { input.below(usize::from(SEGMENTS) + 1) } else { 1 };
        let segment = |position| {
            let region = self.regions[if input.one_in(8) { input.below(4) } else { 0 }];
            region.range(input, (length + position) / count)
        };
        (0..count).map(segment).collect()
    }

    pub(super) fn post_receive(&mut self, index: usize, input: &mut Input<'_>) {
        let length = if input.one_in(3) { self.message_length(input) } else { 12_001 };
        let segments = self.segments(input, length);
        match &mut self.srq {
            Some((_, ring)) => drop(ring.post_receive(&self.program.memory, &segments)),
            None => self.queues[index].post_receive(&self.program, &segments),
        }
    }

    pub(super) fn post_send(&mut self, index: usize, input: &mut Input<'_>) {
        let kind = self.queues[index].kind;
        let all = (0..10).filter_map(SendOpcode::from_code);
        let opcode = input.pick(&all.filter(|opcode| opcode.suits(kind)).collect::<Vec<_>>());
        let length = if opcode.is_atomic() { 8 } else { self.message_length(input) };
        let (remote, segments) = (self.remote_range(input, length), self.segments(input, length));
        let flags = input.pick(&[2, 2, 2, 2, 0, 0, 3, 6, 10_u8]);
        let mut entry = SendEntry {
            opcode: input.near(opcode as u8) as u8,
            flags: input.near(flags) as u8,
            count: input.near(segments.len() as u64) as u32,
            remote_address: remote.address & if opcode.is_atomic() { !7 } else { !0 },
            remote_key: remote.key,
            immediate: remote.key,
            swap_or_add: 1,
            ..SendEntry::default()
        };
        if flags & SendFlags::INLINE.bits() != 0 {
            entry.count = input.near(INLINE_BYTES) as u32;
        }
        if kind == QpKind::Datagram {
            let to = usize::from(input.one_in(3));
            entry.remote_address = input.near(self.address_handles[to].0);
            entry.compare = input.near([self.queues[1 - index].number, MULTICAST_QP][to]);
            entry.remote_key = input.pick(&[self.terms.qkey, 1 << 31, 0]);
        } else if opcode.is_local() {
            let window = input.pick(&self.windows).handle;
            let key = self.program.client.call(MwQuery { window }).unwrap_or_default().key;
            let range = self.regions[input.pick(&[0, 0, 0, 1, 2, 3])].range(input, length);
            let rights = [Access::all().bits(), Access::REMOTE_READ.bits(), 0xE | ZERO_BASED];
            entry.immediate =
                if opcode == SendOpcode::BindWindow { input.pick(&rights) } else { key };
            (entry.remote_address, entry.remote_key) = (range.address, key ^ 1);
            (entry.compare, entry.swap_or_add) = (input.near(range.length), range.key.into());
        }
        self.queues[index].post_send(&self.program, entry, segments.as_bytes());
    }

    pub(super) fn change_state(&mut self, index: usize, input: &mut Input<'_>) {
        use QpState::{Error, Init, ReadyToReceive, ReadyToSend, Reset, SendDrained};
        let ways: [&[QpState]; _] = [
            &[SendDrained],
            &[SendDrained, SendDrained, ReadyToSend],
            &[ReadyToSend],
            &[Error],
            &[Reset],
            &[Reset, Init],
            &[Reset, Init, ReadyToReceive],
        ];
        if input.one_in(3) {
            self.terms.access = input.pick(&[0x1F, 0x1F, 0x1F, 2, 4, 8, 0]);
            self.terms.responder_resources = input.below(17) as u8;
            self.terms.initiator_depth = input.below(17) as u8;
        }
        for state in input.pick(&ways) {
            self.move_to(index, *state);
        }
    }

    pub(super) fn ask_for_events(&mut self, index: usize, input: &mut Input<'_>) {
        match (input.below(4), &self.srq) {
            (0, _) => self.program.start(QpNotify { qp: self.queues[index].handle }),
            (1, _) => self.program.cancel_a_call(input),
            (2, Some((srq, _))) => {
                let limit = input.below(DEPTH as usize) as u32;
                self.program.start(SrqNotify { srq: *srq, limit, ..<_>::default() });
            }
            _ => {
                self.program.start(CqNotify { cq: self.cq.handle, ..<_>::default() });
                let ring = ring_at(&self.program.memory, self.cq.place);
                ring.signal.store(input.pick(&[1, 2]), SeqCst);
            }
        }
    }

    /// Whatever is in progress, memory is left alone from the moment that its region has gone.
    pub(super) fn take_something_away(&mut self, index: usize, input: &mut Input<'_>) {
        let (client, memory) = (self.program.client.clone(), self.program.memory.clone());
        let region = input.pick(&self.regions[..3]);
        let others = [self.windows[0].handle, self.windows[1].handle, self.address_handles[0]];
        let detach = QpDetach { qp: self.queues[index].handle, group: self.group.into() };
        let take: Interruption = match input.below(others.len() + 3) {
            0 => Box::new(move || {
                if client.call(Destroy { object: region.handle }).is_ok() {
                    memory.freeze(region.part);
                }
            }),
            1 => Box::new(move || client.call(detach).map_or((), drop)),
            2 => return self.program.client.node.remove_interface(),
            other => Box::new(move || {
                client.call(Destroy { object: others[other - 3] }).map_or((), drop)
            }),
        };
        self.now_or_in_a_send(take, input);
    }

    pub(super) fn cheat(&mut self, index: usize, input: &mut Input<'_>) {
        self.is_honest = false;
        let (client, memory) = (self.program.client.clone(), self.program.memory.clone());
        let [.., spare_completions, spare_receives] = self.rings[..] else { unreachable!() };
        let (cq, qp) = (self.cq.handle, self.queues[index].handle);
        let srq = self.srq.as_ref().map_or(qp, |(handle, _)| *handle);
        let cheat: Interruption = match input.below(64) {
            60 => Box::new(move || {
                client.call(CqResize { cq, ring: spare_completions }).map_or((), drop)
            }),
            61 => Box::new(move || {
                client.call(SrqResize { srq, ring: spare_receives }).map_or((), drop)
            }),
            62 => Box::new(move || client.call(Destroy { object: qp }).map_or((), drop)),
            63 => return self.program.calls[0].1.cancel(),
            _ => {
                let (offset, word) = forgery(&memory, &self.rings, input);
                Box::new(move || memory.span().word(offset).unwrap().store(word, SeqCst))
            }
        };
        self.now_or_in_a_send(cheat, input);
        self.queues[index].ring_doorbell(&self.program);
    }

    fn now_or_in_a_send(&self, act: Interruption, input: &mut Input<'_>) {
        if input.one_in(2) { self.interruptions.lock().push(act) } else { act() }
    }
}

/// The place of an index or of a word of an entry, and what to put there.
fn forgery(memory: &Memory, rings: &[RingPlace], input: &mut Input<'_>) -> (usize, u32) {
    let place = input.pick(rings);
    let within = match input.one_in(4) {
        true => input.pick(&[0, 0, 64, 128, 132]),
        false => {
            let produced = ring_at(memory, place).producer.load(SeqCst);
            let slot = produced.wrapping_sub(input.pick(&[1, 1, 1, 2, 3, 0])) % place.entries;
            let entry = HEADER_BYTES + (slot * place.entry_bytes) as usize;
            entry + 4 * input.below(place.entry_bytes.min(96) as usize / 4)
        }
    };
    let offset = place.offset as usize + within;
    let old = memory.span().word(offset).unwrap().load(SeqCst);
    let word = match input.below(4) {
        0 | 1 => old.wrapping_add_signed(input.pick(&[1, -1, 2, 7, 8, 9, 64, 4096])),
        2 => input.edge() as u32,
        _ => input.any(),
    };
    (offset, word)
}

/// Changes a word for a moment, so that two readings of it may differ.
pub(super) fn flicker(memory: &Memory, rings: &[RingPlace], input: &mut Input<'_>) {
    let (offset, forged) = forgery(memory, rings, input);
    let word = memory.span().word(offset).unwrap();
    let old = word.swap(forged, SeqCst);
    (0..input.below(64)).for_each(|_| std::hint::spin_loop());
    let _ = word.compare_exchange(forged, old, SeqCst, SeqCst);
}
