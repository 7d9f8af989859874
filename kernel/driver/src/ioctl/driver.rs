//! What all providers on a host share.

use alloc::vec::Vec;

use winverbs_abi::{Status, limits};
use winverbs_framework::network::Interface;
use winverbs_framework::{
    Account, HandleTable, Instant, Lock, Opener, Passive, Platform, Shared, UserId, heap,
};

use super::objects::{Object, Objects};
use crate::cm::ConnectionManager;
use crate::device::Devices;
use crate::device::snapshot::DeviceSnapshot;
use crate::engine::Engine;
use crate::path::Paths;
use crate::qp::QueuePairs;

type Registration<P> = (Shared<Objects<P>>, Opener);

pub struct Driver<P: Platform> {
    account: Shared<Account>,
    /// The accounts of users, of which some may have nothing open any more.
    users: Lock<P, Vec<(UserId, Shared<Account>)>>,
    pub(crate) providers: Lock<P, HandleTable<Registration<P>>>,
    pub(crate) engine: Engine<P>,
}

impl<P: Platform> Driver<P> {
    #[inline(never)]
    pub fn new(host: P) -> Result<Shared<Self>, Status> {
        Self::with_pkeys(host, Vec::new())
    }

    pub fn devices(&self) -> Result<Vec<DeviceSnapshot>, Status> {
        let mut all = Vec::new();
        for adapter in self.engine.adapters.read().iter() {
            heap::push(&mut all, DeviceSnapshot::of(adapter)?)?;
        }
        Ok(all)
    }

    /// Every port's partition table starts with `pkeys`, unless that is empty.
    #[inline(never)]
    pub fn with_pkeys(host: P, pkeys: Vec<u16>) -> Result<Shared<Self>, Status> {
        let account = Account::for_machine(&host)?;
        let qps = QueuePairs::new(Paths::new(Devices::new(host, pkeys)?)?);
        let engine = Engine::new(ConnectionManager::new(qps))?;
        heap::share(Self {
            account,
            users: Lock::new(Vec::new()),
            providers: Lock::new(HandleTable::new(limits::OBJECTS)),
            engine,
        })
    }

    pub fn host(&self) -> &P {
        &self.engine.host
    }

    /// What all connections hold to recover from loss and reordering.
    pub fn recovery_bytes(&self) -> usize {
        self.engine.budget.used()
    }

    /// What all providers hold together.
    pub fn account(&self) -> &Account {
        &self.account
    }

    pub(crate) fn account_of(&self, user: &UserId) -> Result<Shared<Account>, Status> {
        let mut users = self.users.lock();
        users.retain(|(_, account)| Shared::strong_count(account) > 1);
        if let Some((_, account)) = users.iter().find(|(known, _)| known == user) {
            return Ok(account.clone());
        }
        let account = Account::for_user(&self.account)?;
        heap::push(&mut users, (*user, account.clone())).map(|()| account)
    }

    /// Does a bounded amount of work, and tells whether there was any. Any thread may call it at
    /// any time. The host calls it again until it finds none, and then when a packet arrives or
    /// [`next_deadline`](Self::next_deadline) comes.
    pub fn step(&self, irql: &Passive) -> bool {
        self.receive(irql) | self.serve_deadlines(irql)
    }

    /// The first half of a [`step`](Self::step), which reads no clock while nothing arrives.
    #[inline]
    pub fn receive(&self, irql: &Passive) -> bool {
        self.engine.receive(irql, 0)
    }

    /// The same on any of the network's lanes, which threads may serve side by side.
    #[inline]
    pub fn receive_on(&self, irql: &Passive, lane: usize) -> bool {
        self.engine.receive(irql, lane)
    }

    /// The second half of a [`step`](Self::step).
    pub fn serve_deadlines(&self, irql: &Passive) -> bool {
        self.engine.serve_deadlines(irql)
    }

    pub fn next_deadline(&self) -> Instant {
        self.engine.timers.earliest()
    }

    /// Brings the devices in line with all of the machine's interfaces. The host makes one such
    /// call at a time. After a failure some devices or addresses are missing until the next.
    pub fn set_interfaces(&self, irql: &Passive, all: &[Interface<'_>]) -> Result<(), Status> {
        let (engine, result) = (&self.engine, self.engine.update_adapters(all));
        self.for_each_object(|object| match object {
            Object::Device(device) => device.deliver_events(),
            Object::Cq(cq) => cq.handle_adapter_change(),
            Object::Srq(srq) => srq.handle_adapter_change(),
            Object::Qp(qp) => qp.handle_adapter_change(irql, engine),
            Object::Endpoint(endpoint) => endpoint.handle_adapter_change(irql, engine),
            Object::RdsSocket(socket) => socket.handle_adapter_change(irql, engine, &engine.rds),
            Object::Pd(_)
            | Object::Region { .. }
            | Object::Window { .. }
            | Object::AddressHandle => {}
        });
        result
    }

    /// Sends the ACKs and CM messages that are owed, for a host that is about to end without
    /// closing its providers. It completes no request.
    pub fn send_final_messages(&self, irql: &Passive) {
        self.for_each_object(|object| {
            if let Object::Qp(qp) = object {
                qp.send_final_ack(irql, &self.engine);
            }
        });
        self.for_each_object(|object| {
            if let Object::Endpoint(endpoint) = object {
                endpoint.disconnect_on_exit(irql, &self.engine);
            }
        });
        self.engine.rds.send_final_messages(irql, &self.engine);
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
}
