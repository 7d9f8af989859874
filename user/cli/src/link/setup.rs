//! Making a connection.

use std::net::SocketAddr;
use std::time::Duration;

use winverbs::{
    CompletionQueue, ConnectParams, Endpoint, ErrorKind, ProtectionDomain, Provider, QpConfig,
    QueuePair, Rejection,
};

use super::{INLINE_BYTES, Link};
use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::greeting::{self, Service};
use crate::interrupt;

/// A machine that is there answers a request in far less, even if it must be sent again.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(8);

/// One connection's objects.
pub(crate) struct Queues {
    pub(crate) qp: QueuePair,
    pub(crate) endpoint: Endpoint,
    pub(super) cq: CompletionQueue,
}

impl Queues {
    /// With room for `depth` sends and as many receives.
    pub(crate) fn new(endpoint: Endpoint, depth: usize) -> Result<Self> {
        let device = endpoint.device()?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(2 * depth.next_power_of_two())?);
        let config = QpConfig::new(&cq).send_depth(depth).receive_depth(depth);
        let qp = endpoint.create_qp(&pd, &config.max_inline(INLINE_BYTES))?;
        Ok(Self { qp, endpoint, cq })
    }

    pub(crate) fn pd(&self) -> &ProtectionDomain {
        self.qp.pd()
    }

    /// Accepts the request that the endpoint came with.
    pub(crate) fn accept(self, service: Service, terms: &[u8]) -> Result<Link> {
        let greeting = service.greeting(terms);
        let params = params(&greeting);
        interrupt::within(ANSWER_TIME, self.endpoint.start_accept(&self.qp, &params)?)??;
        Link::new(self)
    }

    /// Also returns the server's terms.
    pub(crate) fn connect(self, service: Service, terms: &[u8]) -> Result<(Link, Vec<u8>)> {
        let (peer, greeting) = (self.endpoint.peer_address()?, service.greeting(terms));
        let params = params(&greeting);
        let reply =
            interrupt::within(ANSWER_TIME, self.endpoint.start_request(&self.qp, &params)?)?
                .map_err(|error| explain(error, peer, service))?;
        let Some(terms) = service.terms(&reply.private_data) else {
            let message = format!("{peer} is not `{}`, but another program", service.server());
            return Err(Failure::new(Kind::Protocol, message).hint("check the port"));
        };
        interrupt::within(ANSWER_TIME, self.endpoint.start_accept(&self.qp, &params)?)??;
        Ok((Link::new(self)?, terms.0.to_vec()))
    }
}

/// As many reads at once as a long path needs. A card that takes fewer gets fewer.
fn params(greeting: &[u8]) -> ConnectParams<'_> {
    const READS: u8 = 128;
    ConnectParams::new().private_data(greeting).initiator_depth(READS).responder_resources(READS)
}

/// Gives `connect` new queues for each address of the peer, until it succeeds.
pub(crate) fn dial<T>(
    provider: &Provider,
    peer: &Address,
    depth: usize,
    mut connect: impl FnMut(Queues) -> Result<T>,
) -> Result<T> {
    peer.try_each(provider, |address| {
        let endpoint = provider.resolve(address).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => Failure::new(Kind::Address, error.to_string())
                .hint("give one machine's address; a link-local one needs %INTERFACE"),
            _ => Failure::from(error).hint("check the address, and this machine's routes"),
        })?;
        connect(Queues::new(endpoint, depth)?)
    })
}

fn explain(error: winverbs::Error, peer: SocketAddr, service: Service) -> Failure {
    let rejection = error.rejection();
    if let Some(reason) = rejection.and_then(|one| greeting::reason(one.private_data())) {
        return Failure::new(Kind::Rejected, format!("{peer} rejected the connection: {reason}"));
    }
    let server = service.server();
    match error.kind() {
        ErrorKind::Refused
            if rejection.is_none_or(|one| one.reason() == Rejection::NO_LISTENER) =>
        {
            Failure::new(Kind::NoListener, error.to_string())
                .hint(format!("start `{server}` there first, and check the port"))
        }
        ErrorKind::Refused => {
            Failure::from(error).hint(format!("check that `{server}` has that port"))
        }
        ErrorKind::Unreachable => Failure::from(error).hint("check the address"),
        ErrorKind::TimedOut => {
            Failure::new(Kind::Unreachable, format!("{peer} does not answer: {error}"))
                .hint("check the address, and that firewalls pass UDP port 4791 both ways")
        }
        ErrorKind::AddressInUse => {
            Failure::from(error).hint("wait for that process to end, or stop it")
        }
        _ => error.into(),
    }
}
