//! Who makes progress: a caller that polls, or the engine's thread. These are all the rules, with no
//! I/O and no clock.
//!
//! | The engine's thread | When | What it does |
//! |---|---|---|
//! | Watches | Nobody polls | Sleeps on the links and the next deadline |
//! | Spins | Packets keep coming and the program makes no call | Looks for the next without sleeping |
//! | Stands by | A caller polls | Leaves the links alone, and checks now and then that one still does |
//!
//! Spinning and standing by are bets on what comes next. Each one that is lost makes the thread wait
//! longer before it makes that bet again.

use winverbs_framework::Instant;

// In nanoseconds.
const MICROSECOND: u64 = 1000;
/// Between checks on the callers. Packets wait for up to two of these when callers stop polling
/// without a word.
const CHECK_PERIOD: u64 = 1000 * MICROSECOND;
/// A check takes a processor from a caller, for some 20 µs in a guest. So callers that have polled
/// densely for as long as the longest wait after a lost bet are checked this rarely.
const LONG_CHECK_PERIOD: u64 = 4 * CHECK_PERIOD;
/// About what a sleep and a wake-up cost. Waiting this long by spinning at most doubles that.
const SPIN: u64 = 50 * MICROSECOND;
/// The longest wait after a lost bet, in losses. So lost bets take at most this share of the time.
const MOST_LOSSES_TO_WAIT: u64 = 64;
/// A poll takes less time than reading the clock, so only one in this many does that.
const POLLS_PER_CLOCK: u32 = 16;
/// A shorter yield ran nothing else.
const SHORTEST_SWITCH: u64 = 3 * MICROSECOND / 2;

/// What the engine's thread does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Sleep until a packet or a deadline comes, and then take a step.
    Watch,
    /// Take a step at once.
    Step,
    /// Sleep for this many nanoseconds, or until a caller stops polling.
    StandBy(u64),
}

/// What has happened since the last action began.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Seen {
    /// A caller has polled, and has not said since that it stops.
    pub(crate) has_poller: bool,
    /// When a polling caller last read the clock.
    pub(crate) last_poll: Instant,
    /// A caller has said that it stops polling.
    pub(crate) has_stopped: bool,
    pub(crate) has_posted: bool,
    /// The step found packets.
    pub(crate) has_received: bool,
}

#[derive(Default)]
pub(crate) struct Engine {
    mode: Mode,
    last_received: Instant,
    standing_by: Bet,
    spinning: Bet,
}

#[derive(Clone, Copy, Default)]
enum Mode {
    #[default]
    Watching,
    Spinning {
        since: Instant,
    },
    StandingBy {
        since: Instant,
    },
    /// The callers have stopped without a word. The next step shows whether packets have waited.
    TakingOver {
        since: Instant,
    },
}

/// How long to wait before a bet is made again. Losses double that, and time won takes it back.
#[derive(Default)]
struct Bet {
    wait: u64,
    allowed_at: Instant,
}

impl Bet {
    fn settle(&mut self, now: Instant, won: u64, lost: Option<u64>) {
        self.wait = self.wait.saturating_sub(won);
        if let Some(loss) = lost {
            self.wait = (2 * self.wait).clamp(loss, MOST_LOSSES_TO_WAIT * loss);
            self.allowed_at = now.after(self.wait);
        }
    }
}

fn between(earlier: Instant, later: Instant) -> u64 {
    later.0.saturating_sub(earlier.0)
}

impl Engine {
    pub(crate) fn next(&mut self, now: Instant, seen: Seen) -> Action {
        let is_streaming = between(self.last_received, now) < SPIN;
        if seen.has_received {
            self.last_received = now;
        }
        let is_poll_old = between(seen.last_poll, now) > CHECK_PERIOD;
        let is_program_silent = !(seen.has_poller || seen.has_stopped || seen.has_posted);
        self.mode = match self.mode {
            Mode::StandingBy { since } if seen.has_poller && is_poll_old => {
                self.standing_by.settle(now, between(since, seen.last_poll), None);
                Mode::StandingBy { since: now }
            }
            Mode::StandingBy { .. } if seen.has_poller => self.mode,
            Mode::StandingBy { since } if !seen.has_stopped => Mode::TakingOver { since },
            Mode::StandingBy { since } | Mode::TakingOver { since } => {
                // The last two periods may have passed with nobody polling.
                let won = between(since.after(2 * CHECK_PERIOD), now);
                self.standing_by.settle(now, won, seen.has_received.then_some(CHECK_PERIOD));
                Mode::Watching
            }
            Mode::Spinning { .. } if is_program_silent && (is_streaming || seen.has_received) => {
                self.mode
            }
            Mode::Spinning { since } => {
                // The sender may be waiting for this very processor.
                let won = between(since, self.last_received);
                self.spinning.settle(now, won, (won == 0).then_some(SPIN));
                Mode::Watching
            }
            Mode::Watching if seen.has_poller && self.standing_by.allowed_at <= now => {
                Mode::StandingBy { since: now }
            }
            Mode::Watching
                if is_program_silent
                    && is_streaming
                    && seen.has_received
                    && self.spinning.allowed_at <= now =>
            {
                Mode::Spinning { since: now }
            }
            Mode::Watching => Mode::Watching,
        };
        match self.mode {
            Mode::Watching => Action::Watch,
            Mode::Spinning { .. } | Mode::TakingOver { .. } => Action::Step,
            Mode::StandingBy { since } => {
                let is_steady = between(since, now) >= MOST_LOSSES_TO_WAIT * CHECK_PERIOD;
                Action::StandBy(if is_steady { LONG_CHECK_PERIOD } else { CHECK_PERIOD })
            }
        }
    }
}

/// One thread that polls. Two that spin on one processor would trade whole time slices, so it yields
/// when it has found nothing for a while. It yields at once only while that pays, since a yield can
/// lose a slice to any other busy program.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    polls_until_clock: u32,
    /// When the clock was first read after the last work.
    idle_since: Option<Instant>,
    yielding: Yielding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Yielding {
    WhenIdle,
    /// Another thread has just had the processor for a moment.
    MayPay,
    /// That brought work, so the peer seems to share this processor.
    AtOnce,
}

impl Caller {
    pub(crate) const NEW: Self =
        Self { polls_until_clock: 0, idle_since: None, yielding: Yielding::WhenIdle };

    /// Tells whether to read the clock now, serve the deadlines, and ask whether
    /// [to yield](Self::should_yield).
    #[inline(always)]
    pub(crate) fn note_poll(&mut self, found_work: bool) -> bool {
        if self.yielding == Yielding::MayPay {
            self.yielding = if found_work { Yielding::AtOnce } else { Yielding::WhenIdle };
        }
        self.polls_until_clock =
            self.polls_until_clock.checked_sub(1).unwrap_or(POLLS_PER_CLOCK - 1);
        if found_work {
            self.idle_since = None;
        }
        self.polls_until_clock == 0 || (!found_work && self.yielding == Yielding::AtOnce)
    }

    pub(crate) fn should_yield(&mut self, now: Instant) -> bool {
        self.yielding == Yielding::AtOnce
            || between(*self.idle_since.get_or_insert(now), now) >= SPIN / 2
    }

    pub(crate) fn note_yield(&mut self, start: Instant, end: Instant) {
        // After a longer one, something other than a peer's quick answer has run.
        let was_switch = (SHORTEST_SWITCH..5 * SPIN).contains(&between(start, end));
        self.yielding = if was_switch { Yielding::MayPay } else { Yielding::WhenIdle };
        self.idle_since = Some(end);
    }
}

#[cfg(test)]
mod tests;
