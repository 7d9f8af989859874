//! The posting end of a send or receive ring.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use winverbs_abi::ring::{MULTICAST_QP, ReceiveEntry, Segment, SendEntry, SendOpcode};
use winverbs_abi::{QpKind, QpState};

use super::SharedRing;
use crate::host::Doorbell;
use crate::host::pages::sized;
use crate::host::ring_memory::RingMemory;
use crate::{Error, ErrorKind, Result};

/// The fixed start of a ring's entries.
pub trait Header: Copy {
    /// What an error says could not be done.
    const ACTION: &'static str;
    /// The first state in which a queue pair takes such work. It does in all later ones too.
    const FIRST_STATE: QpState;
}

impl Header for SendEntry {
    const ACTION: &'static str = "post a send";
    const FIRST_STATE: QpState = QpState::ReadyToSend;
}

impl Header for ReceiveEntry {
    const ACTION: &'static str = "post a receive";
    const FIRST_STATE: QpState = QpState::Init;
}

/// Why work is not posted. Unlike an [`Error`], making one neither allocates nor logs.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    /// The queue pair is in this state, which is too early.
    State(QpState),
    /// Every entry is posted and not yet polled.
    Full,
    /// What is too large, its size, and the limit.
    Limit(&'static str, usize, usize),
    /// With the cause.
    Invalid(&'static str),
    /// The queue pair has no receive ring.
    SharedReceives,
}

impl Refusal {
    /// For work with this header.
    #[cold]
    pub fn error<H: Header>(self) -> Error {
        let (kind, cause): (_, std::borrow::Cow<'_, _>) = match self {
            Self::Limit(what, value, most) => {
                return Error::past_limit(H::ACTION, what, value, most);
            }
            Self::State(state) => (
                ErrorKind::InvalidState,
                format!("the queue pair is in the state {state:?}").into(),
            ),
            Self::Full => (ErrorKind::QueueFull, "the queue is full; poll its completions".into()),
            Self::Invalid(cause) => (ErrorKind::InvalidInput, cause.into()),
            Self::SharedReceives => {
                let cause = "the queue pair's receives come from a shared queue; post there";
                (ErrorKind::InvalidState, cause.into())
            }
        };
        Error::new(kind, H::ACTION, cause)
    }

    /// Refuses a `value` above `most`.
    #[inline(always)]
    pub(crate) fn above(what: &'static str, value: usize, most: usize) -> Result<(), Self> {
        if value <= most { Ok(()) } else { Self::Limit(what, value, most).fail() }
    }

    /// An `Err`, on a path that the compiler keeps out of the way.
    #[inline(always)]
    pub fn fail<T>(self) -> Result<T, Self> {
        #[cold]
        fn rare() {}
        rare();
        Err(self)
    }
}

/// The rings of a queue pair.
pub struct WorkRings {
    /// The send ring.
    pub sends: WorkRing<SendEntry>,
    pub(crate) receives: Receives,
    pub(crate) kind: QpKind,
    pub(crate) number: u32,
    pub(crate) doorbell: Doorbell,
}

pub(crate) enum Receives {
    Own(WorkRing<ReceiveEntry>),
    Shared { _ring: Arc<SharedRing> },
}

impl WorkRings {
    /// The receive ring.
    #[inline(always)]
    pub fn receives(&self) -> Result<&WorkRing<ReceiveEntry>, Refusal> {
        match &self.receives {
            Receives::Own(ring) => Ok(ring),
            Receives::Shared { .. } => Refusal::SharedReceives.fail(),
        }
    }

    /// Checks that this kind of queue pair can do the work. A datagram has the number of the
    /// peer's queue pair, and whether its address handle is of our domain.
    #[inline(always)]
    pub fn check(&self, opcode: SendOpcode, datagram: Option<(u64, bool)>) -> Result<(), Refusal> {
        check_send(self.kind, opcode, datagram)
    }

    /// Has the driver look at the rings. After a failure their work stays posted.
    #[inline(always)]
    pub fn ring_doorbell(&self) -> Result<()> {
        (self.doorbell)().map_err(|status| Error::driver("tell the driver of posted work", status))
    }
}

/// See [`WorkRings::check`].
#[inline(always)]
pub(crate) fn check_send(
    kind: QpKind,
    opcode: SendOpcode,
    datagram: Option<(u64, bool)>,
) -> Result<(), Refusal> {
    Refusal::Invalid(match (datagram, kind == QpKind::Datagram) {
        _ if !opcode.suits(kind) => "a queue pair of this kind cannot do that work",
        (None, true) => "a datagram needs an address handle",
        (Some(_), false) => "only a datagram has an address handle",
        (Some((_, false)), _) => "the address handle belongs to another protection domain",
        (Some((qp, _)), _) if qp > MULTICAST_QP.into() => "a queue pair's number has 24 bits",
        _ => return Ok(()),
    })
    .fail()
}

/// One ring. It has no lock: its owner lets one thread post at a time.
///
/// Invariant: an entry has room for `H`, and then for `max_segments` or `max_inline`.
pub struct WorkRing<H> {
    pub(crate) memory: RingMemory,
    /// The count of entries written, which [`publish`](Self::publish) shows to the driver.
    posted: AtomicU32,
    pub(crate) retired: Arc<Retired>,
    pub(super) max_segments: u16,
    max_inline: u16,
    header: PhantomData<H>,
}

/// What polling has freed of a work ring.
pub(crate) struct Retired {
    pub(crate) count: AtomicU32,
    /// The ring's. `None` for a shared one, where a completion frees one entry and not all before.
    pub(crate) depth: Option<NonZeroU32>,
}

/// The next entry of a ring, which the driver cannot see yet.
pub struct Entry<'a, H> {
    ring: &'a WorkRing<H>,
    start: *mut u8,
    pub(crate) index: u32,
}

impl<H: Header> WorkRing<H> {
    pub(crate) fn new(memory: RingMemory, max_segments: usize, max_inline: usize) -> Self {
        let tail = max_inline.max(max_segments * size_of::<Segment>());
        sized(memory.ring().entry(0).part(size_of::<H>(), tail));
        let (posted, count, header) = Default::default();
        let retired = Arc::new(Retired { count, depth: NonZeroU32::new(memory.ring().depth()) });
        let (max_segments, max_inline) = (max_segments as u16, max_inline as u16);
        Self { memory, posted, retired, max_segments, max_inline, header }
    }

    pub(crate) fn depth(&self) -> u32 {
        self.memory.ring().depth()
    }

    pub(crate) fn posted(&self) -> u32 {
        self.posted.load(Acquire)
    }

    /// The work that is posted and not yet polled.
    pub fn outstanding(&self) -> u32 {
        let retired = self.retired.count.load(Acquire);
        self.posted().wrapping_sub(retired)
    }

    pub(crate) fn state(&self) -> QpState {
        QpState::from_code(self.memory.ring().state.load(Acquire) as u8).unwrap_or(QpState::Error)
    }

    /// # Safety
    /// No other thread may post to the ring until [`publish`](Self::publish) has returned.
    #[inline(always)]
    pub unsafe fn next_entry(&self) -> Result<Entry<'_, H>, Refusal> {
        let (ring, index) = (self.memory.ring(), self.posted.load(Relaxed));
        if ring.state.load(Acquire) < H::FIRST_STATE as u32 {
            return Refusal::State(self.state()).fail();
        }
        if index.wrapping_sub(self.retired.count.load(Acquire)) >= ring.depth() {
            return Refusal::Full.fail();
        }
        ring.prefetch_after(index);
        Ok(Entry { ring: self, start: ring.entry(index).as_ptr(), index })
    }

    /// Shows the new entries to the driver, and tells whether that needs the doorbell.
    ///
    /// # Safety
    /// No other thread may be posting to the ring.
    #[inline(always)]
    pub unsafe fn publish(&self) -> bool {
        let ring = self.memory.ring();
        ring.producer.store(self.posted.load(Relaxed), Release);
        fence(SeqCst);
        ring.signal.load(Relaxed) != 0
    }
}

impl<H: Header> Entry<'_, H> {
    /// Writes the scatter/gather list, and returns its length.
    #[inline(always)]
    pub fn put_segments(
        &self,
        list: impl ExactSizeIterator<Item = Result<Segment, Refusal>>,
    ) -> Result<u32, Refusal> {
        let count = list.len();
        Refusal::above("the count of segments", count, self.ring.max_segments.into())?;
        let first = self.start.cast::<H>().wrapping_add(1).cast::<Segment>();
        for (position, segment) in (0..count).zip(list) {
            let segment = segment?;
            // SAFETY: by the ring's invariant it fits.
            unsafe { first.add(position).write_unaligned(segment) };
        }
        Ok(count as u32)
    }

    /// Adds inline data after the `written` bytes, and returns the new length.
    #[inline(always)]
    pub fn put_inline(&self, written: u32, data: &[u8]) -> Result<u32, Refusal> {
        let length = written as usize + data.len();
        Refusal::above("the inline data's length", length, self.ring.max_inline.into())?;
        // SAFETY: by the ring's invariant it fits, and no reference covers a ring.
        unsafe {
            self.start
                .add(size_of::<H>() + written as usize)
                .copy_from_nonoverlapping(data.as_ptr(), data.len())
        };
        Ok(length as u32)
    }

    /// # Safety
    /// As for [`segments`](super::segments), of the memory that the entry names.
    #[inline(always)]
    pub unsafe fn commit(self, header: &H) {
        // SAFETY: by the ring's invariant it fits.
        unsafe { self.start.cast::<H>().write_unaligned(*header) };
        self.ring.posted.store(self.index.wrapping_add(1), Release);
    }
}
