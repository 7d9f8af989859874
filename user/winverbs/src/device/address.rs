//! Where datagrams go, and where they came from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use winverbs_abi::ring::ROUTING_HEADER_BYTES;
use winverbs_abi::{AhCreate, IpFields};

use crate::host::session::Object;
use crate::{Device, Error, ErrorKind, ProtectionDomain, Result};

/// What a program may choose of its packets' IP headers. Each is 0 by default, which leaves it to the
/// system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct IpHeader(pub(crate) IpFields);

impl IpHeader {
    /// The system's defaults.
    pub const fn new() -> Self {
        Self(IpFields::DEFAULT)
    }

    /// IPv4's type of service: a DSCP in the upper six bits, and ECN in the lower two.
    pub const fn with_traffic_class(self, traffic_class: u8) -> Self {
        Self(IpFields { traffic_class, ..self.0 })
    }

    /// IPv4's time to live. With 1, no router passes the packets on.
    pub const fn with_hop_limit(self, hop_limit: u8) -> Self {
        Self(IpFields { hop_limit, ..self.0 })
    }

    /// Only IPv6 has one, of 20 bits. Higher bits are dropped.
    pub const fn with_flow_label(self, flow_label: u32) -> Self {
        Self(IpFields { flow_label, ..self.0 }.cleaned())
    }

    /// See [`with_traffic_class`](Self::with_traffic_class).
    pub const fn traffic_class(self) -> u8 {
        self.0.traffic_class
    }

    /// See [`with_hop_limit`](Self::with_hop_limit).
    pub const fn hop_limit(self) -> u8 {
        self.0.hop_limit
    }

    /// See [`with_flow_label`](Self::with_flow_label).
    pub const fn flow_label(self) -> u32 {
        self.0.flow_label
    }
}

/// A local address, by its place in a port's GID table, and a peer or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressPath {
    /// The device's port, from 1.
    pub port: u8,
    /// The entry of the GID table to send from.
    pub gid_index: u16,
    /// Of the same family.
    pub peer: IpAddr,
    /// For every datagram on the path.
    pub ip_header: IpHeader,
    /// See [`lid`](Self::lid()).
    pub lid: u16,
    /// InfiniBand's class of service, from 0 to 15.
    pub service_level: u8,
}

impl AddressPath {
    /// A path from port 1.
    pub fn new(gid_index: u16, peer: IpAddr) -> Self {
        let (peer, ip_header) = (peer.to_canonical(), IpHeader::new());
        Self { port: 1, gid_index, peer, ip_header, lid: 0, service_level: 0 }
    }

    /// The same path to the [port](crate::Port::lid) with this LID, which InfiniBand needs and other
    /// fabrics ignore. There, a peer of `::` leaves the routing header out.
    #[must_use]
    pub fn lid(self, lid: u16, service_level: u8) -> Self {
        Self { lid, service_level, ..self }
    }

    /// The same path with another traffic class, hop limit or flow label.
    #[must_use]
    pub fn ip_header(self, ip_header: IpHeader) -> Self {
        Self { ip_header, ..self }
    }

    /// The same path from another port.
    #[must_use]
    pub fn port(self, port: u8) -> Self {
        Self { port, ..self }
    }
}

/// A path that [datagrams](crate::SendWork::to) can name. Clones share it, and posted work keeps
/// it alive.
#[derive(Clone)]
pub struct AddressHandle(Arc<Inner>);

struct Inner {
    _object: Object,
    pd: ProtectionDomain,
    path: AddressPath,
    name: u64,
}

impl ProtectionDomain {
    /// A path for the datagrams of this domain's queue pairs. It fails if there is no route.
    pub fn create_address_handle(&self, path: &AddressPath) -> Result<AddressHandle> {
        let Object { session, handle } = self.object();
        let AddressPath {
            port,
            gid_index,
            peer,
            ip_header: IpHeader(ip),
            lid: peer_lid,
            service_level,
        } = *path;
        let create = AhCreate {
            pd: *handle,
            peer_gid: peer.into(),
            ip,
            gid_index,
            port,
            service_level,
            peer_lid,
            ..<_>::default()
        };
        let created = session
            .call("create an address handle", create)
            .map_err(|error| error.doing(format!("find a path from GID {gid_index} to {peer}")))?;
        let object = session.own(created.handle);
        let name = created.handle.0;
        #[cfg(all(feature = "system", target_os = "linux"))]
        let name =
            (session.host.system().map_or(Ok(name), |system| system.address_of(created.handle)))
                .map_err(|failure| Error::driver("create an address handle", failure))?;
        Ok(AddressHandle(Arc::new(Inner { _object: object, pd: self.clone(), path: *path, name })))
    }
}

impl AddressHandle {
    /// What it was made from.
    pub fn path(&self) -> AddressPath {
        self.0.path
    }

    /// Its domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// What a send entry names it by.
    #[doc(hidden)]
    #[inline]
    pub fn handle(&self) -> u64 {
        self.0.name
    }
}

debug_as!(AddressHandle, |it| "AddressHandle({})", it.0.path.peer);

/// The IP header with which every received datagram begins. IPv4's takes the last 20 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingHeader {
    source: IpAddr,
    destination: IpAddr,
    ip_header: IpHeader,
}

impl RoutingHeader {
    /// The payload follows this many bytes, which a receive must have room for too.
    pub const BYTES: usize = ROUTING_HEADER_BYTES;

    /// Reads the start of a received datagram.
    pub fn parse(datagram: &[u8]) -> Result<Self> {
        let invalid = |cause| Error::new(ErrorKind::InvalidInput, "read a routing header", cause);
        let header: &[u8; Self::BYTES] =
            datagram.first_chunk().ok_or_else(|| invalid("there are fewer than 40 bytes"))?;
        let ipv4 = |at: usize| Ipv4Addr::from(std::array::from_fn(|i| header[at + i])).into();
        let ipv6 = |at: usize| Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| header[at + i]));
        let start = u32::from_be_bytes(std::array::from_fn(|i| header[i]));
        let (source, destination, fields) = match (header[0] >> 4, header[20]) {
            (6, _) => (
                ipv6(8).into(),
                ipv6(24).into(),
                IpFields::new((start >> 20) as u8, header[7], start),
            ),
            (_, 0x45) => (ipv4(32), ipv4(36), IpFields::new(header[21], header[28], 0)),
            _ => return Err(invalid("the bytes hold neither an IPv4 nor an IPv6 header")),
        };
        Ok(Self { source, destination, ip_header: IpHeader(fields) })
    }

    /// The sender's address.
    pub fn source(&self) -> IpAddr {
        self.source
    }

    /// The local address or the multicast group to which it was sent.
    pub fn destination(&self) -> IpAddr {
        self.destination
    }

    /// The traffic class, hop limit and flow label with which it arrived.
    pub fn ip_header(&self) -> IpHeader {
        self.ip_header
    }
}

impl Device {
    /// The path back to a datagram's sender, with the datagram's DSCP and flow label. On InfiniBand,
    /// add the [sender's LID](crate::Completion::peer_lid).
    pub fn reply_path(&self, port: u8, header: &RoutingHeader) -> Result<AddressPath> {
        let RoutingHeader { source, destination, ip_header: IpHeader(came) } = *header;
        let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let suits = |ours: IpAddr| {
            ours.is_ipv4() == source.is_ipv4() && is_link_local(ours) == is_link_local(source)
        };
        // A group, and an address in 127.0.0.0/8, has no entry of its own.
        let may_lack_entry = destination.is_multicast() || destination.is_loopback();
        let gids = if may_lack_entry { self.gids(port)? } else { Vec::new() };
        let own = gids.iter().position(|gid| *gid == Some(destination));
        let index = match own.or_else(|| gids.iter().position(|gid| gid.is_some_and(suits))) {
            Some(index) => index as u16,
            None => self.find_gid(port, destination)?,
        };
        let back = IpFields::new(came.traffic_class - came.ecn(), 0, came.flow_label);
        Ok(AddressPath::new(index, source).port(port).ip_header(IpHeader(back)))
    }
}
