//! A device's queue pair, and the memory of its work.

use std::sync::Arc;

use winverbs_abi::{QpKind, QpState};
use winverbs_system::{QpShape, QueuePair, System};

use super::queue::Queue;
use super::report::Reporter;
use super::srq;
use crate::host::session::Object;
use crate::{Error, ProtectionDomain, QpConfig, Result};

pub(in crate::verbs) struct Queues {
    pub(super) qp: Arc<QueuePair>,
    /// For sends, and for its own receives.
    pub(super) queues: [Queue; 2],
    pub(super) max_inline: usize,
    pub(super) srq: Option<Arc<srq::Receives>>,
}

impl Queues {
    /// The queues of `config` must be of the domain's provider.
    pub(in crate::verbs) fn new(
        action: &'static str,
        system: &System,
        pd: &ProtectionDomain,
        config: &QpConfig<'_>,
        init: Option<(u8, u16)>,
    ) -> Result<(Object, Self)> {
        let Object { session, handle } = pd.object();
        let cqs =
            [config.send_cq, config.receive_cq].map(|cq| cq.direct().expect("the provider's own"));
        let (srq, max_inline) =
            (config.srq.and_then(|srq| srq.direct()).cloned(), config.max_inline);
        let shape = QpShape {
            kind: config.kind,
            cqs: cqs.map(|cq| &cq.queue),
            depths: [config.send_depth, config.receive_depth],
            segments: [config.max_send_segments, config.max_receive_segments],
            srq: srq.as_ref().map(|srq| &srq.queue),
            max_inline,
            init,
        };
        let (handle, qp) =
            system.create_qp(*handle, &shape).map_err(|why| Error::driver(action, why))?;
        let reporter = || Reporter::new(&qp, config.context);
        let queues = [0, 1].map(|which| {
            Queue::new(cqs[which], reporter(), qp.depths[which], shape.segments[which] as u32)
        });
        srq.iter().for_each(|srq| cqs[1].attach_sharer(reporter(), srq.clone()));
        Ok((session.own(handle), Self { qp, queues, max_inline, srq }))
    }

    pub(in crate::verbs) fn number(&self) -> u32 {
        self.qp.number
    }

    pub(in crate::verbs) fn kind(&self) -> QpKind {
        self.qp.kind
    }

    pub(in crate::verbs) fn depths(&self) -> [u32; 2] {
        self.qp.depths
    }

    pub(in crate::verbs) fn outstanding_sends(&self) -> u32 {
        self.queues[0].outstanding_or_batched()
    }

    pub(in crate::verbs) fn state(&self) -> QpState {
        self.qp.state()
    }

    /// Keeps other threads from posting, for a reset.
    pub(in crate::verbs) fn stop_posting(&self) -> impl Sized {
        let locks = self.queues.each_ref().map(Queue::lock);
        self.srq.iter().for_each(|_| self.queues[1].cq.keep_completions());
        locks
    }

    /// Before a destroy. That could remove the completions which tell what it has taken from a shared
    /// queue, or give its number to another queue pair.
    pub(in crate::verbs) fn return_shared_receives(&self) {
        if let Some(srq) = &self.srq {
            self.qp.fail();
            self.queues[1].cq.withdraw_shared(&self.qp, srq);
        }
    }

    /// Drops the memory of all unpolled work, and its completions.
    ///
    /// # Safety
    /// The device must have forgotten that work, and nothing may be posted meanwhile.
    pub(in crate::verbs) unsafe fn withdraw(&self) {
        // SAFETY: as the caller promises.
        self.queues.iter().for_each(|queue| unsafe { queue.cq.withdraw(&queue.ledger) });
        self.srq.iter().for_each(|srq| self.queues[1].cq.withdraw_shared(&self.qp, srq));
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.queues[1].cq.release_sharer(&self.qp);
    }
}
