//! The framework's `Network`, on UDP sockets that any user may open, and on shared memory.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use winverbs_abi::{IpFields, Status};
use winverbs_driver::Driver;
use winverbs_framework::Passive;
use winverbs_framework::network::{
    self, Arrival, ClaimTerms, FinalMessage, Flow, MAX_BATCH_BYTES, Reach, Receipt, Recipient,
    RingWriter, Route, SMALL_WINDOW, Service, Window, check_routable, on_interface,
};
use winverbs_locks::{Mutex, RwLock};
use winverbs_roce::UDP_PORT;

use super::settings::{self, Settings};
use super::{Embedded, OpenError, passive};
use crate::link::capture::{Capture, Direction};
use crate::link::faults::{Injector, Plan};
use crate::link::shm::ring;
use crate::link::sockets::{Lease, Purpose, Sockets};
use crate::link::udp::{UdpLink, probe_route};
use crate::progress::control::ControlThread;
use crate::progress::receive::{Receiver, Sources};
use crate::relay::{AddressShare, DisconnectOnExit, OutsideAddresses, RelayKeys};
use crate::rendezvous::claims::{Claim, Claims};
use crate::rendezvous::{
    InboundStreams, LocalPeer, OutboundStreams, PeerEvents, StreamWait, addresses, announce, slot,
    status_query,
};
use crate::sys::{self, Marker, Poller, Udp, Woken, status_of};

const MAX_LOCAL_WINDOW_BYTES: usize = 4 << 20;

pub(crate) struct Network {
    /// It is dropped before the slot that it names.
    _marker: Option<Marker>,
    shares_memory: bool,
    control: ControlThread,
    pub(super) sources: Sources,
    local_window: Window,
    keep_alive: Option<Duration>,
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
    Local(Arc<LocalPeer>),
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
        let marker = listener.as_ref().and_then(|_| announce(instance, settings.shares_memory));
        let keys = Arc::<RelayKeys>::default();
        let wait = Arc::new(StreamWait::new().map_err(status_of)?);
        let control = ControlThread {
            inbound: Mutex::new(Some(InboundStreams::new(instance, listener))),
            outbound: Mutex::new(OutboundStreams::new(instance, events.clone(), wait.clone())),
            outside: Arc::new(Mutex::new(OutsideAddresses::new(
                sockets.clone(),
                keys.clone(),
                wait.clone(),
            ))),
            wait: wait.clone(),
        };
        let claims = Claims::new(sockets.clone());
        let udp = UdpLink { instance, slot, sockets, capture };
        Ok(Self {
            shares_memory: settings.shares_memory && marker.is_some(),
            _marker: marker,
            control,
            sources: Sources { udp, claims, keys, poller, events, control_wait: wait },
            local_window: Window::of_socket((window as u32).max(SMALL_WINDOW.bytes)),
            keep_alive: settings.keep_alive,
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

    /// It takes no lock that a thread which has been ended could hold.
    pub(crate) fn send_disconnects_on_exit(&self) {
        self.control.outside.try_lock().inspect(|outside| outside.send_own_disconnects());
    }

    pub(crate) fn ask_others(&self) -> Vec<status_query::Answer> {
        status_query::ask_all(self.sources.udp.instance)
    }

    pub(crate) fn injected_faults(&self) -> u64 {
        self.faults.struck()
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
            Link::Slot | Link::Local(_) => &self.sources.udp.slot,
            Link::Outside(share) => share.sender().udp(),
            Link::Group(lease) => lease.udp(),
        }
    }

    pub(super) fn local_route(
        &self,
        interface: u32,
        recipient: Recipient,
    ) -> Result<Route<Socket>, Status> {
        let by_udp = |slot| addresses::udp_flow(self.sources.udp.instance, slot);
        let (flow, link) = match recipient {
            Recipient::Instance(slot) => {
                match self.control.outbound.lock().reach(slot, self.shares_memory) {
                    Some(peer) => (peer.flow, Link::Local(peer)),
                    None => (by_udp(slot), Link::Slot),
                }
            }
            Recipient::Claimant(service) => {
                let destination =
                    self.sources.claims.find(service).ok_or(Status::PORT_CLAIMED_TWICE)?;
                (Flow { destination, ..by_udp(0) }, Link::Slot)
            }
        };
        let window = match recipient {
            _ if flow.is_in_memory() => ring::WINDOW,
            Recipient::Instance(addresses::DRIVER_SLOT) => addresses::DRIVER_WINDOW,
            _ => self.local_window,
        };
        Ok(Route {
            socket: Socket { link, interface },
            flow,
            window,
            is_local: true,
            reach: Reach::All,
        })
    }
}

fn open_capture(path: &Path) -> Result<Capture, OpenError> {
    Capture::open(path).map_err(|error| {
        OpenError::new(Status::CAPTURE_FAILED, format!("{} is {path:?}: {error}", settings::PCAP))
    })
}

/// For a failure to get RoCE's port on an address that instances share.
fn status_of_sharing(error: io::Error) -> Status {
    match error.kind() {
        ErrorKind::AddrInUse => Status::ROCE_PORT_IN_USE,
        ErrorKind::PermissionDenied if error.raw_os_error().is_none() => {
            Status::ADDRESS_OF_ANOTHER_USER
        }
        _ => status_of(error),
    }
}

impl network::Network for Network {
    type Socket = Socket;
    type Claim = Claim;

    fn instance(&self) -> u16 {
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
            return self.local_route(interface, recipient);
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
        let udp = self.udp_of(&socket.link);
        let (source_port, reach) = (udp.address().port(), udp.reach());
        // If another instance holds the address, the packets pass its socket and then our slot's.
        let slot = &self.sources.udp.slot;
        let is_holder = source_port == UDP_PORT;
        let room = udp.receive_buffer_bytes().min(if is_holder {
            usize::MAX
        } else {
            slot.receive_buffer_bytes()
        });
        let window = Window::of_socket(room.try_into().unwrap_or(u32::MAX).max(SMALL_WINDOW.bytes));
        let flow = Flow { source, destination: peer, source_port, destination_port: UDP_PORT };
        Ok(Route { socket, flow, window, is_local, reach })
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

    fn claim(&self, _: &Passive, service: Service, terms: ClaimTerms) -> Result<Claim, Status> {
        self.sources.claims.take(service, terms)
    }

    fn is_watched(&self, route: &Route<Socket>) -> bool {
        matches!(route.socket.link, Link::Local(_))
    }

    fn is_alive(&self, route: &Route<Socket>) -> bool {
        matches!(&route.socket.link, Link::Local(peer) if !peer.has_ended.load(SeqCst))
    }

    fn sees_marks(&self, route: &Route<Socket>) -> bool {
        self.udp_of(&route.socket.link).sees_marks()
    }

    fn keep_alive(&self) -> Option<Duration> {
        self.keep_alive
    }

    fn may_delay_acks(&self, route: &Route<Socket>) -> bool {
        self.receipt(route, 0).is_some()
    }

    #[inline(always)]
    fn receipt<'a>(&'a self, route: &'a Route<Socket>, qp: u32) -> Option<&'a AtomicU64> {
        let Link::Local(peer) = &route.socket.link else { return None };
        peer.ring.as_ref().map(|ring| ring.receipt(qp))
    }

    fn withdraw_receipt(&self, route: &Route<Socket>, qp: u32) {
        // Without descriptors the ACK has not left.
        if !self.poller().has_lost_descriptors() {
            self.receipt(route, qp).inspect(|receipt| receipt.store(Receipt::NONE, Relaxed));
        }
    }

    fn set_disconnect_on_exit(
        &self,
        route: &Route<Socket>,
        connection: u32,
        last: Option<FinalMessage<'_>>,
    ) {
        if let Link::Outside(share) = &route.socket.link {
            let disconnect = |it: FinalMessage<'_>| DisconnectOnExit {
                peer: route.flow.destination,
                pkey: it.pkey,
                message: *it.message,
            };
            share.set_disconnect(connection, last.map(disconnect));
        }
    }

    #[inline]
    fn max_segments(&self, route: &Route<Socket>) -> usize {
        if route.flow.is_in_memory() {
            usize::MAX
        } else {
            self.udp_of(&route.socket.link).max_segments()
        }
    }

    #[inline]
    fn send(
        &self,
        irql: &Passive,
        (route, ip): (&Route<Socket>, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        let peer = if let Link::Local(peer) = &route.socket.link { Some(peer) } else { None };
        // Whoever has its slot now must not get this.
        if peer.is_some_and(|peer| peer.has_ended.load(Relaxed)) {
            // For a connection that began just as the death was being reported.
            self.sources.events.add_departures([route.flow]);
            return Err(Status::PORT_UNREACHABLE);
        }
        if let Some(ring) =
            peer.and_then(|peer| peer.ring.as_ref()).filter(|_| route.flow.is_in_memory())
        {
            let mut ring = ring.lock(bytes.len()).ok_or(Status::INSUFFICIENT_RESOURCES)?;
            ring.memory().copy_in(0, bytes).map_err(|_| Status::INVALID_BUFFER_SIZE)?;
            if ring.publish(bytes.len(), segment_bytes) {
                self.wake_peer(irql, route);
            }
            return Ok(());
        }
        if let Some(capture) = &self.sources.udp.capture {
            capture.record(Direction::Sent, (&route.flow, ip), bytes, segment_bytes);
        }
        let to = on_interface(route.flow.destination, UDP_PORT, route.socket.interface);
        self.udp_of(&route.socket.link).send((to, ip), bytes, segment_bytes).map_err(status_of)
    }

    fn send_raw(
        &self,
        _: &Passive,
        (route, ip): (&Route<Socket>, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        if let Some(capture) = &self.sources.udp.capture {
            capture.record(Direction::Sent, (&route.flow, ip), bytes, segment_bytes);
        }
        self.udp_of(&route.socket.link)
            .send_raw((&route.flow, ip), bytes, segment_bytes)
            .map_err(status_of)
    }

    #[inline(always)]
    fn lock_ring<'a>(&'a self, route: &'a Route<Socket>) -> Option<impl RingWriter + 'a> {
        match &route.socket.link {
            Link::Local(peer) if route.flow.is_in_memory() && !peer.has_ended.load(Relaxed) => {
                peer.ring.as_ref()?.lock(MAX_BATCH_BYTES)
            }
            _ => None,
        }
    }

    /// The reader sleeps on its sockets. If they have no room for this, it is about to wake.
    fn wake_peer(&self, _: &Passive, route: &Route<Socket>) {
        let to = ((route.flow.destination, UDP_PORT).into(), IpFields::DEFAULT);
        let _ = self.sources.udp.slot.send(to, &[], 0);
    }

    #[inline(always)]
    fn receive(&self, _: &Passive, _: usize, deliver: &mut impl FnMut(Arrival<'_>)) -> bool {
        if self.faults.is_active() {
            let receive = |mut to: &mut dyn FnMut(Arrival<'_>)| {
                self.receiver.lock().receive(&self.sources, &mut to)
            };
            return self.faults.filter(receive, || self.sources.poller.interrupt(), deliver);
        }
        self.receiver.lock().receive(&self.sources, deliver)
    }
}
