//! Finding a datagram service's queue pair by its address and port.

use std::net::IpAddr;
use std::time::Duration;

use winverbs_abi::limits::{ANSWER_DATA, LOOKUP_DATA};
use winverbs_abi::{EndpointAnswer, EndpointInfo, EndpointLookup};

use super::queue_pair::with_port;
use super::{Endpoint, QpName, params};
use crate::{AddressPath, DATAGRAM_QKEY, Error, ErrorKind, MULTICAST_QP, Pending, Result};

/// Where to send datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Destination {
    /// The local port.
    pub port: u8,
    /// The local address, by its index in the GID table.
    pub gid_index: u16,
    /// The peer's address, or a multicast group.
    pub address: IpAddr,
    /// The queue pair that receives.
    pub qp_number: u32,
    /// The key that it expects.
    pub qkey: u32,
    /// On InfiniBand, where `address` is no GID: the GID, the LID and the service level.
    infiniband: Option<(IpAddr, u16, u8)>,
}

impl Destination {
    /// For [an address handle](crate::ProtectionDomain::create_address_handle).
    pub fn path(&self) -> AddressPath {
        let (peer, lid, service_level) = self.infiniband.unwrap_or((self.address, 0, 0));
        AddressPath::new(self.gid_index, peer).port(self.port).lid(lid, service_level)
    }

    fn found(info: &EndpointInfo) -> Self {
        Self {
            port: info.qp.port,
            gid_index: info.qp.gid_index,
            address: info.peer.ip.address(),
            qp_number: info.qp.peer_qp,
            qkey: info.peer_qkey,
            infiniband: (info.qp.peer_lid != 0)
                .then(|| (info.qp.peer_gid.address(), info.qp.peer_lid, info.qp.service_level)),
        }
    }
}

impl Endpoint {
    /// Asks the service that a [datagram endpoint](crate::Provider::create_datagram_endpoint) has
    /// resolved, with up to 180 bytes for it. Its own data is then in [`peer`](Self::peer).
    pub fn lookup(&self, private_data: &[u8], timeout: Duration) -> Result<Destination> {
        self.start_lookup(private_data)?.wait(timeout)
    }

    /// The overlapped form of [`lookup`](Self::lookup).
    pub fn start_lookup(&self, private_data: &[u8]) -> Result<Pending<Destination>> {
        const ACTION: &str = "look up";

        let data = params::private_data(ACTION, private_data, LOOKUP_DATA)?;
        self.identity.log("looking up");
        let lookup = EndpointLookup { endpoint: self.handle(), data };
        self.start((ACTION, Some(ACTION)), lookup, "lookup answered", |info| {
            Destination::found(&info)
        })
    }

    /// A group's destination from the endpoint's address.
    pub(crate) fn group_destination(&self, group: IpAddr) -> Result<Destination> {
        const ACTION: &str = "join a group";
        let info = with_port(*self.identity.info.lock(), ACTION)?;
        let (port, local) = (info.qp.port, info.local.ip.address());
        if local.is_ipv4() != group.is_ipv4() {
            let cause = format!("{group} is not in the family of the local address, {local}");
            return Err(Error::new(ErrorKind::InvalidInput, ACTION, cause));
        }
        // Loopback's table has 127.0.0.1 for all of its IPv4 addresses.
        let gids = self.device()?.gids(port)?;
        let gid_index = gids.iter().position(|gid| *gid == Some(local)).unwrap_or(0) as u16;
        Ok(Destination {
            port,
            gid_index,
            address: group,
            qp_number: MULTICAST_QP,
            qkey: DATAGRAM_QKEY,
            infiniband: None,
        })
    }

    /// Answers a lookup from a datagram listener with a queue pair whose key is
    /// [`DATAGRAM_QKEY`](crate::DATAGRAM_QKEY), and up to 136 bytes. Nothing follows.
    pub fn answer<'a>(&self, qp: impl Into<QpName<'a>>, private_data: &[u8]) -> Result<()> {
        const ACTION: &str = "answer the lookup";
        let data = params::private_data(ACTION, private_data, ANSWER_DATA)?;
        let (endpoint, qp_number) = (self.object.handle, qp.into().number);
        let answer = EndpointAnswer { endpoint, qp_number, data, ..<_>::default() };
        self.object.session.call(ACTION, answer)?;
        self.identity.log("answered");
        Ok(())
    }
}
