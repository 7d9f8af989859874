use super::*;

const NOTHING: Seen = Seen {
    has_poller: false,
    last_poll: Instant::NEVER,
    has_stopped: false,
    has_posted: false,
    has_received: false,
};
const POLLED: Seen = Seen { has_poller: true, ..NOTHING };
const RECEIVED: Seen = Seen { has_received: true, ..NOTHING };

const STAND_BY: Action = Action::StandBy(CHECK_PERIOD);

/// An engine on a clock that only the test moves.
struct Rig(Engine, Instant);

impl Rig {
    fn new() -> Self {
        Self(Engine::default(), Instant(1_000_000_000))
    }

    fn after(&mut self, nanoseconds: u64, seen: Seen) -> Action {
        self.1 = self.1.after(nanoseconds);
        self.0.next(self.1, seen)
    }

    /// A program that polls for a moment at each packet, and then only watches its memory. Returns
    /// how long the engine's thread watches before it stands by again.
    fn watch_memory(&mut self) -> u64 {
        let start = self.1;
        while self.after(10 * MICROSECOND, Seen { has_received: true, ..POLLED }) == Action::Watch {
        }
        let watched = between(start, self.1);
        assert_eq!(self.after(CHECK_PERIOD, NOTHING), Action::Step);
        assert_eq!(self.after(0, RECEIVED), Action::Watch);
        watched / CHECK_PERIOD
    }
}

#[test]
fn an_idle_process_is_watched_and_a_polling_one_stood_by() {
    let mut rig = Rig::new();
    assert_eq!(rig.after(0, NOTHING), Action::Watch);
    assert_eq!([0, CHECK_PERIOD, CHECK_PERIOD].map(|time| rig.after(time, POLLED)), [STAND_BY; 3]);
}

#[test]
fn a_caller_that_says_it_stops_or_leaves_nothing_waiting_is_trusted_again_at_once() {
    let mut rig = Rig::new();
    rig.after(0, POLLED);
    assert_eq!(rig.after(1, Seen { has_stopped: true, ..NOTHING }), Action::Watch);
    assert_eq!(rig.after(1, POLLED), STAND_BY);
    assert_eq!(
        [CHECK_PERIOD, 0].map(|time| rig.after(time, NOTHING)),
        [Action::Step, Action::Watch]
    );
    assert_eq!(rig.after(1, POLLED), STAND_BY);
}

#[test]
fn only_callers_that_have_long_polled_densely_are_checked_rarely() {
    let mut rig = Rig::new();
    let checks = std::iter::repeat_with(|| rig.after(CHECK_PERIOD, POLLED));
    assert_eq!(checks.take_while(|action| *action == STAND_BY).count() as u64, MOST_LOSSES_TO_WAIT);
    assert_eq!(rig.after(LONG_CHECK_PERIOD, POLLED), Action::StandBy(LONG_CHECK_PERIOD));
    let long_ago = Seen { last_poll: rig.1, ..POLLED };
    assert_eq!([LONG_CHECK_PERIOD; 99].map(|time| rig.after(time, long_ago)), [STAND_BY; 99]);
}

#[test]
fn one_caller_stopping_does_not_end_another_ones_polling() {
    let mut rig = Rig::new();
    rig.after(0, POLLED);
    assert_eq!(rig.after(1, Seen { has_stopped: true, ..POLLED }), STAND_BY);
}

#[test]
fn leaving_packets_waiting_doubles_the_watch_and_steady_polling_earns_it_back() {
    let mut rig = Rig::new();
    assert_eq!([(); 10].map(|()| rig.watch_memory()), [0, 1, 2, 4, 8, 16, 32, 64, 64, 64]);
    for _ in 0..200 {
        rig.after(CHECK_PERIOD, POLLED);
    }
    assert_eq!([(); 3].map(|()| rig.watch_memory()), [0, 1, 2]);
}

#[test]
fn a_stream_to_a_silent_program_is_followed_until_it_ends() {
    let mut rig = Rig::new();
    assert_eq!([0, SPIN].map(|time| rig.after(time, RECEIVED)), [Action::Watch; 2]);
    assert_eq!([SPIN - 1, 1, SPIN].map(|time| rig.after(time, RECEIVED)), [Action::Step; 3]);
    assert_eq!([SPIN - 1, 1].map(|time| rig.after(time, NOTHING)), [Action::Step, Action::Watch]);
}

#[test]
fn a_program_that_answers_keeps_its_processor() {
    let mut rig = Rig::new();
    let answered = Seen { has_posted: true, ..RECEIVED };
    assert_eq!([1; 9].map(|time| rig.after(time, answered)), [Action::Watch; 9]);
    assert_eq!([RECEIVED, answered].map(|seen| rig.after(1, seen)), [Action::Step, Action::Watch]);
}

#[test]
fn spinning_on_the_senders_processor_takes_a_small_share_of_the_time() {
    let (mut rig, mut spun) = (Rig::new(), 0);
    let start = rig.1;
    for _ in 0..10_000 {
        // Nothing comes until the thread sleeps.
        if rig.after(10 * MICROSECOND, RECEIVED) == Action::Step {
            assert_eq!(rig.after(SPIN, NOTHING), Action::Watch);
            spun += SPIN;
        }
    }
    assert!(spun > 0 && spun < between(start, rig.1) / 50);
}

#[test]
fn a_caller_yields_when_idle_and_at_once_only_while_that_brings_work() {
    let mut caller = Caller::NEW;
    let clock_reads = (0..10 * POLLS_PER_CLOCK).filter(|_| caller.note_poll(true)).count();
    assert_eq!(clock_reads, 10);
    assert_eq!(
        [0, SPIN / 2 - 1, SPIN / 2].map(|now| caller.should_yield(Instant(now))),
        [false, false, true]
    );
    let mut yields_at_once = |took, brings_work| {
        caller.note_yield(Instant(0), Instant(took));
        caller.note_poll(brings_work);
        caller.note_poll(false) && caller.should_yield(Instant(took))
    };
    assert!(yields_at_once(SHORTEST_SWITCH, true));
    assert!(!yields_at_once(SHORTEST_SWITCH, false));
    assert!(!yields_at_once(SHORTEST_SWITCH - 1, true));
    assert!(!yields_at_once(CHECK_PERIOD, true));
}
