//! The bytes of a write, which may take several calls to send.

use std::io::IoSlice;

/// What is left of a list of slices.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    current: &'a [u8],
    later: &'a [IoSlice<'a>],
    remaining: usize,
    taken: usize,
}

impl<'a> Source<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { current: bytes, later: &[], remaining: bytes.len(), taken: 0 }
    }

    pub fn gather(slices: &'a [IoSlice<'a>]) -> Self {
        let remaining = slices.iter().fold(0_usize, |sum, slice| sum.saturating_add(slice.len()));
        Self { current: &[], later: slices, remaining, taken: 0 }
    }

    pub fn remaining(&self) -> usize {
        self.remaining
    }

    pub fn taken(&self) -> usize {
        self.taken
    }

    /// The next bytes that lie together.
    pub(crate) fn contiguous(&mut self) -> &'a [u8] {
        while let ([], [next, later @ ..]) = (self.current, self.later) {
            (self.current, self.later) = (next, later);
        }
        self.current
    }

    /// Takes up to `most` bytes that lie together.
    pub fn take(&mut self, most: usize) -> &'a [u8] {
        let bytes = self.contiguous();
        let (taken, rest) = bytes.split_at(most.min(bytes.len()).min(self.remaining));
        self.current = rest;
        self.remaining -= taken.len();
        self.taken += taken.len();
        taken
    }
}
