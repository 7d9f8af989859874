//! Completion queues.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use winverbs_abi::ring::{Arm, CompletionEntry, CompletionKind, WorkStatus};
use winverbs_abi::{Handle, QpKind, Status};
use winverbs_locks::Mutex;

use crate::device::Device;
use crate::failure::{Failure, Result};
use crate::ffi::*;
use crate::operation::{Operation, Waiting};

/// Invariant: `raw` is valid until this is dropped.
pub struct CompletionQueue {
    pub(crate) raw: Foreign<ibv_cq_ex>,
    poll: unsafe extern "C" fn(*mut ibv_cq_ex, c_int, *mut ibv_wc) -> c_int,
    /// The status that has stopped it.
    failure: AtomicU32,
    depth: AtomicU32,
    /// For completions, and for a failure alone.
    waiting: Mutex<[Waiting; 2]>,
    pub(crate) device: Arc<Device>,
}

/// A completion, as the device has written it.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Polled(ibv_wc);

impl CompletionQueue {
    pub(crate) fn new(device: Arc<Device>, handle: Handle, depth: usize) -> Result<Self> {
        let depth = device.granted_depth(depth, device.limits.max_cqe)?;
        let poll = device.operations().poll_cq.ok_or_else(|| device.lacks("completion queues"))?;
        let (create, context) = (device.libraries.ibv_create_cq, device.context.raw.0);
        // SAFETY: the context and the channel are valid.
        let raw =
            unsafe { create(context, depth as c_int, context_of(handle), device.channel.0, 0) };
        let raw = device.made("ibv_create_cq", "completion queues", raw)?;
        Ok(Self {
            raw,
            poll,
            failure: 0.into(),
            depth: depth.into(),
            waiting: <_>::default(),
            device,
        })
    }

    pub fn depth(&self) -> u32 {
        self.depth.load(Relaxed)
    }

    /// The most that it can hold, which may be more than its depth.
    pub fn capacity(&self) -> usize {
        // SAFETY: by the invariant.
        unsafe { (*self.raw.0).cqe }.max(0) as usize
    }

    pub fn resize(&self, depth: usize) -> Result<()> {
        let device = &self.device;
        let depth = device.granted_depth(depth, device.limits.max_cqe)?;
        // SAFETY: by the invariant.
        let code = unsafe { (device.libraries.ibv_resize_cq)(self.raw.0, depth as c_int) };
        device.check("ibv_resize_cq", code).map_err(|failure| match failure.status {
            Status::UNSUPPORTED => device.lacks("way to resize a completion queue"),
            Status::INVALID_PARAMETER if depth < self.depth() => Status::QUEUE_TOO_SMALL.into(),
            _ => failure,
        })?;
        self.depth.store(depth, Relaxed);
        Ok(())
    }

    /// Fills the start of `room`. After a failure it is empty, and [`check`](Self::check) fails.
    #[inline(always)]
    pub fn poll<'a>(&self, room: &'a mut [Polled]) -> &'a [Polled] {
        let start = room.as_mut_ptr();
        // SAFETY: the queue is valid, and there is room for that many.
        let count = unsafe { (self.poll)(self.raw.0, room.len() as c_int, start.cast()) };
        if count < 0 {
            self.fail(Status::RING_CORRUPT);
            return &[];
        }
        // SAFETY: the provider has written that many.
        unsafe { std::slice::from_raw_parts(start.cast(), count as usize) }
    }

    /// Fails if the queue has stopped.
    #[inline]
    pub fn check(&self) -> Result<(), Status> {
        Status(self.failure.load(Relaxed)).into_result()
    }

    /// Has one of these completions end the operations that wait.
    pub fn arm(&self, arm: Arm) {
        let solicited_only = c_int::from(!arm.contains(Arm::ANY));
        let notify = self.device.operations().req_notify_cq;
        // SAFETY: by the invariant.
        if notify.map(|notify| unsafe { notify(self.raw.0, solicited_only) }) != Some(0) {
            self.waiting.lock()[0].fail_all(self.device.lacks("events for this completion queue"));
        }
    }

    /// For a flush that is about to begin. Soft-RoCE does not count failed work as solicited.
    pub(super) fn expect_failures(&self) {
        if !self.waiting.lock()[0].is_empty() {
            self.arm(Arm::ANY);
        }
    }

    pub(crate) fn wait(&self, errors_only: bool, operation: &Arc<Operation>) -> Result<()> {
        let mut waiting = self.waiting.lock();
        self.check()?;
        waiting[usize::from(errors_only)].add(operation);
        Ok(())
    }

    pub(crate) fn handle_completion(&self) {
        self.waiting.lock()[0].end_all(&Ok(&[]));
    }

    #[cold]
    pub(crate) fn fail(&self, status: Status) {
        let _ = self.failure.compare_exchange(0, status.0, Relaxed, Relaxed);
        self.waiting.lock().iter_mut().for_each(|waiting| waiting.fail_all(Failure::from(status)));
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs keep it alive, so they have gone.
        unsafe { (self.device.libraries.ibv_destroy_cq)(self.raw.0) };
    }
}

/// Of failed work, a device gives only the id, the status and the queue pair's number.
impl Polled {
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    #[inline(always)]
    pub fn has_succeeded(&self) -> bool {
        self.0.status == WorkStatus::Success as u32
    }

    pub fn status(&self) -> WorkStatus {
        match self.0.status {
            IBV_WC_LOC_ACCESS_ERR => WorkStatus::LocalProtection,
            IBV_WC_RESP_TIMEOUT_ERR => WorkStatus::RetryExceeded,
            status => WorkStatus::from_code(status).unwrap_or(WorkStatus::Device),
        }
    }

    /// The flags that mean something on a queue pair of this kind. Soft-RoCE claims a routing header on
    /// connections too.
    pub fn flags_for(kind: QpKind) -> u32 {
        match kind {
            QpKind::Datagram => IBV_WC_GRH | IBV_WC_WITH_IMM,
            _ => IBV_WC_WITH_IMM | IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK,
        }
    }

    /// Writes what a receive that has succeeded says of its message, with [its flags](Self::flags_for).
    /// Returns the bytes that it has placed in the receive's memory.
    #[inline(always)]
    pub fn describe_receive(&self, known_flags: u32, entry: &mut CompletionEntry) -> u32 {
        // SAFETY: an entry begins as this is laid out, and any bytes are valid in it.
        unsafe { std::ptr::copy_nonoverlapping(self, std::ptr::from_mut(entry).cast(), 1) };
        entry.flags &= known_flags;
        let flags = entry.flags;
        if flags > IBV_WC_GRH {
            if flags & IBV_WC_WITH_IMM != 0 {
                entry.immediate = u32::from_be(entry.immediate);
            }
            // Soft-RoCE tells of an invalidation with the kernel's bit, which libibverbs has for datagrams.
            if flags & IBV_WC_IP_CSUM_OK != 0 {
                entry.flags = IBV_WC_WITH_INV;
            }
            if entry.kind == CompletionKind::ReceiveWrite as u32 {
                return 0;
            }
        }
        entry.length
    }
}
