//! A sleeper for threads that wait in the system's `poll`, beside other descriptors or sockets.

use std::io;

use rustix::fd::{AsFd, BorrowedFd};

use super::waiting::Sleeper;

/// It is readable from a wake until the next reset.
#[cfg(unix)]
pub struct Alarm(crate::signal::Signal);

#[cfg(unix)]
impl Alarm {
    /// It takes two descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self(crate::signal::Signal::new("wait for a socket")?))
    }

    /// Returns what to wait for. `None` if that has been closed, or is the parent process's.
    pub fn reset(&self) -> Option<BorrowedFd<'_>> {
        self.0.is_usable().then(|| {
            self.0.set(false);
            self.0.as_fd()
        })
    }
}

#[cfg(unix)]
impl Sleeper for Alarm {
    fn wake(&self) {
        self.0.set(true);
    }
}

/// It is readable from a wake until the next reset. `WSAPoll` takes only sockets, so it is one that
/// sends to itself.
#[cfg(windows)]
pub struct Alarm(std::net::UdpSocket);

#[cfg(windows)]
impl Alarm {
    /// It takes a port on loopback.
    pub fn new() -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    /// Returns what to wait for.
    pub fn reset(&self) -> Option<BorrowedFd<'_>> {
        while self.0.recv(&mut [0]).is_ok() {}
        Some(self.0.as_fd())
    }
}

#[cfg(windows)]
impl Sleeper for Alarm {
    fn wake(&self) {
        // It fails only if the socket is full of earlier ones.
        let _ = self.0.send(&[0]);
    }
}
