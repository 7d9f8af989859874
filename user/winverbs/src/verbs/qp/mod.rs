//! Queue pairs.

mod change;
mod config;
mod multicast;
mod post;
mod slots;

use std::fmt;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use winverbs_abi::ring::Shape;
use winverbs_abi::{Handle, QpCreate, QpEvents, QpKind, QpModify, QpNotify, QpQuery, QpState};

use crate::host::session::Object;
use crate::memory::Pages;
use crate::verbs::cq::Lender;
use crate::{
    CompletionQueue, Error, ErrorKind, Pending, PostError, ProtectionDomain, ReceiveWork, Result,
    SendWork, SharedReceiveQueue,
};
pub use change::{QpAttributes, QpChange};
pub use config::QpConfig;
pub use multicast::Membership;
use post::WorkQueue;
pub(crate) use slots::Slots;

/// A send queue and a receive queue: one end of a connection, or a port for datagrams.
///
/// Work completes in the order in which it was posted to its queue. Dropping the queue pair ends
/// its work at once, drops that work's memory, and withdraws its unpolled completions.
pub struct QueuePair {
    object: Object,
    number: u32,
    kind: QpKind,
    max_inline: usize,
    sends: WorkQueue,
    receives: Receives,
    send_cq: CompletionQueue,
    receive_cq: CompletionQueue,
    pages: Pages,
    pd: ProtectionDomain,
}

enum Receives {
    Own(WorkQueue),
    Shared(SharedReceiveQueue),
}

#[expect(clippy::result_large_err, reason = "refused work comes back without an allocation")]
impl QueuePair {
    pub(crate) fn new(pd: &ProtectionDomain, config: &QpConfig<'_>) -> Result<Self> {
        const ACTION: &str = "create a queue pair";
        let Object { session, handle } = pd.object();
        let check = |what, value, most: u32| Error::check_limit(ACTION, what, value, most as usize);
        let limits = &session.limits;
        check("the send depth", config.send_depth, limits.max_queue_depth)?;
        check("the receive depth", config.receive_depth, limits.max_queue_depth)?;
        check("the count of send segments", config.max_send_segments, limits.max_segments)?;
        check("the count of receive segments", config.max_receive_segments, limits.max_segments)?;
        check("the inline size", config.max_inline, limits.max_inline_bytes)?;

        let entries = |depth: usize| depth.next_power_of_two() as u32;
        let (send_segments, receive_segments) =
            (config.max_send_segments as u16, config.max_receive_segments as u16);
        let shape =
            Shape::sends(entries(config.send_depth), send_segments, config.max_inline as u16);
        let sends = WorkQueue::new(0, shape, config.max_send_segments);
        let shape = Shape::receives(entries(config.receive_depth), receive_segments);
        let receives = match config.srq {
            None => Receives::Own(WorkQueue::new(sends.end(), shape, config.max_receive_segments)),
            Some(srq) if srq.pd() == pd => Receives::Shared(srq.clone()),
            Some(_) => {
                let cause = "the shared receive queue belongs to another protection domain";
                return Err(Error::new(ErrorKind::InvalidInput, ACTION, cause));
            }
        };
        let pages = Pages::allocate(session, ACTION, receives.own().unwrap_or(&sends).end())?;

        let mut create = QpCreate {
            pd: *handle,
            send_cq: config.send_cq.object().handle_in(session, ACTION)?,
            receive_cq: config.receive_cq.object().handle_in(session, ACTION)?,
            context: config.context,
            send_ring: pages.ring_place(sends.offset, sends.shape),
            max_inline_bytes: config.max_inline as u32,
            max_send_segments: send_segments,
            kind: config.kind as u8,
            ..QpCreate::default()
        };
        let lender = match &receives {
            Receives::Own(own) => {
                create.receive_ring = pages.ring_place(own.offset, own.shape);
                create.max_receive_segments = receive_segments;
                Lender::Queue(own.slots.clone())
            }
            Receives::Shared(srq) => {
                create.srq = srq.object().handle;
                Lender::Shared(srq.clone())
            }
        };
        let created = session.call(ACTION, create)?;
        config.send_cq.attach((created.handle, false), Lender::Queue(sends.slots.clone()));
        config.receive_cq.attach((created.handle, true), lender);
        Ok(Self {
            object: session.own(created.handle),
            number: created.number,
            kind: config.kind,
            max_inline: config.max_inline,
            sends,
            receives,
            send_cq: config.send_cq.clone(),
            receive_cq: config.receive_cq.clone(),
            pages,
            pd: pd.clone(),
        })
    }

    /// The number by which the peer names it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its transport.
    pub fn kind(&self) -> QpKind {
        self.kind
    }

    /// Its domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// The granted depth of the send queue.
    pub fn send_depth(&self) -> usize {
        self.sends.shape.entries as usize
    }

    /// How much more work the send queue takes now.
    pub fn send_room(&self) -> usize {
        self.sends.slots.room_after(*self.sends.posted.lock())
    }

    /// The granted depth of its own receive queue; 0 if it shares one.
    pub fn receive_depth(&self) -> usize {
        self.receives.own().map_or(0, |own| own.shape.entries as usize)
    }

    /// Its state. This only reads memory.
    pub fn state(&self) -> QpState {
        let state = self.pages.ring(self.sends.offset, self.sends.shape).state.load(Acquire);
        QpState::from_code(state as u8).unwrap_or(QpState::Error)
    }

    /// Asks the driver for its attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        let query = QpQuery { qp: self.object.handle };
        Ok(QpAttributes::new(&self.object.session.call("query the queue pair", query)?))
    }

    /// Waits for the events since those last returned. Each is returned once.
    pub fn next_events(&self, timeout: Duration) -> Result<QpEvents> {
        self.start_next_events()?.wait(timeout)
    }

    /// The overlapped form of [`next_events`](Self::next_events).
    pub fn start_next_events(&self) -> Result<Pending<QpEvents>> {
        let Object { session, handle } = &self.object;
        Pending::start(session, "wait for a queue pair's event", QpNotify { qp: *handle }, |done| {
            Ok(QpEvents::from_bits_retain(done?.events))
        })
    }

    /// Changes its state and attributes; a failure changes nothing. A reset drops all posted work
    /// and withdraws its completions.
    pub fn modify(&self, change: &QpChange) -> Result<()> {
        let is_reset = change.state == Some(QpState::Reset);
        let no_posting = [Some(&self.sends), self.receives.own()]
            .map(|queue| queue.filter(|_| is_reset).map(|queue| queue.posted.lock()));
        let (qp, mask, attributes) = (self.object.handle, change.mask.bits(), change.attributes);
        let modify = QpModify { qp, mask, attributes, ..QpModify::default() };
        if let Err(error) = self.object.session.call("modify the queue pair", modify) {
            let from = self.state();
            let to = change.state.unwrap_or(from);
            let error = error.doing(format!("move the queue pair from {from:?} to {to:?}"));
            return Err(change
                .mistakes(self.kind, from, to)
                .into_iter()
                .fold(error, Error::explained));
        }
        if is_reset {
            self.withdraw(qp, no_posting.each_ref().map(|posted| posted.as_deref().copied()));
        }
        Ok(())
    }

    /// Posts to the send queue. The queue pair must have reached "ready to send", or have failed.
    pub fn post_send<'a>(&self, work: SendWork<'a>) -> Result<(), PostError<SendWork<'a>>> {
        self.post_sends([work])
    }

    /// Posts a list, which lets small messages share a system call. It stops at the first that
    /// is refused; pass `&mut iterator` to keep the rest.
    pub fn post_sends<'a>(
        &self,
        works: impl IntoIterator<Item = SendWork<'a>>,
    ) -> Result<(), PostError<SendWork<'a>>> {
        self.post(&self.sends, works)
    }

    /// Posts a receive. The queue pair must have left the reset state.
    pub fn post_receive<'a>(
        &self,
        work: ReceiveWork<'a>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        self.post_receives([work])
    }

    /// Posts a list of receives, as [`post_sends`](Self::post_sends) does sends.
    pub fn post_receives<'a>(
        &self,
        works: impl IntoIterator<Item = ReceiveWork<'a>>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        match &self.receives {
            Receives::Own(own) => self.post(own, works),
            Receives::Shared(_) => works.into_iter().next().map_or(Ok(()), |work| {
                let cause = "the queue pair's receives come from a shared queue; post there";
                Err(PostError {
                    error: Error::new(ErrorKind::InvalidState, "post a receive", cause),
                    work,
                })
            }),
        }
    }

    /// Drops the work that the driver has just forgotten, given the counts of posted work.
    fn withdraw(&self, handle: Handle, [sends, receives]: [Option<u32>; 2]) {
        // SAFETY: the driver has forgotten the work, and the caller keeps others from posting.
        unsafe {
            self.send_cq.withdraw((handle, false), sends);
            self.receive_cq.withdraw((handle, true), receives);
        }
    }

    pub(crate) fn object(&self) -> &Object {
        &self.object
    }
}

impl Receives {
    fn own(&self) -> Option<&WorkQueue> {
        match self {
            Self::Own(own) => Some(own),
            Self::Shared(_) => None,
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let handle = self.object.handle;
        // The driver must let go of the posted memory before the slots do.
        self.object.destroy();
        self.withdraw(handle, [None, None]);
        self.send_cq.detach((handle, false));
        self.receive_cq.detach((handle, true));
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "QueuePair({:#08x}, {:?})", self.number, self.state())
    }
}
