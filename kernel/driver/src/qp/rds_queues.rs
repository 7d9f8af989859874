//! The work of a queue pair that is a link of an RDS node. It has no rings and no posted receives:
//! the transport copies straight from and to the protocol, under the node's lock.

use winverbs_abi::ring::{SendFlags, WorkStatus};
use winverbs_abi::{Access, Counter, QpEvents, QpState, Span};
use winverbs_framework::{Platform, Shared};
use winverbs_rds::LinkId;
use winverbs_roce::rc::{Received, SendWork, WorkQueues, WorkResult};
use winverbs_roce::wire::Reth;

use super::segments::{Data, Ticket};
use crate::device::counters::QpCounters;
use crate::queue::rds::RdsQueues;

const REFUSED: WorkStatus = WorkStatus::LocalProtection;

pub(super) struct RdsWork<P: Platform> {
    pub(super) counters: QpCounters,
    pub(super) queues: Shared<RdsQueues<P>>,
    pub(super) link: LinkId,
}

impl<P: Platform> RdsWork<P> {
    /// Whatever work was at fault has been completed by now.
    pub(super) fn configure(&self, state: QpState) {
        if matches!(state, QpState::Error | QpState::Reset) {
            self.queues.state.lock().protocol.handle_link_down(self.link);
        }
    }
}

fn own(ticket: &Ticket) -> Result<winverbs_rds::Ticket, WorkStatus> {
    if let Data::Rds(ticket) = ticket.data { Ok(ticket) } else { Err(WorkStatus::LocalOperation) }
}

/// The protocol is not inlined into the transport, or their frames would add up on the stack.
impl<P: Platform> WorkQueues for RdsWork<P> {
    type Ticket = Ticket;

    #[inline(never)]
    fn next_send(&mut self) -> Option<SendWork<Ticket>> {
        let work = self.queues.state.lock().protocol.poll_work(self.link)?;
        Some(SendWork {
            ticket: Ticket { id: 0, index: 0, data: Data::Rds(work.ticket) },
            opcode: work.opcode,
            // The protocol waits for the end of all its work.
            flags: work.flags | SendFlags::SIGNALLED,
            length: work.length,
            remote_address: work.remote_address,
            remote_key: work.remote_key,
            immediate: 0,
            compare: 0,
            swap_or_add: 0,
            fault: None,
        })
    }

    #[inline(never)]
    fn gather(&mut self, work: &Ticket, offset: u32, into: Span<'_>) -> WorkResult {
        self.queues.state.lock().protocol.gather(self.link, own(work)?, offset, into).ok_or(REFUSED)
    }

    #[inline(never)]
    fn scatter(&mut self, work: &Ticket, offset: u32, from: Span<'_>) -> WorkResult {
        self.queues
            .state
            .lock()
            .protocol
            .scatter(self.link, own(work)?, offset, from)
            .ok_or(REFUSED)
    }

    #[inline(never)]
    fn complete_send(&mut self, work: &SendWork<Ticket>, status: WorkStatus) {
        if let Ok(ticket) = own(&work.ticket) {
            self.queues.state.lock().protocol.complete(self.link, ticket, status);
        }
    }

    fn work_locally(&mut self, _: &SendWork<Ticket>) -> WorkResult {
        Err(WorkStatus::LocalOperation)
    }

    #[inline(never)]
    fn begin_receive(&mut self) -> bool {
        self.queues.state.lock().protocol.begin_receive(self.link)
    }

    #[inline(never)]
    fn place_receive(&mut self, offset: u32, from: Span<'_>) -> WorkResult {
        let protocol = &mut self.queues.state.lock().protocol;
        protocol.place_receive(self.link, offset, from).ok_or(WorkStatus::LocalLength)
    }

    #[inline(never)]
    fn complete_receive(&mut self, outcome: Result<Received, WorkStatus>) {
        let protocol = &mut self.queues.state.lock().protocol;
        match outcome {
            Ok(frame) if !frame.by_write => protocol.complete_receive(self.link, frame.length),
            _ => protocol.handle_link_down(self.link),
        }
    }

    fn has_nothing_to_send(&self) -> bool {
        false
    }

    fn is_broken(&self) -> bool {
        false
    }

    /// RDS bounds its own sends.
    fn send_depth(&self) -> usize {
        usize::MAX
    }

    fn allows(&self, right: Access) -> bool {
        (Access::REMOTE_READ | Access::REMOTE_WRITE).contains(right)
    }

    fn check_remote(&mut self, Reth { address, key, length }: Reth, right: Access) -> WorkResult {
        self.queues.state.lock().protocol.check_remote(key, address, length, right).ok_or(REFUSED)
    }

    fn write_remote(&mut self, address: u64, key: u32, from: Span<'_>) -> WorkResult {
        self.queues.state.lock().protocol.write_remote(key, address, from).ok_or(REFUSED)
    }

    fn read_remote(&mut self, address: u64, key: u32, into: Span<'_>) -> WorkResult {
        self.queues.state.lock().protocol.read_remote(key, address, into).ok_or(REFUSED)
    }

    fn update_remote(
        &mut self,
        _: u64,
        _: u32,
        _: impl Fn(u64) -> Option<u64>,
    ) -> Result<u64, WorkStatus> {
        Err(REFUSED)
    }

    fn invalidate_remote(&mut self, _: u32) -> WorkResult {
        Err(REFUSED)
    }

    fn count(&mut self, counter: Counter) {
        self.counters.add(counter, 1);
    }

    /// The error state that follows tells the node all that it needs.
    fn report(&mut self, _: QpEvents) {}
}
