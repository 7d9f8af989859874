//! Following the [rules](super::machine): the body of the engine's thread, and a caller's poll.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use winverbs_driver::Driver;
use winverbs_framework::{Instant, Passive, Platform};

use super::machine::{Action, Caller, Engine};
use super::signals::Signals;
use crate::sys;

thread_local!(static CALLER: Cell<Caller> = const { Cell::new(Caller::NEW) });

/// `sleep` is told whether to watch the links, and for how long, and tells whether packets wait.
pub(crate) fn run(
    irql: &Passive,
    (driver, signals): (&Driver<impl Platform>, &Signals),
    is_stopping: &AtomicBool,
    sleep: impl Fn(bool, Option<Duration>) -> bool,
) {
    sys::prefer_prompt_wake_ups();
    let (host, mut engine, mut has_received) = (driver.host(), Engine::default(), false);
    while !is_stopping.load(SeqCst) {
        let mut has_packets = false;
        match engine.next(host.now(), signals.take(std::mem::take(&mut has_received))) {
            Action::StandBy(period) => {
                if signals.begin_standing_by() {
                    sleep(false, Some(Duration::from_nanos(period)));
                }
                // A caller that polls only now and then seldom reads the clock.
                driver.serve_deadlines(irql);
                continue;
            }
            Action::Watch => {
                let deadline = signals.plan_wake(|| driver.next_deadline());
                has_packets =
                    sleep(true, (deadline != Instant::NEVER).then(|| deadline.since(host.now())));
                signals.note_awake();
            }
            Action::Step => {}
        }
        has_received = driver.receive(irql);
        driver.serve_deadlines(irql);
        if has_packets && !has_received {
            // A caller is receiving, and may need this very processor to finish.
            std::thread::yield_now();
        }
    }
}

/// Does some of the driver's work on the caller's thread, and tells whether there was any.
#[inline(always)]
pub(crate) fn poll(irql: &Passive, driver: &Driver<impl Platform>, signals: &Signals) -> bool {
    let found_work = driver.receive(irql);
    CALLER.with(|cell| {
        let mut caller = cell.get();
        let is_clock_due = caller.note_poll(found_work);
        cell.set(caller);
        found_work | (is_clock_due && read_clock(irql, driver, signals, found_work))
    })
}

#[inline(never)]
fn read_clock(
    irql: &Passive,
    driver: &Driver<impl Platform>,
    signals: &Signals,
    found_work: bool,
) -> bool {
    let (now, mut caller) = (driver.host().now(), CALLER.get());
    signals.note_time_of_poll(now);
    if driver.next_deadline() <= now {
        return driver.serve_deadlines(irql);
    }
    if !found_work && caller.should_yield(now) {
        std::thread::yield_now();
        caller.note_yield(now, driver.host().now());
    }
    CALLER.set(caller);
    false
}
