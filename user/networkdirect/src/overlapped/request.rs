//! The requests of one object.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;

use windows_core::HRESULT;

use super::block::Block;
use super::file::{File, Files};
use super::task::{Task, Tasks};
use crate::call::{guard, guard_status};
use crate::spi::{HANDLE, OVERLAPPED};
use crate::status::{Result, Status};

/// Dropping it cancels them.
pub(crate) struct Requests {
    file: Arc<File>,
    tasks: Tasks,
    /// The program has waited for the latest request in `GetOverlappedResult`.
    is_awaited: AtomicBool,
}

/// One that has not started. Dropping it reports nothing, so the call can still be refused.
pub(crate) struct Request<'a> {
    requests: &'a Requests,
    block: Block,
    also_in: Option<&'a Tasks>,
}

impl Requests {
    pub(crate) fn on(files: &Files, file: HANDLE) -> Result<Self> {
        Ok(Self { file: files.find(file)?, tasks: Tasks::default(), is_awaited: false.into() })
    }

    /// # Safety
    /// `overlapped` must be null, or stay valid until the request has completed.
    pub(crate) unsafe fn prepare(&self, overlapped: *mut OVERLAPPED) -> Result<Request<'_>> {
        // SAFETY: the caller makes the same promise.
        let block = unsafe { Block::new(overlapped) }?;
        self.file.reset_event(&block)?;
        Ok(Request { requests: self, block, also_in: None })
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    pub(crate) fn cancel(&self) -> HRESULT {
        guard(|| {
            self.tasks.cancel();
            Ok(())
        })
    }

    /// # Safety
    /// `overlapped` must be null or valid.
    pub(crate) unsafe fn result(&self, overlapped: *mut OVERLAPPED, wait: bool) -> HRESULT {
        guard_status(|| {
            // SAFETY: as the caller promises.
            let block = unsafe { Block::new(overlapped) }?;
            if wait {
                self.is_awaited.store(true, Relaxed);
                block.wait();
            }
            Ok(block.status())
        })
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.tasks.cancel();
    }
}

impl<'a> Request<'a> {
    /// Has it cancelled with these tasks too.
    pub(crate) fn also_in(self, tasks: &'a Tasks) -> Self {
        Self { also_in: Some(tasks), ..self }
    }

    /// Returns `ND_PENDING`. The program is told when the future ends, which may be within this call.
    pub(crate) fn start(self, future: impl Future<Output = Result> + Send + 'static) -> Status {
        let (file, Self { requests, block, also_in }) = (self.requests.file.clone(), self);
        requests.is_awaited.store(false, Relaxed);
        block.set_status(Status::PENDING);
        let task = Task::new(future, move |status| file.report(block, status));
        also_in.into_iter().chain([&requests.tasks]).for_each(|tasks| tasks.add(&task));
        task.wake();
        Status::PENDING
    }

    /// The same, for work that is done.
    pub(crate) fn succeed(self) -> Status {
        self.requests.file.report(self.block, Status::SUCCESS);
        Status::PENDING
    }
}
