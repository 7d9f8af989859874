use std::ops::{Deref, DerefMut};

use winverbs_abi::Access;

use super::{Registered, Slice};
use crate::{Error, ProtectionDomain, Result};

/// Registered memory with one owner at a time: you, or the queue that it is posted to.
///
/// A send or a write takes its [`len`](slice::len) bytes, and a read fills as many. A receive may
/// fill its whole [`capacity`](Self::capacity), and sets its length. The peer cannot name it.
///
/// A posted buffer cannot be touched or freed, however the program ends its wait:
/// ```compile_fail,E0382
/// # use winverbs::*;
/// fn reuse(qp: &QueuePair, mut buffer: Buffer, remote: RemoteMemory) {
///     qp.post_send(SendWork::read(buffer, remote)).unwrap();
///     buffer[0] = 1;
/// }
/// ```
pub struct Buffer {
    /// Invariant: no other buffer or slice overlaps this one, and its region has no remote rights.
    pub(super) whole: Slice,
    pub(super) length: usize,
}

impl ProtectionDomain {
    /// A zeroed buffer of this length and capacity.
    pub fn create_buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(Buffer::create(self, 1, capacity)?.next().expect("one buffer"))
    }

    /// A buffer that holds a copy of `data`, and has no more capacity.
    pub fn buffer_from(&self, data: &[u8]) -> Result<Buffer> {
        let mut buffer = self.create_buffer(data.len())?;
        buffer.fill_from(data).map(|()| buffer)
    }

    /// Many buffers in one registration, which is cheaper than one each.
    pub fn create_buffers(&self, count: usize, capacity: usize) -> Result<Vec<Buffer>> {
        Ok(Buffer::create(self, count, capacity)?.collect())
    }
}

impl Buffer {
    fn create(
        pd: &ProtectionDomain,
        count: usize,
        capacity: usize,
    ) -> Result<impl Iterator<Item = Self>> {
        let limits = &pd.object().session.limits;
        Error::check_limit(
            "create a buffer",
            "its size",
            capacity,
            limits.max_message_bytes as usize,
        )?;
        // A cache line apart, so that threads with neighbouring buffers do not slow each other.
        let stride = capacity.max(1).next_multiple_of(64);
        let region =
            Registered::allocate(pd, stride.saturating_mul(count), Access::LOCAL_WRITE, None)?;
        Ok((0..count).map(move |index| Self {
            whole: Slice { region: region.clone(), offset: index * stride, length: capacity },
            length: capacity,
        }))
    }

    /// The most that it can hold.
    pub fn capacity(&self) -> usize {
        self.whole.length
    }

    /// Sets the length, and leaves the bytes as they are.
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        Error::check_limit("resize the buffer", "the length", length, self.capacity())?;
        self.length = length;
        Ok(())
    }

    /// Makes `data` the contents.
    pub fn fill_from(&mut self, data: &[u8]) -> Result<()> {
        self.set_len(data.len())?;
        self.copy_from_slice(data);
        Ok(())
    }

    fn bytes(&self) -> *mut [u8] {
        let start = self.whole.region.pages.start().as_ptr().wrapping_add(self.whole.offset);
        std::ptr::slice_from_raw_parts_mut(start, self.length)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and, by the invariant, ours alone until we are posted.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.bytes() }
    }
}

debug_as!(Buffer, |it| "Buffer({} of {} bytes)", it.length, it.capacity());
