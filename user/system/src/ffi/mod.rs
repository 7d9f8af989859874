//! libibverbs and librdmacm: their structures, their functions, and the ids of the second.

pub(crate) mod id;
mod libraries;

use libc::{pthread_cond_t as Condition, pthread_mutex_t as Lock, timespec as Timespec};
pub(crate) use libraries::{Libraries, libraries};
pub(crate) use winverbs_rdma_core::*;

winverbs_rdma_core::declare!();

type Ref<T> = *mut T;
type Out<T> = *mut T;
type Building = Ref<Qp>;
type Ah = ibv_ah;
type Channel = rdma_event_channel;
type CompChannel = ibv_comp_channel;
type Cq = ibv_cq_ex;
type Device = ibv_device;
type Event = rdma_cm_event;
type Id = rdma_cm_id;
type Mr = ibv_mr;
type Mw = ibv_mw;
type Pd = ibv_pd;
type Qp = ibv_qp;
type Srq = ibv_srq;
type Td = ibv_td;

/// An object that one of the libraries has made. Its owner says for how long it is valid.
pub(crate) struct Foreign<T>(pub(crate) *mut T);

// SAFETY: both libraries let any thread use any object.
unsafe impl<T> Send for Foreign<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Foreign<T> {}

impl<T> Foreign<T> {
    /// With the errno, if the call that has just returned `made` has failed.
    pub(crate) fn new(made: *mut T) -> Result<Self, i32> {
        if made.is_null() { Err(crate::failure::last_errno()) } else { Ok(Self(made)) }
    }
}

/// A handle as the context of an object. An event then names no memory, which may have been freed.
pub(crate) fn context_of(handle: winverbs_abi::Handle) -> *mut std::ffi::c_void {
    std::ptr::without_provenance_mut(handle.0 as usize)
}

pub(crate) fn handle_of(context: *mut std::ffi::c_void) -> winverbs_abi::Handle {
    winverbs_abi::Handle(context.addr() as u64)
}

impl From<winverbs_abi::Gid> for ibv_gid {
    fn from(gid: winverbs_abi::Gid) -> Self {
        Self { halves: zerocopy::transmute!(gid.bytes) }
    }
}

impl From<ibv_gid> for winverbs_abi::Gid {
    fn from(gid: ibv_gid) -> Self {
        Self { bytes: zerocopy::transmute!(gid.halves) }
    }
}

/// So that reading events never waits. `descriptor` must be open.
pub(crate) fn set_nonblocking(descriptor: std::ffi::c_int) {
    // SAFETY: the call takes no memory.
    unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_NONBLOCK) };
}
