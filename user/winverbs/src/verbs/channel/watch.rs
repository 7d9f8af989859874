//! An object's subscription to a channel.

use std::fmt;
use std::sync::Arc;

use super::event_queue::Unacknowledged;

/// Ends its requests, posts no more, and withdraws what is queued.
pub(super) trait Subscription: Send + Sync {
    fn close(&self);
}

/// Has an object's events come to a channel. Once it is dropped, none of them is delivered.
#[must_use = "dropping the watch ends its events"]
pub struct Watch {
    pub(super) subscription: Arc<dyn Subscription>,
    pub(super) unacknowledged: Arc<Unacknowledged>,
}

impl Watch {
    /// Acknowledges events that were [kept](crate::CqEvent::keep).
    pub fn acknowledge(&self, count: usize) {
        self.unacknowledged.acknowledge(count);
    }

    /// Ends the events as a drop does, and then sleeps until those that were handed out have been
    /// acknowledged, as libibverbs' destroy calls do. A long wait is [logged](crate::log) with
    /// `name`. It never returns if this thread holds one of the events.
    pub fn close_and_wait(&self, name: impl fmt::Display) {
        self.subscription.close();
        self.unacknowledged.wait(&name);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.subscription.close();
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Watch")
    }
}
