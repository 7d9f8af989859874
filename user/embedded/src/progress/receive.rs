//! Which ring or socket to read next, at one system call or none for most polls.

use std::sync::Arc;

use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::Span;
use winverbs_framework::network::{Arrival, Flow};

use crate::link::shm::InboundRing;
use crate::link::shm::ring::Corrupt;

use crate::link::udp::UdpLink;
use crate::relay::{Deliver, Relay};
use crate::rendezvous::{PeerEvents, StreamWait};
use crate::sys::{Inbox, Poller, Ready, Udp};

/// The key of the instance's own socket, which is not among the leased ones.
const SLOT: u64 = 0;
/// A poller reads the socket that last had data, and asks about all of them this often.
const POLLS_PER_SURVEY: u32 = 8;
/// Arrivals of this size come from a bulk transfer.
const STREAM_BYTES: usize = 16 << 10;
/// A ring's turn ends after this much of it, so that its writer soon has an ACK.
const BYTES_PER_TURN: usize = 4 << 10;
/// While there are rings, a look at the sockets is put off by this fraction of the polls for which
/// they have been silent, up to a limit.
const SILENT_POLLS_PER_SKIP: u32 = 16;
const MOST_SKIPS: u32 = 1024;
/// A death is reported after what the dead had sent, but not put off for ever.
const TURNS_BEFORE_DEPARTURES: u32 = 256;

/// What a receiving thread reads from.
pub(crate) struct Sources {
    pub(crate) udp: UdpLink,
    pub(crate) poller: Arc<Poller>,
    pub(crate) events: Arc<PeerEvents>,
    pub(crate) control_wait: Arc<StreamWait>,
}

#[derive(Default)]
pub(crate) struct Receiver {
    inbox: Inbox,
    relay: Relay,
    /// Sockets found readable and not yet read.
    ready: Vec<Ready>,
    recent: u64,
    polls: u32,
    /// The last read found small datagrams, so more are likely. Otherwise asking for several
    /// would cost a failed attempt, or push a batch out of the cache before it is used.
    expects_many: bool,
    inbound_rings: Vec<Arc<InboundRing>>,
    /// The last look at the rings found a record. Otherwise the one that comes is likely to be
    /// alone, and looking for another would wait for a line in the writer's cache.
    are_rings_busy: bool,
    silent_polls: u32,
    skips_left: u32,
    departures: Vec<Flow>,
    turns_put_off: u32,
}

impl Receiver {
    /// Has the next reads try the instance's own socket and, with `survey`, all that are readable.
    pub(crate) fn note_readable(&mut self, sources: &Sources, survey: bool) {
        if self.ready.is_empty() {
            if survey {
                sources.poller.survey(&mut self.ready);
            }
            self.ready.push(Ready { key: SLOT, has_error: false });
            self.polls = 0;
        }
    }

    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        sources: &Sources,
        deliver: &mut impl FnMut(Arrival<'_>),
    ) -> bool {
        if sources.events.is_unread() {
            return self.read_everything(sources, deliver);
        }
        let from_rings = self.read_rings(sources, deliver);
        if self.skips_left > 0 && self.ready.is_empty() {
            self.skips_left -= 1;
            return from_rings;
        }
        self.read_sockets(sources, deliver) || from_rings
    }

    #[cold]
    fn read_everything(&mut self, sources: &Sources, deliver: Deliver<'_>) -> bool {
        sources.events.read(&mut self.inbound_rings, &mut self.departures);
        self.ready.clear();
        self.note_readable(sources, !sources.udp.sockets.is_empty());
        let found = self.read_rings(sources, deliver) | self.read_sockets(sources, deliver);
        if self.departures.is_empty() {
            return found;
        }
        self.turns_put_off += 1;
        if found && self.turns_put_off < TURNS_BEFORE_DEPARTURES {
            sources.events.mark_unread();
        } else {
            self.turns_put_off = 0;
            self.departures.drain(..).for_each(|flow| deliver(Arrival::Departed { flow }));
        }
        true
    }

    #[inline(always)]
    fn read_rings(
        &mut self,
        sources: &Sources,
        deliver: &mut (impl FnMut(Arrival<'_>) + ?Sized),
    ) -> bool {
        let (mut found, turn_bytes) = (false, if self.are_rings_busy { BYTES_PER_TURN } else { 0 });
        for ring in &self.inbound_rings {
            let take = |batch: Span<'_>, segment_bytes| {
                deliver(Arrival::Shared { flow: &ring.flow, batch, segment_bytes })
            };
            found |= ring.reader.read(turn_bytes, take).unwrap_or_else(|Corrupt| {
                ring.is_corrupt.store(true, SeqCst);
                sources.events.mark_unread();
                sources.control_wait.interrupt();
                true
            });
        }
        self.are_rings_busy = found;
        found
    }

    #[inline(never)]
    fn read_sockets(&mut self, sources: &Sources, deliver: Deliver<'_>) -> bool {
        let skips = if self.inbound_rings.is_empty() {
            0
        } else {
            self.silent_polls / SILENT_POLLS_PER_SKIP
        };
        self.skips_left = skips.min(MOST_SKIPS);
        self.silent_polls = self.silent_polls.saturating_add(1 + self.skips_left);
        self.polls = self.polls.saturating_add(1 + self.skips_left);
        if self.polls >= POLLS_PER_SURVEY
            && (self.recent != SLOT || !sources.udp.sockets.is_empty())
        {
            self.note_readable(sources, true);
        }
        if self.ready.is_empty() {
            return self.read(sources, Ready { key: self.recent, has_error: false }, deliver);
        }
        // An empty socket must not end a survey, or the caller would conclude that all are.
        while let Some(ready) = self.ready.pop() {
            if self.read(sources, ready, deliver) {
                return true;
            }
        }
        false
    }

    fn read(&mut self, sources: &Sources, from: Ready, deliver: Deliver<'_>) -> bool {
        let mut read = |udp: &Udp| {
            if from.has_error {
                udp.note_error();
            }
            udp.receive(&mut self.inbox, self.expects_many).map(|bytes| (bytes, udp.address()))
        };
        let found = match from.key {
            SLOT => Some(read(&sources.udp.slot)),
            key => sources.udp.sockets.with(key, read),
        };
        if found.is_none() {
            self.recent = SLOT;
        }
        let Some((bytes, socket)) = found.flatten() else {
            self.expects_many = false;
            return false;
        };
        self.expects_many = bytes / self.inbox.len().max(1) < STREAM_BYTES;
        if from.key == SLOT {
            sources.events.pass_on_waking();
        }
        // An empty datagram only wakes the reader of a ring.
        if bytes != 0 {
            (self.recent, self.silent_polls, self.skips_left) = (from.key, 0, 0);
        }
        for arrival in self.inbox.arrivals() {
            self.relay.sort(&sources.udp, socket, arrival, deliver);
        }
        true
    }
}
