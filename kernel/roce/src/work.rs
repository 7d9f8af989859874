//! Work, as every transport takes it from its queue pair and gives it back.

use winverbs_abi::ring::{SendFlags, SendOpcode, WorkStatus};
use winverbs_abi::{Access, Counter, QpEvents, Span};

use crate::wire::{Atomic, Headers, Opcode, Operation, Position, Reth, Trailer, Transport};
use crate::{Mtu, Psn};

/// What the transport needs from its queue pair. Every access checks its key again.
pub trait WorkQueues {
    /// What the queue pair wants back with each send.
    type Ticket;

    /// The most sends that are taken and not completed, however many its owner claims to post.
    fn send_depth(&self) -> usize;

    /// No send is posted, and the next post will have the transport polled. False is always safe.
    fn has_nothing_to_send(&self) -> bool;

    /// A ring or a completion queue has failed, so the queue pair must.
    fn is_broken(&self) -> bool;

    fn next_send(&mut self) -> Option<SendWork<Self::Ticket>>;

    fn gather(&mut self, work: &Self::Ticket, offset: u32, into: Span<'_>) -> WorkResult;

    /// Places the response to a read or an atomic.
    fn scatter(&mut self, work: &Self::Ticket, offset: u32, from: Span<'_>) -> WorkResult;

    fn complete_send(&mut self, work: &SendWork<Self::Ticket>, status: WorkStatus);

    /// Does [local](SendOpcode::is_local) work.
    fn work_locally(&mut self, work: &SendWork<Self::Ticket>) -> WorkResult;

    /// Takes the next posted receive, if there is one, for the calls below. One that was taken and
    /// not completed is used again.
    fn begin_receive(&mut self) -> bool;

    fn place_receive(&mut self, offset: u32, from: Span<'_>) -> WorkResult;

    fn complete_receive(&mut self, outcome: Result<Received, WorkStatus>);

    /// Whether the queue pair lets its peer use this right at all.
    fn allows(&self, right: Access) -> bool;

    fn check_remote(&mut self, range: Reth, right: Access) -> WorkResult;

    fn write_remote(&mut self, address: u64, key: u32, from: Span<'_>) -> WorkResult;

    fn read_remote(&mut self, address: u64, key: u32, into: Span<'_>) -> WorkResult;

    /// Changes a word in one step, and returns what it held.
    fn update_remote(
        &mut self,
        address: u64,
        key: u32,
        update: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, WorkStatus>;

    fn invalidate_remote(&mut self, key: u32) -> WorkResult;

    fn count(&mut self, counter: Counter);

    fn report(&mut self, event: QpEvents);
}

pub type WorkResult = Result<(), WorkStatus>;

pub struct SendWork<Ticket> {
    pub ticket: Ticket,
    pub opcode: SendOpcode,
    pub flags: SendFlags,
    pub length: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    pub immediate: u32,
    pub compare: u64,
    pub swap_or_add: u64,
    /// Why the work cannot be done. It fails in its turn, after those before it have completed.
    pub fault: Option<WorkStatus>,
}

impl<Ticket> SendWork<Ticket> {
    /// Where a packet with `length` bytes at `offset` stands in the message.
    #[inline]
    pub(crate) fn position(&self, (offset, length): (u32, u32)) -> Position {
        let fetches = self.opcode.fetches();
        Position::new(fetches || offset == 0, fetches || offset + length == self.length)
    }

    /// The headers of one packet, whose `length` bytes lie at `offset` in the message. `opcode` is
    /// the work's own, which a caller may know as a constant.
    #[inline(always)]
    pub(crate) fn headers(
        &self,
        (transport, path): (Transport, &Path),
        psn: Psn,
        (opcode, position): (SendOpcode, Position),
        (offset, length): (u32, u32),
    ) -> Headers {
        let (operation, trailer) = match opcode {
            SendOpcode::SendImmediate => (Operation::Send, Trailer::Immediate),
            SendOpcode::SendInvalidate => (Operation::Send, Trailer::Invalidate),
            SendOpcode::Write => (Operation::Write, Trailer::None),
            SendOpcode::WriteImmediate => (Operation::Write, Trailer::Immediate),
            SendOpcode::Read => (Operation::ReadRequest, Trailer::None),
            SendOpcode::CompareSwap => (Operation::CompareSwap, Trailer::None),
            SendOpcode::FetchAdd => (Operation::FetchAdd, Trailer::None),
            _ => (Operation::Send, Trailer::None),
        };
        let fetches = opcode.fetches();
        let mut headers = path.headers(Opcode { transport, operation, position, trailer }, psn);
        let takes_receive = operation == Operation::Send || trailer == Trailer::Immediate;
        headers.solicited =
            takes_receive && position.is_last() && self.flags.contains(SendFlags::SOLICITED);
        let (address, key) = (self.remote_address.wrapping_add(offset.into()), self.remote_key);
        headers.reth = Reth { address, key, length: if fetches { length } else { self.length } };
        headers.atomic =
            Atomic { address, key, swap_or_add: self.swap_or_add, compare: self.compare };
        headers.trailer = self.immediate;
        headers
    }
}

pub struct Received {
    pub length: u32,
    /// What `word` is.
    pub trailer: Trailer,
    /// The immediate data, or the key that was invalidated, or 0.
    pub word: u32,
    /// The sender of a datagram.
    pub source_qp: Option<u32>,
    pub solicited: bool,
    /// The message was an RDMA write, so the receive's own buffer is untouched.
    pub by_write: bool,
}

/// The queue pair must go to the error state. The work at fault has been completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failed;

/// What every packet to the peer has in common.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub peer_qp: u32,
    pub pkey: u16,
    pub mtu: Mtu,
}

impl Path {
    #[inline(always)]
    pub(crate) fn headers(&self, opcode: Opcode, psn: Psn) -> Headers {
        Headers::new(opcode, self.pkey, self.peer_qp, psn)
    }
}

/// Why a transport's `poll_transmit` stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pause {
    /// Nothing more can leave until new work, a packet or a deadline comes.
    Idle,
    WindowClosed,
    BatchFull,
}
