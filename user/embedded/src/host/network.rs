//! The framework's `Network`, on UDP sockets that any user may open, and on shared memory.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use winverbs_abi::Status;
use winverbs_driver::Driver;
use winverbs_framework::Passive;
use winverbs_framework::network::{
    self, Arrival, FinalMessage, Flow, MAX_BATCH_BYTES, REMOTE_WINDOW, Recipient, RingWriter,
    Route, Service, Window, check_routable, on_interface,
};
use winverbs_roce::UDP_PORT;

use super::settings::{self, Settings};
use super::{Embedded, OpenError, passive};
use crate::link::capture::{Capture, Direction};
use crate::link::faults::{Injector, Plan};
use crate::link::shm::{OutboundRing, ring};
use crate::link::sockets::{Lease, Purpose, Sockets};
use crate::link::udp::{UdpLink, probe_route};
use crate::progress::control::ControlThread;
use crate::progress::receive::{Receiver, Sources};
use crate::relay::{AddressShare, DisconnectOnExit, OutsideAddresses};
use crate::rendezvous::{
    InboundStreams, OutboundStreams, PeerEvents, StreamWait, addresses, slot, status_query,
};
use crate::sys::{self, AcceptsMemory, Poller, Sharing, Udp, Woken, status_of};

const MAX_LOCAL_WINDOW_BYTES: usize = 4 << 20;

pub(crate) struct Network {
    /// Present if this instance uses shared memory. It is dropped before the slot that it names.
    accepts_memory: Option<AcceptsMemory>,
    control: ControlThread,
    pub(super) sources: Sources,
    local_window: Window,
    own_addresses: RwLock<Vec<IpAddr>>,
    receiver: Mutex<Receiver>,
    faults: Injector,
}

pub(crate) struct Socket {
    link: Link,
    interface: u32,
}

enum Link {
    Slot,
    Memory(Arc<OutboundRing>),
    Outside(AddressShare),
    Group(Lease),
}

impl Network {
    pub(crate) fn new(random: u64, settings: &Settings) -> Result<Self, OpenError> {
        let capture = settings.capture.as_deref().map(open_capture).transpose()?;
        let slot::Slot { number: instance, socket: slot, listener } = slot::take(random)?;
        let poller = Arc::new(Poller::new().map_err(status_of)?);
        let (sockets, events) = (Sockets::new(poller.clone()), PeerEvents::new(poller.clone()));
        // Peers on this machine are granted the buffer that we are.
        let window = slot.receive_buffer_bytes().min(MAX_LOCAL_WINDOW_BYTES);
        let shares_memory = settings.shares_memory && listener.is_some();
        let wait = Arc::new(StreamWait::new().map_err(status_of)?);
        let control = ControlThread {
            inbound: Mutex::new(Some(InboundStreams::new(instance, listener))),
            outbound: Mutex::new(OutboundStreams::new(instance, events.clone(), wait.clone())),
            outside: Arc::new(Mutex::new(OutsideAddresses::new(sockets.clone(), wait.clone()))),
            wait: wait.clone(),
        };
        let udp = UdpLink { instance, slot, sockets, capture };
        Ok(Self {
            accepts_memory: shares_memory.then(|| AcceptsMemory::announce(instance).ok()).flatten(),
            control,
            sources: Sources { udp, poller, events, control_wait: wait },
            local_window: Window::of_socket((window as u32).max(REMOTE_WINDOW.bytes)),
            own_addresses: RwLock::default(),
            receiver: Mutex::default(),
            faults: Injector::new(settings.faults),
        })
    }

    pub(crate) fn poller(&self) -> &Arc<Poller> {
        &self.sources.poller
    }

    /// The body of the control thread. `status` describes this instance to its own user.
    pub(crate) fn serve_control(&self, is_stopping: &AtomicBool, status: &dyn Fn() -> Vec<u8>) {
        self.control.run(&self.sources.events, is_stopping, status);
    }

    /// Ends the current or the next wait of each of the instance's threads.
    pub(crate) fn interrupt(&self) {
        self.sources.poller.interrupt();
        self.control.wait.interrupt();
    }

    pub(crate) fn ask_others(&self) -> Vec<status_query::Answer> {
        status_query::ask_all(self.sources.udp.instance)
    }

    pub(crate) fn set_faults(&self, plan: Plan) {
        self.faults.set(plan);
    }

    pub(crate) fn wait(&self, watch_sockets: bool, timeout: Option<Duration>) -> Woken {
        let has_records = watch_sockets && !self.sources.events.begin_sleep();
        let due = if has_records { Some(Duration::ZERO) } else { self.faults.until_due() };
        let timeout = timeout.into_iter().chain(due.filter(|_| watch_sockets)).min();
        let woken =
            self.sources.poller.wait(watch_sockets.then_some(&self.sources.udp.slot), timeout);
        self.sources.events.end_sleep();

        // If another thread is receiving, it finds them, or else the next wait returns at once.
        if woken.has_packets
            && let Some(mut receiver) = self.receiver.try_lock()
        {
            receiver.note_readable(&self.sources, woken.needs_survey);
        }
        if !watch_sockets {
            // Those who poll rings look at the sockets only rarely.
            self.sources.events.mark_unread();
        }
        Woken { has_packets: woken.has_packets || has_records, ..woken }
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

    #[inline]
    fn udp_of<'a>(&'a self, link: &'a Link) -> &'a Udp {
        match link {
            Link::Slot | Link::Memory(_) => &self.sources.udp.slot,
            Link::Outside(share) => share.sender().udp(),
            Link::Group(lease) => lease.udp(),
        }
    }

    pub(super) fn local_route(&self, interface: u32, recipient: Recipient) -> Route<Socket> {
        let (flow, ring) = match recipient {
            Recipient::Instance(slot) => {
                let peer = self.control.outbound.lock().reach(slot, self.accepts_memory.is_some());
                peer.unwrap_or((addresses::udp_flow(self.sources.udp.instance, slot), None))
            }
            Recipient::Claimant(service) => {
                let destination = addresses::claim_address(service);
                (Flow { destination, ..addresses::udp_flow(self.sources.udp.instance, 0) }, None)
            }
        };
        let window = if ring.is_some() { ring::WINDOW } else { self.local_window };
        let socket = Socket { link: ring.map_or(Link::Slot, Link::Memory), interface };
        Route { socket, flow, window, is_local: true }
    }
}

fn open_capture(path: &Path) -> Result<Capture, OpenError> {
    Capture::open(path).map_err(|error| {
        OpenError::new(Status::CAPTURE_FAILED, format!("{} is {path:?}: {error}", settings::PCAP))
    })
}

/// For a failure to get RoCE's port on an address that instances share.
fn status_of_sharing(error: io::Error) -> Status {
    if error.kind() == ErrorKind::AddrInUse { Status::ROCE_PORT_IN_USE } else { status_of(error) }
}

impl network::Network for Network {
    type Socket = Socket;
    type Claim = (Lease, Option<Lease>);

    fn instance(&self) -> u8 {
        self.sources.udp.instance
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
        let is_local = self.is_own(peer);
        check_routable(source, peer, is_local)?;
        let socket = if is_local {
            return Ok(self.local_route(interface, recipient));
        } else if peer.is_multicast() {
            sys::probe_group(interface, source, peer).map_err(|_| Status::NETWORK_UNREACHABLE)?;
            let lease =
                self.sources.udp.sockets.lease(Purpose::MulticastSender { interface, source });
            Socket { link: Link::Group(lease.map_err(status_of)?), interface }
        } else {
            probe_route(
                on_interface(source, 0, interface),
                on_interface(peer, UDP_PORT, interface),
            )?;
            self.open(irql, interface, source)?
        };
        let source_port = self.udp_of(&socket.link).address().port();
        let flow = Flow { source, destination: peer, source_port, destination_port: UDP_PORT };
        Ok(Route { socket, flow, window: REMOTE_WINDOW, is_local })
    }

    fn open(&self, _: &Passive, interface: u32, address: IpAddr) -> Result<Socket, Status> {
        let share = || {
            AddressShare::take(
                &self.control.outside,
                on_interface(address, UDP_PORT, interface),
                interface,
            )
        };
        let share = (!address.is_loopback()).then(share).transpose().map_err(status_of_sharing)?;
        Ok(Socket { link: share.map_or(Link::Slot, Link::Outside), interface })
    }

    fn join(
        &self,
        _: &Passive,
        interface: u32,
        address: IpAddr,
        group: IpAddr,
    ) -> Result<Socket, Status> {
        sys::probe_group(interface, address, group).map_err(|_| Status::NETWORK_UNREACHABLE)?;
        let lease = self.sources.udp.sockets.lease(Purpose::Member { interface, address, group });
        Ok(Socket { link: Link::Group(lease.map_err(status_of_sharing)?), interface })
    }

    fn claim(&self, _: &Passive, service: Service) -> Result<Self::Claim, Status> {
        let lease = |ip, sharing| {
            self.sources.udp.sockets.lease(Purpose::Bound(SocketAddr::new(ip, UDP_PORT), sharing))
        };
        let wildcard_address = || lease(addresses::wildcard_address(service), Sharing::Shared);
        let wildcard_address = (!service.address.is_unspecified())
            .then(wildcard_address)
            .transpose()
            .map_err(status_of)?;
        Ok((
            lease(addresses::claim_address(service), Sharing::Exclusive).map_err(status_of)?,
            wildcard_address,
        ))
    }

    fn set_disconnect_on_exit(
        &self,
        route: &Route<Socket>,
        connection: u32,
        last: Option<FinalMessage<'_>>,
    ) {
        if let Link::Outside(share) = &route.socket.link {
            let disconnect = |it: FinalMessage<'_>| {
                DisconnectOnExit::new(connection, route.flow.destination, it.pkey, *it.message)
            };
            share.set_disconnect(connection, last.map(disconnect));
        }
    }

    #[inline]
    fn max_segments(&self, route: &Route<Socket>) -> usize {
        match &route.socket.link {
            Link::Memory(_) => usize::MAX,
            link => self.udp_of(link).max_segments(),
        }
    }

    #[inline]
    fn send(
        &self,
        irql: &Passive,
        route: &Route<Socket>,
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        if let Link::Memory(ring) = &route.socket.link {
            if ring.has_ended.load(Relaxed) {
                // For a connection that began just as the death was being reported.
                self.sources.events.add_departures([route.flow]);
                return Err(Status::PORT_UNREACHABLE);
            }
            let mut ring = ring.lock(bytes.len()).ok_or(Status::INSUFFICIENT_RESOURCES)?;
            ring.memory().copy_in(0, bytes).map_err(|_| Status::INVALID_BUFFER_SIZE)?;
            if ring.publish(bytes.len(), segment_bytes) {
                self.wake_peer(irql, route);
            }
            return Ok(());
        }
        if let Some(capture) = &self.sources.udp.capture {
            capture.record(Direction::Sent, &route.flow, bytes, segment_bytes);
        }
        let to = on_interface(route.flow.destination, UDP_PORT, route.socket.interface);
        self.udp_of(&route.socket.link).send(to, bytes, segment_bytes).map_err(status_of)
    }

    #[inline(always)]
    fn lock_ring<'a>(&'a self, route: &'a Route<Socket>) -> Option<impl RingWriter + 'a> {
        match &route.socket.link {
            Link::Memory(ring) if !ring.has_ended.load(Relaxed) => ring.lock(MAX_BATCH_BYTES),
            _ => None,
        }
    }

    /// The reader sleeps on its sockets. If they have no room for this, it is about to wake.
    fn wake_peer(&self, _: &Passive, route: &Route<Socket>) {
        let _ = self.sources.udp.slot.send((route.flow.destination, UDP_PORT).into(), &[], 0);
    }

    #[inline(always)]
    fn receive(&self, _: &Passive, deliver: &mut impl FnMut(Arrival<'_>)) -> bool {
        if self.faults.is_active() {
            let receive = |mut to: &mut dyn FnMut(Arrival<'_>)| {
                self.receiver.lock().receive(&self.sources, &mut to)
            };
            return self.faults.filter(receive, || self.sources.poller.interrupt(), deliver);
        }
        self.receiver.lock().receive(&self.sources, deliver)
    }
}
