//! The raw sockets that other peers than WinVerbs [need](Reach). Only an elevated process gets them.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;

use socket2::{Domain, Protocol, Socket, Type};
use windows_sys::Win32::Networking::WinSock::IPPROTO_RAW;
use winverbs_abi::IpFields;
use winverbs_framework::network::{Flow, Reach};
use winverbs_roce::UDP_PORT;
use winverbs_roce::wire::raw;

use super::{Udp, wine};
use crate::sys::udp::{RECEIVE_BUFFER_BYTES, SEND_BUFFER_BYTES};

pub(super) enum Raw {
    /// The UDP socket is on loopback, or only sends over IPv6.
    NotNeeded,
    Forbidden,
    /// It sends whole IPv4 packets.
    Sender(Socket),
    /// It gets a copy of every UDP datagram to an IPv6 address.
    Receiver(Socket),
}

impl Raw {
    /// For the UDP socket that has this address.
    pub(super) fn open(own: SocketAddr) -> Self {
        if own.ip().is_loopback() || own.ip().is_unspecified() || own.ip().is_multicast() {
            return Self::NotNeeded;
        }
        let open = || {
            // With UDP's own number, the sender would get those copies too.
            let protocol = if own.is_ipv4() { IPPROTO_RAW.into() } else { Protocol::UDP };
            let (socket, mut address) =
                (Socket::new(Domain::for_address(own), Type::RAW, Some(protocol))?, own);
            socket.set_nonblocking(true)?;
            address.set_port(0);
            socket.bind(&address.into())?;
            io::Result::Ok(if own.is_ipv4() {
                socket.set_header_included_v4(true)?;
                socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
                Self::Sender(socket)
            } else if own.port() == UDP_PORT {
                socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
                Self::Receiver(socket)
            } else {
                Self::NotNeeded
            })
        };
        open().unwrap_or(Self::Forbidden)
    }
}

impl Udp {
    pub(crate) fn reach(&self) -> Reach {
        match self.raw {
            Raw::NotNeeded | Raw::Receiver(_) => Reach::All,
            Raw::Forbidden => Reach::WinVerbsOnly,
            Raw::Sender(_) => Reach::AllByRawSocket,
        }
    }

    pub(in crate::sys) fn raw_sender(&self) -> Option<&Socket> {
        if let Raw::Sender(socket) = &self.raw { Some(socket) } else { None }
    }

    pub(super) fn raw_receiver(&self) -> Option<&Socket> {
        if let Raw::Receiver(socket) = &self.raw { Some(socket) } else { None }
    }

    pub(crate) fn send_raw(
        &self,
        (flow, ip): (&Flow, IpFields),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> io::Result<()> {
        let socket = self.raw_sender().ok_or(ErrorKind::Unsupported)?;
        let (to, _turn) = (SocketAddr::new(flow.destination, 0).into(), wine::take_turn_to_send());
        raw::ipv4_packets((flow, ip), bytes, segment_bytes).try_for_each(|(headers, packet)| {
            socket.send_to_vectored(&[IoSlice::new(&headers), IoSlice::new(packet)], &to).map(drop)
        })
    }
}
