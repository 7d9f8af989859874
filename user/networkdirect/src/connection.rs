//! The life of a connector: from an address or a request, through the handshake, to the end.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use winverbs::{ConnectParams, Endpoint, Error, ErrorKind, Peer, Pending, QpChange, Rejection};
use winverbs_abi::limits::{READ_DEPTH, REJECT_DATA};
use winverbs_locks::Mutex;

use crate::address::addresses_of;
use crate::domain::Domain;
use crate::overlapped::{Request, Tasks};
use crate::queue_pair::{Owner, Pair};
use crate::status::{Result, Status, require};

/// One limit serves both replies and rejections, and a rejection holds less.
pub(crate) const MAX_CALLEE_DATA: usize = REJECT_DATA;

/// A send that finds no receive must fail, unless the queue is shared. Six retries are the most that
/// end, and this timer puts 82 ms between them, so that a receive may be half a second late.
const RNR_RETRIES: u8 = 6;
const RNR_TIMER: u8 = 26;
const ENDLESS_RNR_RETRIES: u8 = 7;

pub(crate) struct Connection {
    state: Mutex<State>,
    /// The request that the phase waits for. It ends with the connector or its queue pair.
    pub(crate) handshake: Tasks,
    pub(crate) domain: Arc<Domain>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// New, or after a `Connect` that has failed.
    #[default]
    Idle,
    /// It waits in `GetConnectionRequest`.
    Queued,
    /// It has a request to accept or reject.
    Requested,
    Connecting,
    /// It has a reply to confirm or reject.
    Replied,
    /// It waits in `Accept` or `CompleteConnect`.
    Accepting,
    Connected,
    /// This side has ended the connection.
    Disconnected,
    /// The handshake has failed, and cannot be tried again.
    Failed,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// From `Bind`.
    local: Option<SocketAddr>,
    endpoint: Option<Endpoint>,
    pair: Option<Arc<Pair>>,
    /// From the peer's last message.
    data: Option<Vec<u8>>,
    read_limits: Option<ReadLimits>,
    /// How many `NotifyDisconnect` requests wait, or have been told of the end.
    watchers: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct ReadLimits {
    pub(crate) inbound: u32,
    pub(crate) outbound: u32,
}

/// Undoes a step when it is dropped, as it is if its request fails or is cancelled.
pub(crate) struct Step {
    connection: Arc<Connection>,
    undo: Option<fn(&mut State)>,
}

impl Step {
    fn finish(mut self, change: impl FnOnce(&mut State)) {
        self.undo = None;
        change(&mut self.connection.state.lock());
    }

    /// Gives a queued connector its request.
    pub(crate) fn adopt(self, endpoint: Endpoint) -> Result {
        let peer = endpoint.peer()?;
        self.finish(|state| {
            (state.phase, state.endpoint) = (Phase::Requested, Some(endpoint));
            state.note(peer);
        });
        Ok(())
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.undo.inspect(|undo| undo(&mut self.connection.state.lock()));
    }
}

impl State {
    fn endpoint(&self) -> Result<&Endpoint> {
        self.endpoint.as_ref().ok_or(Status::CONNECTION_INVALID)
    }

    fn pair(&self) -> Result<&Arc<Pair>> {
        self.pair.as_ref().ok_or(Status::CONNECTION_INVALID)
    }

    /// No length travels with private data. A reply's is cut to the size that programs expect, unless a
    /// peer that uses verbs has sent more.
    fn note(&mut self, peer: Peer) {
        let mut data = peer.private_data;
        let used = data.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        data.truncate(used.max(MAX_CALLEE_DATA));
        let (inbound, outbound) = (peer.responder_resources.into(), peer.initiator_depth.into());
        (self.data, self.read_limits) = (Some(data), Some(ReadLimits { inbound, outbound }));
    }

    /// Dropping the endpoint tells the peer.
    fn abandon(&mut self, phase: Phase) {
        (self.phase, self.endpoint, self.read_limits) = (phase, None, None);
        self.pair.take().inspect(|pair| pair.unclaim());
    }

    /// Flushes the queue pair and tells the peer.
    fn disconnect(&mut self) -> Result<Pending<()>> {
        require(self.phase == Phase::Connected, Status::CONNECTION_INVALID)?;
        let pair = self.pair()?;
        let reply = self.endpoint()?.start_disconnect(&pair.qp)?;
        pair.note_disconnect();
        pair.unclaim();
        (self.phase, self.pair) = (Phase::Disconnected, None);
        Ok(reply)
    }
}

fn params<'a>(pair: &Pair, reads: ReadLimits, data: &'a [u8]) -> ConnectParams<'a> {
    let depth = |wanted: u32| wanted.min(READ_DEPTH.into()) as u8;
    let shares_receives = pair.qp.receive_depth() == 0;
    ConnectParams::new()
        .private_data(data)
        .responder_resources(depth(reads.inbound))
        .initiator_depth(depth(reads.outbound))
        .rnr_retry_count(if shares_receives { ENDLESS_RNR_RETRIES } else { RNR_RETRIES })
}

/// For the steps after the first message. A peer that has left has aborted. `if_turned_down` is for one
/// whose program has seen our message and said no.
fn late_failure(error: Error, if_turned_down: Status) -> Status {
    let reason = error.rejection().map(Rejection::reason);
    match error.kind() {
        ErrorKind::Refused if reason == Some(Rejection::BY_APPLICATION) => if_turned_down,
        ErrorKind::Refused | ErrorKind::InvalidState => Status::CONNECTION_ABORTED,
        _ => error.into(),
    }
}

impl Connection {
    pub(crate) fn new(domain: &Arc<Domain>) -> Arc<Self> {
        let (state, handshake) = Default::default();
        Arc::new(Self { state, handshake, domain: domain.clone() })
    }

    fn step(self: &Arc<Self>, undo: fn(&mut State)) -> Step {
        Step { connection: self.clone(), undo: Some(undo) }
    }

    pub(crate) fn bind(&self, mut address: SocketAddr) -> Result {
        let mut state = self.state.lock();
        let is_new = state.phase == Phase::Idle && state.local.is_none();
        require(is_new, Status::ADDRESS_ALREADY_ASSOCIATED)?;
        self.domain.check_local(address)?;
        // MS-MPI binds each connector to its own listener's port, which the driver would not share.
        if self.domain.listeners.lock().contains(&address) {
            address.set_port(0);
        }
        if address.port() != 0 {
            state.endpoint = Some(self.domain.bind(address)?);
        }
        state.local = Some(address);
        Ok(())
    }

    /// An endpoint with a path to `peer` through this adapter.
    fn resolve(&self, state: &mut State, peer: SocketAddr) -> Result<Endpoint> {
        // The driver would take a wildcard for loopback, as Linux does.
        require(!peer.ip().is_unspecified(), Status::BAD_NETWORK_NAME)?;
        let refusal = |error: Error| match error.kind() {
            ErrorKind::InvalidInput => Status::INVALID_ADDRESS,
            _ => error.into(),
        };
        let wanted = state.local.filter(|local| local.port() != 0 || !local.ip().is_unspecified());
        // If routing picks the right address, the port needs no claim.
        if wanted.is_none_or(|local| local.port() == 0) {
            let routed = self.domain.provider.resolve(peer).map_err(refusal)?;
            let source = routed.local_address()?.ip();
            if self.domain.carries(&routed) && wanted.is_none_or(|local| local.ip() == source) {
                return Ok(routed);
            }
        }
        let own = addresses_of(self.domain.device())?;
        let local = wanted.or_else(|| own.into_iter().find(|own| own.is_ipv4() == peer.is_ipv4()));
        let endpoint = match state.endpoint.take() {
            Some(bound) => bound,
            None => self.domain.bind(local.ok_or(Status::NETWORK_UNREACHABLE)?)?,
        };
        endpoint.resolve(peer).map_err(refusal)?;
        require(self.domain.carries(&endpoint), Status::NETWORK_UNREACHABLE).map(|()| endpoint)
    }

    /// Gives the queue pair to this connector, unless `start` fails.
    fn start_with<T>(
        self: &Arc<Self>,
        state: &mut State,
        pair: &Arc<Pair>,
        start: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        pair.claim(Arc::downgrade(self) as Weak<dyn Owner>)?;
        let started = start(state).inspect_err(|_| pair.unclaim())?;
        state.pair = Some(pair.clone());
        Ok(started)
    }

    pub(crate) fn connect(
        self: &Arc<Self>,
        request: Request<'_>,
        (pair, peer): (&Arc<Pair>, SocketAddr),
        reads: ReadLimits,
        data: &[u8],
    ) -> Result<Status> {
        let mut state = self.state.lock();
        require(state.phase == Phase::Idle, Status::CONNECTION_ACTIVE)?;
        let reply = self.start_with(&mut state, pair, |state| {
            let endpoint = self.resolve(state, peer)?;
            let reply = endpoint.start_request(&pair.qp, &params(pair, reads, data))?;
            (state.phase, state.endpoint, state.data) = (Phase::Connecting, Some(endpoint), None);
            Ok(reply)
        })?;
        drop(state);
        let step = self.step(|state| state.abandon(Phase::Idle));
        Ok(request.also_in(&self.handshake).start(async move {
            let peer = reply.await.inspect_err(|error| {
                let data = error.rejection().map(|rejection| rejection.private_data().to_vec());
                step.connection.state.lock().data = data;
            })?;
            step.finish(|state| {
                state.phase = Phase::Replied;
                state.note(peer);
            });
            Ok(())
        }))
    }

    pub(crate) fn complete_connect(self: &Arc<Self>, request: Request<'_>) -> Result<Status> {
        let mut state = self.state.lock();
        require(state.phase == Phase::Replied, Status::CONNECTION_INVALID)?;
        let accepted = state.endpoint()?.start_accept(&state.pair()?.qp, &ConnectParams::new())?;
        state.phase = Phase::Accepting;
        drop(state);
        Ok(self.establish(request, accepted, Status::CONNECTION_ABORTED))
    }

    /// Reserves an unused connector for a listener's next request.
    pub(crate) fn queue(self: &Arc<Self>) -> Result<Step> {
        let mut state = self.state.lock();
        require(state.phase == Phase::Idle && state.local.is_none(), Status::CONNECTION_ACTIVE)?;
        (state.phase, state.data) = (Phase::Queued, None);
        Ok(self.step(|state| state.phase = Phase::Idle))
    }

    pub(crate) fn accept(
        self: &Arc<Self>,
        request: Request<'_>,
        pair: &Arc<Pair>,
        mut reads: ReadLimits,
        data: &[u8],
    ) -> Result<Status> {
        let mut state = self.state.lock();
        require(
            !matches!(state.phase, Phase::Accepting | Phase::Connected),
            Status::CONNECTION_ACTIVE,
        )?;
        require(state.phase == Phase::Requested, Status::CONNECTION_INVALID)?;
        // The driver holds the outbound limit to the peer's offer.
        reads.inbound = reads.inbound.min(state.read_limits.map_or(0, |offer| offer.inbound));
        let accepted = self.start_with(&mut state, pair, |state| {
            Ok(state.endpoint()?.start_accept(&pair.qp, &params(pair, reads, data))?)
        })?;
        state.phase = Phase::Accepting;
        drop(state);
        Ok(self.establish(request, accepted, Status::CONNECTION_REFUSED))
    }

    fn establish(
        self: &Arc<Self>,
        request: Request<'_>,
        accepted: Pending<()>,
        if_turned_down: Status,
    ) -> Status {
        let (step, connection) = (self.step(|state| state.abandon(Phase::Failed)), self.clone());
        request.also_in(&self.handshake).start(async move {
            accepted.await.map_err(|error| {
                let data = error.rejection().map(|rejection| rejection.private_data().to_vec());
                let mut state = connection.state.lock();
                state.data = data.or(state.data.take());
                late_failure(error, if_turned_down)
            })?;
            let end = connection.prepare_for_traffic()?;
            step.finish(|state| state.phase = Phase::Connected);
            Tasks::detach(Self::flush_at(end, Arc::downgrade(&connection)));
            Ok(())
        })
    }

    /// Returns the wait for the connection's end.
    fn prepare_for_traffic(&self) -> Result<Pending<()>> {
        let state = self.state.lock();
        let qp = &state.pair()?.qp;
        if qp.receive_depth() != 0 {
            // It fails only if the queue pair has failed already, which its results will tell.
            let _ = qp.modify(&QpChange::same_state().rnr_timer(RNR_TIMER));
        }
        Ok(state.endpoint()?.start_wait_for_disconnect()?)
    }

    /// A program that has asked to be told of the peer's disconnect keeps its requests, as the
    /// documentation says. Any other would wait for ever, so its requests are cancelled.
    async fn flush_at(end: Pending<()>, connection: Weak<Self>) -> Result {
        end.await?;
        let connection = connection.upgrade().ok_or(Status::CANCELED)?;
        let state = connection.state.lock();
        if state.watchers == 0 { state.pair()?.flush() } else { Ok(()) }
    }

    pub(crate) fn reject(&self, data: &[u8]) -> Result {
        let mut state = self.state.lock();
        let has_message = matches!(state.phase, Phase::Requested | Phase::Replied);
        require(has_message, Status::CONNECTION_INVALID)?;
        let rejected = state.endpoint()?.reject(data);
        state.abandon(Phase::Failed);
        rejected.map_err(|error| late_failure(error, Status::CONNECTION_ABORTED))
    }

    pub(crate) fn notify_disconnect(self: &Arc<Self>, request: Request<'_>) -> Result<Status> {
        let mut state = self.state.lock();
        let was_connected = matches!(state.phase, Phase::Connected | Phase::Disconnected);
        require(was_connected, Status::CONNECTION_INVALID)?;
        let end = state.endpoint()?.start_wait_for_disconnect()?;
        state.watchers += 1;
        drop(state);
        let step = self.step(|state| state.watchers -= 1);
        Ok(request.start(async move {
            end.await?;
            step.finish(|_| {});
            Ok(())
        }))
    }

    pub(crate) fn disconnect(&self, request: Request<'_>) -> Result<Status> {
        let reply = self.state.lock().disconnect()?;
        Ok(request.start(async move { Ok(reply.await?) }))
    }

    pub(crate) fn read_limits(&self) -> Result<ReadLimits> {
        self.state.lock().read_limits.ok_or(Status::CONNECTION_INVALID)
    }

    pub(crate) fn private_data(&self) -> Result<Vec<u8>> {
        self.state.lock().data.clone().ok_or(Status::CONNECTION_INVALID)
    }

    /// Its own, and the peer's.
    pub(crate) fn addresses(&self) -> Result<[SocketAddr; 2]> {
        let state = self.state.lock();
        require(state.phase != Phase::Idle, Status::CONNECTION_INVALID)?;
        Ok([state.endpoint()?.local_address()?, state.endpoint()?.peer_address()?])
    }

    /// The program has released the connector.
    pub(crate) fn close(&self) {
        self.let_go();
        self.state.lock().abandon(Phase::Failed);
    }
}

impl Owner for Connection {
    fn let_go(&self) {
        self.handshake.cancel();
        let mut state = self.state.lock();
        // Dropping the wait for the peer's answer does not stop the disconnect.
        if state.pair.is_some() && state.disconnect().is_err() {
            state.abandon(Phase::Failed);
        }
    }
}
