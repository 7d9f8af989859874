//! Windows's IP stack, and the link behind it, on which a test plays the other machines.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use etherparse::{Ipv4Header, UdpHeader};
use parking_lot::Mutex;
use winverbs_abi::{IpFields, Status};

use super::host;
use super::socket::{SOCKETS, Socket, bound_to};
use crate::netio;
use crate::rules::{Rule, require, violate};

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// 0 over IPv6.
    pub identification: u16,
    pub ip: IpFields,
    pub may_be_fragmented: bool,
    pub has_checksum: bool,
    pub payload: Vec<u8>,
}

/// Tells from a datagram's source and bytes whether it gets through.
pub type Filter = Box<dyn FnMut(IpAddr, &[u8]) -> bool + Send>;

/// How the machine's network behaves, and what it has done. Unloading the driver resets it.
#[derive(Default)]
pub struct Wire {
    pub filter: Option<Filter>,
    pub lacks_offloads: bool,
    /// It refuses a send that names a traffic class or a hop limit.
    pub sets_only_ecn: bool,
    pub forbids_raw_sockets: bool,
    /// It coalesces, and gives no `UDP_COALESCED_INFO`.
    pub hides_coalescing: bool,
    /// Sends end before their call returns, and not on another thread.
    pub sends_at_once: bool,
    /// The other machines that answer with "port unreachable". The rest are silent.
    pub closed: Vec<IpAddr>,
    /// What has been sent to other machines.
    pub outbound: Vec<Packet>,
    pub send_calls: usize,
    pub packets_sent: usize,
}

static WIRE: Mutex<Option<Wire>> = Mutex::new(None);

pub fn with_wire<T>(change: impl FnOnce(&mut Wire) -> T) -> T {
    change(WIRE.lock().get_or_insert_default())
}

/// Windows counts them for each path, from a random start.
fn next_identification() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0x5000);
    NEXT.fetch_add(1, SeqCst)
}

/// Packets between the same two ports arrive together. Each but the last is as long as the first.
pub fn receive(train: &[Packet]) {
    let Some(&Packet { from, to, ip, has_checksum, ref payload, .. }) = train.first() else {
        return;
    };
    let with_header = |packet: &Packet| {
        let length = (UdpHeader::LEN + packet.payload.len()) as u16;
        let header = UdpHeader {
            source_port: from.port(),
            destination_port: to.port(),
            length,
            checksum: has_checksum.into(),
        };
        [&header.to_bytes()[..], &packet.payload].concat()
    };
    if let Some(raw) = bound_to((to.ip(), 0).into()).filter(|_| to.is_ipv6()) {
        train.iter().for_each(|one| {
            raw.indicate(((from.ip(), 0).into(), to.ip(), ip), &[&[&with_header(one)]], None)
        });
    }
    // RFC 8200 has a receiver drop those.
    if to.is_ipv6() && !has_checksum {
        return;
    }
    let all: Vec<_> = SOCKETS.lock().values().cloned().collect();
    let is_for = |socket: &&std::sync::Arc<Socket>| {
        socket.address.get() == Some(&to) || socket.options().multicast.groups.contains(&to.ip())
    };
    let packets: Vec<_> = train.iter().map(|packet| &packet.payload[..]).collect();
    for socket in all.iter().filter(is_for) {
        if socket.options().coalesces && packets.len() > 1 && !to.ip().is_multicast() {
            let is_announced = !with_wire(|wire| wire.hides_coalescing);
            socket.indicate(
                (from, to.ip(), ip),
                &[&packets],
                is_announced.then_some(payload.len() as u32),
            );
        } else {
            socket.indicate((from, to.ip(), ip), &Vec::from_iter(packets.chunks(1)), None);
        }
    }
}

impl Socket {
    /// One buffer of a send, as the packets that leave. A raw one is rewritten in place.
    fn packets_of(
        &self,
        (to, fields): (SocketAddr, IpFields),
        bytes: &mut [u8],
        segment_bytes: Option<usize>,
    ) -> Result<Vec<Packet>, Status> {
        let (from, options) =
            (*self.address.get().ok_or(Status::INVALID_DEVICE_STATE)?, self.options());
        if !self.is_raw {
            let packet = |payload: &[u8]| Packet {
                from,
                to,
                identification: if self.is_ipv4 { next_identification() } else { 0 },
                ip: fields,
                may_be_fragmented: !options.forbids_fragments,
                has_checksum: true,
                payload: payload.to_vec(),
            };
            return Ok(bytes.chunks(segment_bytes.unwrap_or(usize::MAX)).map(packet).collect());
        }
        let is_modelled = options.includes_header && segment_bytes.is_none();
        require(
            is_modelled,
            Rule::BadArgument,
            "a raw send needs IP_HDRINCL, and cannot be segmented",
        )?;
        let malformed = || {
            violate(Rule::BadArgument, "a raw send is not a UDP datagram from here to its address")
        };
        let (mut ip, rest) = Ipv4Header::from_slice(bytes).map_err(|_| malformed())?;
        let (udp, payload) = UdpHeader::from_slice(rest).map_err(|_| malformed())?;
        let lengths = [ip.total_len, udp.length].map(usize::from);
        let addresses = [ip.source, ip.destination].map(IpAddr::from);
        if addresses != [from.ip(), to.ip()]
            || lengths != [bytes.len(), rest.len()]
            || ip.protocol != etherparse::IpNumber::UDP
        {
            return Err(malformed());
        }
        if ip.identification == 0 {
            ip.identification = next_identification();
        }
        ip.header_checksum = ip.calc_header_checksum();
        let packet = Packet {
            from: (from.ip(), udp.source_port).into(),
            to: (to.ip(), udp.destination_port).into(),
            identification: ip.identification,
            ip: IpFields::new(bytes[1], ip.time_to_live, 0),
            may_be_fragmented: !ip.dont_fragment,
            has_checksum: udp.checksum != 0,
            payload: payload.to_vec(),
        };
        bytes[..ip.header_len()].copy_from_slice(&ip.to_bytes());
        Ok(vec![packet])
    }

    pub(super) fn send(
        &self,
        (to, ip): (SocketAddr, IpFields),
        mut bytes: Vec<u8>,
        segment_bytes: Option<usize>,
    ) -> Result<(), Status> {
        let mut train = self.packets_of((to, ip), &mut bytes, segment_bytes)?;
        let is_closed = with_wire(|wire| {
            wire.packets_sent += train.len();
            train.retain(|one| {
                wire.filter.as_mut().is_none_or(|passes| passes(one.from.ip(), &one.payload))
            });
            wire.closed.contains(&to.ip())
        });
        let Some(&Packet { from, to, .. }) = train.first() else { return Ok(()) };
        if to.ip().is_multicast() {
            require(
                self.options().multicast.has_interface,
                Rule::BadArgument,
                "multicast with no interface chosen",
            )?;
        }
        let report = || bound_to(from).iter().for_each(|sender| sender.indicate_closed_port(to));
        let is_real = self.real.lock().is_some();
        let is_closed = || {
            if is_real {
                host::is_closed(to)
            } else {
                is_closed || netio::interface_of(to.ip()).is_some()
            }
        };
        if to.ip().is_multicast() || bound_to(to).is_some() {
            receive(&train);
        } else if is_closed() {
            train.iter().for_each(|_| report());
        } else if is_real {
            train.iter().for_each(|one| {
                self.send_on_host(to, if self.is_raw { &bytes } else { &one.payload })
            });
        } else {
            with_wire(|wire| wire.outbound.append(&mut train));
        }
        Ok(())
    }
}
