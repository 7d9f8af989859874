//! The listener that Rust programs hold.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::acceptor::Acceptor;
use super::connection::Connection;
use super::options::{StreamOptions, each_address};
use super::socket::Stream;
use super::waiting::sleep_until;

/// Takes [`Stream`]s, like `TcpListener`. A client's connect succeeds before it is accepted. Dropping
/// the listener resets the streams that have not been.
pub struct StreamListener(Acceptor);

impl StreamListener {
    /// Listens on the first of the addresses that it can. Port 0 picks a free one. Ports are the
    /// connection manager's, and separate from TCP's.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(address, &StreamOptions::new())
    }

    /// Like [`bind`](Self::bind), with options for the listener and its streams.
    pub fn bind_with(address: impl ToSocketAddrs, options: &StreamOptions) -> io::Result<Self> {
        each_address(address, |address| Ok(Self(options.listen(address)?)))
    }

    /// Its address, with the port that was picked.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_address())
    }

    /// Waits for a stream, and returns it with the peer's address.
    pub fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        self.accept_timeout(Duration::MAX)
    }

    /// Like [`accept`](Self::accept), but gives up with `TimedOut`.
    pub fn accept_timeout(&self, timeout: Duration) -> io::Result<(Stream, SocketAddr)> {
        sleep_until(timeout, |waiter| self.0.accept(waiter), |thread| self.0.forget(thread))
            .map(|connection| with_peer(connection, false))
    }

    /// Like [`accept`](Self::accept), in a task on any executor. Dropping the future loses nothing.
    pub async fn accept_async(&self) -> io::Result<(Stream, SocketAddr)> {
        self.0.accept_in_task().await.map(|connection| with_peer(connection, true))
    }

    /// Accepts for ever.
    pub fn incoming(&self) -> impl Iterator<Item = io::Result<Stream>> {
        std::iter::repeat_with(|| self.accept().map(|(stream, _)| stream))
    }
}

fn with_peer(connection: Arc<Connection>, is_in_task: bool) -> (Stream, SocketAddr) {
    let peer = connection.peer_address();
    (Stream::new(connection, is_in_task), peer)
}

debug_as!(StreamListener, |it| "StreamListener({})", it.0.local_address());
