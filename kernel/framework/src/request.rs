//! Requests, and the manual queues where they wait.

use core::mem::ManuallyDrop;

use winverbs_abi::{Ioctl, Status};
use zerocopy::{Immutable, IntoBytes};

use crate::{Account, Accounted, HostQueue, HostRequest, Label, Platform, Session, Shared};

/// An ioctl that may pend. It has one owner at a time: the dispatcher, a queue, or its completer.
///
/// Completing consumes it, so completing twice does not compile:
/// ```compile_fail,E0382
/// use winverbs_abi::Status;
/// use winverbs_framework::{Platform, Request};
/// fn twice<P: Platform>(request: Request<P>) {
///     request.complete(Status::SUCCESS);
///     request.complete(Status::CANCELLED);
/// }
/// ```
#[must_use = "complete this request or forward it"]
pub struct Request<P: Platform>(ManuallyDrop<P::Request>);

impl<P: Platform> Request<P> {
    pub fn new(host: P::Request) -> Self {
        Self(ManuallyDrop::new(host))
    }

    pub fn label(&self) -> Label {
        self.0.label()
    }

    pub fn set_tag(&mut self, tag: u64) {
        self.0.set_tag(tag);
    }

    /// The input, if this is a well-formed `I` with room for its output.
    pub fn decode<I: Ioctl>(&self) -> Result<I, Status> {
        if self.label().code != I::CODE {
            return Err(Status::INVALID_DEVICE_REQUEST);
        }
        decode(self.0.input(), self.0.output_capacity())
    }

    pub fn complete(self, status: Status) {
        self.into_host().complete(status, &[]);
    }

    pub fn succeed<T: IntoBytes + Immutable>(self, output: &T) {
        if size_of::<T>() > self.0.output_capacity() {
            return self.complete(Status::BUFFER_TOO_SMALL);
        }
        self.into_host().complete(Status::SUCCESS, output.as_bytes());
    }

    pub(crate) fn host_mut(&mut self) -> &mut P::Request {
        &mut self.0
    }

    fn into_host(self) -> P::Request {
        // SAFETY: `self` is never dropped or used again, so the value is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl<P: Platform> Drop for Request<P> {
    /// Never strands the caller.
    fn drop(&mut self) {
        // SAFETY: `into_host` prevents this drop, so the value is still here.
        unsafe { ManuallyDrop::take(&mut self.0) }.complete(Status::INTERNAL_ERROR, &[]);
    }
}

/// Checks the sizes and the reserved fields of an ioctl, and copies its input.
#[inline]
pub fn decode<I: Ioctl>(input: &[u8], output_capacity: usize) -> Result<I, Status> {
    if input.len() != size_of::<I>() {
        return Err(Status::INFO_LENGTH_MISMATCH);
    }
    if output_capacity < size_of::<I::Output>() {
        return Err(Status::BUFFER_TOO_SMALL);
    }
    I::try_read_from_bytes(input).map_err(|_| Status::INVALID_PARAMETER)
}

/// A manual I/O queue. Its requests can be cancelled at any moment.
///
/// An event can come between a check and [`forward`](Self::forward), so forward first, check
/// second, and take the request back if the wait is already over.
pub struct IoQueue<P: Platform>(P::Queue, Shared<Account>);

impl<P: Platform> IoQueue<P> {
    pub fn new(session: &Accounted<P>) -> Result<Self, Status> {
        Ok(Self(session.create_queue()?, session.account.clone()))
    }

    /// Gives the request back if the queue refuses it.
    pub fn forward(&self, request: Request<P>) -> Result<(), (Request<P>, Status)> {
        self.1.note_queued();
        self.0.forward(request.into_host()).map_err(|(host, status)| {
            self.1.note_unqueued();
            (Request::new(host), status)
        })
    }

    /// Forwards the request, or fails it if the queue refuses.
    pub fn park(&self, request: Request<P>) {
        if let Err((request, status)) = self.forward(request) {
            request.complete(status);
        }
    }

    pub fn take_oldest(&self) -> Option<Request<P>> {
        self.take(|_| true)
    }

    /// Takes the oldest request that is `wanted`.
    pub fn take(&self, wanted: impl Fn(Label) -> bool) -> Option<Request<P>> {
        self.0.take(&wanted).inspect(|_| self.1.note_unqueued()).map(Request::new)
    }

    pub fn complete_each(&self, status: Status, wanted: impl Fn(Label) -> bool) {
        while let Some(request) = self.take(&wanted) {
            request.complete(status);
        }
    }

    pub fn complete_all(&self, status: Status) {
        self.complete_each(status, |_| true);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
