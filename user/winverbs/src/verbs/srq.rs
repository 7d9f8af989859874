//! Shared receive queues.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_abi::ring::Shape;
use winverbs_abi::{QpKind, SrqCreate, SrqNotify, SrqQuery, SrqResize, Status};

use crate::host::session::{Object, Session};
use crate::memory::{Held, Pages};
use crate::verbs::entries::{Bounds, Work, indexes, sized};
use crate::{Error, ErrorKind, Pending, PostError, ProtectionDomain, ReceiveWork, Result};

/// Receives that any of several queue pairs may take, oldest first. Clones share the queue.
///
/// Each completes on the receive queue of the queue pair that took it, with that one's
/// [context](crate::Completion::qp_context). A queue pair that fails flushes only the receive that
/// it has begun; one that is dropped or reset drops the memory of those that it has taken.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Inner>);

struct Inner {
    object: Object,
    posted: Mutex<Posted>,
    max_segments: usize,
    pd: ProtectionDomain,
}

/// Receives leave the ring in order but complete in any, so their memory is kept by index. Those
/// still in the ring are among these, so it has room whenever this has.
struct Posted {
    count: u32,
    memory: foldhash::HashMap<u32, Held>,
    pages: Pages,
    shape: Shape,
}

fn allocate(
    session: &Arc<Session>,
    action: &'static str,
    depth: usize,
    max_segments: usize,
) -> Result<(Pages, Shape)> {
    let limits = &session.limits;
    Error::check_limit(action, "its depth", depth, limits.max_queue_depth as usize)?;
    Error::check_limit(
        action,
        "the count of segments",
        max_segments,
        limits.max_segments as usize,
    )?;
    let shape = Shape::receives(depth.next_power_of_two() as u32, max_segments as u16);
    Ok((Pages::allocate(session, action, shape.bytes() as usize)?, shape))
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: usize, max_segments: usize) -> Result<Self> {
        const ACTION: &str = "create a shared receive queue";
        let Object { session, handle } = pd.object();
        let (pages, shape) = allocate(session, ACTION, depth, max_segments)?;
        let ring = pages.ring_place(0, shape);
        let create =
            SrqCreate { pd: *handle, ring, max_segments: max_segments as u16, ..<_>::default() };
        let object = session.own(session.call(ACTION, create)?.handle);
        // Half empty, the table reuses its places and never grows.
        let mut memory = foldhash::HashMap::default();
        memory.reserve(2 * shape.entries as usize);
        let posted = Mutex::new(Posted { count: 0, memory, pages, shape });
        Ok(Self(Arc::new(Inner { object, posted, max_segments, pd: pd.clone() })))
    }

    /// Its domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Receives that can be posted and not yet polled.
    pub fn depth(&self) -> usize {
        self.0.posted.lock().shape.entries as usize
    }

    /// Gives it room for at least `depth` receives, while it is in use. It fails, and changes
    /// nothing, if more than the new room are posted and not yet polled.
    pub fn resize(&self, depth: usize) -> Result<()> {
        const ACTION: &str = "resize the shared receive queue";
        let Object { session, handle } = self.object();
        let (pages, shape) = allocate(session, ACTION, depth, self.0.max_segments)?;
        let mut posted = self.0.posted.lock();
        let held = posted.memory.len() as u32;
        if held > shape.entries {
            return Err(Error::driver(ACTION, Status::QUEUE_TOO_SMALL));
        }
        let (old, new) = (posted.pages.ring(0, posted.shape), pages.ring(0, shape));
        let mut entry = vec![0; shape.entry_bytes as usize];
        for index in indexes(posted.count.wrapping_sub(held), posted.count) {
            sized(old.entry(index).copy_out(0, &mut entry));
            sized(new.entry(index).copy_in(0, &entry));
        }
        new.producer.store(posted.count, Release);
        session.call(ACTION, SrqResize { srq: *handle, ring: pages.ring_place(0, shape) })?;
        posted.memory.reserve((2 * shape.entries - held) as usize);
        (posted.pages, posted.shape) = (pages, shape);
        Ok(())
    }

    /// Asks the driver for the limit that is [waited for](Self::wait_for_limit), if any.
    pub fn limit(&self) -> Result<Option<usize>> {
        let Object { session, handle } = self.object();
        let info = session.call("query the shared receive queue", SrqQuery { srq: *handle })?;
        Ok((info.limit != 0).then_some(info.limit as usize))
    }

    /// Posts a receive.
    pub fn post_receive<'a>(
        &self,
        work: ReceiveWork<'a>,
    ) -> Result<(), PostError<ReceiveWork<'a>>> {
        let &Inner { max_segments, ref pd, .. } = &*self.0;
        let Posted { count, memory, pages, shape } = &mut *self.0.posted.lock();
        let (ring, index) = (pages.ring(0, *shape), *count);
        // The indexes can wrap while one receive stays unpolled.
        let written = if memory.len() == shape.entries as usize || memory.contains_key(&index) {
            Err(ReceiveWork::queue_is_full())
        } else {
            let bounds = Bounds { pd, kind: QpKind::Reliable, max_segments, max_inline: 0 };
            work.write(&bounds, ring.entry(index))
        };
        if let Err(error) = written {
            return Err(PostError { error, work });
        }
        memory.insert(index, work.memory.into_held());
        *count = index.wrapping_add(1);
        ring.producer.store(*count, Release);
        Ok(())
    }

    /// Waits until a message takes a receive and leaves fewer than `limit`, from 1 to the depth.
    pub fn wait_for_limit(&self, limit: usize, timeout: Duration) -> Result<()> {
        self.start_wait_for_limit(limit)?.wait(timeout)
    }

    /// The overlapped form of [`wait_for_limit`](Self::wait_for_limit). If several wait, the limit
    /// given last ends them all.
    pub fn start_wait_for_limit(&self, limit: usize) -> Result<Pending<()>> {
        const ACTION: &str = "wait for the shared queue's limit";
        if !(1..=self.depth()).contains(&limit) {
            let cause = format!("it is {limit}, and must be from 1 to {}", self.depth());
            return Err(Error::new(ErrorKind::InvalidInput, ACTION, cause));
        }
        let Object { session, handle } = self.object();
        let notify = SrqNotify { srq: *handle, limit: limit as u32, ..SrqNotify::default() };
        Pending::start(session, ACTION, notify, |done| done.map(drop))
    }

    pub(crate) fn object(&self) -> &Object {
        &self.0.object
    }

    /// For a receive that the driver has completed. `None` if it was retired before.
    pub(crate) fn retire(&self, index: u32) -> Option<Held> {
        self.0.posted.lock().memory.remove(&index)
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SharedReceiveQueue(depth {})", self.depth())
    }
}
