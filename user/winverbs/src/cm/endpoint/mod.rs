//! Connections by IP address and port.

mod datagram;
mod handshake;
mod identity;
mod listener;
mod names;
mod options;
mod params;
mod queue_pair;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use winverbs_abi::limits::{ANSWER_DATA, REJECT_DATA, REQUEST_DATA};
use winverbs_abi::{
    ConnectParameters, EndpointAccept, EndpointBind, EndpointConnect, EndpointCreate,
    EndpointDisconnect, EndpointDisconnectNotify, EndpointEndNotify, EndpointEstablish,
    EndpointInfo, EndpointReject, EndpointResolve, EndpointState, Handle, Pended,
};

use crate::host::session::{Object, Session};

use crate::{Device, ErrorKind, Pending, Provider, Result};
pub use datagram::Destination;
pub(crate) use handshake::{Handshake, Step};
use identity::Identity;
pub use listener::{ListenOptions, Listener};
pub use options::{BindOptions, PortSpace};
pub use params::{ConnectParams, Peer, QpName};
pub use queue_pair::Queues;

const FOREIGN_HOLDER: &str =
    "Soft-RoCE and other programs, older builds of WinVerbs too, do not share that port";

/// One side of a connection, or of an attempt at one. It names a queue pair but does not own it.
///
/// A client gets one from [`Provider::resolve`] and calls [`connect`](Self::connect). A server
/// gets one from [`Listener::next_request`] and calls [`accept`](Self::accept) or
/// [`reject`](Self::reject). Dropping it cancels its operations, and rejects or disconnects.
///
/// A timeout or a cancel ends only the wait: the handshake goes on until a reject or the drop.
pub struct Endpoint {
    object: Object,
    identity: Arc<Identity>,
    provider: Provider,
    space: PortSpace,
    handshake: handshake::InTask,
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
        let info = resolve(&self.session, Handle::NONE, peer, 0)?;
        Ok(Endpoint::own(self, PortSpace::Connected, &info))
    }
}

impl Endpoint {
    pub(crate) fn new(provider: &Provider, space: PortSpace) -> Result<Self> {
        let created = provider.session.call("create an endpoint", EndpointCreate::default())?;
        let endpoint = Self::own(
            provider,
            space,
            &EndpointInfo { endpoint: created.handle, ..<_>::default() },
        );
        if space != PortSpace::Connected {
            endpoint.set_options(&BindOptions::new())?;
        }
        Ok(endpoint)
    }

    /// Takes over one that the driver has made.
    fn own(provider: &Provider, space: PortSpace, info: &EndpointInfo) -> Self {
        let (object, identity) =
            (provider.session.own(info.endpoint), Identity::new(&provider.session, info));
        Self { object, identity, provider: provider.clone(), space, handshake: <_>::default() }
    }

    pub(crate) fn handle(&self) -> Handle {
        self.object.handle
    }

    /// Takes a local address. Port 0 picks a free one; ports are separate from TCP's and UDP's.
    /// `0.0.0.0` stands for every IPv4 address, and `::` for every address.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let bind = EndpointBind { endpoint: self.object.handle, address: address.into() };
        let info = self.object.session.call("bind", bind).map_err(|error| {
            let error = error.doing(format!("bind {address}"));
            match error.kind() {
                ErrorKind::AddressNotAvailable => error.explained(self.usable_addresses()),
                _ => error,
            }
        })?;
        *self.identity.info.lock() = info;
        self.identity.is_bound.store(true, Relaxed);
        Ok(())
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
        *self.identity.info.lock() = resolve(self.session(), self.handle(), peer, pkey)?;
        Ok(())
    }

    /// Its state.
    pub fn state(&self) -> Result<EndpointState> {
        Ok(EndpointState::from_code(self.identity.query()?.state)
            .unwrap_or(EndpointState::Disconnected))
    }

    /// Its own address; unspecified until it has one.
    pub fn local_address(&self) -> Result<SocketAddr> {
        Ok(self.identity.info.lock().local.into())
    }

    /// The peer's address; unspecified until it has one.
    pub fn peer_address(&self) -> Result<SocketAddr> {
        Ok(self.identity.info.lock().peer.into())
    }

    /// What the peer has said so far.
    pub fn peer(&self) -> Result<Peer> {
        match self.identity.has_request.load(Relaxed) {
            true => Ok(Peer::new(&self.identity.info.lock())),
            false => Ok(Peer::new(&self.identity.query()?)),
        }
    }

    /// The device on which to make the connection's domain, queues and memory.
    pub fn device(&self) -> Result<Device> {
        let info = *self.identity.info.lock();
        self.provider.device(queue_pair::with_port(info, "find the endpoint's device")?.device_guid)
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

    fn start_request_with(&self, parameters: ConnectParameters) -> Result<Pending<Peer>> {
        self.identity.log("connecting");
        let connect = EndpointConnect { parameters };
        self.start(("connect", Some("connect to")), connect, "reply received", |info| {
            Peer::new(&info)
        })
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
        self.start_accept_with(self.accept_parameters(qp.into(), params)?)
    }

    fn start_accept_with(&self, parameters: ConnectParameters) -> Result<Pending<()>> {
        self.identity.has_request.store(false, Relaxed);
        self.start(("accept", Some("accept")), EndpointAccept { parameters }, "established", drop)
    }

    /// Starts an ioctl whose success is logged as `event`. With a verb, its error names the peer.
    fn start<I: Pended + 'static, T: 'static>(
        &self,
        (action, verb): (&'static str, Option<&'static str>),
        input: I,
        event: &'static str,
        result: fn(I::Output) -> T,
    ) -> Result<Pending<T>> {
        let identity = self.identity.clone();
        Pending::start(&self.object.session, action, input, move |done| {
            let explain = |error| match verb {
                Some(verb) => identity.explain(verb, error),
                None => error,
            };
            done.map_err(explain).inspect(|_| identity.log(event)).map(result)
        })
    }

    /// Refuses a request or a reply, with up to 148 bytes for the peer; or a lookup, with 136.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let most = if self.space == PortSpace::Datagram { ANSWER_DATA } else { REJECT_DATA };
        let data = params::private_data("reject", private_data, most)?;
        let Object { session, handle } = &self.object;
        session.call("reject", EndpointReject { endpoint: *handle, data })?;
        self.identity.log("rejected by this side");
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
        let identity = self.identity.clone();
        identity.log("disconnecting");
        Pending::start(&self.object.session, "disconnect", disconnect, move |done| {
            done.map(|_| identity.has_ended.store(true, Relaxed))
        })
    }

    /// Waits until the peer has disconnected. By then the queue pair is flushed, unless it was named by
    /// number, and its failed work [says why](crate::Error::is_disconnect). The peer's
    /// [`disconnect`](Self::disconnect) waits until this side calls that too, or drops the endpoint.
    pub fn wait_for_disconnect(&self, timeout: Duration) -> Result<()> {
        self.start_wait_for_disconnect()?.wait(timeout)
    }

    /// The overlapped form of [`wait_for_disconnect`](Self::wait_for_disconnect).
    pub fn start_wait_for_disconnect(&self) -> Result<Pending<()>> {
        let notify = EndpointDisconnectNotify { endpoint: self.handle() };
        self.start(("wait for a disconnect", None), notify, "disconnected", drop)
    }

    /// Waits, from any state, until the peer has disconnected or the endpoint has failed.
    pub(crate) fn start_wait_for_end(&self) -> Result<Pending<()>> {
        let notify = EndpointEndNotify { endpoint: self.handle() };
        self.start(("go on", Some("go on with")), notify, "disconnected", drop)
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

    pub(crate) fn pkey(&self) -> u16 {
        self.identity.info.lock().pkey
    }

    fn usable_addresses(&self) -> String {
        let devices = self.provider.devices().unwrap_or_default();
        let ports = devices.iter().flat_map(|it| (1..=it.port_count()).map(move |port| (it, port)));
        let gids = ports.flat_map(|(device, port)| device.gids(port).unwrap_or_default()).flatten();
        let mut addresses: Vec<_> = gids.map(|address| address.to_string()).collect();
        addresses.dedup();
        format!("it has {}", addresses.join(", "))
    }
}

fn resolve(
    session: &Session,
    endpoint: Handle,
    peer: SocketAddr,
    pkey: u16,
) -> Result<EndpointInfo> {
    let resolve = EndpointResolve { endpoint, peer: peer.into(), pkey, ..<_>::default() };
    session.call("resolve", resolve).map_err(|error| error.doing(format!("find a path to {peer}")))
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // It has nothing left to tell the peer, and no port that the program has chosen.
        if self.identity.has_ended.load(Relaxed) && !self.identity.is_bound.load(Relaxed) {
            self.object.destroy_later();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Endpoint");
        if let Ok(info) = self.identity.query() {
            fields.field("state", &EndpointState::from_code(info.state));
            fields.field("local", &SocketAddr::from(info.local));
            fields.field("peer", &SocketAddr::from(info.peer));
        }
        fields.finish()
    }
}
