//! Where datagrams go, and where they came from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use winverbs_abi::AhCreate;
use winverbs_abi::ring::ROUTING_HEADER_BYTES;

use crate::host::session::Object;
use crate::{Device, Error, ErrorKind, ProtectionDomain, Result};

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
}

impl AddressPath {
    /// A path from port 1.
    pub fn new(gid_index: u16, peer: IpAddr) -> Self {
        Self { port: 1, gid_index, peer: peer.to_canonical() }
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
    object: Object,
    pd: ProtectionDomain,
    path: AddressPath,
}

impl ProtectionDomain {
    /// A path for the datagrams of this domain's queue pairs. It fails if there is no route.
    pub fn create_address_handle(&self, path: &AddressPath) -> Result<AddressHandle> {
        let Object { session, handle } = self.object();
        let AddressPath { port, gid_index, peer } = *path;
        let create =
            AhCreate { pd: *handle, peer_gid: peer.into(), gid_index, port, ..<_>::default() };
        let created = session
            .call("create an address handle", create)
            .map_err(|error| error.doing(format!("find a path from GID {gid_index} to {peer}")))?;
        let object = session.own(created.handle);
        Ok(AddressHandle(Arc::new(Inner { object, pd: self.clone(), path: *path })))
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
        self.0.object.handle.0
    }
}

debug_as!(AddressHandle, |it| "AddressHandle({})", it.0.path.peer);

/// The IP header with which every received datagram begins. IPv4's takes the last 20 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingHeader {
    source: IpAddr,
    destination: IpAddr,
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
        match (header[0] >> 4, header[20]) {
            (6, _) => Ok(Self { source: ipv6(8).into(), destination: ipv6(24).into() }),
            (_, 0x45) => Ok(Self { source: ipv4(32), destination: ipv4(36) }),
            _ => Err(invalid("the bytes hold neither an IPv4 nor an IPv6 header")),
        }
    }

    /// The sender's address.
    pub fn source(&self) -> IpAddr {
        self.source
    }

    /// The local address or the multicast group to which it was sent.
    pub fn destination(&self) -> IpAddr {
        self.destination
    }
}

impl Device {
    /// The path back to a datagram's sender.
    pub fn reply_path(&self, port: u8, header: &RoutingHeader) -> Result<AddressPath> {
        let RoutingHeader { source, destination } = *header;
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
        Ok(AddressPath::new(index, source).port(port))
    }
}
