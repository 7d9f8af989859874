//! Shared receive queues.

use std::time::Duration;

use winverbs_abi::{SrqNotify, SrqQuery};

#[cfg(all(feature = "system", target_os = "linux"))]
use super::direct;
use super::rings;
use crate::host::session::Object;
use crate::raw::SharedRing;
use crate::{Error, ErrorKind, Pending, PostError, ProtectionDomain, ReceiveWork, Result};

/// Receives that any of several queue pairs may take, oldest first. Clones share the queue.
///
/// Each completes on the receive queue of the queue pair that took it, with that one's
/// [context](crate::Completion::qp_context). A queue pair that fails flushes only the receive that
/// it has begun; one that is dropped or reset drops the memory of those that it has taken.
#[derive(Clone)]
pub struct SharedReceiveQueue(Form);

#[derive(Clone)]
enum Form {
    Rings(rings::srq::Receives),
    #[cfg(all(feature = "system", target_os = "linux"))]
    Direct(std::sync::Arc<direct::srq::Receives>),
}

impl ProtectionDomain {
    /// A receive queue for queue pairs of this domain to [share](crate::QpConfig::shared_receives),
    /// with room for at least `depth` receives of up to `max_segments` pieces each.
    pub fn create_srq(&self, depth: usize, max_segments: usize) -> Result<SharedReceiveQueue> {
        #[cfg(all(feature = "system", target_os = "linux"))]
        if let Some(system) = self.object().session.host.system() {
            let receives = direct::srq::Receives::new(system, self, depth, max_segments)?;
            return Ok(SharedReceiveQueue(Form::Direct(receives.into())));
        }
        Ok(SharedReceiveQueue(Form::Rings(rings::srq::Receives::new(self, depth, max_segments)?)))
    }
}

impl SharedReceiveQueue {
    /// Its domain.
    pub fn pd(&self) -> &ProtectionDomain {
        either!(&self.0, |it| it.pd())
    }

    /// Receives that can be posted and not yet polled.
    pub fn depth(&self) -> usize {
        either!(&self.0, |it| it.depth()) as usize
    }

    /// Gives it room for at least `depth` receives, while it is in use. It fails, and changes
    /// nothing, if more than the new room are posted and not yet polled.
    pub fn resize(&self, depth: usize) -> Result<()> {
        either!(&self.0, |it| it.resize(depth))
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
        either!(&self.0, |it| it.post(work))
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
        either!(&self.0, |it| it.object())
    }

    /// For a queue of the software adapter.
    pub(super) fn on_rings(&self) -> &rings::srq::Receives {
        match &self.0 {
            Form::Rings(receives) => receives,
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(_) => direct::no_rings(),
        }
    }

    #[cfg(all(feature = "system", target_os = "linux"))]
    pub(super) fn direct(&self) -> Option<&std::sync::Arc<direct::srq::Receives>> {
        if let Form::Direct(receives) = &self.0 { Some(receives) } else { None }
    }

    /// Its ring, for queue pairs that [post on raw rings](crate::QpConfig::posts_raw).
    ///
    /// # Safety
    /// No other queue pair may share it.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn raw(&self) -> &SharedRing {
        &self.on_rings().ring
    }
}

debug_as!(SharedReceiveQueue, |it| "SharedReceiveQueue(depth {})", it.depth());
