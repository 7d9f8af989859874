//! One channel for the events of many completion queues.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use winverbs_abi::Status;

use super::watch::Subscription;
use super::{Channel, Inner, Receipt, Watch};
use crate::{CompletionQueue, Device, Error, NotifyOn, Pending, Result};

/// Tells which of many completion queues has something to poll.
///
/// ```
/// # use winverbs::*;
/// # let device = Provider::open()?.devices()?.remove(0);
/// let queues = [device.create_cq(16)?, device.create_cq(16)?];
/// let channel = device.create_completion_channel()?;
/// let watches = [0, 1].map(|index| channel.watch(&queues[index], index as u64));
/// watches.iter().try_for_each(|watch| watch.arm(NotifyOn::Completion))?;
/// while let Some(event) = channel.try_take()? {
///     let index = event.context() as usize;
///     watches[index].arm(NotifyOn::Completion)?;
///     while queues[index].poll(&mut [Completion::default()])? > 0 {}
/// }
/// # Ok::<_, Error>(())
/// ```
pub type CompletionChannel = Channel<CqEvent>;

/// An armed queue has got a completion, or has failed. Dropping the event acknowledges it.
pub struct CqEvent {
    context: u64,
    receipt: Receipt,
}

/// A completion queue's place in a [`CompletionChannel`].
#[must_use = "dropping the watch ends its events"]
pub struct CqWatch {
    watch: Watch,
    subscription: Arc<Subscription<CqEvent, State>>,
    context: u64,
}

struct State {
    armed: Option<(NotifyOn, Pending<()>)>,
    cq: CompletionQueue,
}

impl Device {
    /// A channel for completion events.
    pub fn create_completion_channel(&self) -> Result<CompletionChannel> {
        Ok(Channel(Arc::new(Inner::new(&self.object().session)?)))
    }
}

impl CompletionChannel {
    /// Has the queue's events come here, with `context`, whenever the watch has been armed.
    pub fn watch(&self, cq: &CompletionQueue, context: u64) -> CqWatch {
        let (subscription, watch) =
            Subscription::new(self.new_source(), State { armed: None, cq: cq.clone() });
        CqWatch { watch, subscription, context }
    }
}

impl CqWatch {
    /// Asks for one event, however often it is called before that comes. Completions that are in
    /// the queue already raise none, so poll after arming.
    ///
    /// A failure of the queue or of its device raises the event too, and the next call returns it.
    pub fn arm(&self, on: NotifyOn) -> Result<()> {
        let mut state = self.subscription.state.lock();
        let closed = || Error::driver("arm the queue", Status::CANCELLED);
        let state = state.as_mut().ok_or_else(closed)?;
        if let Some((_, ended)) = state.armed.take_if(|(_, event)| event.is_complete()) {
            ended.wait(Duration::ZERO)?;
        }
        if state.armed.as_ref().is_some_and(|(armed, _)| breadth(*armed) >= breadth(on)) {
            return Ok(());
        }
        let event = state.cq.start_notify(on)?.unless_out_of_room()?;
        let (source, context) = (self.subscription.source.clone(), self.context);
        event.on_end(move |status| {
            if status != Status::CANCELLED {
                source.post(0, move |receipt| CqEvent { context, receipt });
            }
        });
        // Only now is a narrower request cancelled, so the queue never lacks one.
        state.armed = Some((on, event));
        Ok(())
    }
}

fn breadth(on: NotifyOn) -> u8 {
    match on {
        NotifyOn::Failure => 0,
        NotifyOn::Solicited => 1,
        NotifyOn::Completion => 2,
    }
}

impl CqEvent {
    /// The value that was given to [`watch`](Channel::watch).
    pub fn context(&self) -> u64 {
        self.context
    }

    /// Leaves the event for [`Watch::acknowledge`].
    pub fn keep(self) {
        self.receipt.keep();
    }
}

impl Deref for CqWatch {
    type Target = Watch;

    fn deref(&self) -> &Watch {
        &self.watch
    }
}

debug_as!(CqWatch, |it| "CqWatch({})", it.context);
debug_as!(CqEvent, |it| "CqEvent({})", it.context);
