//! What the network and the clock do to endpoints.

use core::net::IpAddr;

use winverbs_abi::{Counter, Status};
use winverbs_framework::network::instance;
use winverbs_framework::network::{Flow, Network, Recipient, Route, Service};
use winverbs_framework::{Instant, Passive, Platform, Shared, heap};
use winverbs_roce::cm::{
    self, Answer, Answering, Body, CONNECTION_SPACE, Mad, Message, Phase, Reject, reason,
};
use winverbs_roce::pkeys_match;
use winverbs_roce::wire::{Headers, WireError};

use super::ConnectionManager;
use super::admission::Held;
use super::listen::{QueuedRequest, RequestKind};
use super::registry::RequestState;
use super::{Endpoint, Inner, lookup};
use crate::apart;
use crate::device::Socket;
use crate::device::adapter::Adapter;
use crate::path::output::Carriage;

/// Where a message came from.
pub(super) struct Sender<'a, P: Platform> {
    pub(super) irql: &'a Passive,
    pub(super) manager: &'a ConnectionManager<P>,
    pub(super) flow: &'a Flow,
    pub(super) pkey: u16,
    pub(super) id: u32,
    pub(super) bytes: &'a [u8],
}

/// The listener for a request, and the path to it.
pub(super) struct Found<P: Platform> {
    listener: Service,
    adapter: Shared<Adapter<P>>,
    pkey: (u16, u16),
    local: IpAddr,
    peer: IpAddr,
}

/// A connection's message as it arrived.
struct Incoming<'a, P: Platform> {
    sender: Sender<'a, P>,
    message: Message<'a>,
    shares_receives: bool,
}

/// Tells whether the message answers a challenge, so that [`release_held`] has work. The error is
/// the counter of the reason for dropping it.
#[inline]
pub(crate) fn handle_message<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    from: (&Flow, u16),
    bytes: &[u8],
) -> Result<bool, Counter> {
    match apart(|| Message::parse(bytes).err()) {
        Some(WireError::Opcode) => {
            lookup::handle_message(irql, manager, from, bytes).map(|()| false)
        }
        _ => handle_connection_message(irql, manager, from, bytes),
    }
}

/// Serves the requests whose addresses have answered.
#[inline(never)]
pub(crate) fn release_held<P: Platform>(irql: &Passive, manager: &ConnectionManager<P>) {
    let next = || manager.connections.lock().admission.release(manager.host.now());
    while let Some(Held { flow, pkey, mad, .. }) = &apart(next) {
        if let Err(reason) = handle_message(irql, manager, (flow, *pkey), mad) {
            manager.counters.add(reason, 1);
        }
    }
}

#[inline(never)]
fn handle_connection_message<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    (flow, pkey): (&Flow, u16),
    bytes: &[u8],
) -> Result<bool, Counter> {
    let parse = || {
        let message = Message::parse(bytes).ok()?;
        let sender = Sender { irql, manager, flow, pkey, id: message.sender, bytes };
        Some(Incoming {
            sender,
            message,
            shares_receives: Message::declares_shared_receives(bytes),
        })
    };
    let incoming = apart(parse);
    let incoming = incoming.as_ref().ok_or(Counter::Malformed)?;
    let (message, now) = (&incoming.message, manager.host.now());
    let (key, mut registry) = ((flow.source, message.sender), manager.connections.lock());
    apart(|| registry.expire(now));
    let is_proof = matches!(message.body, Body::DisconnectReply)
        && message.transaction == registry.admission.cookie(now, flow.source);
    if is_proof {
        registry.admission.prove(now, flow.source);
        return Ok(true);
    }
    // Until its sender has heard from us, a message names only the sender.
    let known = match message.recipient {
        id if id != 0 && !matches!(message.body, Body::Request(_)) => {
            Some(RequestState::Taken { id })
        }
        _ => registry.requests.get(&key).copied(),
    };
    let endpoint = match (known, &message.body) {
        (Some(RequestState::Taken { id }), _) => registry.connection(id),
        (Some(RequestState::InBacklog(listener)), Body::Reject(_)) => {
            registry.withdraw(now, listener, key);
            return Ok(false);
        }
        _ => None,
    };
    drop(registry);
    if let Some(endpoint) = endpoint {
        return incoming.deliver(&endpoint).map(|()| false);
    }
    match (&message.body, known) {
        (Body::Request(request), None) => incoming.admit(request),
        _ => incoming.answer_stray(known),
    }
    .map(|()| false)
}

impl<P: Platform> Sender<'_, P> {
    /// The route to the sender, if that is where the datagram came from.
    fn route_back(&self, interface: u32, local: IpAddr, peer: IpAddr) -> Option<Route<Socket<P>>> {
        let recipient = Recipient::Instance(instance::of_connection(self.id));
        let route = self.manager.host.network().route(self.irql, interface, local, peer, recipient);
        route.ok().filter(|route| route.flow.destination == self.flow.source)
    }

    pub(super) fn send(&self, mad: &Mad) -> Result<(), Counter> {
        let adapter = self.manager.adapter_of(self.flow.destination, 0).ok();
        let route = adapter.and_then(|adapter| {
            self.route_back(adapter.interface, self.flow.destination, self.flow.source)
        });
        // A full member's key, which matches the sender's whatever its membership.
        let headers = cm::headers(self.pkey | 0x8000);
        let to = (
            route.as_ref().ok_or(Counter::Misdirected)?,
            Carriage::plain(Message::is_from_winverbs(self.bytes)),
        );
        self.manager.send_small(self.irql, to, &headers, mad);
        Ok(())
    }

    /// Who listens for a request that names this service, these addresses and this partition.
    pub(super) fn find_listener(
        &self,
        service: Option<(u8, u16)>,
        [local, peer]: [IpAddr; 2],
        named_pkey: u16,
    ) -> Result<Option<Found<P>>, Counter> {
        let manager = self.manager;
        // Only another instance on this machine may speak for addresses that it did not send from.
        let is_from_instance = self.flow.source.is_loopback();
        if !is_from_instance && (peer, local) != (self.flow.source, self.flow.destination) {
            return Err(Counter::Misdirected);
        }
        let Ok(adapter) = manager.adapter_of(local, 0) else { return Ok(None) };
        let pkey = adapter.find_pkey(|ours| pkeys_match(ours, self.pkey));
        let pkey = pkey.filter(|(_, ours)| pkeys_match(*ours, named_pkey));
        let pkey = pkey.ok_or_else(|| adapter.count_bad_pkey())?;

        let is_local = manager.adapter_of(peer, 0).is_ok();
        let wanted = service.map(|(space, port)| Service { space, address: local, port });
        let find = |wanted| manager.connections.lock().find_listener(wanted, is_local);
        Ok(wanted.and_then(find).map(|listener| Found { listener, adapter, pkey, local, peer }))
    }

    /// Holds the request, and asks its sender to show that it is at its address.
    #[inline(never)]
    fn challenge(&self) -> Result<(), Counter> {
        let (manager, now) = (self.manager, self.manager.host.now());
        let mad = self.bytes.try_into().map_err(|_| Counter::Malformed)?;
        let mut registry = manager.connections.lock();
        let has_dropped = registry.admission.hold(now, self.flow, self.pkey, mad);
        let transaction = registry.admission.cookie(now, self.flow.source);
        drop(registry);
        manager.counters.add(Counter::RequestsDropped, has_dropped.into());
        // No connection has this identifier, but it brings the answer back to this instance.
        let sender = instance::connection_ids(manager.host.network().instance()).start - 1;
        let body = Body::DisconnectRequest { recipient_qp: 0 };
        self.send(&Message { transaction, sender, recipient: 0, body }.encode())
    }

    /// Puts a request that is not a duplicate in its listener's backlog, unless that has just gone.
    pub(super) fn queue(
        &self,
        found: &Found<P>,
        transaction: u64,
        kind: impl FnOnce() -> RequestKind,
    ) -> Result<bool, Counter> {
        let (now, source) = (self.manager.host.now(), self.flow.source);
        if !self.manager.connections.lock().admission.admits(now, source) {
            return self.challenge().map(|()| true);
        }
        let route = apart(|| {
            let route = self.route_back(found.adapter.interface, found.local, found.peer);
            heap::share(route.ok_or(Counter::Misdirected)?).map_err(|_| Counter::RequestsDropped)
        })?;
        let added = apart(|| {
            let waiting = QueuedRequest {
                key: (self.flow.source, self.id),
                transaction,
                kind: kind(),
                route,
                adapter: found.adapter.clone(),
                pkey: found.pkey,
                arrived: now,
                is_from_winverbs: Message::is_from_winverbs(self.bytes),
            };
            self.manager.connections.lock().add_to_backlog(found.listener, waiting)
        });
        match added {
            Ok(listener) => listener.match_requests(self.manager),
            Err(Status::NOT_FOUND) => return Ok(false),
            Err(_) => return Err(Counter::RequestsDropped),
        }
        Ok(true)
    }

    /// Refuses a sender that is not the peer. Returns the interface and the addresses if the sender
    /// is the peer, but not where the endpoint's route leads.
    pub(super) fn check_peer_of(
        &self,
        endpoint: &Endpoint<P>,
    ) -> Result<Option<(u32, IpAddr, IpAddr)>, Counter> {
        let mut inner = endpoint.inner.lock();
        let (adapter, local, peer) = (inner.adapter.clone(), inner.local.ip(), inner.peer.ip());
        let pkey_index = inner.qp.pkey_index;
        let attempt = inner.attempt().map_err(|_| Counter::Misdirected)?;
        let is_expected_source = attempt.route.flow.destination == self.flow.source;
        // A request goes to a service, and only the answer shows which instance holds that.
        let may_be_anyone =
            attempt.route.is_local && attempt.connection.phase() == Phase::RequestSent;
        drop(inner);
        if !(is_expected_source || (may_be_anyone && self.flow.source.is_loopback())) {
            return Err(Counter::Misdirected);
        }
        let adapter = adapter.ok_or(Counter::Misdirected)?;
        adapter.check_pkey(pkey_index, self.pkey)?;
        Ok((!is_expected_source).then_some((adapter.interface, local, peer)))
    }
}

impl<P: Platform> Incoming<'_, P> {
    #[inline(never)]
    fn answer(&self, body: Body<'_>) -> Result<(), Counter> {
        self.sender.send(&self.message.answer(body).encode())
    }

    /// For a message that no endpoint takes.
    #[inline(never)]
    fn answer_stray(&self, known: Option<RequestState>) -> Result<(), Counter> {
        self.answer(match (&self.message.body, known) {
            (Body::Request(_), Some(RequestState::InBacklog(_))) => {
                Body::receipt(Answering::Request)
            }
            (Body::Request(_), _) => Body::reject(Answering::Request, reason::STALE_CONNECTION),
            (Body::Reply(_), _) => Body::reject(Answering::Reply, reason::INVALID_COMMUNICATION_ID),
            (Body::DisconnectRequest { .. }, _) => Body::DisconnectReply,
            _ => return Ok(()),
        })
    }

    #[inline(never)]
    fn refuse(&self, reason: u16, detail: &[u8]) -> Result<(), Counter> {
        self.answer(Body::Reject(Reject { detail, ..Reject::new(Answering::Request, reason) }))
    }

    /// A request that is not a duplicate.
    #[inline(never)]
    fn admit(&self, request: &cm::Request) -> Result<(), Counter> {
        let service = request.service.filter(|(space, _)| *space == CONNECTION_SPACE);
        let addresses = [request.destination, request.source];
        let Some(found) = self.sender.find_listener(service, addresses, request.pkey)? else {
            return self.refuse(reason::INVALID_SERVICE_ID, &[]);
        };
        if !request.is_reliable {
            return self.refuse(reason::INVALID_TRANSPORT, &[]);
        }
        if request.mtu > found.adapter.mtu() {
            return self.refuse(reason::INVALID_MTU, &[found.adapter.mtu().code() << 4]);
        }
        let kind =
            || RequestKind::Connect { request: *request, shares_receives: self.shares_receives };
        let is_queued = self.sender.queue(&found, self.message.transaction, kind)?;
        if is_queued { Ok(()) } else { self.refuse(reason::INVALID_SERVICE_ID, &[]) }
    }

    /// The way to the instance that has replied, if the request went to it by another.
    #[inline(never)]
    fn direct_route(
        &self,
        endpoint: &Endpoint<P>,
    ) -> Result<Option<Shared<Route<Socket<P>>>>, Counter> {
        let is_reply = matches!(self.message.body, Body::Reply(_));
        let Some((interface, local, peer)) =
            self.sender.check_peer_of(endpoint)?.filter(|_| is_reply)
        else {
            return Ok(None);
        };
        let route = self.sender.route_back(interface, local, peer).ok_or(Counter::Misdirected)?;
        heap::share(route).map(Some).map_err(|_| Counter::RequestsDropped)
    }

    #[inline(never)]
    fn deliver(&self, endpoint: &Endpoint<P>) -> Result<(), Counter> {
        let direct = self.direct_route(endpoint)?;
        let Sender { irql, manager, flow, .. } = self.sender;
        // It names our identifier, so its sender has had our reply.
        if matches!(self.message.body, Body::ReadyToUse) && self.message.recipient != 0 {
            manager.connections.lock().admission.prove(manager.host.now(), flow.source);
        }
        endpoint.update(irql, manager, |inner, now| {
            let Ok(attempt) = inner.attempt() else { return };
            let Some(event) = attempt.connection.handle_message(now, &self.message) else { return };
            if let Some(direct) = direct {
                attempt.route = direct;
            }
            inner.peer_shares_receives |= self.shares_receives;
            inner.peer_is_winverbs |= Message::is_from_winverbs(self.sender.bytes);
            inner.apply(event);
        });
        Ok(())
    }
}

/// Runs `handle` on the endpoint of connection `id`, if it still has that connection.
fn update_connection<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    id: u32,
    handle: impl FnOnce(&mut Inner<P>, Instant) -> Option<cm::Event<'static>>,
) {
    let Some(endpoint) = manager.connections.lock().connection(id) else { return };
    endpoint.update(irql, manager, |inner, now| {
        let is_current = inner.attempt().is_ok_and(|attempt| attempt.connection.local_id() == id);
        if let Some(event) = is_current.then(|| handle(inner, now)).flatten() {
            inner.apply(event);
        }
    });
}

pub(crate) fn handle_timer<P: Platform>(irql: &Passive, manager: &ConnectionManager<P>, id: u32) {
    let endpoint = manager.connections.lock().connection(id);
    endpoint.inspect(|endpoint| endpoint.check_peer(irql, manager, id));
    update_connection(irql, manager, id, |inner, now| {
        let attempt = inner.attempt().ok()?;
        attempt.timer.fired();
        attempt.connection.handle_timeout(now)
    });
}

pub(crate) fn handle_first_packet<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    id: u32,
) {
    update_connection(irql, manager, id, |inner, _| {
        inner.attempt().ok()?.connection.handle_first_packet()
    });
}

/// Ends a wait at once that would otherwise take a minute. `bytes` is what the report quotes of
/// the datagram; it must reach the sender's identifier, which a blind forger does not know.
pub(crate) fn handle_undelivered<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    flow: &Flow,
    bytes: &[u8],
    cause: Status,
) {
    let quoted = Headers::parse(bytes).ok().filter(|(headers, ..)| cm::is_management(headers));
    let Some(id) = quoted.and_then(|(_, _, mad)| Message::sender_of(mad)) else { return };
    let mut wildcard = wildcard_route(irql, manager, id);
    update_connection(irql, manager, id, |inner, now| {
        let nobody = match inner.space {
            CONNECTION_SPACE => reason::INVALID_SERVICE_ID,
            _ => Answer::NO_SERVICE.into(),
        };
        let attempt = inner.attempt().ok().filter(|attempt| attempt.route.flow == *flow)?;
        let may_be_changing_hands = !attempt.route.is_local && cause == Status::PORT_UNREACHABLE;
        if may_be_changing_hands && attempt.connection.forgive_closed_port(now) {
            return None;
        }
        match attempt.connection.phase() {
            Phase::RequestSent if attempt.route.is_local && attempt.has_tried_wildcard => {
                return Some(cm::Event::Rejected(Reject::new(Answering::Request, nobody)));
            }
            Phase::RequestSent if attempt.route.is_local => {
                (attempt.route, attempt.has_tried_wildcard) = (wildcard.take()?, true);
                attempt.connection.repeat();
            }
            Phase::RequestSent | Phase::ReplySent => inner.abort(cause),
            Phase::DisconnectSent => attempt.connection.abort(),
            _ => {}
        }
        None
    });
}

/// The route to whoever listens on every address, for a local request that has not tried it.
fn wildcard_route<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    id: u32,
) -> Option<Shared<Route<Socket<P>>>> {
    let endpoint = manager.connections.lock().connection(id)?;
    let mut inner = endpoint.inner.lock();
    inner.attempt().ok().filter(|attempt| attempt.route.is_local && !attempt.has_tried_wildcard)?;
    let (interface, local, peer) = (inner.adapter.as_ref()?.interface, inner.local, inner.peer);
    let (space, address) = (inner.space, peer.ip());
    drop(inner);
    let recipient = Recipient::Claimant(Service { space, address, port: peer.port() }.wildcard());
    let route = manager.host.network().route(irql, interface, local.ip(), peer.ip(), recipient);
    route.and_then(heap::share).ok()
}
