//! Datagrams on their way from a receive callback, or a loopback send, to the engine.

use alloc::vec::Vec;

use winverbs_abi::Status;
use winverbs_framework::network::{Arrival, Flow};
use winverbs_framework::{Shared, TryLock, heap};

use crate::sync::SpinLocked;
use crate::wakeup::EngineWakeup;

/// What may wait. More is dropped, as by a full socket buffer, so no peer can make us allocate.
pub(crate) const BYTES: usize = 1 << 20;
const ARRIVALS: usize = 4096;

pub(crate) struct Inbox {
    filling: SpinLocked<Buffer>,
    /// The engine swaps the buffers, and reads this one with no lock held.
    draining: TryLock<Buffer>,
    wakeup: Shared<EngineWakeup>,
}

struct Buffer {
    bytes: Vec<u8>,
    arrivals: Vec<Entry>,
}

struct Entry {
    flow: Flow,
    start: usize,
    end: usize,
    segment_bytes: usize,
}

impl Buffer {
    fn new() -> Result<Self, Status> {
        let mut buffer = Self { bytes: Vec::new(), arrivals: Vec::new() };
        buffer.bytes.try_reserve_exact(BYTES).map_err(heap::exhausted)?;
        buffer.arrivals.try_reserve_exact(ARRIVALS).map_err(heap::exhausted)?;
        Ok(buffer)
    }
}

impl Inbox {
    pub(crate) fn new(wakeup: &Shared<EngineWakeup>) -> Result<Shared<Self>, Status> {
        let (filling, draining) = (SpinLocked::new(Buffer::new()?), TryLock::new(Buffer::new()?));
        heap::share(Self { filling, draining, wakeup: wakeup.clone() })
    }

    /// Copies the first `length` bytes of `pieces`, or nothing if there are fewer.
    pub(crate) fn add<'a>(
        &self,
        flow: Flow,
        segment_bytes: usize,
        length: usize,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Status> {
        let was_empty = self.filling.with(|buffer| {
            let (start, was_empty) = (buffer.bytes.len(), buffer.arrivals.is_empty());
            if length > BYTES - start || buffer.arrivals.len() == ARRIVALS {
                return Err(Status::INSUFFICIENT_RESOURCES);
            }
            let end = start + length;
            for piece in pieces {
                let missing = end - buffer.bytes.len();
                #[expect(
                    clippy::disallowed_methods,
                    reason = "a buffer is made with all its room"
                )]
                buffer.bytes.extend_from_slice(piece.get(..missing).unwrap_or(piece));
            }
            if buffer.bytes.len() != end {
                buffer.bytes.truncate(start);
                return Err(Status::INSUFFICIENT_RESOURCES);
            }
            #[expect(clippy::disallowed_methods, reason = "a buffer is made with all its room")]
            buffer.arrivals.push(Entry { flow, start, end, segment_bytes });
            Ok(was_empty)
        })?;
        if was_empty {
            self.wakeup.wake();
        }
        Ok(())
    }

    pub(crate) fn drain(&self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let Some(mut buffer) = self.draining.try_lock() else { return false };
        buffer.bytes.clear();
        buffer.arrivals.clear();
        self.filling.with(|filling| core::mem::swap(&mut *buffer, filling));
        for &Entry { flow, start, end, segment_bytes } in &buffer.arrivals {
            let bytes = buffer.bytes.get(start..end).unwrap_or_default();
            deliver(Arrival::Datagrams { flow, bytes, segment_bytes });
        }
        !buffer.arrivals.is_empty()
    }
}
