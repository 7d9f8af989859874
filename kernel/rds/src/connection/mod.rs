//! The one connection between two addresses, and the links that carry it.

mod backlog;
mod credits;
mod receive;
mod send;

use core::net::IpAddr;
use core::time::Duration;

use winverbs_abi::{RdsTransferStatus, Status};
use winverbs_framework::Instant;

use crate::Memory;
use crate::congestion::CongestionMap;
use crate::local::Local;
use crate::message::Outgoing;
use crate::quota::Charge;
use crate::wire::{Framing, Hello};
use credits::{Credits, INITIAL_CREDITS};
use receive::Receiver;
use send::Sender;
pub use send::{Ticket, Work};

/// The first retry is immediate. Later ones wait a random time under a bound that doubles.
const FIRST_BACKOFF: Duration = Duration::from_millis(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// What the higher address adds to its wait after two requests have crossed.
const RIGHT_OF_WAY: Duration = Duration::from_millis(100);
/// How soon a message that did not ask for an ack is followed by one that does.
const ACK_PATIENCE: Duration = Duration::from_millis(20);
/// How often a link on which we wait for the peer is tried, as a dead peer says nothing.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How soon work that found no memory is tried again.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(5);

/// A node that sends to itself has two connections, one for each end of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Peer {
    pub(crate) address: IpAddr,
    pub(crate) is_far_end: bool,
}

/// Names one link of one connection. The node ignores a link that is no longer current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub(crate) peer: Peer,
    pub(crate) serial: u64,
}

/// A link for the node's owner to request or to accept.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub link: LinkId,
    /// The private data to send. Its receiver is the peer.
    pub hello: Hello,
    /// How many sizes below the port's MTU a request should go.
    pub mtu_steps: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Down,
    Requested,
    Accepted,
    Up,
}

pub(crate) struct Connection<M> {
    pub(crate) peer: Peer,
    pub(crate) phase: Phase,
    /// Of the current link.
    serial: u64,
    sender: Sender<M>,
    receiver: Receiver,
    credits: Credits,
    framing: Framing,
    congested: CongestionMap,
    /// `congested` is from this link. An older one holds messages back, but refuses no send, as
    /// only a send brings a new link.
    is_map_current: bool,
    backoff: Duration,
    retry_at: Instant,
    pub(crate) gives_way: bool,
    probe_at: Instant,
    pub(crate) mtu_steps: u8,
    _charge: Charge,
}

impl<M: Memory> Connection<M> {
    pub(crate) fn new(peer: Peer, charge: Charge) -> Result<Self, Status> {
        Ok(Self {
            peer,
            phase: Phase::Down,
            serial: 0,
            sender: Sender::new()?,
            receiver: Receiver::new()?,
            credits: Credits::default(),
            framing: Framing::Linux,
            congested: CongestionMap::new()?,
            is_map_current: false,
            backoff: Duration::ZERO,
            retry_at: Instant(0),
            gives_way: false,
            probe_at: Instant::NEVER,
            mtu_steps: 0,
            _charge: charge,
        })
    }

    pub(crate) fn link(&self) -> Option<LinkId> {
        (self.phase != Phase::Down).then_some(LinkId { peer: self.peer, serial: self.serial })
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.sender.is_empty()
    }

    /// Nothing is lost if it is forgotten.
    pub(crate) fn is_blank(&self) -> bool {
        let sequences = (self.sender.last_sequence, self.receiver.last_sequence);
        self.is_idle() && self.phase == Phase::Down && sequences == (0, 0)
    }

    pub(crate) fn refuses(&self, port: u16) -> bool {
        (self.is_map_current && self.congested.has(port)) || self.sender.backlog.has_set_aside(port)
    }

    pub(crate) fn enqueue(&mut self, message: Outgoing<M>) -> Result<&mut Outgoing<M>, Status> {
        self.sender.backlog.push(message)
    }

    pub(crate) fn is_due_to_connect(&self, now: Instant) -> bool {
        self.connect_at() <= now
    }

    fn connect_at(&self) -> Instant {
        if self.phase != Phase::Down || self.is_idle() {
            return Instant::NEVER;
        }
        self.retry_at + if self.gives_way { RIGHT_OF_WAY } else { Duration::ZERO }
    }

    pub(crate) fn request(&mut self, now: Instant, random: u64, serial: u64) {
        let bound = self.backoff.as_nanos() as u64;
        self.retry_at = now + Duration::from_nanos(random.checked_rem(bound).unwrap_or(0));
        self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        (self.phase, self.serial, self.gives_way) = (Phase::Requested, serial, false);
        self.framing = Framing::Long;
    }

    pub(crate) fn accept(&mut self, serial: u64) {
        (self.phase, self.serial, self.gives_way) = (Phase::Accepted, serial, false);
    }

    pub(crate) fn attempt(&self, local: &Local<M>, has_credits: bool) -> Attempt {
        let hello = Hello {
            sender: local.address,
            receiver: self.peer.address,
            version: Hello::VERSION,
            ack: self.receiver.last_sequence,
            credits: if has_credits { INITIAL_CREDITS } else { 0 },
            framing: self.framing,
        };
        let link = LinkId { peer: self.peer, serial: self.serial };
        Attempt { link, hello, mtu_steps: self.mtu_steps }
    }

    pub(crate) fn take_hello(&mut self, local: &mut Local<M>, hello: &Hello, has_credits: bool) {
        self.credits = Credits::new(if has_credits { hello.credits } else { 0 });
        self.framing = hello.framing;
        self.sender.resume_after(local, hello.ack);
    }

    /// Plain messages stay, to be sent again. Transfers that have begun are dropped.
    pub(crate) fn drop_link(&mut self, local: &mut Local<M>) {
        if core::mem::replace(&mut self.phase, Phase::Down) == Phase::Down {
            return;
        }
        self.sender.forget_link(local);
        self.receiver.forget_link();
        if core::mem::take(&mut self.is_map_current) && !self.congested.is_clear() {
            local.note_cleared(u64::MAX);
        }
        self.probe_at = Instant::NEVER;
        local.ask_for_service(Duration::ZERO);
    }

    pub(crate) fn cancel(&mut self, local: &mut Local<M>, unwanted: impl Fn(&Outgoing<M>) -> bool) {
        let mut may_go_on = true;
        self.sender.sweep(local, |message, local| {
            if unwanted(message) {
                may_go_on &= message.give_up(local, RdsTransferStatus::Cancelled);
            }
        });
        if !may_go_on || (self.phase == Phase::Requested && self.is_idle()) {
            self.drop_link(local);
        }
    }

    /// Does what time has made due, and returns when to come again.
    pub(crate) fn serve(&mut self, local: &mut Local<M>, now: Instant) -> Instant {
        if self.phase != Phase::Up {
            return self.connect_at();
        }
        self.take_held_frame(local);
        self.sender.ask_for_missing_ack(local);
        if self.is_idle() && self.congested.is_clear() {
            self.probe_at = Instant::NEVER;
        } else if self.probe_at <= now || self.probe_at == Instant::NEVER {
            self.sender.owes_ack |= self.probe_at <= now;
            self.probe_at = now + PROBE_INTERVAL;
        }
        self.probe_at
    }

    pub(crate) fn acknowledge_all(&mut self) {
        self.sender.owe_ack_for(self.receiver.last_sequence);
    }
}
