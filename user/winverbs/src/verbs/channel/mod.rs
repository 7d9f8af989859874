//! Queues of events that threads, tasks and the system's own waits can wait for.

mod completion;
mod device;
mod event_queue;
mod watch;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::host::pending::{Wakers, timed_out};
use crate::host::session::Session;
use crate::signal::Signal;
use crate::{Error, ErrorKind, Provider, Result};
pub use completion::{CompletionChannel, CqEvent, CqWatch};
pub use device::{DeviceChannel, DeviceEvent, DeviceEventKind, SrqWatch};
use event_queue::{EventQueue, Otherwise, ShutDown};
pub(crate) use event_queue::{Receipt, Source};
pub use watch::Watch;

const TAKE: &str = "wait for an event";

/// A queue of events: a [`CompletionChannel`], a [`DeviceChannel`] or an
/// [`EventChannel`](crate::EventChannel). Clones share it, and each event goes to one reader.
///
/// On Linux it has a descriptor that is readable, and on Windows a handle that is signalled,
/// exactly while [`try_take`](Self::try_take) would not return `None`. Wait on it by any of the
/// system's means, but never read or reset it.
pub struct Channel<E>(Arc<Inner<E>>);

struct Inner<E> {
    /// Of the events that come without being asked for.
    _own_watches: Vec<Watch>,
    events: Arc<EventQueue<E>>,
    wakers: Arc<Wakers>,
    session: Arc<Session>,
    /// Where an event channel makes its ids.
    provider: Option<Provider>,
}

impl<E> Inner<E> {
    fn new(session: &Arc<Session>) -> Result<Self> {
        const ACTION: &str = "create a channel";
        let (signal, wakers) = (Signal::new(ACTION)?, Arc::<Wakers>::default());
        let trigger = session.dispatcher.trigger(Arc::downgrade(&wakers));
        let events = Arc::new(EventQueue::new(signal, trigger));
        Ok(Self {
            _own_watches: Vec::new(),
            events,
            wakers,
            session: session.clone(),
            provider: None,
        })
    }
}

impl<E> Channel<E> {
    /// The oldest event, if there is one. It never waits.
    pub fn try_take(&self) -> Result<Option<E>> {
        self.take_or(Otherwise::Return)
    }

    /// Waits for an event.
    pub fn take(&self, timeout: Duration) -> Result<E> {
        let event = match self.try_take()? {
            None => self.take_or(Otherwise::SleepUntil(Instant::now().checked_add(timeout)))?,
            event => event,
        };
        event.ok_or_else(|| timed_out(TAKE, timeout))
    }

    /// Waits for an event in a task. It takes the event only in the poll that returns it, so
    /// dropping the future loses none.
    pub async fn take_async(&self) -> Result<E> {
        self.0.session.dispatcher.start(TAKE)?;
        self.0.wakers.until(|| self.take_or(Otherwise::HaveTasksWoken).transpose()).await
    }

    /// Ends every wait for an event, now and from now on, as [`Cancelled`](ErrorKind::Cancelled).
    pub fn shut_down(&self) {
        self.0.events.shut_down();
    }

    fn take_or(&self, otherwise: Otherwise) -> Result<Option<E>> {
        let shut_down =
            |ShutDown| Error::new(ErrorKind::Cancelled, TAKE, "the channel has been shut down");
        let event = self.0.events.take(otherwise).map_err(shut_down)?;
        if event.is_none() {
            self.0.session.host.stop_polling();
        }
        Ok(event)
    }

    pub(crate) fn of_provider(provider: &Provider) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            provider: Some(provider.clone()),
            ..Inner::new(&provider.session)?
        })))
    }

    pub(crate) fn provider(&self) -> &Provider {
        self.0.provider.as_ref().expect("an event channel is made by a provider")
    }

    pub(crate) fn new_source(&self) -> Source<E> {
        Source::new(&self.0.events)
    }

    /// Moves a source's queued and future events here.
    pub(crate) fn adopt(&self, source: &Source<E>) {
        source.move_to(&self.0.events);
    }
}

impl<E> Clone for Channel<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E> fmt::Debug for Channel<E> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Channel")
    }
}

#[cfg(unix)]
impl<E> std::os::fd::AsFd for Channel<E> {
    /// One end of a socket pair, which blocks unless you change that. `recv` with `MSG_PEEK` waits
    /// on it as `read` does on Linux's channels.
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.events.signal.as_fd()
    }
}

#[cfg(unix)]
impl<E> std::os::fd::AsRawFd for Channel<E> {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        std::os::fd::AsFd::as_fd(self).as_raw_fd()
    }
}

#[cfg(windows)]
impl<E> std::os::windows::io::AsHandle for Channel<E> {
    /// An event, for `WaitForMultipleObjects` and its kind.
    fn as_handle(&self) -> std::os::windows::io::BorrowedHandle<'_> {
        self.0.events.signal.as_handle()
    }
}
