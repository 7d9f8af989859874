//! Work in the form that a device's provider takes.

use std::mem::MaybeUninit;

use winverbs_abi::limits::SEGMENTS;
use winverbs_abi::ring::{CompletionKind, ReceiveEntry, Segment, SendEntry, SendOpcode};

use super::report::Note;
use crate::raw::{Header, Refusal};
use crate::verbs::entries::Tail;

/// A scatter/gather list. Inline data is a segment with no key, which the provider copies.
pub(super) struct List {
    /// Invariant: the first `count` have been written.
    room: [MaybeUninit<Segment>; SEGMENTS as usize],
    count: usize,
    max_segments: usize,
    max_inline: usize,
}

impl List {
    #[inline(always)]
    pub(super) fn new(max_segments: usize, max_inline: usize) -> Self {
        Self { room: [MaybeUninit::uninit(); _], count: 0, max_segments, max_inline }
    }

    #[inline(always)]
    pub(super) fn segments(&self) -> &[Segment] {
        // SAFETY: by the invariant.
        unsafe { std::slice::from_raw_parts(self.room.as_ptr().cast(), self.count) }
    }

    /// To some cards a length of 0 means 2 GiB, so such a segment is left out.
    #[inline(always)]
    fn push(&mut self, segment: Segment) {
        self.room[self.count].write(segment);
        self.count += usize::from(segment.length != 0);
    }
}

/// Each call returns the bytes in all.
impl Tail for List {
    #[inline(always)]
    fn put_segments(
        &mut self,
        list: impl ExactSizeIterator<Item = Result<Segment, Refusal>>,
    ) -> Result<u32, Refusal> {
        Refusal::above("the count of segments", list.len(), self.max_segments)?;
        let mut bytes = 0_u32;
        for segment in list {
            let segment = segment?;
            bytes = bytes.wrapping_add(segment.length);
            self.push(segment);
        }
        Ok(bytes)
    }

    #[inline(always)]
    fn put_inline(&mut self, data: &[u8]) -> Result<u32, Refusal> {
        Refusal::above("the inline data's length", data.len(), self.max_inline)?;
        self.push(inline(data));
        Ok(data.len() as u32)
    }
}

/// A list of at most one segment, which is not empty. It stays in registers.
pub(super) struct Single {
    pub(super) segment: Option<Segment>,
    pub(super) max_inline: usize,
}

impl Single {
    #[inline(always)]
    fn put(&mut self, segment: Segment) -> Result<u32, Refusal> {
        self.segment = Some(segment);
        if segment.length == 0 {
            Refusal::Invalid("the segment is empty").fail()
        } else {
            Ok(segment.length)
        }
    }
}

impl Tail for Single {
    #[inline(always)]
    fn put_segments(
        &mut self,
        mut list: impl ExactSizeIterator<Item = Result<Segment, Refusal>>,
    ) -> Result<u32, Refusal> {
        Refusal::above("the count of segments", list.len(), 1)?;
        match list.next() {
            Some(segment) => self.put(segment?),
            None => Ok(0),
        }
    }

    #[inline(always)]
    fn put_inline(&mut self, data: &[u8]) -> Result<u32, Refusal> {
        Refusal::above("the inline data's length", data.len(), self.max_inline)?;
        self.put(inline(data))
    }
}

#[inline(always)]
fn inline(data: &[u8]) -> Segment {
    Segment { address: data.as_ptr().expose_provenance() as u64, length: data.len() as u32, key: 0 }
}

/// The header of work whose count is in bytes.
pub(in crate::verbs) trait Request: Header {
    /// Which of a queue pair's queues it is for.
    const QUEUE: usize;

    fn note(&self) -> Note;

    fn with_id(self, id: u64) -> Self;
}

impl Request for SendEntry {
    const QUEUE: usize = 0;

    #[inline(always)]
    fn note(&self) -> Note {
        let kind = match SendOpcode::from_code(self.opcode) {
            Some(SendOpcode::Write | SendOpcode::WriteImmediate) => CompletionKind::Write,
            Some(SendOpcode::Read) => CompletionKind::Read,
            Some(SendOpcode::CompareSwap) => CompletionKind::CompareSwap,
            Some(SendOpcode::FetchAdd) => CompletionKind::FetchAdd,
            Some(SendOpcode::LocalInvalidate) => CompletionKind::LocalInvalidate,
            Some(SendOpcode::BindWindow) => CompletionKind::BindWindow,
            _ => CompletionKind::Send,
        };
        Note { id: self.id, kind: kind as u32, length: self.count }
    }

    #[inline(always)]
    fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}

impl Request for ReceiveEntry {
    const QUEUE: usize = 1;

    #[inline(always)]
    fn note(&self) -> Note {
        Note { id: self.id, kind: CompletionKind::Receive as u32, length: 0 }
    }

    #[inline(always)]
    fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}
