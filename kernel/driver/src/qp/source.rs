//! Where a queue pair's work comes from: a provider's rings, or an RDS node.

use winverbs_abi::QpEvents;
use winverbs_framework::Platform;

use super::rds_queues::RdsWork;
use super::rings::Rings;
use crate::device::counters::QpCounters;

#[expect(clippy::large_enum_variant, reason = "a box would be one more allocation that can fail")]
pub(super) enum Source<P: Platform> {
    Rings(Rings<P>),
    Rds(RdsWork<P>),
}

/// Evaluates `$body` with `$queues` as the source's [`WorkQueues`](winverbs_roce::rc::WorkQueues).
/// It is compiled once for each kind, and RDS's copy is kept out of the way of the rings'.
macro_rules! visit {
    ($source:expr, |$queues:ident| $body:expr) => {
        match $source {
            $crate::qp::source::Source::Rings(rings) => rings.visit(
                #[inline(always)]
                move |$queues| $body,
            ),
            $crate::qp::source::Source::Rds($queues) => $crate::apart(move || $body),
        }
    };
}
pub(super) use visit;

impl<P: Platform> Source<P> {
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
