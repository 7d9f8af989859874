//! A program's side of its rings, which knows what the driver owes it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::ring::{
    CompletionEntry, ReceiveEntry, Ring, Segment, SendEntry, SendFlags, Shape,
};
use winverbs_abi::{
    CqCreate, Handle, QpAttributes, QpCreate, QpDoorbell, QpKind, QpMask, QpModify, QpQuery,
    QpState, RingPlace,
};
use zerocopy::IntoBytes;

use crate::memory::Memory;
use crate::program::Program;

pub(crate) const DEPTH: u32 = 8;
pub(crate) const SEGMENTS: u16 = 3;
pub(crate) const INLINE_BYTES: u16 = 80;

pub(crate) fn ring_at(memory: &Memory, place: RingPlace) -> Ring<'_> {
    let shape = Shape { entries: place.entries, entry_bytes: place.entry_bytes };
    Ring::new(memory.span().part(place.offset as usize, shape.bytes() as usize).unwrap(), shape)
        .unwrap()
}

pub(crate) struct WorkRing {
    pub(crate) place: RingPlace,
    posted: u32,
    /// The indexes of unfinished work, and whether a completion is owed for each.
    pub(crate) outstanding: VecDeque<(u32, bool)>,
}

impl WorkRing {
    pub(crate) fn new(place: RingPlace) -> Self {
        Self { place, posted: 0, outstanding: VecDeque::new() }
    }

    /// Does nothing to a full ring. The work's id is its index. Tells whether to ring the doorbell.
    fn post(&mut self, memory: &Memory, entry: &[u8], tail: &[u8], is_owed: bool) -> bool {
        let oldest = self.outstanding.front().map_or(self.posted, |(index, _)| *index);
        if self.posted - oldest == self.place.entries {
            return false;
        }
        let ring = ring_at(memory, self.place);
        let slot = ring.entry(self.posted);
        slot.copy_in(0, &[entry, tail].concat()).unwrap();
        slot.write(0, &u64::from(self.posted)).unwrap();
        self.outstanding.push_back((self.posted, is_owed));
        self.posted += 1;
        ring.producer.store(self.posted, SeqCst);
        ring.signal.load(SeqCst) != 0
    }

    pub(crate) fn post_receive(&mut self, memory: &Memory, segments: &[Segment]) -> bool {
        let entry = ReceiveEntry { count: segments.len() as u32, ..<_>::default() };
        self.post(memory, entry.as_bytes(), segments.as_bytes(), true)
    }

    /// Work completes once, and but for a shared ring's in order.
    pub(crate) fn complete(&mut self, entry: &CompletionEntry, is_shared: bool) {
        assert_eq!(entry.id, entry.index.into());
        let position = self.outstanding.iter().position(|(index, _)| *index == entry.index);
        let position = position.unwrap_or_else(|| panic!("nothing is owed for {entry:?}"));
        self.outstanding.remove(position);
        if !is_shared {
            let passed = self.outstanding.drain(..position).any(|(_, is_owed)| is_owed);
            assert!(!passed, "{entry:?} has passed older work");
        }
    }
}

pub(crate) struct Completions {
    pub(crate) handle: Handle,
    pub(crate) place: RingPlace,
    polled: u32,
}

impl Completions {
    pub(crate) fn new(program: &Program, entries: u32) -> Self {
        let place = program.place_ring(Shape::completions(entries));
        let handle = program.client.create(CqCreate { device: program.device, ring: place });
        Self { handle, place, polled: 0 }
    }

    pub(crate) fn poll(&mut self, memory: &Memory) -> Vec<CompletionEntry> {
        let ring = ring_at(memory, self.place);
        let waiting = ring.producer.load(SeqCst).wrapping_sub(self.polled).min(self.place.entries);
        let indexes = self.polled..self.polled + waiting;
        let entries = indexes.map(|index| ring.entry(index).read(0).unwrap()).collect();
        self.polled += waiting;
        ring.consumer.store(self.polled, SeqCst);
        entries
    }
}

pub(crate) struct Queue {
    pub(crate) handle: Handle,
    pub(crate) number: u32,
    pub(crate) kind: QpKind,
    pub(crate) sends: WorkRing,
    pub(crate) receives: WorkRing,
}

impl Queue {
    pub(crate) fn new(program: &Program, kind: QpKind, cq: Handle, srq: Handle) -> Self {
        let send_ring = program.place_ring(Shape::sends(DEPTH, SEGMENTS, INLINE_BYTES));
        let receive_ring = program.place_ring(Shape::receives(DEPTH, SEGMENTS));
        let mut create = QpCreate {
            pd: program.pd,
            send_cq: cq,
            receive_cq: cq,
            send_ring,
            max_inline_bytes: INLINE_BYTES.into(),
            max_send_segments: SEGMENTS,
            kind: kind as u8,
            srq,
            ..QpCreate::default()
        };
        if srq == Handle::NONE {
            (create.receive_ring, create.max_receive_segments) = (receive_ring, SEGMENTS);
        }
        let qp = program.client.call(create).unwrap();
        let (sends, receives) = (WorkRing::new(send_ring), WorkRing::new(receive_ring));
        Self { handle: qp.handle, number: qp.number, kind, sends, receives }
    }

    /// Zeros once it has been destroyed.
    pub(crate) fn attributes(&self, program: &Program) -> QpAttributes {
        program.client.call(QpQuery { qp: self.handle }).unwrap_or_default()
    }

    pub(crate) fn state(&self, program: &Program) -> QpState {
        QpState::from_code(self.attributes(program).state).unwrap()
    }

    /// Gives every attribute that the transition takes, and tells whether it was made.
    pub(crate) fn move_to(&mut self, program: &Program, to: QpState, terms: QpAttributes) -> bool {
        let from = self.state(program);
        let (required, optional) = QpMask::for_kind(self.kind, from, to).unwrap_or_default();
        let attributes = QpAttributes { state: to as u8, expected_state: from as u8, ..terms };
        let mask = (required | optional | QpMask::STATE).bits();
        let modify = QpModify { qp: self.handle, mask, attributes, ..<_>::default() };
        program.client.call(modify).is_ok()
    }

    /// For when it has been reset, and its completions polled.
    pub(crate) fn forget_work(&mut self) {
        self.sends.outstanding.clear();
        self.receives.outstanding.clear();
    }

    pub(crate) fn post_send(&mut self, program: &Program, entry: SendEntry, tail: &[u8]) {
        let is_owed = entry.flags & SendFlags::SIGNALLED.bits() != 0;
        if self.sends.post(&program.memory, entry.as_bytes(), tail, is_owed) {
            self.ring_doorbell(program);
        }
    }

    pub(crate) fn post_receive(&mut self, program: &Program, segments: &[Segment]) {
        if self.receives.post_receive(&program.memory, segments) {
            self.ring_doorbell(program);
        }
    }

    pub(crate) fn ring_doorbell(&self, program: &Program) {
        let _ = program.client.call(QpDoorbell { qp: self.handle });
    }
}
