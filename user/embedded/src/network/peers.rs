//! The instances on this machine that this one talks to.
//!
//! An instance opens a stream to each one that it sends to. The stream's end is that one's death,
//! and its first message can hand over a ring. So each direction is chosen and set up by its
//! sender, and waits for nobody.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use winverbs_abi::Span;
use winverbs_framework::network::{Flow, MAX_BATCH_BYTES};
use winverbs_roce::UDP_PORT;

use super::local;
use super::ring::{Reader, Record, Writer};
use super::stores::Stores;
use crate::sys::{self, AcceptsMemory, ControlAddress, ControlBytes, Stream};

/// Changes with the ring's layout and the notes' meaning.
const VERSION: u8 = 1;

/// The first message on a stream to an instance, which one that only watches for its death omits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ControlMessage {
    Ring {
        slot: u8,
    },
    Question,
    /// The answer: this instance's status is in the memory that comes with it.
    Answer {
        bytes: u32,
    },
}

impl ControlMessage {
    pub(super) fn note(self) -> ControlBytes {
        let (kind, value) = match self {
            Self::Ring { slot } => (1, slot.into()),
            Self::Question => (2, 0),
            Self::Answer { bytes } => (3, bytes),
        };
        let [a, b, c, d] = value.to_le_bytes();
        [VERSION, kind, 0, 0, a, b, c, d]
    }

    pub(super) fn parse(note: ControlBytes) -> Option<Self> {
        match note {
            [VERSION, 1, 0, 0, slot, 0, 0, 0] => Some(Self::Ring { slot }),
            [VERSION, 2, ..] => Some(Self::Question),
            [VERSION, 3, 0, 0, bytes @ ..] => {
                Some(Self::Answer { bytes: u32::from_le_bytes(bytes) })
            }
            _ => None,
        }
    }
}

/// An instance that this one sends to.
pub(super) struct OutboundStream {
    pub(super) stream: Stream,
    pub(super) flow: Flow,
    pub(super) ring: Option<Arc<OutboundRing>>,
}

/// The ring to a peer.
pub(super) struct OutboundRing {
    writer: Mutex<(Writer, Stores)>,
    pub(super) has_ended: AtomicBool,
}

/// Each returns `None` if the ring is too full, and else whether its reader must be woken.
impl OutboundRing {
    #[inline]
    pub(super) fn copy_in(&self, bytes: &[u8], segment_bytes: usize) -> Option<bool> {
        let (writer, _) = &mut *self.writer.lock();
        writer.reserve(bytes.len())?.copy_in(0, bytes).ok()?;
        Some(writer.publish(Record { length: bytes.len(), segment_bytes, is_in_place: false }))
    }

    #[inline]
    pub(super) fn build(&self, build: &mut dyn FnMut(Span<'_>) -> (usize, usize)) -> Option<bool> {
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
pub(super) struct InboundRing {
    pub(super) reader: Reader,
    pub(super) flow: Flow,
    /// What it holds is the last.
    pub(super) has_ended: AtomicBool,
    pub(super) is_corrupt: AtomicBool,
}

pub(super) fn udp_flow(from: u8, to: u8) -> Flow {
    let (source, destination) = (local::slot(from), local::slot(to));
    Flow { source, destination, source_port: UDP_PORT, destination_port: UDP_PORT }
}

/// `serial` tells a ring from those to earlier owners of the slot.
pub(super) fn memory_flow(from: u8, to: u8, serial: u16) -> Flow {
    Flow { source_port: serial, destination_port: Flow::MEMORY_PORT, ..udp_flow(from, to) }
}

impl OutboundStream {
    /// `None` if the slot has no door. With a `ring_serial`, memory is used where it can be.
    pub(super) fn meet(own: u8, slot: u8, ring_serial: Option<u16>) -> Option<Self> {
        let stream = Stream::connect(ControlAddress::Instance(slot)).ok()?;
        let serial =
            ring_serial.filter(|_| stream.is_own_user() && AcceptsMemory::is_announced(slot));
        let ring = serial.and_then(|serial| {
            let (writer, handle) = Writer::create(crate::host::random()).ok()?;
            stream.send_message(ControlMessage::Ring { slot: own }.note(), Some(&handle)).ok()?;
            let writer = Mutex::new((writer, Stores::default()));
            let ring = OutboundRing { writer, has_ended: AtomicBool::new(false) };
            Some((memory_flow(own, slot, serial), Some(Arc::new(ring))))
        });
        let (flow, ring) = ring.unwrap_or((udp_flow(own, slot), None));
        Some(Self { stream, flow, ring })
    }

    /// Returns the flow that led to it.
    pub(super) fn part(self) -> Flow {
        self.ring.inspect(|ring| ring.has_ended.store(true, SeqCst));
        self.flow
    }
}

/// For a stream on which nothing more is expected.
pub(super) fn has_ended(stream: &Stream) -> bool {
    !stream.receive(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
