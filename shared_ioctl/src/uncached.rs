//! Copying with stores that go straight to main memory. It uses no register wider than 128 bits.

use core::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
use core::ptr;

const LINE: usize = 64;

/// # Safety
/// `length` must be at least a line, and that much readable at `from` and writable at `to`.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    let start = to.addr().wrapping_neg() % LINE;
    let end = length - (length - start) % LINE;
    // SAFETY: `start <= end <= length`, and the lines between the two are aligned in the target.
    // The fence orders these stores before all later ones, as ordinary stores are.
    unsafe {
        ptr::copy(from, to, start);
        for line in (start..end).step_by(LINE) {
            let parts = from.add(line).cast::<[__m128i; LINE / 16]>().read_unaligned();
            for (index, part) in parts.into_iter().enumerate() {
                _mm_stream_si128(to.add(line).cast::<__m128i>().add(index), part);
            }
        }
        _mm_sfence();
        ptr::copy(from.add(end), to.add(end), length - end);
    }
}
