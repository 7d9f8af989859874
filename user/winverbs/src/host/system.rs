//! The machine's own devices, as a host.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use winverbs_abi::Status;
use winverbs_system::{Operation, System};

use super::{Callback, Failure, Host, HostKind, Overlapped};
use crate::thread;

/// With the name of an active device, if there is one. The error says why no device can be used.
pub(super) fn open() -> Result<(Box<dyn Host>, Option<String>), String> {
    let (system, events) = System::open()?;
    thread::spawn("winverbs-system", || events.run()).map_err(|error| error.to_string())?;
    let active = system.active_device();
    Ok((Box::new(Arc::new(system)), active))
}

impl From<winverbs_system::Failure> for Failure {
    fn from(failure: winverbs_system::Failure) -> Self {
        Self { status: failure.status, detail: failure.detail }
    }
}

impl Host for Arc<System> {
    fn kind(&self) -> HostKind {
        HostKind::System
    }

    fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
        Ok(System::call(self, code, input, output)?)
    }

    unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        _: usize,
    ) -> Result<Box<dyn Overlapped>, Status> {
        // SAFETY: the caller makes the same promise.
        let operation = unsafe { System::submit(self, code, input) }.map_err(|why| why.status)?;
        Ok(Box::new(Submitted { operation, system: self.clone() }))
    }

    fn system(&self) -> Option<&System> {
        Some(self)
    }

    fn address_modulus(&self) -> usize {
        self.page_bytes()
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        System::allocate(self, bytes)
    }

    unsafe fn free(&self, start: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller makes the same promise.
        unsafe { System::free(self, start, bytes) }
    }
}

struct Submitted {
    operation: Arc<Operation>,
    system: Arc<System>,
}

impl Overlapped for Submitted {
    fn status(&self) -> Status {
        self.operation.status()
    }

    fn detail(&self) -> Option<Box<str>> {
        self.operation.detail()
    }

    fn read_output(&self, into: &mut [u8]) {
        self.operation.read_output(into);
    }

    fn cancel(&self) {
        self.system.cancel(&self.operation);
    }

    fn sleep(&self, deadline: Option<Instant>) {
        self.operation.sleep(deadline);
    }

    fn on_completion(&self, callback: Callback) {
        self.operation.on_completion(callback);
    }
}
