//! What all queue pairs to one peer share, since they share its socket buffer or ring, and the path.

use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use winverbs_abi::Status;
use winverbs_framework::heap::{self, Map};
use winverbs_framework::network::{Flow, Network, Route};
use winverbs_framework::{Lock, Platform, Shared};
use winverbs_roce::Mtu;

use super::pacing::Pacer;
use super::window::SendWindow;
use crate::device::Socket;

pub(crate) struct Destination<P: Platform> {
    pub(crate) route: Route<Socket<P>>,
    /// For unreliable packets, which the window does not count.
    pub(crate) pacer: Lock<P, Pacer>,
    pub(crate) window: SendWindow<P>,
    is_gone: AtomicBool,
}

impl<P: Platform> Destination<P> {
    /// The peer was a process on this machine, and has ended.
    #[inline(always)]
    pub(crate) fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }

    /// Whoever has the address of a peer that has ended is not that peer.
    #[inline(always)]
    pub(crate) fn is_source_of(&self, flow: &Flow) -> bool {
        (flow.source, flow.destination) == (self.route.flow.destination, self.route.flow.source)
            && !self.is_gone()
    }
}

struct Entry<P: Platform> {
    destination: Shared<Destination<P>>,
    leases: usize,
}

struct Table<P: Platform> {
    current: Map<Flow, Entry<P>>,
    /// Those of processes whose slots have new owners, until their departures are reported.
    replaced: Vec<Shared<Destination<P>>>,
}

pub(crate) struct Destinations<P: Platform>(Shared<Lock<P, Table<P>>>);

/// Keeps a destination in the table, and so its socket open.
pub(crate) struct Lease<P: Platform> {
    destination: Shared<Destination<P>>,
    table: Destinations<P>,
}

/// A peer's packets need not come from the port that ours go to.
fn key_of(flow: &Flow) -> Flow {
    Flow { source_port: 0, destination_port: 0, ..*flow }
}

impl<P: Platform> Destinations<P> {
    pub(crate) fn new(host: &P) -> Result<Self, Status> {
        heap::share(Lock::new(Table { current: Map::new(host.random()), replaced: Vec::new() }))
            .map(Self)
    }

    pub(crate) fn lease(
        &self,
        network: &P::Network,
        route: Route<Socket<P>>,
        mtu: Mtu,
    ) -> Result<Lease<P>, Status> {
        let (flow, Table { current: table, replaced }) = (key_of(&route.flow), &mut *self.0.lock());
        let known = table.get(&flow).map(|entry| &entry.destination);
        let has_ended = |old: &&Shared<Destination<P>>| {
            network.is_alive(&route)
                && network.is_watched(&old.route)
                && !network.is_alive(&old.route)
        };
        let ended = known.filter(has_ended);
        if ended.is_some() || known.is_none_or(|old| old.route.flow != route.flow) {
            ended.into_iter().try_for_each(|old| heap::push(replaced, old.clone()))?;
            let destination = heap::share(Destination {
                pacer: Lock::new(Pacer::new(route.window)),
                window: SendWindow::new(route.window, route.is_local, mtu)?,
                is_gone: AtomicBool::new(false),
                route,
            })?;
            table.insert(flow, Entry { destination, leases: 0 })?;
        }
        let entry = table.get_mut(&flow).ok_or(Status::INTERNAL_ERROR)?;
        entry.leases += 1;
        Ok(Lease { destination: entry.destination.clone(), table: Self(self.0.clone()) })
    }

    pub(crate) fn get(&self, flow: &Flow) -> Option<Shared<Destination<P>>> {
        self.0.read().current.get(&key_of(flow)).map(|entry| entry.destination.clone())
    }

    /// A process that takes the dead one's place gets a new destination.
    pub(crate) fn handle_closed_port(&self, network: &P::Network, flow: &Flow) {
        let (key, Table { current: table, replaced }) = (key_of(flow), &mut *self.0.lock());
        for old in replaced.extract_if(.., |old| old.route.flow == *flow) {
            old.is_gone.store(true, Relaxed);
        }
        let is_closed =
            |route: &Route<_>| route.is_local && route.flow == *flow && !network.is_alive(route);
        if table.get(&key).is_some_and(|entry| is_closed(&entry.destination.route))
            && let Some(entry) = table.remove(&key)
        {
            entry.destination.is_gone.store(true, Relaxed);
        }
    }
}

impl<P: Platform> Deref for Lease<P> {
    type Target = Shared<Destination<P>>;

    fn deref(&self) -> &Self::Target {
        &self.destination
    }
}

impl<P: Platform> Drop for Lease<P> {
    fn drop(&mut self) {
        let (flow, table) = (&key_of(&self.route.flow), &mut self.table.0.lock().current);
        let ours = |entry: &&mut Entry<P>| Shared::ptr_eq(&entry.destination, &self.destination);
        if let Some(entry) = table.get_mut(flow).filter(ours) {
            entry.leases -= 1;
            if entry.leases == 0 {
                table.remove(flow);
            }
        }
    }
}
