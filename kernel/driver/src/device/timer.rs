//! Whom the timers wake, and a timer that many may set.

use winverbs_abi::Status;
use winverbs_framework::{Instant, Lock, Platform, Timer};

use super::Devices;

/// The owner of a timer.
#[derive(Clone, Copy)]
pub(crate) enum TimerOwner {
    Qp { number: u32 },
    Connection { id: u32 },
    Rds { id: u32 },
}

/// Setting it is possible under any lock, and does nothing before its start or after its stop.
pub(crate) struct SharedTimer<P: Platform>(Lock<P, Timer>);

impl<P: Platform> SharedTimer<P> {
    pub(crate) fn new() -> Self {
        Self(Lock::new(Timer::UNREGISTERED))
    }

    pub(crate) fn start(&self, devices: &Devices<P>, owner: TimerOwner) -> Result<(), Status> {
        devices.timers.create(owner).map(|timer| *self.0.lock() = timer)
    }

    pub(crate) fn stop(&self, devices: &Devices<P>) {
        devices.timers.destroy(&mut self.0.lock());
    }

    pub(crate) fn set(&self, devices: &Devices<P>, due: Instant) {
        devices.timers.set(&devices.host, &mut self.0.lock(), due);
    }

    pub(crate) fn fire_now(&self, devices: &Devices<P>) {
        self.set(devices, devices.host.now());
    }

    /// The owner calls this first when it is woken.
    pub(crate) fn fired(&self) {
        self.0.lock().fired();
    }
}
