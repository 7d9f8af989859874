//! The work of a queue pair that is a link of an RDS node. It has no rings and no posted receives:
//! the transport copies straight from and to the protocol, under the node's lock.

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Access, Counter, Handle, QpEvents, QpKind, QpState, Span, Status};
use winverbs_framework::{Platform, Shared};
use winverbs_rds::LinkId;
use winverbs_roce::rc::{Received, SendWork, WorkQueues, WorkResult};
use winverbs_roce::wire::{Payload, Reth, Room};

use super::segments::{Source, Ticket};
use super::supply::Supply;
use super::{Owner, Qp};
use crate::Driver;
use crate::device::adapter::Adapter;
use crate::device::counters::QpCounters;
use crate::rds::Node;

const REFUSED: WorkStatus = WorkStatus::LocalProtection;

pub(super) struct RdsQueues<P: Platform> {
    pub(super) counters: QpCounters<P>,
    node: Shared<Node<P>>,
    link: LinkId,
}

impl<P: Platform> Qp<P> {
    /// A reliable queue pair, which the node must [`destroy`](Self::destroy).
    pub(crate) fn for_rds(
        driver: &Driver<P>,
        adapter: &Shared<Adapter<P>>,
        node: &Shared<Node<P>>,
        link: LinkId,
    ) -> Result<Shared<Self>, Status> {
        let counters = QpCounters::new(adapter.clone(), driver.counters.clone());
        let supply = Supply::Rds(RdsQueues { counters, node: node.clone(), link });
        let identity = (Handle::NONE, adapter.clone(), QpKind::Reliable);
        Self::enrol(driver, identity, Owner::Rds(node.clone()), supply)
    }
}

impl<P: Platform> RdsQueues<P> {
    /// Whatever work was at fault has been completed by now.
    pub(super) fn configure(&self, state: QpState) {
        if matches!(state, QpState::Error | QpState::Reset) {
            self.node.state.lock().protocol.handle_link_down(self.link);
        }
    }
}

fn room(room: Room<'_>) -> Span<'_> {
    match room {
        Room::Own(bytes) => bytes.into(),
        Room::Shared(span) => span,
    }
}

fn payload(payload: Payload<'_>) -> Span<'_> {
    match payload {
        Payload::Own(bytes) => bytes.into(),
        Payload::Shared(span) => span,
    }
}

fn own(ticket: &Ticket) -> Result<winverbs_rds::Ticket, WorkStatus> {
    if let Source::Rds(ticket) = ticket.source {
        Ok(ticket)
    } else {
        Err(WorkStatus::LocalOperation)
    }
}

impl<P: Platform> WorkQueues for RdsQueues<P> {
    type Ticket = Ticket;

    fn next_send(&mut self) -> Option<SendWork<Ticket>> {
        let work = self.node.state.lock().protocol.poll_work(self.link)?;
        Some(SendWork {
            ticket: Ticket { id: 0, index: 0, source: Source::Rds(work.ticket) },
            opcode: work.opcode,
            flags: work.flags,
            length: work.length,
            remote_address: work.remote_address,
            remote_key: work.remote_key,
            immediate: 0,
            compare: 0,
            swap_or_add: 0,
            fault: None,
        })
    }

    fn gather(&mut self, work: &Ticket, offset: u32, into: Room<'_>) -> WorkResult {
        let into = room(into);
        self.node.state.lock().protocol.gather(self.link, own(work)?, offset, into).ok_or(REFUSED)
    }

    fn scatter(&mut self, work: &Ticket, offset: u32, from: Payload<'_>) -> WorkResult {
        let (work, protocol) = (own(work)?, &mut self.node.state.lock().protocol);
        protocol.scatter(self.link, work, offset, payload(from)).ok_or(REFUSED)
    }

    fn complete_send(&mut self, work: SendWork<Ticket>, status: WorkStatus) {
        if let Ok(ticket) = own(&work.ticket) {
            self.node.state.lock().protocol.complete(self.link, ticket, status);
        }
    }

    fn work_locally(&mut self, _: &SendWork<Ticket>) -> WorkResult {
        Err(WorkStatus::LocalOperation)
    }

    fn begin_receive(&mut self) -> bool {
        self.node.state.lock().protocol.begin_receive(self.link)
    }

    fn place_receive(&mut self, offset: u32, from: Payload<'_>) -> WorkResult {
        let protocol = &mut self.node.state.lock().protocol;
        protocol.place_receive(self.link, offset, payload(from)).ok_or(WorkStatus::LocalLength)
    }

    fn complete_receive(&mut self, outcome: Result<Received, WorkStatus>) {
        let protocol = &mut self.node.state.lock().protocol;
        match outcome {
            Ok(frame) if !frame.by_write => protocol.complete_receive(self.link, frame.length),
            _ => protocol.handle_link_down(self.link),
        }
    }

    /// RDS bounds its own sends.
    fn send_depth(&self) -> usize {
        usize::MAX
    }

    fn allows(&self, right: Access) -> bool {
        (Access::REMOTE_READ | Access::REMOTE_WRITE).contains(right)
    }

    fn check_remote(&mut self, Reth { address, key, length }: Reth, right: Access) -> WorkResult {
        self.node.state.lock().protocol.check_remote(key, address, length, right).ok_or(REFUSED)
    }

    fn write_remote(&mut self, address: u64, key: u32, from: Payload<'_>) -> WorkResult {
        let protocol = &mut self.node.state.lock().protocol;
        protocol.write_remote(key, address, payload(from)).ok_or(REFUSED)
    }

    fn read_remote(&mut self, address: u64, key: u32, into: Room<'_>) -> WorkResult {
        let into = room(into);
        self.node.state.lock().protocol.read_remote(key, address, into).ok_or(REFUSED)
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
