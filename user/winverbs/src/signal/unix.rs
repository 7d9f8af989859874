//! A socket pair with one byte in it, or none. Unlike an eventfd it can be read with `MSG_PEEK`,
//! which waits as `read` does and takes nothing, and cleared whatever the program's `O_NONBLOCK`.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::fstat;
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::Signal;

const AT_ONCE: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub(super) struct Waitable {
    reader: Socket,
    writer: Socket,
    /// The child of a fork shares the sockets, and must leave them alone.
    process: u32,
}

/// The program may close it, and then open something else that gets its number.
struct Socket {
    fd: ManuallyDrop<OwnedFd>,
    inode: (u64, u64),
}

impl Socket {
    fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self { inode: inode_of(stream.as_fd())?, fd: ManuallyDrop::new(stream.into()) })
    }

    fn get(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd()).filter(|fd| inode_of(*fd).is_ok_and(|now| now == self.inode))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

fn inode_of(fd: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    Ok(fstat(fd).map(|about| (about.st_dev, about.st_ino))?)
}

impl Waitable {
    pub(super) fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        // Linux's channels never poll as writable. Nor does a socket with this much unread.
        set_socket_send_buffer_size(&reader, 0)?;
        send(&reader, &vec![0; socket_send_buffer_size(&reader)? / 4], AT_ONCE)?;
        Ok(Self {
            reader: Socket::new(reader)?,
            writer: Socket::new(writer)?,
            process: std::process::id(),
        })
    }

    pub(super) fn show(&self, is_set: bool) {
        let socket = if is_set { &self.writer } else { &self.reader };
        let Some(socket) = socket.get().filter(|_| self.process == std::process::id()) else {
            return;
        };
        // They fail only if the program has read the socket, or closed the other.
        if is_set {
            let _ = send(socket, &[0], AT_ONCE);
        } else {
            let _ = recv(socket, &mut [0], RecvFlags::DONTWAIT);
        }
    }

    /// Each byte that arrives is an edge. The new one comes before the old one goes.
    pub(super) fn renew(&self) {
        self.show(true);
        self.show(false);
    }
}

impl Signal {
    /// False in the child of a fork, and once the program has closed its descriptors.
    pub(crate) fn is_usable(&self) -> bool {
        self.waitable.process == std::process::id() && self.waitable.reader.get().is_some()
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watched().reader.fd.as_fd()
    }
}
