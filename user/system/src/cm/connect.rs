//! The handshakes: connections, and lookups of datagram services.

use std::ffi::c_int;
use std::sync::Arc;

use winverbs_abi::cm::{RNR_TIMER, reason};
use winverbs_abi::limits::{ANSWER_DATA, LOOKUP_DATA, REPLY_DATA, REQUEST_DATA};
use winverbs_abi::{ConnectParameters, EndpointInfo, PrivateData, QpAttributes, QpState, Status};
use zerocopy::IntoBytes;

use super::{Endpoint, Inner, Manager, Stage};
use crate::device::Path;
use crate::failure::{Failure, Result};
use crate::ffi::id::CmEvent;
use crate::ffi::*;
use crate::operation::Operation;
use crate::queue::{QueuePair, attributes_of};

impl Endpoint {
    /// Asks for a connection or, in the datagram space, for a service's queue pair.
    pub(crate) fn connect(
        &self,
        parameters: ConnectParameters,
        qp: Option<&Arc<QueuePair>>,
        is_lookup: bool,
        operation: &Arc<Operation>,
    ) -> Result<()> {
        self.update(|inner| {
            inner.require(&[Stage::Resolved])?;
            if is_lookup != inner.is_datagram() {
                return Err(inner.refusal());
            }
            parameters.data.within(if is_lookup { LOOKUP_DATA } else { REQUEST_DATA })?;
            inner.check_terms(&parameters, qp)?;
            inner.request = Some(Box::new(parameters));
            inner.waiting.answer.add(operation);
            inner.start_request(&self.manager).unwrap_or_else(|failure| inner.fail(failure));
            Ok(())
        })
    }

    /// Replies to a request, or confirms a reply.
    pub(crate) fn accept(
        &self,
        parameters: &ConnectParameters,
        qp: Option<&Arc<QueuePair>>,
        operation: &Arc<Operation>,
    ) -> Result<()> {
        self.update(|inner| {
            inner.require(&[Stage::RequestReceived, Stage::ReplyReceived])?;
            let named_before =
                inner.request.as_ref().map_or(parameters.qp_number, |it| it.qp_number);
            if inner.is_datagram() || named_before != parameters.qp_number {
                return Err(if inner.is_datagram() {
                    inner.refusal()
                } else {
                    Status::INVALID_PARAMETER.into()
                });
            }
            match inner.stage {
                Stage::RequestReceived => inner.reply(parameters, qp)?,
                _ => inner.confirm(parameters, qp).inspect_err(|why| inner.fail(why.clone()))?,
            }
            match inner.stage {
                Stage::ReplySent => inner.waiting.answer.add(operation),
                _ => _ = operation.end(Ok(&[])),
            }
            Ok(())
        })
    }

    pub(crate) fn answer(&self, qp_num: u32, data: &PrivateData) -> Result<()> {
        self.update(|inner| {
            inner.require(if inner.is_datagram() { &[Stage::RequestReceived] } else { &[] })?;
            inner
                .id()?
                .accept(rdma_conn_param { qp_num, ..<_>::default() }, data.within(ANSWER_DATA)?)?;
            inner.stage = Stage::Ended;
            Ok(())
        })
    }

    pub(crate) fn establish(&self) -> Result<()> {
        self.update(|inner| match inner.stage {
            // The kernel refuses if the confirmation has just come.
            Stage::ReplySent => inner.id().map(|id| _ = id.notify_established()),
            _ if inner.may_disconnect => Ok(()),
            _ => Err(inner.refusal()),
        })
    }
}

impl Inner {
    fn check_terms(&self, terms: &ConnectParameters, qp: Option<&Arc<QueuePair>>) -> Result<()> {
        let device = self.device()?;
        if qp.is_some_and(|qp| !Arc::ptr_eq(&qp.domain.device, device)) {
            return Err(Status::DIFFERENT_DEVICE.into());
        }
        if self.stage == Stage::Resolved
            && terms.mtu != 0
            && terms.mtu < device.port_info(self.info.qp.port)?.mtu
        {
            return Err(device.lacks("way to connect with a smaller MTU than its interface's"));
        }
        qp.map_or(Ok(()), |qp| qp.check_connectable())
    }

    fn start_request(&mut self, manager: &Manager) -> Result<()> {
        if self.id.is_none() {
            self.resolve(manager, self.info.peer.into())?;
        }
        self.stage = Stage::Routing;
        self.find_route()
    }

    /// Goes on if the program has asked to connect and the peer's address is known.
    pub(super) fn find_route(&mut self) -> Result<()> {
        let (Stage::Routing, Some(resolution), Some(request)) =
            (self.stage, &self.resolution, &self.request)
        else {
            return Ok(());
        };
        resolution.clone()?;
        let id = self.id()?;
        if request.traffic_class != 0 {
            id.set_option(RDMA_OPTION_ID_TOS, request.traffic_class)?;
        }
        if !self.is_datagram() && !self.device()?.is_iwarp {
            id.set_option(RDMA_OPTION_ID_ACK_TIMEOUT, request.ack_timeout)?;
        }
        id.resolve_route()
    }

    pub(super) fn send_request(&mut self) -> Result<()> {
        let request = self.request.as_deref().ok_or_else(|| self.refusal())?;
        let terms = if self.is_datagram() { <_>::default() } else { self.offer(request)? };
        match self.id()?.connect(terms, request.data.within(REPLY_DATA)?) {
            // Software iWARP connects its socket within the call.
            Err(failure) if failure.status == Status::CONNECTION_REFUSED => {
                self.info.reject_reason = reason::INVALID_SERVICE_ID;
                Err(failure)
            }
            result => result.map(|()| self.stage = Stage::RequestSent),
        }
    }

    /// The depths of reads are upper bounds, and a card's own may be lower.
    fn offer(&self, terms: &ConnectParameters) -> Result<rdma_conn_param> {
        let limits = &self.device()?.limits;
        let within = |depth: u8, most: c_int| c_int::from(depth).min(most).max(0) as u8;
        Ok(rdma_conn_param {
            responder_resources: within(terms.responder_resources, limits.max_qp_rd_atom),
            initiator_depth: within(terms.initiator_depth, limits.max_qp_init_rd_atom),
            flow_control: 1,
            retry_count: terms.retry_count,
            rnr_retry_count: terms.rnr_retry_count,
            srq: terms.shared_receives,
            qp_num: terms.qp_number,
            ..rdma_conn_param::default()
        })
    }

    fn reply(&mut self, terms: &ConnectParameters, qp: Option<&Arc<QueuePair>>) -> Result<()> {
        let (data, mut offer) = (terms.data.within(REPLY_DATA)?, self.offer(terms)?);
        self.check_terms(terms, qp)?;
        // Never more reads in flight than the peer has offered to take.
        offer.initiator_depth = offer.initiator_depth.min(self.info.qp.initiator_depth);
        (self.info.qp.responder_resources, self.info.qp.initiator_depth) =
            (offer.responder_resources, offer.initiator_depth);
        self.move_qp(terms, qp)?;
        self.id()?.accept(offer, data).map_err(|why| self.end_handshake(why))?;
        self.stage = Stage::ReplySent;
        Ok(())
    }

    /// For a step that the kernel has refused. It calls the step invalid if the peer has given up. Its event
    /// for that may be on its way, and never comes for a request that has not been answered.
    fn end_handshake(&mut self, mut failure: Failure) -> Failure {
        if failure.status == Status::INVALID_PARAMETER {
            (self.info.reject_reason, self.info.data) = (reason::TIMEOUT, PrivateData::default());
            failure = Status::CONNECTION_REFUSED.into();
        }
        self.fail(failure.clone());
        failure
    }

    fn confirm(&mut self, terms: &ConnectParameters, qp: Option<&Arc<QueuePair>>) -> Result<()> {
        // iWARP has no third message, and its queue pair is running already.
        if self.device()?.is_iwarp {
            self.attach(terms, qp, &[])?;
        } else {
            self.move_qp(terms, qp)?;
            self.id()?.establish().map_err(|why| self.end_handshake(why))?;
        }
        (self.stage, self.may_disconnect) = (Stage::Established, true);
        Ok(())
    }

    fn move_qp(&mut self, terms: &ConnectParameters, qp: Option<&Arc<QueuePair>>) -> Result<()> {
        let steps = if qp.is_some() {
            &self.plan().map_err(|why| self.end_handshake(why))?[..]
        } else {
            &[]
        };
        self.attach(terms, qp, steps)
    }

    fn attach(
        &mut self,
        terms: &ConnectParameters,
        qp: Option<&Arc<QueuePair>>,
        steps: &[(ibv_qp_attr, u32)],
    ) -> Result<()> {
        let Some(qp) = qp else { return Ok(()) };
        qp.connect(self.info.endpoint, steps)?;
        if terms.flushes_at_end != 0 {
            self.qp_to_flush = Arc::downgrade(qp);
        }
        Ok(())
    }

    /// The three steps to "ready to send", with the depths that the two ends have agreed on.
    fn plan(&self) -> Result<[(ibv_qp_attr, u32); 3]> {
        let QpAttributes { responder_resources, initiator_depth, .. } = self.info.qp;
        let agreed = self.offer(&ConnectParameters {
            responder_resources,
            initiator_depth,
            ..<_>::default()
        })?;
        let step = |state| {
            let (planned, mask) = self.id()?.qp_attributes(state)?;
            let (max_dest_rd_atomic, max_rd_atomic) =
                (agreed.responder_resources, agreed.initiator_depth);
            let planned = ibv_qp_attr {
                max_dest_rd_atomic,
                max_rd_atomic,
                min_rnr_timer: RNR_TIMER,
                ..planned
            };
            Ok::<_, Failure>((planned, mask))
        };
        Ok([step(QpState::Init)?, step(QpState::ReadyToReceive)?, step(QpState::ReadyToSend)?])
    }

    /// Takes what a request or a reply says. The kernel gives the depths as this end sees them.
    pub(super) fn note_offer(&mut self, event: &CmEvent) {
        let EndpointInfo { qp, data, peer_shares_receives, .. } = &mut self.info;
        let offer = event.connection;
        (qp.responder_resources, qp.initiator_depth) =
            (offer.responder_resources, offer.initiator_depth);
        (qp.peer_qp, qp.rnr_retry_count) = (offer.qp_num, offer.rnr_retry_count);
        qp.retry_count = self.request.as_ref().map_or(offer.retry_count, |it| it.retry_count);
        (*data, *peer_shares_receives) = (event.data, offer.srq);

        // For a program that moves its queue pair itself.
        if !self.is_datagram()
            && let Ok([(init, _), (receiving, _), (sending, _)]) = self.plan()
        {
            let (noted, sending) = (self.info.qp, attributes_of(&sending));
            self.info.qp = QpAttributes {
                access: init.qp_access_flags,
                pkey_index: init.pkey_index,
                send_psn: sending.send_psn,
                ack_timeout: sending.ack_timeout,
                port: noted.port,
                peer_qp: noted.peer_qp,
                retry_count: noted.retry_count,
                rnr_retry_count: noted.rnr_retry_count,
                ..attributes_of(&receiving)
            };
        }
    }

    /// A reply, a confirmation, or the answer to a lookup. On iWARP a reply is called established.
    pub(super) fn handle_answer(&mut self, event: &CmEvent) -> Result<()> {
        match self.stage {
            Stage::RequestSent if self.is_datagram() => {
                let (found, qp) = (event.datagram, &mut self.info.qp);
                let path = Path::from(found.ah_attr);
                (qp.gid_index, qp.peer_gid, qp.peer_lid) =
                    (path.gid_index, path.peer_gid, path.peer_lid);
                (qp.service_level, qp.peer_qp) = (path.service_level, found.qp_num);
                (self.info.peer_qkey, self.info.data, self.stage) =
                    (found.qkey, event.data, Stage::Ended);
            }
            Stage::RequestSent => {
                self.note_offer(event);
                self.stage = Stage::ReplyReceived;
            }
            Stage::ReplySent => (self.stage, self.may_disconnect) = (Stage::Established, true),
            _ => return Ok(()),
        }
        let info = self.info();
        self.waiting.answer.end_all(&Ok(info.as_bytes()));
        Ok(())
    }

    pub(super) fn note_rejection(&mut self, event: &CmEvent) -> Failure {
        // iWARP has only TCP's ways to say no.
        self.info.reject_reason = match event.status.saturating_neg() {
            libc::ECONNREFUSED if event.data.length == 0 => reason::INVALID_SERVICE_ID,
            1.. => reason::CONSUMER,
            _ => event.status as u16,
        };
        self.info.data = event.data;
        Status::CONNECTION_REFUSED.into()
    }

    /// A request that has found nobody to answer it can be made again.
    pub(super) fn may_try_again(&self, failure: &Failure) -> bool {
        let is_patient = self.request.as_ref().is_some_and(|request| request.is_patient != 0);
        matches!(self.stage, Stage::Resolved | Stage::Routing | Stage::RequestSent)
            && match failure.status {
                Status::CONNECTION_REFUSED => {
                    is_patient && self.info.reject_reason == reason::INVALID_SERVICE_ID
                }
                status => status != Status::DEVICE_REMOVED,
            }
    }
}
