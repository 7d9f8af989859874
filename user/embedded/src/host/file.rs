//! An open handle to the embedded driver.

use std::sync::Arc;
use std::time::Instant;

use winverbs_abi::{Handle, Ioctl, OverviewList, Status};
use winverbs_driver::Provider;
use winverbs_framework::Request;

use super::instance::Instance;
use super::overview;
use super::platform::{Embedded, Session, passive};
use crate::link::faults::Plan;
use crate::progress::engine;
use crate::request::Operation;

/// One provider. Dropping it cancels its requests and frees its objects.
pub struct File {
    provider: Arc<Provider<Embedded>>,
    instance: Arc<Instance>,
}

/// Has the driver look at one queue pair's rings, on the caller's thread.
pub struct Doorbell {
    qp: winverbs_driver::Doorbell<Embedded>,
    instance: Arc<Instance>,
}

impl Doorbell {
    #[inline]
    pub fn ring(&self) -> Result<(), Status> {
        self.instance.check_own()?;
        self.qp.ring(&passive());
        self.instance.driver.host().signals.note_post();
        Ok(())
    }
}

/// Why a file cannot be opened.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpenError {
    pub status: Status,
    /// What the status cannot say.
    pub detail: Option<String>,
}

impl OpenError {
    pub(crate) fn new(status: Status, detail: String) -> Self {
        Self { status, detail: Some(detail) }
    }
}

impl From<Status> for OpenError {
    fn from(status: Status) -> Self {
        Self { status, detail: None }
    }
}

impl File {
    pub fn open() -> Result<Self, Status> {
        Self::open_or_explain().map_err(|error| error.status)
    }

    pub fn open_or_explain() -> Result<Self, OpenError> {
        let instance = Instance::current()?;
        // The process owns its instance, and so may administer it.
        let session =
            Session { watches: instance.driver.host().watches.clone(), provider: <_>::default() };
        let provider = Arc::new(Provider::open(&instance.driver, session, true)?);
        provider.session().provider.get_or_init(|| Arc::downgrade(&provider));
        Ok(Self { provider, instance })
    }

    /// Makes an ioctl that never pends, and returns the length of its output.
    #[inline]
    pub fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Status> {
        self.instance.check_own()?;
        let length = self.provider.call(&passive(), code, input, output)?;
        match code {
            OverviewList::CODE => overview::add_others(&self.instance.driver, output, length),
            _ => Ok(length),
        }
    }

    /// A direct way to do what [`QpDoorbell`](winverbs_abi::QpDoorbell) does.
    pub fn doorbell(&self, qp: Handle) -> Result<Doorbell, Status> {
        self.instance.check_own()?;
        Ok(Doorbell { qp: self.provider.doorbell(qp)?, instance: self.instance.clone() })
    }

    /// Starts an ioctl that may pend.
    ///
    /// # Safety
    /// If it locks pages, they must stay mapped with their rights until it completes.
    pub unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        output_capacity: usize,
    ) -> Result<Arc<Operation>, Status> {
        self.instance.check_own()?;
        let owner = Arc::downgrade(&self.provider);
        // SAFETY: the caller makes the same promise.
        let (operation, request) = unsafe { Operation::start(owner, code, input, output_capacity) };
        self.provider.submit(&passive(), Request::new(request));
        Ok(operation)
    }

    pub fn cancel(&self, operation: &Operation) {
        match self.instance.check_own() {
            Ok(()) => operation.cancel(),
            Err(status) => operation.abandon(status),
        }
    }

    /// Does some of the driver's work on this thread, and tells whether there was any. A caller
    /// that `will_poll_again` keeps the driver's own thread out of its way.
    #[inline]
    pub fn progress(&self, will_poll_again: bool) -> bool {
        if self.instance.is_inherited() {
            return false;
        }
        let driver = &self.instance.driver;
        if will_poll_again {
            driver.host().signals.note_poll();
        }
        engine::poll(&passive(), driver, &driver.host().signals)
    }

    /// The caller will not poll for a while, so the driver's own thread takes over at once.
    pub fn stop_polling(&self) {
        if !self.instance.is_inherited() {
            self.instance.driver.host().signals.stop_polling();
        }
    }

    /// Whether the program has closed the instance's descriptors.
    pub fn has_lost_descriptors(&self) -> bool {
        !self.instance.is_inherited()
            && self.instance.driver.host().network.poller().check_descriptors()
    }

    /// The packets that the instance's faults have struck.
    pub fn injected_faults(&self) -> u64 {
        if self.instance.is_inherited() {
            0
        } else {
            self.instance.driver.host().network.injected_faults()
        }
    }

    /// Replaces the faults of the whole instance.
    pub fn set_faults(&self, plan: Plan) {
        if !self.instance.is_inherited() {
            self.instance.driver.host().network.set_faults(plan);
        }
    }

    /// Sleeps until the operation completes or the deadline passes.
    pub fn wait(&self, operation: &Operation, deadline: Option<Instant>) {
        if let Err(status) = self.instance.check_own() {
            return operation.abandon(status);
        }
        self.stop_polling();
        operation.sleep_until_complete(deadline);
    }
}

impl Drop for File {
    fn drop(&mut self) {
        match self.instance.check_own() {
            Ok(()) => self.provider.close(&passive()),
            Err(_) => std::mem::forget((self.provider.clone(), self.instance.clone())),
        }
    }
}
