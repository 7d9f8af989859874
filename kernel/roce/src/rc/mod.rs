//! The reliable connection transport: go-back-N with a probe for lost tails, and between WinVerbs ends
//! on two machines, selective repeat.

mod acknowledger;
mod answers;
mod budget;
mod digests;
mod early;
mod requester;
mod responder;
mod retry;
mod signals;

use winverbs_abi::{Counter, Status};
use winverbs_framework::Instant;
use winverbs_framework::heap::{self, Owned};
use winverbs_framework::network::Window;

use crate::Psn;
use crate::congestion::Feedback;
use crate::wire::{Batch, Headers, Incoming, Opcode, Operation, Reception, SelectiveAck, Syndrome};
pub use crate::work::{Failed, Path, Pause, Received, SendWork, WorkQueues, WorkResult};
pub use budget::Budget;
use requester::Requester;
use responder::Responder;
pub use retry::{PeerState, RetryPolicy};
pub use signals::Remote;
use signals::Signals;

/// The share of the destination's window that one call may use, in the [link's bytes](Window).
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub bytes: u32,
    /// The whole window. Each quarter of it asks for an ACK.
    pub window: u32,
    /// What may reach the path at once.
    pub burst: u32,
    /// A connection with nothing in flight may send a message of one packet, whatever `bytes` is.
    pub admits_lone_packet: bool,
}

/// What a requester may count on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub retry: RetryPolicy,
    pub initiator_depth: u8,
    pub window: Window,
    /// The peer is known to acknowledge, in time, messages that do not ask for that.
    pub peer_acks_unasked: bool,
}

/// Both halves of one end of a connection.
pub struct Transport<Ticket> {
    pub path: Path,
    responder: Responder,
    requester: Option<Requester<Ticket>>,
    /// Alternates, so that neither long reads nor long requests starve the other.
    requests_first: bool,
    /// Only to another machine.
    signals: Option<Owned<Signals>>,
}

impl<Ticket> Transport<Ticket> {
    /// The most that it takes from the heap, beside its record of each send and its [`Budget`].
    pub const HEAP_BYTES: usize =
        Responder::HEAP_BYTES + Requester::<Ticket>::HEAP_BYTES + size_of::<Signals>();

    /// Ready to receive. Unless it `may_delay_acks`, each message's ACK is due as the message ends.
    pub fn new(
        path: Path,
        expected: Psn,
        (responder_resources, rnr_timer): (u8, u8),
        may_delay_acks: bool,
        remote: Option<Remote>,
    ) -> Result<Self, Status> {
        let terms = (responder_resources, rnr_timer);
        let responder = Responder::new(expected, terms, may_delay_acks, remote.as_ref())?;
        let signals = remote.map(Signals::new).map(heap::own).transpose()?;
        Ok(Self { path, responder, requester: None, requests_first: false, signals })
    }

    /// Ready to send.
    pub fn start_sending(&mut self, first: Psn, terms: Terms) -> Result<(), Status> {
        let budget = self.signals.as_ref().map(|signals| &signals.own.budget);
        self.requester = Some(Requester::new(first, terms, budget)?);
        Ok(())
    }

    pub fn set_responding(&mut self, responder_resources: u8, rnr_timer: u8) {
        self.responder.configure(responder_resources, rnr_timer);
    }

    /// Whether some send has begun and not completed.
    pub fn is_sending(&self) -> bool {
        self.requester.as_ref().is_some_and(Requester::is_busy)
    }

    /// The sequence numbers that come next from the peer and from us.
    pub fn sequence_numbers(&self) -> (Psn, Option<Psn>) {
        (self.responder.expected(), self.requester.as_ref().map(Requester::next_new))
    }

    #[inline(always)]
    pub fn handle_packet(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), Failed> {
        if !packet.headers.opcode.is_response() {
            return self.responder.handle_request(now, packet, self.path.mtu, queues);
        }
        let is_signal = match packet.headers.opcode.operation {
            Operation::CongestionNotice | Operation::SelectiveAcknowledge => true,
            Operation::Acknowledge => signals::is_greeting(&packet.headers, || self.past()),
            _ => false,
        };
        match &mut self.requester {
            _ if is_signal => self.handle_signal(now, packet, queues),
            Some(requester) => requester.handle_response(now, packet, self.path.mtu, queues),
            None => Ok(()),
        }
    }

    fn past(&self) -> Option<Psn> {
        self.requester.as_ref().map(Requester::last_acknowledged)
    }

    #[inline(never)]
    fn handle_signal(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<(), Failed> {
        let Some(signals) = self.signals.as_deref_mut() else { return Ok(()) };
        match packet.headers.opcode.operation {
            Operation::CongestionNotice => {
                queues.count(Counter::CongestionNoticesReceived);
                self.requester.iter_mut().for_each(Requester::note_congestion);
            }
            Operation::SelectiveAcknowledge => {
                let Some(ack) = SelectiveAck::parse(packet.payload) else { return Ok(()) };
                signals.peer = Some(ack.reception);
                if !self.responder.is_selective() {
                    self.responder.become_selective(&signals.own);
                }
                if let Some(requester) = &mut self.requester {
                    let ack = (packet.headers.psn, &ack);
                    return requester.handle_selective_ack(now, ack, self.path.mtu, queues);
                }
            }
            _ => self.responder.become_selective(&signals.own),
        }
        Ok(())
    }

    /// The packet has arrived with an ECN mark.
    #[cold]
    pub fn handle_mark(&mut self, now: Instant, opcode: Opcode, queues: &mut impl WorkQueues) {
        let is_response = opcode.operation == Operation::ReadResponse;
        let carries_data = is_response || !opcode.is_response();
        if let Some(signals) = self.signals.as_deref_mut().filter(|_| carries_data) {
            queues.count(Counter::MarksReceived);
            signals.note_mark(now);
            // It is our requests that pace the responses.
            self.requester.iter_mut().filter(|_| is_response).for_each(Requester::note_congestion);
        }
    }

    /// What the peer can take, if it is WinVerbs on another machine and has said so.
    #[inline]
    pub fn peer_reception(&self) -> Option<Reception> {
        self.signals.as_ref()?.peer
    }

    /// Sends another machine a packet that it answers if it still has the connection.
    pub fn probe_peer(&mut self) {
        self.signals.iter_mut().for_each(|signals| signals.owe_probe());
    }

    /// The sequence number that comes next from the peer.
    #[inline(always)]
    pub fn expected(&self) -> Psn {
        self.responder.expected()
    }

    /// Takes the peer's word that it has all packets before `expected`.
    pub fn handle_receipt(
        &mut self,
        now: Instant,
        expected: Psn,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) {
        self.requester.iter_mut().for_each(|sending| sending.handle_receipt(now, expected, queues));
    }

    /// May be called at any time. Tells whether the peer has been silent for too long.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        peer: PeerState,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
    ) -> Result<bool, Failed> {
        let mtu = self.path.mtu;
        self.responder.handle_timeout(now, mtu, queues)?;
        self.requester.as_mut().map_or(Ok(false), |it| it.handle_timeout(now, (peer, mtu), queues))
    }

    /// [`note_sent`](Self::note_sent) must follow.
    #[inline(always)]
    pub fn poll_transmit(
        &mut self,
        allowance: Allowance,
        queues: &mut impl WorkQueues<Ticket = Ticket>,
        batch: &mut Batch<'_>,
    ) -> Result<Pause, Failed> {
        let Self { path, responder, requester, requests_first, .. } = self;
        let (mut pause, has_backlog) = (Pause::Idle, responder.has_backlog());
        if has_backlog {
            *requests_first = !*requests_first;
            pause = responder.poll_overdue_ack(path, batch);
            if !*requests_first {
                pause = pause.max(responder.poll_answers(path, queues, batch)?);
            }
        }
        if let Some(requester) = requester {
            pause = pause.max(requester.poll_transmit(path, allowance, queues, batch)?);
            if requester.has_just_sent() {
                responder.hurry();
            }
        }
        if has_backlog && *requests_first {
            pause = pause.max(responder.poll_answers(path, queues, batch)?);
        }
        pause = pause.max(responder.poll_ack(path, batch));
        Ok(if self.signals.is_some() { pause.max(self.poll_signals(batch)) } else { pause })
    }

    #[inline(never)]
    fn poll_signals(&mut self, batch: &mut Batch<'_>) -> Pause {
        let past = self.past();
        let Some(signals) = self.signals.as_deref_mut() else { return Pause::Idle };
        let pause = signals.poll_transmit(&self.path, past, batch);
        match &self.requester {
            Some(it) if signals.wants_to_greet(it.frontier(), it.unacknowledged()) => {
                let ack = self.responder.ack(&self.path, Syndrome::Ack);
                pause.max(signals.greet(ack, it.frontier(), batch))
            }
            _ => pause,
        }
    }

    /// Starts the timers for what was polled. It is a call of its own so that no packet waits for the clock.
    #[inline(always)]
    pub fn note_sent(&mut self, clock: impl FnOnce() -> Instant) {
        if let Some(requester) = self.requester.as_mut().filter(|it| it.has_just_sent()) {
            let now = clock();
            requester.start_timers(now);
            self.responder.note_own_request(now);
        }
    }

    /// Nothing can leave before new work, a packet or a [timeout](Self::handle_timeout) comes.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.responder.is_quiet()
            && self.requester.as_ref().is_none_or(Requester::has_sent_all)
            && self.signals.as_deref().is_none_or(Signals::is_quiet)
    }

    /// What counts against the window, in the link's bytes.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.requester.as_ref().map_or(0, Requester::in_flight)
    }

    #[inline]
    pub fn take_feedback(&mut self) -> Feedback {
        self.requester.as_mut().map(Requester::take_feedback).unwrap_or_default()
    }

    #[inline(always)]
    pub fn deadline(&self) -> Instant {
        let retry = self.requester.as_ref().map_or(Instant::NEVER, Requester::deadline);
        retry.min(self.responder.deadline())
    }

    /// Enters the error state, and flushes the sends that were taken. Responses that are owed
    /// can still be polled.
    pub fn halt(&mut self, queues: &mut impl WorkQueues<Ticket = Ticket>) {
        if let Some(requester) = self.requester.take() {
            requester.flush(queues);
        }
        self.responder.drop_early();
        self.hurry_ack();
    }

    /// An ACK that waits for a reply to travel with becomes due now.
    pub fn hurry_ack(&mut self) {
        self.responder.hurry();
    }

    /// Gives up on unfinished responses, and returns the acknowledgement that must leave before
    /// the connection ends. With `repeat` it is given even if it was polled before.
    pub fn final_ack(&mut self, repeat: bool) -> Option<Headers> {
        self.responder.final_ack(&self.path, repeat)
    }
}
