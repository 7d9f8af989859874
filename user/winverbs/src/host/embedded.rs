use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use winverbs_abi::{Handle, Status, ring};
use winverbs_embedded::File;
use winverbs_embedded::request::Operation;

use super::{Doorbell, Failure, Host, HostKind, Overlapped};
use crate::log::{self, Level};
use crate::{Error, Result};

pub(crate) fn open() -> Result<Box<dyn Host>> {
    let error = |status| Error::driver("start the embedded driver", status);
    winverbs_embedded::set_log(|line| log::write(Level::Warn, line));
    let failure = match File::open_or_explain() {
        Ok(file) => return Ok(Box::new(Arc::new(file))),
        Err(failure) => failure,
    };
    let explanation = match failure.status {
        Status::ROCE_PORT_IN_USE if cfg!(windows) => {
            Some("if that is the installed driver, use it or remove it")
        }
        Status::ROCE_PORT_IN_USE => Some("Soft-RoCE takes it on every address; remove its links"),
        Status::LOOPBACK_DOWN if cfg!(target_os = "linux") => Some("run `ip link set lo up`"),
        _ => failure.detail.as_deref(),
    };
    Err(explanation.into_iter().fold(error(failure.status), Error::explained))
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes, ring::ALIGNMENT).ok().filter(|_| bytes != 0)
}

impl Host for Arc<File> {
    fn kind(&self) -> HostKind {
        HostKind::Embedded
    }

    fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
        Ok(File::call(self, code, input, output)?)
    }

    unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        output_capacity: usize,
    ) -> Result<Box<dyn Overlapped>, Status> {
        // SAFETY: the caller makes the same promise.
        let operation = unsafe { File::submit(self, code, input, output_capacity) }?;
        Ok(Box::new(Submitted { operation, file: self.clone() }))
    }

    fn doorbell(&self, qp: Handle) -> Result<Doorbell, Status> {
        let doorbell = File::doorbell(self, qp)?;
        Ok(Box::new(move || doorbell.ring()))
    }

    fn progress(&self, will_poll_again: bool) {
        File::progress(self, will_poll_again);
    }

    fn stop_polling(&self) {
        File::stop_polling(self);
    }

    fn has_lost_descriptors(&self) -> bool {
        File::has_lost_descriptors(self)
    }

    fn set_faults(&self, plan: winverbs_embedded::faults::Plan) -> bool {
        File::set_faults(self, plan);
        true
    }

    fn injected_faults(&self) -> u64 {
        File::injected_faults(self)
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        // SAFETY: the layout is not empty.
        NonNull::new(unsafe { std::alloc::alloc_zeroed(layout(bytes)?) })
    }

    unsafe fn free(&self, start: NonNull<u8>, bytes: usize) {
        if let Some(layout) = layout(bytes) {
            // SAFETY: the caller promises that `allocate` made it, with this layout.
            unsafe { std::alloc::dealloc(start.as_ptr(), layout) };
        }
    }
}

struct Submitted {
    operation: Arc<Operation>,
    file: Arc<File>,
}

impl Overlapped for Submitted {
    fn status(&self) -> Status {
        self.operation.status()
    }

    fn read_output(&self, into: &mut [u8]) {
        self.operation.read_output(into);
    }

    fn cancel(&self) {
        self.file.cancel(&self.operation);
    }

    fn sleep(&self, deadline: Option<Instant>) {
        self.file.wait(&self.operation, deadline);
    }

    fn on_completion(&self, callback: super::Callback) {
        self.operation.on_completion(callback);
    }
}
