//! A listener that answers requests by itself, so that a connect succeeds before the program accepts.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use winverbs_abi::Status;
use winverbs_locks::Mutex;
use winverbs_stream::Config;

use super::connection::Connection;
use super::opening::{Opening, Progress};
use super::waiting::{Sleeper, Waiter, Waiters};
use crate::host::dispatcher::{RETRY_PAUSE, Reactor};
use crate::host::pending::Wakers;
use crate::{Endpoint, Error, ErrorKind, ListenOptions, Listener, Pending, Result};

/// Streams that wait to be accepted, and as many handshakes. Each has its buffers already. Further
/// requests wait unanswered in the connection manager, where they cost little.
const MOST_WAITING: usize = 64;

/// Dropping it resets the streams that nobody has accepted.
pub struct Acceptor(Arc<Inner>);

struct Inner {
    /// `None` once it is closed.
    state: Mutex<Option<State>>,
    waiters: Arc<Waiters>,
    wakers: Arc<Wakers>,
    address: SocketAddr,
    process: u32,
}

struct State {
    next_request: Option<Pending<Endpoint>>,
    listener: Listener,
    config: Config,
    #[expect(clippy::vec_box, reason = "they are large, and each poll moves them")]
    opening: Vec<Box<Opening>>,
    open: VecDeque<Arc<Connection>>,
    /// No more requests will come.
    error: Option<Error>,
}

impl Acceptor {
    /// The endpoint is bound.
    pub fn new(endpoint: Endpoint, options: &ListenOptions, config: Config) -> Result<Self> {
        let provider = endpoint.provider().clone();
        provider.session.dispatcher.start("listen")?;
        let listener = endpoint.listen(options)?;
        let (address, (next_request, opening, open, error)) =
            (listener.local_address(), Default::default());
        let inner = Arc::new_cyclic(|this: &Weak<Inner>| Inner {
            state: Mutex::new(Some(State { next_request, listener, config, opening, open, error })),
            waiters: Waiters::new(&provider, this.clone()),
            wakers: Arc::default(),
            address,
            process: std::process::id(),
        });
        inner.waiters.trigger.fire();
        Ok(Self(inner))
    }

    /// With the port that was picked.
    pub fn local_address(&self) -> SocketAddr {
        self.0.address
    }

    /// For the requests that come from now on.
    pub fn configure(&self, config: Config) {
        self.0.state.lock().iter_mut().for_each(|state| state.config = config);
    }

    fn attempt<T>(
        &self,
        waiter: Waiter<'_>,
        call: impl FnOnce(&mut VecDeque<Arc<Connection>>) -> Option<T>,
    ) -> Option<io::Result<T>> {
        if self.0.process != std::process::id() {
            return Some(Err(Error::driver("accept", Status::FORKED).into()));
        }
        self.0.waiters.add(waiter);
        let Some(state) = &mut *self.0.state.lock() else {
            return Some(Err(io::ErrorKind::NotConnected.into()));
        };
        call(&mut state.open).map(Ok).or_else(|| Some(Err(state.error.clone()?.into())))
    }

    /// `None` if there is no stream yet.
    pub fn accept(&self, waiter: Waiter<'_>) -> Option<io::Result<Arc<Connection>>> {
        self.attempt(waiter, |open| {
            if open.len() >= MOST_WAITING {
                self.0.waiters.trigger.fire();
            }
            open.pop_front()
        })
    }

    /// Whether [`accept`](Self::accept) has a result.
    pub fn is_ready(&self, waiter: Waiter<'_>) -> bool {
        self.attempt(waiter, |open| open.front().map(drop)).is_some()
    }

    pub(super) async fn accept_in_task(&self) -> io::Result<Arc<Connection>> {
        self.0.wakers.until(|| self.accept(Waiter::Nobody)).await
    }

    /// The thread waits no longer.
    pub fn forget(&self, thread: &Arc<dyn Sleeper>) {
        self.0.waiters.remove(thread);
    }

    /// Frees the port at once, and ends the waits of other threads.
    pub fn close(&self) {
        if self.0.process == std::process::id() {
            let state = self.0.state.lock().take();
            state.iter().flat_map(|state| &state.open).for_each(|it| it.close(Duration::ZERO));
            self.0.waiters.wake_threads();
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.close();
    }
}

impl State {
    /// A handshake that fails concerns only its client. The cause is in the log.
    fn advance(&mut self, inner: &Arc<Inner>) -> Result<()> {
        for opening in std::mem::take(&mut self.opening) {
            match opening.poll(inner) {
                Ok(Progress::Waiting(opening)) => self.opening.push(opening),
                Ok(Progress::Open(connection)) => self.open.push_back(connection),
                Err(_) => {}
            }
        }
        if self.error.is_some() || self.opening.len().max(self.open.len()) >= MOST_WAITING {
            return Ok(());
        }
        if let Some(request) = self.next_request.take_if(|request| request.is_complete()) {
            let endpoint = request.wait(Duration::ZERO)?;
            self.opening.extend(Opening::accept(endpoint, self.config, inner));
        }
        if self.next_request.is_none() {
            self.next_request.insert(self.listener.start_next_request()?).report_to(inner);
        }
        Ok(())
    }
}

impl Reactor for Inner {
    fn react(self: Arc<Self>) {
        let has_result = self.state.lock().as_mut().is_some_and(|state| {
            match state.advance(&self) {
                Ok(()) => {}
                Err(error) if is_passing(&error) => {
                    _ = self.waiters.trigger.fire_after(RETRY_PAUSE)
                }
                Err(error) => state.error = Some(error),
            }
            !state.open.is_empty() || state.error.is_some()
        });
        if has_result {
            self.waiters.wake_threads();
            self.wakers.clone().react();
        }
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfResources | ErrorKind::LimitExceeded)
}
