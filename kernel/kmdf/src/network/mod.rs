//! The framework's `Network`. Loopback between two programs on the driver never leaves it; all else
//! is UDP on port 4791.

mod instances;
pub(crate) mod interfaces;

use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::Ordering::Relaxed;

use winverbs_abi::{IpFields, Status};
use winverbs_driver::rendezvous::{DRIVER_SLOT, DRIVER_WINDOW, is_slot, slot, udp_flow};
use winverbs_framework::network::{
    self, Arrival, ClaimTerms, Flow, MAX_LANES, Reach, Recipient, Route, SentMessages, Service,
    check_routable, on_interface,
};
use winverbs_framework::{Passive, Shared};
use winverbs_roce::wire::unannounced_segment_bytes;
use winverbs_roce::{UDP_PORT, cm};

use crate::crc::crc32;
use crate::deferred_delete::{DeferredDelete, ScheduleOnDrop};
use crate::sync::{SpinLocked, now};
use crate::trace;
use crate::wakeup::EngineWakeup;
use crate::wsk::inbox::{self, Inbox};
use crate::wsk::indication::{Content, Datagram};
use crate::wsk::sockets::Lease;
use instances::{Claim, Instances};

/// As far as the sender's identifier in a CM message.
const QUOTED_BYTES: usize = 48;

pub(crate) struct Network {
    instances: Instances,
    inbox: Shared<Inbox>,
    own_addresses: SpinLocked<Vec<IpAddr>>,
    sent: SpinLocked<SentMessages<QUOTED_BYTES>>,
    deferred: Shared<DeferredDelete>,
}

#[derive(Default)]
pub(crate) struct Socket {
    /// Absent where packets stay in the driver.
    source: Option<Lease>,
    /// The other end, if that is the driver too, so that someone is there to answer.
    _peer: Option<Lease>,
    interface: u32,
    _closer: Option<ScheduleOnDrop>,
}

impl Network {
    pub(crate) fn new(
        deferred: &Shared<DeferredDelete>,
        wakeup: &Shared<EngineWakeup>,
        seed: u64,
    ) -> Result<Self, Status> {
        let inbox = Inbox::new(wakeup)?;
        Ok(Self {
            instances: Instances::new(deferred, &inbox, seed)?,
            inbox,
            own_addresses: SpinLocked::new(Vec::new()),
            sent: SpinLocked::new(SentMessages::default()),
            deferred: deferred.clone(),
        })
    }

    /// For when the engines have stopped.
    pub(crate) fn stop_receiving(&self) {
        self.inbox.close();
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.with(|own| own.contains(&address))
    }

    fn lease(&self, irql: &Passive, interface: u32, address: IpAddr) -> Result<Lease, Status> {
        let address = on_interface(address, UDP_PORT, interface);
        Lease::new(irql, &self.deferred.sockets, &self.inbox, (address, false))
    }

    #[inline(never)]
    fn outside_route(
        &self,
        irql: &Passive,
        interface: u32,
        flow: Flow,
    ) -> Result<Route<Socket>, Status> {
        let (source, peer, is_own) = (flow.source, flow.destination, self.is_own(flow.destination));
        if !is_own && !peer.is_multicast() {
            let from = (interface, on_interface(source, UDP_PORT, interface));
            interfaces::best_source(irql, Some(from), on_interface(peer, UDP_PORT, interface))?;
        }
        // First, so that it follows the leases whatever fails.
        let _closer = Some(ScheduleOnDrop(self.deferred.clone()));
        let source = self.lease(irql, interface, source)?;
        if peer.is_multicast() {
            // SAFETY: the lease keeps the port open.
            unsafe { source.port().prepare_to_multicast(irql, interface) }?;
        }
        let _peer = is_own.then(|| self.lease(irql, interface, peer)).transpose()?;
        let reach = if is_own { Reach::All } else { source.port().reach() };
        let socket = Socket { source: Some(source), _peer, interface, _closer };
        Ok(Route { socket, flow, window: inbox::ROOM, is_local: false, reach })
    }

    /// The length of each packet in a datagram that the system has not called coalesced.
    #[inline(never)]
    fn split(
        &self,
        socket: Option<&crate::wsk::socket::Socket>,
        flow: &Flow,
        bytes: &[u8],
    ) -> usize {
        let suspect = socket.filter(|socket| socket.has_coalesced.load(Relaxed));
        let train = suspect
            .and_then(|socket| Some((socket, unannounced_segment_bytes(crc32, flow, bytes)?)));
        let Some((socket, segment_bytes)) = train else { return bytes.len() };
        if !socket.has_misled.swap(true, Relaxed) {
            self.deferred.schedule();
        }
        segment_bytes
    }

    /// Returns the length of what the error would have quoted.
    #[inline(never)]
    fn quote(&self, flow: &Flow, cause: Status, into: &mut [u8; QUOTED_BYTES]) -> usize {
        trace::undelivered(flow.destination, cause);
        let length;
        (*into, length) = self.sent.with(|sent| sent.take_quote(now(), flow.destination));
        length
    }
}

impl network::Network for Network {
    type Socket = Socket;
    type Claim = Claim;

    const LANES: usize = MAX_LANES;
    /// Three sockets.
    const CLAIM_BYTES: u64 = 12 << 10;

    fn instance(&self) -> u16 {
        DRIVER_SLOT
    }

    fn source_for(&self, irql: &Passive, peer: SocketAddr) -> Result<IpAddr, Status> {
        if self.is_own(peer.ip()) {
            Ok(peer.ip())
        } else {
            interfaces::best_source(irql, None, peer)
        }
    }

    #[inline(never)]
    fn route(
        &self,
        irql: &Passive,
        interface: u32,
        source: IpAddr,
        peer: IpAddr,
        recipient: Recipient,
    ) -> Result<Route<Socket>, Status> {
        let is_own = self.is_own(peer);
        check_routable(source, peer, is_own)?;
        let mut flow =
            Flow { source, destination: peer, source_port: UDP_PORT, destination_port: UDP_PORT };
        let mut socket = Socket { interface, ..Socket::default() };
        if is_own
            && let Some(destination) = self.instances.address_of_other(recipient)
            && let Some(slot) = self.instances.slot(irql)?
        {
            (socket.source, flow) =
                (Some(slot), Flow { destination, ..udp_flow(DRIVER_SLOT, DRIVER_SLOT) });
        } else if !source.is_loopback() && !peer.is_loopback() {
            return self.outside_route(irql, interface, flow);
        }
        Ok(Route {
            socket,
            flow,
            window: DRIVER_WINDOW,
            is_local: !peer.is_multicast(),
            reach: Reach::All,
        })
    }

    fn open(&self, irql: &Passive, interface: u32, address: IpAddr) -> Result<Socket, Status> {
        // Embedded hosts send there, whichever address they mean.
        self.instances.slot(irql)?;
        let source = (!address.is_loopback()).then(|| self.lease(irql, interface, address));
        let source = source.transpose()?;
        let _closer = source.as_ref().map(|_| ScheduleOnDrop(self.deferred.clone()));
        Ok(Socket { source, _peer: None, interface, _closer })
    }

    fn join(
        &self,
        irql: &Passive,
        interface: u32,
        address: IpAddr,
        group: IpAddr,
    ) -> Result<Socket, Status> {
        let mut socket = self.open(irql, interface, address)?;
        if let Some(lease) = &mut socket.source {
            lease.join(irql, &self.deferred.sockets, (group, interface))?;
        }
        Ok(socket)
    }

    fn claim(&self, irql: &Passive, service: Service, terms: ClaimTerms) -> Result<Claim, Status> {
        self.instances.claim(irql, service, terms)
    }

    /// A slot's port closes when its process ends, which the next probe finds.
    fn is_watched(&self, route: &Route<Socket>) -> bool {
        route.socket.source.is_some() && is_slot(route.flow.destination)
    }

    fn sees_marks(&self, route: &Route<Socket>) -> bool {
        route.socket.source.as_ref().is_some_and(|it| it.port().udp().sees_marks.load(Relaxed))
    }

    fn max_segments(&self, route: &Route<Socket>) -> usize {
        if route.socket.source.is_some() {
            self.deferred.sockets.sends.max_segments()
        } else {
            usize::MAX
        }
    }

    #[inline(never)]
    fn send(
        &self,
        _: &Passive,
        (route, ip): (&Route<Socket>, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        let (flow, Some(lease)) = (&route.flow, &route.socket.source) else {
            let datagram = Datagram {
                flow: route.flow,
                ip,
                content: Content::Packets(segment_bytes.try_into().ok()),
            };
            return self.inbox.copy((datagram, None), bytes.len(), [bytes].into_iter());
        };
        if cm::is_management_packet(bytes) {
            self.sent.with(|sent| sent.keep(now(), flow.destination, bytes));
        }
        let to = on_interface(flow.destination, UDP_PORT, route.socket.interface);
        // SAFETY: the lease keeps the socket open.
        unsafe {
            self.deferred.sockets.sends.send(
                lease.port().udp(),
                (flow, ip, to),
                bytes,
                segment_bytes,
            )
        }
    }

    #[inline(never)]
    fn send_raw(
        &self,
        _: &Passive,
        (route, ip): (&Route<Socket>, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        let socket = route.socket.source.as_ref().and_then(|lease| lease.port().raw());
        let to = (&route.flow, ip, SocketAddr::new(route.flow.destination, 0));
        // SAFETY: the lease keeps the socket open.
        unsafe {
            self.deferred.sockets.sends.send(
                socket.ok_or(Status::NOT_SUPPORTED)?,
                to,
                bytes,
                segment_bytes,
            )
        }
    }

    #[inline(always)]
    fn receive(&self, _: &Passive, lane: usize, deliver: &mut impl FnMut(Arrival<'_>)) -> bool {
        self.inbox.drain(lane, &mut |Datagram { flow, ip, content }, socket, bytes| {
            let cause = match *content {
                Content::IcmpError(cause) => cause,
                // The driver has claimed the port since it routed this request, so that must go another way.
                _ if socket.is_some() && flow.source == slot(DRIVER_SLOT) => {
                    Status::PORT_UNREACHABLE
                }
                Content::Packets(segment) => {
                    let segment_bytes =
                        segment.map_or_else(|| self.split(socket, flow, bytes), usize::from);
                    return deliver(Arrival::Datagrams {
                        flow: *flow,
                        ip: *ip,
                        bytes,
                        segment_bytes,
                    });
                }
            };
            let mut quote = [0; _];
            let length = self.quote(flow, cause, &mut quote);
            deliver(Arrival::Undelivered {
                flow: *flow,
                bytes: quote.get(..length).unwrap_or_default(),
                cause,
            });
            if is_slot(flow.destination) {
                deliver(Arrival::Departed { flow: *flow });
            }
        })
    }
}
