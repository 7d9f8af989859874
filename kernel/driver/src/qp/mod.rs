//! Queue pairs: their making and their end.

mod events;
mod modify;
mod overview;
mod rds_queues;
mod rings;
mod segments;
mod supply;
mod transmit;
mod unreliable;

use core::net::IpAddr;

use winverbs_abi::ring::Shape;
use winverbs_abi::{
    Handle, QpAttributes, QpCreate, QpCreated, QpEvents, QpKind, QpQuery, QpState, Status, limits,
};
use winverbs_framework::heap::{self, Map, Owned};
use winverbs_framework::network::Network;
use winverbs_framework::{Charge, Lock, Passive, Platform, Resource, Shared, Timer};
use winverbs_roce::rc::{SendWork, Transport};

use crate::device::adapter::Adapter;
use crate::device::counters::QpCounters;
use crate::engine::TimerOwner;
use crate::ioctl::dispatch::Serve;
use crate::ioctl::objects::Object;
use crate::memory::keys::Domain;
use crate::path::address_handle::AddressHandles;
use crate::path::destination::Lease;
use crate::queue::cq::Cq;
use crate::queue::ring::{MappedRing, WorkRing};
use crate::queue::srq::Srq;
use crate::queue::waiters::Waiters;
use crate::rds::Node;
use crate::{Driver, Provider};
use rings::{Queues, Receives};
use segments::Ticket;
use supply::Supply;
pub(crate) use transmit::Arrived;
pub use transmit::Doorbell;
use unreliable::{Peer, Unreliable};

pub(crate) struct Qp<P: Platform> {
    /// Its top byte is the instance of the driver.
    pub(crate) number: u32,
    pub(crate) handle: Handle,
    pub(crate) adapter: Shared<Adapter<P>>,
    pub(crate) kind: QpKind,
    owner: Owner<P>,
    inner: Lock<P, Inner<P>>,
}

/// Who hears of what a queue pair has done.
enum Owner<P: Platform> {
    Provider {
        waiters: Waiters<P>,
        addresses: Shared<AddressHandles<P>>,
        cqs: [Shared<Cq<P>>; 2],
        srq: Option<Shared<Srq<P>>>,
        _charge: Charge,
    },
    Rds(Shared<Node<P>>),
}

struct Inner<P: Platform> {
    state: QpState,
    attributes: QpAttributes,
    queues: Supply<P>,
    /// From "ready to receive" until reset, a queue pair has one of these two, by its kind.
    link: Option<Owned<Link<P>>>,
    unreliable: Option<Owned<Unreliable<P>>>,
    /// The events that come once in a state, and have.
    reported: QpEvents,
    timer: Timer,
    /// A thread is sending a batch, and will look for more afterwards. Only one may, to keep order.
    is_transmitting: bool,
    is_destroyed: bool,
    /// The connection that the first packet establishes.
    awaiting_first_packet: Option<u32>,
}

/// On the heap, or each move of a queue pair would cost a kilobyte of the kernel's stack.
struct Link<P: Platform> {
    transport: Transport<Ticket>,
    destination: Lease<P>,
    local_address: IpAddr,
    /// Bytes of the destination's window.
    charged: u32,
    turn: WindowTurn,
    /// The connection for which the driver moved the queue pair here.
    made_for: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WindowTurn {
    NotNeeded,
    Awaited,
    Ours,
}

/// All queue pairs of the driver, by number.
pub(crate) struct QpTable<P: Platform> {
    qps: Map<u32, Shared<Qp<P>>>,
    /// Numbers rotate, so that a late packet does not find its number in use again.
    next: u16,
}

impl<P: Platform> QpTable<P> {
    pub(crate) fn new(host: &P) -> Self {
        Self { qps: Map::new(host.random()), next: host.random() as u16 }
    }

    #[inline]
    pub(crate) fn get(&self, number: u32) -> Option<Shared<Qp<P>>> {
        self.qps.get(&number).cloned()
    }

    fn free_number(&mut self, instance: u8) -> Result<u32, Status> {
        const RESERVED: u16 = (0x1_0000 - limits::QUEUE_PAIRS) as u16;
        if self.qps.len() >= limits::QUEUE_PAIRS as usize {
            return Err(Status::OBJECT_LIMIT);
        }
        self.qps.reserve()?;
        loop {
            self.next = self.next.wrapping_add(1).max(RESERVED);
            let number = u32::from(instance) << 16 | u32::from(self.next);
            if !self.qps.contains(&number) {
                return Ok(number);
            }
        }
    }
}

impl<P: Platform> Qp<P> {
    /// On return the queue pair touches no memory and adds no completion.
    pub(crate) fn destroy(&self, irql: &Passive, driver: &Driver<P>) {
        driver.qps.lock().qps.remove(&self.number);
        self.stop(irql, driver, |inner| {
            inner.is_destroyed = true;
            driver.timers.destroy(&mut inner.timer);
            Some(QpState::Reset)
        });
        if self.kind == QpKind::Datagram {
            driver.groups.lock().remove(self, |_| true);
        }
        self.waiters().into_iter().for_each(|waiters| waiters.end(Status::CANCELLED));
    }

    pub(crate) fn waiters(&self) -> Option<&Waiters<P>> {
        if let Owner::Provider { waiters, .. } = &self.owner { Some(waiters) } else { None }
    }

    /// Makes a queue pair, with its number and its timer.
    fn enrol(
        driver: &Driver<P>,
        (handle, adapter, kind): (Handle, Shared<Adapter<P>>, QpKind),
        owner: Owner<P>,
        mut queues: Supply<P>,
    ) -> Result<Shared<Self>, Status> {
        let mut table = driver.qps.lock();
        let number = table.free_number(driver.host.network().instance())?;
        queues.rings().into_iter().for_each(|rings| rings.name(handle, number));
        let inner = Lock::new(Inner {
            state: QpState::Reset,
            attributes: QpAttributes::default(),
            queues,
            link: None,
            unreliable: None,
            reported: QpEvents::empty(),
            timer: Timer::UNREGISTERED,
            is_transmitting: false,
            is_destroyed: false,
            awaiting_first_packet: None,
        });
        let qp = heap::share(Self { number, handle, adapter, kind, owner, inner })?;
        qp.inner.lock().timer = driver.timers.create(TimerOwner::Qp { number })?;
        // `free_number` has reserved the room.
        table.qps.insert(number, qp.clone()).map(|()| qp)
    }

    pub(crate) fn check_alive(&self) -> Result<(), Status> {
        if self.inner.lock().is_destroyed { Err(Status::NOT_FOUND) } else { Ok(()) }
    }
}

impl<P: Platform> Serve<P> for QpCreate {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<QpCreated, Status> {
        let (driver, objects) = (&provider.driver, &provider.objects);
        let adapter = objects.pd(self.pd)?.adapter.clone();
        adapter.check_present()?;
        let cqs = [objects.cq(self.send_cq)?, objects.cq(self.receive_cq)?];
        if cqs.iter().any(|cq| !Shared::ptr_eq(&cq.adapter, &adapter)) {
            return Err(Status::DIFFERENT_DEVICE);
        }
        let kind = QpKind::from_code(self.kind).ok_or(Status::INVALID_PARAMETER)?;
        if u32::from(self.max_send_segments.max(self.max_receive_segments)) > limits::SEGMENTS {
            return Err(Status::SEGMENT_LIMIT);
        }
        if self.max_inline_bytes > limits::INLINE_BYTES {
            return Err(Status::INLINE_LIMIT);
        }
        let ring = |place, shape| {
            MappedRing::new(provider, place, shape, limits::QUEUE_DEPTH).map(WorkRing::new)
        };
        let inline_bytes = self.max_inline_bytes as u16;
        let sends = Shape::sends(self.send_ring.entries, self.max_send_segments, inline_bytes);
        let receives = Shape::receives(self.receive_ring.entries, self.max_receive_segments);
        let srq = (self.srq != Handle::NONE).then(|| objects.srq(self.srq)).transpose()?;
        let has_no_ring = (self.receive_ring, self.max_receive_segments) == <_>::default();
        let receives = match &srq {
            None => Receives::Own(ring(self.receive_ring, receives)?),
            Some(srq) if srq.pd == self.pd && has_no_ring => Receives::Shared(srq.clone()),
            Some(_) => return Err(Status::INVALID_PARAMETER),
        };
        let domain = Domain::new(provider.keys.clone(), self.pd);
        let (sends, waiters) = (ring(self.send_ring, sends)?, Waiters::new(&provider.session)?);
        let counters = QpCounters::new(adapter.clone(), driver.counters.clone());
        let queues = Queues::new(&self, sends, receives, cqs.clone(), domain, counters)?;
        // The transport keeps a record of each send in progress.
        let sends_bytes = u64::from(self.send_ring.entries) * size_of::<SendWork<Ticket>>() as u64;
        let bytes =
            (size_of::<Link<P>>() + Transport::<Ticket>::ANSWER_BYTES) as u64 + 2 * sends_bytes;
        let _charge = provider.session.charge(Resource::Memory, bytes)?;
        let addresses = provider.addresses.clone();
        let owner = Owner::Provider { waiters, addresses, cqs, srq, _charge };

        let mut number = 0;
        let handle =
            objects.insert([self.pd, self.send_cq, self.receive_cq, self.srq], |handle| {
                let qp = Qp::enrol(driver, (handle, adapter, kind), owner, Supply::Rings(queues))?;
                number = qp.number;
                Ok(Object::Qp(qp))
            })?;
        Ok(QpCreated { handle, number, reserved: 0 })
    }
}

impl<P: Platform> Serve<P> for QpQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<QpAttributes, Status> {
        let qp = provider.objects.qp(self.qp)?;
        let inner = qp.inner.lock();
        let mut attributes = QpAttributes { state: inner.state as u8, ..inner.attributes };
        if let Some(link) = &inner.link {
            let (receive, send) = link.transport.sequence_numbers();
            attributes.receive_psn = receive.value();
            attributes.send_psn = send.map_or(attributes.send_psn, |psn| psn.value());
        }
        if let Some(sender) = inner.unreliable_sender() {
            attributes.send_psn = sender.next_psn().value();
        }
        match inner.unreliable.as_deref() {
            Some(Unreliable { peer: Peer::One { receiver, .. }, .. }) => {
                attributes.receive_psn = receiver.expected().value();
            }
            Some(_) => attributes.mtu = qp.adapter.mtu().bytes() as u16,
            None => {}
        }
        Ok(attributes)
    }
}
