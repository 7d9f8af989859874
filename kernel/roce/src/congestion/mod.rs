//! Congestion control for all connections to one other machine: a window, and a pace.
//!
//! The window follows two signs. While round trips show no queue, the path has room: the window grows
//! quickly, and a rare loss is put down to the link, as on Wi-Fi. Once they show a queue it behaves as
//! TCP's does, and so shares fairly with it. A mark, or frequent loss, always counts as congestion.
//!
//! Amounts are in the [link's bytes](winverbs_framework::network::Window), in which every packet costs
//! as much as a full one.

mod pacer;
mod round_trips;

use winverbs_framework::Instant;

use pacer::{Pacer, Rate};
use round_trips::RoundTrips;

/// In packets. At the usual MTUs this is about as much as TCP starts with.
const INITIAL_WINDOW: u64 = 16;
/// Tenths of the window that are kept after congestion, as in CUBIC.
const KEPT_TENTHS: u64 = 7;
/// A burst is what the pace allows in this many nanoseconds, and at most one segmented send.
const BURST_TIME: u64 = 350_000;
const LARGEST_BURST: u64 = 64;

/// The share of packets that are lost is kept in parts of this.
const WHOLE: u64 = 1 << 24;
/// It is a mean over this many packets, or over a window if that is more.
const LOSS_HORIZON: u64 = 512;
/// More loss than this is congestion even with no queue in sight: the queue is short, or is a policer.
const BEARABLE_LOSS: u64 = WHOLE / 40;
/// Chance can bring this many packets more than that, or an eighth of a smaller window.
const BEARABLE_EXCESS: u64 = 4;
/// Growth slows as loss nears this, so that many senders on a short queue do not drive it higher.
const MOST_LOSS: u64 = WHOLE / 28;

/// The largest window, whatever a peer says of its room.
pub(crate) const MOST_BYTES: u32 = 64 << 20;
/// How long a receiver's room bounds the window after packets last went to it, in nanoseconds.
const ROOM_MEMORY: u64 = 1_000_000_000;

/// What a connection has learnt of its path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    /// In the link's bytes.
    pub acknowledged: u32,
    /// In packets.
    pub lost: u32,
    /// The latest that was measured to another machine, in nanoseconds, or 0.
    pub round_trip: u32,
    /// A packet was marked, or the loss is of a kind that is not to be borne with.
    pub is_congested: bool,
    /// What was acknowledged includes packets that came here, and packets that went to the peer.
    pub has_fetched: bool,
    pub has_delivered: bool,
}

pub struct Controller {
    window: u64,
    /// Growth that has not yet made a whole byte, times the window.
    remainder: u64,
    /// The window at the last congestion, or 0 before the first.
    peak: u64,
    /// Further signs until then belong to the same congestion.
    recovers_at: Instant,
    loss: u64,
    /// What the present window has lately lost beyond the bearable, in parts of a packet.
    excess_loss: u64,
    /// What the latest packets cost.
    packet: u64,
    /// For responses to our reads, and for what we send.
    own_room: Room,
    peer_room: Room,
    round_trips: RoundTrips,
    pacer: Pacer,
}

struct Room {
    bytes: u32,
    matters_until: Instant,
}

impl Controller {
    /// A peer that does not tell its room is taken to have as much as we do. Soft-RoCE and cards have no
    /// socket buffer at all.
    pub fn new(room: u32, packet_cost: u32) -> Self {
        let (room, packet) = (room.min(MOST_BYTES), u64::from(packet_cost.max(1)));
        Self {
            window: (INITIAL_WINDOW * packet).min(room.into()).max(packet),
            remainder: 0,
            peak: 0,
            recovers_at: Instant(0),
            loss: 0,
            excess_loss: 0,
            packet,
            own_room: Room { bytes: room, matters_until: Instant(0) },
            peer_room: Room { bytes: room, matters_until: Instant(0) },
            round_trips: RoundTrips::default(),
            pacer: Pacer::default(),
        }
    }

    pub fn window(&self) -> u32 {
        self.window as u32
    }

    pub fn set_peer_room(&mut self, bytes: u32) {
        self.peer_room.bytes = bytes.min(MOST_BYTES);
    }

    /// `is_limiting` says that the senders use the window, without which its size proves nothing.
    pub fn handle_feedback(
        &mut self,
        now: Instant,
        feedback: Feedback,
        packet_cost: u32,
        is_limiting: bool,
    ) {
        self.packet = packet_cost.max(1).into();
        if feedback.round_trip != 0 {
            self.round_trips.add(now, feedback.round_trip.into());
        }
        let acknowledged = u64::from(feedback.acknowledged);
        self.count_loss(acknowledged / self.packet, feedback.lost.into());
        let has_queue = self.round_trips.shows_queue();
        let by_chance = (WHOLE * self.window / self.packet / 8).min(WHOLE * BEARABLE_EXCESS);
        let is_overloaded = feedback.lost != 0 && (has_queue || self.excess_loss > by_chance);
        if now < self.recovers_at {
            // Neither these losses nor these ACKs are of the present window.
            self.excess_loss = 0;
        } else if feedback.is_congested || is_overloaded {
            // A first congestion is noticed one doubling too late.
            let tenths = if self.peak == 0 && !has_queue { 5 } else { KEPT_TENTHS };
            (self.peak, self.window) = (self.window, self.window * tenths / 10);
            self.recovers_at = now.after(self.round_trips.mean() * 5 / 4);
        } else if is_limiting {
            let growth = self.remainder + self.step(now, has_queue) * acknowledged.min(self.window);
            (self.window, self.remainder) =
                (self.window + growth / self.window, growth % self.window);
        }
        self.window = self.window.min(self.room(now, feedback).into()).max(self.packet);
    }

    fn count_loss(&mut self, arrived: u64, lost: u64) {
        let (packets, horizon) = (arrived + lost, LOSS_HORIZON.max(self.window / self.packet));
        let horizon = horizon.max(packets);
        // One burst of loss must not stop growth for long.
        self.loss = ((self.loss * (horizon - packets) + WHOLE * lost) / horizon).min(2 * MOST_LOSS);
        self.excess_loss = self.excess_loss.saturating_sub(BEARABLE_LOSS * arrived) + WHOLE * lost;
    }

    /// How much the window grows in a round trip.
    fn step(&self, now: Instant, has_queue: bool) -> u64 {
        // A little less than TCP's half a segment, as a full queue drops fewer of our smaller packets. On
        // a long path, about as much as CUBIC.
        let beside_tcp = self.packet * 3 / 5 + self.window / 1024;
        let step = match self.peak {
            _ if has_queue => beside_tcp,
            0 => self.window,
            // Most slowly where the path was last full.
            peak => beside_tcp + self.window.abs_diff(peak).min(self.window) / 4,
        };
        let slowed = step * MOST_LOSS.saturating_sub(self.loss) / MOST_LOSS;
        // With no queue the loss may be the link's own, and then a small window does not cure it.
        if self.round_trips.rules_out_queue(now) { slowed.max(beside_tcp) } else { slowed }
    }

    /// The least room among the receivers of late.
    fn room(&mut self, now: Instant, feedback: Feedback) -> u32 {
        let rooms = [
            (&mut self.own_room, feedback.has_fetched),
            (&mut self.peer_room, feedback.has_delivered),
        ];
        rooms.into_iter().fold(MOST_BYTES, |least, (room, is_used)| {
            if is_used {
                room.matters_until = now.after(ROOM_MEMORY);
            }
            if now < room.matters_until { least.min(room.bytes) } else { least }
        })
    }

    /// A little more than a window for each round trip, so that it is the window that limits.
    fn rate(&self) -> Rate {
        let is_doubling = self.peak == 0 && !self.round_trips.shows_queue();
        let quarters = if is_doubling { 8 } else { 5 };
        Rate { bytes: self.window * quarters / 4, time: self.round_trips.mean() }
    }

    /// What may reach the path at once.
    pub fn burst(&self) -> u32 {
        let most = (self.window / 4).min(LARGEST_BURST * self.packet);
        self.rate().bytes_in(BURST_TIME).min(most).max(self.packet) as u32
    }

    /// What the pace allows now. If that is nothing, it allows more [later](Self::resumes_at).
    pub fn paced_bytes(&mut self, now: Instant) -> u32 {
        let credit = self.pacer.credit(now, self.rate(), INITIAL_WINDOW * self.packet);
        credit.map_or(0, |bytes| bytes.saturating_add(self.burst().into()).min(self.window) as u32)
    }

    pub fn resumes_at(&self) -> Instant {
        self.pacer.free_at()
    }

    pub fn note_sent(&mut self, bytes: u32) {
        self.pacer.spend(self.rate(), bytes.into());
    }
}
