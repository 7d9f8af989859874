//! Making a stream's connection. The dispatcher takes the steps, so they need no call of the program's.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};

use winverbs_locks::Mutex;
use winverbs_stream::Config;
use winverbs_stream::wire::Offer;

use super::connection::{Connection, LINGER};
use super::queues::Queues;
use super::waiting::{Sleeper, Waiter, Waiters};
use crate::cm::endpoint::{Handshake, Step};
use crate::host::dispatcher::Reactor;
use crate::host::pending::Wakers;
use crate::{ConnectParams, Endpoint, Error, ErrorKind, Result};

/// Either side of a handshake.
pub(super) struct Opening {
    handshake: Handshake,
    endpoint: Endpoint,
    queues: Queues,
    /// A server knows it from the start.
    theirs: Option<Offer>,
}

pub(super) enum Progress {
    Waiting(Box<Opening>),
    Open(Arc<Connection>),
}

fn offer_in(private_data: &[u8]) -> Result<Offer> {
    let refusal = || {
        Error::new(
            ErrorKind::Refused,
            "open a stream",
            "the peer is no stream listener: it does not speak rsockets",
        )
    };
    Offer::parse(private_data).ok_or_else(refusal)
}

impl Opening {
    pub(super) fn accept(
        endpoint: Endpoint,
        config: Config,
        reactor: &Arc<impl Reactor + 'static>,
    ) -> Result<Box<Self>> {
        let theirs = offer_in(&endpoint.peer()?.private_data)?;
        Self::start(endpoint, config, Some(theirs), reactor)
    }

    fn start(
        endpoint: Endpoint,
        config: Config,
        theirs: Option<Offer>,
        reactor: &Arc<impl Reactor + 'static>,
    ) -> Result<Box<Self>> {
        let queues = Queues::new(&endpoint, config)?;
        let (offer, qp) = (queues.offer().encode(), (&queues.qp).into());
        let params =
            ConnectParams::new().private_data(&offer).responder_resources(0).initiator_depth(0);
        let handshake = match theirs {
            None => Handshake::request(&endpoint, endpoint.request_parameters(qp, &params)?)?,
            Some(_) => Handshake::accept(&endpoint, endpoint.accept_parameters(qp, &params)?)?,
        };
        Ok(Box::new(Self { handshake: handshake.reporting_to(reactor), endpoint, queues, theirs }))
    }

    pub(super) fn poll(
        mut self: Box<Self>,
        reactor: &Arc<impl Reactor + 'static>,
    ) -> Result<Progress> {
        let reply = match self.handshake.poll(&self.endpoint, reactor)? {
            Step::Waiting(next) => {
                self.handshake = next;
                return Ok(Progress::Waiting(self));
            }
            Step::Replied(peer) | Step::Established(Some(peer)) => peer.private_data,
            Step::Established(None) => Vec::new(),
        };
        let theirs = self.theirs.map_or_else(|| offer_in(&reply), Ok)?;
        Connection::new(self.endpoint, self.queues, &theirs).map(Progress::Open)
    }
}

/// A client's attempt. Dropping it gives up, or closes the stream if nobody has taken that.
pub struct Connecting(Arc<Inner>);

struct Inner {
    /// `None` once the result has been taken.
    state: Mutex<Option<Result<Progress>>>,
    waiters: Arc<Waiters>,
    wakers: Arc<Wakers>,
    address: SocketAddr,
}

impl Connecting {
    /// The endpoint may be bound.
    pub fn start(endpoint: Endpoint, mut peer: SocketAddr, config: Config) -> Result<Self> {
        // As with TCP, so that a client can be given the address of a wildcard listener.
        match peer {
            _ if !peer.ip().is_unspecified() => {}
            SocketAddr::V4(_) => peer.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => peer.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        endpoint.resolve(peer)?;
        let address = endpoint.local_address()?;
        endpoint.session().dispatcher.start("connect")?;
        let inner = Arc::new_cyclic(|this: &Weak<Inner>| Inner {
            state: Mutex::new(None),
            waiters: Waiters::new(endpoint.provider(), this.clone()),
            wakers: Arc::default(),
            address,
        });
        let mut state = inner.state.lock();
        *state = Some(Ok(Progress::Waiting(Opening::start(endpoint, config, None, &inner)?)));
        drop(state);
        Ok(Self(inner))
    }

    /// The address that it connects from.
    pub fn local_address(&self) -> SocketAddr {
        self.0.address
    }

    /// The result, once. `None` if there is none yet.
    pub fn take(&self, waiter: Waiter<'_>) -> Option<io::Result<Arc<Connection>>> {
        self.0.waiters.add(waiter);
        match self.0.state.lock().take_if(|state| !matches!(state, Ok(Progress::Waiting(_))))? {
            Ok(Progress::Open(connection)) => Some(Ok(connection)),
            Ok(Progress::Waiting(_)) => None,
            Err(error) => Some(Err(error.into())),
        }
    }

    pub(super) async fn finish(self) -> io::Result<Arc<Connection>> {
        self.0.wakers.until(|| self.take(Waiter::Nobody)).await
    }

    /// The thread waits no longer.
    pub fn forget(&self, thread: &Arc<dyn Sleeper>) {
        self.0.waiters.remove(thread);
    }
}

impl Reactor for Inner {
    fn react(self: Arc<Self>) {
        let mut state = self.state.lock();
        *state = match state.take() {
            Some(Ok(Progress::Waiting(opening))) => Some(opening.poll(&self)),
            other => other,
        };
        if !matches!(*state, Some(Ok(Progress::Waiting(_)))) {
            drop(state);
            self.waiters.wake_threads();
            self.wakers.clone().react();
        }
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        let state = self.0.state.lock().take();
        if let Some(Ok(Progress::Open(connection))) = state {
            connection.close_in_background(LINGER);
        }
        self.0.waiters.wake_threads();
    }
}
