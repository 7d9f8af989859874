//! What all providers on a host share.

use alloc::vec::Vec;
use core::net::IpAddr;
use core::ops::DerefMut;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use winverbs_abi::{Counter, Status, limits};
use winverbs_framework::network::{Interface, MAX_BATCH_BYTES, Network, Route};
use winverbs_framework::{
    Account, HandleTable, Lock, Opener, Passive, Platform, Shared, Timers, TryLock, heap,
};
use winverbs_roce::wire::{Batch, Headers};

use crate::cm::Registry;
use crate::device::adapter::Adapter;
use crate::device::counters::Counters;
use crate::engine::TimerOwner;
use crate::ioctl::objects::{Object, Objects};
use crate::path::destination::Destinations;
use crate::path::multicast::Groups;
use crate::path::pacing::SenderCount;
use crate::qp::QpTable;
use crate::rds::Rds;

pub(crate) type Socket<P> = <<P as Platform>::Network as Network>::Socket;

type Registration<P> = (Shared<Objects<P>>, Opener);

const MAX_BATCH_BUFFERS: usize = 16;

pub struct Driver<P: Platform> {
    pub(crate) host: P,
    pub(crate) account: Shared<Account>,
    /// Loopback first.
    pub(crate) adapters: Lock<P, Vec<Shared<Adapter<P>>>>,
    pub(crate) providers: Lock<P, HandleTable<Registration<P>>>,
    pub(crate) qps: Lock<P, QpTable<P>>,
    pub(crate) connections: Lock<P, Registry<P>>,
    pub(crate) destinations: Destinations<P>,
    pub(crate) rds: Rds<P>,
    pub(crate) timers: Timers<P, TimerOwner>,
    pub(crate) groups: Lock<P, Groups<P>>,
    pub(crate) senders: Lock<P, SenderCount>,
    pub(crate) counters: Shared<Counters>,
    pub(crate) writes_received: AtomicU64,
    /// One thread receives at a time, which keeps packets in order.
    pub(crate) receiving: TryLock<()>,
    batch_buffers: Vec<TryLock<Vec<u8>>>,
    first_pkeys: Vec<u16>,
}

impl<P: Platform> Driver<P> {
    #[inline(never)]
    pub fn new(host: P) -> Result<Shared<Self>, Status> {
        Self::with_pkeys(host, Vec::new())
    }

    /// Every port's partition table starts with `pkeys`, unless that is empty.
    #[inline(never)]
    pub fn with_pkeys(host: P, pkeys: Vec<u16>) -> Result<Shared<Self>, Status> {
        let mut batch_buffers = Vec::new();
        for _ in 0..(host.processors() + 1).min(MAX_BATCH_BUFFERS) {
            heap::push(&mut batch_buffers, TryLock::new(heap::filled(0, MAX_BATCH_BYTES)?))?;
        }
        heap::share(Self {
            account: Account::for_machine(&host)?,
            adapters: Lock::new(Vec::new()),
            providers: Lock::new(HandleTable::new(limits::OBJECTS)),
            qps: Lock::new(QpTable::new(&host)),
            connections: Lock::new(Registry::new(&host)),
            destinations: Destinations::new(&host)?,
            rds: Rds::new()?,
            timers: Timers::default(),
            groups: Lock::new(Groups::new(&host)),
            senders: Lock::new(SenderCount::default()),
            counters: heap::share(Counters::default())?,
            writes_received: AtomicU64::new(0),
            receiving: TryLock::new(()),
            batch_buffers,
            first_pkeys: pkeys,
            host,
        })
    }

    pub fn host(&self) -> &P {
        &self.host
    }

    /// What all providers hold together.
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// Counts the RDMA writes that show only in memory, for a host that wants to know whether its
    /// program waits for them.
    #[inline]
    pub fn writes_received(&self) -> u64 {
        self.writes_received.load(Relaxed)
    }

    /// Brings the devices in line with all of the machine's interfaces. The host makes one such
    /// call at a time. After a failure some devices or addresses are missing until the next.
    pub fn set_interfaces(&self, irql: &Passive, all: &[Interface<'_>]) -> Result<(), Status> {
        let is_gone = |adapter: &Adapter<P>| all.iter().all(|one| one.index != adapter.interface);
        self.adapters.lock().retain(|adapter| {
            let is_gone = is_gone(adapter);
            if is_gone {
                adapter.remove();
            }
            !is_gone
        });
        let result = all.iter().map(|one| self.update_adapter(one)).fold(Ok(()), Result::and);
        self.for_each_object(|object| match object {
            Object::Device(device) => device.deliver_events(),
            Object::Cq(cq) => cq.handle_adapter_change(),
            Object::Srq(srq) => srq.handle_adapter_change(),
            Object::Qp(qp) => qp.handle_adapter_change(irql, self),
            Object::Endpoint(endpoint) => endpoint.handle_adapter_change(irql, self),
            Object::RdsSocket(socket) => socket.handle_adapter_change(irql, self),
            Object::Pd(_)
            | Object::Region { .. }
            | Object::Window { .. }
            | Object::AddressHandle => {}
        });
        result
    }

    /// Sends the ACKs and CM messages that are owed, for a host that is about to end without
    /// closing its providers. It completes no request.
    pub fn say_goodbye(&self, irql: &Passive) {
        self.for_each_object(|object| {
            if let Object::Qp(qp) = object {
                qp.send_final_ack(irql, self);
            }
        });
        self.for_each_object(|object| {
            if let Object::Endpoint(endpoint) = object {
                endpoint.say_goodbye(irql, self);
            }
        });
        self.rds.say_goodbye(irql, self);
    }

    #[inline(never)]
    fn update_adapter(&self, interface: &Interface<'_>) -> Result<(), Status> {
        if let Some(known) = self.find_adapter(|adapter| adapter.interface == interface.index) {
            return known.update(interface);
        }
        if interface.is_up {
            let adapter = heap::share(Adapter::new(interface)?)?;
            for (index, pkey) in (0..).zip(&self.first_pkeys) {
                adapter.set_pkey(index, *pkey)?;
            }
            let mut adapters = self.adapters.lock();
            heap::push(&mut adapters, adapter)?;
            adapters.rotate_right(interface.is_loopback.into());
        }
        Ok(())
    }

    pub(crate) fn find_adapter(
        &self,
        wanted: impl Fn(&Adapter<P>) -> bool,
    ) -> Option<Shared<Adapter<P>>> {
        self.adapters.read().iter().find(|adapter| wanted(adapter)).cloned()
    }

    /// `scope` is an interface index, or 0 for any.
    pub(crate) fn adapter_of(
        &self,
        address: IpAddr,
        scope: u32,
    ) -> Result<Shared<Adapter<P>>, Status> {
        self.find_adapter(|one| (scope == 0 || scope == one.interface) && one.has_address(address))
            .ok_or(Status::INVALID_ADDRESS_COMPONENT)
    }

    /// Visits every object of every provider, holding no lock during a visit.
    pub(crate) fn for_each_object(&self, mut visit: impl FnMut(&Object<P>)) {
        self.for_each_provider(|objects, _| objects.for_each(|_, object| visit(object)));
    }

    pub(crate) fn for_each_provider(&self, mut visit: impl FnMut(&Objects<P>, &Opener)) {
        let span = self.providers.read().span();
        for index in 0..span {
            let provider = self.providers.read().at(index).map(|(_, provider)| provider.clone());
            provider.iter().for_each(|(objects, opener)| visit(objects, opener));
        }
    }

    /// Prefers the same buffer for the same queue pair, which keeps it in one processor's cache.
    #[inline]
    pub(crate) fn take_batch_buffer(&self, qp: u32) -> Option<impl DerefMut<Target = Vec<u8>>> {
        let buffers = &self.batch_buffers;
        let preferred = qp as usize % buffers.len().max(1);
        buffers.iter().skip(preferred).chain(buffers).find_map(|buffer| buffer.try_lock())
    }

    /// A packet that the network refuses counts as lost.
    #[inline]
    pub(crate) fn send(&self, irql: &Passive, route: &Route<Socket<P>>, batch: Batch<'_>) {
        let packets = batch.packets() as u64;
        let (bytes, segment_bytes) = batch.seal(P::crc32, &route.flow);
        let counter = match self.host.network().send(irql, route, bytes, segment_bytes) {
            Ok(()) => Counter::PacketsSent,
            Err(_) => Counter::SendErrors,
        };
        self.counters.add(counter, packets);
    }

    /// Sends a lone ACK or management datagram, which needs no batch buffer.
    pub(crate) fn send_small(
        &self,
        irql: &Passive,
        route: &Route<Socket<P>>,
        headers: &Headers,
        payload: &[u8],
    ) {
        let mut buffer = [0; 288];
        let mut batch = Batch::new(&mut buffer, 1);
        if batch.push_bytes(headers, payload) {
            self.send(irql, route, batch);
        }
    }
}
