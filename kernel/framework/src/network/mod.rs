//! Datagrams, as a host carries them for the driver.
//!
//! Several instances of the driver may share a machine and its addresses. The driver says whom a
//! packet is for, and the host picks the addresses that take it there.

pub mod control;
pub mod instance;
mod local;
mod sent;

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use core::sync::atomic::AtomicU64;
use core::time::Duration;

use winverbs_abi::{IpFields, Span, Status};

use crate::Passive;
pub use local::{AddressHeader, PacingMessage, Receipt};
pub use sent::SentMessages;

/// The most bytes in one send, or in one coalesced arrival.
pub const MAX_BATCH_BYTES: usize = 65_507;
/// What fits a socket buffer of 208 KiB, which every system grants.
pub const SMALL_WINDOW: Window = Window::of_socket(192 << 10);

/// The default for [`Network::keep_alive`].
pub const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The most threads that can receive at once.
pub const MAX_LANES: usize = 4;

/// A link-local address is only complete with its interface.
pub fn on_interface(address: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match address {
        IpAddr::V6(address) if address.is_unicast_link_local() => {
            SocketAddrV6::new(address, port, 0, interface).into()
        }
        _ => SocketAddr::new(address, port),
    }
}

/// Refuses a pair of addresses that no route can join. `is_own` says that the peer is this machine.
pub fn check_routable(source: IpAddr, peer: IpAddr, is_own: bool) -> Result<(), Status> {
    let leaves_loopback = source.is_loopback() && !is_own && !peer.is_multicast();
    if source.is_ipv4() != peer.is_ipv4() || peer.is_unspecified() || leaves_loopback {
        return Err(Status::NETWORK_UNREACHABLE);
    }
    Ok(())
}

pub trait Network: Send + Sync + 'static {
    /// Keeps a socket open. It may be dropped under a lock.
    type Socket: Send + Sync;
    /// Keeps a service for this instance. It may be dropped under a lock.
    type Claim: Send + Sync;

    /// How many [lanes](Self::receive) it may have, up to [`MAX_LANES`].
    const LANES: usize = 1;
    /// What the system keeps for a claim, to be charged to its owner.
    const CLAIM_BYTES: u64 = 0;

    /// Tells this instance from the others on the machine; 0 if it is the only one.
    fn instance(&self) -> u16;

    /// The local address from which the system would reach `peer`.
    fn source_for(&self, irql: &Passive, peer: SocketAddr) -> Result<IpAddr, Status>;

    /// Finds the way from a local address, on the interface with that index, to a peer. If the
    /// peer is a multicast group, the way leads to its members on the link and on this machine,
    /// this instance included, and the route is not [local](Route::is_local).
    fn route(
        &self,
        irql: &Passive,
        interface: u32,
        source: IpAddr,
        peer: IpAddr,
        recipient: Recipient,
    ) -> Result<Route<Self::Socket>, Status>;

    /// Lets other machines reach this instance on a local address.
    fn open(&self, irql: &Passive, interface: u32, address: IpAddr)
    -> Result<Self::Socket, Status>;

    /// Receives what is sent to a multicast group on an interface, once however often it is
    /// joined, and with the group as the flow's destination. `address` is one of the interface's,
    /// of the group's family.
    fn join(
        &self,
        irql: &Passive,
        interface: u32,
        address: IpAddr,
        group: IpAddr,
    ) -> Result<Self::Socket, Status>;

    /// Reserves a service against the other instances, and receives what they send to it. An
    /// unspecified address stands for all addresses.
    fn claim(
        &self,
        irql: &Passive,
        service: Service,
        terms: ClaimTerms,
    ) -> Result<Self::Claim, Status>;

    /// The route leads to a process whose end the host will [report](Arrival::Departed). Until then,
    /// its silence means only that it does not run.
    fn is_watched(&self, _: &Route<Self::Socket>) -> bool {
        false
    }

    /// The route's process is watched and has not ended, so a departure on its flow is that of an
    /// earlier one. Callable under a lock.
    fn is_alive(&self, _: &Route<Self::Socket>) -> bool {
        false
    }

    /// Whether an ACK that is held back reaches the peer even if the program is killed meanwhile.
    fn may_delay_acks(&self, _: &Route<Self::Socket>) -> bool {
        true
    }

    /// Whether packets that come back on the route show their ECN marks.
    fn sees_marks(&self, _: &Route<Self::Socket>) -> bool {
        false
    }

    /// How long after another machine has fallen silent its idle connections end, or `None` for never.
    fn keep_alive(&self) -> Option<Duration> {
        Some(KEEP_ALIVE)
    }

    /// Where a queue pair of ours keeps a [`Receipt`], which the peer reads if this instance dies.
    /// Callable under a lock.
    fn receipt<'a>(&'a self, _: &'a Route<Self::Socket>, _qp: u32) -> Option<&'a AtomicU64> {
        None
    }

    /// For a queue pair that has stopped and sent its last ACK. A later connection could take its
    /// receipt for its own.
    fn withdraw_receipt(&self, _: &Route<Self::Socket>, _qp: u32) {}

    /// Leaves a connection's last message with another instance, to be sent if this one dies, or
    /// takes it back. A host that dies only with its machine has nothing to do. Callable under a
    /// lock.
    fn set_disconnect_on_exit(
        &self,
        _: &Route<Self::Socket>,
        _connection: u32,
        _: Option<FinalMessage<'_>>,
    ) {
    }

    /// How many datagrams one send on the route may carry: none while the host's send buffer is full.
    /// Callable under a lock.
    fn max_segments(&self, route: &Route<Self::Socket>) -> usize;

    /// Sends `bytes` as datagrams of `segment_bytes`, of which the last may be shorter. Over
    /// IPv4 they should have the don't-fragment flag, and identifications that count from 0. Fields that
    /// the system does not let the host set are left out.
    fn send(
        &self,
        irql: &Passive,
        to: (&Route<Self::Socket>, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status>;

    /// The same, for a route that [needs it](Reach::AllByRawSocket). Each datagram gets the headers
    /// that its ICRC was made for.
    fn send_raw(
        &self,
        _: &Passive,
        _: (&Route<Self::Socket>, IpFields),
        _: &[u8],
        _: usize,
    ) -> Result<(), Status> {
        Err(Status::NOT_SUPPORTED)
    }

    /// Takes the ring of a route that [has one](Flow::is_in_memory), if that has room for a batch.
    /// Callable under a lock.
    fn lock_ring<'a>(&'a self, _: &'a Route<Self::Socket>) -> Option<impl RingWriter + 'a> {
        None::<core::convert::Infallible>
    }

    fn wake_peer(&self, _: &Passive, _: &Route<Self::Socket>) {}

    /// Delivers a bounded amount of what has arrived, without waiting, and tells whether there
    /// was any. The driver makes one such call at a time for each lane. All that one address sends
    /// must arrive on one lane, which keeps it in order.
    fn receive(&self, irql: &Passive, lane: usize, deliver: &mut impl FnMut(Arrival<'_>)) -> bool;
}

/// The place of one batch in memory that the peer reads. Other senders wait while it exists.
pub trait RingWriter {
    fn memory(&mut self) -> Span<'_>;

    /// Hands over the start of the memory, and tells whether the peer must be
    /// [woken](Network::wake_peer).
    fn publish(self, bytes: usize, segment_bytes: usize) -> bool;
}

impl RingWriter for core::convert::Infallible {
    fn memory(&mut self) -> Span<'_> {
        match *self {}
    }

    fn publish(self, _: usize, _: usize) -> bool {
        match self {}
    }
}

/// How much a link holds for its receiver, and what it charges for each packet.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub bytes: u32,
    per_packet: u32,
    per_payload_byte: u32,
    per_mtu_byte: u32,
}

impl Window {
    /// A socket buffer, as the system accounts for it. A packet's headers push it into an
    /// allocation of twice the MTU, however short it is, and its descriptor counts too.
    pub const fn of_socket(bytes: u32) -> Self {
        Self { bytes, per_packet: 512, per_payload_byte: 0, per_mtu_byte: 2 }
    }

    /// A ring, in which a packet takes its payload and at most `overhead` more.
    pub const fn of_ring(bytes: u32, overhead: u32) -> Self {
        Self { bytes, per_packet: overhead, per_payload_byte: 1, per_mtu_byte: 0 }
    }

    #[inline]
    pub const fn cost(&self, payload_bytes: u32, mtu_bytes: u32) -> u32 {
        self.per_packet + self.per_payload_byte * payload_bytes + self.per_mtu_byte * mtu_bytes
    }
}

/// Which instance on the peer's machine a route leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    Instance(u16),
    /// The one that has claimed this service.
    Claimant(Service),
}

/// A port in one of the driver's own port spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Service {
    pub space: u8,
    pub address: IpAddr,
    pub port: u16,
}

/// How a service is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClaimTerms {
    /// Others may hold it too, if they all say so. None of them can listen.
    pub is_shared: bool,
    /// An IPv6 address leaves the port free for IPv4.
    pub is_ipv6_only: bool,
}

impl Service {
    /// The same port on every address of its family.
    #[must_use]
    pub fn wildcard(self) -> Self {
        let address = match self.address {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self { address, ..self }
    }
}

/// The addresses in a datagram's IP and UDP headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub source_port: u16,
    pub destination_port: u16,
}

impl Flow {
    /// No datagram goes to this port, so it marks packets that travel through memory instead.
    pub const MEMORY_PORT: u16 = 0;

    /// Nothing can damage such packets, so they carry no ICRC.
    #[inline]
    pub fn is_in_memory(&self) -> bool {
        self.destination_port == Self::MEMORY_PORT
    }
}

/// The CM message that ends a connection.
#[derive(Clone, Copy)]
pub struct FinalMessage<'a> {
    pub pkey: u16,
    pub message: &'a [u8; 256],
}

pub struct Route<Socket> {
    pub socket: Socket,
    pub flow: Flow,
    /// To another machine, it is what our own socket holds.
    pub window: Window,
    /// The peer is an instance on this machine, so a closed port means that it has ended.
    pub is_local: bool,
    pub reach: Reach,
}

/// Which RoCE peers a route works with. Windows numbers a UDP socket's IPv4 packets itself, which
/// spoils their ICRC for all but WinVerbs, and it drops the zero checksums that others send over IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    All,
    /// Others than WinVerbs need [`Network::send_raw`], which the system cannot segment.
    AllByRawSocket,
    /// The host may not open a raw socket.
    WinVerbsOnly,
}

pub enum Arrival<'a> {
    /// Datagrams of `segment_bytes`, of which the last may be shorter. Fields that the system does not
    /// show are 0.
    Datagrams { flow: Flow, ip: IpFields, bytes: &'a [u8], segment_bytes: usize },
    /// A batch in a ring. Its writer can still change it.
    Shared { flow: &'a Flow, batch: Span<'a>, segment_bytes: usize },
    /// The network reports that a datagram, which began with `bytes`, did not arrive.
    Undelivered { flow: Flow, bytes: &'a [u8], cause: Status },
    /// What a queue pair of the instance that sent on this flow had taken when that ended.
    Receipt { flow: Flow, from_qp: u32, receipt: Receipt },
    /// The instance that a route with this flow leads to has ended, and all it sent has arrived.
    Departed { flow: Flow },
}

/// A network interface, as the host reports it to the driver.
#[derive(Clone, Copy, Debug)]
pub struct Interface<'a> {
    pub index: u32,
    pub name: &'a str,
    /// Zeros if it has none.
    pub hardware_address: [u8; 6],
    pub mtu: u32,
    pub is_up: bool,
    pub is_loopback: bool,
    pub addresses: &'a [IpAddr],
}
