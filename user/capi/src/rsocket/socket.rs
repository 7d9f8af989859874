//! An rsocket, and the table that finds it by its descriptor.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use winverbs::raw::Registration;
use winverbs::stream::nonblocking::{
    Acceptor, Config, Connecting, Connection, DatagramSocket, Sleeper, Waiter,
};
use winverbs::{Endpoint, Provider};
use winverbs_locks::Mutex;

use super::address::unspecified;
use super::system::{self};
use crate::errno::{Errno, Result};
use crate::verbs::process;

static SOCKETS: Mutex<BTreeMap<c_int, Arc<Socket>>> = Mutex::new(BTreeMap::new());

pub(super) struct Socket {
    /// Unlike its descriptor, no later socket has it.
    pub(super) serial: u64,
    pub(super) is_ipv6: bool,
    pub(super) provider: Provider,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) role: Role,
    /// `None` once it is closed.
    pub(super) descriptor: Option<Descriptor>,
    /// From the bind to the listen or the connect.
    pub(super) endpoint: Option<Endpoint>,
    pub(super) settings: Settings,
    pub(super) status_flags: c_int,
    pub(super) descriptor_flags: c_int,
    /// Why a connect has failed, until a call has said so.
    pub(super) error: Option<Errno>,
    /// A connect has returned 0, or the socket was accepted.
    pub(super) has_reported_connect: bool,
    pub(super) has_reported_reset: bool,
    pub(super) mappings: Vec<Mapped>,
}

/// It gives the rsocket a number that nothing else in the process has.
pub(super) enum Descriptor {
    Stream(system::Placeholder),
    Datagram(Arc<UdpSocket>),
}

#[derive(Clone)]
pub(super) enum Role {
    Unused,
    Listening(Arc<Acceptor>),
    Connecting(Arc<Connecting>),
    Connected(Arc<Connection>),
    Datagrams(Arc<DatagramSocket>),
}

/// What an accepted socket inherits.
#[derive(Clone)]
pub(super) struct Settings {
    pub(super) config: Config,
    /// Those options that are only a number, by level and name.
    pub(super) numbers: BTreeMap<(c_int, c_int), c_int>,
    /// By [`Direction`].
    pub(super) timeouts: [Option<Duration>; 2],
    pub(super) linger: Option<Duration>,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Receive,
    Send,
}

pub(super) struct Mapped {
    /// Its address and length.
    pub(super) memory: (usize, usize),
    /// With its index in the peer's table, if the peer may write to it.
    pub(super) exposed: Option<(Registration, u16)>,
}

impl Settings {
    pub(super) const DEFAULT: Self = Self {
        config: Config::DEFAULT,
        numbers: BTreeMap::new(),
        timeouts: [None; 2],
        linger: None,
    };

    pub(super) fn number(&self, level: c_int, name: c_int) -> c_int {
        self.numbers.get(&(level, name)).copied().unwrap_or(0)
    }
}

impl Descriptor {
    pub(super) fn for_stream() -> Result<Self> {
        system::placeholder().map(Self::Stream)
    }

    fn number(&self) -> c_int {
        match self {
            Self::Stream(placeholder) => system::number(placeholder),
            Self::Datagram(udp) => system::number(udp),
        }
    }
}

impl State {
    pub(super) fn new(descriptor: Descriptor, role: Role, settings: Settings) -> Self {
        Self {
            has_reported_connect: matches!(role, Role::Connected(_)),
            role,
            descriptor: Some(descriptor),
            endpoint: None,
            settings,
            status_flags: 0,
            descriptor_flags: 0,
            error: None,
            has_reported_reset: false,
            mappings: Vec::new(),
        }
    }

    pub(super) fn udp(&self) -> Option<&Arc<UdpSocket>> {
        match &self.descriptor {
            Some(Descriptor::Datagram(udp)) => Some(udp),
            _ => None,
        }
    }

    /// Its role, after taking the result of a connect that has one.
    pub(super) fn settle(&mut self, waiter: Waiter<'_>) -> &Role {
        if let Role::Connecting(connecting) = &self.role {
            match connecting.take(waiter) {
                None => {}
                Some(Ok(connection)) => self.role = Role::Connected(connection),
                Some(Err(error)) => (self.role, self.error) = (Role::Unused, Some(error.into())),
            }
        }
        &self.role
    }

    /// For a call that needs a stream. `None` while it is connecting.
    pub(super) fn connection(&mut self, waiter: Waiter<'_>) -> Result<Option<Arc<Connection>>> {
        match self.settle(waiter) {
            Role::Connected(connection) => Ok(Some(connection.clone())),
            Role::Connecting(_) => Ok(None),
            _ => Err(self.error.take().unwrap_or(Errno(libc::ENOTCONN))),
        }
    }

    /// `None` for a stream. The first use fixes its sizes, and gives it a port if it has none.
    pub(super) fn datagrams(&mut self, is_ipv6: bool) -> Result<Option<Arc<DatagramSocket>>> {
        let Some(udp) = self.udp() else { return Ok(None) };
        if let Role::Datagrams(socket) = &self.role {
            return Ok(Some(socket.clone()));
        }
        // Windows does not name a socket that is not bound.
        if !udp.local_addr().is_ok_and(|local| local.port() != 0) {
            super::address::bind(udp, unspecified(is_ipv6))?;
        }
        let provider = process()?.provider.clone();
        let socket = Arc::new(DatagramSocket::new(&provider, udp.clone(), self.settings.config)?);
        self.role = Role::Datagrams(socket.clone());
        Ok(Some(socket))
    }
}

impl Socket {
    /// Returns its descriptor.
    pub(super) fn add(is_ipv6: bool, provider: Provider, state: State) -> c_int {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let number = state.descriptor.as_ref().map_or(-1, Descriptor::number);
        let socket =
            Self { serial: SERIALS.fetch_add(1, Relaxed), is_ipv6, provider, state: state.into() };
        // One whose descriptor the program has closed by itself must not close it again.
        std::mem::forget(SOCKETS.lock().insert(number, Arc::new(socket)));
        number
    }

    pub(super) fn find(descriptor: c_int) -> Result<Arc<Self>> {
        SOCKETS.lock().get(&descriptor).cloned().ok_or(Errno(libc::EBADF))
    }

    pub(super) fn remove(descriptor: c_int) -> Result<Arc<Self>> {
        SOCKETS.lock().remove(&descriptor).ok_or(Errno(libc::EBADF))
    }

    /// The thread waits for it no longer.
    pub(super) fn forget(&self, thread: &Arc<dyn Sleeper>) {
        let role = self.state.lock().role.clone();
        match role {
            Role::Unused => {}
            Role::Listening(acceptor) => acceptor.forget(thread),
            Role::Connecting(connecting) => connecting.forget(thread),
            Role::Connected(connection) => connection.forget(thread),
            Role::Datagrams(socket) => socket.forget(thread),
        }
    }
}
