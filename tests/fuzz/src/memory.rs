//! A program's memory, with guards between the parts that the driver is given.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use winverbs_abi::Span;

/// Fills what no peer may read.
pub(crate) const SECRET: u8 = 0xA7;
const LINE: usize = 64;

#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through spans")] [AtomicU64; 8]);

#[derive(Clone, Copy, Default)]
pub(crate) struct Part {
    pub(crate) offset: usize,
    pub(crate) length: usize,
}

pub(crate) struct Memory {
    lines: Box<[Line]>,
    used: Mutex<usize>,
    /// Offsets, each with the bytes that must stay there.
    frozen: Mutex<Vec<(usize, Vec<u8>)>>,
}

impl Memory {
    pub(crate) fn new(bytes: usize) -> Self {
        // SAFETY: zeros are valid atomics.
        let lines = unsafe { Box::new_zeroed_slice(bytes / LINE).assume_init() };
        let memory = Self { lines, used: Mutex::new(0), frozen: Mutex::default() };
        memory.carve(0);
        memory
    }

    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the lines live as long as `self`, and being atomics may change under a reference.
        unsafe { Span::new(NonNull::from(&*self.lines).cast(), size_of_val(&*self.lines), true) }
    }

    pub(crate) fn address(&self) -> u64 {
        self.lines.as_ptr().expose_provenance() as u64
    }

    /// Zeros, with a guard that begins at the very next byte.
    pub(crate) fn carve(&self, length: usize) -> Part {
        let mut used = self.used.lock();
        let (offset, end) = (*used, *used + length);
        *used = (end + LINE).next_multiple_of(LINE);
        self.hide(Part { offset: end, length: *used - end });
        Part { offset, length }
    }

    /// From now on the part may be neither read nor written.
    pub(crate) fn hide(&self, part: Part) {
        self.span().copy_in(part.offset, &vec![SECRET; part.length]).unwrap();
        self.freeze(part);
    }

    /// From now on the part may not be written.
    pub(crate) fn freeze(&self, part: Part) {
        self.frozen.lock().push((part.offset, self.read(part)));
    }

    pub(crate) fn read(&self, part: Part) -> Vec<u8> {
        let mut bytes = vec![0; part.length];
        self.span().copy_out(part.offset, &mut bytes).unwrap();
        bytes
    }

    pub(crate) fn assert_intact(&self) {
        for (offset, bytes) in self.frozen.lock().iter() {
            let part = Part { offset: *offset, length: bytes.len() };
            assert!(self.read(part) == *bytes, "forbidden memory at {offset} has changed");
        }
    }
}
