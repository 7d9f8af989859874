//! A connected stream: the protocol on its queues, and who looks at them when.
//!
//! Each call first takes the completions that are there. With no call in progress, the dispatcher
//! does so when the peer has run out of credits or has gone.

use std::io::{self, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use winverbs_abi::Status;
use winverbs_locks::Mutex;
use winverbs_stream::wire::{Mapping, Offer, Target};
use winverbs_stream::{Config, Connection as Protocol, Failure, Readiness, Source, Stop};

use super::exit;
use super::queues::Queues;
use super::waiting::{Notification, Sleeper, Waiter, Waiters, sleep_until, spin};
use crate::host::dispatcher::Reactor;
use crate::{Endpoint, Error, ProtectionDomain, Provider, RemoteMemory, Result};

/// How long a closed stream goes on trying to deliver, unless it is told otherwise.
pub const LINGER: Duration = Duration::from_secs(60);

/// `None` if the call would have to wait.
type Attempt<T> = Option<io::Result<T>>;

/// It lives until it is [closed](Self::close).
pub struct Connection {
    /// `None` once it is closed, and has delivered or given up.
    live: Mutex<Option<Live>>,
    waiters: Arc<Waiters>,
    provider: Provider,
    addresses: [SocketAddr; 2],
    config: Config,
    process: u32,
}

struct Live {
    notification: Notification,
    /// Dropping it disconnects, or answers the peer's disconnect. That is done at a failure.
    endpoint: Option<Endpoint>,
    queues: Queues,
    protocol: Protocol,
    /// It is closed, and the dispatcher sees it to its end.
    linger: Option<Arc<LingerTimer>>,
}

/// Apart from its connection, so that the dispatcher's list of timers holds on to little.
struct LingerTimer(Weak<Connection>);

impl Live {
    #[inline]
    fn advance(&mut self, waiters: &Arc<Waiters>, is_awaited: bool) {
        if self.endpoint.is_none() {
            return;
        }
        let renewed = self.notification.renew(&self.queues.cq, waiters, is_awaited);
        self.queues.note(renewed);
        self.queues.deliver(&mut self.protocol);
        self.protocol.transmit(&mut self.queues);
        if self.queues.error.is_some() || self.protocol.failure().is_some() {
            self.protocol.handle_failure();
            self.endpoint = None;
            waiters.wake();
        }
    }

    #[cold]
    fn explain(&self, stop: Stop) -> io::Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, InvalidInput, WouldBlock};
        match (stop, &self.queues.error) {
            (Stop::WouldBlock, _) => WouldBlock.into(),
            (Stop::Closed, _) => io::Error::new(BrokenPipe, "the stream is closed for writing"),
            (Stop::Unmapped, _) => {
                io::Error::new(InvalidInput, "the peer has mapped nothing there")
            }
            (Stop::Failed(Failure::Protocol(fault)), _) => {
                io::Error::new(InvalidData, format!("the peer has sent {fault}"))
            }
            (Stop::Failed(Failure::Transport), Some(error)) if !error.is_disconnect() => {
                io::Error::new(ConnectionReset, format!("the connection is lost: {error}"))
            }
            (Stop::Failed(Failure::Transport), _) => {
                io::Error::new(ConnectionReset, "the peer has gone without closing the stream")
            }
        }
    }
}

impl Connection {
    pub(super) fn new(endpoint: Endpoint, queues: Queues, theirs: &Offer) -> Result<Arc<Self>> {
        let addresses = [endpoint.local_address()?, endpoint.peer_address()?];
        let (provider, config) = (endpoint.provider().clone(), queues.config);
        let protocol = Protocol::new(&config, &queues.offer(), theirs);
        let (notification, endpoint) = (Notification::default(), Some(endpoint));
        let connection = Arc::new_cyclic(|this: &Weak<Self>| Self {
            live: Mutex::new(Some(Live { notification, endpoint, queues, protocol, linger: None })),
            waiters: Waiters::new(&provider, this.clone()),
            provider,
            addresses,
            config,
            process: std::process::id(),
        });
        exit::add(connection.process, connection.clone());
        connection.advance();
        Ok(connection)
    }

    fn advance(&self) {
        self.live.lock().iter_mut().for_each(|live| live.advance(&self.waiters, false));
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    #[inline]
    fn attempt<T>(
        &self,
        waiter: Waiter<'_>,
        mut call: impl FnMut(&mut Live) -> Result<T, Stop>,
    ) -> Attempt<T> {
        let mut attempt = |is_awaited| {
            let Some(live) = &mut *self.live.lock() else {
                return Some(Err(io::ErrorKind::NotConnected.into()));
            };
            live.advance(&self.waiters, is_awaited);
            let mut result = call(live);
            // One of the call's own posts has failed.
            if live.queues.error.is_some() && live.endpoint.is_some() {
                live.advance(&self.waiters, false);
                result = Err(Stop::Failed(Failure::Transport));
            }
            match result {
                Err(Stop::WouldBlock) => None,
                result => Some(result.map_err(|stop| live.explain(stop))),
            }
        };
        let result = attempt(false);
        if result.is_some() || matches!(waiter, Waiter::Nobody) {
            return result;
        }
        if self.is_inherited() {
            return Some(Err(Error::driver("wait for the stream", Status::FORKED).into()));
        }
        self.waiters.add(waiter);
        self.provider.session.host.progress(false);
        attempt(false).or_else(|| attempt(true))
    }

    /// The thread may have been woken in place of the dispatcher, so this does that one's work.
    pub fn forget(&self, thread: &Arc<dyn Sleeper>) {
        self.waiters.remove(thread);
        self.advance();
    }

    /// Repeats one of the calls below until it has a result.
    #[inline]
    pub(super) fn wait<T>(
        &self,
        timeout: Duration,
        mut call: impl FnMut(Waiter<'_>) -> Attempt<T>,
    ) -> io::Result<T> {
        spin(&self.provider, timeout, || call(Waiter::Nobody))
            .unwrap_or_else(|| sleep_until(timeout, call, |thread| self.forget(thread)))
    }

    /// 0 is the end of the stream.
    #[inline]
    pub fn read(&self, into: &mut [IoSliceMut<'_>], waiter: Waiter<'_>) -> Attempt<usize> {
        if into.iter().all(|slice| slice.is_empty()) {
            return Some(Ok(0));
        }
        self.attempt(waiter, |Live { protocol, queues, .. }| {
            protocol.available()?;
            Ok(into.iter_mut().map(|slice| protocol.read(queues, slice)).sum())
        })
    }

    /// How much a read would take.
    #[cfg(feature = "tokio")]
    pub(super) fn available(&self, waiter: Waiter<'_>) -> Attempt<usize> {
        self.attempt(waiter, |live| live.protocol.available())
    }

    /// Like [`read`](Self::read), but takes nothing.
    pub fn peek(&self, into: &mut [IoSliceMut<'_>], waiter: Waiter<'_>) -> Attempt<usize> {
        self.attempt(waiter, |Live { protocol, queues, .. }| {
            protocol.available()?;
            Ok(into.iter_mut().fold(0, |done, slice| done + protocol.peek(queues, done, slice)))
        })
    }

    /// Takes as much of `source` as the peer has room for.
    #[inline]
    pub fn write(&self, source: &mut Source<'_>, waiter: Waiter<'_>) -> Attempt<usize> {
        self.attempt(waiter, |live| live.protocol.write(&mut live.queues, source))
    }

    /// Writes to memory that the peer has mapped.
    pub fn write_at(&self, source: &mut Source<'_>, at: u64, waiter: Waiter<'_>) -> Attempt<usize> {
        self.attempt(waiter, |live| live.protocol.write_at(&mut live.queues, source, at))
    }

    /// It has a result once `suffices` accepts one.
    pub fn readiness(
        &self,
        suffices: impl Fn(Readiness) -> bool,
        waiter: Waiter<'_>,
    ) -> Attempt<Readiness> {
        self.attempt(waiter, |live| {
            Some(live.protocol.readiness()).filter(|it| suffices(*it)).ok_or(Stop::WouldBlock)
        })
    }

    /// After writing has been shut down, it has a result once the peer has everything.
    pub(super) fn delivered(&self, waiter: Waiter<'_>) -> Attempt<()> {
        self.attempt(waiter, |live| live.protocol.check_delivered())
    }

    /// For a change that has no need to wait.
    fn change<T>(&self, mut change: impl FnMut(&mut Live) -> T) -> io::Result<T> {
        let result = self.attempt(Waiter::Nobody, |live| {
            let result = change(live);
            live.protocol.transmit(&mut live.queues);
            Ok(result)
        });
        result.expect("the call has a result")
    }

    /// It also ends the waits of other threads and tasks.
    pub fn shut_down(&self, how: Shutdown) -> io::Result<()> {
        if self.change(|live| live.protocol.shut_down(how))? {
            self.waiters.wake();
        }
        Ok(())
    }

    /// The domain in which to register memory for [`map`](Self::map).
    pub fn pd(&self) -> io::Result<ProtectionDomain> {
        self.change(|live| live.queues.qp.pd().clone())
    }

    /// Tells the peer of memory that it may write at `offset`. Returns the index for
    /// [`unmap`](Self::unmap), or `None` if the peer's table is full.
    pub fn map(&self, offset: u64, memory: RemoteMemory, length: u32) -> io::Result<Option<u16>> {
        let target = Target { address: memory.address, key: memory.key, length };
        self.change(|live| live.protocol.map(Mapping { offset, target }))
    }

    /// Frees an entry of the peer's table.
    pub fn unmap(&self, index: u16) -> io::Result<()> {
        self.change(|live| live.protocol.unmap(index))
    }

    /// Ends both directions, and waits for up to `linger` until the peer has everything. With no
    /// time at all, the peer finds the stream reset.
    pub fn close(&self, linger: Duration) {
        if self.is_inherited() {
            return;
        }
        if !linger.is_zero() && self.shut_down(Shutdown::Both).is_ok() {
            // As with TCP, a close does not report what the peer has missed.
            let _ = self.wait(linger, |waiter| self.delivered(waiter));
        }
        self.destroy();
    }

    /// Like [`close`](Self::close), but leaves the wait to the dispatcher.
    pub(super) fn close_in_background(self: &Arc<Self>, linger: Duration) {
        if linger.is_zero() || self.is_inherited() {
            return self.close(linger);
        }
        let timer = Arc::new(LingerTimer(Arc::downgrade(self)));
        if std::time::Instant::now().checked_add(linger.saturating_mul(2)).is_some() {
            self.provider.session.dispatcher.trigger(Arc::downgrade(&timer)).fire_after(linger);
        }
        let _ = self.change(|live| {
            live.protocol.shut_down(Shutdown::Both);
            live.linger = Some(timer.clone());
        });
        self.waiters.trigger.fire();
    }

    fn destroy(&self) {
        let live = self.live.lock().take();
        drop(live);
        self.waiters.wake();
        exit::remove(self.process, self);
    }

    /// This end's.
    pub fn local_address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// The other end's.
    pub fn peer_address(&self) -> SocketAddr {
        self.addresses[1]
    }

    /// The sizes that it has got.
    pub fn config(&self) -> Config {
        self.config
    }
}

impl Reactor for Connection {
    fn react(self: Arc<Self>) {
        let is_done = self.live.lock().as_mut().is_some_and(|live| {
            let is_closed = live.linger.is_some();
            live.advance(&self.waiters, is_closed);
            is_closed && live.protocol.check_delivered() != Err(Stop::WouldBlock)
        });
        if is_done {
            self.destroy();
        }
        self.waiters.wake_tasks();
    }
}

impl Reactor for LingerTimer {
    fn react(self: Arc<Self>) {
        self.0.upgrade().inspect(|connection| connection.destroy());
    }
}

impl exit::Open for Connection {
    fn deliver(&self, timeout: Duration) {
        // Reading goes on: other threads would act on its end, beside the exit.
        if self.change(|live| live.protocol.shut_down(Shutdown::Write)).is_ok() {
            let _ = self.wait(timeout, |waiter| self.delivered(waiter));
        }
    }
}
