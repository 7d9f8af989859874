//! Buffers for what one turn at a socket receives.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;

use rustix::net::{RecvFlags, recvfrom};
use socket2::Socket;
use windows_sys::Win32::Networking::WinSock::{
    IP_PKTINFO, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, IPV6_PKTINFO, UDP_COALESCED_INFO, WSABUF,
    WSAMSG,
};
use winverbs_abi::{IpFields, Status};
use winverbs_framework::network::control::{self, windows as fields};
use winverbs_framework::network::{Arrival, Flow};
use winverbs_roce::wire::raw::{UDP_HEADER_BYTES, source_port_if_unchecked};
use winverbs_roce::wire::unannounced_segment_bytes;
use zerocopy::IntoBytes;

use super::Udp;
use super::undelivered::Report;
use crate::sys::udp::flow;
use crate::sys::{crc32, socket_address};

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
    ip: IpFields,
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
            ip: one.ip,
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

    /// Reads once from the raw socket beside `udp`, and keeps what Windows has not given to both.
    pub(super) fn append_unchecked(&mut self, udp: &Udp, raw: &Socket) -> io::Result<()> {
        let room = &mut self.bytes[self.used..][..DATAGRAM_BYTES];
        let (length, _, peer) = recvfrom(raw, &mut *room, RecvFlags::empty())?;
        let port = room[..length]
            .first_chunk()
            .and_then(|header| source_port_if_unchecked(*header, length));
        if let Some((port, Ok(peer))) = port.zip(peer.map(SocketAddr::try_from)) {
            let (flow, place) = (
                flow((peer.ip(), port).into(), udp.address()),
                self.used + UDP_HEADER_BYTES..self.used + length,
            );
            self.used = place.end;
            self.datagrams.push(Datagram {
                flow,
                ip: <_>::default(),
                segment_bytes: place.len(),
                place,
            });
        }
        Ok(())
    }

    /// Reads once. An error comes with the peer that it is about, if it names one.
    #[inline]
    pub(super) fn append(&mut self, udp: &Udp) -> Result<(), (io::Error, Option<SocketAddr>)> {
        // Room for an address of either family, and for the control messages that are asked for.
        let (mut peer, mut control) = ([0_u32; 7], [0_u64; 20]);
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
            (udp.receive_message)(udp.handle(), &mut message, &mut length, null_mut(), None)
        });
        // SAFETY: the variable is large enough for an address of either family.
        let peer = unsafe { socket_address(&peer, size_of_val(&peer)) };
        result.map_err(|error| (error, peer))?;
        if let Some(peer) = peer {
            let place = self.used..self.used + length as usize;
            let mut flow = flow(peer, udp.address());
            let control =
                control.as_bytes().get(..message.Control.len as usize).unwrap_or_default();
            let ip = fields::read(control, peer.is_ipv4());
            let v4 = control::value::<[u8; 4]>(control, [IPPROTO_IP, IP_PKTINFO]).map(IpAddr::from);
            let v6 =
                control::value::<[u8; 16]>(control, [IPPROTO_IPV6, IPV6_PKTINFO]).map(IpAddr::from);
            flow.destination = v4.or(v6).unwrap_or(flow.destination);
            let segment = control::value::<u32>(control, [IPPROTO_UDP, UDP_COALESCED_INFO as i32]);
            let unannounced = || {
                let train = udp
                    .has_coalesced
                    .then(|| unannounced_segment_bytes(crc32, &flow, &self.bytes[place.clone()]));
                train.flatten().inspect(|_| udp.stop_coalescing()).unwrap_or(place.len())
            };
            let segment_bytes = segment.map_or_else(unannounced, |bytes| bytes as usize);
            self.used = place.end;
            self.datagrams.push(Datagram { flow, ip, place, segment_bytes });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use windows_sys::Win32::Networking::WinSock::{LPWSAOVERLAPPED_COMPLETION_ROUTINE, SOCKET};
    use windows_sys::Win32::System::IO::OVERLAPPED;
    use winverbs_roce::cm;
    use winverbs_roce::wire::Batch;

    use super::*;
    use crate::sys::Sharing;

    const PEER: SocketAddr =
        SocketAddr::new(IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1)), 4791);

    thread_local!(static TRAIN: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

    /// `WSARecvMsg` on a machine that coalesces, and gives no control message.
    unsafe extern "system" fn receive_train(
        _: SOCKET,
        message: *mut WSAMSG,
        length: *mut u32,
        _: *mut OVERLAPPED,
        _: LPWSAOVERLAPPED_COMPLETION_ROUTINE,
    ) -> i32 {
        let (train, peer) = (TRAIN.take(), socket2::SockAddr::from(PEER));
        // SAFETY: the caller has room for an address and for the longest datagram.
        unsafe {
            (*message).name.cast::<u8>().copy_from(peer.as_ptr().cast(), peer.len() as usize);
            (*(*message).lpBuffers).buf.copy_from(train.as_ptr(), train.len());
            ((*message).Control.len, *length) = (0, train.len() as u32);
        }
        0
    }

    #[test]
    fn a_train_that_comes_unannounced_is_split() {
        let mut udp = Udp::bind(([127, 0, 0, 1], 0).into(), Sharing::Exclusive).unwrap();
        (udp.receive_message, udp.has_coalesced) = (receive_train, true);
        let mut buffer = [0; 4096];
        let mut batch = Batch::new(&mut buffer, 3);
        [1024, 1024, 100]
            .into_iter()
            .for_each(|bytes| assert!(batch.push_bytes(&cm::headers(0xFFFF), &vec![7; bytes])));
        let (sizes, mut inbox) = (batch.sizes(), Inbox::default());
        TRAIN.set(sizes.seal(crc32, &flow(PEER, udp.address()), &mut buffer).to_vec());
        inbox.append(&udp).unwrap();
        let Some(Arrival::Datagrams { bytes, segment_bytes, .. }) = inbox.arrivals().next() else {
            panic!()
        };
        assert_eq!((bytes.len(), segment_bytes), (sizes.bytes, sizes.segment_bytes));
    }
}
