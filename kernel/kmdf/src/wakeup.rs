//! The engine thread's sleep, and what ends it.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst, fence};

use winverbs_abi::Status;
use winverbs_driver::Driver;
use winverbs_framework::{Instant, Passive, Platform, Shared, heap};

use crate::sync::Event;

/// How anything at any level gets the engine thread's attention.
pub(crate) struct EngineWakeup {
    event: Event,
    /// When the thread will wake by itself; 0 while it is awake.
    planned: AtomicU64,
    pub(crate) interfaces_changed: AtomicBool,
    pub(crate) is_stopping: AtomicBool,
}

impl EngineWakeup {
    pub(crate) fn new() -> Result<Shared<Self>, Status> {
        heap::share(Self {
            event: Event::new()?,
            planned: AtomicU64::new(0),
            interfaces_changed: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        })
    }

    pub(crate) fn wake(&self) {
        self.event.set();
    }

    pub(crate) fn wake_by(&self, deadline: Instant) {
        // Pairs with the fence in `sleep`: it sees the new deadline, or we see its plan.
        fence(SeqCst);
        if deadline.0 < self.planned.load(SeqCst) {
            self.wake();
        }
    }

    pub(crate) fn note_interface_change(&self) {
        self.interfaces_changed.store(true, SeqCst);
        self.wake();
    }

    pub(crate) fn sleep(&self, irql: &Passive, driver: &Driver<impl Platform>, latest: Instant) {
        self.planned.store(Instant::NEVER.0, SeqCst);
        fence(SeqCst);
        let deadline = driver.next_deadline().min(latest);
        self.planned.store(deadline.0, SeqCst);
        let timeout = (deadline != Instant::NEVER).then(|| deadline.since(driver.host().now()));
        self.event.wait(irql, timeout);
        self.planned.store(0, SeqCst);
    }
}
