//! Connect and accept. They go from the dispatcher to the work queue, and from a worker to the
//! endpoint's own queue, where the peer's answer finds them. They can be cancelled throughout.

use winverbs_abi::limits::REPLY_DATA;
use winverbs_abi::{ConnectParameters, Handle, QpAttributes, Status};
use winverbs_framework::{Instant, Passive, Platform, Request, Shared};
use winverbs_roce::cm::{self, CONNECTION_SPACE, Connection, Offer, Phase, Reply, reason};
use winverbs_roce::{Mtu, Psn};

use super::ConnectionManager;
use super::attempt::Path;
use super::{Client, Endpoint, Inner};
use crate::device::adapter::Adapter;
use crate::qp::Qp;

impl<P: Platform> Endpoint<P> {
    /// Marks it as busy with the connect or accept that has this tag, unless it is with another.
    pub(crate) fn claim(&self, tag: u64) -> Result<(), Status> {
        let is_ours = *self.inner.lock().busy_with.get_or_insert(tag) == tag;
        if is_ours { Ok(()) } else { Err(Status::TOO_MANY_COMMANDS) }
    }

    pub(crate) fn release(&self, tag: u64) {
        self.inner.lock().busy_with.take_if(|busy| *busy == tag);
    }

    /// Takes the peer's confirmation as given.
    pub(crate) fn establish(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
    ) -> Result<(), Status> {
        self.update(irql, manager, |inner, _| {
            match inner.attempt()?.connection.handle_first_packet() {
                Some(event) => inner.apply(event),
                None if inner.may_disconnect => {}
                None => return Err(Status::NOT_SUPPORTED),
            }
            Ok(())
        })
    }
}

/// A worker's part of a connect or an accept.
pub(crate) struct Job<'a, P: Platform> {
    pub(crate) irql: &'a Passive,
    pub(crate) manager: &'a ConnectionManager<P>,
    pub(crate) endpoint: &'a Shared<Endpoint<P>>,
    pub(crate) parameters: &'a ConnectParameters,
    /// The driver's own endpoints have no handles, and give their queue pair here.
    pub(crate) driver_qp: Option<&'a Shared<Qp<P>>>,
    pub(crate) tag: u64,
}

/// The queue pair that a request names.
struct NamedQp<P: Platform> {
    number: u32,
    /// Present if the driver is to move it.
    moved: Option<Shared<Qp<P>>>,
}

impl<P: Platform> Job<'_, P> {
    /// Runs [`connect`](Self::connect) or [`accept`](Self::accept). Returns the request with its
    /// result, unless it waits for the peer.
    pub(crate) fn run(
        &self,
        is_connect: bool,
        request: Request<P>,
    ) -> Option<(Request<P>, Status)> {
        let mut request = Some(request);
        let result =
            if is_connect { self.connect(&mut request) } else { self.accept(&mut request) };
        if result.is_err() && request.is_none() {
            // Once forwarded, the request may have been cancelled or answered already.
            request = self.endpoint.owner.take(|tag, _| tag == self.tag).map(|taken| taken.0);
        }
        Some((request?, result.err().unwrap_or(Status::SUCCESS)))
    }

    pub(super) fn connect(&self, request: &mut Option<Request<P>>) -> Result<(), Status> {
        let manager = self.manager;
        let inner = self.endpoint.inner.lock();
        self.check_wanted(&inner)?;
        let path = inner.path(CONNECTION_SPACE)?;
        drop(inner);

        let Path { ref adapter, local, peer, pkey, .. } = path;
        let qp = self.named_qp(adapter)?;
        qp.moved.iter().try_for_each(|qp| qp.check_connectable())?;
        let route = path.route(self.irql, manager)?;
        let psn = Psn::new(manager.host.random() as u32);
        let message = cm::Request {
            service: Some((CONNECTION_SPACE, peer.port())),
            is_reliable: true,
            source: local.ip(),
            source_port: local.port(),
            destination: peer.ip(),
            pkey,
            mtu: adapter.mtu().min(Mtu::from_bytes(self.parameters.mtu).unwrap_or(Mtu::MAX)),
            ack_timeout: self.parameters.ack_timeout,
            retry_count: self.parameters.retry_count,
            traffic_class: self.parameters.traffic_class,
            flow_label: 0,
            offer: self.offer(adapter, qp.number, psn),
            data: core::array::from_fn(|i| self.data().get(i).copied().unwrap_or(0)),
        };

        Endpoint::with_new_id(manager, self.endpoint, |id, timer| {
            self.forward_and_send(request, |inner, now| {
                inner.begin_attempt(timer, route, Connection::connect(now, id, message))?;
                inner.qp.ip.traffic_class = message.traffic_class;
                inner.is_patient = self.parameters.is_patient != 0;
                (inner.qp.receive_psn, inner.qp.mtu) = (psn.value(), message.mtu.bytes() as u16);
                (inner.qp.ack_timeout, inner.qp.retry_count) =
                    (message.ack_timeout, message.retry_count);
                Ok(())
            })
        })
    }

    pub(super) fn accept(&self, request: &mut Option<Request<P>>) -> Result<(), Status> {
        let mut inner = self.endpoint.inner.lock();
        self.check_wanted(&inner)?;
        if inner.space != CONNECTION_SPACE {
            return Err(Status::NOT_SUPPORTED);
        }
        let connection = &inner.attempt()?.connection;
        let (phase, id) = (connection.phase(), connection.local_id());
        let named_before = connection.local_qp();
        let adapter = inner.adapter.clone().ok_or(Status::NOT_SUPPORTED)?;
        if phase == Phase::RequestReceived {
            // Never more reads in flight than the peer has offered to take.
            let depth = self.parameters.initiator_depth.min(inner.qp.initiator_depth);
            inner.set_depths(self.parameters.responder_resources, depth);
        }
        let (attributes, local, is_winverbs) = (inner.qp, inner.local.ip(), inner.peer_is_winverbs);
        drop(inner);

        let qp = self.named_qp(&adapter)?;
        let manager = self.manager;
        let move_qp = || {
            let Some(qp) = &qp.moved else { return Ok(()) };
            qp.connect(self.irql, manager, &attributes, local, (id, is_winverbs))?;
            if self.parameters.flushes_at_end != 0 {
                self.endpoint.inner.lock().qp_to_flush = Some((qp.number, id));
            }
            Ok(())
        };
        match phase {
            Phase::RequestReceived => {
                move_qp()?;
                self.reply(request, &adapter, &attributes, qp.number, id)
            }
            Phase::ReplyReceived if qp.number != named_before => Err(Status::INVALID_PARAMETER),
            Phase::ReplyReceived => self.confirm(move_qp()),
            _ => Err(Status::NOT_SUPPORTED),
        }
    }

    fn reply(
        &self,
        request: &mut Option<Request<P>>,
        adapter: &Adapter<P>,
        attributes: &QpAttributes,
        qp_number: u32,
        id: u32,
    ) -> Result<(), Status> {
        // A bare number may name any queue pair, but only the caller's own is watched.
        let own = self.manager.find_qp(qp_number).and_then(|named| self.own_qp(named.handle).ok());
        if let Some(qp) = own.filter(|qp| qp.number == qp_number) {
            qp.await_first_packet(id);
        }
        let mut offer = self.offer(adapter, qp_number, Psn::new(attributes.receive_psn));
        offer.initiator_depth = attributes.initiator_depth;
        self.forward_and_send(request, |inner, now| {
            let reply = Reply { offer, data: self.data() };
            inner.attempt()?.connection.reply(now, reply).map_err(|_| Status::NOT_SUPPORTED)
        })
    }

    /// The active side has nothing to wait for, so its request stays with the worker.
    fn confirm(&self, qp_moved: Result<(), Status>) -> Result<(), Status> {
        self.endpoint.update(self.irql, self.manager, |inner, _| {
            self.check_wanted(inner)?;
            let connection = &mut inner.attempt()?.connection;
            match qp_moved {
                Ok(()) => connection.confirm(),
                Err(_) => connection.reject(reason::NO_RESOURCES, &[]),
            }
            .map_err(|_| Status::NOT_SUPPORTED)?;
            inner.may_disconnect = qp_moved.is_ok();
            qp_moved
        })
    }

    /// Forwards first and sends second, so that the answer always finds the request.
    fn forward_and_send(
        &self,
        request: &mut Option<Request<P>>,
        start: impl FnOnce(&mut Inner<P>, Instant) -> Result<(), Status>,
    ) -> Result<(), Status> {
        if let Some(Err((refused, status))) = request.take().map(|r| self.endpoint.owner.forward(r))
        {
            *request = Some(refused);
            return Err(status);
        }
        self.endpoint.update(self.irql, self.manager, |inner, now| {
            self.check_wanted(inner)?;
            start(inner, now)?;
            if self.parameters.shared_receives != 0 {
                inner.attempt()?.connection.declare_shared_receives();
            }
            inner.awaiting = inner.busy_with.take();
            Ok(())
        })
    }

    fn check_wanted(&self, inner: &Inner<P>) -> Result<(), Status> {
        let is_wanted = inner.busy_with == Some(self.tag) && !inner.is_destroyed;
        if is_wanted { Ok(()) } else { Err(Status::CANCELLED) }
    }

    fn own_qp(&self, handle: Handle) -> Result<Shared<Qp<P>>, Status> {
        self.driver_qp.cloned().map_or_else(|| self.endpoint.owner.client()?.qp(handle), Ok)
    }

    fn named_qp(&self, adapter: &Shared<Adapter<P>>) -> Result<NamedQp<P>, Status> {
        if self.driver_qp.is_none() && self.parameters.qp == Handle::NONE {
            return Ok(NamedQp { number: self.parameters.qp_number, moved: None });
        }
        let qp = self.own_qp(self.parameters.qp)?;
        if !Shared::ptr_eq(&qp.adapter, adapter) {
            return Err(Status::DIFFERENT_DEVICE);
        }
        Ok(NamedQp { number: qp.number, moved: Some(qp) })
    }

    fn offer(&self, adapter: &Adapter<P>, qp: u32, psn: Psn) -> Offer {
        let ConnectParameters { responder_resources, initiator_depth, rnr_retry_count, .. } =
            *self.parameters;
        let guid = adapter.info.guid;
        Offer { guid, qp, psn, responder_resources, initiator_depth, rnr_retry_count }
    }

    /// The dispatcher has checked its length.
    fn data(&self) -> &[u8] {
        self.parameters.data.within(REPLY_DATA).unwrap_or_default()
    }
}
