//! Endpoints, with the driver's states and results, on librdmacm's ids.

mod address;
mod connect;
mod disconnect;
mod listen;

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};

use winverbs_abi::{
    ConnectParameters, EndpointConfigure, EndpointInfo, EndpointState, Handle, Status,
};
use winverbs_locks::{Condvar, Mutex};

use crate::device::Device;
use crate::device::list::Devices;
use crate::failure::{Failure, Result};
use crate::ffi::id::{CmEvent, CmId, EventChannel};
use crate::ffi::*;
use crate::operation::Waiting;
use crate::queue::QueuePair;

/// What all endpoints of a provider share.
pub(crate) struct Manager {
    pub(crate) devices: Devices,
    pub(crate) channel: Arc<EventChannel>,
}

pub(crate) struct Endpoint {
    manager: Arc<Manager>,
    inner: Mutex<Inner>,
    /// Told of each event.
    changed: Condvar,
}

struct Inner {
    stage: Stage,
    /// Made with the first address, since the options decide its port space.
    id: Option<CmId>,
    options: EndpointConfigure,
    /// As the program sees it. A loopback address in it is another one in the id.
    info: EndpointInfo,
    device: Option<Arc<Device>>,
    /// Why it has ended, if not by a disconnect.
    failure: Option<Failure>,
    /// The end of the search for the peer's address, which goes on beside the program.
    resolution: Option<Result<()>>,
    /// What the program has asked to connect with.
    request: Option<Box<ConnectParameters>>,
    /// The connection was established, and the program has not disconnected it.
    may_disconnect: bool,
    is_local_only: bool,
    qp_to_flush: Weak<QueuePair>,
    /// A listener's requests that nobody has taken.
    backlog: VecDeque<Arc<Endpoint>>,
    waiting: Waits,
}

#[derive(Default)]
struct Waits {
    /// For the peer's part of a connect, an accept or a lookup.
    answer: Waiting,
    request: Waiting,
    peer_disconnect: Waiting,
    end: Waiting,
    /// Until both ends have disconnected.
    close: Waiting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Bound,
    Resolved,
    Listening,
    /// It is to send its request once it has the peer's address and the route.
    Routing,
    RequestSent,
    ReplyReceived,
    RequestReceived,
    ReplySent,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Ended,
}

impl Endpoint {
    pub(crate) fn new(manager: &Arc<Manager>, endpoint: Handle) -> Arc<Self> {
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into();
        let inner = Mutex::new(Inner {
            stage: Stage::Idle,
            id: None,
            options: EndpointConfigure::default(),
            info: EndpointInfo {
                endpoint,
                local: nowhere,
                peer: nowhere,
                ..EndpointInfo::default()
            },
            device: None,
            failure: None,
            resolution: None,
            request: None,
            may_disconnect: false,
            is_local_only: false,
            qp_to_flush: Weak::new(),
            backlog: VecDeque::new(),
            waiting: Waits::default(),
        });
        Arc::new(Self { manager: manager.clone(), inner, changed: Condvar::new() })
    }

    pub(crate) fn handle(&self) -> Handle {
        self.inner.lock().info.endpoint
    }

    pub(crate) fn info(&self) -> EndpointInfo {
        self.inner.lock().info()
    }

    /// Applies a change, and ends the waits that are over after it.
    fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let result = change(&mut inner);
        inner.settle();
        result
    }

    /// Any event but a request.
    pub(crate) fn handle_event(&self, event: &CmEvent) {
        self.update(|inner| {
            if inner.id.is_some()
                && let Err(failure) = inner.apply(&self.manager, event)
            {
                inner.fail(failure);
            }
        });
        self.changed.notify_all();
    }

    /// Cancels its operations, and rejects or disconnects. Returns the requests that nobody has taken.
    pub(crate) fn destroy(&self) -> VecDeque<Arc<Self>> {
        let mut inner = self.inner.lock();
        (inner.stage, inner.waiting, inner.qp_to_flush) =
            (Stage::Ended, Waits::default(), Weak::new());
        inner.id = None;
        std::mem::take(&mut inner.backlog)
    }
}

impl Inner {
    fn info(&self) -> EndpointInfo {
        let state = match self.stage {
            Stage::Idle => EndpointState::Idle,
            Stage::Bound => EndpointState::AddressBound,
            Stage::Resolved => EndpointState::RouteResolved,
            Stage::Listening => EndpointState::Listening,
            Stage::Routing | Stage::RequestSent | Stage::ReplyReceived => {
                EndpointState::ActiveConnect
            }
            Stage::RequestReceived | Stage::ReplySent => EndpointState::PassiveConnect,
            Stage::Established => EndpointState::Connected,
            Stage::DisconnectSent => EndpointState::ActiveDisconnect,
            Stage::DisconnectReceived => EndpointState::PassiveDisconnect,
            Stage::Ended => EndpointState::Disconnected,
        };
        EndpointInfo { state: state as u8, is_datagram: self.options.is_datagram, ..self.info }
    }

    fn is_datagram(&self) -> bool {
        self.options.is_datagram != 0
    }

    /// For a call that the state does not allow. It names the cause if there is one.
    fn refusal(&self) -> Failure {
        self.failure.clone().unwrap_or(Status::NOT_SUPPORTED.into())
    }

    fn require(&self, stages: &[Stage]) -> Result<()> {
        if stages.contains(&self.stage) { Ok(()) } else { Err(self.refusal()) }
    }

    fn id(&self) -> Result<&CmId> {
        self.id.as_ref().ok_or_else(|| self.refusal())
    }

    fn device(&self) -> Result<&Arc<Device>> {
        self.device.as_ref().ok_or_else(|| self.refusal())
    }

    fn apply(&mut self, manager: &Manager, event: &CmEvent) -> Result<()> {
        let cause = |call| Failure::of_call("the endpoint", call, event.status.saturating_neg());
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.resolution = Some(self.note_device(manager));
                self.find_route()
            }
            RDMA_CM_EVENT_ADDR_ERROR => {
                let failure =
                    Failure { status: Status::HOST_UNREACHABLE, ..cause("rdma_resolve_addr") };
                self.resolution = Some(Err(failure));
                self.find_route()
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => self.send_request(),
            RDMA_CM_EVENT_ROUTE_ERROR => {
                Err(Failure { status: Status::NETWORK_UNREACHABLE, ..cause("rdma_resolve_route") })
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED => self.handle_answer(event),
            RDMA_CM_EVENT_REJECTED => Err(self.note_rejection(event)),
            // A refused lookup has the service's status, where others have a negated errno.
            RDMA_CM_EVENT_UNREACHABLE if event.status > 0 => Err(self.note_rejection(event)),
            RDMA_CM_EVENT_UNREACHABLE if event.status == -libc::ETIMEDOUT => {
                Err(Status::IO_TIMEOUT.into())
            }
            RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => Err(cause("the handshake")),
            RDMA_CM_EVENT_DISCONNECTED => {
                self.handle_disconnect();
                Ok(())
            }
            RDMA_CM_EVENT_DEVICE_REMOVAL => Err(Status::DEVICE_REMOVED.into()),
            _ => Ok(()),
        }
    }

    fn fail(&mut self, failure: Failure) {
        let is_final = !self.may_try_again(&failure);
        // An id is of no use after a failure, and its device cannot go before it has.
        (self.id, self.resolution) = (None, None);
        self.stage = if is_final { Stage::Ended } else { Stage::Resolved };
        self.failure = is_final.then(|| failure.clone());
        self.waiting.answer.fail_all(failure);
    }

    fn settle(&mut self) {
        if !matches!(self.stage, Stage::DisconnectReceived | Stage::Ended) {
            return;
        }
        if let Some(qp) = std::mem::take(&mut self.qp_to_flush).upgrade() {
            qp.handle_disconnect(self.info.endpoint);
        }
        let result = |failure: Option<Failure>| failure.map_or(Ok(&[][..]), Err);
        let removal = self.failure.clone().filter(|it| it.status == Status::DEVICE_REMOVED);
        self.waiting.end.end_all(&result(self.failure.clone()));
        self.waiting.peer_disconnect.end_all(&result(removal.clone()));
        if self.stage == Stage::Ended {
            self.waiting.close.end_all(&result(removal));
            let refusal = self.refusal();
            self.waiting.request.fail_all(refusal);
        }
    }
}
