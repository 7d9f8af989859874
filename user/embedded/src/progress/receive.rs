//! Which ring or socket to read next, at one system call or none for most polls.

use std::sync::Arc;

use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::Span;
use winverbs_framework::network::Arrival;
use winverbs_roce::UDP_PORT;

use crate::link::shm::InboundRing;
use crate::link::shm::ring::Corrupt;

use crate::link::udp::UdpLink;
use crate::relay::{self, Deliver, Relay, RelayKeys, Relaying};
use crate::rendezvous::claims::Claims;
use crate::rendezvous::{Endings, PeerEvents, StreamWait, addresses};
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
    pub(crate) claims: Claims,
    pub(crate) keys: Arc<RelayKeys>,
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
    endings: Endings,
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
        sources.events.read(&mut self.inbound_rings, &mut self.endings);
        self.ready.clear();
        self.note_readable(sources, !sources.udp.sockets.is_empty());
        let found = self.read_rings(sources, deliver) | self.read_sockets(sources, deliver);
        if self.endings.is_empty() {
            return found;
        }
        self.turns_put_off += 1;
        if found && self.turns_put_off < TURNS_BEFORE_DEPARTURES {
            sources.events.mark_unread();
        } else {
            self.turns_put_off = 0;
            self.endings.report(deliver);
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
        let relaying =
            Relaying { link: &sources.udp, claims: &sources.claims, keys: &sources.keys };
        for arrival in self.inbox.arrivals() {
            if !is_forged(&self.inbound_rings, &arrival) {
                self.relay.sort(relaying, socket, arrival, deliver);
            }
        }
        true
    }
}

/// Any user can send from a slot's address. But an instance sends from RoCE's port to
/// loopback, and one that has a ring to us sends only what it relays, and requests to a claim.
#[inline]
fn is_forged(rings: &[Arc<InboundRing>], arrival: &Arrival<'_>) -> bool {
    let &Arrival::Datagrams { flow, bytes, segment_bytes, .. } = arrival else { return false };
    let has_ring =
        || rings.iter().any(|ring| ring.flow.source == flow.source && !ring.has_ended.load(SeqCst));
    let is_request = || {
        !addresses::is_slot(flow.destination)
            && bytes.chunks(segment_bytes.max(1)).all(relay::is_request)
    };
    addresses::is_slot(flow.source)
        && (flow.source_port != UDP_PORT
            || !flow.destination.is_loopback()
            || (has_ring() && !relay::is_relayed(bytes) && !is_request()))
}
