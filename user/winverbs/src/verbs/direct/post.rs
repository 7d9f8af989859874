//! Work in the form that a device's provider takes.

use std::mem::MaybeUninit;

use winverbs_abi::limits::SEGMENTS;
use winverbs_abi::ring::{CompletionKind, ReceiveEntry, Segment, SendEntry, SendOpcode};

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
        if segment.length != 0 {
            self.room[self.count].write(segment);
            self.count += 1;
        }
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
        let (address, length) = (data.as_ptr().expose_provenance() as u64, data.len() as u32);
        self.push(Segment { address, length, key: 0 });
        Ok(length)
    }
}

/// The header of work whose count is in bytes.
pub(in crate::verbs) trait Request: Header {
    /// Which of a queue pair's queues it is for.
    const QUEUE: usize;

    /// Its id, its kind of completion and its bytes.
    fn summary(&self) -> (u64, CompletionKind, u32);

    fn with_id(self, id: u64) -> Self;
}

impl Request for SendEntry {
    const QUEUE: usize = 0;

    #[inline(always)]
    fn summary(&self) -> (u64, CompletionKind, u32) {
        let kind = match SendOpcode::from_code(self.opcode) {
            Some(SendOpcode::Write | SendOpcode::WriteImmediate) => CompletionKind::Write,
            Some(SendOpcode::Read) => CompletionKind::Read,
            Some(SendOpcode::CompareSwap) => CompletionKind::CompareSwap,
            Some(SendOpcode::FetchAdd) => CompletionKind::FetchAdd,
            Some(SendOpcode::LocalInvalidate) => CompletionKind::LocalInvalidate,
            Some(SendOpcode::BindWindow) => CompletionKind::BindWindow,
            _ => CompletionKind::Send,
        };
        (self.id, kind, self.count)
    }

    #[inline(always)]
    fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}

impl Request for ReceiveEntry {
    const QUEUE: usize = 1;

    #[inline(always)]
    fn summary(&self) -> (u64, CompletionKind, u32) {
        (self.id, CompletionKind::Receive, self.count)
    }

    #[inline(always)]
    fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }
}
