//! A queue pair's part in finding out that its peer's machine has gone.

use winverbs_abi::{Counter, QpState};
use winverbs_framework::network::Flow;
use winverbs_framework::{Passive, Platform};

use super::{Qp, QueuePairs};

impl<P: Platform> Qp<P> {
    /// Its count of packets, if it is a working reliable connection to that queue pair on that route.
    pub(crate) fn received_from(&self, route: &Flow, peer_qp: u32) -> Option<u64> {
        let inner = &mut *self.inner.lock();
        let is_working = matches!(inner.state, QpState::ReadyToSend | QpState::SendDrained);
        let reliable = inner.reliable.as_ref().filter(|_| is_working)?;
        let own = &reliable.destination.route.flow;
        let is_it = reliable.transport.path.peer_qp == peer_qp
            && (own.source, own.destination) == (route.source, route.destination);
        let counts = is_it.then(|| inner.source.counters().values())?;
        counts.get(Counter::PacketsReceived as usize).copied()
    }

    pub(crate) fn probe_peer(&self, irql: &Passive, qps: &QueuePairs<P>) {
        self.inner.lock().reliable.iter_mut().for_each(|reliable| reliable.transport.probe_peer());
        self.serve(irql, qps);
    }
}
