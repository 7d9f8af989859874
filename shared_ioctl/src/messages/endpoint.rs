use core::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::{Gid, Handle, QpAttributes, Reserved};
use crate::Status;
use crate::limits::REPLY_DATA;

/// The Q_Key of queue pairs that datagram endpoints name, and of multicast groups.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

layouts! {
    /// An IP address and a port of the connection manager.
    output Address {
        ip: Gid,
        /// The interface of a link-local IPv6 address, or 0.
        scope: u32,
        port: u16,
        reserved: u16,
    }

    output PrivateData { length: u32, bytes: [u8; REPLY_DATA] }

    input EndpointCreate { reserved: Reserved<8> }

    /// Sets the options of an idle endpoint. Each is 0 or 1.
    input EndpointConfigure {
        endpoint: Handle,
        /// It is in the datagram port space, and looks up or answers where others connect.
        is_datagram: u8,
        /// Endpoints that all set this may bind one port while none listens.
        reuse_address: u8,
        /// `::` stands for IPv6 addresses alone.
        ipv6_only: u8,
        reserved: Reserved<13>,
    }

    /// Takes a local address. Port 0 picks a free one. `0.0.0.0` stands for every IPv4 address,
    /// and `::` for every address.
    input EndpointBind { endpoint: Handle, address: Address }

    /// Records the path to a peer. An idle endpoint is bound to the address that routing picks.
    /// If `endpoint` is none, a new one is made, which stays only if this succeeds.
    input EndpointResolve {
        endpoint: Handle,
        peer: Address,
        /// The partition to connect in; 0 takes the first in the port's table.
        pkey: u16,
        reserved: Reserved<6>,
    }

    input EndpointListen {
        endpoint: Handle,
        /// Requests that may wait unseen, at most [`BACKLOG`](crate::limits::BACKLOG).
        backlog: u32,
        /// 1 to serve this machine alone.
        local_only: u8,
        reserved: Reserved<3>,
    }

    /// Completes when the idle endpoint `spare` has taken over a connection request. If `spare` is
    /// none, a new one is made, which stays only if this succeeds.
    input EndpointGetRequest { listener: Handle, spare: Handle }

    input ConnectParameters {
        endpoint: Handle,
        /// The queue pair for the driver to move, or none if the caller moves `qp_number` itself.
        qp: Handle,
        qp_number: u32,
        /// An upper bound in bytes for a request, or 0 for the port's MTU.
        mtu: u16,
        responder_resources: u8,
        initiator_depth: u8,
        /// For both ends. Ignored on accept.
        retry_count: u8,
        /// For the peer, when it finds no receive posted here.
        rnr_retry_count: u8,
        /// For both ends. Ignored on accept.
        ack_timeout: u8,
        /// 1 to have `qp` flushed when the connection ends, unless the endpoint's destruction ends it.
        flushes_at_end: u8,
        /// 1 to leave the endpoint resolved if the request finds no listener.
        is_patient: u8,
        /// For the packets of both ends. Ignored on accept.
        traffic_class: u8,
        reserved: Reserved<9>,
        /// 1 to tell the peer that the queue pair has a shared receive queue.
        shared_receives: u8,
        data: PrivateData,
    }

    /// Sends a connection request, and completes when the peer replies.
    input EndpointConnect { parameters: ConnectParameters }

    /// On the passive side, replies and completes when the peer confirms. On the active side,
    /// confirms a reply; only the endpoint and the queue pair matter then.
    input EndpointAccept { parameters: ConnectParameters }

    input EndpointReject { endpoint: Handle, data: PrivateData }

    /// Moves `qp`, if given, to the error state at once. Completes when the peer has
    /// disconnected too, or has not answered in time.
    input EndpointDisconnect { endpoint: Handle, qp: Handle }

    /// Completes when the connection has ended.
    input EndpointDisconnectNotify { endpoint: Handle }

    /// Completes when the peer has disconnected or the endpoint has ended, from any state. It
    /// fails with the cause, if that is not a disconnect, a rejection of ours, or an answer.
    input EndpointEndNotify { endpoint: Handle }

    /// Takes the peer's confirmation of our reply as given, because its data has come.
    input EndpointEstablish { endpoint: Handle }

    /// Asks a datagram service for its queue pair, and completes when it answers.
    input EndpointLookup { endpoint: Handle, data: PrivateData }

    /// Answers a lookup, which ends the endpoint.
    input EndpointAnswer { endpoint: Handle, qp_number: u32, reserved: Reserved<4>, data: PrivateData }

    input EndpointQuery { endpoint: Handle }

    output EndpointInfo {
        endpoint: Handle,
        /// 0 until the endpoint has a specific address.
        device_guid: u64,
        local: Address,
        peer: Address,
        /// What the queue pair needs, as far as the exchange has settled it. The depths are the
        /// peer's, swapped to the local point of view.
        qp: QpAttributes,
        pkey: u16,
        /// The [`reason`](crate::cm::reason) in the peer's rejection, or 0.
        reject_reason: u16,
        /// An [`EndpointState`].
        state: u8,
        reserved: [u8; 3],
        /// 1 if the peer's messages bear the mark of WinVerbs.
        peer_is_winverbs: u8,
        /// 1 if the peer is not known to be WinVerbs, and the host can reach no other.
        lacks_raw_socket: u8,
        /// 1 in the datagram port space.
        is_datagram: u8,
        /// 1 if the peer's queue pair has a shared receive queue.
        peer_shares_receives: u8,
        /// From the answer to a lookup.
        peer_qkey: u32,
        /// From the peer's last message. No length travels, so this is the whole padded field.
        data: PrivateData,
    }
}

codes! {
    /// The state of an endpoint.
    #[non_exhaustive]
    EndpointState: u8 {
        /// New.
        Idle = 0,
        /// Has a local address.
        AddressBound = 1,
        /// Has a path to a peer.
        RouteResolved = 2,
        /// Takes connection requests.
        Listening = 3,
        /// Waits to take over a listener's next request.
        Queued = 4,
        /// Has sent a request.
        ActiveConnect = 5,
        /// Has received a request.
        PassiveConnect = 6,
        /// The connection is established.
        Connected = 7,
        /// Has disconnected, and waits for the peer to do so.
        ActiveDisconnect = 8,
        /// The peer has disconnected.
        PassiveDisconnect = 9,
        /// The connection has ended, or was never made.
        Disconnected = 10,
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let scope = match address {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(address) => address.scope_id(),
        };
        Self { ip: address.ip().into(), scope, port: address.port(), reserved: 0 }
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        match address.ip.address() {
            IpAddr::V4(ip) => (ip, address.port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, address.port, 0, address.scope).into(),
        }
    }
}

impl PrivateData {
    pub fn new(data: &[u8]) -> Result<Self, Status> {
        let mut new = Self { length: data.len() as u32, ..Self::default() };
        new.bytes.get_mut(..data.len()).ok_or(Status::INVALID_BUFFER_SIZE)?.copy_from_slice(data);
        Ok(new)
    }

    /// The data, unless it is longer than `limit`.
    pub fn within(&self, limit: usize) -> Result<&[u8], Status> {
        let data = self.bytes.get(..self.length as usize);
        data.filter(|data| data.len() <= limit).ok_or(Status::INVALID_BUFFER_SIZE)
    }
}
