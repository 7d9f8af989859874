//! Queue pairs: their making and their end.

mod events;
mod failure;
mod liveness;
mod modify;
mod query;
mod rds_queues;
mod receive;
mod rings;
mod segments;
mod source;
mod transmit;
mod unreliable;

use core::net::IpAddr;
use core::ops::Deref;

use winverbs_abi::{Handle, IpFields, QpAttributes, QpCreate, QpEvents, QpKind, QpState, Status};
use winverbs_framework::heap::{self, Owned};
use winverbs_framework::network::Network;
use winverbs_framework::network::instance;
use winverbs_framework::{Charge, Lock, Passive, PinnedRing, Platform, Shared, SlotTable, Timer};
use winverbs_rds::LinkId;
use winverbs_roce::rc::{SendWork, Transport};

use crate::device::adapter::Adapter;
use crate::device::counters::QpCounters;
use crate::device::timer::TimerOwner;
use crate::memory::Memory;
use crate::path::Paths;
use crate::path::address_handle::AddressHandles;
use crate::path::destination::Lease;
use crate::queue::rds::RdsQueues;
use crate::queue::waiters::Waiters;
use rds_queues::RdsWork;
pub(crate) use rings::RingQueues;
use rings::Rings;
use segments::Ticket;
use source::Source;
pub(crate) use unreliable::CONTROLLED_QKEY;
use unreliable::Unreliable;

/// All queue pairs of the driver.
pub(crate) struct QueuePairs<P: Platform> {
    table: Lock<P, QpTable<P>>,
    paths: Paths<P>,
}

struct QpTable<P: Platform> {
    by_number: SlotTable<Shared<Qp<P>>>,
    /// Numbers rotate, so that a late packet does not find its number in use again.
    last: u32,
}

pub(crate) struct Qp<P: Platform> {
    /// It names the instance of the driver.
    pub(crate) number: u32,
    pub(crate) handle: Handle,
    pub(crate) adapter: Shared<Adapter<P>>,
    pub(crate) kind: QpKind,
    owner: Owner<P>,
    inner: Lock<P, Inner<P>>,
}

/// Who hears of what a queue pair has done.
enum Owner<P: Platform> {
    Provider(ProviderOwner<P>),
    Rds(Shared<RdsQueues<P>>),
}

pub(crate) struct ProviderOwner<P: Platform> {
    pub(crate) queues: RingQueues<P>,
    pub(crate) waiters: Waiters<P>,
    pub(crate) addresses: Shared<AddressHandles<P>>,
    pub(crate) _charge: Charge,
}

struct Inner<P: Platform> {
    state: QpState,
    attributes: QpAttributes,
    source: Source<P>,
    /// From "ready to receive" until reset, a queue pair has one of these two, by its kind.
    reliable: Option<Owned<Reliable<P>>>,
    unreliable: Option<Owned<Unreliable<P>>>,
    /// The events that come once in a state, and have.
    reported: QpEvents,
    timer: Timer,
    /// A thread is sending a batch. Only one may, to keep the order.
    is_transmitting: bool,
    /// Another thread came meanwhile, so the one that sends must look for more afterwards.
    wants_another_look: bool,
    is_destroyed: bool,
    /// The connection that the first packet establishes.
    awaiting_first_packet: Option<u32>,
}

/// On the heap, or each move of a queue pair would cost a kilobyte of the kernel's stack.
struct Reliable<P: Platform> {
    transport: Transport<Ticket>,
    destination: Lease<P>,
    local_address: IpAddr,
    /// Bytes of the destination's window.
    charged: u32,
    turn: WindowTurn,
    /// The connection for which the driver moved the queue pair here.
    made_for: Option<u32>,
    /// As far as that connection has shown.
    peer_is_winverbs: bool,
    /// As the program has chosen them. On this machine nothing would look at them.
    ip: IpFields,
    /// The count at which the destination's pacer stood behind the last probe.
    last_probe: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WindowTurn {
    NotNeeded,
    Awaited,
    Ours,
    /// It has sent in its turn.
    Used,
}

impl<P: Platform> QueuePairs<P> {
    pub(crate) fn new(paths: Paths<P>) -> Self {
        let table = QpTable { by_number: SlotTable::default(), last: paths.host.random() as u32 };
        Self { table: Lock::new(table), paths }
    }

    #[inline]
    pub(crate) fn find_qp(&self, number: u32) -> Option<Shared<Qp<P>>> {
        self.table.read().by_number.get(number).cloned()
    }

    /// Brings the counters of the ports and of the driver up to date.
    pub(crate) fn report_counts(&self) {
        let at = |slot| self.table.read().by_number.at(slot).map(Option::<&_>::cloned);
        for qp in (0..).map_while(at).flatten() {
            qp.inner.lock().source.counters().report();
        }
    }

    /// A reliable queue pair for a link of an RDS node, which must [`destroy`](Qp::destroy) it.
    #[inline(never)]
    pub(crate) fn create_rds_qp(
        &self,
        adapter: &Shared<Adapter<P>>,
        queues: &Shared<RdsQueues<P>>,
        link: LinkId,
    ) -> Result<Shared<Qp<P>>, Status> {
        let work = RdsWork { counters: self.new_counters(adapter), queues: queues.clone(), link };
        let owner = Owner::Rds(queues.clone());
        self.register(
            Qp::new(adapter.clone(), QpKind::Reliable, owner, Source::Rds(work))?,
            Handle::NONE,
        )
    }

    fn new_counters(&self, adapter: &Adapter<P>) -> QpCounters {
        QpCounters::new(adapter.counters.clone(), self.counters.clone())
    }

    /// Gives a new queue pair its handle, its number and its timer.
    pub(crate) fn register(
        &self,
        mut qp: Owned<Qp<P>>,
        handle: Handle,
    ) -> Result<Shared<Qp<P>>, Status> {
        let own = instance::qp_numbers(self.host.network().instance());
        let QpTable { by_number, last } = &mut *self.table.lock();
        if by_number.count() >= own.len() {
            return Err(Status::OBJECT_LIMIT);
        }

        let numbers = core::iter::repeat_with(|| {
            *last = instance::next_in(&own, *last);
            *last
        });
        let make = |number| {
            (qp.handle, qp.number) = (handle, number);
            let mut inner = qp.inner.lock();
            inner.source.rings().into_iter().for_each(|rings| rings.name(handle, number));
            inner.timer = self.timers.create(TimerOwner::Qp { number })?;
            drop(inner);
            Ok(heap::share_owned(qp))
        };
        by_number.insert(numbers, make).cloned()
    }
}

impl<P: Platform> Deref for QueuePairs<P> {
    type Target = Paths<P>;

    fn deref(&self) -> &Paths<P> {
        &self.paths
    }
}

impl<P: Platform> Qp<P> {
    /// It has yet to be [registered](QueuePairs::register). It is made on the heap, as each move of it
    /// would cost a kilobyte of the kernel's stack.
    #[inline(never)]
    pub(crate) fn for_provider(
        irql: &Passive,
        (create, kind): (&QpCreate, QpKind),
        (sends, receives): (PinnedRing, Option<PinnedRing>),
        owner: ProviderOwner<P>,
        memory: Shared<Memory<P>>,
        qps: &QueuePairs<P>,
    ) -> Result<Owned<Self>, Status> {
        let (adapter, queues) = (owner.queues.send_cq.adapter.clone(), owner.queues.clone());
        let mut counters = qps.new_counters(&adapter);
        counters.traffic = qps.host.traffic_record(irql, adapter.info.guid);
        let rings = Rings::new((create, kind), (sends, receives), queues, memory, counters)?;
        Self::new(adapter, kind, Owner::Provider(owner), Source::Rings(rings))
    }

    #[inline(always)]
    fn new(
        adapter: Shared<Adapter<P>>,
        kind: QpKind,
        owner: Owner<P>,
        source: Source<P>,
    ) -> Result<Owned<Self>, Status> {
        let inner = Lock::new(Inner {
            state: QpState::Reset,
            attributes: QpAttributes::default(),
            source,
            reliable: None,
            unreliable: None,
            reported: QpEvents::empty(),
            timer: Timer::UNREGISTERED,
            is_transmitting: false,
            wants_another_look: false,
            is_destroyed: false,
            awaiting_first_packet: None,
        });
        heap::own(Self { number: 0, handle: Handle::NONE, adapter, kind, owner, inner })
    }

    /// The most that a queue pair with a send ring of this depth takes from the heap in use. Its
    /// transport keeps a record of each send in progress.
    pub(crate) const fn heap_bytes(send_depth: u32) -> u64 {
        let sends = send_depth as u64 * size_of::<SendWork<Ticket>>() as u64;
        (size_of::<Reliable<P>>() + Transport::<Ticket>::HEAP_BYTES) as u64 + 2 * sends
    }

    /// On return the queue pair touches no memory and adds no completion.
    pub(crate) fn destroy(&self, irql: &Passive, qps: &QueuePairs<P>) {
        self.stop(irql, qps, |inner| {
            inner.is_destroyed = true;
            qps.timers.destroy(&mut inner.timer);
            Some(QpState::Reset)
        });
        if self.kind == QpKind::Datagram {
            qps.groups.lock().remove(self.number, |_| true);
        }
        self.inner.lock().source.counters().report();
        qps.table.lock().by_number.remove(self.number);
        self.waiters().into_iter().for_each(|waiters| waiters.end(Status::CANCELLED));
    }

    pub(crate) fn waiters(&self) -> Option<&Waiters<P>> {
        if let Owner::Provider(owner) = &self.owner { Some(&owner.waiters) } else { None }
    }

    pub(crate) fn check_alive(&self) -> Result<(), Status> {
        if self.inner.lock().is_destroyed { Err(Status::NOT_FOUND) } else { Ok(()) }
    }
}
