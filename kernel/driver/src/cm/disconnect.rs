//! Ending a connection, or refusing one.

use winverbs_abi::limits::{ANSWER_DATA, REJECT_DATA};
use winverbs_abi::{
    EndpointDisconnect, EndpointDisconnectNotify, EndpointEndNotify, EndpointReject, EndpointState,
    Handle, Nothing, Status,
};
use winverbs_framework::{Passive, Platform, Request};
use winverbs_roce::cm::{DATAGRAM_SPACE, reason};

use super::Stage;
use crate::Provider;
use crate::ioctl::dispatch::{Pend, Serve, or_fail};

impl<P: Platform> Serve<P> for EndpointReject {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        self.data.within(REJECT_DATA)?;
        provider.objects.endpoint(self.endpoint)?.update(
            irql,
            &provider.driver.engine,
            |inner, _| {
                let most = if inner.space == DATAGRAM_SPACE { ANSWER_DATA } else { REJECT_DATA };
                let data = self.data.within(most)?;
                let connection = &mut inner.link()?.connection;
                connection.reject(reason::CONSUMER, data).map_err(|_| Status::NOT_SUPPORTED)?;
                inner.answer_with(Status::CANCELLED);
                Ok(Nothing {})
            },
        )
    }
}

impl<P: Platform> Pend<P> for EndpointDisconnect {
    fn begin(self, irql: &Passive, provider: &Provider<P>, request: Request<P>) {
        let endpoint = or_fail!(request, provider.objects.endpoint(self.endpoint));
        let qp = (self.qp != Handle::NONE).then(|| provider.objects.qp(self.qp));
        let qp = or_fail!(request, qp.transpose());
        let mut inner = endpoint.inner.lock();
        let is_repeat = inner.state() == EndpointState::ActiveDisconnect;
        let is_allowed = core::mem::take(&mut inner.may_disconnect) || is_repeat;
        drop(inner);
        if !is_allowed {
            return request.complete(Status::INVALID_DEVICE_STATE);
        }
        // First the queue pair, so that the ACK it owes leaves before the request does.
        if let Some(qp) = qp {
            qp.fail(irql, &provider.driver.engine);
        }
        endpoint.owner.park(request);
        endpoint.update(irql, &provider.driver.engine, |inner, now| {
            // A second disconnect stops waiting for the peer.
            if let Stage::Linked(link) = &mut inner.stage
                && link.connection.disconnect(now).is_err()
            {
                link.connection.abort();
            }
        });
        endpoint.end_requests_if_destroyed();
    }
}

impl<P: Platform> Pend<P> for EndpointDisconnectNotify {
    fn begin(self, irql: &Passive, provider: &Provider<P>, request: Request<P>) {
        use EndpointState::{ActiveDisconnect, Connected, Disconnected, PassiveDisconnect};
        let endpoint = or_fail!(request, provider.objects.endpoint(self.endpoint));
        let state = endpoint.inner.lock().state();
        if !matches!(state, Connected | ActiveDisconnect | PassiveDisconnect | Disconnected) {
            return request.complete(Status::NOT_SUPPORTED);
        }
        endpoint.owner.park(request);
        endpoint.end_requests_if_destroyed();
        endpoint.update(irql, &provider.driver.engine, |_, _| {});
    }
}

impl<P: Platform> Pend<P> for EndpointEndNotify {
    fn begin(self, irql: &Passive, provider: &Provider<P>, request: Request<P>) {
        let endpoint = or_fail!(request, provider.objects.endpoint(self.endpoint));
        endpoint.owner.park(request);
        endpoint.end_requests_if_destroyed();
        endpoint.update(irql, &provider.driver.engine, |_, _| {});
    }
}
