//! The stream that Rust programs hold.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use winverbs_locks::Mutex;
use winverbs_stream::Source;

use super::connection::{Connection, LINGER};
use super::options::{StreamOptions, each_address, no_address};
use super::waiting::sleep_until;

/// A connection that carries bytes both ways, like `TcpStream`. Its peer is another `Stream`, or an
/// rsocket of a C program.
///
/// A write returns once its bytes are on their way, so there is nothing to flush. Dropping the stream
/// closes it, and waits until the peer's machine has all that was written. A stream that has been used
/// in a task leaves that wait to the library's thread.
///
/// A read gives 0 only if the peer has ended the stream in order. If the peer is killed or its machine
/// is lost, a read gives what had arrived, and then fails with `ConnectionReset`.
pub struct Stream(pub(super) Arc<Shared>);

/// What the clones and the halves of a stream share.
pub(super) struct Shared {
    pub(super) connection: Arc<Connection>,
    settings: Mutex<Settings>,
    /// A task must not block in a drop.
    pub(super) is_in_task: AtomicBool,
}

#[derive(Clone, Copy)]
struct Settings {
    read_timeout: Option<Duration>,
    write_timeout: Option<Duration>,
    linger: Duration,
}

impl Stream {
    pub(super) fn new(connection: Arc<Connection>, is_in_task: bool) -> Self {
        let settings = Settings { read_timeout: None, write_timeout: None, linger: LINGER }.into();
        Self(Arc::new(Shared { connection, settings, is_in_task: is_in_task.into() }))
    }

    /// Connects to the first of the addresses that answers, such as those of `"host:7471"`.
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_with(address, &StreamOptions::new(), Duration::MAX)
    }

    /// Like [`connect`](Self::connect), but gives up with `TimedOut`.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        check_timeout(Some(timeout))?;
        Self::connect_with(address, &StreamOptions::new(), timeout)
    }

    /// Like [`connect`](Self::connect), with options, and a timeout for each address.
    pub fn connect_with(
        address: impl ToSocketAddrs,
        options: &StreamOptions,
        timeout: Duration,
    ) -> io::Result<Self> {
        each_address(address, |address| {
            let connecting = options.start_connecting(address)?;
            let connection = sleep_until(timeout, |waiter| connecting.take(waiter), |_| ())?;
            Ok(Self::new(connection, false))
        })
    }

    /// Like [`connect`](Self::connect), in a task on any executor. Looking up a host's name blocks, so
    /// a task that must not can do that first.
    pub async fn connect_async(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_async_with(address, &StreamOptions::new()).await
    }

    /// Like [`connect_async`](Self::connect_async), with options.
    pub async fn connect_async_with(
        address: impl ToSocketAddrs,
        options: &StreamOptions,
    ) -> io::Result<Self> {
        let (addresses, mut failure) = (Vec::from_iter(address.to_socket_addrs()?), no_address());
        for address in addresses {
            match async { options.start_connecting(address)?.finish().await }.await {
                Ok(connection) => return Ok(Self::new(connection, true)),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// This end's address. Its port is the connection manager's, and not TCP's.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.connection.local_address())
    }

    /// The other end's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.connection.peer_address())
    }

    /// Ends reading, writing or both, also for calls that other threads are in. It does not wait.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.connection.shut_down(how)
    }

    /// Another handle to the same stream, which closes when the last is dropped.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    /// Like a read, but leaves the bytes for the next one.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        let (connection, into) = (&self.0.connection, &mut [IoSliceMut::new(into)]);
        connection.wait(or_for_ever(self.read_timeout()?), |waiter| connection.peek(into, waiter))
    }

    /// Has a blocking read fail with `TimedOut` after this long. The stream stays usable.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.settings.lock().read_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// Has a blocking write return when the peer has taken nothing for this long. If the write has
    /// sent nothing at all, it fails with `TimedOut`.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.settings.lock().write_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// `None`, the default, waits for as long as the peer lives.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.settings.lock().read_timeout)
    }

    /// `None`, the default, waits for as long as the peer lives.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.settings.lock().write_timeout)
    }

    /// How long a dropped stream goes on trying to deliver what was written. The default is 60 s.
    /// With zero, a drop resets the stream.
    pub fn set_linger(&self, linger: Duration) {
        self.0.settings.lock().linger = linger;
    }

    #[inline]
    fn send(&self, mut source: Source<'_>) -> io::Result<usize> {
        let (connection, timeout) = (&self.0.connection, or_for_ever(self.write_timeout()?));
        loop {
            match connection.wait(timeout, |waiter| connection.write(&mut source, waiter)) {
                Ok(_) if source.remaining() > 0 => {}
                Err(error) if source.taken() == 0 => return Err(error),
                // The next write meets the error.
                _ => return Ok(source.taken()),
            }
        }
    }
}

fn or_for_ever(timeout: Option<Duration>) -> Duration {
    timeout.unwrap_or(Duration::MAX)
}

fn check_timeout(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    match timeout {
        Some(Duration::ZERO) => {
            Err(io::Error::new(io::ErrorKind::InvalidInput, "a timeout cannot be zero"))
        }
        timeout => Ok(timeout),
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let linger = self.settings.lock().linger;
        match self.is_in_task.load(Relaxed) {
            true => self.connection.close_in_background(linger),
            false => self.connection.close(linger),
        }
    }
}

impl Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let connection = &self.0.connection;
        connection.wait(or_for_ever(self.read_timeout()?), |waiter| connection.read(into, waiter))
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Source::new(bytes))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.send(Source::gather(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Implements `Read` or `Write` by those of a `&Stream`.
macro_rules! forward {
    (Read for $type:ty, |$it:ident| $stream:expr) => {
        impl std::io::Read for $type {
            fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
                self.read_vectored(&mut [std::io::IoSliceMut::new(into)])
            }

            fn read_vectored(
                &mut self,
                into: &mut [std::io::IoSliceMut<'_>],
            ) -> std::io::Result<usize> {
                let $it = &*self;
                <&Stream as std::io::Read>::read_vectored(&mut $stream, into)
            }
        }
    };
    (Write for $type:ty, |$it:ident| $stream:expr) => {
        impl std::io::Write for $type {
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                self.write_vectored(&[std::io::IoSlice::new(bytes)])
            }

            fn write_vectored(&mut self, from: &[std::io::IoSlice<'_>]) -> std::io::Result<usize> {
                let $it = &*self;
                <&Stream as std::io::Write>::write_vectored(&mut $stream, from)
            }

            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
    };
}

pub(super) use forward;

forward!(Read for Stream, |it| &*it);
forward!(Write for Stream, |it| &*it);

debug_as!(
    Stream,
    |it| "Stream({} with {})",
    it.0.connection.local_address(),
    it.0.connection.peer_address()
);
