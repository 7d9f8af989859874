//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use winverbs_abi::ring::Segment;
use winverbs_abi::{Handle, Status};
use winverbs_locks::Mutex;

use super::post::receive_request;
use crate::failure::Result;
use crate::ffi::*;
use crate::memory::Domain;
use crate::operation::{Operation, Waiting};

/// Invariant: `raw` is valid until this is dropped.
pub struct SharedQueue {
    pub(crate) raw: Foreign<ibv_srq>,
    post: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    depth: AtomicU32,
    /// With the limit that they wait for.
    waiting: Mutex<(Waiting, u32)>,
    pub(crate) domain: Arc<Domain>,
}

const FEATURE: &str = "shared receive queues";

impl SharedQueue {
    pub(crate) fn new(
        domain: Arc<Domain>,
        handle: Handle,
        depth: usize,
        segments: usize,
    ) -> Result<Self> {
        let device = &domain.device;
        let post = device.operations().post_srq_recv.filter(|_| device.limits.max_srq > 0);
        let post = post.ok_or_else(|| device.lacks(FEATURE))?;
        let depth = device.granted_depth(depth, device.limits.max_srq_wr)?;
        device.check_limit(Status::SEGMENT_LIMIT, segments, device.limits.max_srq_sge)?;
        let attr = ibv_srq_attr { max_wr: depth, max_sge: segments.max(1) as u32, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { srq_context: context_of(handle), attr };
        // SAFETY: the domain is valid, and so are the attributes.
        let raw = unsafe { (device.libraries.ibv_create_srq)(domain.raw.0, &mut wanted) };
        let raw = device.made("ibv_create_srq", FEATURE, raw)?;
        Ok(Self { raw, post, depth: depth.into(), waiting: <_>::default(), domain })
    }

    pub fn depth(&self) -> u32 {
        self.depth.load(Relaxed)
    }

    pub fn resize(&self, depth: usize) -> Result<()> {
        let device = &self.domain.device;
        if !device.has(IBV_DEVICE_SRQ_RESIZE) {
            return Err(device.lacks("way to resize a shared receive queue"));
        }
        let max_wr = device.granted_depth(depth, device.limits.max_srq_wr)?;
        self.modify(ibv_srq_attr { max_wr, ..<_>::default() }, IBV_SRQ_MAX_WR)?;
        self.depth.store(max_wr, Relaxed);
        Ok(())
    }

    /// # Safety
    /// The device may write to the segments until the receive has completed, or this is dropped.
    #[inline]
    pub unsafe fn post(&self, id: u64, segments: &[Segment]) -> Result<()> {
        let (mut request, mut refused) = (receive_request(id, segments), std::ptr::null_mut());
        // SAFETY: the queue and the request are valid, and the caller answers for the memory.
        let code = unsafe { (self.post)(self.raw.0, &mut request, &mut refused) };
        self.domain.device.check("ibv_post_srq_recv", code)
    }

    pub(crate) fn wait_for_limit(&self, srq_limit: u32, operation: &Arc<Operation>) -> Result<()> {
        let (waiting, limit) = &mut *self.waiting.lock();
        self.modify(ibv_srq_attr { srq_limit, ..<_>::default() }, IBV_SRQ_LIMIT)?;
        *limit = srq_limit;
        waiting.add(operation);
        Ok(())
    }

    /// 0 while nobody waits for it.
    pub(crate) fn limit(&self) -> u32 {
        let (waiting, limit) = &*self.waiting.lock();
        if waiting.is_empty() { 0 } else { *limit }
    }

    pub(crate) fn end_waits(&self, result: Result<()>) {
        self.waiting.lock().0.end_all(&result.map(|()| &[][..]));
    }

    fn modify(&self, mut attributes: ibv_srq_attr, mask: u32) -> Result<()> {
        let device = &self.domain.device;
        // SAFETY: the queue is valid, and so are the attributes.
        device.check("ibv_modify_srq", unsafe {
            (device.libraries.ibv_modify_srq)(self.raw.0, &mut attributes, mask)
        })
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs keep it alive, so they have gone.
        unsafe { (self.domain.device.libraries.ibv_destroy_srq)(self.raw.0) };
    }
}
