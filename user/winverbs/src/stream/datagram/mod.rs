//! Datagram rsockets, for the C library. Each has a thread that reads its UDP socket.

mod exchange;
mod port;

use std::io::{self, IoSliceMut, Read};
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use winverbs_abi::Status;
use winverbs_locks::Mutex;
use winverbs_stream::datagram::MOST_BYTES;
use winverbs_stream::{Config, Readiness, Source};

use super::alarm::Alarm;
use super::waiting::{Sleeper, Waiter, Waiters, sleep_until};
use crate::host::dispatcher::Reactor;
use crate::{Error, Provider};
use exchange::{Exchange, canonical};

/// How long a close waits for datagrams that have not left yet.
const LINGER: Duration = Duration::from_secs(1);

/// Its calls give `None` if they would have to wait.
pub struct DatagramSocket {
    inner: Arc<Inner>,
    /// Its sender goes when the thread has let go of the UDP socket.
    thread: Mutex<mpsc::Receiver<()>>,
}

struct Inner {
    /// `None` once it is closed.
    state: Mutex<Option<State>>,
    udp: Arc<UdpSocket>,
    /// Wakes the thread when the socket is closed.
    closing: Alarm,
    waiters: Arc<Waiters>,
    process: u32,
}

struct State {
    exchange: Exchange,
    peer: Option<SocketAddr>,
    /// What the UDP socket has reported, such as a closed port. The next call returns it.
    error: Option<io::Error>,
}

impl DatagramSocket {
    /// The UDP socket gives it its address. Nobody else reads it.
    pub fn new(provider: &Provider, udp: Arc<UdpSocket>, config: Config) -> io::Result<Self> {
        provider.session.dispatcher.start("open a datagram socket")?;
        udp.set_nonblocking(true)?;
        let closing = Alarm::new()?;
        let state =
            State { exchange: Exchange::new(provider.clone(), config), peer: None, error: None };
        let inner = Arc::new_cyclic(|this: &Weak<Inner>| Inner {
            state: Mutex::new(Some(state)),
            udp,
            closing,
            waiters: Waiters::new(provider, this.clone()),
            process: std::process::id(),
        });
        let ((running, thread), served) = (mpsc::channel(), inner.clone());
        crate::thread::spawn("winverbs-udp", move || {
            served.serve_udp();
            drop((served, running));
        })?;
        Ok(Self { inner, thread: thread.into() })
    }

    fn attempt<T>(
        &self,
        waiter: Waiter<'_>,
        mut call: impl FnMut(&mut State) -> io::Result<Option<T>>,
    ) -> Option<io::Result<T>> {
        let Inner { state, waiters, process, .. } = &*self.inner;
        let mut attempt = |is_awaited| match &mut *state.lock() {
            None => Some(Err(io::ErrorKind::NotConnected.into())),
            Some(state) => {
                state.exchange.advance(waiters, is_awaited, state.peer);
                call(state).transpose()
            }
        };
        match attempt(false) {
            None if matches!(waiter, Waiter::Nobody) => None,
            None if *process != std::process::id() => {
                Some(Err(Error::driver("wait for the socket", Status::FORKED).into()))
            }
            None => {
                waiters.add(waiter);
                attempt(true)
            }
            result => result,
        }
    }

    /// The thread waits no longer.
    pub fn forget(&self, thread: &Arc<dyn Sleeper>) {
        self.inner.waiters.remove(thread);
    }

    /// The UDP socket has been connected to `peer`, or to nobody.
    pub fn set_peer(&self, peer: Option<SocketAddr>) {
        self.inner.state.lock().iter_mut().for_each(|state| state.peer = peer.map(canonical));
    }

    /// With no address, to the socket's peer.
    pub fn send(
        &self,
        source: Source<'_>,
        to: Option<SocketAddr>,
        waiter: Waiter<'_>,
    ) -> Option<io::Result<usize>> {
        self.attempt(waiter, |state| {
            state.error.take().map_or(Ok(()), Err)?;
            let to = to.map(canonical).or(state.peer).ok_or(Errno::DESTADDRREQ)?;
            state.exchange.send(&self.inner.udp, source, to)
        })
    }

    /// Returns the datagram's whole length, and its sender.
    pub fn receive(
        &self,
        into: &mut [IoSliceMut<'_>],
        is_peek: bool,
        waiter: Waiter<'_>,
    ) -> Option<io::Result<(usize, SocketAddr)>> {
        self.attempt(waiter, |State { exchange, error, .. }| {
            error.take().map_or(Ok(()), Err)?;
            let Some((source, bytes)) = exchange.inbox.front() else { return Ok(None) };
            let (_, result) = ((&bytes[..]).read_vectored(into)?, (bytes.len(), *source));
            exchange.inbox.pop_front_if(|_| !is_peek);
            Ok(Some(result))
        })
    }

    /// It has a result once `suffices` accepts one.
    pub fn readiness(
        &self,
        suffices: impl Fn(Readiness) -> bool,
        waiter: Waiter<'_>,
    ) -> Option<io::Result<Readiness>> {
        self.attempt(waiter, |State { exchange, error, .. }| {
            let readiness = Readiness {
                is_readable: !exchange.inbox.is_empty(),
                is_writable: exchange.can_send(),
                has_failed: error.is_some(),
                ..Readiness::default()
            };
            Ok(suffices(readiness).then_some(readiness))
        })
    }

    /// What the next call would have failed with.
    pub fn take_error(&self) -> Option<io::Error> {
        self.inner.state.lock().as_mut()?.error.take()
    }

    /// Ends the waits of other threads too.
    pub fn close(&self) {
        if self.inner.process != std::process::id() {
            return;
        }
        let has_sent_all = |state: &mut State| Ok(state.exchange.has_sent_all().then_some(()));
        let _ = sleep_until(LINGER, |it| self.attempt(it, has_sent_all), |it| self.forget(it));
        let state = self.inner.state.lock().take();
        drop(state);
        self.inner.waiters.wake_threads();
        self.inner.closing.wake();
        let _ = self.thread.lock().recv_timeout(LINGER);
    }
}

impl Drop for DatagramSocket {
    fn drop(&mut self) {
        self.close();
    }
}

impl Inner {
    fn serve_udp(&self) {
        // A longer datagram shows by filling it.
        let mut bytes = [0; MOST_BYTES + 1];
        let Some(closing) = self.closing.reset() else { return };
        loop {
            let received = self.udp.recv_from(&mut bytes);
            let mut locked = self.state.lock();
            let Some(state) = &mut *locked else { return };
            match received.map_err(|error| Errno::from_io_error(&error)) {
                Ok((length, source)) if length <= MOST_BYTES => {
                    state.exchange.handle_udp(&self.udp, source, &bytes[..length]);
                }
                Err(Some(Errno::WOULDBLOCK)) => {
                    drop(locked);
                    let both = [
                        PollFd::new(&self.udp, PollFlags::IN),
                        PollFd::new(&closing, PollFlags::IN),
                    ];
                    let (mut both, has_gone) = (both, PollFlags::NVAL | PollFlags::HUP);
                    let _ = poll(&mut both, None);
                    if both[1].revents().intersects(has_gone) {
                        return;
                    }
                    continue;
                }
                // The program has closed it behind our back.
                Err(Some(Errno::BADF | Errno::NOTSOCK) | None) => return,
                Ok(_) | Err(Some(Errno::MSGSIZE | Errno::INTR)) => continue,
                // Windows tells every socket of a closed port, and in other words.
                Err(_) if state.peer.is_none() => continue,
                Err(Some(Errno::CONNRESET)) => state.error = Some(Errno::CONNREFUSED.into()),
                Err(Some(errno)) => state.error = Some(errno.into()),
            }
            self.waiters.wake_threads();
        }
    }
}

/// A datagram socket has nothing to do until its program calls.
impl Reactor for Inner {
    fn react(self: Arc<Self>) {}
}
