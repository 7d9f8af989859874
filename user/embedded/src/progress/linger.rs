//! Lending the posting thread to the driver, for programs that watch their memory and never poll.
//!
//! Such a program's writes are received by the engine's thread, which must be woken and must then
//! win a processor from the spinning program. So a thread that has been trading writes with its
//! peer, one for one, stays for a moment after posting and receives the answer itself.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Long enough for a peer that is not lingering yet, and so answers through its engine's thread.
/// That takes longer on a slow machine or with a long write, and so does the post.
const PATIENCE_IN_POSTS: u32 = 32;
const LEAST_PATIENCE: Duration = Duration::from_micros(100);
const MOST_PATIENCE: Duration = Duration::from_millis(4);
const TURNS_BEFORE_LINGERING: u32 = 8;
/// With this many turns between attempts, those in vain cost a quarter of a post, or 1 µs.
const MAX_TURNS_BEFORE_LINGERING: u32 = 128;

#[derive(Clone, Copy)]
struct Rally {
    writes_at_last_post: u64,
    /// Posts in a row that each followed exactly one write from a peer.
    turns: u32,
    turns_needed: u32,
}

thread_local!(static RALLY: Cell<Rally> = const { Cell::new(Rally::NEW) });

impl Rally {
    const NEW: Self =
        Self { writes_at_last_post: 0, turns: 0, turns_needed: TURNS_BEFORE_LINGERING };

    fn is_on(&self) -> bool {
        self.turns >= self.turns_needed
    }

    fn note_post(&mut self, writes: u64) {
        let is_turn = writes == self.writes_at_last_post.wrapping_add(1);
        self.turns = if is_turn { self.turns.saturating_add(1) } else { 0 };
        self.writes_at_last_post = writes;
    }

    fn note_answer(&mut self, came_in_time: bool) {
        if came_in_time {
            self.turns_needed = (self.turns_needed - 1).max(TURNS_BEFORE_LINGERING);
        } else {
            (self.turns, self.turns_needed) =
                (0, (self.turns_needed * 2).min(MAX_TURNS_BEFORE_LINGERING));
        }
    }
}

/// Posts, given the count of received writes. `poll` lends the thread once and returns that count.
/// True if the engine's thread must now take over again.
#[inline]
pub(crate) fn around_post(writes: u64, post: impl FnOnce(), mut poll: impl FnMut() -> u64) -> bool {
    let mut rally = RALLY.get();
    let was_on = rally.is_on();
    rally.note_post(writes);
    let start = rally.is_on().then(Instant::now);
    post();
    if let Some(start) = start {
        let post_time = start.elapsed();
        let end = post_time + patience(post_time);
        let mut polls = std::iter::from_fn(|| (start.elapsed() < end).then(&mut poll));
        rally.note_answer(polls.any(|now| now != writes));
    }
    RALLY.set(rally);
    (was_on || start.is_some()) && !rally.is_on()
}

fn patience(post_time: Duration) -> Duration {
    (post_time * PATIENCE_IN_POSTS).clamp(LEAST_PATIENCE, MOST_PATIENCE)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which posts linger, if `arrivals` writes come before each and lingering is answered or not.
    fn lingering_posts(arrivals: impl Iterator<Item = u64>, is_answered: bool) -> Vec<usize> {
        let (mut rally, mut writes) = (Rally::NEW, 0);
        let lingers = |arrived| {
            writes += arrived;
            rally.note_post(writes);
            rally.is_on().then(|| rally.note_answer(is_answered)).is_some()
        };
        (1..).zip(arrivals.map(lingers)).filter_map(|(post, yes)| yes.then_some(post)).collect()
    }

    #[test]
    fn patience_follows_the_post_within_bounds() {
        let waits = [1, 50, 1000].map(|post| patience(Duration::from_micros(post)).as_micros());
        assert_eq!(waits, [100, 1600, 4000]);
    }

    #[test]
    fn only_a_one_for_one_exchange_lingers_and_ever_more_rarely_in_vain() {
        let steady = |posts| std::iter::repeat_n(1, posts);
        assert_eq!(lingering_posts(steady(10), true), [8, 9, 10]);
        assert_eq!(lingering_posts(steady(400), false), [8, 24, 56, 120, 248, 376]);
        assert_eq!(lingering_posts([1, 0].into_iter().cycle().take(99), true), [0; 0]);
        assert_eq!(lingering_posts([1, 1, 2].into_iter().cycle().take(99), true), [0; 0]);
    }
}
