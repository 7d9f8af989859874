//! An allocator that counts, and that fails the driver's allocations on request.
//!
//! A test that wants either makes [`Allocator`] its global one. All state is the thread's own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

pub struct Allocator;

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static DRIVER_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static IS_IN_DRIVER: Cell<bool> = const { Cell::new(false) };
    /// One allocation in this many fails, if it is not 0, and the state of the generator.
    static ODDS: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
    static FAILURES: Cell<u64> = const { Cell::new(0) };
}

/// What this thread has allocated and not freed.
pub fn live_bytes() -> isize {
    LIVE_BYTES.get()
}

pub fn driver_allocations() -> u64 {
    DRIVER_ALLOCATIONS.get()
}

pub fn failures() -> u64 {
    FAILURES.get()
}

/// 0 stops the failures.
pub fn fail_one_in(count: u64, seed: u64) {
    ODDS.set((count, seed));
}

/// Restores what it found when it is dropped.
pub(crate) struct Context(bool);

/// Until the result is dropped, allocations are the driver's.
pub(crate) fn enter_driver() -> Context {
    Context(IS_IN_DRIVER.replace(true))
}

pub(crate) fn enter_host() -> Context {
    Context(IS_IN_DRIVER.replace(false))
}

impl Drop for Context {
    fn drop(&mut self) {
        IS_IN_DRIVER.set(self.0);
    }
}

/// What fails for lack of memory must have rolled back, and so works in the end.
pub(crate) fn until_granted<T>(mut attempt: impl FnMut() -> T, is_short: impl Fn(&T) -> bool) -> T {
    loop {
        let before = failures();
        let result = attempt();
        if failures() == before || !is_short(&result) {
            return result;
        }
    }
}

/// Stands for one allocation on the driver's behalf.
pub(crate) fn is_refused() -> bool {
    DRIVER_ALLOCATIONS.set(DRIVER_ALLOCATIONS.get() + 1);
    let (count, state) = ODDS.get();
    let mut random = fastrand::Rng::with_seed(state);
    let is_refused = count != 0 && random.u64(..count) == 0;
    ODDS.set((count, random.get_seed()));
    FAILURES.set(FAILURES.get() + u64::from(is_refused));
    is_refused
}

// SAFETY: each call passes to the system's allocator, or fails.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_IN_DRIVER.get() && !std::thread::panicking() && is_refused() {
            return std::ptr::null_mut();
        }
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size().cast_signed());
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size().cast_signed());
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(block, layout) }
    }
}
