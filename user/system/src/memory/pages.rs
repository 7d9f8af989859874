//! The memory that the library registers.
//!
//! It never comes from the heap. A device reaches the pages that it has pinned, and not their addresses,
//! so once they are unmapped it cannot touch anything of the program's, even if deregistering has failed.

use std::ptr::{NonNull, null_mut};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Zeroed.
pub(crate) fn allocate(bytes: usize) -> Option<NonNull<u8>> {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a free place.
    let start = unsafe { mm::mmap_anonymous(null_mut(), bytes, rights, MapFlags::PRIVATE) }.ok()?;
    // Before Linux 5.9, a write after a fork would move the parent to pages that the device does not know.
    // SAFETY: the range has just been mapped.
    let _ = unsafe { mm::madvise(start, bytes, Advice::LinuxDontFork) };
    NonNull::new(start.cast())
}

/// # Safety
/// The arguments must be those of one `allocate` in this process, and nothing may use the memory again.
pub(crate) unsafe fn free(start: NonNull<u8>, bytes: usize) {
    // SAFETY: as the caller promises.
    let _ = unsafe { mm::munmap(start.as_ptr().cast(), bytes) };
}
