//! What a connect and a lookup share: the way to the peer, and a new attempt on it.

use core::net::SocketAddr;

use winverbs_abi::Status;
use winverbs_framework::network::{Network, Recipient, Route, Service};
use winverbs_framework::{Passive, Platform, Shared, Timer, heap};
use winverbs_roce::cm::Connection;

use super::ConnectionManager;
use super::{Attempt, Endpoint, Inner, Stage};
use crate::device::Socket;
use crate::device::adapter::Adapter;

pub(super) struct Path<P: Platform> {
    pub(super) adapter: Shared<Adapter<P>>,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) pkey: u16,
    space: u8,
}

impl<P: Platform> Path<P> {
    pub(super) fn route(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
    ) -> Result<Shared<Route<Socket<P>>>, Status> {
        let (address, port) = (self.peer.ip(), self.peer.port());
        let recipient = Recipient::Claimant(Service { space: self.space, address, port });
        let network = manager.host.network();
        heap::share(network.route(
            irql,
            self.adapter.interface,
            self.local.ip(),
            address,
            recipient,
        )?)
    }
}

impl<P: Platform> Inner<P> {
    /// The path of a resolved endpoint in this port space.
    pub(super) fn path(&self, space: u8) -> Result<Path<P>, Status> {
        let is_ready = matches!(self.stage, Stage::Resolved) && self.space == space;
        let adapter = self.adapter.clone().filter(|_| is_ready).ok_or(self.refusal())?;
        Ok(Path { adapter, local: self.local, peer: self.peer, pkey: self.pkey, space })
    }

    /// Takes the timer, unless the endpoint has moved on since its path was read.
    pub(super) fn begin_attempt(
        &mut self,
        timer: &mut Option<Timer>,
        route: Shared<Route<Socket<P>>>,
        connection: Connection,
    ) -> Result<(), Status> {
        if self.is_destroyed {
            return Err(Status::CANCELLED);
        }
        let timer = timer.take_if(|_| matches!(self.stage, Stage::Resolved));
        let timer = timer.ok_or(self.refusal())?;
        self.reach = route.reach;
        self.stage = Stage::Active(Attempt {
            timer,
            keep_alive: None,
            connection,
            route,
            peer_key: None,
            listener_claim: None,
            has_tried_wildcard: false,
        });
        Ok(())
    }
}

impl<P: Platform> Endpoint<P> {
    /// Lends `start` a communication identifier and a timer, and frees both if it leaves the timer.
    pub(super) fn with_new_id(
        manager: &ConnectionManager<P>,
        endpoint: &Shared<Self>,
        start: impl FnOnce(u32, &mut Option<Timer>) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let (id, timer) = manager.connections.lock().enrol(manager, endpoint)?;
        let mut timer = Some(timer);
        let result = start(id, &mut timer);
        if let Some(mut unused) = timer {
            manager.timers.destroy(&mut unused);
            manager.connections.lock().retire(manager.host.now(), id, None);
        }
        result
    }
}
