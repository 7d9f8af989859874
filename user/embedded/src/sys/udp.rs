//! What a UDP socket does alike on every system.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, sendto};
use socket2::{Domain, MsgHdr, Socket, Type};
use winverbs_abi::IpFields;
use winverbs_framework::network::control::{Messages, Settable};
use winverbs_framework::network::{Flow, on_interface};
use winverbs_roce::UDP_PORT;

use super::{SEGMENT_OPTION, SegmentBytes, Sharing, Udp, set_fields};

/// The limit of older kernels.
const MAX_SEGMENTS: usize = 64;
/// The system grants what its limit allows. From another machine, what the socket holds bounds the rate
/// on a long path.
const LOCAL_BUFFER_BYTES: usize = 4 << 20;
pub(super) const RECEIVE_BUFFER_BYTES: usize = 16 << 20;
/// Less than an interface's usual queue of 1,000 packets, so that a sender waits here and is not dropped
/// there.
pub(super) const SEND_BUFFER_BYTES: usize = 256 << 10;

pub(super) const IPPROTO_UDP: i32 = 17;

impl Udp {
    /// A socket that sends to multicast groups, from a port that the system picks.
    pub(crate) fn multicast_sender(interface: u32, source: IpAddr) -> io::Result<Self> {
        let udp = Self::bind(on_interface(source, 0, interface), Sharing::Exclusive)?;
        udp.can_segment.store(false, Relaxed);
        udp.raw_sender().map_or(Ok(()), |raw| choose_interface(raw, interface, source))?;
        choose_interface(&udp.socket, interface, source).map(|()| udp)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn receive_buffer_bytes(&self) -> usize {
        self.socket.recv_buffer_size().unwrap_or(0)
    }

    /// 0 while the send buffer is too full.
    #[inline]
    pub(crate) fn max_segments(&self) -> usize {
        match self.can_segment.load(Relaxed) {
            _ if self.send_room.load(Relaxed) <= 0 && !self.find_send_room() => 0,
            true => MAX_SEGMENTS,
            false => 1,
        }
    }

    pub(crate) fn sees_marks(&self) -> bool {
        self.sees_marks
    }

    /// If the system refuses the fields but takes the send with fewer, later sends set only those.
    #[inline]
    pub(super) fn try_send(
        &self,
        (to, ip): (SocketAddr, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> io::Result<usize> {
        let known = Settable::from_code(self.settable.load(Relaxed));
        let mut settable = if ip == IpFields::DEFAULT { Settable::Nothing } else { known };
        loop {
            let mut control = Messages::default();
            if bytes.len() > segment_bytes {
                control.push([IPPROTO_UDP, SEGMENT_OPTION], segment_bytes as SegmentBytes);
            }
            set_fields(&mut control, to.is_ipv4(), ip, settable);
            match (self.send_with(to, &control, bytes, segment_bytes), settable.fewer()) {
                (Err(error), Some(fewer)) if error.kind() == ErrorKind::InvalidInput => {
                    settable = fewer
                }
                (result, _) => {
                    if result.is_ok() && ip != IpFields::DEFAULT && settable < known {
                        self.settable.store(settable as u8, Relaxed);
                    }
                    return result;
                }
            }
        }
    }

    #[inline]
    fn send_with(
        &self,
        to: SocketAddr,
        control: &Messages,
        bytes: &[u8],
        segment_bytes: usize,
    ) -> io::Result<usize> {
        let socket: &Socket = &self.socket;
        // At least what the system charges, for the data and for each datagram.
        let cost = 2 * bytes.len() + 1024 * bytes.len().div_ceil(segment_bytes.max(1)).max(1);
        self.send_room.fetch_sub(cost as isize, Relaxed);
        if control.as_bytes().is_empty() {
            return Ok(sendto(socket, bytes, SendFlags::empty(), &to)?);
        }
        let (to, data) = (to.into(), [IoSlice::new(bytes)]);
        let message = MsgHdr::new().with_addr(&to).with_buffers(&data);
        socket.sendmsg(&message.with_control(control.as_bytes()), 0)
    }

    /// A socket counts as writable while half of its buffer is free.
    #[cold]
    fn find_send_room(&self) -> bool {
        let socket: &Socket = &self.socket;
        let mut watched = [PollFd::new(socket, PollFlags::WRNORM)];
        // An ICMP error that waits makes the socket ready too. If the call fails, the next send says why.
        let is_full = poll(&mut watched, Some(&Timespec::default())).is_ok()
            && !watched[0].revents().intersects(PollFlags::WRNORM | PollFlags::NVAL);
        if !is_full {
            self.send_room.store(socket.send_buffer_size().unwrap_or(0) as isize / 2, Relaxed);
        }
        !is_full
    }
}

pub(super) fn size_buffers(socket: &Socket, own: IpAddr) -> io::Result<()> {
    let (receive, send) = match own.is_loopback() {
        true => (LOCAL_BUFFER_BYTES, LOCAL_BUFFER_BYTES),
        false => (RECEIVE_BUFFER_BYTES, SEND_BUFFER_BYTES),
    };
    socket.set_recv_buffer_size(receive).and_then(|()| socket.set_send_buffer_size(send))
}

/// Makes a socket a member of a group on the interface that has this index and address.
pub(super) fn join_group(
    socket: &Socket,
    interface: u32,
    address: IpAddr,
    group: IpAddr,
) -> io::Result<()> {
    match (group, address) {
        (IpAddr::V4(group), IpAddr::V4(address)) => socket.join_multicast_v4(&group, &address),
        (IpAddr::V6(group), _) => socket.join_multicast_v6(&group, interface),
        _ => Err(ErrorKind::AddrNotAvailable.into()),
    }
}

/// Has a socket's multicast leave by one interface. By default it comes back to this machine too.
fn choose_interface(socket: &Socket, interface: u32, source: IpAddr) -> io::Result<()> {
    match source {
        IpAddr::V4(source) => socket.set_multicast_if_v4(&source),
        IpAddr::V6(_) => socket.set_multicast_if_v6(interface),
    }
}

/// Asks the routing table, without sending. Linux's loopback has no route for IPv6 groups.
pub(crate) fn probe_group(interface: u32, source: IpAddr, group: IpAddr) -> io::Result<()> {
    if group.is_ipv4() {
        return Ok(());
    }
    let probe = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
    choose_interface(&probe, interface, source)?;
    probe.connect(&group_address(group, interface).into())
}

/// A group's RoCE port, with the interface that a link's own groups need.
pub(super) fn group_address(group: IpAddr, interface: u32) -> SocketAddr {
    match group {
        IpAddr::V4(_) => SocketAddr::new(group, UDP_PORT),
        IpAddr::V6(group) => SocketAddrV6::new(group, UDP_PORT, 0, interface).into(),
    }
}

pub(super) fn flow(source: SocketAddr, destination: SocketAddr) -> Flow {
    Flow {
        source: source.ip(),
        destination: destination.ip(),
        source_port: source.port(),
        destination_port: destination.port(),
    }
}
