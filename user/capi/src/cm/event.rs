//! The library's events, as C has them.
//!
//! An id's context is the address of its [`Id`], whose destruction waits until its events are
//! dropped.

use std::ffi::c_int;

use winverbs::{CmEvent, CmEventKind as Kind, IpHeader, QpChange, QpState, Rejection};

use crate::abi::*;
use crate::call::or_minus_one;
use crate::errno::{Errno, Result};
use crate::pointer::{Ref, get, state_of};
use crate::verbs::ah_attributes;

// The private data lies in the library's event, and dropping that acknowledges it.
state_of!(rdma_cm_event => CmEvent);

fn code_of(kind: Kind) -> Option<u32> {
    Some(match kind {
        Kind::AddressResolved => RDMA_CM_EVENT_ADDR_RESOLVED,
        Kind::AddressError => RDMA_CM_EVENT_ADDR_ERROR,
        Kind::RouteResolved => RDMA_CM_EVENT_ROUTE_RESOLVED,
        Kind::ConnectRequest => RDMA_CM_EVENT_CONNECT_REQUEST,
        Kind::ConnectResponse => RDMA_CM_EVENT_CONNECT_RESPONSE,
        Kind::ConnectError => RDMA_CM_EVENT_CONNECT_ERROR,
        Kind::Unreachable => RDMA_CM_EVENT_UNREACHABLE,
        Kind::Rejected => RDMA_CM_EVENT_REJECTED,
        Kind::Established => RDMA_CM_EVENT_ESTABLISHED,
        Kind::Disconnected => RDMA_CM_EVENT_DISCONNECTED,
        Kind::DeviceRemoved => RDMA_CM_EVENT_DEVICE_REMOVAL,
        Kind::TimeWaitExit => RDMA_CM_EVENT_TIMEWAIT_EXIT,
        Kind::MulticastJoined => RDMA_CM_EVENT_MULTICAST_JOIN,
        _ => return None,
    })
}

/// The peer's reason if it has refused, and else a negative errno.
fn status_of(event: &CmEvent) -> c_int {
    let error =
        event.error().filter(|_| !matches!(event.kind(), Kind::Disconnected | Kind::DeviceRemoved));
    error.map_or(0, |error| match error.rejection() {
        Some(rejection) => rejection.reason().into(),
        // Nothing uses RoCE on that machine. With a card, its kernel would have answered so.
        None if event.kind() == Kind::Rejected => Rejection::NO_LISTENER.into(),
        None => -Errno::from(error).0,
    })
}

fn parameters(event: &CmEvent, traffic_class: impl FnOnce() -> u8) -> EventParam {
    let refusal = event.error().and_then(|error| Some(error.rejection()?.private_data()));
    let data = refusal.or(event.peer().map(|peer| &peer.private_data[..])).unwrap_or_default();
    let private_data_len = data.len() as u8;
    // SAFETY: the data is on the heap for as long as the event, and C only hands back the context.
    let private_data = unsafe {
        match event.join_context() {
            Some(context) => Ref::from_token(context),
            None if data.is_empty() => Ref::NULL,
            None => Ref::new(data.as_ptr()),
        }
    };
    let mut parameters = EventParam::default();
    let plain = rdma_conn_param { private_data, private_data_len, ..<_>::default() };
    match (event.destination(), event.peer()) {
        (Some(to), _) => {
            let header = IpHeader::new().with_traffic_class(traffic_class());
            let (ah_attr, qp_num) = (ah_attributes(to.path().ip_header(header)), to.qp_number);
            parameters.ud =
                rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey: to.qkey };
        }
        (None, Some(peer)) => {
            parameters.conn = rdma_conn_param {
                responder_resources: peer.responder_resources,
                initiator_depth: peer.initiator_depth,
                retry_count: peer.retry_count,
                rnr_retry_count: peer.rnr_retry_count,
                srq: peer.has_shared_receives.into(),
                qp_num: peer.qp_number,
                ..plain
            };
        }
        (None, None) => parameters.conn = plain,
    }
    parameters
}

impl Event {
    /// Also brings the id's fields up to date. `None` if C is not to see the event.
    pub(super) fn create(mut event: CmEvent) -> Result<Option<Ref<Self>>> {
        let Some(code) = code_of(event.kind()) else { return Ok(None) };
        // SAFETY: see the module's comment.
        let owner = unsafe { Ref::<Id>::from_token(event.id().context()) };
        let mut public = rdma_cm_event {
            id: owner,
            listen_id: Ref::NULL,
            event: code,
            status: status_of(&event),
            param: parameters(&event, || {
                owner.optional().map_or(0, |id| id.settings.lock().traffic_class)
            }),
        };
        if let Some(request) = event.take_request() {
            // A request that cannot be served is rejected as it is dropped.
            let Ok(child) = owner.get()?.adopt(request) else { return Ok(None) };
            (public.id, public.listen_id) = (child, owner);
        }
        let id = public.id.get()?;
        match event.kind() {
            Kind::AddressResolved | Kind::RouteResolved => {
                if let Err(errno) = id.publish_route(event.kind() == Kind::RouteResolved) {
                    // Each has its failure as the next code.
                    (public.event, public.status) = (code + 1, -errno.0);
                }
            }
            Kind::Established | Kind::Rejected | Kind::ConnectError => {
                if let Some(qp) = id.qp() {
                    if event.kind() != Kind::Established {
                        // librdmacm flushes it. This fails only if the program has reset it.
                        let _ = qp.pair.modify(&QpChange::to(QpState::Error));
                    }
                    qp.publish_state();
                }
            }
            _ => {}
        }
        Ok(Some(Ref::from_box(Box::new(Self::new(public, event)))))
    }

    /// For a synchronous call.
    pub(super) fn result(&self) -> Result<()> {
        match get!(self.status) {
            0 => Ok(()),
            1.. => Err(Errno(libc::ECONNREFUSED)),
            negative => Err(Errno(-negative)),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_ack_cm_event(event: Ref<Event>) -> c_int {
    // SAFETY: `create` boxed it, and C is done with it.
    or_minus_one(|| unsafe { event.into_box() }.map(drop))
}
