//! Buffers for what one system call receives.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use winverbs_abi::{IpFields, Status};
use winverbs_framework::network::{Arrival, Flow, control};
use zerocopy::{FromBytes, IntoBytes};

use super::udp::{UDP_GRO, read_fields};
use super::{Udp, checked};
use crate::sys::socket_address;
use crate::sys::udp::{IPPROTO_UDP, flow};

/// Soft-RoCE's packets are not coalesced, so several are taken at once.
const DATAGRAMS: usize = 16;
/// The most that one coalesced datagram holds. Untouched pages cost nothing.
const BUFFER_BYTES: usize = 1 << 16;

pub(crate) struct Inbox {
    /// One more than `DATAGRAMS`, for an error.
    slots: Vec<Slot>,
    headers: Vec<libc::mmsghdr>,
    filled: Vec<Filled>,
}

// SAFETY: the raw pointers in it lead only into its own allocations.
unsafe impl Send for Inbox {}

struct Slot {
    bytes: Vec<u8>,
    vector: libc::iovec,
    /// Room for a `sockaddr_in6`.
    peer: [u32; 7],
    /// Aligned for `cmsghdr`.
    control: [u64; 24],
}

struct Filled {
    slot: usize,
    flow: Flow,
    ip: IpFields,
    length: usize,
    /// The segment size, or why a datagram of ours was not delivered.
    kind: Result<usize, Status>,
}

impl Default for Inbox {
    fn default() -> Self {
        let slot = || Slot {
            bytes: vec![0; BUFFER_BYTES],
            vector: libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 },
            peer: [0; _],
            control: [0; _],
        };
        Self {
            slots: (0..=DATAGRAMS).map(|_| slot()).collect(),
            headers: Vec::with_capacity(DATAGRAMS),
            filled: Vec::with_capacity(DATAGRAMS + 1),
        }
    }
}

impl Slot {
    /// A header that points into this slot.
    fn header(&mut self) -> libc::msghdr {
        self.vector =
            libc::iovec { iov_base: self.bytes.as_mut_ptr().cast(), iov_len: BUFFER_BYTES };
        // SAFETY: all zeros are a valid, empty header.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (&raw mut self.vector, 1);
        header.msg_name = (&raw mut self.peer).cast();
        header.msg_namelen = size_of_val(&self.peer) as _;
        header.msg_control = self.control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&self.control) as _;
        header
    }

    fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: the field is large enough for an address of either family.
        unsafe { socket_address(&self.peer, size_of_val(&self.peer)) }
    }

    /// `header` is this slot's, as the system has filled it.
    #[inline]
    fn control(&self, header: &libc::msghdr) -> &[u8] {
        self.control.as_bytes().get(..header.msg_controllen as _).unwrap_or_default()
    }
}

/// The start of `sock_extended_err`.
#[derive(FromBytes)]
#[repr(C)]
struct ErrorReport {
    errno: i32,
    origin: u8,
}

impl Inbox {
    pub(crate) fn len(&self) -> usize {
        self.filled.len()
    }

    pub(crate) fn arrivals(&self) -> impl Iterator<Item = Arrival<'_>> {
        self.filled.iter().map(|&Filled { slot, flow, ip, length, kind }| {
            let bytes = &self.slots[slot].bytes[..length];
            match kind {
                Ok(segment_bytes) => Arrival::Datagrams { flow, ip, bytes, segment_bytes },
                Err(cause) => Arrival::Undelivered { flow, bytes, cause },
            }
        })
    }

    pub(super) fn clear(&mut self) {
        self.filled.clear();
    }

    /// Replaces the contents, and returns their bytes.
    #[inline]
    pub(super) fn receive(&mut self, udp: &Udp, many: bool) -> io::Result<usize> {
        let slots = self.slots.iter_mut().take(if many { DATAGRAMS } else { 1 });
        self.headers.clear();
        self.headers.extend(slots.map(|slot| libc::mmsghdr { msg_hdr: slot.header(), msg_len: 0 }));
        let (headers, count) = (self.headers.as_mut_ptr(), self.headers.len() as u32);
        // The raw call, unlike the C library's, is no point of thread cancellation.
        // SAFETY: each header points into a slot that outlives the call.
        let count = checked(unsafe {
            libc::syscall(libc::SYS_recvmmsg, udp.socket.as_raw_fd(), headers, count, 0, 0_usize)
        })?;
        self.filled.clear();
        for (slot, header) in self.headers.iter().enumerate().take(count as usize) {
            let Some(peer) = self.slots[slot].peer() else { continue };
            let shown = self.slots[slot].control(&header.msg_hdr);
            let segment = control::value::<i32>(shown, [IPPROTO_UDP, UDP_GRO]);
            let ip =
                if udp.sees_marks { read_fields(shown, peer.is_ipv4()) } else { <_>::default() };
            let length = header.msg_len as usize;
            let kind = Ok(segment.map_or(length, |bytes| bytes as usize));
            self.filled.push(Filled { slot, flow: flow(peer, udp.address()), ip, length, kind });
        }
        Ok(self.filled.iter().map(|filled| filled.length).sum())
    }

    /// Takes one report from the socket's error queue, and tells whether there was one.
    pub(super) fn append_error(&mut self, udp: &Udp) -> bool {
        let slot = &mut self.slots[DATAGRAMS];
        let mut header = slot.header();
        // SAFETY: the header points into a slot that outlives the call.
        let length =
            unsafe { libc::recvmsg(udp.socket.as_raw_fd(), &mut header, libc::MSG_ERRQUEUE) };
        let Ok(length) = usize::try_from(length) else { return false };
        udp.note_error();
        let options = [[libc::SOL_IP, libc::IP_RECVERR], [libc::SOL_IPV6, libc::IPV6_RECVERR]];
        let report =
            options.into_iter().find_map(|option| control::value(slot.control(&header), option));
        let cause = match report.map(|ErrorReport { errno, origin }| (origin, errno)) {
            Some((libc::SO_EE_ORIGIN_LOCAL, _)) => None,
            Some((_, libc::ECONNREFUSED)) => Some(Status::PORT_UNREACHABLE),
            Some((_, libc::EHOSTUNREACH | libc::EACCES)) => Some(Status::HOST_UNREACHABLE),
            Some((_, libc::ENETUNREACH)) => Some(Status::NETWORK_UNREACHABLE),
            _ => None,
        };
        if let Some((cause, peer)) = cause.zip(slot.peer()) {
            let (flow, ip) = (flow(udp.address(), peer), IpFields::DEFAULT);
            self.filled.push(Filled { slot: DATAGRAMS, flow, ip, length, kind: Err(cause) });
        }
        true
    }
}
