use std::net::SocketAddr;
use std::time::Duration;

use winverbs_abi::{
    Access, RdsBind, RdsCancelSent, RdsConfigure, RdsQuery, RdsRange, RdsReady, RdsReceive,
    RdsSend, RdsWait, Status, limits,
};
use winverbs_locks::Mutex;

use super::readable::Readable;
use super::staging::{Staging, range_in, range_of};
use super::{Event, MAX_BYTES, Message, Options, Registration};
use crate::host::pages::sized;
use crate::host::pending::{Deadline, timed_out};
use crate::host::session::Object;
use crate::{Error, Pending, ProtectionDomain, Provider, Region, Result, Slice};

const SEND: &str = "send an RDS message";
const RECEIVE: &str = "receive from an RDS socket";

/// A bound RDS socket. Any number of threads may use it at once.
///
/// Dropping it cancels what is not acknowledged yet, so [`flush`](Self::flush) it first if that
/// matters.
pub struct Socket {
    object: Object,
    pub(super) readable: Readable,
    address: SocketAddr,
    outgoing: Mutex<Staging>,
    incoming: Mutex<Staging>,
    provider: Provider,
    pd: Mutex<Option<ProtectionDomain>>,
}

/// What a socket holds at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Of its [send buffer](Options::send_buffer).
    pub send_bytes: usize,
    /// Of its [receive buffer](Options::receive_buffer), which this can exceed.
    pub receive_bytes: usize,
    /// How often a connection has been made for its address, for the first time or again.
    pub connects: u64,
}

impl Socket {
    /// Binds to one local address, with the default options. Port 0 picks a free one; RDS has ports
    /// of its own. On the embedded host an address belongs to the first process that binds there.
    pub fn bind(provider: &Provider, address: SocketAddr) -> Result<Self> {
        Self::bind_with(provider, address, &Options::new())
    }

    /// Like [`bind`](Self::bind).
    pub fn bind_with(provider: &Provider, address: SocketAddr, options: &Options) -> Result<Self> {
        let (session, readable) = (&provider.session, Readable::new("bind an RDS socket")?);
        let bound = session
            .issue(RdsBind { address: address.into(), options: options.0 })
            .map_err(|why| Error::driver(format!("bind an RDS socket to {address}"), why))?;
        Ok(Self {
            object: session.own(bound.handle),
            readable,
            address: bound.address.into(),
            outgoing: Mutex::default(),
            incoming: Mutex::default(),
            provider: provider.clone(),
            pd: Mutex::default(),
        })
    }

    /// Where it is bound.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Replaces all options. What has been sent keeps those that it was sent with.
    pub fn configure(&self, options: &Options) -> Result<()> {
        let configure = RdsConfigure { socket: self.object.handle, options: options.0 };
        self.object.session.call("configure an RDS socket", configure).map(drop)
    }

    /// Asks the driver.
    pub fn usage(&self) -> Result<Usage> {
        let query = RdsQuery { socket: self.object.handle };
        let info = self.object.session.call("query an RDS socket", query)?;
        let (send_bytes, receive_bytes) = (info.send_bytes as usize, info.receive_bytes as usize);
        Ok(Usage { send_bytes, receive_bytes, connects: info.connects })
    }

    /// [Sends](Self::send) a plain message. Port 0 of a peer answers with an empty one.
    pub fn send_to(&self, payload: &[u8], peer: SocketAddr, timeout: Duration) -> Result<()> {
        self.send(&Message::new(payload), peer, timeout)
    }

    /// Queues a message, waiting while the send buffer is full or the peer's port is congested.
    ///
    /// A peer that does not answer is tried for ever, and one whose port is not bound discards the
    /// message. Neither is an error.
    pub fn send(&self, message: &Message<'_>, peer: SocketAddr, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        loop {
            let Err(refusal) = self.offer(message, peer, deadline)? else { return Ok(()) };
            if deadline.has_passed() {
                let cause = format!("timed out; {refusal}");
                return Err(Error::new(crate::ErrorKind::TimedOut, SEND, cause));
            }
            sleep(self.start_sendable(peer)?, deadline)?;
        }
    }

    /// Like [`send`](Self::send), but fails at once with [`QueueFull`](crate::ErrorKind::QueueFull)
    /// or [`Congested`](crate::ErrorKind::Congested).
    pub fn try_send(&self, message: &Message<'_>, peer: SocketAddr) -> Result<()> {
        let offered = self.offer(message, peer, Deadline::after(Duration::ZERO))?;
        offered.map_err(|refusal| Error::driver(SEND, refusal))
    }

    /// Waits for the next event. As much of a message as fits goes into `buffer`.
    pub fn receive(&self, buffer: &mut [u8], timeout: Duration) -> Result<Event> {
        self.next_event(buffer, false, timeout)
    }

    /// Like [`receive`](Self::receive), but leaves the event to be received.
    pub fn peek(&self, buffer: &mut [u8], timeout: Duration) -> Result<Event> {
        self.next_event(buffer, true, timeout)
    }

    /// Like [`receive`](Self::receive), but never waits.
    pub fn try_receive(&self, buffer: &mut [u8]) -> Result<Option<Event>> {
        self.poll(buffer, false, Deadline::after(Duration::ZERO))
    }

    /// Waits until everything that was sent is acknowledged, dropped or cancelled.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        self.start_flush()?.wait(timeout)
    }

    /// The overlapped form of [`flush`](Self::flush).
    pub fn start_flush(&self) -> Result<Pending<()>> {
        self.start_wait("flush an RDS socket", RdsReady::Flushed, self.address)
    }

    /// Completes when [`try_receive`](Self::try_receive) is worth calling, at once if it is.
    pub fn start_receivable(&self) -> Result<Pending<()>> {
        self.start_wait(RECEIVE, RdsReady::Receive, self.address)
    }

    /// Completes when [`try_send`](Self::try_send) to this peer is worth calling, at once if it is.
    pub fn start_sendable(&self, peer: SocketAddr) -> Result<Pending<()>> {
        self.start_wait(SEND, RdsReady::Send, peer)
    }

    /// Drops the unacknowledged messages to one address and port, some of which may have arrived.
    /// On return their transfers touch their memory no more. It is the way out from a dead peer.
    pub fn cancel_sent_to(&self, peer: SocketAddr) -> Result<()> {
        let cancel = RdsCancelSent { socket: self.object.handle, peer: peer.into() };
        self.object.session.call("cancel RDS messages", cancel).map(drop)
    }

    /// Zeroed memory to register or to transfer. Any region of the same provider serves as well.
    pub fn create_region(&self, length: usize) -> Result<Region> {
        let mut slot = self.pd.lock();
        let pd = match slot.take() {
            Some(pd) => pd,
            None => {
                let missing = || Error::driver("create a region", Status::NO_SUCH_DEVICE);
                self.provider.devices()?.first().ok_or_else(missing)?.create_pd()?
            }
        };
        slot.insert(pd).create_region(length, Access::LOCAL_WRITE)
    }

    /// Lends memory to peers, with `REMOTE_READ`, `REMOTE_WRITE` or both.
    pub fn register(&self, memory: Slice, access: Access) -> Result<Registration> {
        Registration::new(&self.object, memory, access, false)
    }

    /// Like [`register`](Self::register), but the cookie ends when this socket gets the message that
    /// follows a transfer on it.
    pub fn register_once(&self, memory: Slice, access: Access) -> Result<Registration> {
        Registration::new(&self.object, memory, access, true)
    }

    /// Tries for as long as spinning pays. The inner error is a reason to wait.
    fn offer(
        &self,
        message: &Message<'_>,
        peer: SocketAddr,
        deadline: Deadline,
    ) -> Result<Result<(), Status>> {
        let mut staging = self.outgoing.lock();
        let send = RdsSend { peer: peer.into(), ..self.stage(&mut staging, message)? };
        let attempt = || match self.object.session.issue(send).map_err(|failure| failure.status) {
            Err(wait @ (Status::RDS_SEND_BUFFER_FULL | Status::RDS_PORT_CONGESTED)) => {
                Ok(Err(wait))
            }
            result => result.map(|_| Ok(())).map_err(|status| Error::driver(SEND, status)),
        };
        self.spin(deadline, attempt, |outcome| outcome.is_ok())
    }

    /// The list of a transfer's pieces follows the payload.
    fn stage(&self, staging: &mut Staging, message: &Message<'_>) -> Result<RdsSend> {
        let (session, length) = (&self.object.session, message.payload.len());
        let pieces = message.transfer.map_or(&[][..], |transfer| transfer.pieces);
        Error::check_limit(SEND, "its length", length, MAX_BYTES)?;
        Error::check_limit(SEND, "its count of pieces", pieces.len(), limits::RDS_PIECES)?;
        let list_bytes = pieces.len() * size_of::<RdsRange>();
        let pages = staging.with_room(session, SEND, length + list_bytes)?;
        sized(pages.span().copy_in(0, message.payload));
        for (index, piece) in pieces.iter().enumerate() {
            let place = length + index * size_of::<RdsRange>();
            sized(pages.span().write(place, &range_of(piece, session, SEND)?));
        }
        let mut send = RdsSend {
            socket: self.object.handle,
            payload: range_in(pages, 0, length),
            cookie: message.cookie.map_or(0, |cookie| cookie.0),
            ..RdsSend::default()
        };
        if let Some(transfer) = &message.transfer {
            (send.pieces, send.flags) =
                (range_in(pages, length, list_bytes), transfer.flags.bits());
            (send.remote_cookie, send.remote_offset) = (transfer.cookie.0, transfer.offset);
            send.token = transfer.token;
        }
        Ok(send)
    }

    fn next_event(&self, buffer: &mut [u8], peek: bool, timeout: Duration) -> Result<Event> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(event) = self.poll(buffer, peek, deadline)? {
                return Ok(event);
            }
            if deadline.has_passed() {
                return Err(timed_out(RECEIVE, timeout));
            }
            sleep(self.start_receivable()?, deadline)?;
        }
    }

    fn poll(&self, buffer: &mut [u8], peek: bool, deadline: Deadline) -> Result<Option<Event>> {
        let (Object { session, handle }, capacity) = (&self.object, buffer.len().min(MAX_BYTES));
        let mut staging = self.incoming.lock();
        let pages = staging.with_room(session, RECEIVE, capacity)?;
        let receive = RdsReceive {
            socket: *handle,
            buffer: range_in(pages, 0, capacity),
            peek: peek.into(),
            ..RdsReceive::default()
        };
        let event = self.spin(deadline, || session.call(RECEIVE, receive), |got| got.kind != 0)?;
        sized(pages.span().copy_out(0, &mut buffer[..capacity.min(event.length as usize)]));
        drop(staging);
        if event.has_more == 0 {
            self.readable.note_empty(self);
        }
        Ok(Event::from_abi(&event))
    }

    /// Lends the thread to the driver between attempts, at least once, and returns the last result.
    fn spin<T>(
        &self,
        deadline: Deadline,
        attempt: impl Fn() -> Result<T>,
        is_final: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let mut last = attempt()?;
        if !is_final(&last) {
            // Who watches the signal sleeps on it next, and does not say so.
            let will_poll_again = !self.readable.is_watched();
            let failure = Deadline::after(deadline.remaining()).spin(|| {
                self.object.session.host.progress(will_poll_again);
                let outcome = attempt().map(|result| last = result);
                (outcome.is_err() || is_final(&last)).then_some(outcome)
            });
            failure.transpose()?;
        }
        Ok(last)
    }

    fn start_wait(
        &self,
        action: &'static str,
        until: RdsReady,
        peer: SocketAddr,
    ) -> Result<Pending<()>> {
        let Object { session, handle } = &self.object;
        let wait =
            RdsWait { socket: *handle, peer: peer.into(), until: until as u8, ..<_>::default() };
        Pending::start(session, action, wait, |done| done.map(drop))
    }
}

fn sleep(wait: Pending<()>, deadline: Deadline) -> Result<()> {
    wait.sleep(deadline);
    if wait.is_complete() { wait.wait(Duration::ZERO) } else { Ok(()) }
}

debug_as!(Socket, |it| "Socket({})", it.address);
