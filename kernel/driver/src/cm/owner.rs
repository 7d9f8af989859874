//! Who hears of what happens to an endpoint.

use winverbs_abi::{Handle, Status};
use winverbs_framework::{IoQueue, Label, Platform, Request, Shared};

use super::{ConnectionManager, Endpoint};
use crate::device::timer::SharedTimer;
use crate::qp::Qp;

pub(crate) enum Owner<P: Platform> {
    /// A program, whose requests wait in the endpoint's own queue.
    Client(IoQueue<P>, <P as HasClient>::Client),
    Driver(Shared<SharedTimer<P>>),
}

/// Lets the room above supply the [`Client`], with no allocation and no indirect call.
pub(crate) trait HasClient: Platform {
    type Client: Client<Self>;
}

/// What the connection manager needs of an endpoint's provider.
pub(crate) trait Client<P: Platform> {
    fn wait_of(&self, request: Label) -> Wait;

    fn endpoint(&self, handle: Handle) -> Result<Shared<Endpoint<P>>, Status>;

    fn qp(&self, handle: Handle) -> Result<Shared<Qp<P>>, Status>;

    /// Frees the handle of an endpoint that holds nothing.
    fn forget(&self, handle: Handle);
}

/// What a request in an endpoint's queue waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    /// A peer's request to a listener. The tag is the handle of the spare that is to take it.
    Request,
    /// The answer to a connect or a lookup.
    Reply,
    /// The peer's confirmation of our reply.
    Confirmation,
    PeerDisconnect,
    /// Both ends' disconnects.
    Close,
    /// The peer's disconnect, or a failure in any state.
    End,
}

impl<P: Platform> Owner<P> {
    pub(super) fn forward(&self, request: Request<P>) -> Result<(), (Request<P>, Status)> {
        match self {
            Self::Client(queue, _) => queue.forward(request),
            Self::Driver(_) => Err((request, Status::NOT_FOUND)),
        }
    }

    pub(super) fn park(&self, request: Request<P>) {
        if let Err((request, status)) = self.forward(request) {
            request.complete(status);
        }
    }

    /// The oldest request that is `wanted`, given its tag and what it waits for.
    pub(super) fn take(&self, wanted: impl Fn(u64, Wait) -> bool) -> Option<(Request<P>, Wait)> {
        let Self::Client(queue, client) = self else { return None };
        let request = queue.take(|label| wanted(label.tag, client.wait_of(label)))?;
        let wait = client.wait_of(request.label());
        Some((request, wait))
    }

    pub(super) fn complete_each(&self, status: Status, wanted: impl Fn(u64, Wait) -> bool) {
        while let Some((request, _)) = self.take(&wanted) {
            request.complete(status);
        }
    }

    pub(super) fn client(&self) -> Result<&impl Client<P>, Status> {
        if let Self::Client(_, client) = self { Ok(client) } else { Err(Status::NOT_FOUND) }
    }

    /// Has the driver look at an endpoint of its own.
    pub(super) fn notify(&self, manager: &ConnectionManager<P>) {
        if let Self::Driver(timer) = self {
            timer.fire_now(manager);
        }
    }
}
