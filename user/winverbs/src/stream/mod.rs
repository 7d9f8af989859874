//! Byte streams over RDMA, used as TCP sockets are. They speak the protocol of Linux's rsockets.
//!
//! ```
//! use std::io::{Read, Write};
//! use winverbs::{Stream, StreamListener};
//!
//! let listener = StreamListener::bind("127.0.0.1:0")?;
//! Stream::connect(listener.local_addr()?)?.write_all(b"hello")?;
//!
//! let mut text = String::new();
//! listener.accept()?.0.read_to_string(&mut text)?;
//! assert_eq!(text, "hello");
//! # Ok::<_, std::io::Error>(())
//! ```
//!
//! With the feature `tokio`, a [`Stream`] and its halves are also `AsyncRead` and `AsyncWrite`.

mod acceptor;
mod alarm;
mod connection;
mod datagram;
mod exit;
mod halves;
mod listener;
mod opening;
mod options;
mod queues;
mod socket;
#[cfg(feature = "tokio")]
mod tasks;
mod waiting;

pub use halves::{ReadHalf, WriteHalf};
pub use listener::StreamListener;
pub use options::StreamOptions;
pub use socket::Stream;

/// The calls that never wait, on which both [`Stream`] and the C library's rsockets stand.
#[doc(hidden)]
pub mod nonblocking {
    pub use winverbs_stream::{Config, Readiness, Source};

    pub use super::acceptor::Acceptor;
    pub use super::connection::{Connection, LINGER};
    pub use super::opening::Connecting;
    pub use super::waiting::{Sleeper, Waiter, spin};
    pub use super::{alarm::Alarm, datagram::DatagramSocket};
}
