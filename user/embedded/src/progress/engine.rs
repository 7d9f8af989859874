//! The thread that runs the engine when no caller does. See [`super::handover`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use winverbs_driver::Driver;
use winverbs_framework::{Instant, Platform, Shared};

use super::handover::Return;
use crate::host::{Embedded, passive};
use crate::sys;

/// Callers count as polling if they do so this often.
const STAND_BY_TICK: Duration = Duration::from_micros(500);
/// Each check takes a processor from a caller, for up to 25 µs in a guest. So between checks the
/// thread rests for a tick for every so many that the callers have passed, up to a limit.
const CHECKS_PER_TICK_OF_REST: u32 = 16;
const MOST_TICKS_OF_REST: u32 = 8;
/// After this many ticks in a row, standing by has paid off again.
const TICKS_TO_FORGIVE: u32 = 8;
const MAX_WAKES_OF_DISTRUST: u32 = 4096;
/// If no write was waiting, the program may well have been in a long call, or without a processor.
const MAX_WAKES_OF_DOUBT: u32 = 16;
/// In a bulk transfer the next batch comes sooner than a sleep and a wake-up would take.
const STREAM_SPIN: Duration = Duration::from_micros(100);

pub(crate) struct Engine {
    driver: Shared<Driver<Embedded>>,
    is_stopping: Arc<AtomicBool>,
    /// A program that polls for a moment and then watches its memory leaves packets waiting each
    /// time. The thread then keeps watching for this many wake-ups, more after each such case.
    distrust: u32,
    wakes_until_trust: u32,
}

impl Engine {
    pub(crate) fn new(driver: Shared<Driver<Embedded>>, is_stopping: Arc<AtomicBool>) -> Self {
        Self { driver, is_stopping, distrust: 0, wakes_until_trust: 0 }
    }

    pub(crate) fn run(mut self) {
        sys::prefer_prompt_wake_ups();
        while !self.is_stopping.load(SeqCst) {
            self.wakes_until_trust = self.wakes_until_trust.saturating_sub(1);
            let handover = &self.driver.host().handover;
            let is_trusting = handover.take_promise() || self.wakes_until_trust == 0;
            if is_trusting && handover.try_stand_by() {
                self.stand_by();
            } else {
                self.watch();
            }
        }
    }

    fn watch(&self) {
        let (driver, host) = (&self.driver, self.driver.host());
        let deadline = host.handover.plan_wake(|| driver.next_deadline());
        let timeout = (deadline != Instant::NEVER).then(|| deadline.since(host.now()));
        let has_packets = self.sleep(true, timeout);
        host.handover.note_awake();
        if !driver.step(&passive()) && has_packets {
            // A caller is receiving, and may need this very processor to finish.
            std::thread::yield_now();
        }
        if host.network.has_streamed() && !host.handover.has_poller() {
            self.follow_stream();
        }
    }

    fn follow_stream(&self) {
        let host = self.driver.host();
        let mut give_up_at = host.now() + STREAM_SPIN;
        while host.now() < give_up_at && !host.handover.has_poller() {
            if self.driver.step(&passive()) && host.network.has_streamed() {
                give_up_at = host.now() + STREAM_SPIN;
            }
        }
    }

    fn stand_by(&mut self) {
        let host = self.driver.host();
        let mut ticks = 0_u32;
        let ending = loop {
            let rest = (ticks / CHECKS_PER_TICK_OF_REST).min(MOST_TICKS_OF_REST);
            let check_after = |ticks| {
                self.sleep(false, Some(STAND_BY_TICK * ticks));
                host.handover.check_on_callers()
            };
            // A single tick follows each rest, so that polling only now and then does not pass.
            if let Some(ending) = [rest, 1].into_iter().filter(|n| *n != 0).find_map(check_after) {
                break ending;
            }
            ticks = ticks.saturating_add(1);
        };
        // Until now the callers have done the workers' jobs.
        host.workers.wake();
        if ticks >= TICKS_TO_FORGIVE {
            self.distrust = 0;
        }
        if ending == Return::Deserted && self.sleep(true, Some(Duration::ZERO)) {
            let writes = self.driver.writes_received();
            self.driver.step(&passive());
            let had_write = self.driver.writes_received() != writes;
            let most = if had_write { MAX_WAKES_OF_DISTRUST } else { MAX_WAKES_OF_DOUBT };
            self.distrust = (self.distrust * 4).clamp(4, most);
            self.wakes_until_trust = self.distrust;
        }
    }

    /// Tells whether packets are waiting.
    fn sleep(&self, watch_sockets: bool, timeout: Option<Duration>) -> bool {
        let network = &self.driver.host().network;
        let woken = network.wait(watch_sockets, timeout);
        if woken.interfaces_changed {
            // If they cannot be read now, the devices stay as they are until the next change.
            let _ = network.publish_interfaces(&self.driver);
        }
        woken.has_packets
    }
}
