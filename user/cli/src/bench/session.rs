//! How the two ends of a benchmark agree on it, and set it up.

use std::fmt;
use std::time::Duration;

use core_affinity::CoreId;
use winverbs::{
    Access, Completion, LinkKind, Provider, ReceiveWork, Region, RemoteMemory, SendWork,
};

use super::rate::{self, Spread};
use super::{bandwidth, connect, latency};
use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::greeting::{Fields, Service};
use crate::link::{self, INLINE_BYTES, Link, Queues};
use crate::pattern;
use crate::server::{self, Request};

pub(super) const MOST_BYTES: usize = 64 << 20;
pub(super) const MOST_IN_FLIGHT: usize = 1024;
/// Beyond the work in flight: unsignalled work, and receives that are not posted again yet.
const SPARE_DEPTH: usize = 127;
const SERVER_SEED: u64 = 1;
const CLIENT_SEED: u64 = 2;
const TIMED_SEED: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Operation {
    Send,
    Write,
    Read,
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Send => "send",
            Self::Write => "write",
            Self::Read => "read",
        })
    }
}

/// The server's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The peer's reads and writes need nothing of it.
    Idle = 1,
    TakeSends = 2,
    AnswerSends = 3,
    AnswerWrites = 4,
    AnswerWritesUnsignalled = 5,
    TakeConnections = 6,
    TakeLists = 7,
}

impl Role {
    fn from_code(code: u8) -> Result<Self> {
        use Role::*;
        let all = [
            Idle,
            TakeSends,
            AnswerSends,
            AnswerWrites,
            AnswerWritesUnsignalled,
            TakeConnections,
            TakeLists,
        ];
        let role = all.into_iter().find(|role| *role as u8 == code);
        role.ok_or_else(|| Failure::protocol("asked for an unknown benchmark"))
    }
}

/// What every measurement is given.
pub(crate) struct Run<'a> {
    pub(crate) provider: &'a Provider,
    pub(crate) peer: &'a Address,
    pub(crate) duration: Duration,
    pub(crate) processor: Option<usize>,
}

/// One end's memory: a message lands in the first half, and leaves from the second.
pub(super) struct Mailboxes {
    pub(super) region: Region,
    pub(super) size: usize,
    /// The other end's.
    pub(super) remote: RemoteMemory,
}

impl Mailboxes {
    fn new(queues: &Queues, size: usize, seed: u64, receives: usize) -> Result<Self> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let region = queues.pd().create_region_at(0, 2 * size, access)?;
        region.write(size, &pattern::bytes(seed, size))?;
        for _ in 0..receives {
            queues.qp.post_receive(ReceiveWork::new(region.slice(0, size)?))?;
        }
        Ok(Self { region, size, remote: RemoteMemory::default() })
    }

    #[inline]
    pub(super) fn inbox(&self) -> Result<winverbs::Slice> {
        Ok(self.region.slice(0, self.size)?)
    }

    #[inline]
    pub(super) fn outbox(&self) -> Result<winverbs::Slice> {
        Ok(self.region.slice(self.size, self.size)?)
    }

    /// Work that takes one end's outbox to the other's inbox.
    #[inline]
    pub(super) fn work(&self, operation: Operation) -> Result<SendWork<'static>> {
        Ok(match operation {
            Operation::Send => SendWork::send(self.outbox()?),
            Operation::Write => SendWork::write(self.outbox()?, self.remote),
            Operation::Read => SendWork::read(self.inbox()?, self.remote.offset(self.size)),
        })
    }

    pub(super) fn servers_message(&self) -> Vec<u8> {
        pattern::bytes(SERVER_SEED, self.size)
    }

    /// What is in the outbox, if it is short enough to go inline.
    pub(super) fn inline_copy(&self) -> Result<Option<Vec<u8>>> {
        let mut copy = (self.size <= INLINE_BYTES).then(|| vec![0; self.size]);
        copy.iter_mut().try_for_each(|copy| self.region.read(self.size, copy))?;
        Ok(copy)
    }

    /// Sets and returns new bytes to send, so that what the warm-up left cannot pass a check.
    pub(super) fn renew(&self) -> Result<Vec<u8>> {
        let message = pattern::bytes(TIMED_SEED, self.size);
        self.region.write(0, &vec![0; self.size])?;
        self.region.write(self.size, &message)?;
        Ok(message)
    }

    /// For a receive into the inbox.
    #[inline]
    pub(super) fn check_whole(&self, received: &Completion) -> Result<()> {
        if received.result()? != self.size {
            return Err(Failure::protocol("sent a message that is cut short"));
        }
        Ok(())
    }

    /// Reads the other end's inbox, and compares it with what was sent.
    pub(super) fn check_delivery(&self, link: &mut Link, message: &[u8]) -> Result<()> {
        link.post(SendWork::read(self.inbox()?, self.remote))?;
        link.wait()?;
        pattern::check(&self.region, message)
    }
}

impl Run<'_> {
    /// What carries the packets to the peer. All connections between two processes share it.
    pub(crate) fn link_kind(&self) -> Result<LinkKind> {
        let (link, ..) = self.begin(Role::Idle, 1, 1)?;
        link.kind(self.provider).inspect(|_| link.close())
    }

    pub(super) fn warm_up(&self) -> Duration {
        self.duration / 10
    }

    /// Also returns the port on which the server takes further connections, if its role has any.
    pub(super) fn begin(
        &self,
        role: Role,
        size: usize,
        in_flight: usize,
    ) -> Result<(Link, Mailboxes, u16)> {
        self.begin_with(role, size, in_flight, &[])
    }

    /// For a role that has terms of its own.
    pub(super) fn begin_with(
        &self,
        role: Role,
        size: usize,
        in_flight: usize,
        more_terms: &[u8],
    ) -> Result<(Link, Mailboxes, u16)> {
        let (link, mut boxes, reply) =
            link::dial(self.provider, self.peer, in_flight + SPARE_DEPTH, |queues| {
                let receives = if role == Role::AnswerSends { SPARE_DEPTH } else { 0 };
                let boxes = Mailboxes::new(&queues, size, CLIENT_SEED, receives)?;
                let [size, in_flight] = [size, in_flight].map(|count| (count as u32).to_be_bytes());
                let terms = [
                    &[role as u8][..],
                    &size,
                    &in_flight,
                    &boxes.region.remote().to_bytes(),
                    more_terms,
                ];
                let (link, reply) = queues.connect(Service::Bench, &terms.concat())?;
                Ok((link, boxes, reply))
            })?;
        let mut reply = Fields(&reply);
        boxes.remote = RemoteMemory::from_bytes(reply.take()?);
        pin(self.processor)?;
        Ok((link, boxes, u16::from_be_bytes(reply.take()?)))
    }
}

/// The server's end of any benchmark.
pub(crate) fn serve(
    provider: &Provider,
    request: Request,
    local_only: bool,
    processor: Option<usize>,
) -> Result<()> {
    let (role, size, in_flight, remote, spread) = request.agree(|mut terms| {
        let role = Role::from_code(u8::from_be_bytes(terms.take()?))?;
        let (size, in_flight) =
            (terms.count("size", MOST_BYTES)?, terms.count("depth", MOST_IN_FLIGHT)?);
        let remote = RemoteMemory::from_bytes(terms.take()?);
        let spread = (role == Role::TakeLists).then(|| Spread::from_terms(&mut terms));
        Ok((role, size, in_flight, remote, spread.transpose()?))
    })?;
    let mut address = request.endpoint.local_address()?;
    address.set_port(0);
    let listener = matches!(role, Role::TakeConnections | Role::TakeLists)
        .then(|| server::listen_on(provider, address, local_only));
    let listener = listener.transpose()?;
    let port = listener.as_ref().map_or(0, |listener| listener.local_address().port());

    let depth = in_flight + SPARE_DEPTH;
    let queues = request.into_queues(depth)?;
    let receives = if matches!(role, Role::TakeSends | Role::AnswerSends) { depth } else { 0 };
    let boxes = Mailboxes { remote, ..Mailboxes::new(&queues, size, SERVER_SEED, receives)? };
    let terms = [&boxes.region.remote().to_bytes()[..], &port.to_be_bytes()].concat();
    let link = queues.accept(Service::Bench, &terms)?;
    pin(processor)?;
    match (role, listener, spread) {
        (_, Some(listener), Some(spread)) => rate::serve(link, &boxes, &listener, spread),
        (_, Some(listener), None) => connect::serve(link, &listener, in_flight),
        (Role::Idle, ..) => server::until_client_leaves(link, |link| link.wait().map(drop)),
        (Role::TakeSends, ..) => bandwidth::take_sends(link, &boxes),
        _ => latency::answer(link, boxes, role),
    }
}

pub(super) fn check_processor(processor: Option<usize>) -> Result<()> {
    let usable = core_affinity::get_core_ids().unwrap_or_default();
    match processor {
        Some(id) if !usable.contains(&CoreId { id }) => {
            let usable: Vec<_> = usable.iter().map(|core| core.id.to_string()).collect();
            Err(Failure::new(Kind::Usage, format!("this process cannot run on processor {id}"))
                .hint(format!("choose from {}", usable.join(", "))))
        }
        _ => Ok(()),
    }
}

/// Pins this thread alone, so that the library's own stay free.
pub(super) fn pin(processor: Option<usize>) -> Result<()> {
    link::note_processors();
    match processor {
        Some(id) if !core_affinity::set_for_current(CoreId { id }) => {
            Err(Failure::new(Kind::Other, format!("cannot pin a thread to processor {id}")))
        }
        _ => Ok(()),
    }
}
