//! The framework's `Network`, on UDP sockets that any user may open.

mod capture;
mod local;
mod receive;
mod sockets;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use winverbs_abi::Status;
use winverbs_driver::Driver;
use winverbs_framework::Passive;
use winverbs_framework::network::{
    self, Arrival, Flow, REMOTE_WINDOW_BYTES, Recipient, Route, Service, check_routable,
    on_interface,
};
use winverbs_roce::UDP_PORT;

use crate::OpenError;
use crate::host::{Embedded, passive};
use crate::settings::{self, Settings};
use crate::sys::{self, Poller, Sharing, Udp, Woken};
use capture::{Capture, Direction};
use receive::Receiver;
use sockets::{Lease, Purpose, Sockets};

const MAX_LOCAL_WINDOW_BYTES: usize = 4 << 20;

pub(crate) struct Network {
    instance: u8,
    /// Carries everything between this instance and others on the machine.
    slot: Udp,
    local_window_bytes: u32,
    sockets: Arc<Sockets>,
    poller: Arc<Poller>,
    own_addresses: RwLock<Vec<IpAddr>>,
    receiver: Mutex<Receiver>,
    is_streaming: AtomicBool,
    capture: Option<Capture>,
}

pub(crate) struct Socket {
    /// Absent for the instance's own socket.
    outside: Option<Lease>,
    interface: u32,
}

impl Network {
    /// A slot picked at `random` is unlikely to be one whose last owner still has peers.
    pub(crate) fn new(random: u64, settings: &Settings) -> Result<Self, OpenError> {
        let open_capture = |path: &std::path::Path| {
            Capture::open(path).map_err(|error| {
                let detail = format!("{} is {path:?}: {error}", settings::PCAP);
                OpenError::new(Status::CAPTURE_FAILED, detail)
            })
        };
        let capture = settings.capture.as_deref().map(open_capture).transpose()?;
        let (instance, slot) = take_slot(random)?;
        let poller = Arc::new(Poller::new().map_err(status_of)?);
        // Peers on this machine are granted the buffer that we are.
        let window = slot.receive_buffer_bytes().min(MAX_LOCAL_WINDOW_BYTES);
        Ok(Self {
            instance,
            slot,
            local_window_bytes: (window as u32).max(REMOTE_WINDOW_BYTES),
            sockets: Sockets::new(poller.clone()),
            poller,
            own_addresses: RwLock::default(),
            receiver: Mutex::default(),
            is_streaming: AtomicBool::new(false),
            capture,
        })
    }

    pub(crate) fn poller(&self) -> &Arc<Poller> {
        &self.poller
    }

    pub(crate) fn is_streaming(&self) -> bool {
        self.is_streaming.load(Relaxed)
    }

    pub(crate) fn wait(&self, watch_sockets: bool, timeout: Option<Duration>) -> Woken {
        let woken = self.poller.wait(watch_sockets.then_some(&self.slot), timeout);
        self.is_streaming.store(false, Relaxed);
        // If another thread is receiving, it finds them, or else the next wait returns at once.
        if let Some(mut receiver) = self.receiver.try_lock().filter(|_| woken.has_packets) {
            receiver.note_readable(self, woken.needs_survey);
        }
        woken
    }

    pub(crate) fn publish_interfaces(&self, driver: &Driver<Embedded>) -> Result<(), Status> {
        let all = sys::interfaces().map_err(status_of)?;
        *self.own_addresses.write() = all.iter().flat_map(|one| &one.addresses).copied().collect();
        let views: Vec<_> = all.iter().map(sys::Interface::view).collect();
        driver.set_interfaces(&passive(), &views)
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.read().contains(&address)
    }

    fn udp_of<'a>(&'a self, socket: &'a Socket) -> &'a Udp {
        socket.outside.as_ref().map_or(&self.slot, Lease::udp)
    }

    fn route_to_group(
        &self,
        interface: u32,
        source: IpAddr,
        group: IpAddr,
    ) -> Result<Route<Socket>, Status> {
        let lease = self.sockets.lease(Purpose::Announcer { interface, source });
        let lease = lease.map_err(status_of)?;
        sys::probe_group(interface, source, group).map_err(|_| Status::NETWORK_UNREACHABLE)?;
        let source_port = lease.udp().address().port();
        Ok(Route {
            socket: Socket { outside: Some(lease), interface },
            flow: Flow { source, destination: group, source_port, destination_port: UDP_PORT },
            window_bytes: REMOTE_WINDOW_BYTES,
            is_local: false,
        })
    }
}

fn take_slot(random: u64) -> Result<(u8, Udp), Status> {
    let bind = |ip| Udp::bind(SocketAddr::new(ip, UDP_PORT), Sharing::Exclusive);
    let count = local::SLOTS.len();
    for slot in local::SLOTS.cycle().skip(random as usize % count).take(count) {
        match bind(local::slot(slot)) {
            Ok(udp) if has_loopback() => return Ok((slot, udp)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) if error.kind() != ErrorKind::AddrNotAvailable => {
                return Err(status_of(error));
            }
            _ => return Err(Status::LOOPBACK_DOWN),
        }
    }
    let is_only_full = bind(local::UNUSED.into()).is_ok();
    Err(if is_only_full { Status::TOO_MANY_PROCESSES } else { Status::ROCE_PORT_IN_USE })
}

/// Binding alone proves nothing in a namespace that has no addresses at all.
fn has_loopback() -> bool {
    let anywhere = (std::net::Ipv4Addr::UNSPECIFIED, 0).into();
    let probe = probe_route(anywhere, (local::UNUSED, UDP_PORT).into());
    probe != Err(Status::NETWORK_UNREACHABLE)
}

/// Asks the routing table, without sending, and returns the source address that it would use.
fn probe_route(source: SocketAddr, peer: SocketAddr) -> Result<IpAddr, Status> {
    let probe = UdpSocket::bind(source).map_err(status_of)?;
    probe.connect(peer).map_err(|_| Status::NETWORK_UNREACHABLE)?;
    Ok(probe.local_addr().map_err(status_of)?.ip())
}

pub(crate) fn status_of(error: io::Error) -> Status {
    match error.kind() {
        ErrorKind::AddrInUse => Status::ADDRESS_ALREADY_EXISTS,
        ErrorKind::AddrNotAvailable => Status::INVALID_ADDRESS_COMPONENT,
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Status::PORT_UNREACHABLE,
        ErrorKind::HostUnreachable => Status::HOST_UNREACHABLE,
        ErrorKind::NetworkUnreachable | ErrorKind::NetworkDown => Status::NETWORK_UNREACHABLE,
        ErrorKind::PermissionDenied => Status::ACCESS_DENIED,
        _ if sys::is_exhaustion(&error) => Status::INSUFFICIENT_RESOURCES,
        _ => Status::UNEXPECTED_NETWORK_ERROR,
    }
}

impl network::Network for Network {
    type Socket = Socket;
    type Claim = (Lease, Option<Lease>);

    fn instance(&self) -> u8 {
        self.instance
    }

    fn source_for(&self, _: &Passive, peer: SocketAddr) -> Result<IpAddr, Status> {
        let anywhere = match peer.ip() {
            own if self.is_own(own) => return Ok(own),
            IpAddr::V4(_) => (std::net::Ipv4Addr::UNSPECIFIED, 0).into(),
            IpAddr::V6(_) => (std::net::Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let mut peer = peer;
        peer.set_port(UDP_PORT);
        probe_route(anywhere, peer)
    }

    fn route(
        &self,
        irql: &Passive,
        interface: u32,
        source: IpAddr,
        peer: IpAddr,
        recipient: Recipient,
    ) -> Result<Route<Socket>, Status> {
        let flow = |source, destination| Flow {
            source,
            destination,
            source_port: UDP_PORT,
            destination_port: UDP_PORT,
        };
        let is_local = self.is_own(peer);
        check_routable(source, peer, is_local)?;
        if peer.is_multicast() {
            return self.route_to_group(interface, source, peer);
        }
        if is_local {
            let destination = match recipient {
                Recipient::Instance(slot) => local::slot(slot),
                Recipient::Claimant(service) => local::mailbox(service),
            };
            let socket = Socket { outside: None, interface };
            let flow = flow(local::slot(self.instance), destination);
            return Ok(Route { socket, flow, window_bytes: self.local_window_bytes, is_local });
        }
        probe_route(on_interface(source, 0, interface), on_interface(peer, UDP_PORT, interface))?;
        let socket = self.open(irql, interface, source)?;
        Ok(Route { socket, flow: flow(source, peer), window_bytes: REMOTE_WINDOW_BYTES, is_local })
    }

    fn open(&self, _: &Passive, interface: u32, address: IpAddr) -> Result<Socket, Status> {
        let port = on_interface(address, UDP_PORT, interface);
        let lease = || self.sockets.lease(Purpose::Bound(port, Sharing::Exclusive));
        match (!address.is_loopback()).then(lease).transpose().map_err(status_of) {
            Err(Status::ADDRESS_ALREADY_EXISTS) => Err(Status::ROCE_PORT_IN_USE),
            outside => Ok(Socket { outside: outside?, interface }),
        }
    }

    fn join(
        &self,
        _: &Passive,
        interface: u32,
        address: IpAddr,
        group: IpAddr,
    ) -> Result<Socket, Status> {
        sys::probe_group(interface, address, group).map_err(|_| Status::NETWORK_UNREACHABLE)?;
        match self.sockets.lease(Purpose::Member { interface, address, group }).map_err(status_of) {
            Err(Status::ADDRESS_ALREADY_EXISTS) => Err(Status::ROCE_PORT_IN_USE),
            lease => Ok(Socket { outside: Some(lease?), interface }),
        }
    }

    fn claim(&self, _: &Passive, service: Service) -> Result<Self::Claim, Status> {
        let lease = |ip, sharing| {
            self.sockets.lease(Purpose::Bound(SocketAddr::new(ip, UDP_PORT), sharing))
        };
        let gate = || lease(local::gate(service), Sharing::Shared);
        let gate = (!service.address.is_unspecified()).then(gate).transpose().map_err(status_of)?;
        Ok((lease(local::mailbox(service), Sharing::Exclusive).map_err(status_of)?, gate))
    }

    #[inline]
    fn max_segments(&self, route: &Route<Socket>) -> usize {
        self.udp_of(&route.socket).max_segments()
    }

    #[inline]
    fn send(
        &self,
        _: &Passive,
        route: &Route<Socket>,
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        let to = on_interface(route.flow.destination, UDP_PORT, route.socket.interface);
        if let Some(capture) = &self.capture {
            capture.record(Direction::Sent, &route.flow, bytes, segment_bytes);
        }
        self.udp_of(&route.socket).send(to, bytes, segment_bytes).map_err(status_of)
    }

    #[inline]
    fn receive(&self, _: &Passive, deliver: &mut dyn FnMut(Arrival<'_>)) -> bool {
        self.receiver.lock().receive(self, &mut |arrival| {
            if let (Some(capture), Arrival::Datagrams { flow, bytes, segment_bytes }) =
                (&self.capture, &arrival)
                && flow.source != local::slot(self.instance)
            {
                capture.record(Direction::Received, flow, bytes, *segment_bytes);
            }
            deliver(arrival);
        })
    }
}

#[cfg(test)]
mod tests;
