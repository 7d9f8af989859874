//! Connections by IP address and port.

mod datagram;
mod future;
mod listener;
mod options;
mod params;
mod queue_pair;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use winverbs_abi::limits::{ANSWER_DATA, REJECT_DATA, REPLY_DATA, REQUEST_DATA};
use winverbs_abi::{
    ConnectParameters, EndpointAccept, EndpointBind, EndpointConnect, EndpointCreate,
    EndpointDisconnect, EndpointDisconnectNotify, EndpointEndNotify, EndpointEstablish,
    EndpointInfo, EndpointQuery, EndpointReject, EndpointResolve, EndpointState, Handle, Status,
};

use crate::host::pending::Deadline;
use crate::host::session::{Object, Session};
use crate::log::{self, Level};
use crate::{Device, Error, ErrorKind, Pending, Provider, QueuePair, Rejection, Result};
pub use datagram::Destination;
pub use listener::{ListenOptions, Listener};
pub use options::{BindOptions, PortSpace};
pub use params::{ConnectParams, Peer, QpName};

const FOREIGN_HOLDER: &str = "Soft-RoCE and other programs do not share that port";

/// One side of a connection, or of an attempt at one. It names a queue pair but does not own it.
///
/// A client gets one from [`Provider::resolve`] and calls [`connect`](Self::connect). A server
/// gets one from [`Listener::next_request`] and calls [`accept`](Self::accept) or
/// [`reject`](Self::reject). Dropping it cancels its operations, and rejects or disconnects.
///
/// A timeout or a cancel ends only the wait: the handshake goes on until a reject or the drop.
pub struct Endpoint {
    object: Object,
    provider: Provider,
    space: PortSpace,
    steps: future::Steps,
}

impl Provider {
    /// A new endpoint, to [bind](Endpoint::bind) before it listens or connects.
    pub fn create_endpoint(&self) -> Result<Endpoint> {
        Endpoint::new(self, PortSpace::Connected)
    }

    /// A new endpoint that [looks up](Endpoint::lookup) a datagram service, or listens as one.
    pub fn create_datagram_endpoint(&self) -> Result<Endpoint> {
        Endpoint::new(self, PortSpace::Datagram)
    }

    /// Listens on a local address with the default options. Port 0 picks a free one.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let endpoint = self.create_endpoint()?;
        endpoint.bind(address)?;
        endpoint.listen(&ListenOptions::new())
    }

    /// An endpoint that is ready to connect to `peer`, from the address that routing picks.
    pub fn resolve(&self, peer: SocketAddr) -> Result<Endpoint> {
        let endpoint = self.create_endpoint()?;
        endpoint.resolve(peer)?;
        Ok(endpoint)
    }
}

impl Endpoint {
    pub(crate) fn new(provider: &Provider, space: PortSpace) -> Result<Self> {
        let created = provider.session.call("create an endpoint", EndpointCreate::default())?;
        let (object, steps) = (provider.session.own(created.handle), future::Steps::default());
        let endpoint = Self { object, provider: provider.clone(), space, steps };
        if space != PortSpace::Connected {
            endpoint.set_options(&BindOptions::new())?;
        }
        Ok(endpoint)
    }

    /// A new one of the same provider and port space.
    pub(crate) fn another(&self) -> Result<Self> {
        Self::new(&self.provider, self.space)
    }

    pub(crate) fn handle(&self) -> Handle {
        self.object.handle
    }

    /// Takes a local address. Port 0 picks a free one; ports are separate from TCP's and UDP's.
    /// `0.0.0.0` stands for every IPv4 address, and `::` for every address.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let bind = EndpointBind { endpoint: self.object.handle, address: address.into() };
        self.object.session.call("bind", bind).map(drop).map_err(|error| {
            let error = error.doing(format!("bind {address}"));
            match error.kind() {
                ErrorKind::AddressNotAvailable => error.explained(self.usable_addresses()),
                _ => error,
            }
        })
    }

    /// Starts listening on the bound address.
    pub fn listen(self, options: &ListenOptions) -> Result<Listener> {
        Listener::new(self, options)
    }

    /// Finds the device and the path to `peer`, in the first partition of the port's table.
    pub fn resolve(&self, peer: SocketAddr) -> Result<()> {
        self.resolve_in_partition(peer, 0)
    }

    /// Like [`resolve`](Self::resolve), with a key from the port's partition table.
    pub fn resolve_in_partition(&self, peer: SocketAddr, pkey: u16) -> Result<()> {
        let endpoint = self.object.handle;
        let resolve = EndpointResolve { endpoint, peer: peer.into(), pkey, ..<_>::default() };
        let result = self.object.session.call("resolve", resolve);
        result.map(drop).map_err(|error| error.doing(format!("find a path to {peer}")))
    }

    /// Its state.
    pub fn state(&self) -> Result<EndpointState> {
        Ok(EndpointState::from_code(self.info()?.state).unwrap_or(EndpointState::Disconnected))
    }

    /// Its own address; unspecified until it has one.
    pub fn local_address(&self) -> Result<SocketAddr> {
        Ok(self.info()?.local.into())
    }

    /// The peer's address; unspecified until it has one.
    pub fn peer_address(&self) -> Result<SocketAddr> {
        Ok(self.info()?.peer.into())
    }

    /// What the peer has said so far.
    pub fn peer(&self) -> Result<Peer> {
        Ok(Peer::new(&self.info()?))
    }

    /// The device on which to make the connection's domain, queues and memory.
    pub fn device(&self) -> Result<Device> {
        let cause = "the endpoint has no specific address yet";
        match self.info()?.device_guid {
            0 => Err(Error::new(ErrorKind::InvalidState, "find the endpoint's device", cause)),
            guid => self.provider.device(guid),
        }
    }

    /// Makes the whole connection: a [`request`](Self::request), and an
    /// [`accept`](Self::accept) of the reply.
    pub fn connect(
        &self,
        qp: &QueuePair,
        params: &ConnectParams<'_>,
        timeout: Duration,
    ) -> Result<Peer> {
        let deadline = Deadline::after(timeout);
        let peer = self.request(qp, params, timeout)?;
        // This waits for no peer, only for a worker, and must not undo a reply that came in time.
        self.accept(qp, &ConnectParams::new(), deadline.remaining().max(Duration::from_secs(1)))?;
        Ok(peer)
    }

    /// Asks the peer for a connection, and waits for its reply. The queue pair is not usable until
    /// this side has [accepted](Self::accept) that.
    pub fn request<'a>(
        &self,
        qp: impl Into<QpName<'a>>,
        params: &ConnectParams<'_>,
        timeout: Duration,
    ) -> Result<Peer> {
        self.start_request(qp, params)?.wait(timeout)
    }

    /// The overlapped form of [`request`](Self::request).
    pub fn start_request<'a>(
        &self,
        qp: impl Into<QpName<'a>>,
        params: &ConnectParams<'_>,
    ) -> Result<Pending<Peer>> {
        self.start_request_with(self.request_parameters(qp.into(), params)?)
    }

    pub(crate) fn request_parameters(
        &self,
        qp: QpName<'_>,
        params: &ConnectParams<'_>,
    ) -> Result<ConnectParameters> {
        params.encode("connect", &self.object, qp, REQUEST_DATA)
    }

    pub(crate) fn start_request_with(
        &self,
        parameters: ConnectParameters,
    ) -> Result<Pending<Peer>> {
        let (session, endpoint) = (self.object.session.clone(), self.object.handle);
        note(&session, endpoint, "connecting");
        Pending::start(
            &self.object.session,
            "connect",
            EndpointConnect { parameters },
            move |done| {
                done.map_err(|error| explain(&session, endpoint, "connect to", error))?;
                note(&session, endpoint, "reply received");
                Ok(Peer::new(&query(&session, endpoint)?))
            },
        )
    }

    /// On a server, replies to the request and waits until the client has confirmed. On a client,
    /// confirms the reply, and `params` has no effect. Post receives first.
    pub fn accept<'a>(
        &self,
        qp: impl Into<QpName<'a>>,
        params: &ConnectParams<'_>,
        timeout: Duration,
    ) -> Result<()> {
        self.start_accept(qp, params)?.wait(timeout)
    }

    /// The overlapped form of [`accept`](Self::accept).
    pub fn start_accept<'a>(
        &self,
        qp: impl Into<QpName<'a>>,
        params: &ConnectParams<'_>,
    ) -> Result<Pending<()>> {
        self.start_accept_with(params.encode("accept", &self.object, qp.into(), REPLY_DATA)?)
    }

    pub(crate) fn start_accept_with(&self, parameters: ConnectParameters) -> Result<Pending<()>> {
        let (session, endpoint) = (self.object.session.clone(), self.object.handle);
        Pending::start(&self.object.session, "accept", EndpointAccept { parameters }, move |done| {
            done.map_err(|error| explain(&session, endpoint, "accept", error))?;
            note(&session, endpoint, "established");
            Ok(())
        })
    }

    /// Refuses a request or a reply, with up to 148 bytes for the peer; or a lookup, with 136.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let most = if self.space == PortSpace::Datagram { ANSWER_DATA } else { REJECT_DATA };
        let data = params::private_data("reject", private_data, most)?;
        let Object { session, handle } = &self.object;
        session.call("reject", EndpointReject { endpoint: *handle, data })?;
        note(session, *handle, "rejected by this side");
        Ok(())
    }

    /// Flushes the queue pair's work and tells the peer, both at once, and then waits until the
    /// peer has disconnected too. A queue pair that is named by number is left alone.
    pub fn disconnect<'a>(&self, qp: impl Into<QpName<'a>>, timeout: Duration) -> Result<()> {
        self.start_disconnect(qp)?.wait(timeout)
    }

    /// The overlapped form of [`disconnect`](Self::disconnect). Dropping the result ends only the
    /// wait.
    pub fn start_disconnect<'a>(&self, qp: impl Into<QpName<'a>>) -> Result<Pending<()>> {
        let qp = qp.into().handle(&self.object, "disconnect")?;
        let disconnect = EndpointDisconnect { endpoint: self.object.handle, qp };
        note(&self.object.session, self.object.handle, "disconnecting");
        Pending::start(&self.object.session, "disconnect", disconnect, |done| done.map(drop))
    }

    /// Waits until the peer has disconnected. The queue pair is left as it is, so answer with
    /// [`disconnect`](Self::disconnect) to flush it. A peer that has crashed shows only as failed
    /// work.
    pub fn wait_for_disconnect(&self, timeout: Duration) -> Result<()> {
        self.start_wait_for_disconnect()?.wait(timeout)
    }

    /// The overlapped form of [`wait_for_disconnect`](Self::wait_for_disconnect).
    pub fn start_wait_for_disconnect(&self) -> Result<Pending<()>> {
        let (session, endpoint) = (self.object.session.clone(), self.object.handle);
        let notify = EndpointDisconnectNotify { endpoint };
        Pending::start(&self.object.session, "wait for a disconnect", notify, move |done| {
            done.map(|_| note(&session, endpoint, "disconnected"))
        })
    }

    /// Waits, from any state, until the peer has disconnected or the endpoint has failed.
    pub(crate) fn start_wait_for_end(&self) -> Result<Pending<()>> {
        let (session, endpoint) = (self.object.session.clone(), self.object.handle);
        Pending::start(&self.object.session, "go on", EndpointEndNotify { endpoint }, move |done| {
            done.map_err(|error| explain(&session, endpoint, "go on with", error))?;
            note(&session, endpoint, "disconnected");
            Ok(())
        })
    }

    pub(crate) fn notify_established(&self) -> Result<()> {
        let establish = EndpointEstablish { endpoint: self.object.handle };
        self.object.session.call("take the connection as established", establish).map(drop)
    }

    pub(crate) fn reject_if_half_made(&self) {
        if matches!(self.state(), Ok(EndpointState::ActiveConnect | EndpointState::PassiveConnect))
        {
            // It fails only if the peer has just ended the attempt itself.
            let _ = self.reject(&[]);
        }
    }

    pub(crate) fn provider(&self) -> &Provider {
        &self.provider
    }

    pub(crate) fn session(&self) -> &Session {
        &self.object.session
    }

    pub(crate) fn info(&self) -> Result<EndpointInfo> {
        query(&self.object.session, self.object.handle)
    }

    fn usable_addresses(&self) -> String {
        let devices = self.provider.devices().unwrap_or_default();
        let gids = devices.iter().flat_map(|device| device.gids(1).unwrap_or_default()).flatten();
        let mut addresses: Vec<_> = gids.map(|address| address.to_string()).collect();
        addresses.dedup();
        format!("it has {}", addresses.join(", "))
    }
}

fn query(session: &Session, endpoint: Handle) -> Result<EndpointInfo> {
    session.call("query the endpoint", EndpointQuery { endpoint })
}

/// Logs an event of a connection.
fn note(session: &Session, endpoint: Handle, what: &str) {
    if log::is_enabled(Level::Info)
        && let Ok(info) = query(session, endpoint)
    {
        let (local, peer) = (SocketAddr::from(info.local), SocketAddr::from(info.peer));
        log::write(Level::Info, format_args!("{local} with {peer}: {what}"));
    }
}

/// Adds the peer's address, and its rejection if there was one.
fn explain(session: &Session, endpoint: Handle, verb: &str, error: Error) -> Error {
    let Ok(info) = query(session, endpoint) else { return error };
    let peer = SocketAddr::from(info.peer);
    if peer.ip().is_unspecified() {
        return error;
    }
    let error = error.doing(format!("{verb} {peer}"));
    match error.status() {
        Some(Status::CONNECTION_REFUSED) => {
            let private_data = Peer::new(&info).private_data;
            let (reason, is_lookup) = (info.reject_reason, info.is_datagram != 0);
            error.rejected(Rejection { reason, private_data, is_lookup })
        }
        Some(Status::ROCE_PORT_IN_USE) => {
            error.explained(format!("that is {}, and {FOREIGN_HOLDER}", info.local.ip.address()))
        }
        _ => error,
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Endpoint");
        if let Ok(info) = self.info() {
            fields.field("state", &EndpointState::from_code(info.state));
            fields.field("local", &SocketAddr::from(info.local));
            fields.field("peer", &SocketAddr::from(info.peer));
        }
        fields.finish()
    }
}
