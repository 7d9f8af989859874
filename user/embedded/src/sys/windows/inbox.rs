//! Buffers for what one turn at a socket receives.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;

use windows_sys::Win32::Networking::WinSock::{
    IP_PKTINFO, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, IPV6_PKTINFO, UDP_COALESCED_INFO, WSABUF,
    WSAMSG,
};
use winverbs_abi::Status;
use winverbs_framework::network::{Arrival, Flow};
use zerocopy::IntoBytes;

use super::Udp;
use super::undelivered::Report;
use crate::sys::socket_address;
use crate::sys::udp::{control_value, flow};

/// The most that one coalesced datagram holds.
const DATAGRAM_BYTES: usize = 1 << 16;

/// Datagrams lie end to end in `bytes`, so small ones take little of it.
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    used: usize,
    datagrams: Vec<Datagram>,
    reports: Vec<(Flow, Report)>,
}

struct Datagram {
    flow: Flow,
    place: std::ops::Range<usize>,
    segment_bytes: usize,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { bytes: vec![0; 2 * DATAGRAM_BYTES], used: 0, datagrams: vec![], reports: vec![] }
    }
}

impl Inbox {
    pub(crate) fn len(&self) -> usize {
        self.datagrams.len() + self.reports.len()
    }

    pub(crate) fn arrivals(&self) -> impl Iterator<Item = Arrival<'_>> {
        let datagrams = self.datagrams.iter().map(|one| Arrival::Datagrams {
            flow: one.flow,
            bytes: &self.bytes[one.place.clone()],
            segment_bytes: one.segment_bytes,
        });
        datagrams.chain(self.reports.iter().map(|(flow, report)| Arrival::Undelivered {
            flow: *flow,
            bytes: &report.start,
            cause: Status::PORT_UNREACHABLE,
        }))
    }

    pub(super) fn clear(&mut self) {
        self.used = 0;
        self.datagrams.clear();
        self.reports.clear();
    }

    pub(super) fn received_bytes(&self) -> usize {
        self.used
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes.len() - self.used >= DATAGRAM_BYTES
    }

    pub(super) fn append_reports(&mut self, udp: &Udp, reports: Vec<Report>) {
        self.reports.extend(reports.into_iter().map(|one| (flow(udp.address(), one.peer), one)));
    }

    /// Reads once. An error comes with the peer that it is about, if it names one.
    #[inline]
    pub(super) fn append(&mut self, udp: &Udp) -> Result<(), (io::Error, Option<SocketAddr>)> {
        // Room for an address of either family, and for the one control message that is asked for.
        let (mut peer, mut control) = ([0_u32; 7], [0_u64; 5]);
        let room = &mut self.bytes[self.used..][..DATAGRAM_BYTES];
        let mut data = WSABUF { len: room.len() as u32, buf: room.as_mut_ptr() };
        let mut message = WSAMSG {
            name: (&raw mut peer).cast(),
            namelen: size_of_val(&peer) as i32,
            lpBuffers: &mut data,
            dwBufferCount: 1,
            Control: WSABUF { len: size_of_val(&control) as u32, buf: (&raw mut control).cast() },
            dwFlags: 0,
        };
        let mut length = 0;
        // SAFETY: the message points to buffers that outlive the call, which does not pend.
        let result = super::checked(unsafe {
            (udp.receive_message)(udp.raw(), &mut message, &mut length, null_mut(), None)
        });
        // SAFETY: the variable is large enough for an address of either family.
        let peer = unsafe { socket_address(&peer, size_of_val(&peer)) };
        result.map_err(|error| (error, peer))?;
        if let Some(peer) = peer {
            let place = self.used..self.used + length as usize;
            let mut flow = flow(peer, udp.address());
            let control = control.as_bytes();
            let v4 = control_value::<[u8; 4]>(control, [IPPROTO_IP, IP_PKTINFO]).map(IpAddr::from);
            let v6 =
                control_value::<[u8; 16]>(control, [IPPROTO_IPV6, IPV6_PKTINFO]).map(IpAddr::from);
            flow.destination = v4.or(v6).unwrap_or(flow.destination);
            let segment = control_value::<u32>(control, [IPPROTO_UDP, UDP_COALESCED_INFO as i32]);
            let segment_bytes = segment.map_or(place.len(), |bytes| bytes as usize);
            self.used = place.end;
            self.datagrams.push(Datagram { flow, place, segment_bytes });
        }
        Ok(())
    }
}
