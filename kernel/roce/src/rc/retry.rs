//! When the requester sends again, and when it gives up.

use core::time::Duration;

use winverbs_framework::Instant;

use crate::timeout_of;

/// A card times out in microseconds, but a software peer may just be waiting for a processor.
const TIMEOUT_FLOOR: Duration = Duration::from_millis(100);
/// What every message computes with is in nanoseconds, as a `Duration` divides.
const MICROSECOND: u64 = 1000;
/// Above the longest that a healthy peer holds an ACK back.
const PROBE_FLOOR: u64 = 2000 * MICROSECOND;
/// On a path that has just lost packets, silence is more likely to be another loss.
const LOSSY_PROBE_FLOOR: u64 = 100 * MICROSECOND;
const ROUND_TRIPS_TO_FORGET_LOSS: u8 = 64;
const PROBE_CEILING: u64 = 1_000_000 * MICROSECOND;
const ROUND_TRIP_GUESS: u64 = 3000 * MICROSECOND;
/// Waits for a receive double from the shortest RNR timer up to this, which bounds the NAK rate.
const NOT_READY_BACKOFF_CEILING: Duration = Duration::from_millis(4);
const ENDLESS_RNR_RETRIES: u8 = 7;

#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// The specification's code; 0 never times out.
    pub ack_timeout: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

impl RetryPolicy {
    fn timeout(&self) -> u64 {
        match self.ack_timeout {
            0 => u64::MAX,
            code => timeout_of(code).max(TIMEOUT_FLOOR).as_nanos() as u64,
        }
    }
}

/// What is known of the peer beyond its answers. Of another machine nothing is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerState {
    Running,
    /// A process that is alive, and has yet to read the last probe. A card would answer for it.
    Behind,
    Gone,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Expiry {
    /// Sending again would only fill the peer's queue.
    Wait,
    /// Send the oldest unacknowledged packet again, alone.
    Probe,
    Exhausted,
}

/// Timeouts spend the retry count. Probes, which come after a few round trips, do not.
pub(super) struct Retry {
    policy: RetryPolicy,
    timeouts: u8,
    /// The peer is behind, so no timeout runs.
    is_suspended: bool,
    not_ready_naks: u8,
    /// This and the round trip are in nanoseconds.
    timeout: u64,
    round_trip: Option<u64>,
    /// It follows from the round trip and the two counts below.
    probe_interval: u64,
    /// On a healthy path, a few round trips in each probe interval are enough to time.
    sample_at: Instant,
    probe_doublings: u8,
    lossy_round_trips_left: u8,
    probe_at: Instant,
    timeout_at: Instant,
    resume_at: Instant,
}

impl Retry {
    pub(super) fn new(policy: RetryPolicy) -> Self {
        Self {
            policy,
            timeout: policy.timeout(),
            timeouts: 0,
            is_suspended: false,
            not_ready_naks: 0,
            round_trip: None,
            probe_interval: 3 * ROUND_TRIP_GUESS,
            sample_at: Instant(0),
            probe_doublings: 0,
            lossy_round_trips_left: 0,
            probe_at: Instant::NEVER,
            timeout_at: Instant::NEVER,
            resume_at: Instant::NEVER,
        }
    }

    #[inline(always)]
    pub(super) fn is_waiting_for_receiver(&self) -> bool {
        self.resume_at != Instant::NEVER
    }

    #[inline(always)]
    pub(super) fn deadline(&self) -> Instant {
        self.probe_at.min(self.timeout_at).min(self.resume_at)
    }

    #[inline(always)]
    pub(super) fn note_sent(&mut self, now: Instant) {
        if self.probe_at == Instant::NEVER {
            self.restart(now);
        }
    }

    #[inline(always)]
    pub(super) fn note_progress(&mut self, now: Instant, still_waiting: bool) {
        (self.timeouts, self.not_ready_naks, self.resume_at) = (0, 0, Instant::NEVER);
        if still_waiting { self.restart(now) } else { self.stop() }
    }

    #[inline(always)]
    pub(super) fn wants_round_trip(&self, now: Instant) -> bool {
        self.sample_at <= now
    }

    pub(super) fn has_round_trip(&self) -> bool {
        self.round_trip.is_some()
    }

    /// In nanoseconds. It is a guess until one has been measured.
    pub(super) fn round_trip(&self) -> u64 {
        self.round_trip.unwrap_or(ROUND_TRIP_GUESS)
    }

    /// The peer has a packet that it had not, though perhaps not the oldest.
    pub(super) fn note_arrival(&mut self, now: Instant) {
        if self.probe_at != Instant::NEVER {
            self.probe_at = now.after(self.probe_interval);
        }
    }

    pub(super) fn note_round_trip(&mut self, sent: Instant, now: Instant) {
        let sample = now.0.saturating_sub(sent.0).min(PROBE_CEILING);
        // One stall must not slow the probes for long.
        let weight = |mean| if sample < mean / 4 { 2 } else { 8 };
        let mix = |mean| (mean * (weight(mean) - 1) + sample) / weight(mean);
        self.round_trip = Some(self.round_trip.map_or(sample, mix));
        // A timeout that the path cannot meet would only send everything twice.
        self.timeout = self.policy.timeout().max(2 * self.round_trip());
        self.probe_doublings = 0;
        self.lossy_round_trips_left = self.lossy_round_trips_left.saturating_sub(1);
        self.update_probe_interval();
        if self.lossy_round_trips_left == 0 {
            self.sample_at = now.after(PROBE_FLOOR / 4);
        }
    }

    /// A NAK shows that the peer is alive and that the silence was loss, not a long round trip.
    pub(super) fn note_nak(&mut self, now: Instant) {
        (self.probe_doublings, self.lossy_round_trips_left) = (0, ROUND_TRIPS_TO_FORGET_LOSS);
        self.update_probe_interval();
        if !self.is_waiting_for_receiver() {
            self.probe_at = now.after(self.probe_interval);
        }
    }

    /// Starts the wait that an RNR NAK asks for, unless the count is spent.
    pub(super) fn wait_for_receiver(&mut self, now: Instant, timer: u8) -> bool {
        let count = self.policy.rnr_retry_count;
        if count != ENDLESS_RNR_RETRIES && self.not_ready_naks >= count {
            return false;
        }
        let backoff = rnr_wait(1) * (1 << self.not_ready_naks.min(16));
        self.resume_at = now + rnr_wait(timer).max(backoff.min(NOT_READY_BACKOFF_CEILING));
        self.not_ready_naks = self.not_ready_naks.saturating_add(1);
        self.timeouts = 0;
        self.stop();
        true
    }

    /// Timers can fire early, so this may find nothing due.
    pub(super) fn expire(&mut self, now: Instant, peer: PeerState) -> Option<Expiry> {
        if now < self.deadline() {
            return None;
        }
        // A timer that is this late shows that our own process did not run.
        let was_stopped = self.timeout_at.after(self.timeout) <= now;
        match peer {
            PeerState::Gone => return Some(Expiry::Exhausted),
            _ if self.resume_at <= now => self.resume_at = Instant::NEVER,
            PeerState::Behind => {
                (self.is_suspended, self.timeout_at) = (true, Instant::NEVER);
                self.back_off(now);
                return Some(Expiry::Wait);
            }
            _ if core::mem::take(&mut self.is_suspended) || was_stopped => self.restart(now),
            _ if now < self.timeout_at => self.back_off(now),
            _ if self.timeouts >= self.policy.retry_count => return Some(Expiry::Exhausted),
            _ => {
                self.timeouts += 1;
                self.restart(now);
            }
        }
        Some(Expiry::Probe)
    }

    fn back_off(&mut self, now: Instant) {
        self.probe_doublings = (self.probe_doublings + 1).min(16);
        self.update_probe_interval();
        self.probe_at = now.after(self.probe_interval);
    }

    #[inline(always)]
    fn restart(&mut self, now: Instant) {
        self.probe_at = now.after(self.probe_interval);
        self.timeout_at = now.after(self.timeout);
    }

    #[inline(always)]
    fn stop(&mut self) {
        (self.probe_at, self.timeout_at) = (Instant::NEVER, Instant::NEVER);
    }

    fn update_probe_interval(&mut self) {
        let floor = if self.lossy_round_trips_left > 0 { LOSSY_PROBE_FLOOR } else { PROBE_FLOOR };
        let base = (self.round_trip() * 3).max(floor);
        (self.probe_interval, self.sample_at) =
            ((base << self.probe_doublings).min(PROBE_CEILING), Instant(0));
    }
}

/// The specification's table: 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on; 0 is longest.
fn rnr_wait(code: u8) -> Duration {
    let tens_of_microseconds: u64 = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fires each deadline on time, and returns when the retries are spent, if within a minute.
    fn exhausted_at(mut retry: Retry, peer: impl Fn(Instant) -> PeerState) -> Option<u64> {
        let mut now = Instant(0);
        retry.note_sent(now);
        while now.0 < 60_000_000_000 {
            now = retry.deadline();
            if retry.expire(now, peer(now)) == Some(Expiry::Exhausted) {
                return Some(now.0 / 1_000_000);
            }
        }
        None
    }

    fn retry(retry_count: u8) -> Retry {
        Retry::new(RetryPolicy { ack_timeout: 14, retry_count, rnr_retry_count: 7 })
    }

    #[test]
    fn timeouts_run_only_while_the_peer_reads() {
        assert_eq!(exhausted_at(retry(7), |_| PeerState::Running), Some(800));
        assert_eq!(exhausted_at(retry(0), |_| PeerState::Behind), None);
        let goes_on = |now: Instant| {
            if now.0 < 30_000_000_000 { PeerState::Behind } else { PeerState::Running }
        };
        assert!((30_800..31_800).contains(&exhausted_at(retry(7), goes_on).unwrap()));
    }

    #[test]
    fn a_process_that_was_stopped_itself_spends_no_retry() {
        let mut retry = retry(0);
        retry.note_sent(Instant(0));
        assert_eq!(retry.expire(Instant(30_000_000_000), PeerState::Running), Some(Expiry::Probe));
        assert_eq!(
            retry.expire(Instant(30_100_000_000), PeerState::Running),
            Some(Expiry::Exhausted)
        );
    }

    #[test]
    fn rnr_timers_follow_the_specification() {
        let waits = [0, 1, 2, 3, 5, 12, 13, 31].map(|code| super::rnr_wait(code).as_micros());
        assert_eq!(waits, [655_360, 10, 20, 30, 60, 640, 960, 491_520]);
    }
}
