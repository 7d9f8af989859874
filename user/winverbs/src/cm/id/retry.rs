//! Asking again when the peer has no listener yet.
//!
//! Servers such as perftest's and qperf's tell their client to connect, and only then listen. On a
//! card the client is slow enough to lose that race.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use winverbs_abi::ConnectParameters;

use super::CmRef;
use super::machine::{Id, Live, Phase};
use crate::host::dispatcher::RETRY_PAUSE;
use crate::{Endpoint, Error, Provider, Rejection, Result};

/// For a peer that is connected on the same port, and so has listened there before.
const WITH_A_KNOWN_PEER: Duration = Duration::from_secs(2);

/// How long a connect may ask again, and how long it has.
#[derive(Default)]
pub(super) struct ConnectRetry {
    allowed: Duration,
    waited: Duration,
}

/// Counts an id among its provider's connections to a peer, until it is dropped.
pub(super) struct Connected(Provider, SocketAddr);

impl Connected {
    pub(super) fn count(endpoint: &Endpoint) -> Result<Self> {
        let (provider, peer) = (endpoint.provider().clone(), endpoint.peer_address()?);
        *provider.connected.lock().entry(peer).or_default() += 1;
        Ok(Self(provider, peer))
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        let mut counts = self.0.connected.lock();
        if let Some(others @ 1..) = counts.remove(&self.1).map(|count| count - 1) {
            counts.insert(self.1, others);
        }
    }
}

impl CmRef {
    /// Has its connect ask again for this long, every 100 ms, while nothing listens. The default
    /// is zero, or 2 s while another id of the provider is connected to that address and port.
    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        self.with("set how long the id retries", |live| {
            live.retry.allowed = patience;
            Ok(())
        })
    }
}

impl Id {
    /// Gives the id a new endpoint in place of the refused one, or else returns the refusal.
    pub(super) fn pause_or_fail(
        self: &Arc<Self>,
        live: &mut Live,
        mut parameters: Box<ConnectParameters>,
        refusal: Error,
    ) -> Result<Phase> {
        let reason = refusal.rejection().map(Rejection::reason);
        if reason != Some(Rejection::NO_LISTENER) {
            return Err(refusal);
        }
        let (local, peer) = (live.endpoint.local_address()?, live.endpoint.peer_address()?);
        let is_known = live.endpoint.provider().connected.lock().contains_key(&peer);
        if live.retry.waited >= live.retry.allowed
            && (live.retry.waited >= WITH_A_KNOWN_PEER || !is_known)
        {
            return Err(refusal);
        }
        // The old one goes first, and frees the port.
        (live.endpoint, live.end) = (live.endpoint.another()?, None);
        live.endpoint
            .bind(local)
            .and_then(|()| live.endpoint.resolve(peer))
            .map_err(|_| refusal)?;
        (live.retry.waited, parameters.endpoint) =
            (live.retry.waited + RETRY_PAUSE, live.endpoint.handle());
        let end = live.endpoint.session().dispatcher.trigger(Arc::downgrade(self)).fire_later();
        Ok(Phase::Pausing(end, parameters))
    }
}
