//! A timer that many may set, for an owner inside the driver.

use winverbs_abi::Status;
use winverbs_framework::{Instant, Lock, Platform, Timer};

use crate::Driver;
use crate::engine::TimerOwner;

/// Setting it is possible under any lock, and does nothing before its start or after its stop.
pub(crate) struct SharedTimer<P: Platform>(Lock<P, Timer>);

impl<P: Platform> SharedTimer<P> {
    pub(crate) fn new() -> Self {
        Self(Lock::new(Timer::UNREGISTERED))
    }

    pub(crate) fn start(&self, driver: &Driver<P>, owner: TimerOwner) -> Result<(), Status> {
        driver.timers.create(owner).map(|timer| *self.0.lock() = timer)
    }

    pub(crate) fn stop(&self, driver: &Driver<P>) {
        driver.timers.destroy(&mut self.0.lock());
    }

    pub(crate) fn set(&self, driver: &Driver<P>, due: Instant) {
        driver.timers.set(&driver.host, &mut self.0.lock(), due);
    }

    pub(crate) fn fire_now(&self, driver: &Driver<P>) {
        self.set(driver, driver.host.now());
    }

    /// The owner calls this first when it is woken.
    pub(crate) fn fired(&self) {
        self.0.lock().fired();
    }
}
