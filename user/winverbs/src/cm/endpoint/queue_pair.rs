//! Setting up an endpoint's queue pair.

use winverbs_abi::{DATAGRAM_QKEY, EndpointInfo, QpKind, QpState, Status};

use super::{Endpoint, PortSpace};
use crate::{
    CompletionQueue, Error, ErrorKind, ProtectionDomain, QpChange, QpConfig, QueuePair, Result,
};

/// A connection's queue pair in a domain of its own, with a completion queue for each direction.
#[derive(Debug)]
#[non_exhaustive]
pub struct Queues {
    /// Where to post. Its [`pd`](QueuePair::pd) makes the buffers and regions.
    pub qp: QueuePair,
    /// Reports its sends, writes and reads, in the order in which they were posted.
    pub sends: CompletionQueue,
    /// Reports its receives, and so the peer's messages.
    pub receives: CompletionQueue,
}

impl Endpoint {
    /// All that one connection needs, with room for `depth` sends and as many receives. To share a
    /// domain or a completion queue among connections, use [`create_qp`](Self::create_qp).
    pub fn create_queues(&self, depth: usize) -> Result<Queues> {
        let device = self.device()?;
        let (sends, receives) = (device.create_cq(depth)?, device.create_cq(depth)?);
        let config =
            QpConfig::new(&sends).receive_cq(&receives).send_depth(depth).receive_depth(depth);
        Ok(Queues { qp: self.create_qp(&device.create_pd()?, &config)?, sends, receives })
    }

    /// A queue pair for this connection, ready for receives to be posted. For a datagram endpoint
    /// it is a datagram queue pair with [`DATAGRAM_QKEY`], and is ready to send too.
    pub fn create_qp(&self, pd: &ProtectionDomain, config: &QpConfig<'_>) -> Result<QueuePair> {
        const ACTION: &str = "create the endpoint's queue pair";
        let info = with_port(*self.identity.info.lock(), ACTION)?;
        if pd.device().guid() != info.device_guid {
            return Err(Error::driver(ACTION, Status::DIFFERENT_DEVICE));
        }
        let pkey_index = match info.pkey {
            0 => 0,
            pkey => pd.device().find_pkey(info.qp.port, pkey)?,
        };
        if self.space == PortSpace::Connected {
            if config.kind == QpKind::Datagram {
                return Err(Error::driver(ACTION, Status::WRONG_QP_KIND));
            }
            return QueuePair::new(pd, config, Some((info.qp.port, pkey_index)));
        }
        let init = QpChange::to(QpState::Init).port(info.qp.port).pkey_index(pkey_index);
        let qp = pd.create_qp(&config.clone().kind(QpKind::Datagram))?;
        qp.modify(&init.qkey(DATAGRAM_QKEY))?;
        qp.modify(&self.qp_change(QpState::ReadyToReceive)?)?;
        qp.modify(&self.qp_change(QpState::ReadyToSend)?).map(|()| qp)
    }

    /// The transition to `Init`, `ReadyToReceive` or `ReadyToSend`, for a queue pair that is
    /// named [by number](crate::QpName::number). For a connection, the last two need the peer's
    /// request or reply.
    pub fn qp_change(&self, to: QpState) -> Result<QpChange> {
        const ACTION: &str = "plan the queue pair's transition";
        let planned = with_port(self.identity.query()?, ACTION)?.qp;
        let change = match (self.space, to) {
            (PortSpace::Datagram, QpState::Init) => Some(
                QpChange::to(to)
                    .port(planned.port)
                    .pkey_index(planned.pkey_index)
                    .qkey(DATAGRAM_QKEY),
            ),
            (PortSpace::Datagram, QpState::ReadyToReceive) => Some(QpChange::to(to)),
            (PortSpace::Datagram, QpState::ReadyToSend) => Some(QpChange::to(to).send_psn(0)),
            (PortSpace::Datagram, _) => None,
            _ if to != QpState::Init && planned.peer_qp == 0 => {
                return Err(Error::new(
                    ErrorKind::InvalidState,
                    ACTION,
                    "the peer is not known yet",
                ));
            }
            _ => QpChange::step_to(to, planned),
        };
        let cause = "a connection does not lead to that state";
        change.ok_or_else(|| Error::new(ErrorKind::InvalidInput, ACTION, cause))
    }
}

/// An endpoint that is only bound is on the first port of its device.
pub(super) fn with_port(mut info: EndpointInfo, action: &'static str) -> Result<EndpointInfo> {
    if info.device_guid == 0 {
        let cause = "the endpoint has no specific address yet";
        return Err(Error::new(ErrorKind::InvalidState, action, cause));
    }
    info.qp.port = info.qp.port.max(1);
    Ok(info)
}
