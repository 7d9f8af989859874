//! The host's own sockets, which carry the datagrams of real interfaces.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Protocol, Type};
use winverbs_abi::Status;

use super::socket::Socket;
use crate::headers::wsk::IPPROTO_RAW;

/// Wine would bind an IPv4 socket to every address, but leaves a mapped address alone.
fn as_ipv6(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        v6 => v6,
    }
}

/// Wine tells only a connected socket of a closed port, and only loopback answers in time.
pub(super) fn is_closed(peer: SocketAddr) -> bool {
    let ask = || {
        let probe = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        probe.connect(peer).and_then(|()| probe.send(&[])).and_then(|_| probe.take_error())
    };
    peer.ip().is_loopback()
        && matches!(ask(), Ok(Some(error)) if error.kind() == ErrorKind::ConnectionRefused)
}

impl Socket {
    pub(super) fn bind_on_host(self: &Arc<Self>, address: SocketAddr) -> Result<(), Status> {
        let real = Arc::new(self.open_on_host(address).map_err(|error| match error.kind() {
            ErrorKind::AddrNotAvailable => Status::INVALID_ADDRESS_COMPONENT,
            _ if self.is_raw => Status::NOT_SUPPORTED,
            _ => Status::ADDRESS_ALREADY_EXISTS,
        })?);
        *self.real.lock() = Some(real.clone());
        if !(self.is_raw && self.is_ipv4) {
            let socket = self.clone();
            std::thread::spawn(move || socket.receive_from_host(&real, address));
        }
        Ok(())
    }

    fn open_on_host(&self, address: SocketAddr) -> io::Result<socket2::Socket> {
        if self.is_raw && self.is_ipv4 {
            let socket =
                socket2::Socket::new(Domain::IPV4, Type::RAW, Some((IPPROTO_RAW as i32).into()))?;
            return socket.set_header_included_v4(true).map(|()| socket);
        }
        let kind = if self.is_raw { Type::RAW } else { Type::DGRAM };
        let socket = socket2::Socket::new(Domain::IPV6, kind, Some(Protocol::UDP))?;
        if self.is_ipv4 {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(self.options().is_shared)?;
        socket.set_recv_buffer_size(4 << 20)?;
        socket.set_read_timeout(Some(Duration::from_millis(200)))?;
        socket.bind(&as_ipv6(address).into()).map(|()| socket)
    }

    fn receive_from_host(&self, real: &socket2::Socket, own: SocketAddr) {
        let mut buffer = vec![MaybeUninit::uninit(); 1 << 16];
        while self.real.lock().is_some() {
            let Ok((length @ 1.., from)) = real.recv_from(&mut buffer) else { continue };
            let from = from.as_socket().expect("it is an IP socket");
            // SAFETY: the call has filled that many bytes.
            let datagram = unsafe { buffer[..length].assume_init_ref() };
            self.indicate(
                (SocketAddr::new(from.ip().to_canonical(), from.port()), own.ip(), <_>::default()),
                &[&[datagram]],
                None,
            );
        }
    }

    pub(super) fn send_on_host(&self, to: SocketAddr, bytes: &[u8]) {
        let (real, to) =
            (self.real.lock().clone(), if self.is_raw { (to.ip(), 0).into() } else { as_ipv6(to) });
        // What the host refuses is lost.
        let _ = real.map(|real| real.send_to(bytes, &to.into()));
    }

    /// The host's port is free only when the thread that reads it has let go.
    pub(super) fn close_on_host(&self) {
        let (Some(real), Some(&(mut own))) = (self.real.lock().take(), self.address.get()) else {
            return;
        };
        own.set_port(own.port().max(1));
        let waker = UdpSocket::bind((own.ip(), 0));
        // Should this miss the thread, its read times out.
        let _ = waker.and_then(|waker| {
            if Arc::strong_count(&real) > 1 { waker.send_to(&[], own) } else { Ok(0) }
        });
        while Arc::strong_count(&real) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
