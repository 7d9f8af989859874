//! The sizes of streams, and the provider that they use.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use winverbs_locks::Mutex;
use winverbs_stream::Config;

use super::acceptor::Acceptor;
use super::opening::Connecting;
use crate::{Error, ErrorKind, ListenOptions, Provider, Result};

/// How to [connect](crate::Stream::connect_with) or [listen](crate::StreamListener::bind_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamOptions {
    config: Config,
    local_only: bool,
    provider: Option<Provider>,
}

impl StreamOptions {
    /// Buffers of 256 KiB, on a provider that all streams of the process share.
    pub const fn new() -> Self {
        Self { config: Config::DEFAULT, local_only: false, provider: None }
    }

    /// Bytes that are written and not yet acknowledged, from 4 KiB to 256 MiB.
    pub fn send_buffer(self, send_buffer: usize) -> Self {
        Self { config: Config { send_buffer, ..self.config }, ..self }
    }

    /// Bytes that have arrived and are not yet read, from 4 KiB to 256 MiB. The peer's writes wait
    /// when it is full.
    pub fn receive_buffer(self, receive_buffer: usize) -> Self {
        Self { config: Config { receive_buffer, ..self.config }, ..self }
    }

    /// Has a listener serve [only programs on this machine](ListenOptions::local_only).
    pub fn local_only(self, local_only: bool) -> Self {
        Self { local_only, ..self }
    }

    /// Uses a provider of the program's own, as for its counters or to inject faults.
    pub fn provider(self, provider: &Provider) -> Self {
        Self { provider: Some(provider.clone()), ..self }
    }

    fn prepare(&self, action: &'static str) -> Result<Provider> {
        let Config { send_buffer, receive_buffer, .. } = self.config;
        if let Some(bytes) =
            [send_buffer, receive_buffer].into_iter().find(|it| !Config::BUFFER_BYTES.contains(it))
        {
            let cause = format!("a buffer of {bytes} bytes is not between 4 KiB and 256 MiB");
            return Err(Error::new(ErrorKind::InvalidInput, action, cause));
        }
        self.provider.clone().map_or_else(shared_provider, Ok)
    }

    pub(super) fn start_connecting(&self, peer: SocketAddr) -> Result<Connecting> {
        Connecting::start(self.prepare("connect")?.create_endpoint()?, peer, self.config)
    }

    pub(super) fn listen(&self, address: SocketAddr) -> Result<Acceptor> {
        let endpoint = self.prepare("listen")?.create_endpoint()?;
        endpoint.bind(address)?;
        Acceptor::new(endpoint, &ListenOptions::new().local_only(self.local_only), self.config)
    }
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// It is opened on first use, and again in the child of a `fork` or after a `closefrom`.
fn shared_provider() -> Result<Provider> {
    static SHARED: Mutex<Option<(u32, Provider)>> = Mutex::new(None);
    let (mut shared, process) = (SHARED.lock(), std::process::id());
    match &*shared {
        Some((owner, provider)) if *owner == process && !provider.has_lost_descriptors() => {
            Ok(provider.clone())
        }
        _ => {
            Provider::open().inspect(|new| std::mem::forget(shared.replace((process, new.clone()))))
        }
    }
}

pub(super) fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}

/// The first success, or else the last failure.
pub(super) fn each_address<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let next = |earlier: io::Result<T>, address| earlier.or_else(|_| attempt(address));
    addresses.to_socket_addrs()?.fold(Err(no_address()), next)
}
