//! What each byte of a program's memory may hold.

use std::collections::BTreeMap;
use std::ops::Range;

use winverbs_abi::Span;

/// What a program writes over memory that has come back to it, so that a late access shows.
const SCRIBBLE: u8 = 0xDD;

pub(crate) struct Shadow {
    bytes: Vec<u8>,
    /// The ranges that work may change, by offset.
    open: BTreeMap<usize, Change>,
}

pub(crate) enum Change {
    /// Each byte is the old one or this.
    To(Vec<u8>),
    Any {
        length: usize,
    },
}

pub(crate) fn read(memory: Span<'_>, offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    memory.copy_out(offset, &mut bytes).unwrap();
    bytes
}

impl Change {
    fn length(&self) -> usize {
        match self {
            Self::To(bytes) => bytes.len(),
            Self::Any { length } => *length,
        }
    }
}

impl Shadow {
    pub(crate) fn new(memory: Span<'_>) -> Self {
        Self { bytes: read(memory, 0, memory.length()), open: BTreeMap::new() }
    }

    /// The program's own write.
    pub(crate) fn write(&mut self, memory: Span<'_>, offset: usize, bytes: &[u8]) {
        memory.copy_in(offset, bytes).unwrap();
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(crate) fn scribble(&mut self, memory: Span<'_>, offset: usize, length: usize) {
        self.write(memory, offset, &vec![SCRIBBLE; length]);
    }

    pub(crate) fn open(&mut self, offset: usize, change: Change) {
        assert!(self.open.insert(offset, change).is_none());
    }

    /// The work on a range has ended. If it succeeded, the range begins with `expected`.
    #[track_caller]
    pub(crate) fn close(&mut self, memory: Span<'_>, offset: usize, expected: Option<&[u8]>) {
        if let Some(expected) = expected {
            let (actual, at) = (read(memory, offset, expected.len()), offset);
            assert!(actual == expected, "the {} bytes at {at} are not those sent", actual.len());
        }
        if let Some(change) = self.open.remove(&offset) {
            self.absorb(memory, offset, &change);
            self.scribble(memory, offset, change.length());
        }
    }

    /// From now on no work may change this area.
    pub(crate) fn seal(&mut self, memory: Span<'_>, area: Range<usize>) {
        for (offset, change) in self.open.extract_if(area, |_, _| true).collect::<Vec<_>>() {
            self.absorb(memory, offset, &change);
        }
    }

    /// From now on nothing may change, and nothing else has.
    pub(crate) fn freeze(&mut self, memory: Span<'_>) {
        self.seal(memory, 0..self.bytes.len());
        let actual = read(memory, 0, self.bytes.len());
        if actual != self.bytes {
            let first = actual.iter().zip(&self.bytes).position(|(a, b)| a != b);
            panic!("byte {first:?} has changed, which no permitted work may do");
        }
    }

    fn absorb(&mut self, memory: Span<'_>, offset: usize, change: &Change) {
        let (actual, old) = (read(memory, offset, change.length()), &mut self.bytes[offset..]);
        if let Change::To(new) = change {
            let is_either =
                actual.iter().zip(new).zip(&*old).all(|((is, a), b)| is == a || is == b);
            assert!(is_either, "the range at {offset} holds bytes that nobody sent");
        }
        old[..actual.len()].copy_from_slice(&actual);
    }
}
