//! Which way each datagram of a socket goes: by UDP, or between queue pairs.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use winverbs_abi::limits::GIDS;
use winverbs_stream::datagram::{MOST_BYTES, UdpHeader, encode_source, parse_source};
use winverbs_stream::{Config, Source};

use super::port::Port;
use crate::stream::waiting::Waiters;
use crate::{AddressHandle, Provider, Result};

/// A peer may start again with another queue pair, and nothing tells of that. So one that has been
/// silent for this long is asked again.
const ROUTE_LIFETIME: Duration = Duration::from_secs(5);
/// Beyond this, the peer that was heard from longest ago is forgotten.
const MOST_PEERS: usize = 1024;

pub(super) struct Exchange {
    provider: Provider,
    config: Config,
    ports: BTreeMap<IpAddr, Port>,
    peers: BTreeMap<SocketAddr, Peer>,
    /// What has come by UDP, and the oldest of what has come to the ports.
    pub(super) inbox: VecDeque<(SocketAddr, Vec<u8>)>,
    last_served: Option<IpAddr>,
    scratch: Vec<u8>,
}

struct Peer {
    /// Our address and port as it sees them.
    local: SocketAddr,
    /// The way to its queue pair, once it has named that.
    route: Option<(AddressHandle, u32)>,
    heard: Instant,
}

pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

impl Exchange {
    pub(super) fn new(provider: Provider, config: Config) -> Self {
        let (ports, peers, inbox, last_served, scratch) = Default::default();
        Self { provider, config: config.fitted(), ports, peers, inbox, last_served, scratch }
    }

    /// Makes its entry and its port, if need be.
    fn peer(&mut self, udp: &UdpSocket, address: SocketAddr) -> io::Result<(&mut Peer, &mut Port)> {
        if !self.peers.contains_key(&address) {
            let mut local = canonical(udp.local_addr()?);
            if local.ip().is_unspecified() {
                local = SocketAddr::new(source_for(&self.provider, address)?, local.port());
            }
            if !self.ports.contains_key(&local.ip()) {
                // Loopback has millions of addresses, and each port has its buffers.
                if self.ports.len() >= GIDS.into() {
                    return Err(Errno::NOBUFS.into());
                }
                self.ports.insert(local.ip(), Port::new(&self.provider, local.ip(), &self.config)?);
            }
            if self.peers.len() >= MOST_PEERS {
                let oldest = self.peers.iter().min_by_key(|(_, peer)| peer.heard).map(|it| *it.0);
                oldest.and_then(|oldest| self.peers.remove(&oldest));
            }
            self.peers.insert(address, Peer { local, route: None, heard: Instant::now() });
        }
        let peer = self.peers.get_mut(&address).expect("it has just been added");
        let port = self.ports.get_mut(&peer.local.ip()).expect("a port's peers go with it");
        Ok((peer, port))
    }

    /// Takes completions, and refills an empty inbox. `only` is the peer of a connected socket.
    pub(super) fn advance(
        &mut self,
        waiters: &Arc<Waiters>,
        is_awaited: bool,
        only: Option<SocketAddr>,
    ) {
        let ports = self.ports.len();
        // A port that has failed is made again when a peer next needs it.
        self.ports.retain(|_, port| port.advance(waiters, is_awaited).is_ok());
        if self.ports.len() < ports {
            self.peers.retain(|_, peer| self.ports.contains_key(&peer.local.ip()));
        }
        // In turn, so that no address starves another.
        for is_earlier in [false, true] {
            let last = self.last_served;
            for (ip, port) in self.ports.iter_mut().filter(|it| (Some(*it.0) <= last) == is_earlier)
            {
                while self.inbox.is_empty()
                    && let Ok(Some(qp_number)) = port.take(&mut self.scratch)
                {
                    let Some((source, payload)) = parse_source(&self.scratch) else { continue };
                    if let Some(peer) = self.peers.get_mut(&source)
                        && peer.route.as_ref().is_some_and(|route| route.1 == qp_number)
                    {
                        peer.heard = Instant::now();
                    }
                    if only.is_none_or(|it| (it.ip(), it.port()) == (source.ip(), source.port())) {
                        self.inbox.push_back((source, payload.to_vec()));
                        self.last_served = Some(*ip);
                    }
                }
            }
        }
    }

    /// Learns the sender's queue pair from a UDP datagram, answers it, and keeps its payload.
    pub(super) fn handle_udp(&mut self, udp: &UdpSocket, source: SocketAddr, bytes: &[u8]) {
        let Some((header, payload)) = UdpHeader::parse(bytes) else { return };
        let source = canonical(source);
        if !header.is_answer && self.inbox.len() < self.config.receive_buffer / MOST_BYTES {
            self.inbox.push_back((source, payload.to_vec()));
        }
        // With no way to the peer's queue pair, datagrams go on by UDP.
        let Ok((peer, port)) = self.peer(udp, source) else { return };
        let path = peer.route.take().map_or_else(|| port.path_to(source.ip()), |it| Ok(it.0));
        (peer.route, peer.heard) = (path.ok().map(|it| (it, header.qp_number)), Instant::now());
        if !header.is_answer {
            let (qp_number, mut answer) = (port.qp_number(), Vec::new());
            UdpHeader { is_answer: true, qp_number, source: peer.local.ip() }.encode(&mut answer);
            // The peer's next datagram asks again.
            let _ = send_udp(udp, &answer, source);
        }
    }

    pub(super) fn can_send(&self) -> bool {
        self.ports.values().all(Port::can_send)
    }

    pub(super) fn has_sent_all(&self) -> bool {
        self.ports.values().all(Port::has_sent_all)
    }

    /// `None` if the send queue is full.
    pub(super) fn send(
        &mut self,
        udp: &UdpSocket,
        source: Source<'_>,
        to: SocketAddr,
    ) -> io::Result<Option<usize>> {
        let (length, mut bytes) = (source.remaining(), std::mem::take(&mut self.scratch));
        if length > MOST_BYTES - UdpHeader::length(to.is_ipv4()) {
            return Err(Errno::MSGSIZE.into());
        }
        let append_payload = |bytes: &mut Vec<u8>, mut source: Source<'_>| {
            while source.remaining() > 0 {
                bytes.extend_from_slice(source.take(length));
            }
        };
        let (peer, port) = self.peer(udp, to)?;
        bytes.clear();
        encode_source(peer.local, &mut bytes);
        let is_usable = bytes.len() + length <= port.mtu && peer.heard.elapsed() < ROUTE_LIFETIME;
        match peer.route.as_ref().filter(|_| is_usable) {
            Some(_) if !port.can_send() => return Ok(None),
            Some((path, qp_number)) => {
                append_payload(&mut bytes, source);
                port.send(&bytes, path, *qp_number)?;
            }
            None => {
                bytes.clear();
                let qp_number = port.qp_number();
                UdpHeader { is_answer: false, qp_number, source: peer.local.ip() }
                    .encode(&mut bytes);
                append_payload(&mut bytes, source);
                send_udp(udp, &bytes, to)?;
            }
        }
        self.scratch = bytes;
        Ok(Some(length))
    }
}

fn source_for(provider: &Provider, peer: SocketAddr) -> Result<IpAddr> {
    Ok(provider.resolve(peer)?.local_address()?.ip().to_canonical())
}

/// A full socket drops the datagram, as a full queue further on would.
fn send_udp(udp: &UdpSocket, bytes: &[u8], to: SocketAddr) -> io::Result<()> {
    let to = match to {
        SocketAddr::V4(to) if udp.local_addr()?.is_ipv6() => {
            (to.ip().to_ipv6_mapped(), to.port()).into()
        }
        _ => to,
    };
    match udp.send_to(bytes, to) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}
