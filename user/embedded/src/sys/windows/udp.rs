//! A UDP socket set up for RoCEv2.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::windows::io::AsRawSocket;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use socket2::{Domain, Socket, Type};
use windows_sys::Win32::Networking::WinSock::{
    FD_READ, IP_DONTFRAGMENT, IP_PKTINFO, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, IPV6_DONTFRAG,
    IPV6_PKTINFO, LPFN_WSARECVMSG, LPWSAOVERLAPPED_COMPLETION_ROUTINE, POLLRDNORM,
    SIO_GET_EXTENSION_FUNCTION_POINTER, SO_EXCLUSIVEADDRUSE, SO_REUSEADDR, SOCKET, SOL_SOCKET,
    UDP_RECV_MAX_COALESCED_SIZE, UDP_SEND_MSG_SIZE, WSAEINVAL, WSAEMSGSIZE, WSAEOPNOTSUPP,
    WSAEventSelect, WSAID_WSARECVMSG, WSAIoctl, WSAMSG, setsockopt,
};
use windows_sys::Win32::System::IO::OVERLAPPED;
use winverbs_abi::IpFields;
use winverbs_framework::network::MAX_BATCH_BYTES;
use winverbs_framework::network::control::{Settable, windows as fields};

use super::event::Event;
use super::poller::{poll, watch_for};
use super::raw::Raw;
use super::undelivered::{self, Undelivered};
use super::{Inbox, SharedMemory, checked, wine};
use crate::sys::Sharing;
use crate::sys::udp::{group_address, join_group, size_buffers};

pub(in crate::sys) const SEGMENT_OPTION: i32 = UDP_SEND_MSG_SIZE;
pub(in crate::sys) type SegmentBytes = u32;
pub(in crate::sys) use fields::set as set_fields;
const READS_PER_TURN: usize = 16;
/// Reports are given after the data that came before them, but not put off for ever.
const TURNS_BEFORE_REPORTS: u32 = 64;

type ReceiveMessage = unsafe extern "system" fn(
    SOCKET,
    *mut WSAMSG,
    *mut u32,
    *mut OVERLAPPED,
    LPWSAOVERLAPPED_COMPLETION_ROUTINE,
) -> i32;

pub(crate) struct Udp {
    pub(in crate::sys) socket: Socket,
    pub(super) raw: Raw,
    /// It has been allowed to coalesce, so what it receives may be several datagrams.
    pub(super) has_coalesced: bool,
    pub(in crate::sys) address: SocketAddr,
    pub(super) receive_message: ReceiveMessage,
    pub(in crate::sys) can_segment: AtomicBool,
    /// A [`Settable`].
    pub(in crate::sys) settable: AtomicU8,
    pub(in crate::sys) sees_marks: bool,
    /// Bytes of the send buffer that are known to be free.
    pub(in crate::sys) send_room: AtomicIsize,
    undelivered: Undelivered,
    closed_ports: wine::ClosedPorts,
    reports_put_off: AtomicU32,
    on_arrival: OnceLock<Arc<Event>>,
    /// What lets this user's other processes find the socket.
    pub(super) offer: Option<SharedMemory>,
}

impl Udp {
    pub(crate) fn bind(mut address: SocketAddr, sharing: Sharing) -> io::Result<Self> {
        let name = wine::exact(address);
        let socket = Socket::new(Domain::for_address(name), Type::DGRAM, None)?;
        if name != address {
            socket.set_only_v6(false)?;
        }
        socket.set_nonblocking(true)?;
        let option = if sharing == Sharing::Shared { SO_REUSEADDR } else { SO_EXCLUSIVEADDRUSE };
        set_option(&socket, SOL_SOCKET, option, 1)?;
        socket.bind(&name.into()).map_err(as_in_use)?;
        address.set_port(socket.local_addr()?.as_socket().unwrap_or(address).port());
        size_buffers(&socket, address.ip())?;
        match address {
            _ if address.ip().is_loopback() || sharing == Sharing::Shared => {}
            SocketAddr::V4(_) => set_option(&socket, IPPROTO_IP, IP_DONTFRAGMENT, 1)?,
            SocketAddr::V6(_) => set_option(&socket, IPPROTO_IPV6, IPV6_DONTFRAG, 1)?,
        }
        Self::new(socket, address)
    }

    pub(super) fn new(socket: Socket, address: SocketAddr) -> io::Result<Self> {
        // On loopback not all is RoCE, so a train that came unannounced could not be split.
        let ip = address.ip();
        let may_coalesce = !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast());
        // Versions without the offloads are only slower.
        let coalesce = || {
            set_option(&socket, IPPROTO_UDP, UDP_RECV_MAX_COALESCED_SIZE, MAX_BATCH_BYTES as u32)
        };
        // Between instances the fields travel in an address header.
        let level = if address.is_ipv4() { IPPROTO_IP } else { IPPROTO_IPV6 };
        let [_, _, sees_marks] =
            [fields::RECEIVE_TRAFFIC_CLASS, fields::RECEIVE_HOP_LIMIT, fields::ECN]
                .map(|option| !ip.is_loopback() && set_option(&socket, level, option, 1).is_ok());
        Ok(Self {
            raw: Raw::open(address),
            has_coalesced: may_coalesce && coalesce().is_ok(),
            can_segment: set_option(&socket, IPPROTO_UDP, UDP_SEND_MSG_SIZE, 0).is_ok().into(),
            settable: (Settable::All as u8).into(),
            sees_marks,
            send_room: 0.into(),
            receive_message: find_receive_message(&socket)?,
            socket,
            address,
            undelivered: Undelivered::default(),
            closed_ports: wine::ClosedPorts::default(),
            reports_put_off: AtomicU32::new(0),
            on_arrival: OnceLock::new(),
            offer: None,
        })
    }

    /// Windows cannot bind a group, so this binds every address. It then also takes what is meant
    /// for closed ports, and so has to learn where each datagram was going.
    pub(crate) fn join(interface: u32, address: IpAddr, group: IpAddr) -> io::Result<Self> {
        let (everywhere, level, option): (IpAddr, _, _) = match group {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), IPPROTO_IP, IP_PKTINFO),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), IPPROTO_IPV6, IPV6_PKTINFO),
        };
        let name = if wine::binds_groups() { group } else { everywhere };
        let scope = if wine::binds_groups() { interface } else { 0 };
        let udp = Self::bind(group_address(name, scope), Sharing::Shared)?;
        if name == everywhere {
            set_option(&udp.socket, level, option, 1)?;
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
        let is_message = undelivered::is_cm_message(bytes);
        if is_message {
            self.undelivered.keep_message(to, bytes);
        }
        if self.closed_ports.detect(to, is_message) {
            self.undelivered.note_closed_port(to);
            self.on_arrival.get().inspect(|event| event.set());
            return Ok(());
        }
        let (to, _turn) = (wine::exact(to), wine::take_turn_to_send());
        let Err(error) = self.try_send((to, ip), bytes, segment_bytes) else { return Ok(()) };
        let is_refused =
            matches!(error.raw_os_error(), Some(WSAEINVAL | WSAEMSGSIZE | WSAEOPNOTSUPP));
        if is_refused && bytes.len() > segment_bytes {
            // The batch is lost, and its retransmission goes singly.
            self.can_segment.store(false, Relaxed);
        }
        Err(error)
    }

    /// Fills the inbox without waiting, and returns its bytes if anything had arrived.
    #[inline]
    pub(crate) fn receive(&self, inbox: &mut Inbox, many: bool) -> Option<usize> {
        inbox.clear();
        let (had_reports, mut is_drained) = (self.undelivered.has_reports(), false);
        let mut has_met_report = false;
        for _ in 0..READS_PER_TURN {
            match inbox.append(self) {
                Ok(()) if many && inbox.has_room() => continue,
                Ok(()) => {}
                Err((error, _)) if error.kind() == ErrorKind::WouldBlock => is_drained = true,
                Err((error, Some(peer))) if error.kind() == ErrorKind::ConnectionReset => {
                    self.undelivered.note_closed_port(peer);
                    has_met_report = true;
                }
                // An error is about one datagram, and others may lie behind it.
                Err(_) => continue,
            }
            break;
        }
        if let Some(raw) = self.raw_receiver() {
            (0..READS_PER_TURN).try_for_each(|_| {
                inbox.has_room().then(|| inbox.append_unchecked(self, raw).ok()).flatten()
            });
        }
        let is_overdue = || self.reports_put_off.fetch_add(1, Relaxed) >= TURNS_BEFORE_REPORTS;
        if has_met_report || (had_reports && (is_drained || is_overdue())) {
            self.reports_put_off.store(0, Relaxed);
            inbox.append_reports(self, self.undelivered.take_reports());
        }
        (inbox.len() != 0).then(|| inbox.received_bytes())
    }

    /// Errors come in line with the data, so there is no queue of them to read.
    pub(crate) fn note_error(&self) {}

    /// Has `event` set when there is something to receive. Only the first call counts.
    pub(super) fn announce_by(&self, event: &Arc<Event>) -> io::Result<()> {
        if self.on_arrival.get().is_none() {
            for socket in self.receivers() {
                // SAFETY: the socket and the event are open, and the socket keeps the event.
                checked(unsafe { WSAEventSelect(socket, event.raw() as _, FD_READ as i32) })?;
            }
            // For reports that were made before there was an event to set.
            self.on_arrival.get_or_init(|| event.clone()).set();
        }
        Ok(())
    }

    pub(super) fn is_readable(&self) -> bool {
        self.undelivered.has_reports() || poll(&mut [watch_for(self.handle(), POLLRDNORM)], 0)
    }

    pub(super) fn receivers(&self) -> impl Iterator<Item = SOCKET> {
        [&self.socket]
            .into_iter()
            .chain(self.raw_receiver())
            .map(|socket| socket.as_raw_socket() as SOCKET)
    }

    /// Some machines coalesce without saying so. What has come already can still be a train.
    pub(super) fn stop_coalescing(&self) {
        let _ = set_option(&self.socket, IPPROTO_UDP, UDP_RECV_MAX_COALESCED_SIZE, 0);
    }

    pub(super) fn handle(&self) -> SOCKET {
        self.socket.as_raw_socket() as SOCKET
    }
}

/// "Access denied" is what Windows says when an address's holder will not share.
pub(super) fn as_in_use(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::PermissionDenied { ErrorKind::AddrInUse.into() } else { error }
}

fn set_option(socket: &Socket, level: i32, name: i32, value: u32) -> io::Result<()> {
    let (raw, value) = (socket.as_raw_socket() as SOCKET, value.to_ne_bytes());
    // SAFETY: the pointer and the length describe `value`.
    checked(unsafe { setsockopt(raw, level, name, value.as_ptr(), value.len() as i32) })
}

/// `WSARecvMsg` is not exported; each socket's provider gives its address.
fn find_receive_message(socket: &Socket) -> io::Result<ReceiveMessage> {
    let (name, mut function): (_, LPFN_WSARECVMSG) = (WSAID_WSARECVMSG, None);
    // SAFETY: the pointers and the sizes describe `name` and `function`.
    checked(unsafe {
        WSAIoctl(
            socket.as_raw_socket() as SOCKET,
            SIO_GET_EXTENSION_FUNCTION_POINTER,
            (&raw const name).cast(),
            size_of_val(&name) as u32,
            (&raw mut function).cast(),
            size_of_val(&function) as u32,
            &mut 0,
            null_mut(),
            None,
        )
    })?;
    function.ok_or_else(|| ErrorKind::Unsupported.into())
}
