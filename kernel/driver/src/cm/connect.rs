//! Connect and accept. They go from the dispatcher to the work queue, and from a worker to the
//! endpoint's own queue, where the peer's answer finds them. They can be cancelled throughout.

use winverbs_abi::limits::{self, REPLY_DATA, REQUEST_DATA};
use winverbs_abi::{
    ConnectParameters, EndpointAccept, EndpointConnect, EndpointEstablish, Handle, Ioctl, Nothing,
    QpAttributes, Status,
};
use winverbs_framework::{Instant, Passive, Platform, Request, Shared};
use winverbs_roce::cm::{self, CONNECTION_SPACE, Connection, Offer, Phase, Reply, reason};
use winverbs_roce::{Mtu, Psn};

use super::ConnectionManager;
use super::attempt::Path;
use super::{Endpoint, Inner};
use crate::Provider;
use crate::device::adapter::Adapter;
use crate::ioctl::dispatch::{Pend, Serve, or_fail};
use crate::qp::Qp;

impl<P: Platform> Pend<P> for EndpointConnect {
    fn begin(self, _: &Passive, provider: &Provider<P>, request: Request<P>) {
        dispatch(provider, &self.parameters, REQUEST_DATA, request);
    }

    fn cancelled(self, provider: &Provider<P>, request: Request<P>) {
        finish(provider, self.parameters.endpoint, request, Status::CANCELLED);
    }
}

impl<P: Platform> Pend<P> for EndpointAccept {
    fn begin(self, _: &Passive, provider: &Provider<P>, request: Request<P>) {
        dispatch(provider, &self.parameters, REPLY_DATA, request);
    }

    fn cancelled(self, provider: &Provider<P>, request: Request<P>) {
        finish(provider, self.parameters.endpoint, request, Status::CANCELLED);
    }
}

impl<P: Platform> Serve<P> for EndpointEstablish {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        provider.objects.endpoint(self.endpoint)?.update(
            irql,
            &provider.driver.engine,
            |inner, _| {
                match inner.link()?.connection.handle_first_packet() {
                    Some(event) => inner.apply(event),
                    None if inner.may_disconnect => {}
                    None => return Err(Status::NOT_SUPPORTED),
                }
                Ok(Nothing {})
            },
        )
    }
}

fn dispatch<P: Platform>(
    provider: &Provider<P>,
    parameters: &ConnectParameters,
    max_data: usize,
    mut request: Request<P>,
) {
    or_fail!(request, parameters.data.within(max_data));
    or_fail!(request, check_ranges(parameters));
    let endpoint = or_fail!(request, provider.objects.endpoint(parameters.endpoint));
    let tag = provider.new_tag();
    if *endpoint.inner.lock().busy_with.get_or_insert(tag) != tag {
        return request.complete(Status::TOO_MANY_COMMANDS);
    }
    request.set_tag(tag);
    if let Err((request, status)) = provider.work.submit(&provider.session, request) {
        finish(provider, parameters.endpoint, request, status);
    }
}

fn check_ranges(parameters: &ConnectParameters) -> Result<(), Status> {
    if parameters.responder_resources.max(parameters.initiator_depth) > limits::READ_DEPTH {
        return Err(Status::READ_DEPTH_LIMIT);
    }
    let is_valid = parameters.retry_count.max(parameters.rnr_retry_count) <= 7
        && parameters.ack_timeout <= 31
        && parameters.shared_receives <= 1
        && (parameters.mtu == 0 || Mtu::from_bytes(parameters.mtu).is_some())
        && (parameters.qp != Handle::NONE || (2..1 << 24).contains(&parameters.qp_number));
    if is_valid { Ok(()) } else { Err(Status::INVALID_PARAMETER) }
}

/// Frees the endpoint for the caller's next request before the caller can make it.
fn finish<P: Platform>(
    provider: &Provider<P>,
    endpoint: Handle,
    request: Request<P>,
    status: Status,
) {
    if let Ok(endpoint) = provider.objects.endpoint(endpoint) {
        endpoint.inner.lock().busy_with.take_if(|tag| *tag == request.label().tag);
    }
    request.complete(status);
}

/// A worker's part of a connect or an accept.
pub(crate) fn work_on<P: Platform>(irql: &Passive, provider: &Provider<P>, request: Request<P>) {
    let is_connect = request.label().code == EndpointConnect::CODE;
    let parameters = or_fail!(
        request,
        match is_connect {
            true => request.decode::<EndpointConnect>().map(|connect| connect.parameters),
            false => request.decode::<EndpointAccept>().map(|accept| accept.parameters),
        }
    );
    let endpoint = provider.objects.endpoint(parameters.endpoint);
    let endpoint = or_fail!(request, endpoint.map_err(|_| Status::CANCELLED));
    let tag = request.label().tag;
    let (manager, asker) = (&*provider.driver.engine, Asker::Provider(provider));
    let job = Job { irql, manager, asker, endpoint: &endpoint, parameters: &parameters, tag };
    let mut request = Some(request);
    let result = if is_connect { job.connect(&mut request) } else { job.accept(&mut request) };
    if result.is_err() {
        // Once forwarded, the request may have been cancelled or answered already.
        request = request.or_else(|| endpoint.owner.take(|label| label.tag == tag));
    }
    if let Some(request) = request {
        finish(provider, parameters.endpoint, request, result.err().unwrap_or(Status::SUCCESS));
    }
}

pub(super) struct Job<'a, P: Platform> {
    pub(super) irql: &'a Passive,
    pub(super) manager: &'a ConnectionManager<P>,
    pub(super) asker: Asker<'a, P>,
    pub(super) endpoint: &'a Shared<Endpoint<P>>,
    pub(super) parameters: &'a ConnectParameters,
    pub(super) tag: u64,
}

pub(super) enum Asker<'a, P: Platform> {
    Provider(&'a Provider<P>),
    /// It has no request, and gives its queue pair itself.
    Driver(&'a Shared<Qp<P>>),
}

/// The queue pair that a request names.
struct NamedQp<P: Platform> {
    number: u32,
    /// Present if the driver is to move it.
    moved: Option<Shared<Qp<P>>>,
}

impl<P: Platform> Job<'_, P> {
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
            offer: self.offer(adapter, qp.number, psn),
            data: core::array::from_fn(|i| self.data().get(i).copied().unwrap_or(0)),
        };

        Endpoint::with_new_id(manager, self.endpoint, |id, timer| {
            self.forward_and_send(request, |inner, now| {
                inner.begin_link(timer, route, Connection::connect(now, id, message))?;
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
        let connection = &inner.link()?.connection;
        let (phase, id) = (connection.phase(), connection.local_id());
        let named_before = connection.local_qp();
        let adapter = inner.adapter.clone().ok_or(Status::NOT_SUPPORTED)?;
        if phase == Phase::RequestReceived {
            // Never more reads in flight than the peer has offered to take.
            let depth = self.parameters.initiator_depth.min(inner.qp.initiator_depth);
            inner.set_depths(self.parameters.responder_resources, depth);
        }
        let (attributes, local) = (inner.qp, inner.local.ip());
        drop(inner);

        let qp = self.named_qp(&adapter)?;
        let manager = self.manager;
        let move_qp = || {
            qp.moved
                .iter()
                .try_for_each(|qp| qp.connect(self.irql, manager, &attributes, local, id))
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
        let own = self.manager.find_qp(qp_number).and_then(|named| match self.asker {
            Asker::Provider(provider) => provider.objects.qp(named.handle).ok(),
            Asker::Driver(qp) => Some(qp.clone()),
        });
        if let Some(qp) = own.filter(|qp| qp.number == qp_number) {
            qp.await_first_packet(id);
        }
        let mut offer = self.offer(adapter, qp_number, Psn::new(attributes.receive_psn));
        offer.initiator_depth = attributes.initiator_depth;
        self.forward_and_send(request, |inner, now| {
            let reply = Reply { offer, data: self.data() };
            inner.link()?.connection.reply(now, reply).map_err(|_| Status::NOT_SUPPORTED)
        })
    }

    /// The active side has nothing to wait for, so its request stays with the worker.
    fn confirm(&self, qp_moved: Result<(), Status>) -> Result<(), Status> {
        self.endpoint.update(self.irql, self.manager, |inner, _| {
            self.check_wanted(inner)?;
            let connection = &mut inner.link()?.connection;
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
                inner.link()?.connection.declare_shared_receives();
            }
            inner.awaiting = inner.busy_with.take();
            Ok(())
        })
    }

    fn check_wanted(&self, inner: &Inner<P>) -> Result<(), Status> {
        let is_wanted = inner.busy_with == Some(self.tag) && !inner.is_destroyed;
        if is_wanted { Ok(()) } else { Err(Status::CANCELLED) }
    }

    fn named_qp(&self, adapter: &Shared<Adapter<P>>) -> Result<NamedQp<P>, Status> {
        let qp = match self.asker {
            Asker::Driver(qp) => qp.clone(),
            Asker::Provider(_) if self.parameters.qp == Handle::NONE => {
                return Ok(NamedQp { number: self.parameters.qp_number, moved: None });
            }
            Asker::Provider(provider) => provider.objects.qp(self.parameters.qp)?,
        };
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
