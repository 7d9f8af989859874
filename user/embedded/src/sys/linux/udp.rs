//! A UDP socket set up for RoCEv2.
//!
//! It is never connected and always sets "don't fragment". Linux then gives a datagram the IPv4
//! identification 0, and segment i of a segmented send i, which the ICRC depends on.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU8, AtomicU32, Ordering::Relaxed};

use socket2::{Domain, Socket, Type};

use super::private::Private;
use winverbs_abi::IpFields;
use winverbs_framework::network::control::{self, Kind, Messages, Settable};
use winverbs_framework::network::{Flow, Reach};

use super::{Inbox, checked};
use crate::sys::Sharing;
use crate::sys::udp::{group_address, join_group, size_buffers};

const UDP_NO_CHECK6_RX: i32 = 102;
/// `UDP_SEGMENT`, and the type of its value.
pub(in crate::sys) const SEGMENT_OPTION: i32 = 103;
pub(in crate::sys) type SegmentBytes = u16;
pub(super) const UDP_GRO: i32 = 104;
/// Errors are read after the data that came before them, but not put off for ever.
const READS_BEFORE_ERRORS: u32 = 64;

pub(crate) struct Udp {
    pub(in crate::sys) socket: Private<Socket>,
    pub(in crate::sys) address: SocketAddr,
    pub(in crate::sys) can_segment: AtomicBool,
    /// A [`Settable`].
    pub(in crate::sys) settable: AtomicU8,
    pub(in crate::sys) sees_marks: bool,
    /// Bytes of the send buffer that are known to be free.
    pub(in crate::sys) send_room: AtomicIsize,
    /// 0 if the error queue is thought empty, or else 1 + the reads that have put it off.
    errors_put_off: AtomicU32,
}

impl Udp {
    pub(crate) fn bind(address: SocketAddr, sharing: Sharing) -> io::Result<Self> {
        Self::bind_after(address, |socket| socket.set_reuse_address(sharing == Sharing::Shared))
    }

    /// Linux's IPv4 headers can be predicted, and it can be told to take zero checksums.
    pub(crate) fn reach(&self) -> Reach {
        Reach::All
    }

    pub(in crate::sys) fn raw_sender(&self) -> Option<&Socket> {
        None
    }

    pub(crate) fn send_raw(&self, _: (&Flow, IpFields), _: &[u8], _: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn bind_after(
        address: SocketAddr,
        prepare: impl FnOnce(&Socket) -> io::Result<()>,
    ) -> io::Result<Self> {
        let domain = Domain::for_address(address);
        let socket = Private::open(|| Socket::new(domain, Type::DGRAM.nonblocking(), None))?;
        prepare(&socket)?;
        socket.bind(&address.into())?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        size_buffers(&socket, address.ip())?;
        if address.is_ipv4() {
            set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
            set_option(&socket, libc::IPPROTO_IP, libc::IP_RECVERR, 1)?;
        } else {
            // RoCE peers send no UDP checksum.
            set_option(&socket, libc::IPPROTO_UDP, UDP_NO_CHECK6_RX, 1)?;
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, 1)?;
        }
        // Between instances the fields travel in an address header.
        let sees_marks = !address.ip().is_loopback() && show_fields(&socket, address.is_ipv4());
        // Kernels without the offloads are only slower.
        let _ = set_option(&socket, libc::IPPROTO_UDP, UDP_GRO, 1);
        let can_segment = set_option(&socket, libc::IPPROTO_UDP, SEGMENT_OPTION, 0).is_ok().into();
        Ok(Self {
            socket,
            address,
            can_segment,
            settable: (Settable::All as u8).into(),
            sees_marks,
            send_room: 0.into(),
            errors_put_off: AtomicU32::new(0),
        })
    }

    /// Binds the group itself, since a wildcard would take what is meant for closed ports.
    pub(crate) fn join(interface: u32, address: IpAddr, group: IpAddr) -> io::Result<Self> {
        let udp = Self::bind(group_address(group, interface), Sharing::Shared)?;
        // Not the same group on an interface that another socket has joined.
        match group {
            IpAddr::V4(_) => udp.socket.set_multicast_all_v4(false)?,
            // Before Linux 5.7 this needs a privilege, and only such strays come of doing without.
            IpAddr::V6(_) => drop(udp.socket.bind_device_by_index_v6(NonZero::new(interface))),
        }
        join_group(&udp.socket, interface, address, group).map(|()| udp)
    }

    #[inline]
    pub(crate) fn send(
        &self,
        (to, ip): (SocketAddr, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> io::Result<()> {
        let mut attempts = 0;
        loop {
            let Err(error) = self.try_send((to, ip), bytes, segment_bytes) else { return Ok(()) };
            attempts += 1;
            match error.raw_os_error() {
                // The device cannot segment. The ICRCs of this batch assume that it does, so
                // the batch is lost, and its retransmission goes singly.
                Some(libc::EIO) if bytes.len() > segment_bytes => {
                    self.can_segment.store(false, Relaxed);
                    return Err(error);
                }
                Some(libc::EAGAIN) => return Err(error),
                _ if attempts == 3 => return Err(error),
                // An ICMP error about an earlier datagram, to any peer, fails the next call.
                _ => self.note_error(),
            }
        }
    }

    /// Fills the inbox without waiting, and returns its bytes if anything had arrived.
    #[inline]
    pub(crate) fn receive(&self, inbox: &mut Inbox, many: bool) -> Option<usize> {
        let mut result = inbox.receive(self, many);
        if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            self.note_error();
            result = inbox.receive(self, many);
        }
        let put_off = self.errors_put_off.load(Relaxed);
        if put_off == 0 {
            return result.ok();
        }
        if result.is_ok() && put_off < READS_BEFORE_ERRORS {
            self.errors_put_off.store(put_off + 1, Relaxed);
            return result.ok();
        }
        self.errors_put_off.store(0, Relaxed);
        if result.is_err() {
            inbox.clear();
        }
        let has_error = inbox.append_error(self);
        result.ok().or(has_error.then_some(0))
    }

    pub(crate) fn note_error(&self) {
        self.errors_put_off.fetch_max(1, Relaxed);
    }
}

/// Those of the traffic class, the hop limit and the flow label.
const fn field_kinds(is_ipv4: bool) -> [Kind; 3] {
    use libc::{IP_TOS, IP_TTL, IPV6_FLOWINFO, IPV6_HOPLIMIT, IPV6_TCLASS, SOL_IP, SOL_IPV6};
    let label = [SOL_IPV6, IPV6_FLOWINFO];
    match is_ipv4 {
        true => [[SOL_IP, IP_TOS], [SOL_IP, IP_TTL], label],
        false => [[SOL_IPV6, IPV6_TCLASS], [SOL_IPV6, IPV6_HOPLIMIT], label],
    }
}

/// Tells whether the traffic class will be shown. A sandbox may lack any of these.
fn show_fields(socket: &Socket, is_ipv4: bool) -> bool {
    use libc::{IP_RECVTOS, IP_RECVTTL, IPV6_FLOWINFO, IPV6_RECVHOPLIMIT, IPV6_RECVTCLASS};
    let (level, class, others) = match is_ipv4 {
        true => (libc::SOL_IP, IP_RECVTOS, &[IP_RECVTTL][..]),
        false => (libc::SOL_IPV6, IPV6_RECVTCLASS, &[IPV6_RECVHOPLIMIT, IPV6_FLOWINFO][..]),
    };
    others.iter().for_each(|name| _ = set_option(socket, level, *name, 1));
    set_option(socket, level, class, 1).is_ok()
}

/// Linux refuses a flow label once any program in the namespace has leased one for itself.
#[inline]
pub(in crate::sys) fn set_fields(
    control: &mut Messages,
    is_ipv4: bool,
    ip: IpFields,
    can: Settable,
) {
    let [class, hops, label] = field_kinds(is_ipv4);
    let own_label = if can == Settable::All && !is_ipv4 { ip.flow_label.to_be() } else { 0 };
    let wanted =
        [(class, ip.traffic_class.into()), (hops, ip.hop_limit.into()), (label, own_label)];
    for (kind, value) in wanted.into_iter().filter(|it| it.1 != 0 && can != Settable::Nothing) {
        control.push::<u32>(kind, value);
    }
}

#[inline]
pub(super) fn read_fields(control: &[u8], is_ipv4: bool) -> IpFields {
    let [class, hops, label] = field_kinds(is_ipv4);
    let [class, hops] = [class, hops].map(|kind| control::small_value(control, kind).unwrap_or(0));
    IpFields::new(class, hops, control::value(control, label).map_or(0, u32::from_be))
}

fn set_option(socket: &Socket, level: i32, name: i32, value: i32) -> io::Result<()> {
    let (value, length) = ((&raw const value).cast(), size_of::<i32>() as libc::socklen_t);
    // SAFETY: the pointer and the length describe an `i32` that outlives the call.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) }).map(drop)
}
