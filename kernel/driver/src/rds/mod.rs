//! RDS: a node for each local address that has a socket, shared by all providers.
//!
//! A node owns queue pairs and endpoints as a provider does. Its queue pairs pull their work from
//! the protocol, under their own locks. All that concerns endpoints is left to the engine.

mod links;

mod socket;

use alloc::vec::Vec;
use core::net::IpAddr;

use winverbs_abi::{Status, limits};
use winverbs_framework::heap::{self, Map};
use winverbs_framework::{Lock, Passive, Pin, Platform, Shared, TryLock};
use winverbs_rds::{Options, Quotas, SocketId, wire};

use crate::cm::{ConnectionManager, Endpoint, ListenResources};
use crate::device::adapter::Adapter;
use crate::device::timer::{SharedTimer, TimerOwner};
use crate::queue::rds::{RdsQueues, RdsState};
use crate::queue::waiters::Waiters;
use links::RdsLink;

pub(crate) use socket::RdsSocket;

pub(crate) struct Rds<P: Platform> {
    /// A node gains its first socket, and ends after its last, under this lock.
    nodes: Lock<P, Nodes<P>>,
    quotas: Quotas,
}

struct Nodes<P: Platform> {
    all: Vec<Shared<Node<P>>>,
    last_id: u32,
}

pub(crate) struct Node<P: Platform> {
    id: u32,
    pub(crate) address: IpAddr,
    pub(crate) adapter: Shared<Adapter<P>>,
    listener: Shared<Endpoint<P>>,
    serving: TryLock<()>,
    /// Sorted by their ids.
    links: Lock<P, Vec<RdsLink<P>>>,
    pub(crate) queues: Shared<RdsQueues<P>>,
}

type Joined<P> = (Shared<Node<P>>, Result<SocketId, Status>);

impl<P: Platform> Rds<P> {
    pub(crate) fn new() -> Result<Self, Status> {
        Ok(Self { nodes: Lock::new(Nodes { all: Vec::new(), last_id: 0 }), quotas: Quotas::new()? })
    }

    #[inline(never)]
    pub(crate) fn handle_timer(&self, irql: &Passive, manager: &ConnectionManager<P>, id: u32) {
        if let Some(node) = self.find(|node| node.id == id) {
            node.serve(irql, manager);
        }
    }

    /// Lets go of a pin before it is revoked, so that no link fails for want of its pages.
    pub(crate) fn release_pin(&self, manager: &ConnectionManager<P>, pin: &Shared<Pin>) {
        // Whoever uses a pin holds a count of it.
        for node in self.each_node().take_while(|_| Shared::strong_count(pin) > 1) {
            node.queues.change(manager, |state| state.protocol.revoke(|piece| piece.is_in(pin)));
        }
    }

    pub(crate) fn send_final_messages(&self, irql: &Passive, manager: &ConnectionManager<P>) {
        self.each_node().for_each(|node| node.send_final_messages(irql, manager));
    }

    /// Holds no lock between two of them.
    fn each_node(&self) -> impl Iterator<Item = Shared<Node<P>>> {
        core::iter::successors(self.find(|_| true), |last| self.find(|node| node.id > last.id))
    }

    /// The oldest that is `wanted`.
    fn find(&self, wanted: impl Fn(&Node<P>) -> bool) -> Option<Shared<Node<P>>> {
        self.nodes.read().all.iter().find(|node| wanted(node)).cloned()
    }

    /// Joins the address's node, or starts it.
    pub(crate) fn bind(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        place: (Shared<Adapter<P>>, IpAddr, u16),
        options: Options,
        waiters: Shared<Waiters<P>>,
    ) -> Result<(Shared<Node<P>>, SocketId), Status> {
        let (node, bound) = self.join(irql, manager, place, options, waiters)?;
        let id = bound.inspect_err(|_| self.end_if(irql, manager, &node, is_deserted))?;
        Ok((node, id))
    }

    /// If the inner result is a failure, the node may be without a socket.
    #[inline(never)]
    fn join(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        (adapter, address, port): (Shared<Adapter<P>>, IpAddr, u16),
        options: Options,
        waiters: Shared<Waiters<P>>,
    ) -> Result<Joined<P>, Status> {
        // This may sleep, so it comes before the lock, and is for nothing if the node exists.
        let resources =
            ListenResources::open(irql, manager, &adapter, address, wire::service_port(address));
        let resources = resources.map_err(taken_by_another_process)?;
        let mut nodes = self.nodes.lock();
        let node = match nodes.all.iter().find(|node| node.address == address) {
            Some(node) if Shared::ptr_eq(&node.adapter, &adapter) => node.clone(),
            Some(_) => return Err(Status::ADDRESS_ALREADY_EXISTS),
            None => self.start_node(manager, &mut nodes, (adapter, address), resources)?,
        };
        let mut state = node.queues.state.lock();
        let bound = state.waiters.reserve().and_then(|()| {
            let id = state.protocol.bind(port, options, manager.host.random())?;
            state.waiters.insert(id.port, waiters).map(|()| id)
        });
        drop(state);
        Ok((node, bound))
    }

    #[inline(never)]
    fn start_node(
        &self,
        manager: &ConnectionManager<P>,
        nodes: &mut Nodes<P>,
        (adapter, address): (Shared<Adapter<P>>, IpAddr),
        resources: ListenResources<P>,
    ) -> Result<Shared<Node<P>>, Status> {
        let id = nodes.last_id.checked_add(1).filter(|_| nodes.all.len() < limits::RDS_ADDRESSES);
        let id = id.ok_or(Status::RDS_SOCKET_LIMIT)?;
        nodes.all.try_reserve(1).map_err(heap::exhausted)?;
        let timer = heap::share(SharedTimer::new())?;
        let node = crate::apart(|| {
            heap::share(Node {
                id,
                address,
                adapter,
                listener: Endpoint::for_driver(&timer)?,
                serving: TryLock::new(()),
                links: Lock::new(Vec::new()),
                queues: heap::share(RdsQueues {
                    timer,
                    state: Lock::new(RdsState {
                        protocol: winverbs_rds::Node::new(address, self.quotas.clone())?,
                        waiters: Map::new(manager.host.random()),
                        has_ended: false,
                    }),
                })?,
            })
        })?;
        node.queues.timer.start(manager, TimerOwner::Rds { id })?;
        let listening = Endpoint::listen_at(&node.listener, manager, resources);
        listening
            .map_err(taken_by_another_process)
            .inspect_err(|_| node.queues.timer.stop(manager))?;
        nodes.last_id = id;
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        nodes.all.push(node.clone());
        Ok(node)
    }

    /// Gives up the node's address and its links, once.
    fn end_if(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        node: &Node<P>,
        is_over: impl FnOnce(&RdsState<P>) -> bool,
    ) {
        let mut nodes = self.nodes.lock();
        let mut state = node.queues.state.lock();
        if state.has_ended || !is_over(&state) {
            return;
        }
        state.has_ended = true;
        drop(state);
        nodes.all.retain(|other| other.id != node.id);
        node.listener.stop_listening_silently(manager);
        drop(nodes);
        node.queues.timer.stop(manager);
        node.end_links(irql, manager);
    }
}

fn taken_by_another_process(status: Status) -> Status {
    if matches!(status, Status::ADDRESS_ALREADY_EXISTS | Status::PORT_HELD_EVERYWHERE) {
        Status::RDS_ADDRESS_TAKEN
    } else {
        status
    }
}

fn is_deserted<P: Platform>(state: &RdsState<P>) -> bool {
    !state.protocol.has_sockets()
}
