//! Datagrams on their way from a receive callback, or a loopback send, to the engine.

use alloc::vec::Vec;

use winverbs_abi::Status;
use winverbs_framework::network::{Arrival, Flow};
use winverbs_framework::{Shared, TryLock, heap};

use crate::engine::Alarm;
use crate::host::Lock;

/// What may wait. More is dropped, as by a full socket buffer, so no peer can make us allocate.
pub(super) const BYTES: usize = 1 << 20;
const ARRIVALS: usize = 4096;

pub(super) struct Inbox {
    filling: Lock<Tray>,
    /// The engine swaps the trays, and reads this one with no lock held.
    draining: TryLock<Tray>,
    alarm: Shared<Alarm>,
}

struct Tray {
    bytes: Vec<u8>,
    arrivals: Vec<Entry>,
}

struct Entry {
    flow: Flow,
    start: usize,
    end: usize,
    segment_bytes: usize,
}

impl Tray {
    fn new() -> Result<Self, Status> {
        let mut tray = Self { bytes: Vec::new(), arrivals: Vec::new() };
        tray.bytes.try_reserve_exact(BYTES).map_err(heap::exhausted)?;
        tray.arrivals.try_reserve_exact(ARRIVALS).map_err(heap::exhausted)?;
        Ok(tray)
    }
}

impl Inbox {
    pub(super) fn new(alarm: &Shared<Alarm>) -> Result<Shared<Self>, Status> {
        let (filling, draining) = (Lock::new(Tray::new()?), TryLock::new(Tray::new()?));
        heap::share(Self { filling, draining, alarm: alarm.clone() })
    }

    /// Copies the first `length` bytes of `pieces`, or nothing if there are fewer.
    pub(super) fn add<'a>(
        &self,
        flow: Flow,
        segment_bytes: usize,
        length: usize,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Status> {
        let mut tray = self.filling.lock();
        let (start, was_empty) = (tray.bytes.len(), tray.arrivals.is_empty());
        if length > BYTES - start || tray.arrivals.len() == ARRIVALS {
            return Err(Status::INSUFFICIENT_RESOURCES);
        }
        let end = start + length;
        for piece in pieces {
            let missing = end - tray.bytes.len();
            #[expect(clippy::disallowed_methods, reason = "a tray is made with all its room")]
            tray.bytes.extend_from_slice(piece.get(..missing).unwrap_or(piece));
        }
        if tray.bytes.len() != end {
            tray.bytes.truncate(start);
            return Err(Status::INSUFFICIENT_RESOURCES);
        }
        #[expect(clippy::disallowed_methods, reason = "a tray is made with all its room")]
        tray.arrivals.push(Entry { flow, start, end, segment_bytes });
        drop(tray);
        if was_empty {
            self.alarm.ring();
        }
        Ok(())
    }

    pub(super) fn drain(&self, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        let Some(mut tray) = self.draining.try_lock() else { return false };
        tray.bytes.clear();
        tray.arrivals.clear();
        core::mem::swap(&mut *tray, &mut *self.filling.lock());
        for &Entry { flow, start, end, segment_bytes } in &tray.arrivals {
            let bytes = tray.bytes.get(start..end).unwrap_or_default();
            deliver(Arrival::Datagrams { flow, bytes, segment_bytes });
        }
        !tray.arrivals.is_empty()
    }
}
