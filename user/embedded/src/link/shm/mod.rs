//! Packets between processes of one user, through a ring in shared memory for each direction.

pub(crate) mod ring;
mod stores;

use std::io;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use winverbs_abi::Span;
use winverbs_framework::network::{Flow, MAX_BATCH_BYTES};

use crate::sys::{self, MemoryHandle};
use ring::{Reader, Record, Writer};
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
}

/// Each returns `None` if the ring is too full, and else whether its reader must be woken.
impl OutboundRing {
    #[inline]
    pub(crate) fn copy_in(&self, bytes: &[u8], segment_bytes: usize) -> Option<bool> {
        let (writer, _) = &mut *self.writer.lock();
        writer.reserve(bytes.len())?.copy_in(0, bytes).ok()?;
        Some(writer.publish(Record { length: bytes.len(), segment_bytes, is_in_place: false }))
    }

    #[inline]
    pub(crate) fn build(&self, build: &mut dyn FnMut(Span<'_>) -> (usize, usize)) -> Option<bool> {
        let (writer, stores) = &mut *self.writer.lock();
        let room = writer.reserve(MAX_BATCH_BYTES)?.passing_the_cache(stores.pass_the_cache());
        let start = sys::nanoseconds();
        let (length, segment_bytes) = build(room);
        let record = Record { length, segment_bytes, is_in_place: true };
        let must_wake = length != 0 && writer.publish(record);
        stores.note_record(length, || sys::nanoseconds() - start);
        Some(must_wake)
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
