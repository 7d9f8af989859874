//! An allocator that counts, for a program to name as its `#[global_allocator]`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub struct Counting {
    allocations: AtomicUsize,
    live_blocks: AtomicUsize,
    live_bytes: AtomicUsize,
}

impl Counting {
    pub const fn new() -> Self {
        let [allocations, live_blocks, live_bytes] = [const { AtomicUsize::new(0) }; _];
        Self { allocations, live_blocks, live_bytes }
    }

    /// Since the start. Growing a block counts as one.
    pub fn allocations(&self) -> usize {
        self.allocations.load(Relaxed)
    }

    pub fn live_blocks(&self) -> isize {
        self.live_blocks.load(Relaxed).cast_signed()
    }

    pub fn live_bytes(&self) -> isize {
        self.live_bytes.load(Relaxed).cast_signed()
    }
}

// SAFETY: every call passes straight to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocations.fetch_add(1, Relaxed);
        self.live_blocks.fetch_add(1, Relaxed);
        self.live_bytes.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.live_blocks.fetch_sub(1, Relaxed);
        self.live_bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(block, layout) }
    }
}
