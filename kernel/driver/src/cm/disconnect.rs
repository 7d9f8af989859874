//! Ending a connection, or refusing one.

use winverbs_abi::limits::{ANSWER_DATA, REJECT_DATA};
use winverbs_abi::{EndpointState, PrivateData, Status};
use winverbs_framework::{Passive, Platform, Request};
use winverbs_roce::cm::{DATAGRAM_SPACE, reason};

use super::{ConnectionManager, Endpoint, Stage};
use crate::qp::Qp;

impl<P: Platform> Endpoint<P> {
    pub(crate) fn reject(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        data: &PrivateData,
    ) -> Result<(), Status> {
        self.update(irql, manager, |inner, _| {
            let most = if inner.space == DATAGRAM_SPACE { ANSWER_DATA } else { REJECT_DATA };
            let data = data.within(most)?;
            let connection = &mut inner.attempt()?.connection;
            connection.reject(reason::CONSUMER, data).map_err(|_| Status::NOT_SUPPORTED)?;
            inner.answer_with(Status::CANCELLED);
            Ok(())
        })
    }

    pub(crate) fn disconnect(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        qp: Option<&Qp<P>>,
        request: Request<P>,
    ) {
        let mut inner = self.inner.lock();
        let is_repeat = inner.state() == EndpointState::ActiveDisconnect;
        let is_allowed = core::mem::take(&mut inner.may_disconnect) || is_repeat;
        drop(inner);
        if !is_allowed {
            return request.complete(Status::INVALID_DEVICE_STATE);
        }
        // First the queue pair, so that the ACK it owes leaves before the request does.
        if let Some(qp) = qp {
            qp.fail(irql, manager);
        }
        self.owner.park(request);
        self.update(irql, manager, |inner, now| {
            // A second disconnect stops waiting for the peer.
            if let Stage::Active(attempt) = &mut inner.stage
                && attempt.connection.disconnect(now).is_err()
            {
                attempt.connection.abort();
            }
        });
        self.end_requests_if_destroyed();
    }

    pub(crate) fn wait_for_disconnect(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        request: Request<P>,
    ) {
        use EndpointState::{ActiveDisconnect, Connected, Disconnected, PassiveDisconnect};
        let state = self.inner.lock().state();
        match state {
            Connected | ActiveDisconnect | PassiveDisconnect | Disconnected => {
                self.wait_for_end(irql, manager, request)
            }
            _ => request.complete(Status::NOT_SUPPORTED),
        }
    }

    pub(crate) fn wait_for_end(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        request: Request<P>,
    ) {
        self.owner.park(request);
        self.end_requests_if_destroyed();
        self.update(irql, manager, |_, _| {});
    }
}
