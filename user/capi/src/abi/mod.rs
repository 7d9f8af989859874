//! The ABI of rdma-core, with this crate's pointers and objects.

#[cfg(test)]
mod check;

use libc::timespec as Timespec;
pub(crate) use winverbs_rdma_core::*;

use crate::pointer::{Object, Out, Ref};
use crate::sys::{Condition, Lock};

winverbs_rdma_core::declare!();

/// Invariant: this thread is between `wr_start` and `wr_complete` on the queue pair. Only C makes one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Building(Ref<Qp>);

impl Building {
    pub(crate) fn pointer(self) -> Ref<Qp> {
        self.0
    }
}

// What C's pointers lead to. The modules that make these say what follows the public part.
pub(crate) type Ah = Object<ibv_ah>;
pub(crate) type Channel = Object<rdma_event_channel>;
pub(crate) type CompChannel = Object<ibv_comp_channel>;
pub(crate) type Cq = Object<ibv_cq_ex>;
pub(crate) type Device = Object<ibv_device>;
pub(crate) type Event = Object<rdma_cm_event>;
pub(crate) type Id = Object<rdma_cm_id>;
pub(crate) type Mr = Object<ibv_mr>;
pub(crate) type Mw = Object<ibv_mw>;
pub(crate) type Pd = Object<ibv_pd>;
pub(crate) type Qp = Object<ibv_qp_ex>;
pub(crate) type Srq = Object<ibv_srq>;
pub(crate) type Td = Object<ibv_td>;
