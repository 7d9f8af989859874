//! A socket pair with one byte in it, or none. Unlike an eventfd it can be read with `MSG_PEEK`,
//! which waits as `read` does and takes nothing, and cleared whatever the program's `O_NONBLOCK`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use super::Signal;

pub(super) struct Waitable {
    reader: UnixStream,
    writer: UnixStream,
    /// The child of a fork shares the sockets, and must leave them alone.
    process: u32,
}

impl Waitable {
    pub(super) fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self { reader, writer, process: std::process::id() })
    }

    pub(super) fn show(&self, is_set: bool) {
        if self.process != std::process::id() {
            return;
        }
        let mut byte = 0_u8;
        let (place, flags) = ((&raw mut byte).cast(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        // SAFETY: the sockets are open, and `place` is one byte.
        unsafe {
            match is_set {
                true => libc::send(self.writer.as_raw_fd(), place, 1, flags),
                false => libc::recv(self.reader.as_raw_fd(), place, 1, flags),
            }
        };
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watched().reader.as_fd()
    }
}
