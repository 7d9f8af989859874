//! The connection manager's own port spaces.

use alloc::vec::Vec;
use core::net::IpAddr;
use core::ops::RangeInclusive;

use winverbs_abi::Status;
use winverbs_framework::heap::{self, Map};
use winverbs_framework::network::{Network, Service};
use winverbs_framework::{Passive, Platform, Shared};

use super::ConnectionManager;

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// How often a picked port may turn out to be another instance's.
const PICKS: usize = 64;
/// Bounds the walk through a port's holders, which is made under a lock.
const MAX_HOLDERS: usize = 4096;

/// Who holds each port of each space in this instance.
pub(super) struct Ports {
    bound: Map<(u8, u16), Vec<Holder>>,
    next: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    address: IpAddr,
    /// Others may hold the same address, if they say so too.
    shares: bool,
}

pub(super) type Claim<P> = Shared<<<P as Platform>::Network as Network>::Claim>;

/// A port that an endpoint holds, until [`release`](Self::release).
pub(super) struct Binding<P: Platform> {
    pub(super) service: Service,
    shares: bool,
    /// Absent for the port of an outgoing connection, to which nothing is ever sent, and for one
    /// that is shared with an earlier holder.
    pub(super) claim: Option<Claim<P>>,
}

impl Holder {
    /// A wildcard of either family overlaps every address.
    fn overlaps(&self, address: IpAddr) -> bool {
        self.address == address || self.address.is_unspecified() || address.is_unspecified()
    }
}

impl Ports {
    pub(super) fn new(host: &impl Platform) -> Self {
        let next = EPHEMERAL.start() + (host.random() % EPHEMERAL.len() as u64) as u16;
        Self { bound: Map::new(host.random()), next }
    }

    /// Port 0 picks one. Also tells whether the port is now shared.
    fn reserve(&mut self, wanted: Service, shares: bool) -> Result<(Service, bool), Status> {
        let Service { space, address, port } = wanted;
        let port = if port == 0 { self.pick(space)? } else { port };
        let (service, holder) = (Service { port, ..wanted }, Holder { address, shares });
        let Some(bound) = self.bound.get_mut(&(space, port)) else {
            self.bound.insert((space, port), heap::filled(holder, 1)?)?;
            return Ok((service, false));
        };
        let mut rivals = bound.iter().filter(|other| other.overlaps(address));
        let is_shared = rivals.clone().next().is_some();
        if rivals.any(|other| !(shares && other.shares)) {
            return Err(Status::ADDRESS_ALREADY_EXISTS);
        }
        if bound.len() >= MAX_HOLDERS {
            return Err(Status::OBJECT_LIMIT);
        }
        heap::push(bound, holder).map(|()| (service, is_shared))
    }

    fn pick(&mut self, space: u8) -> Result<u16, Status> {
        let mut in_turn = (self.next..=*EPHEMERAL.end()).chain(*EPHEMERAL.start()..self.next);
        let port = in_turn.find(|port| !self.bound.contains(&(space, *port)));
        let port = port.ok_or(Status::TOO_MANY_ADDRESSES)?;
        self.next = port + 1;
        Ok(port)
    }

    fn release(&mut self, Service { space, address, port }: Service) {
        let Some(bound) = self.bound.get_mut(&(space, port)) else { return };
        if let Some(index) = bound.iter().position(|holder| holder.address == address) {
            #[expect(clippy::disallowed_methods, reason = "it was just found there")]
            bound.swap_remove(index);
        }
        if bound.is_empty() {
            self.bound.remove(&(space, port));
        }
    }

    /// A listener has its address to itself.
    pub(super) fn stop_sharing(&mut self, service: Service) -> Result<(), Status> {
        let bound = self.bound.get_mut(&(service.space, service.port));
        let mut holders = bound.into_iter().flatten().filter(|one| one.overlaps(service.address));
        match (holders.next(), holders.next()) {
            (Some(own), None) => {
                own.shares = false;
                Ok(())
            }
            _ => Err(Status::ADDRESS_ALREADY_EXISTS),
        }
    }
}

pub(super) fn claim_service<P: Platform>(
    irql: &Passive,
    manager: &ConnectionManager<P>,
    service: Service,
) -> Result<Claim<P>, Status> {
    heap::share(manager.host.network().claim(irql, service)?)
}

impl<P: Platform> Binding<P> {
    pub(super) fn for_outgoing(
        manager: &ConnectionManager<P>,
        space: u8,
        address: IpAddr,
    ) -> Result<Self, Status> {
        let wanted = Service { space, address, port: 0 };
        let (service, _) = manager.connections.lock().ports.reserve(wanted, false)?;
        Ok(Self { service, shares: false, claim: None })
    }

    /// For a port that is already ours against the other instances.
    pub(super) fn with_claim(
        manager: &ConnectionManager<P>,
        service: Service,
        claim: <P::Network as Network>::Claim,
    ) -> Result<Self, Status> {
        let claim = Some(heap::share(claim)?);
        manager.connections.lock().ports.reserve(service, false)?;
        Ok(Self { service, shares: false, claim })
    }

    /// Takes a port against this instance and all others on the machine.
    pub(super) fn claim(
        irql: &Passive,
        manager: &ConnectionManager<P>,
        wanted: Service,
        shares: bool,
    ) -> Result<Self, Status> {
        for _ in 0..PICKS {
            let (service, is_shared) = manager.connections.lock().ports.reserve(wanted, shares)?;
            let claim = (!is_shared).then(|| claim_service(irql, manager, service)).transpose();
            if claim.is_err() {
                manager.connections.lock().ports.release(service);
            }
            match claim {
                Err(Status::ADDRESS_ALREADY_EXISTS) if wanted.port == 0 => {}
                claim => return Ok(Self { service, shares, claim: claim? }),
            }
        }
        Err(Status::TOO_MANY_ADDRESSES)
    }

    /// The service, if this must still claim it before it can listen.
    pub(super) fn unclaimed(&self) -> Option<Service> {
        (self.shares && self.claim.is_none()).then_some(self.service)
    }

    pub(super) fn release(self, manager: &ConnectionManager<P>) {
        drop(self.claim);
        manager.connections.lock().ports.release(self.service);
    }
}
