//! The framework's `Network`. Loopback never leaves the driver; all else is UDP on port 4791.

mod inbox;
pub(crate) mod interfaces;
mod irp;
mod multicast;
mod sockets;
mod udp;

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use winverbs_abi::Status;
use winverbs_framework::network::{
    self, Arrival, Flow, REMOTE_WINDOW_BYTES, Recipient, Route, Service, check_routable,
    on_interface,
};
use winverbs_framework::{Passive, Shared};
use winverbs_roce::UDP_PORT;

use crate::deferred_delete::DeferredDelete;
use crate::engine::EngineWakeup;
use crate::host::Lock;
use inbox::Inbox;
use sockets::Lease;
pub(crate) use sockets::Sockets;

const LOOPBACK_WINDOW_BYTES: u32 = inbox::BYTES as u32 / 2;
const MAX_SEGMENTS: usize = 64;

pub(crate) struct Network {
    inbox: Shared<Inbox>,
    deferred: Shared<DeferredDelete>,
    own_addresses: Lock<Vec<IpAddr>>,
}

pub(crate) struct Socket {
    /// Absent on loopback.
    source: Option<Lease>,
    /// The other end, if that is this machine too, so that someone is there to answer.
    _peer: Option<Lease>,
    interface: u32,
}

impl Network {
    pub(crate) fn new(
        deferred: &Shared<DeferredDelete>,
        wakeup: &Shared<EngineWakeup>,
    ) -> Result<Self, Status> {
        let own_addresses = Lock::new(Vec::new());
        Ok(Self { inbox: Inbox::new(wakeup)?, deferred: deferred.clone(), own_addresses })
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.read().contains(&address)
    }

    fn lease(&self, irql: &Passive, interface: u32, address: IpAddr) -> Result<Lease, Status> {
        Lease::new(irql, &self.deferred, &self.inbox, on_interface(address, UDP_PORT, interface))
    }
}

impl network::Network for Network {
    type Socket = Socket;
    /// The driver's own table of ports is the machine's.
    type Claim = ();

    fn instance(&self) -> u8 {
        0
    }

    fn source_for(&self, irql: &Passive, peer: SocketAddr) -> Result<IpAddr, Status> {
        if self.is_own(peer.ip()) {
            Ok(peer.ip())
        } else {
            interfaces::best_source(irql, None, peer)
        }
    }

    fn route(
        &self,
        irql: &Passive,
        interface: u32,
        source: IpAddr,
        peer: IpAddr,
        _: Recipient,
    ) -> Result<Route<Socket>, Status> {
        let is_own = self.is_own(peer);
        check_routable(source, peer, is_own)?;
        let flow =
            Flow { source, destination: peer, source_port: UDP_PORT, destination_port: UDP_PORT };
        if source.is_loopback() || peer.is_loopback() {
            let socket = Socket { source: None, _peer: None, interface };
            let is_local = !peer.is_multicast();
            return Ok(Route { socket, flow, window_bytes: LOOPBACK_WINDOW_BYTES, is_local });
        }
        if !is_own && !peer.is_multicast() {
            let from = (interface, on_interface(source, UDP_PORT, interface));
            interfaces::best_source(irql, Some(from), on_interface(peer, UDP_PORT, interface))?;
        }
        let source = self.lease(irql, interface, source)?;
        if peer.is_multicast() {
            // SAFETY: the lease keeps the socket open.
            unsafe { source.udp().prepare_to_multicast(irql, interface) }?;
        }
        let socket = Socket {
            source: Some(source),
            _peer: is_own.then(|| self.lease(irql, interface, peer)).transpose()?,
            interface,
        };
        Ok(Route { socket, flow, window_bytes: REMOTE_WINDOW_BYTES, is_local: false })
    }

    fn open(&self, irql: &Passive, interface: u32, address: IpAddr) -> Result<Socket, Status> {
        let source = (!address.is_loopback()).then(|| self.lease(irql, interface, address));
        Ok(Socket { source: source.transpose()?, _peer: None, interface })
    }

    fn join(
        &self,
        irql: &Passive,
        interface: u32,
        address: IpAddr,
        group: IpAddr,
    ) -> Result<Socket, Status> {
        let socket = self.open(irql, interface, address)?;
        let source = socket.source.map(|lease| lease.join(irql, (group, interface))).transpose()?;
        Ok(Socket { source, ..socket })
    }

    fn claim(&self, _: &Passive, _: Service) -> Result<(), Status> {
        Ok(())
    }

    fn max_segments(&self, _: &Route<Socket>) -> usize {
        MAX_SEGMENTS
    }

    fn send(
        &self,
        _: &Passive,
        route: &Route<Socket>,
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        match &route.socket.source {
            Some(lease) => {
                let to = on_interface(route.flow.destination, UDP_PORT, route.socket.interface);
                udp::Udp::send(lease.udp(), to, bytes, segment_bytes)
            }
            None => self.inbox.add(route.flow, segment_bytes, bytes.len(), [bytes].into_iter()),
        }
    }

    fn receive(&self, _: &Passive, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        self.inbox.drain(deliver)
    }
}
