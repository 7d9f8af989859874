//! The memory of messages. A node keeps a few long buffers for its next messages, since an
//! allocator gives such memory back to the system, and then takes a page fault for each page again.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

use winverbs_abi::Status;
use winverbs_framework::{Shared, TryLock, heap};

use crate::quota::{Charge, Quota};
use crate::wire::FRAGMENT_BYTES;

/// For each node.
const MOST_SPARES: usize = 64;

/// The payload of a message.
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    /// Where it goes when it is dropped.
    pool: Option<BufferPool>,
}

/// Nobody waits for it: while it is in use, others allocate and free.
#[derive(Clone)]
pub(crate) struct BufferPool(Shared<TryLock<Spares>>);

struct Spares {
    /// Oldest first.
    all: VecDeque<(Vec<u8>, Charge)>,
    quota: Quota,
}

impl BufferPool {
    pub(crate) fn new(quota: Quota) -> Result<Self, Status> {
        heap::share(TryLock::new(Spares { all: VecDeque::new(), quota })).map(Self)
    }

    /// An empty buffer with room for `length` bytes, and for at most an eighth more.
    pub(crate) fn take(&self, length: usize) -> Result<Buffer, Status> {
        let pool = (length > FRAGMENT_BYTES).then(|| self.clone());
        let spare = pool.as_ref().and_then(|pool| {
            let (all, fit) = (&mut pool.0.try_lock()?.all, length..=length + length / 8);
            all.remove(all.iter().rposition(|(bytes, _)| fit.contains(&bytes.capacity()))?)
        });
        let mut bytes = spare.map(|(bytes, _)| bytes).unwrap_or_default();
        bytes.try_reserve_exact(length).map_err(heap::exhausted)?;
        Ok(Buffer { bytes, pool })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(mut spares) = self.pool.as_ref().and_then(|pool| pool.0.try_lock()) else {
            return;
        };
        let charge = spares.quota.charge(self.bytes.capacity());
        if charge.is_err() || spares.all.len() == MOST_SPARES {
            spares.all.pop_front();
        }
        if let Ok(charge) = charge {
            self.bytes.clear();
            // If the list cannot grow, the buffer is freed.
            let _ = heap::push_back(&mut spares.all, (core::mem::take(&mut self.bytes), charge));
        }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_comes_back_empty_for_a_like_length_and_spares_stay_within_both_limits() {
        let pool = BufferPool::new(Quota::new(1 << 20, Status::RDS_MEMORY_LIMIT).unwrap()).unwrap();
        pool.take(9000).unwrap().push(1);
        assert_eq!(pool.take(7000).unwrap().capacity(), 7000);
        let again = pool.take(8500).unwrap();
        assert_eq!((again.len(), again.capacity()), (0, 9000));
        for length in [5000, 100_000] {
            drop((0..200).map(|_| pool.take(length).unwrap()).collect::<Vec<_>>());
            let spares = pool.0.try_lock().unwrap();
            let bytes: usize = spares.all.iter().map(|(bytes, _)| bytes.capacity()).sum();
            assert!(spares.all.len() <= MOST_SPARES && (length..=1 << 20).contains(&bytes));
        }
    }
}
