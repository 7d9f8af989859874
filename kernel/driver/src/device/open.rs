//! An adapter as one provider has opened it, and the requests that wait for its events.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use winverbs_abi::Status;
use winverbs_framework::{Accounted, IoQueue, Platform, Request, Shared};

use super::adapter::Adapter;

pub(crate) struct Device<P: Platform> {
    pub(crate) adapter: Shared<Adapter<P>>,
    /// Each is tagged with the generation that it has seen.
    notifies: IoQueue<P>,
    is_destroyed: AtomicBool,
}

impl<P: Platform> Device<P> {
    pub(crate) fn new(session: &Accounted<P>, adapter: Shared<Adapter<P>>) -> Result<Self, Status> {
        Ok(Self { adapter, notifies: IoQueue::new(session)?, is_destroyed: AtomicBool::new(false) })
    }

    /// Completes the request once the port's generation is above `seen`.
    pub(crate) fn notify(&self, mut request: Request<P>, seen: u64) {
        request.set_tag(seen);
        self.notifies.park(request);
        self.deliver_events();
        if self.is_destroyed.load(SeqCst) {
            self.cancel();
        }
    }

    pub(crate) fn deliver_events(&self) {
        let generation = self.adapter.changes_since(0).generation;
        while let Some(request) = self.notifies.take(|label| label.tag < generation) {
            let change = self.adapter.changes_since(request.label().tag);
            request.succeed(&change);
        }
        if let Err(status) = self.adapter.check_present() {
            // Those that have not seen the removal are told of it as an event first.
            let last = self.adapter.changes_since(0).generation;
            self.notifies.complete_each(status, |label| label.tag >= last);
        }
    }

    pub(crate) fn cancel(&self) {
        self.notifies.complete_all(Status::CANCELLED);
    }

    pub(crate) fn destroy(&self) {
        self.is_destroyed.store(true, SeqCst);
        self.cancel();
    }
}
