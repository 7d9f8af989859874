//! An RDS socket: a port of a node, and the requests that wait on it.

use core::cell::Cell;

use winverbs_abi::Status;
use winverbs_framework::{Passive, Platform, Shared};
use winverbs_rds::SocketId;

use super::{Node, Rds, is_deserted};
use crate::cm::ConnectionManager;
use crate::queue::waiters::Waiters;

pub(crate) struct RdsSocket<P: Platform> {
    pub(crate) node: Shared<Node<P>>,
    pub(crate) id: SocketId,
    pub(crate) waiters: Shared<Waiters<P>>,
}

impl<P: Platform> RdsSocket<P> {
    pub(crate) fn cancel(&self) {
        self.waiters.cancel();
    }

    pub(crate) fn destroy(&self, irql: &Passive, manager: &ConnectionManager<P>, rds: &Rds<P>) {
        self.waiters.end(Status::CANCELLED);
        crate::apart(|| {
            self.node.queues.change(manager, |state| {
                state.protocol.close(self.id);
                state.waiters.remove(&self.id.port);
            })
        });
        rds.end_if(irql, manager, &self.node, is_deserted);
    }

    /// What has arrived, and the notifications of what is lost, can still be received.
    pub(crate) fn handle_adapter_change(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        rds: &Rds<P>,
    ) {
        if !self.node.adapter.has_address(self.node.address) {
            rds.end_if(irql, manager, &self.node, |_| true);
            self.waiters.end(Status::DEVICE_REMOVED);
        }
    }

    /// Counts them by looking at each and taking none.
    pub(crate) fn pending_waits(&self) -> usize {
        let count = Cell::new(0);
        let none = self.waiters.queue.take(|_| count.replace(count.get() + 1) == usize::MAX);
        drop(none);
        count.get()
    }
}
