//! When a polling thread gives up its processor.
//!
//! Two that spin on one processor would otherwise trade whole time slices. But a thread that
//! yields too soon loses a slice to any other busy program, so it does that only while it pays.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

/// In polls that look only at rings. One that makes a system call counts as several.
const IDLE_POLLS_PER_YIELD: u32 = 64 * SYSTEM_CALL;
const SYSTEM_CALL: u32 = 4;
/// A shorter yield ran nothing else, and a longer one something other than a peer's quick answer.
const QUICK_YIELD: Range<Duration> = Duration::from_nanos(1500)..Duration::from_micros(250);

#[derive(Clone, Copy)]
struct Habit {
    idle_polls: u32,
    has_just_yielded_briefly: bool,
    /// The last yield brought work, so the peer seems to share this processor.
    yield_pays: bool,
}

thread_local! {
    static HABIT: Cell<Habit> =
        const { Cell::new(Habit { idle_polls: 0, has_just_yielded_briefly: false, yield_pays: false }) };
}

#[inline]
pub(crate) fn after_poll(found_work: bool, was_quick: bool) {
    let mut habit = HABIT.get();
    if std::mem::take(&mut habit.has_just_yielded_briefly) {
        habit.yield_pays = found_work;
    }
    let cost = if was_quick { 1 } else { SYSTEM_CALL };
    habit.idle_polls = if found_work { 0 } else { habit.idle_polls + cost };
    if habit.idle_polls >= if habit.yield_pays { 1 } else { IDLE_POLLS_PER_YIELD } {
        let start = Instant::now();
        std::thread::yield_now();
        let has_just_yielded_briefly = QUICK_YIELD.contains(&start.elapsed());
        habit = Habit { idle_polls: 0, has_just_yielded_briefly, yield_pays: false };
    }
    HABIT.set(habit);
}
