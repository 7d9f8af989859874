//! Packets between processes of one user, through a ring in shared memory for each direction.

pub(crate) mod ring;
mod stores;

use std::io;
use std::sync::atomic::AtomicBool;

use parking_lot::{Mutex, MutexGuard};
use winverbs_abi::Span;
use winverbs_framework::network::{Flow, RingWriter};

use crate::sys::{self, MemoryHandle};
use ring::{Reader, Writer};
use stores::Stores;

/// The ring to a peer.
pub(crate) struct OutboundRing {
    writer: Mutex<(Writer, Stores)>,
    pub(crate) has_ended: AtomicBool,
}

impl OutboundRing {
    pub(crate) fn create() -> io::Result<(Self, MemoryHandle)> {
        let (writer, handle) = Writer::create(sys::random())?;
        let writer = Mutex::new((writer, Stores::default()));
        Ok((Self { writer, has_ended: AtomicBool::new(false) }, handle))
    }

    /// `None` if the ring has no room for a batch of this length.
    #[inline(always)]
    pub(crate) fn lock(&self, length: usize) -> Option<LockedRing<'_>> {
        let mut locked = self.writer.lock();
        locked.1.begin_record(sys::nanoseconds);
        locked.0.has_room(length).then_some(LockedRing(locked))
    }
}

pub(crate) struct LockedRing<'a>(MutexGuard<'a, (Writer, Stores)>);

impl RingWriter for LockedRing<'_> {
    #[inline(always)]
    fn memory(&mut self) -> Span<'_> {
        let (writer, stores) = &mut *self.0;
        writer.room().passing_the_cache(stores.passes_cache())
    }

    #[inline(always)]
    fn publish(mut self, bytes: usize, segment_bytes: usize) -> bool {
        let (writer, stores) = &mut *self.0;
        let must_wake = writer.publish(bytes, segment_bytes);
        stores.end_record(bytes, sys::nanoseconds);
        must_wake
    }
}

/// The ring from a peer.
pub(crate) struct InboundRing {
    pub(crate) reader: Reader,
    pub(crate) flow: Flow,
    /// The writer has gone, so no more records come.
    pub(crate) has_ended: AtomicBool,
    pub(crate) is_corrupt: AtomicBool,
}

impl InboundRing {
    pub(crate) fn open(handle: &MemoryHandle, flow: Flow) -> io::Result<Self> {
        let (has_ended, is_corrupt) = Default::default();
        Ok(Self { reader: Reader::open(handle)?, flow, has_ended, is_corrupt })
    }
}
