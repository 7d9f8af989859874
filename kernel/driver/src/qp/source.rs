//! Where a queue pair's work comes from: a provider's rings, or an RDS node.

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Access, Counter, QpEvents, Span};
use winverbs_framework::Platform;
use winverbs_roce::rc::{Received, SendWork, WorkQueues, WorkResult};
use winverbs_roce::wire::Reth;

use super::rds_queues::RdsWork;
use super::rings::{RingVisit, Rings};
use super::segments::Ticket;
use crate::device::counters::QpCounters;

#[expect(clippy::large_enum_variant, reason = "a box would be one more allocation that can fail")]
pub(super) enum Source<P: Platform> {
    Rings(Rings<P>),
    Rds(RdsWork<P>),
}

/// A source, ready for the transport to work on for one batch.
pub(super) enum Visit<'a, P: Platform> {
    Rings(RingVisit<'a, P>),
    Rds(&'a mut RdsWork<P>),
}

impl<P: Platform> Source<P> {
    #[inline(always)]
    pub(super) fn visit(&mut self) -> Visit<'_, P> {
        match self {
            Self::Rings(rings) => Visit::Rings(rings.visit()),
            Self::Rds(work) => Visit::Rds(work),
        }
    }

    #[inline(always)]
    pub(super) fn rings(&mut self) -> Option<&mut Rings<P>> {
        if let Self::Rings(rings) = self { Some(rings) } else { None }
    }

    #[inline(always)]
    pub(super) fn counters(&mut self) -> &mut QpCounters {
        match self {
            Self::Rings(rings) => &mut rings.state.counters,
            Self::Rds(work) => &mut work.counters,
        }
    }

    pub(super) fn report(&mut self, event: QpEvents) {
        self.rings().into_iter().for_each(|rings| rings.state.report(event));
    }
}

impl<P: Platform> Visit<'_, P> {
    #[inline(always)]
    pub(super) fn counters(&mut self) -> &mut QpCounters {
        match self {
            Self::Rings(visit) => &mut visit.state.counters,
            Self::Rds(work) => &mut work.counters,
        }
    }

    #[inline(always)]
    pub(super) fn is_broken(&self) -> bool {
        matches!(self, Self::Rings(visit) if visit.state.is_broken)
    }
}

macro_rules! pass_on {
    ($(fn $name:ident($this:ty $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        #[inline(always)]
        fn $name(self: $this, $($argument: $type),*) $(-> $result)? {
            match self {
                Self::Rings(visit) => visit.$name($($argument),*),
                Self::Rds(work) => work.$name($($argument),*),
            }
        }
    )*};
}

impl<P: Platform> WorkQueues for Visit<'_, P> {
    type Ticket = Ticket;

    pass_on! {
        fn send_depth(&Self) -> usize;
        fn has_nothing_to_send(&Self) -> bool;
        fn next_send(&mut Self) -> Option<SendWork<Ticket>>;
        fn gather(&mut Self, work: &Ticket, offset: u32, into: Span<'_>) -> WorkResult;
        fn scatter(&mut Self, work: &Ticket, offset: u32, from: Span<'_>) -> WorkResult;
        fn complete_send(&mut Self, work: SendWork<Ticket>, status: WorkStatus);
        fn work_locally(&mut Self, work: &SendWork<Ticket>) -> WorkResult;
        fn begin_receive(&mut Self) -> bool;
        fn place_receive(&mut Self, offset: u32, from: Span<'_>) -> WorkResult;
        fn complete_receive(&mut Self, outcome: Result<Received, WorkStatus>);
        fn allows(&Self, right: Access) -> bool;
        fn check_remote(&mut Self, range: Reth, right: Access) -> WorkResult;
        fn write_remote(&mut Self, address: u64, key: u32, from: Span<'_>) -> WorkResult;
        fn read_remote(&mut Self, address: u64, key: u32, into: Span<'_>) -> WorkResult;
        fn update_remote(&mut Self, address: u64, key: u32, update: impl Fn(u64) -> Option<u64>)
            -> Result<u64, WorkStatus>;
        fn invalidate_remote(&mut Self, key: u32) -> WorkResult;
        fn count(&mut Self, counter: Counter);
        fn report(&mut Self, event: QpEvents);
    }
}
