//! The memory of messages. A node keeps a few long buffers for its next messages, since an
//! allocator gives such memory back to the system, and then takes a page fault for each page again.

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
    /// Filled in a circle, so that a drop allocates nothing and replaces the oldest.
    places: Vec<Option<(Vec<u8>, Charge)>>,
    next: usize,
    quota: Quota,
}

impl BufferPool {
    pub(crate) fn new(quota: Quota) -> Result<Self, Status> {
        let mut places = Vec::new();
        (0..MOST_SPARES).try_for_each(|_| heap::push(&mut places, None))?;
        heap::share(TryLock::new(Spares { places, next: 0, quota })).map(Self)
    }

    /// An empty buffer with room for `length` bytes, and for at most an eighth more.
    pub(crate) fn take(&self, length: usize) -> Result<Buffer, Status> {
        let pool = (length > FRAGMENT_BYTES).then(|| self.clone());
        let spare = pool.as_ref().and_then(|pool| {
            let Spares { places, next, .. } = &mut *pool.0.try_lock()?;
            let (newer, older) = places.split_at_mut_checked(*next)?;
            let fit = length..=length + length / 8;
            let mut newest_first = older.iter_mut().chain(newer).rev();
            newest_first
                .find_map(|place| place.take_if(|(bytes, _)| fit.contains(&bytes.capacity())))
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
        let Spares { places, next, quota } = &mut *spares;
        if let Some(place) = places.get_mut(*next) {
            *place = None;
            self.bytes.clear();
            let charge = quota.charge(self.bytes.capacity()).ok();
            *place = charge.map(|charge| (core::mem::take(&mut self.bytes), charge));
        }
        *next = (*next + 1) % MOST_SPARES;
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
        for (length, kept) in [(5000, MOST_SPARES..=MOST_SPARES), (100_000, 1..=10)] {
            drop((0..200).map(|_| pool.take(length).unwrap()).collect::<Vec<_>>());
            let spares = pool.0.try_lock().unwrap();
            assert!(kept.contains(&spares.places.iter().flatten().count()));
        }
    }
}
