//! Listeners: their backlogs, and the spares that take requests from them.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv6Addr};
use core::time::Duration;

use winverbs_abi::{EntryKind, Handle, IpFields, OverviewEntry, PrivateData, Status, limits};
use winverbs_framework::network::{Network, Route, Service};
use winverbs_framework::{
    Accounted, Charge, Instant, Passive, Platform, Request, Resource, Shared, heap,
};
use winverbs_roce::cm::{
    self, Answer, Answering, Body, Connection, LookupBody, LookupMessage, Mad, Message, reason,
};

use super::ConnectionManager;
use super::ports::Claim;
use super::registry::{PeerKey, Registry, RequestState};
use super::{Attempt, Client, Endpoint, Stage, Wait};
use crate::device::Socket;
use crate::device::adapter::Adapter;
use crate::path::output::Carriage;

/// By then a request's sender has given up, even after an MRA.
const BACKLOG_LIFETIME: Duration = Duration::from_secs(150);

pub(super) struct Listener<P: Platform> {
    endpoint: Shared<Endpoint<P>>,
    backlog: VecDeque<QueuedRequest<P>>,
    max_backlog: usize,
    local_only: bool,
    is_ipv6_only: bool,
    /// What lets other machines reach it.
    sockets: Vec<Socket<P>>,
    claim: Option<Claim<P>>,
    /// For a full backlog, which peers can fill. The driver's own listeners have none.
    _charge: Option<Charge>,
}

/// A request that no endpoint has taken.
pub(super) struct QueuedRequest<P: Platform> {
    pub(super) key: PeerKey,
    pub(super) transaction: u64,
    pub(super) kind: RequestKind,
    pub(super) route: Shared<Route<Socket<P>>>,
    pub(super) adapter: Shared<Adapter<P>>,
    pub(super) pkey: (u16, u16),
    pub(super) arrived: Instant,
    pub(super) is_from_winverbs: bool,
}

pub(super) enum RequestKind {
    Connect { request: cm::Request, shares_receives: bool },
    Lookup(cm::Question),
}

impl<P: Platform> QueuedRequest<P> {
    fn refusal(&self, service: Service) -> Mad {
        let (transaction, peer_id) = (self.transaction, self.key.1);
        match self.kind {
            RequestKind::Connect { .. } => {
                let body = Body::reject(Answering::Request, reason::CONSUMER);
                Message { transaction, sender: 0, recipient: peer_id, body }.encode()
            }
            RequestKind::Lookup(_) => {
                let body = LookupBody::Answer(Answer::refusal(Answer::REJECTED, &[]));
                let service = Some((service.space, service.port));
                LookupMessage { transaction, asker: peer_id, service, body }.encode()
            }
        }
    }
}

impl<P: Platform> Registry<P> {
    /// The most specific listener for an address.
    pub(super) fn find_listener(&self, wanted: Service, is_local: bool) -> Option<Service> {
        let ip = wanted.address;
        let keys = [
            wanted,
            wanted.wildcard(),
            Service { address: Ipv6Addr::UNSPECIFIED.into(), ..wanted },
        ];
        let serves = |listener: &Listener<P>| {
            (is_local || !listener.local_only) && (ip.is_ipv6() || !listener.is_ipv6_only)
        };
        keys.into_iter().find(|key| self.listeners.get(key).is_some_and(serves))
    }

    /// Returns the listener's endpoint. On failure the sender's retry brings the request back.
    pub(super) fn add_to_backlog(
        &mut self,
        key: Service,
        waiting: QueuedRequest<P>,
    ) -> Result<Shared<Endpoint<P>>, Status> {
        self.drop_expired(key, waiting.arrived);
        let listener = self.listeners.get_mut(&key).ok_or(Status::NOT_FOUND)?;
        // A held request and its copy can come on two lanes at once.
        if listener.backlog.len() >= listener.max_backlog || self.requests.contains(&waiting.key) {
            return Err(Status::OBJECT_LIMIT);
        }
        listener.backlog.try_reserve(1).map_err(heap::exhausted)?;
        self.requests.insert(waiting.key, RequestState::InBacklog(key))?;
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        listener.backlog.push_back(waiting);
        Ok(listener.endpoint.clone())
    }

    /// For the driver's own listeners, each of which has one address.
    pub(super) fn add_listener(
        &mut self,
        key: Service,
        endpoint: &Shared<Endpoint<P>>,
        sockets: Vec<Socket<P>>,
    ) -> Result<(), Status> {
        let listener = Listener {
            claim: None,
            _charge: None,
            endpoint: endpoint.clone(),
            backlog: VecDeque::new(),
            max_backlog: limits::BACKLOG as usize,
            local_only: key.address.is_loopback(),
            is_ipv6_only: false,
            sockets,
        };
        self.listeners.insert(key, listener)
    }

    pub(super) fn forget_listener(&mut self, now: Instant, key: Service) {
        for waiting in self.listeners.remove(&key).into_iter().flat_map(|gone| gone.backlog) {
            self.enter_time_wait(now, waiting.key);
        }
    }

    pub(super) fn has_waiting(&self, key: Service) -> bool {
        self.listeners.get(&key).is_some_and(|listener| !listener.backlog.is_empty())
    }

    /// The sender has given up.
    pub(super) fn withdraw(&mut self, now: Instant, key: Service, request: PeerKey) {
        if let Some(listener) = self.listeners.get_mut(&key) {
            listener.backlog.retain(|waiting| waiting.key != request);
        }
        self.enter_time_wait(now, request);
    }

    fn drop_expired(&mut self, key: Service, now: Instant) {
        let Some(listener) = self.listeners.get_mut(&key) else { return };
        while let Some(old) = listener.backlog.pop_front_if(|w| w.arrived + BACKLOG_LIFETIME <= now)
        {
            self.requests.remove(&old.key);
        }
    }

    /// Gives the oldest request to a spare. A failure leaves both as they were.
    pub(super) fn hand_over(
        &mut self,
        manager: &ConnectionManager<P>,
        key: Service,
        spare: &Shared<Endpoint<P>>,
    ) -> Result<(), Status> {
        let mut inner = spare.inner.lock();
        if !matches!(inner.stage, Stage::Queued { .. }) {
            return Err(Status::CANCELLED);
        }
        let (id, timer) = self.enrol(manager, spare)?;
        let oldest = self.listeners.get_mut(&key).and_then(|listener| listener.backlog.pop_front());
        let QueuedRequest {
            key: peer_key,
            transaction,
            kind,
            route,
            adapter,
            pkey,
            is_from_winverbs,
            ..
        } = oldest.ok_or(Status::INTERNAL_ERROR)?;
        if let Some(known) = self.requests.get_mut(&peer_key) {
            *known = RequestState::Taken { id };
        }
        let connection = match &kind {
            RequestKind::Connect { request, shares_receives } => {
                let peer = (request.source, request.source_port);
                inner.set_path(adapter, [(request.destination, key.port), peer], pkey);
                inner.take_offer(&request.offer, &request.data);
                inner.peer_shares_receives = *shares_receives;
                inner.qp.mtu = request.mtu.bytes() as u16;
                inner.qp.ip = IpFields::new(request.traffic_class, 0, request.flow_label);
                inner.qp.receive_psn = manager.host.random() as u32 >> 8;
                (inner.qp.ack_timeout, inner.qp.retry_count) =
                    (request.ack_timeout, request.retry_count);
                Connection::incoming(id, peer_key.1, request.offer.qp, transaction)
            }
            RequestKind::Lookup(question) => {
                let peer = (question.source, question.source_port);
                inner.set_path(adapter, [(question.destination, key.port), peer], pkey);
                inner.peer_data = PrivateData::new(&question.data).unwrap_or_default();
                Connection::asked(id, peer_key.1, key.port, transaction)
            }
        };
        (inner.space, inner.reach, inner.peer_is_winverbs) =
            (key.space, route.reach, is_from_winverbs);
        inner.stage = Stage::Active(Attempt {
            connection,
            route,
            timer,
            keep_alive: None,
            peer_key: Some(peer_key),
            listener_claim: self.listeners.get(&key).and_then(|listener| listener.claim.clone()),
            has_tried_wildcard: false,
        });
        Ok(())
    }
}

impl<P: Platform> Endpoint<P> {
    pub(crate) fn listener_key(&self) -> Result<Service, Status> {
        let inner = self.inner.lock();
        let is_listening = matches!(inner.stage, Stage::Listening);
        let binding = inner.binding.as_ref().filter(|_| is_listening);
        binding.map(|binding| binding.service).ok_or(inner.refusal())
    }

    pub(crate) fn describe_listener(
        &self,
        manager: &ConnectionManager<P>,
    ) -> Option<OverviewEntry> {
        let (key, registry) = (self.listener_key().ok()?, manager.connections.lock());
        let (listener, inner) = (registry.listeners.get(&key)?, self.inner.lock());
        Some(OverviewEntry {
            kind: EntryKind::Listener as u8,
            is_datagram: (key.space == cm::DATAGRAM_SPACE).into(),
            local_only: listener.local_only.into(),
            waiting: listener.backlog.len() as u32,
            local: inner.local.into(),
            ..OverviewEntry::default()
        })
    }

    /// Pairs waiting requests with waiting spares, oldest first.
    pub(super) fn match_requests(&self, manager: &ConnectionManager<P>) {
        self.owner.notify(manager);
        loop {
            let mut registry = manager.connections.lock();
            let Ok(key) = self.listener_key() else { return };
            registry.drop_expired(key, manager.host.now());
            let has_waiting = registry.has_waiting(key);
            let oldest_spare = || self.owner.take(|_, wait| wait == Wait::Request);
            let Some((request, _)) = has_waiting.then(oldest_spare).flatten() else { return };
            let spare = self.spare_of(&request).map_err(|_| Status::CANCELLED);
            let result =
                spare.and_then(|spare| registry.hand_over(manager, key, &spare).map(|()| spare));
            drop(registry);
            match result {
                Ok(spare) => spare.complete_with_info(request),
                Err(status) => self.end_wait_for_request(request, status),
            }
        }
    }

    fn spare_of(&self, request: &Request<P>) -> Result<Shared<Self>, Status> {
        self.owner.client()?.endpoint(Handle(request.label().tag))
    }

    /// A request for a connection owns its spare, so whoever ends it without one frees that.
    pub(super) fn end_wait_for_request(&self, request: Request<P>, status: Status) {
        self.spare_of(&request).iter().for_each(|spare| spare.leave_listener());
        request.complete(status);
    }

    pub(super) fn cancel_request_of(&self, spare: &Self) {
        let is_its = |tag, wait| (tag, wait) == (spare.handle.0, Wait::Request);
        self.owner.complete_each(Status::CANCELLED, is_its);
    }

    /// Ends a spare's wait for a request.
    pub(crate) fn leave_listener(&self) {
        let mut inner = self.inner.lock();
        let Stage::Queued { is_provisional, .. } = inner.stage else { return };
        inner.stage = if is_provisional { Stage::Ended } else { Stage::Idle };
        inner.is_destroyed |= is_provisional;
        drop(inner);
        if is_provisional {
            self.owner.client().iter().for_each(|client| client.forget(self.handle));
            self.owner.complete_each(Status::CANCELLED, |_, _| true);
        }
    }

    /// Rejects the requests that nobody has seen.
    pub(super) fn stop_listening(&self, irql: &Passive, manager: &ConnectionManager<P>) {
        let mut registry = manager.connections.lock();
        let Ok(key) = self.listener_key() else { return };
        self.inner.lock().stage = Stage::Ended;
        let listener = registry.listeners.remove(&key);
        drop(registry);
        for waiting in listener.into_iter().flat_map(|listener| listener.backlog) {
            manager.connections.lock().enter_time_wait(manager.host.now(), waiting.key);
            let mad = waiting.refusal(key);
            manager.send_small(
                irql,
                (&waiting.route, Carriage::plain(waiting.is_from_winverbs)),
                &cm::headers(waiting.pkey.1),
                &mad,
            );
        }
    }

    /// Has a wildcard listener follow the machine's addresses.
    pub(super) fn refresh_sockets(&self, irql: &Passive, manager: &ConnectionManager<P>) {
        let Some(key) = self.listener_key().ok().filter(|key| key.address.is_unspecified()) else {
            return;
        };
        let terms = manager
            .connections
            .lock()
            .listeners
            .get(&key)
            .map(|it| (it.local_only, it.is_ipv6_only));
        let Some((false, is_ipv6_only)) = terms else { return };
        // Nobody is there to be told of an address that cannot be served.
        let Ok(sockets) = open_everywhere(irql, manager, (key.address, is_ipv6_only), |_| false)
        else {
            return;
        };
        if let Some(listener) = manager.connections.lock().listeners.get_mut(&key) {
            listener.sockets = sockets;
        }
    }
}

/// Opens each address that a wildcard stands for, and skips those whose failure is not fatal.
fn open_everywhere<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    (wildcard, is_ipv6_only): (IpAddr, bool),
    is_fatal: impl Fn(Status) -> bool,
) -> Result<Vec<Socket<P>>, Status> {
    let is_served =
        |address: &IpAddr| if address.is_ipv4() { !is_ipv6_only } else { wildcard.is_ipv6() };
    let mut sockets = Vec::new();
    for adapter in (0..).map_while(|index| manager.adapters.read().get(index).cloned()) {
        for address in adapter.addresses().filter(is_served) {
            match manager.host.network().open(irql, adapter.interface, address) {
                Ok(socket) => heap::push(&mut sockets, socket)?,
                Err(status) if is_fatal(status) => return Err(status),
                Err(_) => {}
            }
        }
    }
    Ok(sockets)
}

impl<P: Platform> Endpoint<P> {
    /// A full backlog is charged to `session`.
    pub(crate) fn listen(
        endpoint: &Shared<Self>,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        session: &Accounted<P>,
        backlog: u32,
        local_only: bool,
    ) -> Result<(), Status> {
        endpoint.stop_sharing(irql, manager)?;
        let inner = endpoint.inner.lock();
        let (local, adapter) = (inner.local, inner.adapter.clone());
        let binding = inner.binding.as_ref().filter(|_| matches!(inner.stage, Stage::Bound));
        let binding = binding.ok_or(inner.refusal())?;
        let (service, claim) = (binding.service, binding.claim.clone());
        let is_ipv6_only = binding.terms.is_ipv6_only && local.is_ipv6();
        drop(inner);
        // With its route and its place among the known requests.
        let bytes = u64::from(backlog) * 2 * size_of::<QueuedRequest<P>>() as u64;
        let _charge = session.charge(Resource::Memory, bytes)?;
        let mut sockets = Vec::new();
        if let Some(adapter) = adapter.as_ref().filter(|_| !local_only) {
            let socket = manager.host.network().open(irql, adapter.interface, local.ip())?;
            heap::push(&mut sockets, socket)?;
        } else if !local_only {
            // An IPv6 address cannot be bound while it is being checked for duplicates.
            let is_fatal = |status| status != Status::INVALID_ADDRESS_COMPONENT;
            sockets = open_everywhere(irql, manager, (local.ip(), is_ipv6_only), is_fatal)?;
        }
        let (backlog, max_backlog) = (VecDeque::new(), backlog as usize);
        let listener = Listener {
            endpoint: endpoint.clone(),
            claim,
            _charge: Some(_charge),
            backlog,
            max_backlog,
            local_only,
            is_ipv6_only,
            sockets,
        };
        let mut registry = manager.connections.lock();
        let mut inner = endpoint.inner.lock();
        if !matches!(inner.stage, Stage::Bound) || inner.is_destroyed {
            return Err(inner.refusal());
        }
        registry.listeners.insert(service, listener)?;
        inner.stage = Stage::Listening;
        Ok(())
    }

    /// The binding is taken out meanwhile, as a claim may sleep.
    fn stop_sharing(&self, irql: &Passive, manager: &ConnectionManager<P>) -> Result<(), Status> {
        let mut inner = self.inner.lock();
        let is_bound = matches!(inner.stage, Stage::Bound);
        let Some(mut binding) = inner.binding.take_if(|it| is_bound && it.terms.is_shared) else {
            return Ok(());
        };
        drop(inner);
        let result = binding.stop_sharing(irql, manager);
        let mut inner = self.inner.lock();
        if inner.is_destroyed || matches!(inner.stage, Stage::Ended) {
            drop(inner);
            binding.release(manager);
        } else {
            inner.binding = Some(binding);
        }
        result
    }

    /// Has an idle endpoint take the listener's next request. A provisional one goes if it gets none.
    pub(crate) fn get_request(
        listener: &Shared<Self>,
        manager: &ConnectionManager<P>,
        (spare, is_provisional): (&Self, bool),
        mut request: Request<P>,
    ) {
        let mut inner = spare.inner.lock();
        if !matches!(inner.stage, Stage::Idle) {
            drop(inner);
            return request.complete(Status::CONNECTION_IN_USE);
        }
        inner.stage = Stage::Queued { listener: listener.clone(), is_provisional };
        drop(inner);

        request.set_tag(spare.handle.0);
        if let Err((request, status)) = listener.owner.forward(request) {
            return listener.end_wait_for_request(request, status);
        }
        if spare.inner.lock().is_destroyed {
            listener.cancel_request_of(spare);
        }
        listener.end_requests_if_destroyed();
        match listener.listener_key() {
            Ok(_) => listener.match_requests(manager),
            Err(status) => listener.end_requests(status),
        }
    }
}
