//! Where a queue pair's work comes from: a provider's rings, or an RDS node.

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Access, Counter, QpAttributes, QpEvents, QpState};
use winverbs_framework::Platform;
use winverbs_roce::rc::{Received, SendWork, WorkQueues, WorkResult};
use winverbs_roce::wire::{Payload, Reth, Room};

use super::rds_queues::RdsQueues;
use super::rings::Queues;
use super::segments::Ticket;
use crate::device::counters::QpCounters;

#[expect(clippy::large_enum_variant, reason = "a box would be one more allocation that can fail")]
pub(super) enum Supply<P: Platform> {
    Rings(Queues<P>),
    Rds(RdsQueues<P>),
}

impl<P: Platform> Supply<P> {
    #[inline]
    pub(super) fn rings(&mut self) -> Option<&mut Queues<P>> {
        match self {
            Self::Rings(queues) => Some(queues),
            Self::Rds(_) => None,
        }
    }

    #[inline]
    pub(super) fn counters(&mut self) -> &mut QpCounters<P> {
        match self {
            Self::Rings(queues) => &mut queues.counters,
            Self::Rds(rds) => &mut rds.counters,
        }
    }

    #[inline]
    pub(super) fn is_broken(&self) -> bool {
        matches!(self, Self::Rings(queues) if queues.is_broken())
    }

    pub(super) fn configure(&mut self, state: QpState, attributes: &QpAttributes) {
        match self {
            Self::Rings(queues) => queues.configure(state, attributes),
            Self::Rds(rds) => rds.configure(state),
        }
    }
}

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            match self {
                Self::Rings(queues) => queues.$name($($argument),*),
                Self::Rds(rds) => rds.$name($($argument),*),
            }
        }
    )*};
}

impl<P: Platform> WorkQueues for Supply<P> {
    type Ticket = Ticket;

    pass_on! {
        fn gather(work: &Ticket, offset: u32, into: Room<'_>) -> WorkResult;
        fn scatter(work: &Ticket, offset: u32, from: Payload<'_>) -> WorkResult;
        fn complete_send(work: SendWork<Ticket>, status: WorkStatus);
        fn work_locally(work: &SendWork<Ticket>) -> WorkResult;
        fn begin_receive() -> bool;
        fn place_receive(offset: u32, from: Payload<'_>) -> WorkResult;
        fn complete_receive(outcome: Result<Received, WorkStatus>);
        fn check_remote(range: Reth, right: Access) -> WorkResult;
        fn write_remote(address: u64, key: u32, from: Payload<'_>) -> WorkResult;
        fn read_remote(address: u64, key: u32, into: Room<'_>) -> WorkResult;
        fn update_remote(address: u64, key: u32, update: impl Fn(u64) -> Option<u64>)
            -> Result<u64, WorkStatus>;
        fn invalidate_remote(key: u32) -> WorkResult;
        fn count(counter: Counter);
        fn report(event: QpEvents);
    }

    #[inline]
    fn has_nothing_to_send(&self) -> bool {
        matches!(self, Self::Rings(queues) if queues.has_nothing_to_send())
    }

    #[inline(always)]
    fn next_send(&mut self) -> Option<SendWork<Ticket>> {
        match self {
            Self::Rings(queues) => queues.next_send(),
            Self::Rds(rds) => rds.next_send(),
        }
    }

    #[inline]
    fn send_depth(&self) -> usize {
        match self {
            Self::Rings(queues) => queues.send_depth(),
            Self::Rds(rds) => rds.send_depth(),
        }
    }

    #[inline]
    fn allows(&self, right: Access) -> bool {
        match self {
            Self::Rings(queues) => queues.allows(right),
            Self::Rds(rds) => rds.allows(right),
        }
    }
}
