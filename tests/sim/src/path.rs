//! The way into one address: a bottleneck with a queue, and then delay, loss and reordering.

use std::time::Duration;

use winverbs_framework::Instant;

/// What Ethernet, IPv4 and UDP add to a datagram.
const FRAMING_BYTES: u64 = 42;

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub megabits: u64,
    /// A frame that does not fit is dropped.
    pub queue_bytes: u64,
    /// An ECN-capable frame that finds this much in the queue is marked.
    pub marks_from_bytes: u64,
    /// One way.
    pub delay: Duration,
    /// Shares of the frames. One that is reordered is overtaken by what follows within `lateness`.
    pub lost: f64,
    pub reordered: f64,
    pub lateness: Duration,
}

impl Default for Path {
    /// A fast cable.
    fn default() -> Self {
        Self {
            megabits: 8000,
            queue_bytes: 112 << 10,
            marks_from_bytes: u64::MAX,
            delay: Duration::from_micros(10),
            lost: 0.0,
            reordered: 0.0,
            lateness: Duration::from_micros(30),
        }
    }
}

/// What has become of the frames to one address.
#[derive(Clone, Copy, Debug, Default)]
pub struct PathCounts {
    pub offered: u64,
    /// By the queue.
    pub dropped: u64,
    pub lost: u64,
    pub marked: u64,
}

#[derive(Default)]
pub(crate) struct Bottleneck {
    pub(crate) busy_until: Instant,
    pub(crate) counts: PathCounts,
}

impl Bottleneck {
    /// When the datagram arrives, if it does, and whether it is marked.
    pub(crate) fn pass(
        &mut self,
        path: &Path,
        now: Instant,
        (bytes, is_ecn_capable): (usize, bool),
        random: &mut fastrand::Rng,
    ) -> Option<(Instant, bool)> {
        let queued = self.busy_until.since(now).as_nanos() as u64 * path.megabits / 8000;
        let frame = bytes as u64 + FRAMING_BYTES;
        self.counts.offered += 1;
        if queued + frame > path.queue_bytes {
            self.counts.dropped += 1;
            return None;
        }
        self.busy_until = now.max(self.busy_until).after(frame * 8000 / path.megabits);
        let mut happens = |share: f64| share > 0.0 && random.f64() < share;
        if happens(path.lost) {
            self.counts.lost += 1;
            return None;
        }
        let is_marked = is_ecn_capable && queued >= path.marks_from_bytes;
        self.counts.marked += u64::from(is_marked);
        let lateness = if happens(path.reordered) { path.lateness } else { Duration::ZERO };
        Some((self.busy_until + path.delay + lateness, is_marked))
    }
}
