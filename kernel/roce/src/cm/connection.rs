//! One side of the exchange of messages for one connection, or for one lookup.

use core::time::Duration;

use winverbs_framework::Instant;

use super::message::{MAX_RETRIES, RESPONSE_TIMEOUT, shared_receives_bit};
use super::{
    Answer, Answering, Body, DATAGRAM_SPACE, LookupBody, LookupMessage, Mad, Message, Question,
    Reject, Reply, Request, reason,
};
use crate::timeout_of;

/// Duplicates are harmless, so a lost message need not cost a whole response timeout. The wait
/// doubles from this up to that timeout; giving up takes as long as the request says.
const FIRST_RESEND: Duration = Duration::from_millis(100);
/// Long enough for another process on the peer's machine to take over its RoCE port.
const HAND_OVER_TIME: Duration = Duration::from_millis(20);
/// The longest extension that a peer's MRA can get.
const MAX_SERVICE_TIMEOUT: u8 = 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    RequestSent,
    ReplyReceived,
    RequestReceived,
    ReplySent,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Replied(Reply<'a>),
    Rejected(Reject<'a>),
    Established,
    /// The peer has disconnected. If the phase was `ReplySent`, it had the reply all the same.
    PeerDisconnected,
    /// Both sides have disconnected.
    Closed,
    /// The message of this phase was never answered.
    TimedOut(Phase),
}

/// The call is not allowed in this phase, and has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WrongPhase;

pub struct Connection {
    phase: Phase,
    local_id: u32,
    /// 0 until the peer has been heard.
    peer_id: u32,
    local_guid: u64,
    local_qp: u32,
    peer_qp: u32,
    transaction: u64,
    /// The service's port, if this is a lookup. That goes from its request straight to `Closed`.
    lookup: Option<u16>,
    /// The last message. It is what gets repeated, on a timer or for a duplicate.
    outgoing: Mad,
    is_unsent: bool,
    resend: Option<Resend>,
}

#[derive(Clone, Copy)]
struct Resend {
    at: Instant,
    interval: Duration,
    give_up_at: Instant,
    was_extended: bool,
    met_closed_port: bool,
}

impl Connection {
    /// The active side, with its request ready to poll.
    pub fn connect(now: Instant, local_id: u32, request: Request) -> Self {
        let mut connection = Self::new(Phase::RequestSent, local_id, local_id.into());
        (connection.local_guid, connection.local_qp) = (request.offer.guid, request.offer.qp);
        connection.send_until_answered(now, Phase::RequestSent, Body::Request(request));
        connection
    }

    /// The passive side, for a request from `peer_id`.
    pub fn incoming(local_id: u32, peer_id: u32, peer_qp: u32, transaction: u64) -> Self {
        Self { peer_id, peer_qp, ..Self::new(Phase::RequestReceived, local_id, transaction) }
    }

    /// The asking side of a lookup, with its question ready to poll.
    pub fn ask(now: Instant, local_id: u32, port: u16, question: Question) -> Self {
        let mut lookup = Self::new(Phase::RequestSent, local_id, local_id.into());
        lookup.lookup = Some(port);
        lookup.send_lookup(local_id, LookupBody::Question(question));
        // A service forgets a question that it has answered, so an early copy would be a new one.
        lookup.resend = Some(Resend::starting(now, timeout_of(RESPONSE_TIMEOUT)));
        lookup
    }

    /// The asked side of a lookup from `asker`.
    pub fn asked(local_id: u32, asker: u32, port: u16, transaction: u64) -> Self {
        Self { lookup: Some(port), ..Self::incoming(local_id, asker, 0, transaction) }
    }

    fn new(phase: Phase, local_id: u32, transaction: u64) -> Self {
        Self {
            phase,
            local_id,
            peer_id: 0,
            local_guid: 0,
            local_qp: 0,
            peer_qp: 0,
            transaction,
            lookup: None,
            outgoing: [0; _],
            is_unsent: false,
            resend: None,
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn local_id(&self) -> u32 {
        self.local_id
    }

    /// 0 until a message has named it.
    pub fn local_qp(&self) -> u32 {
        self.local_qp
    }

    pub fn peer_qp(&self) -> u32 {
        self.peer_qp
    }

    pub fn poll_transmit(&mut self) -> Option<Mad> {
        core::mem::take(&mut self.is_unsent).then_some(self.outgoing)
    }

    pub fn deadline(&self) -> Instant {
        self.resend.map_or(Instant::NEVER, |resend| resend.at.min(resend.give_up_at))
    }

    pub fn reply(&mut self, now: Instant, reply: Reply<'_>) -> Result<(), WrongPhase> {
        self.require(Phase::RequestReceived)?;
        if self.lookup.is_some() {
            return Err(WrongPhase);
        }
        self.local_qp = reply.offer.qp;
        self.send_until_answered(now, Phase::ReplySent, Body::Reply(reply));
        Ok(())
    }

    /// Marks the request or the reply that was just made.
    pub fn declare_shared_receives(&mut self) {
        if let Some((index, mask)) = shared_receives_bit(&self.outgoing)
            && let Some(byte) = self.outgoing.get_mut(index)
        {
            *byte |= mask;
        }
    }

    /// Ends a lookup on the asked side.
    pub fn answer(&mut self, answer: Answer<'_>) -> Result<(), WrongPhase> {
        self.require(Phase::RequestReceived)?;
        self.lookup.ok_or(WrongPhase)?;
        self.send_lookup(self.peer_id, LookupBody::Answer(answer));
        self.enter(Phase::Closed);
        Ok(())
    }

    /// The active side's answer to a reply.
    pub fn confirm(&mut self) -> Result<(), WrongPhase> {
        self.require(Phase::ReplyReceived)?;
        self.send(Phase::Established, Body::ReadyToUse);
        Ok(())
    }

    pub fn reject(&mut self, reason: u16, data: &[u8]) -> Result<(), WrongPhase> {
        match (self.lookup, self.phase) {
            (None, _) => {}
            // No message takes a question back.
            (Some(_), Phase::RequestSent) => {
                self.abort();
                return Ok(());
            }
            (Some(_), _) => return self.answer(Answer::refusal(Answer::REJECTED, data)),
        }
        let guid = self.local_guid.to_be_bytes();
        let (answering, reason, detail) = match self.phase {
            // The peer's identifier is unknown. Linux finds the request only by this reason,
            // with the sender's GUID.
            Phase::RequestSent => (Answering::Other, reason::TIMEOUT, guid.as_slice()),
            Phase::RequestReceived => (Answering::Request, reason, [].as_slice()),
            Phase::ReplyReceived => (Answering::Reply, reason, [].as_slice()),
            Phase::ReplySent => (Answering::Other, reason, [].as_slice()),
            _ => return Err(WrongPhase),
        };
        self.send(Phase::Closed, Body::Reject(Reject { answering, reason, detail, data }));
        Ok(())
    }

    pub fn disconnect(&mut self, now: Instant) -> Result<(), WrongPhase> {
        match self.phase {
            Phase::Established => {
                self.transaction = self.disconnect_transaction();
                let request = Body::DisconnectRequest { recipient_qp: self.peer_qp };
                self.send_until_answered(now, Phase::DisconnectSent, request);
            }
            Phase::DisconnectReceived => self.send(Phase::Closed, Body::DisconnectReply),
            _ => return Err(WrongPhase),
        }
        Ok(())
    }

    /// What [`disconnect`](Self::disconnect) would send.
    pub fn disconnect_request(&self) -> Mad {
        let body = Body::DisconnectRequest { recipient_qp: self.peer_qp };
        let (sender, recipient) = (self.local_id, self.peer_id);
        Message { transaction: self.disconnect_transaction(), sender, recipient, body }.encode()
    }

    fn disconnect_transaction(&self) -> u64 {
        1 << 32 | u64::from(self.local_id)
    }

    /// The peer has ended, which counts as whatever it would have said on leaving.
    pub fn handle_peer_gone(&mut self) -> Option<Event<'static>> {
        match self.phase {
            Phase::DisconnectReceived | Phase::Closed => None,
            Phase::Established => {
                self.enter(Phase::DisconnectReceived);
                Some(Event::PeerDisconnected)
            }
            Phase::DisconnectSent => {
                self.abort();
                Some(Event::Closed)
            }
            _ => {
                self.abort();
                Some(Event::Rejected(Reject::new(Answering::Other, reason::TIMEOUT)))
            }
        }
    }

    /// The peer has answered no probe. It is told once, in case it can still hear.
    pub fn handle_peer_silent(&mut self) -> Option<Event<'static>> {
        self.require(Phase::Established).ok()?;
        (self.outgoing, self.is_unsent) = (self.disconnect_request(), true);
        self.handle_peer_gone()
    }

    /// The unanswered message has met a closed port. The first time, it goes again shortly.
    pub fn forgive_closed_port(&mut self, now: Instant) -> bool {
        let resend = self.resend.as_mut().filter(|resend| !resend.met_closed_port);
        resend.map(|it| (it.at, it.met_closed_port) = (now + HAND_OVER_TIME, true)).is_some()
    }

    /// The owner has gone: tells the peer whatever fits.
    pub fn abandon(&mut self, now: Instant) {
        let _ = self.disconnect(now).or_else(|_| self.reject(reason::CONSUMER, &[]));
    }

    /// The peer cannot be reached, so nothing more is sent.
    pub fn abort(&mut self) {
        self.enter(Phase::Closed);
        self.is_unsent = false;
    }

    /// Sends the unanswered message again at once, as by another route.
    pub fn repeat(&mut self) {
        self.is_unsent = self.resend.is_some();
    }

    /// Data has come, so the peer has our reply even if its confirmation is lost.
    pub fn handle_first_packet(&mut self) -> Option<Event<'static>> {
        self.require(Phase::ReplySent).ok()?;
        self.enter(Phase::Established);
        Some(Event::Established)
    }

    pub fn handle_timeout(&mut self, now: Instant) -> Option<Event<'static>> {
        let (phase, resend) = (self.phase, self.resend.as_mut()?);
        if resend.give_up_at <= now {
            if self.reject(reason::TIMEOUT, &[]).is_err() {
                self.abort();
            }
            return Some(Event::TimedOut(phase));
        }
        if resend.at <= now {
            resend.interval = (resend.interval * 2).min(timeout_of(RESPONSE_TIMEOUT));
            resend.at = now + resend.interval;
            self.is_unsent = true;
        }
        None
    }

    pub fn handle_message<'a>(&mut self, now: Instant, message: &Message<'a>) -> Option<Event<'a>> {
        use Phase::*;
        // A peer that rejects a request at once has no identifier of its own.
        if self.lookup.is_some() || (self.phase != RequestSent && message.sender != self.peer_id) {
            return None;
        }
        match (message.body, self.phase) {
            (Body::Request(_), RequestReceived) => {
                self.send(RequestReceived, Body::receipt(Answering::Request));
            }
            (Body::Reply(_), ReplyReceived) => {
                self.send(ReplyReceived, Body::receipt(Answering::Reply));
            }
            (Body::Request(_), ReplySent) => self.repeat(),
            (Body::Reply(_), Established) => self.send(Established, Body::ReadyToUse),
            (Body::Receipt { answering: Answering::Request, timeout }, RequestSent)
            | (Body::Receipt { answering: Answering::Reply, timeout }, ReplySent) => {
                self.extend(now, timeout);
            }
            (Body::Reply(reply), RequestSent) => {
                (self.peer_id, self.peer_qp) = (message.sender, reply.offer.qp);
                self.enter(ReplyReceived);
                return Some(Event::Replied(reply));
            }
            (Body::ReadyToUse, ReplySent) => return self.handle_first_packet(),
            (Body::Reject(reject), RequestSent | ReplyReceived | RequestReceived | ReplySent) => {
                self.abort();
                return Some(Event::Rejected(reject));
            }
            // The peer gave up while our confirmation was on its way.
            (Body::Reject(_), Established | DisconnectSent)
            | (Body::DisconnectReply, DisconnectSent) => {
                self.abort();
                return Some(Event::Closed);
            }
            (
                Body::DisconnectRequest { recipient_qp },
                ReplySent | Established | DisconnectSent,
            ) if recipient_qp == self.local_qp => {
                self.transaction = message.transaction;
                if self.phase == DisconnectSent {
                    self.send(Closed, Body::DisconnectReply);
                    return Some(Event::Closed);
                }
                self.enter(DisconnectReceived);
                return Some(Event::PeerDisconnected);
            }
            _ => {}
        }
        None
    }

    /// Only once, so that a peer which never answers cannot hold us for ever.
    fn extend(&mut self, now: Instant, timeout: u8) {
        if let Some(resend) = self.resend.as_mut().filter(|resend| !resend.was_extended) {
            let asked = timeout_of(timeout.min(MAX_SERVICE_TIMEOUT));
            let end = now + asked + timeout_of(RESPONSE_TIMEOUT);
            (resend.give_up_at, resend.was_extended) = (resend.give_up_at.max(end), true);
        }
    }

    fn require(&self, phase: Phase) -> Result<(), WrongPhase> {
        if self.phase == phase { Ok(()) } else { Err(WrongPhase) }
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.resend) = (phase, None);
    }

    fn send(&mut self, phase: Phase, body: Body<'_>) {
        let (sender, recipient) = (self.local_id, self.peer_id);
        self.outgoing = Message { transaction: self.transaction, sender, recipient, body }.encode();
        self.is_unsent = true;
        self.enter(phase);
    }

    fn send_until_answered(&mut self, now: Instant, phase: Phase, body: Body<'_>) {
        self.send(phase, body);
        self.resend = Some(Resend::starting(now, FIRST_RESEND));
    }

    fn send_lookup(&mut self, asker: u32, body: LookupBody<'_>) {
        let service = self.lookup.map(|port| (DATAGRAM_SPACE, port));
        self.outgoing =
            LookupMessage { transaction: self.transaction, asker, service, body }.encode();
        self.is_unsent = true;
    }
}

impl Resend {
    fn starting(now: Instant, interval: Duration) -> Self {
        let give_up_at = now + timeout_of(RESPONSE_TIMEOUT) * (u32::from(MAX_RETRIES) + 1);
        Self {
            at: now + interval,
            interval,
            give_up_at,
            was_extended: false,
            met_closed_port: false,
        }
    }
}
