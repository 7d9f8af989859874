//! From an address to a connection or a group, and back.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use winverbs::{CmRef, ConnectParams, QpChange, QpName, QpState};
use winverbs_abi::Status;
use winverbs_abi::limits::READ_DEPTH;

use super::id::Settings;
use crate::abi::*;
use crate::call::{guard, minus_one_if, or_minus_one};
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref, get, set};
use crate::verbs::qp_attributes;

type Address = Ref<sockaddr_storage>;

/// The servers of perftest and qperf tell their client to connect, and only then listen. With a card
/// they win that race, since setting up a queue pair takes the client milliseconds.
const GRACE_FOR_A_LISTENER: Duration = Duration::from_millis(15);

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_bind_addr(id: Ref<Id>, address: Address) -> c_int {
    or_minus_one(|| id.get()?.bind(address))
}

/// Linux says `EADDRNOTAVAIL` if either party has a wildcard, and counts loopback as one.
fn errno_of_conflict(error: &winverbs::Error, own: SocketAddr) -> Errno {
    let is_any = own.ip().is_unspecified() || own.ip().is_loopback();
    match error.ntstatus().map(Status) {
        Some(Status::PORT_HELD_EVERYWHERE) => Errno(libc::EADDRNOTAVAIL),
        Some(Status::ADDRESS_ALREADY_EXISTS) if is_any => Errno(libc::EADDRNOTAVAIL),
        _ => error.into(),
    }
}

impl Id {
    pub(super) fn bind(&self, address: Address) -> Result<()> {
        let address = address.address()?;
        self.handle.bind(address).map_err(|error| errno_of_conflict(&error, address))?;
        // On Linux loopback has no device. libfabric binds this to mean any, and takes a device
        // for the only one that it may use.
        if address.ip().is_loopback() && address.port() == 0 {
            set!(self.route.addr.src_storage = self.handle.local_address()?.into());
            return Ok(());
        }
        self.publish_route(false)
    }
}

impl Ref<Id> {
    pub(super) fn resolve_address(self, source: Address, peer: Address) -> Result<()> {
        self.start(|id, handle| {
            let (source, peer) = (source.optional_address()?, peer.address()?);
            set!(id.route.addr.dst_storage = peer.into());
            handle
                .resolve_address(source, peer)
                .map_err(|error| errno_of_conflict(&error, source.unwrap_or(peer)))
        })
    }

    pub(super) fn resolve_route(self) -> Result<()> {
        self.start(|_, handle| Ok(handle.resolve_route()?))
    }
}

/// Resolving asks only this machine, so it needs no timeout.
#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_resolve_addr(id: Ref<Id>, source: Address, peer: Address) -> c_int {
    minus_one_if(id.resolve_address(source, peer))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_resolve_route(id: Ref<Id>) -> c_int {
    minus_one_if(id.resolve_route())
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_listen(id: Ref<Id>, backlog: c_int) -> c_int {
    or_minus_one(|| {
        let id = id.get()?;
        let address = id.handle.local_address()?;
        id.handle
            .listen(backlog.max(0) as usize)
            .map_err(|error| errno_of_conflict(&error, address))?;
        id.publish_route(false)
    })
}

/// # Safety
/// The private data must be null, or as long as `given` says.
unsafe fn terms<'a>(id: &Id, given: Option<&rdma_conn_param>) -> Result<ConnectParams<'a>> {
    let Settings { ack_timeout, traffic_class, .. } = *id.settings.lock();
    let terms = ConnectParams::new().traffic_class(traffic_class);
    let terms = ack_timeout.into_iter().fold(terms, ConnectParams::ack_timeout);
    let Some(given) = given else { return Ok(terms) };
    let depth = |asked: u8| if u32::from(asked) == RDMA_MAX_RESP_RES { READ_DEPTH } else { asked };
    let length = if given.private_data.is_null() { 0 } else { given.private_data_len };
    // SAFETY: as the caller promises.
    let terms = terms.private_data(unsafe { given.private_data.slice(length.into()) }?);
    Ok(terms
        .responder_resources(depth(given.responder_resources))
        .initiator_depth(depth(given.initiator_depth))
        .retry_count(given.retry_count.min(7))
        .rnr_retry_count(given.rnr_retry_count.min(7)))
}

/// The id's own queue pair, or else one that the program moves itself.
fn name_of<'a>(qp: &'a Option<Arc<Qp>>, given: Option<&rdma_conn_param>) -> QpName<'a> {
    qp.as_ref()
        .map_or(QpName::number(given.map_or(0, |given| given.qp_num)), |qp| (&qp.pair).into())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_connect(id: Ref<Id>, given: Ref<rdma_conn_param>) -> c_int {
    let given = given.optional();
    minus_one_if(id.start(|id, handle| {
        // SAFETY: C gives the length of its data.
        let terms = unsafe { terms(id, given) }?;
        handle.set_patience(GRACE_FOR_A_LISTENER)?;
        Ok(handle.connect(name_of(&id.qp(), given), &terms)?)
    }))
}

/// librdmacm returns from an accept with the queue pair ready to send, and with this side's own
/// timeout. Here a worker of the driver moves it, unless the accept fails.
fn await_readiness(handle: &CmRef, qp: &Qp, ack_timeout: Option<u8>) {
    while qp.pair.state() == QpState::Init && handle.is_connecting() {
        std::thread::sleep(Duration::from_micros(10));
    }
    if let Some(timeout) = ack_timeout {
        let paused = QpChange::to(QpState::SendDrained);
        for step in [paused, paused.ack_timeout(timeout), QpChange::to(QpState::ReadyToSend)] {
            // An event tells of a connection that has failed meanwhile.
            let _ = qp.pair.modify(&step);
        }
    }
    qp.publish_state();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_accept(id: Ref<Id>, given: Ref<rdma_conn_param>) -> c_int {
    let given = given.optional();
    let accept = |id: &Id, handle: CmRef| {
        let is_connected = get!(id.qp_type) == IBV_QPT_RC;
        let (qp, ack_timeout) = (id.qp(), id.settings.lock().ack_timeout);
        // SAFETY: C gives the length of its data.
        handle.accept(name_of(&qp, given), &unsafe { terms(id, given) }?)?;
        qp.filter(|_| is_connected).inspect(|qp| await_readiness(&handle, qp, ack_timeout));
        Ok(())
    };
    minus_one_if(match id.optional() {
        // No event follows the answer to a lookup.
        Some(id) if get!(id.qp_type) == IBV_QPT_UD => guard(|| accept(id, id.handle.clone())),
        _ => id.start(accept),
    })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_establish(id: Ref<Id>) -> c_int {
    or_minus_one(|| {
        let id = id.get()?;
        Errno::INVALID
            .unless(get!(id.qp).is_null(), "an id with a queue pair establishes itself")?;
        Ok(id.handle.clone().establish()?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_reject(id: Ref<Id>, data: Ref<u8>, length: u8) -> c_int {
    let length = if data.is_null() { 0 } else { length.into() };
    // SAFETY: C gives the length of its data.
    or_minus_one(|| Ok(id.get()?.handle.clone().reject(unsafe { data.slice(length) }?)?))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_notify(id: Ref<Id>, event: u32) -> c_int {
    or_minus_one(|| {
        Errno::INVALID
            .unless(event == IBV_EVENT_COMM_EST, "only IBV_EVENT_COMM_EST can be passed on")?;
        Ok(id.get()?.handle.clone().notify_established()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_disconnect(id: Ref<Id>) -> c_int {
    minus_one_if(id.start(|id, handle| {
        let qp = id.qp();
        handle.report_time_wait()?;
        let result = handle.disconnect(name_of(&qp, None));
        qp.inspect(|qp| qp.publish_state());
        Ok(result?)
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rdma_init_qp_attr(
    id: Ref<Id>,
    attributes: Out<ibv_qp_attr>,
    mask: Out<u32>,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: C has filled it in, and waits for this call.
        let attributes = unsafe { attributes.get_mut() }?;
        let state = attributes.qp_state.try_into().ok().and_then(QpState::from_code);
        let change = id.get()?.handle.qp_change(state.ok_or(Errno::INVALID)?)?;
        *attributes = qp_attributes(&change.attributes());
        mask.put(change.mask())
    })
}

fn join(id: Ref<Id>, group: Address, receives: bool, context: *mut c_void) -> Result<()> {
    id.start(|id, handle| {
        let (group, qp) = (group.address()?.ip(), id.qp().filter(|_| receives));
        Ok(handle.join_multicast(
            group,
            qp.as_ref().map(|qp| &qp.pair),
            context.expose_provenance() as u64,
        )?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_join_multicast(
    id: Ref<Id>,
    group: Address,
    context: *mut c_void,
) -> c_int {
    minus_one_if(join(id, group, true, context))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_join_multicast_ex(
    id: Ref<Id>,
    wanted: Ref<rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    minus_one_if(wanted.get().and_then(|wanted| match (wanted.comp_mask, wanted.join_flags) {
        (BOTH, RDMA_MC_JOIN_FLAG_FULLMEMBER) => join(id, wanted.addr, true, context),
        (BOTH, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) => join(id, wanted.addr, false, context),
        (..=BOTH, _) => Err(Errno::INVALID),
        _ => Err(Errno::lacking("other attributes of a multicast join")),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rdma_leave_multicast(id: Ref<Id>, group: Address) -> c_int {
    or_minus_one(|| Ok(id.get()?.handle.leave_multicast(group.address()?.ip())?))
}
