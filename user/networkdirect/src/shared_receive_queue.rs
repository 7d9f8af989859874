//! `IND2SharedReceiveQueue`.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use windows_core::{HRESULT, implement};
use winverbs_abi::limits::{QUEUE_DEPTH, SEGMENTS};
use winverbs_locks::Mutex;

use crate::affinity;
use crate::call::{guard, guard_status};
use crate::domain::Domain;
use crate::overlapped::{Requests, implement_overlapped};
use crate::spi::*;
use crate::status::{Result, Status, require};
use crate::work::{list_of, write_receive};

#[implement(IND2SharedReceiveQueue, Agile = false)]
pub(crate) struct SharedReceiveQueue {
    requests: Requests,
    pub(crate) srq: winverbs::SharedReceiveQueue,
    threshold: Arc<Mutex<Threshold>>,
    pub(crate) domain: Arc<Domain>,
}

#[derive(Default)]
struct Threshold {
    /// With 0, notifications wait for a later `Modify`.
    receives: usize,
    /// Those notifications. They take their place in the driver once there is a threshold.
    waiting: Vec<Weak<Waker>>,
}

implement_overlapped!(SharedReceiveQueue_Impl);

impl SharedReceiveQueue {
    pub(crate) fn new(
        domain: &Arc<Domain>,
        file: HANDLE,
        [depth, segments, threshold]: [u32; 3],
    ) -> Result<Self> {
        let requests = Requests::on(&domain.files, file)?;
        require((1..=QUEUE_DEPTH).contains(&depth), Status::parameter(3))?;
        require(segments <= SEGMENTS, Status::parameter(4))?;
        let srq = domain.pd.create_srq(depth as usize, segments.max(1) as usize)?;
        let threshold = Threshold { receives: threshold as usize, waiting: Vec::new() };
        Ok(Self { requests, srq, threshold: Arc::new(threshold.into()), domain: domain.clone() })
    }
}

/// Waits until there is one.
async fn current(threshold: &Mutex<Threshold>) -> usize {
    // The list does not keep a notification that has been cancelled.
    let mut listed = None;
    poll_fn(|context| {
        let mut threshold = threshold.lock();
        if threshold.receives != 0 {
            return Poll::Ready(threshold.receives);
        }
        let waker = listed.insert(Arc::new(context.waker().clone()));
        threshold.waiting.retain(|waker| waker.strong_count() > 0);
        threshold.waiting.push(Arc::downgrade(waker));
        Poll::Pending
    })
    .await
}

impl IND2SharedReceiveQueue_Impl for SharedReceiveQueue_Impl {
    unsafe fn GetNotifyAffinity(&self, group: *mut u16, affinity: *mut usize) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { affinity::report(group, affinity) }
    }

    unsafe fn Modify(&self, depth: u32, threshold: u32) -> HRESULT {
        guard(|| {
            require(depth <= QUEUE_DEPTH, Status::INVALID_PARAMETER)?;
            if depth != 0 {
                // SAFETY: all of this crate's queue pairs post on raw rings.
                let outstanding = unsafe { self.srq.raw() }.post(|ring| ring.outstanding());
                require(outstanding <= depth, Status::BUFFER_OVERFLOW)?;
                self.srq.resize(depth as usize)?;
            }
            if threshold == 0 {
                return Ok(());
            }
            let receives = threshold as usize;
            let new = Threshold { receives, waiting: Vec::new() };
            let earlier = std::mem::replace(&mut *self.threshold.lock(), new);
            earlier.waiting.iter().filter_map(Weak::upgrade).for_each(|waker| waker.wake_by_ref());
            // The limit given last holds for all who wait, and outlasts the wait that has given it.
            drop(self.srq.start_wait_for_limit(receives.min(self.srq.depth()))?);
            Ok(())
        })
    }

    unsafe fn Notify(&self, overlapped: *mut OVERLAPPED) -> HRESULT {
        guard_status(|| {
            // SAFETY: by the contract.
            let request = unsafe { self.requests.prepare(overlapped) }?;
            let (srq, threshold) = (self.srq.clone(), self.threshold.clone());
            Ok(request.start(async move {
                let receives = current(&threshold).await;
                Ok(srq.start_wait_for_limit(receives.min(srq.depth()))?.await?)
            }))
        })
    }

    unsafe fn Receive(&self, context: usize, list: *const Sge, count: u32) -> HRESULT {
        // SAFETY: the list is as the contract says, all of this crate's queue pairs post on raw rings,
        // and `post` holds the ring's lock.
        guard(|| unsafe {
            let list = list_of(list, count)?;
            self.srq.raw().post(|ring| write_receive(ring, context, list))
        })
    }
}
