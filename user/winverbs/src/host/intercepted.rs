//! A host that lets a test step in at each ioctl.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use winverbs_abi::{Handle, Status};
use winverbs_locks::Mutex;

use super::{Callback, Doorbell, Failure, Host, Overlapped};
use crate::HostKind;

type Hook = Box<dyn FnOnce() -> Result<(), Status> + Send>;

#[derive(Default)]
pub(crate) struct Script {
    pub(crate) codes: Vec<u32>,
    /// Runs once, after the driver has served the next ioctl with this code.
    pub(crate) hook: Option<(u32, Hook)>,
    /// The next notify looks pending whatever becomes of it.
    pub(crate) hides_next_completion: bool,
    /// So does each one, even if it has completed at once.
    pub(crate) hides_every_completion: bool,
}

pub(crate) struct Intercepted(Box<dyn Host>, Arc<Mutex<Script>>);

impl Intercepted {
    pub(crate) fn open() -> (Box<dyn Host>, Arc<Mutex<Script>>) {
        let script = Arc::<Mutex<Script>>::default();
        (Box::new(Self(super::open_software().unwrap().host, script.clone())), script)
    }

    fn step_in(&self, code: u32) -> Result<(), Status> {
        let mut script = self.1.lock();
        script.codes.push(code);
        script.hook.take_if(|(wanted, _)| *wanted == code).map_or(Ok(()), |(_, hook)| hook())
    }
}

impl Host for Intercepted {
    fn kind(&self) -> HostKind {
        self.0.kind()
    }

    fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
        let length = self.0.call(code, input, output)?;
        Ok(self.step_in(code).map(|()| length)?)
    }

    unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        room: usize,
    ) -> Result<Box<dyn Overlapped>, Status> {
        // SAFETY: the caller makes the same promise.
        let started = unsafe { self.0.submit(code, input, room) }?;
        self.step_in(code).inspect_err(|_| started.cancel())?;
        let mut script = self.1.lock();
        let is_next = started.status() == Status::PENDING
            && std::mem::take(&mut script.hides_next_completion);
        if is_next || script.hides_every_completion {
            return Ok(Box::new(NeverCompletes));
        }
        Ok(started)
    }

    fn doorbell(&self, qp: Handle) -> Result<Doorbell, Status> {
        self.0.doorbell(qp)
    }

    fn stop_polling(&self) {
        self.0.stop_polling();
    }

    fn allocate(&self, _: usize) -> Option<NonNull<u8>> {
        None
    }

    unsafe fn free(&self, _: NonNull<u8>, _: usize) {}
}

struct NeverCompletes;

impl Overlapped for NeverCompletes {
    fn status(&self) -> Status {
        Status::PENDING
    }

    fn read_output(&self, _: &mut [u8]) {}

    fn cancel(&self) {}

    fn sleep(&self, _: Option<Instant>) {}

    fn on_completion(&self, _: Callback) {}
}
