//! A connection whose every wait ends on Ctrl-C, and when the peer leaves or dies.

mod setup;
mod spin;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use winverbs::{
    Completion, ErrorKind, LinkKind, Memory, Pending, ProtectionDomain, Provider, ReceiveWork,
    RemoteMemory, SendWork, WorkStatus,
};

use crate::failure::{Failure, Kind, Result};
use crate::interrupt::{self, TICK};
pub(crate) use setup::{ANSWER_TIME, Queues, dial};
pub(crate) use spin::{Spinner, note_processors};

/// The most that a queue pair made here takes inline.
pub(crate) const INLINE_BYTES: usize = 80;

/// Failed work shows a crashed machine much sooner than the driver's own probes do, so a side that waits
/// writes nothing to it this often.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(300);
const KEEP_ALIVE_ID: u64 = u64::MAX;
/// Lets a lost disconnect request or reply be sent again.
const DISCONNECT_TIME: Duration = Duration::from_millis(500);

pub(crate) struct Link {
    queues: Queues,
    peer: SocketAddr,
    disconnect: Pending<()>,
    /// Flushed work has shown the disconnect, which it does a moment before that ends.
    was_flushed_by_peer: bool,
    /// Polled while the caller was waiting for something else.
    backlog: VecDeque<Completion>,
    /// `None` while one is in flight.
    next_keep_alive: Option<Instant>,
}

fn is_disconnect(completion: &Completion) -> bool {
    completion.result().is_err_and(|error| error.is_disconnect())
}

impl Link {
    fn new(queues: Queues) -> Result<Self> {
        Ok(Self {
            peer: queues.endpoint.peer_address()?,
            disconnect: queues.endpoint.start_wait_for_disconnect()?,
            was_flushed_by_peer: false,
            queues,
            backlog: VecDeque::new(),
            next_keep_alive: Some(Instant::now() + KEEP_ALIVE_INTERVAL),
        })
    }

    pub(crate) fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// What carries its packets.
    pub(crate) fn kind(&self, provider: &Provider) -> Result<LinkKind> {
        let mut all = provider.processes()?.into_iter();
        let own = all.find(|process| process.id == Some(std::process::id()));
        let mut qps = own.into_iter().flat_map(|process| process.queue_pairs);
        let path = qps.find(|qp| qp.number == self.queues.qp.number()).and_then(|qp| qp.path);
        path.map(|path| path.link)
            .ok_or_else(|| Failure::new(Kind::PeerLost, "the connection has ended"))
    }

    pub(crate) fn pd(&self) -> &ProtectionDomain {
        self.queues.pd()
    }

    /// The peer has disconnected, or another process has told us of its death.
    pub(crate) fn has_peer_left(&self) -> bool {
        self.was_flushed_by_peer || self.disconnect.is_complete()
    }

    /// Waits for room if it must.
    #[inline]
    pub(crate) fn post(&mut self, mut work: SendWork<'_>) -> Result<()> {
        loop {
            match self.queues.qp.post_send(work) {
                Ok(()) => return Ok(()),
                Err(full) if full.error().kind() == ErrorKind::QueueFull => work = full.into_work(),
                Err(refused) => return Err(refused.into()),
            }
            let completion = self.sleep(TICK)?;
            self.backlog.extend(completion);
        }
    }

    #[inline]
    pub(crate) fn post_receive<'a>(&self, into: impl Into<Memory<'a>>) -> Result<()> {
        Ok(self.queues.qp.post_receive(ReceiveWork::new(into))?)
    }

    /// Sleeps until some work has succeeded.
    pub(crate) fn wait(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait_until(Instant::now() + TICK)? {
                return Ok(completion);
            }
        }
    }

    pub(crate) fn wait_until(&mut self, deadline: Instant) -> Result<Option<Completion>> {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let completion = match self.backlog.pop_front() {
                None => self.sleep(left.min(TICK))?,
                completion => completion,
            };
            if completion.is_some() || left.is_zero() {
                return Ok(completion);
            }
        }
    }

    /// For a connection that nobody waits on: fails if it has ended.
    pub(crate) fn check(&mut self) -> Result<()> {
        let completion = self.sleep(Duration::ZERO)?;
        self.backlog.extend(completion);
        Ok(())
    }

    /// Waits for the peer to acknowledge the work with this id, even after Ctrl-C. The outcome is
    /// settled by now, and the peer may have exited with its last ACK lost, so nothing is an error.
    pub(crate) fn linger(&mut self, id: u64, limit: Duration) {
        let (start, mut polled) = (Instant::now(), [Completion::default()]);
        while start.elapsed() < limit && !self.has_peer_left() {
            match self.queues.cq.wait(&mut polled, TICK) {
                Ok(_) if polled[0].id() == id || polled[0].result().is_err() => return,
                Err(error) if error.kind() != ErrorKind::TimedOut => return,
                _ => {}
            }
        }
    }

    /// Disconnects. As with [`linger`](Self::linger), nothing is an error.
    pub(crate) fn close(self) {
        let _ = self.queues.endpoint.disconnect(&self.queues.qp, DISCONNECT_TIME);
    }

    fn sleep(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        interrupt::check()?;
        // Read first, so that whatever the peer sent before it left is seen before that is.
        let has_peer_left = self.has_peer_left();
        let timeout = if has_peer_left { Duration::ZERO } else { timeout };
        let mut polled = [Completion::default()];
        match self.queues.cq.wait(&mut polled, timeout) {
            Ok(_) => self.sift(polled),
            Err(error) if error.kind() != ErrorKind::TimedOut => Err(error.into()),
            Err(_) if has_peer_left => Err(self.lost("the peer closed it")),
            Err(_) => self.keep_alive().map(|()| None),
        }
    }

    /// For work on any connection to this peer.
    #[inline]
    pub(crate) fn check_status(&self, done: &Completion) -> Result<()> {
        if done.status() == WorkStatus::Success { Ok(()) } else { Err(self.failure_of(done)) }
    }

    /// Turns failed work into an error, and hides keep-alives.
    #[inline]
    fn sift(&mut self, [completion]: [Completion; 1]) -> Result<Option<Completion>> {
        if let Err(failure) = self.check_status(&completion) {
            self.was_flushed_by_peer |= is_disconnect(&completion);
            return Err(failure);
        }
        if completion.id() == KEEP_ALIVE_ID {
            self.next_keep_alive = Some(Instant::now() + KEEP_ALIVE_INTERVAL);
            return Ok(None);
        }
        Ok(Some(completion))
    }

    fn keep_alive(&mut self) -> Result<()> {
        if self.next_keep_alive.is_some_and(|due| due <= Instant::now()) {
            let nothing = SendWork::write(Memory::default(), RemoteMemory::default());
            match self.queues.qp.post_send(nothing.id(KEEP_ALIVE_ID)) {
                Ok(()) => self.next_keep_alive = None,
                // The work that fills the queue does as well.
                Err(full) if full.error().kind() == ErrorKind::QueueFull => {}
                Err(refused) => return Err(refused.into()),
            }
        }
        Ok(())
    }

    #[cold]
    fn failure_of(&self, failed: &Completion) -> Failure {
        let mut status = failed.status();

        // The other queue's flushed work may come before the cause.
        let mut polled = [Completion::default()];
        while status == WorkStatus::Flushed
            && self.queues.cq.poll(&mut polled).is_ok_and(|count| count > 0)
        {
            status = polled[0].status();
        }
        match status {
            WorkStatus::LocalLength => Failure::protocol("sent a message that is too long"),
            _ if is_disconnect(failed) || self.has_peer_left() => self.lost("the peer closed it"),
            WorkStatus::RetryExceeded => self
                .lost("the peer stopped answering")
                .hint("its process has died, or the network between has failed"),
            WorkStatus::Flushed | WorkStatus::Success => {
                self.lost("the peer made an invalid request, or the interface has gone")
            }
            status => self.lost(&status.to_string()),
        }
    }

    fn lost(&self, cause: &str) -> Failure {
        Failure::new(Kind::PeerLost, format!("lost the connection to {}: {cause}", self.peer))
    }
}
