//! `IND2CompletionQueue`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use windows_core::{HRESULT, implement};
use winverbs::NotifyOn;
use winverbs_abi::limits::CQ_DEPTH;

use crate::affinity;
use crate::call::{guard, guard_status};
use crate::domain::Domain;
use crate::overlapped::{Block, Requests, implement_overlapped};
use crate::results::Results;
use crate::spi::*;
use crate::status::{Result, Status, require};

/// As long as the library's blocking calls spin before they sleep.
const SPIN: Duration = Duration::from_micros(100);

#[implement(IND2CompletionQueue, Agile = false)]
pub(crate) struct CompletionQueue {
    requests: Requests,
    pub(crate) results: Arc<Results>,
    pub(crate) domain: Arc<Domain>,
}

implement_overlapped!(CompletionQueue_Impl);

impl CompletionQueue {
    pub(crate) fn new(domain: &Arc<Domain>, file: HANDLE, depth: u32) -> Result<Self> {
        let requests = Requests::on(&domain.files, file)?;
        require((1..=CQ_DEPTH).contains(&depth), Status::parameter(3))?;
        let results = Arc::new(Results::new(domain.device().create_cq(depth as usize)?));
        Ok(Self { requests, results, domain: domain.clone() })
    }

    /// A nearby peer answers sooner than a thread can sleep and wake.
    fn spin_for_news(&self, on: NotifyOn) -> bool {
        let end = Instant::now() + SPIN;
        while self.results.is_still_empty() && Instant::now() < end {}
        self.results.take_news(on)
    }
}

impl IND2CompletionQueue_Impl for CompletionQueue_Impl {
    unsafe fn GetNotifyAffinity(&self, group: *mut u16, affinity: *mut usize) -> HRESULT {
        // SAFETY: by the contract.
        unsafe { affinity::report(group, affinity) }
    }

    unsafe fn Resize(&self, depth: u32) -> HRESULT {
        guard(|| {
            require((1..=CQ_DEPTH).contains(&depth), Status::INVALID_PARAMETER)?;
            Ok(self.results.cq.resize(depth as usize)?)
        })
    }

    unsafe fn Notify(&self, kind: u32, overlapped: *mut OVERLAPPED) -> HRESULT {
        guard_status(|| {
            let on = match kind {
                ND_CQ_NOTIFY_ERRORS => NotifyOn::Failure,
                ND_CQ_NOTIFY_ANY => NotifyOn::Completion,
                ND_CQ_NOTIFY_SOLICITED => NotifyOn::Solicited,
                _ => return Err(Status::parameter(1)),
            };
            // SAFETY: by the contract.
            let block = unsafe { Block::new(overlapped) }?;
            // For a program that sleeps after each one, this is the start of a blocking call.
            if on == NotifyOn::Completion && self.requests.is_awaited() && self.spin_for_news(on) {
                block.finish(Status::SUCCESS);
                return Ok(Status::SUCCESS);
            }
            // SAFETY: by the contract.
            let request = unsafe { self.requests.prepare(overlapped) }?;
            if self.results.take_news(on) {
                return Ok(request.succeed());
            }
            let (event, results) = (self.results.cq.start_notify(on)?, self.results.clone());
            // The driver reports only what comes after the queue was armed.
            if results.take_news(on) {
                return Ok(request.succeed());
            }
            Ok(request.start(async move {
                event.await?;
                results.take_news(NotifyOn::Completion);
                Ok(())
            }))
        })
    }

    unsafe fn GetResults(&self, results: *mut WorkResult, most: u32) -> u32 {
        let most = if results.is_null() { 0 } else { most as usize };
        // SAFETY: by the contract there is room for `most`.
        let put = |position, result| unsafe { results.add(position).write(result) };
        catch_unwind(AssertUnwindSafe(|| self.results.take(most, put))).unwrap_or(0) as u32
    }
}
