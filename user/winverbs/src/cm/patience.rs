//! Asking again when a peer that we are connected to has no listener on that port.
//!
//! Programs such as perftest meet over one connection, and then listen on its port again while the
//! client already connects. On a card the client is slow enough to lose that race.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use winverbs_abi::ConnectParameters;

use super::machine::{Id, Live, Phase};
use crate::{Endpoint, Error, Rejection, Result};

/// With a pause of 100 ms before each.
pub(super) const RETRIES: u8 = 20;

/// How many of a provider's ids are connected to each address and port.
#[derive(Default)]
pub(crate) struct Peers(Arc<Mutex<foldhash::HashMap<SocketAddr, usize>>>);

/// Counts among the [`Peers`] until it is dropped.
pub(super) struct Presence(Peers, SocketAddr);

impl Presence {
    pub(super) fn of(endpoint: &Endpoint) -> Result<Self> {
        let (peers, peer) = (Peers(endpoint.session().peers.0.clone()), endpoint.peer_address()?);
        *peers.0.lock().entry(peer).or_default() += 1;
        Ok(Self(peers, peer))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(others @ 1..) = counts.remove(&self.1).map(|count| count - 1) {
            counts.insert(self.1, others);
        }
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
        if reason != Some(Rejection::NO_LISTENER) || live.retries == 0 {
            return Err(refusal);
        }
        let (local, peer) = (live.endpoint.local_address()?, live.endpoint.peer_address()?);
        if !live.endpoint.session().peers.0.lock().contains_key(&peer) {
            return Err(refusal);
        }
        // The old one goes first, and frees the port.
        (live.endpoint, live.end) = (live.endpoint.another()?, None);
        live.endpoint
            .bind(local)
            .and_then(|()| live.endpoint.resolve(peer))
            .map_err(|_| refusal)?;
        (live.retries, parameters.endpoint) = (live.retries - 1, live.endpoint.handle());
        let end = live.endpoint.session().dispatcher.bell(Arc::downgrade(self)).ring_later();
        Ok(Phase::Pausing(end, parameters))
    }
}
