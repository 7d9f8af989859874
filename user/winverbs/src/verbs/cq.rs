//! Completion queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use winverbs_abi::CqNotify;
use winverbs_abi::ring::{Arm, Shape};

#[cfg(all(feature = "system", target_os = "linux"))]
use super::direct;
use super::rings;
use crate::host::pending::{Deadline, timed_out};
use crate::host::session::Object;
use crate::raw::CompletionRing;
use crate::{Completion, Device, Pending, Result};

const WAIT: &str = "wait for a completion";

/// Where the work of any number of queue pairs reports its end. Clones share the queue.
///
/// ```
/// # let cq = winverbs::Provider::open()?.devices()?[0].create_cq(64)?;
/// let mut completions: [winverbs::Completion; 16] = Default::default();
/// let count = cq.poll(&mut completions)?;
/// for completion in &mut completions[..count] {
///     println!("connection {}: {:?}", completion.qp_context(), completion.result());
/// }
/// # Ok::<_, winverbs::Error>(())
/// ```
#[derive(Clone)]
pub struct CompletionQueue(Form);

#[derive(Clone)]
enum Form {
    Rings(Arc<rings::cq::Completions>),
    #[cfg(all(feature = "system", target_os = "linux"))]
    Direct(Arc<direct::cq::Completions>),
}

/// What a notification waits for. A failure of the queue itself ends each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NotifyOn {
    /// The next completion.
    Completion,
    /// The next receive of a [solicited](crate::SendWork::solicited) message, or failed work.
    Solicited,
    /// Nothing else.
    Failure,
}

impl Device {
    /// A completion queue with room for at least `depth` completions. It must have room for all
    /// the signalled work of its queue pairs, and for all their work if they may be flushed.
    pub fn create_cq(&self, depth: usize) -> Result<CompletionQueue> {
        #[cfg(all(feature = "system", target_os = "linux"))]
        if let Some(system) = self.object().session.host.system() {
            let completions = direct::cq::Completions::new(system, self, depth)?;
            return Ok(CompletionQueue(Form::Direct(completions.into())));
        }
        Ok(CompletionQueue(Form::Rings(
            CompletionRing::new(self, depth, Shape::completions)?.into(),
        )))
    }

    /// One whose ring has the time of each completion.
    #[doc(hidden)]
    pub fn create_timed_cq(&self, depth: usize) -> Result<CompletionQueue> {
        Ok(CompletionQueue(Form::Rings(
            CompletionRing::new(self, depth, Shape::timed_completions)?.into(),
        )))
    }
}

impl CompletionQueue {
    /// How many completions it can hold.
    pub fn depth(&self) -> usize {
        either!(&self.0, |it| it.depth()) as usize
    }

    /// Gives it room for at least `depth` completions, while it is in use. It fails, and changes
    /// nothing, if it holds more than the new room.
    pub fn resize(&self, depth: usize) -> Result<()> {
        either!(&self.0, |it| it.resize(depth))
    }

    /// Fills the start of `completions`, oldest first, and returns how many there were. It never
    /// blocks or allocates. If there are none it first lends the thread to the driver.
    ///
    /// Failed work is a completion like any other. An error means that the queue itself has
    /// failed, and comes only after every completion before that has been returned.
    #[inline(always)]
    pub fn poll(&self, completions: &mut [Completion]) -> Result<usize> {
        self.unless_stopped(either!(&self.0, |it| it.poll(completions)))
    }

    /// Like [`poll`](Self::poll), but waits for at least one completion.
    pub fn wait(&self, completions: &mut [Completion], timeout: Duration) -> Result<usize> {
        let is_pointless = completions.is_empty();
        let deadline = Deadline::after(timeout);
        let mut attempt = |will_poll_again| {
            if self.ring().is_some_and(|ring| ring.is_empty()) {
                self.object().session.host.progress(will_poll_again);
            }
            match self.take(completions) {
                Ok(0) if !is_pointless => None,
                result => Some(result),
            }
        };
        if let Some(result) = deadline.spin(|| attempt(true)) {
            return result;
        }
        while !deadline.has_passed() {
            let event = self.start_notify(NotifyOn::Completion)?;
            if let Some(result) = attempt(false) {
                return result;
            }
            event.sleep(deadline);
            if let Some(result) = attempt(false) {
                return result;
            }
            if event.is_complete() {
                event.wait(Duration::ZERO)?;
            }
        }
        Err(timed_out(WAIT, timeout))
    }

    /// Like [`wait`](Self::wait), in a task. It takes completions only in the poll that returns
    /// them, so dropping it loses none.
    pub async fn wait_async(&self, completions: &mut [Completion]) -> Result<usize> {
        let mut armed: Option<Pending<()>> = None;
        loop {
            let count = self.poll(completions)?;
            if count > 0 || completions.is_empty() {
                return Ok(count);
            }
            match armed.take() {
                None => armed = Some(self.start_notify(NotifyOn::Completion)?),
                Some(event) if event.is_complete() => event.wait(Duration::ZERO)?,
                Some(event) => armed.insert(event).ready().await?,
            }
        }
    }

    /// Waits for one completion, which may be that of failed work.
    pub fn next(&self, timeout: Duration) -> Result<Completion> {
        let mut completion = Completion::default();
        self.wait(std::slice::from_mut(&mut completion), timeout).map(|_| completion)
    }

    /// Like [`next`](Self::next), in a task. Dropping the future loses no completion.
    pub async fn next_async(&self) -> Result<Completion> {
        let mut completion = Completion::default();
        self.wait_async(std::slice::from_mut(&mut completion)).await.map(|_| completion)
    }

    /// Waits for an event that comes after this call, as [`start_notify`](Self::start_notify) does.
    pub fn notify(&self, on: NotifyOn, timeout: Duration) -> Result<()> {
        self.start_notify(on)?.wait(timeout)
    }

    /// Arms the queue. Completions that are in it already raise no event, so poll once more
    /// before you wait. An event ends every notification that waits for completions.
    pub fn start_notify(&self, on: NotifyOn) -> Result<Pending<()>> {
        let Object { session, handle } = self.object();
        let arm = match on {
            NotifyOn::Completion => Arm::ANY,
            NotifyOn::Solicited => Arm::SOLICITED,
            NotifyOn::Failure => Arm::empty(),
        };
        let notify = CqNotify { cq: *handle, errors_only: arm.is_empty().into(), ..<_>::default() };
        self.ring().inspect(|ring| ring.has_been_waited_on.store(true, Relaxed));
        let event = Pending::start(session, WAIT, notify, |done| done.map(drop))?;
        if !arm.is_empty() {
            self.arm(arm);
        }
        Ok(event)
    }

    /// Has these completions too end the notifications that are pending.
    pub(crate) fn arm(&self, arm: Arm) {
        either!(&self.0, |it| it.arm(arm));
    }

    /// Polls, and does not lend the thread to the driver.
    #[inline]
    pub(crate) fn take(&self, completions: &mut [Completion]) -> Result<usize> {
        self.unless_stopped(either!(&self.0, |it| it.take_into(completions)))
    }

    #[inline(always)]
    fn unless_stopped(&self, count: usize) -> Result<usize> {
        if count == 0 {
            either!(&self.0, |it| it.check())?;
        }
        Ok(count)
    }

    #[inline]
    fn ring(&self) -> Option<&Arc<rings::cq::Completions>> {
        match &self.0 {
            Form::Rings(ring) => Some(ring),
            #[cfg(all(feature = "system", target_os = "linux"))]
            Form::Direct(_) => None,
        }
    }

    /// For a queue of the software adapter.
    #[inline]
    pub(super) fn on_rings(&self) -> &Arc<rings::cq::Completions> {
        self.ring().expect("only the software adapter has rings")
    }

    #[cfg(all(feature = "system", target_os = "linux"))]
    pub(super) fn direct(&self) -> Option<&Arc<direct::cq::Completions>> {
        if let Form::Direct(completions) = &self.0 { Some(completions) } else { None }
    }

    /// Its ring, for a caller that posts on [raw rings](crate::QueuePair::raw).
    ///
    /// # Safety
    /// No work that completes here may be posted through the safe calls.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn raw(&self) -> &CompletionRing<impl Sized + use<>> {
        self.on_rings()
    }

    pub(crate) fn object(&self) -> &Object {
        either!(&self.0, |it| &it.object)
    }
}

debug_as!(CompletionQueue, |it| "CompletionQueue(depth {})", it.depth());
