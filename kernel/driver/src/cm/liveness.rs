//! Ending a connection whose peer's machine has gone without a word.

use winverbs_framework::network::Network;
use winverbs_framework::{Passive, Platform};
use winverbs_roce::cm::{KeepAlive, Phase, Verdict};

use super::{Attempt, ConnectionManager, Endpoint};

impl<P: Platform> Attempt<P> {
    /// Watches the peer for as long as the connection is established. The host does that for a peer on
    /// this machine.
    pub(super) fn update_keep_alive(&mut self, manager: &ConnectionManager<P>) {
        if self.connection.phase() != Phase::Established || self.route.is_local {
            self.keep_alive = None;
        } else if self.keep_alive.is_none() {
            let allowed = manager.host.network().keep_alive();
            self.keep_alive = allowed.map(|allowed| KeepAlive::new(manager.host.now(), allowed));
        }
    }
}

impl<P: Platform> Endpoint<P> {
    /// Does nothing before the deadline. It must be followed by an update, which sets the timer.
    #[inline(never)]
    pub(super) fn check_peer(&self, irql: &Passive, manager: &ConnectionManager<P>, id: u32) {
        let (now, mut inner) = (manager.host.now(), self.inner.lock());
        let is_due = |attempt: &&mut Attempt<P>| {
            attempt.connection.local_id() == id
                && attempt.keep_alive.as_ref().is_some_and(|it| it.deadline() <= now)
        };
        let Some(attempt) = inner.attempt().ok().filter(is_due) else { return };
        let (route, connection) = (attempt.route.clone(), &attempt.connection);
        let (own_qp, peer_qp) = (connection.local_qp(), connection.peer_qp());
        drop(inner);

        let qp = manager.find_qp(own_qp);
        let received = qp.as_ref().and_then(|qp| qp.received_from(&route.flow, peer_qp));
        let mut inner = self.inner.lock();
        let keep_alive = inner.attempt().ok().filter(is_due).and_then(|it| it.keep_alive.as_mut());
        let verdict = keep_alive.map(|keep_alive| keep_alive.check(now, received));
        drop(inner);
        match (verdict, qp) {
            (Some(Verdict::Probe), Some(qp)) => qp.probe_peer(irql, manager),
            (Some(Verdict::Gone), Some(qp)) => {
                // A program that waits for a completion, and reads no events, must learn too.
                qp.handle_disconnect(irql, manager, id);
                self.update(irql, manager, |inner, _| {
                    let attempt = inner.attempt().ok();
                    if let Some(event) = attempt.and_then(|it| it.connection.handle_peer_silent()) {
                        inner.apply(event);
                    }
                });
            }
            _ => {}
        }
    }
}
