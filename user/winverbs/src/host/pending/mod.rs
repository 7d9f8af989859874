//! Operations in flight.

mod future;
#[cfg(windows)]
mod port;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use winverbs_abi::{Handle, Pended, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::error::is_lack_of_room;
use crate::host::dispatcher::Reactor;
use crate::host::session::Session;
use crate::host::{Failure, Overlapped};
use crate::{Error, ErrorKind, Result};
pub(crate) use future::Wakers;

/// An answer from a nearby peer comes sooner than a thread can sleep and wake.
const SPIN: Duration = Duration::from_micros(100);

type Finish<T> = Box<dyn FnOnce(Result<&dyn Overlapped>) -> Result<T> + Send + Sync>;

/// An overlapped operation: it goes on while the caller does other things. Dropping it cancels it.
/// Get its result with [`wait`](Self::wait), or with `.await` on any executor.
///
/// ```
/// use std::time::Duration;
/// use winverbs::{ErrorKind, Provider};
///
/// let listener = Provider::open()?.listen(([127, 0, 0, 1], 0).into())?;
/// let request = listener.start_next_request()?;
/// assert!(!request.completes_within(Duration::ZERO));
/// request.cancel();
/// assert_eq!(request.wait(Duration::MAX).unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<_, winverbs::Error>(())
/// ```
#[must_use = "dropping the operation cancels it"]
pub struct Pending<T> {
    operation: Running,
    action: &'static str,
    finish: Finish<T>,
    wakers: OnceLock<Arc<Wakers>>,
}

struct Running {
    overlapped: Box<dyn Overlapped>,
    session: Arc<Session>,
    /// For an ioctl that makes an object, which must be destroyed if nobody takes the result.
    made_object: Option<fn(&dyn Overlapped) -> Handle>,
}

impl Drop for Running {
    fn drop(&mut self) {
        let overlapped = &*self.overlapped;
        self.session.cancel(overlapped);
        let Some(made_object) = self.made_object else { return };
        if overlapped.status() == Status::PENDING {
            overlapped.sleep(None);
        }
        if overlapped.status() == Status::SUCCESS {
            drop(self.session.own(made_object(overlapped)));
        }
    }
}

pub(crate) fn output_of<I: Pended>(done: &dyn Overlapped) -> I::Output {
    let mut output = I::Output::new_zeroed();
    done.read_output(output.as_mut_bytes());
    output
}

impl<T> Pending<T> {
    /// `finish` turns the ioctl's output or error into the result.
    pub(crate) fn start<I: Pended>(
        session: &Arc<Session>,
        action: &'static str,
        input: I,
        finish: impl FnOnce(Result<I::Output>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let overlapped = session.start(input).map_err(|status| Error::driver(action, status))?;

        let finish: Finish<T> = Box::new(move |done| finish(done.map(output_of::<I>)));
        let operation = Running { overlapped, session: session.clone(), made_object: None };
        Ok(Self { operation, action, finish, wakers: OnceLock::new() })
    }

    /// Has a drop destroy the object that the ioctl has made, which `handle` finds in its output.
    pub(crate) fn owning(mut self, handle: fn(&dyn Overlapped) -> Handle) -> Self {
        self.operation.made_object = Some(handle);
        self
    }

    /// Whether the operation has ended, well or badly. This only reads memory.
    pub fn is_complete(&self) -> bool {
        self.operation.overlapped.status() != Status::PENDING
    }

    /// Waits for the operation to end, and leaves it running if it has not. With a zero timeout
    /// this is the call for a polling loop, as it lends the thread to the driver.
    pub fn completes_within(&self, timeout: Duration) -> bool {
        if !self.is_complete() {
            let deadline = Deadline::after(timeout);
            let spun = deadline.spin(|| {
                self.operation.session.host.progress(true);
                self.is_complete().then_some(())
            });
            if spun.is_none() {
                self.sleep(deadline);
            }
        }
        self.is_complete()
    }

    /// Waits for the result. If the timeout runs out first, the operation is cancelled.
    pub fn wait(mut self, timeout: Duration) -> Result<T> {
        self.operation.made_object = None;
        let is_late = !self.completes_within(timeout);
        let overlapped = &*self.operation.overlapped;
        if is_late {
            self.cancel();
            overlapped.sleep(None);
        }
        (self.finish)(match overlapped.status() {
            Status::SUCCESS => Ok(overlapped),
            Status::CANCELLED if is_late => Err(timed_out(self.action, timeout)),
            status => {
                Err(Error::driver(self.action, Failure { status, detail: overlapped.detail() }))
            }
        })
    }

    /// Asks for the operation to end as [`Cancelled`](ErrorKind::Cancelled). It may succeed first.
    pub fn cancel(&self) {
        self.operation.session.cancel(&*self.operation.overlapped);
    }

    /// Fails if the driver has turned the operation away for lack of room, which is no event.
    pub(crate) fn unless_out_of_room(self) -> Result<Self> {
        match self.operation.overlapped.status() {
            status if is_lack_of_room(status) => Err(Error::driver(self.action, status)),
            _ => Ok(self),
        }
    }

    /// Calls `callback` when the operation ends, with nobody polling. See
    /// [`Overlapped::on_completion`].
    pub(crate) fn on_end(&self, callback: impl FnOnce(Status) + Send + 'static) {
        self.operation.overlapped.on_completion(Box::new(callback));
        self.operation.session.host.stop_polling();
    }

    /// Has the dispatcher, which must have been started, run `reactor` when the operation ends.
    pub(crate) fn report_to<R: Reactor + 'static>(&self, reactor: &Arc<R>) {
        let trigger = self.operation.session.dispatcher.trigger(Arc::downgrade(reactor));
        self.on_end(move |_| trigger.fire());
    }

    pub(crate) fn sleep(&self, deadline: Deadline) {
        if !deadline.has_passed() {
            self.operation.overlapped.sleep(deadline.end);
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Pending({}: {:?})", self.action, self.operation.overlapped.status())
    }
}

pub(crate) fn timed_out(action: &'static str, timeout: Duration) -> Error {
    match timeout.is_zero() {
        true => Error::new(ErrorKind::TimedOut, action, "timed out"),
        false => Error::new(ErrorKind::TimedOut, action, format!("timed out after {timeout:.1?}")),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    end: Option<Instant>,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        let start = Instant::now();
        Self { start, end: start.checked_add(timeout) }
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }

    pub(crate) fn remaining(self) -> Duration {
        self.end.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    /// Tries at least once, and then for as long as spinning pays.
    pub(crate) fn spin<T>(self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let end = self.end.map_or(self.start + SPIN, |end| end.min(self.start + SPIN));
        loop {
            let result = attempt();
            if result.is_some() || Instant::now() >= end {
                return result;
            }
        }
    }
}
