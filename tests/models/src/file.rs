//! An open handle to the machine's driver, for the library or for bare ioctls.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::time::Instant;

use winverbs_abi::{Hello, Immediate, Pended, Status};
use winverbs_driver::Driver;
use winverbs_framework::{Request, Shared};
use zerocopy::{FromZeros, IntoBytes};

use crate::host::{Callback, Doorbell, Failure, Host, Overlapped};
use crate::locks::switch;
use crate::machine::passive;
use crate::request::{self, Operation, Owner};
use crate::{HostKind, Model, Provider, Session};

pub struct File {
    provider: Arc<winverbs_driver::Provider<Model>>,
    /// Every request that was made. Its lock is no point at which threads switch.
    started: std::sync::Mutex<Vec<Arc<Operation>>>,
}

impl File {
    pub(crate) fn open(driver: &Shared<Driver<Model>>) -> Arc<Self> {
        let provider =
            Arc::new(winverbs_driver::Provider::open(driver, Session::default(), true).unwrap());
        let for_worker = Arc::downgrade(&provider);
        provider.session().set_worker(move |worker| {
            if let Some(provider) = Weak::upgrade(&for_worker) {
                provider.run_worker(&passive(), worker);
            }
        });
        let file = Arc::new(Self { provider, started: Default::default() });
        file.call(Hello { version: winverbs_abi::VERSION, ..Hello::default() }).unwrap();
        file
    }

    pub fn provider(self: &Arc<Self>) -> Provider {
        Provider::on(Box::new(Handle(self.clone()))).unwrap()
    }

    pub fn call<I: Immediate>(&self, input: I) -> Result<I::Output, Status> {
        let mut output = I::Output::new_zeroed();
        self.provider
            .call(&passive(), I::CODE, input.as_bytes(), output.as_mut_bytes())
            .map(|_| output)
    }

    pub fn start<I: Pended>(&self, input: I) -> Arc<Operation> {
        self.start_bytes(I::CODE, input.as_bytes(), size_of::<I::Output>())
    }

    /// How many requests have been made, and how many of them are pending.
    pub fn requests(&self) -> (usize, usize) {
        let started = self.started.lock().unwrap();
        (started.len(), started.iter().filter(|one| one.status() == Status::PENDING).count())
    }

    pub fn wait(operation: &Operation) -> Status {
        operation.sleep_until_complete(None);
        operation.status()
    }

    fn start_bytes(&self, code: u32, input: &[u8], room: usize) -> Arc<Operation> {
        let owner = Arc::downgrade(&self.provider);
        // SAFETY: this host locks no pages.
        let (operation, request) = unsafe { Operation::start(owner, code, input, room) };
        self.started.lock().unwrap().push(operation.clone());
        self.provider.submit(&passive(), Request::new(request));
        operation
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.provider.close(&passive());
    }
}

impl Owner for winverbs_driver::Provider<Model> {
    fn cancelled(&self, request: request::Request) {
        Self::cancelled(self, Request::new(request));
    }
}

struct Handle(Arc<File>);

impl Host for Handle {
    fn kind(&self) -> HostKind {
        HostKind::Embedded
    }

    fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
        Ok(self.0.provider.call(&passive(), code, input, output)?)
    }

    unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        room: usize,
    ) -> Result<Box<dyn Overlapped>, Status> {
        Ok(Box::new(self.0.start_bytes(code, input, room)))
    }

    fn doorbell(&self, _: winverbs_abi::Handle) -> Result<Doorbell, Status> {
        Err(Status::NOT_SUPPORTED)
    }

    fn progress(&self, _: bool) {}

    fn stop_polling(&self) {}

    fn allocate(&self, _: usize) -> Option<NonNull<u8>> {
        None
    }

    unsafe fn free(&self, _: NonNull<u8>, _: usize) {}
}

impl Overlapped for Arc<Operation> {
    fn status(&self) -> Status {
        switch();
        Operation::status(self)
    }

    fn read_output(&self, into: &mut [u8]) {
        Operation::read_output(self, into);
    }

    fn cancel(&self) {
        Operation::cancel(self);
    }

    fn sleep(&self, deadline: Option<Instant>) {
        self.sleep_until_complete(deadline);
    }

    fn on_completion(&self, callback: Callback) {
        Operation::on_completion(self, callback);
    }
}
