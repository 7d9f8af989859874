//! Endpoints: the application's side of the connection manager.

mod address;
mod admission;
mod attempt;
mod connect;
mod disconnect;
mod driver_owned;
mod incoming;
mod listen;
mod liveness;
mod lookup;
mod owner;
mod peer_exit;
mod ports;
mod registry;

use core::net::{Ipv4Addr, SocketAddr};
use core::ops::Deref;

use winverbs_abi::{
    Access, EndpointInfo, EndpointState, Handle, PrivateData, QpAttributes, Status, limits,
};
use winverbs_framework::network::{ClaimTerms, Reach, Route};
use winverbs_framework::{
    Guard, Instant, Lock, Passive, Platform, Request, Shared, Timer, WorkQueue, heap,
};
use winverbs_roce::cm::{
    self, CONNECTION_SPACE, Connection, DATAGRAM_SPACE, Event, KeepAlive, Offer, Phase,
};

use crate::apart;
use crate::device::Socket;
use crate::device::adapter::Adapter;

use crate::path::output::Carriage;
use crate::qp::QueuePairs;
pub(crate) use connect::Job;
pub(crate) use driver_owned::{ListenResources, Progress};
pub(crate) use incoming::{
    handle_first_packet, handle_message, handle_timer, handle_undelivered, release_held,
};
pub(crate) use owner::{Client, HasClient, Owner, Wait};
pub(crate) use peer_exit::handle_departure;
use ports::{Binding, Claim};
use registry::PeerKey;
use registry::Registry;

pub(crate) struct ConnectionManager<P: Platform> {
    connections: Lock<P, Registry<P>>,
    qps: QueuePairs<P>,
}

impl<P: Platform> ConnectionManager<P> {
    pub(crate) fn new(qps: QueuePairs<P>) -> Self {
        Self { connections: Lock::new(Registry::new(&qps.host)), qps }
    }
}

impl<P: Platform> Deref for ConnectionManager<P> {
    type Target = QueuePairs<P>;

    fn deref(&self) -> &QueuePairs<P> {
        &self.qps
    }
}

pub(crate) struct Endpoint<P: Platform> {
    /// In its provider, if it has one.
    handle: Handle,
    owner: Owner<P>,
    inner: Lock<P, Inner<P>>,
}

struct Inner<P: Platform> {
    stage: Stage<P>,
    is_destroyed: bool,
    /// The tag of the connect or accept that has not yet sent its message. Clearing it cancels
    /// that request, wherever it is.
    busy_with: Option<u64>,
    /// The tag of the connect or accept that waits for the peer.
    awaiting: Option<u64>,
    /// The request that `update` is to complete.
    answer: Option<(u64, Status)>,
    /// Why the endpoint has ended, if not by a disconnect.
    failure: Option<Status>,
    /// The connection was established, and the application has not disconnected it.
    may_disconnect: bool,
    space: u8,
    terms: ClaimTerms,
    /// A request that finds no listener may be made again.
    is_patient: bool,
    /// The queue pair to flush when the connection ends, and that connection.
    qp_to_flush: Option<(u32, u32)>,
    binding: Option<Binding<P>>,
    adapter: Option<Shared<Adapter<P>>>,
    local: SocketAddr,
    peer: SocketAddr,
    pkey: u16,
    qp: QpAttributes,
    reject_reason: u16,
    peer_qkey: u32,
    peer_shares_receives: bool,
    peer_is_winverbs: bool,
    /// That of the latest attempt.
    reach: Reach,
    peer_data: PrivateData,
}

#[expect(clippy::large_enum_variant, reason = "a box would be one more allocation that can fail")]
enum Stage<P: Platform> {
    Idle,
    Bound,
    Resolved,
    Listening,
    Queued {
        listener: Shared<Endpoint<P>>,
        /// It was made for this wait, and goes if that fails.
        is_provisional: bool,
    },
    Active(Attempt<P>),
    Ended,
}

/// What a change leaves to be done once its message has gone.
struct Aftermath {
    flushed: Option<(u32, u32)>,
    answer: Option<(u64, Status)>,
    state: EndpointState,
    has_ended: bool,
    failure: Option<Status>,
}

/// One attempt at a connection, from its first message until it has closed.
struct Attempt<P: Platform> {
    connection: Connection,
    route: Shared<Route<Socket<P>>>,
    timer: Timer,
    keep_alive: Option<KeepAlive>,
    /// On the passive side, what duplicates of the request are known by.
    peer_key: Option<PeerKey>,
    /// While the peer may repeat its request, which must not bounce if the listener has gone.
    listener_claim: Option<Claim<P>>,
    /// The request has gone to the instance, if any, that listens on every address.
    has_tried_wildcard: bool,
}

impl<P: Platform> Endpoint<P> {
    pub(crate) fn create(handle: Handle, owner: Owner<P>) -> Result<Shared<Self>, Status> {
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        heap::share(Self {
            handle,
            owner,
            inner: Lock::new(Inner {
                stage: Stage::Idle,
                is_destroyed: false,
                busy_with: None,
                awaiting: None,
                answer: None,
                failure: None,
                may_disconnect: false,
                space: CONNECTION_SPACE,
                terms: ClaimTerms::default(),
                is_patient: false,
                qp_to_flush: None,
                binding: None,
                adapter: None,
                local: nowhere,
                peer: nowhere,
                pkey: 0,
                qp: QpAttributes::default(),
                reject_reason: 0,
                peer_qkey: 0,
                peer_shares_receives: false,
                peer_is_winverbs: false,
                reach: Reach::All,
                peer_data: PrivateData::default(),
            }),
        })
    }

    pub(crate) fn info(&self) -> EndpointInfo {
        let inner = self.inner.lock();
        EndpointInfo {
            endpoint: self.handle,
            device_guid: inner.adapter.as_ref().map_or(0, |adapter| adapter.info.guid),
            local: inner.local.into(),
            peer: inner.peer.into(),
            qp: inner.qp,
            pkey: inner.pkey,
            reject_reason: inner.reject_reason,
            state: inner.state() as u8,
            reserved: [0; _],
            peer_is_winverbs: inner.peer_is_winverbs.into(),
            lacks_raw_socket: (inner.reach == Reach::WinVerbsOnly && !inner.peer_is_winverbs)
                .into(),
            is_datagram: (inner.space == DATAGRAM_SPACE).into(),
            peer_shares_receives: inner.peer_shares_receives.into(),
            peer_qkey: inner.peer_qkey,
            data: inner.peer_data,
        }
    }

    /// Not inlined, to keep the output off the stack of deeper calls.
    #[inline(never)]
    fn complete_with_info(&self, request: Request<P>) {
        request.succeed(&self.info());
    }

    /// Applies a change under the lock. Then, unlocked, sends the message and completes the
    /// requests that follow from it, in that order, since a completed caller may exit.
    fn update<T>(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        change: impl FnOnce(&mut Inner<P>, Instant) -> T,
    ) -> T {
        let mut inner = self.inner.lock();
        let result = apart(|| change(&mut inner, manager.host.now()));
        let aftermath = self.settle(irql, manager, inner);
        if let Some((qp, connection)) = aftermath.flushed {
            manager.find_qp(qp).inspect(|qp| qp.handle_disconnect(irql, manager, connection));
        }
        self.complete_requests(manager, &aftermath);
        result
    }

    /// Unlocks and sends. Not inlined, to keep the message off the stack of deeper calls.
    #[inline(never)]
    fn settle(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        mut inner: Guard<'_, P, Inner<P>>,
    ) -> Aftermath {
        let (mut mad, mut route, mut retired, mut is_request) = (None, None, None, false);
        let (headers, is_winverbs) = (cm::headers(inner.pkey), inner.peer_is_winverbs);
        if let Stage::Active(attempt) = &mut inner.stage {
            apart(|| mad = attempt.connection.poll_transmit());
            route = mad.as_ref().map(|_| attempt.route.clone());
            is_request = attempt.connection.phase() == Phase::RequestSent;
            attempt.update_disconnect_on_exit(manager, headers.pkey, mad.is_some());
            attempt.update_keep_alive(manager);
            let check_at = attempt.keep_alive.as_ref().map_or(Instant::NEVER, KeepAlive::deadline);
            let due = attempt.connection.deadline().min(check_at);
            manager.timers.set(&manager.host, &mut attempt.timer, due);
            if !matches!(attempt.connection.phase(), Phase::RequestReceived | Phase::ReplySent) {
                attempt.listener_claim = None;
            }
            if attempt.connection.phase() == Phase::Closed {
                manager.timers.destroy(&mut attempt.timer);
                retired = Some((attempt.connection.local_id(), attempt.peer_key));
                inner.stage = Stage::Ended;
            }
        }
        if matches!(inner.stage, Stage::Ended) && inner.may_try_again() {
            (inner.stage, inner.failure) = (Stage::Resolved, None);
        }
        let (answer, state) = (inner.answer.take(), inner.state());
        let has_ended =
            matches!(state, EndpointState::PassiveDisconnect | EndpointState::Disconnected);
        let (failure, must_flush) = (inner.failure, has_ended && !inner.is_destroyed);
        let flushed = inner.qp_to_flush.take_if(|_| must_flush);
        drop(inner);

        if let (Some(route), Some(mad)) = (&route, &mad) {
            manager.send_small(irql, (route, Carriage::plain(is_winverbs)), &headers, mad);
            // Only what leaves by the UDP socket opens a firewall to the answer. This copy also
            // reaches WinVerbs on a machine that filters raw sockets. Other peers drop it.
            if is_request && !is_winverbs && route.reach == Reach::AllByRawSocket {
                manager.send_small(irql, (route, Carriage::plain(true)), &headers, mad);
            }
        }
        if let Some((id, peer_key)) = retired {
            manager.connections.lock().retire(manager.host.now(), id, peer_key);
        }
        Aftermath { flushed, answer, state, has_ended, failure }
    }

    #[inline(never)]
    fn complete_requests(&self, manager: &ConnectionManager<P>, aftermath: &Aftermath) {
        let Aftermath { answer, state, has_ended, failure, .. } = *aftermath;
        self.owner.notify(manager);
        if let Some((tag, status)) = answer {
            match self.owner.take(|tagged, _| tagged == tag) {
                Some((request, Wait::Reply)) if status == Status::SUCCESS => {
                    self.complete_with_info(request)
                }
                Some((request, _)) => request.complete(status),
                None => {}
            }
        }
        if has_ended {
            let is_closed = state == EndpointState::Disconnected;
            let is_over = |_, wait| {
                matches!(wait, Wait::End | Wait::PeerDisconnect)
                    || (wait == Wait::Close && is_closed)
            };
            while let Some((request, wait)) = self.owner.take(is_over) {
                let cause =
                    failure.filter(|cause| wait == Wait::End || *cause == Status::DEVICE_REMOVED);
                request.complete(cause.unwrap_or(Status::SUCCESS));
            }
        }
    }

    /// Ends the requests. The handshake goes on until a reject or the endpoint's end.
    pub(crate) fn cancel(&self, work: &WorkQueue<P>) {
        let busy_with = self.inner.lock().busy_with.take();
        if let Some(request) = busy_with.and_then(|tag| work.withdraw(|label| label.tag == tag)) {
            request.complete(Status::CANCELLED);
        }
        self.end_requests(Status::CANCELLED);
    }

    /// A connection that is still disconnecting keeps the endpoint until it has done so.
    #[inline(never)]
    pub(crate) fn destroy(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        work: &WorkQueue<P>,
    ) {
        self.inner.lock().is_destroyed = true;
        self.cancel(work);
        // The ACK must not arrive after the disconnect request, which has the peer flush its work.
        let qp = self.inner.lock().attempt().map(|attempt| attempt.connection.local_qp());
        if let Some(qp) = qp.ok().and_then(|number| manager.find_qp(number)) {
            qp.hurry_ack(irql, manager);
        }
        self.shut_down(irql, manager, |inner, now| {
            if let Stage::Active(attempt) = &mut inner.stage {
                attempt.connection.abandon(now);
            }
        });
    }

    #[inline(never)]
    pub(crate) fn handle_adapter_change(&self, irql: &Passive, manager: &ConnectionManager<P>) {
        let inner = self.inner.lock();
        let has_lost_address =
            inner.adapter.as_ref().is_some_and(|adapter| !adapter.has_address(inner.local.ip()));
        drop(inner);
        if !has_lost_address {
            return self.refresh_sockets(irql, manager);
        }
        self.shut_down(irql, manager, |inner, _| inner.abort(Status::DEVICE_REMOVED));
        self.end_requests(Status::DEVICE_REMOVED);
    }

    pub(crate) fn disconnect_on_exit(&self, irql: &Passive, manager: &ConnectionManager<P>) {
        self.stop_listening(irql, manager);
        let mut inner = self.inner.lock();
        let (pkey, is_winverbs) = (inner.pkey, inner.peer_is_winverbs);
        let Stage::Active(attempt) = &mut inner.stage else { return };
        attempt.connection.abandon(manager.host.now());
        let (route, mad) = (attempt.route.clone(), attempt.connection.poll_transmit());
        drop(inner);
        if let Some(mad) = mad {
            manager.send_small(
                irql,
                (&route, Carriage::plain(is_winverbs)),
                &cm::headers(pkey),
                &mad,
            );
        }
    }

    /// Gives up the port and the listener or the place in one, and has `end_attempt` end any attempt.
    fn shut_down(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        end_attempt: impl FnOnce(&mut Inner<P>, Instant),
    ) {
        self.stop_listening(irql, manager);
        let (binding, earlier) = self.update(irql, manager, |inner, now| {
            end_attempt(inner, now);
            let is_active = matches!(inner.stage, Stage::Active(_));
            let earlier = (!is_active).then(|| core::mem::replace(&mut inner.stage, Stage::Ended));
            let place = match earlier {
                Some(Stage::Queued { listener, .. }) => Some(listener),
                _ => None,
            };
            (inner.binding.take(), place)
        });
        if let Some(listener) = earlier {
            listener.cancel_request_of(self);
        }
        if let Some(binding) = binding {
            binding.release(manager);
        }
    }

    fn end_requests(&self, status: Status) {
        while let Some((request, wait)) = self.owner.take(|_, _| true) {
            match wait {
                Wait::Request => self.end_wait_for_request(request, status),
                _ => request.complete(status),
            }
        }
    }

    /// For a request that was forwarded just now, and that destruction may have missed.
    fn end_requests_if_destroyed(&self) {
        if self.inner.lock().is_destroyed {
            self.end_requests(Status::CANCELLED);
        }
    }
}

impl<P: Platform> Inner<P> {
    fn state(&self) -> EndpointState {
        match &self.stage {
            Stage::Idle => EndpointState::Idle,
            Stage::Bound => EndpointState::AddressBound,
            Stage::Resolved => EndpointState::RouteResolved,
            Stage::Listening => EndpointState::Listening,
            Stage::Queued { .. } => EndpointState::Queued,
            Stage::Ended => EndpointState::Disconnected,
            Stage::Active(attempt) => match attempt.connection.phase() {
                Phase::RequestSent | Phase::ReplyReceived => EndpointState::ActiveConnect,
                Phase::RequestReceived | Phase::ReplySent => EndpointState::PassiveConnect,
                Phase::Established => EndpointState::Connected,
                Phase::DisconnectSent => EndpointState::ActiveDisconnect,
                Phase::DisconnectReceived => EndpointState::PassiveDisconnect,
                Phase::Closed => EndpointState::Disconnected,
            },
        }
    }

    /// The status for a call that the state does not allow. It names the cause if there is one.
    fn refusal(&self) -> Status {
        self.failure.unwrap_or(Status::NOT_SUPPORTED)
    }

    fn attempt(&mut self) -> Result<&mut Attempt<P>, Status> {
        let refusal = self.refusal();
        match &mut self.stage {
            Stage::Active(attempt) => Ok(attempt),
            _ => Err(refusal),
        }
    }

    /// A request that found nobody to answer it can be made again.
    fn may_try_again(&self) -> bool {
        let is_unanswered = self.binding.is_some() && self.qp.peer_qp == 0;
        let is_final = |failure| match failure {
            Status::CONNECTION_REFUSED => {
                !self.is_patient || self.reject_reason != cm::reason::INVALID_SERVICE_ID
            }
            other => other == Status::DEVICE_REMOVED,
        };
        is_unanswered
            && !self.is_destroyed
            && self.failure.is_some_and(|failure| !is_final(failure))
    }

    fn answer_with(&mut self, status: Status) {
        self.answer = self.awaiting.take().map(|tag| (tag, status));
    }

    fn abort(&mut self, cause: Status) {
        if let Stage::Active(attempt) = &mut self.stage {
            attempt.connection.abort();
        }
        self.failure = Some(cause);
        self.answer_with(cause);
    }

    fn apply(&mut self, event: Event<'_>) {
        match event {
            Event::Replied(reply) => {
                self.take_offer(&reply.offer, reply.data);
                self.answer_with(Status::SUCCESS);
            }
            Event::Rejected(reject) => {
                self.reject_reason = reject.reason;
                self.peer_data = PrivateData::new(reject.data).unwrap_or_default();
                self.abort(Status::CONNECTION_REFUSED);
            }
            Event::Established | Event::PeerDisconnected => {
                self.may_disconnect = true;
                self.answer_with(Status::SUCCESS);
            }
            Event::Closed | Event::TimedOut(Phase::DisconnectSent) => {}
            Event::TimedOut(_) => {
                self.failure = Some(Status::IO_TIMEOUT);
                self.answer_with(Status::IO_TIMEOUT);
            }
        }
    }

    fn take_offer(&mut self, offer: &Offer, data: &[u8]) {
        self.qp.peer_qp = offer.qp;
        self.qp.send_psn = offer.psn.value();
        self.qp.rnr_retry_count = offer.rnr_retry_count;
        self.set_depths(offer.initiator_depth, offer.responder_resources);
        self.peer_data = PrivateData::new(data).unwrap_or_default();
    }

    /// As on Linux, the peer may always write, and may read and do atomics if it has resources here.
    fn set_depths(&mut self, responder_resources: u8, initiator_depth: u8) {
        self.qp.responder_resources = responder_resources.min(limits::READ_DEPTH);
        self.qp.initiator_depth = initiator_depth.min(limits::READ_DEPTH);
        let mut access = Access::REMOTE_WRITE;
        access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, responder_resources > 0);
        self.qp.access = access.bits();
    }
}
