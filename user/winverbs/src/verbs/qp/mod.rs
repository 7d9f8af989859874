//! Queue pairs.

mod change;
mod config;
mod multicast;
mod post;

use std::time::Duration;

use winverbs_abi::{QpCounterList, QpEvents, QpKind, QpModify, QpNotify, QpQuery, QpState};

#[cfg(all(feature = "system", target_os = "linux"))]
use super::direct;
use super::rings;
use crate::host::session::Object;
use crate::raw::WorkRings;
use crate::{Counters, Error, ErrorKind, Pending, ProtectionDomain, Result};
pub use change::{QpAttributes, QpChange};
pub use config::QpConfig;
pub use multicast::Membership;

/// A send queue and a receive queue: one end of a connection, or a port for datagrams.
///
/// Work completes in the order in which it was posted to its queue. Dropping the queue pair ends
/// its work at once, drops that work's memory, and withdraws its unpolled completions.
pub struct QueuePair {
    object: Object,
    queues: Form,
    pd: ProtectionDomain,
}

enum Form {
    Rings(rings::qp::Queues),
    #[cfg(all(feature = "system", target_os = "linux"))]
    Direct(direct::qp::Queues),
}

impl ProtectionDomain {
    /// A queue pair in the reset state, to connect by hand with [`QueuePair::modify`]. For the
    /// connection manager, use [`Endpoint::create_qp`](crate::Endpoint::create_qp).
    pub fn create_qp(&self, config: &QpConfig<'_>) -> Result<QueuePair> {
        QueuePair::new(self, config, None)
    }
}

impl QueuePair {
    /// With a port and an index in its partition table, it starts in the `Init` state.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        config: &QpConfig<'_>,
        init: Option<(u8, u16)>,
    ) -> Result<Self> {
        const ACTION: &str = "create a queue pair";
        let session = &pd.object().session;
        let check = |what, value, most: u32| Error::check_limit(ACTION, what, value, most as usize);
        let limits = &session.limits;
        check("the send depth", config.send_depth, limits.max_queue_depth)?;
        check("the receive depth", config.receive_depth, limits.max_queue_depth)?;
        check("the count of send segments", config.max_send_segments, limits.max_segments)?;
        check("the count of receive segments", config.max_receive_segments, limits.max_segments)?;
        check("the inline size", config.max_inline, limits.max_inline_bytes)?;

        if config.srq.is_some_and(|srq| srq.pd() != pd) {
            let cause = "the shared receive queue belongs to another protection domain";
            return Err(Error::new(ErrorKind::InvalidInput, ACTION, cause));
        }

        config.send_cq.object().handle_in(session, ACTION)?;
        config.receive_cq.object().handle_in(session, ACTION)?;

        #[cfg(all(feature = "system", target_os = "linux"))]
        if let Some(system) = session.host.system() {
            let (object, queues) = direct::qp::Queues::new(ACTION, system, pd, config, init)?;
            return Ok(Self { object, queues: Form::Direct(queues), pd: pd.clone() });
        }
        let (object, queues) = rings::qp::Queues::new(ACTION, pd, config, init)?;
        Ok(Self { object, queues: Form::Rings(queues), pd: pd.clone() })
    }

    /// The number by which the peer names it.
    pub fn number(&self) -> u32 {
        either!(&self.queues, |it| it.number())
    }

    /// Its transport.
    pub fn kind(&self) -> QpKind {
        either!(&self.queues, |it| it.kind())
    }

    /// Its domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// The granted depth of the send queue.
    pub fn send_depth(&self) -> usize {
        either!(&self.queues, |it| it.depths())[0] as usize
    }

    /// How much more work the send queue takes now.
    pub fn send_room(&self) -> usize {
        self.send_depth()
            .saturating_sub(either!(&self.queues, |it| it.outstanding_sends()) as usize)
    }

    /// The granted depth of its own receive queue; 0 if it shares one.
    pub fn receive_depth(&self) -> usize {
        either!(&self.queues, |it| it.depths())[1] as usize
    }

    /// Its state. On the software adapter this only reads memory.
    pub fn state(&self) -> QpState {
        either!(&self.queues, |it| it.state())
    }

    /// What it has counted since it was made.
    pub fn counters(&self) -> Result<Counters> {
        Counters::read(&self.object.session, QpCounterList { qp: self.object.handle })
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
        if change.state != Some(QpState::Reset) {
            return self.apply(change);
        }
        either!(&self.queues, |it| {
            let _no_posting = it.stop_posting();
            // SAFETY: the driver has forgotten the work, and we hold both posting locks.
            self.apply(change).map(|()| unsafe { it.withdraw() })
        })
    }

    fn apply(&self, change: &QpChange) -> Result<()> {
        let (qp, mask, attributes) = (self.object.handle, change.mask.bits(), change.attributes);
        let modify = QpModify { qp, mask, attributes, ..QpModify::default() };
        if let Err(error) = self.object.session.call("modify the queue pair", modify) {
            let from = self.state();
            let to = change.state.unwrap_or(from);
            let error = error.doing(format!("move the queue pair from {from:?} to {to:?}"));
            return Err(change
                .mistakes(self.kind(), from, to)
                .into_iter()
                .fold(error, Error::explained));
        }
        Ok(())
    }

    /// Its rings, if it [posts on them](QpConfig::posts_raw). Nothing may be posted during a reset.
    #[doc(hidden)]
    #[inline]
    pub fn raw(&self) -> &WorkRings {
        match &self.queues {
            Form::Rings(queues) => &queues.rings,
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(_) => direct::no_rings(),
        }
    }

    pub(crate) fn posts_raw(&self) -> bool {
        matches!(&self.queues, Form::Rings(queues) if queues.posts_raw())
    }

    pub(crate) fn object(&self) -> &Object {
        &self.object
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        #[cfg(all(feature = "system", target_os = "linux"))]
        if let Form::Direct(queues) = &self.queues {
            queues.return_shared_receives();
        }
        // The driver must let go of the posted memory before the slots do.
        self.object.destroy();
        // SAFETY: the driver has forgotten the work, and nobody else has the queue pair.
        unsafe { either!(&self.queues, |it| it.withdraw()) };
    }
}

debug_as!(QueuePair, |it| "QueuePair({:#08x}, {:?})", it.number(), it.state());
