//! Ending a connection, or refusing one.

use std::sync::Arc;

use winverbs_abi::limits::{ANSWER_DATA, REJECT_DATA};
use winverbs_abi::{PrivateData, Status};

use super::{Endpoint, Inner, Stage};
use crate::failure::Result;
use crate::operation::Operation;
use crate::queue::QueuePair;

impl Endpoint {
    pub(crate) fn reject(&self, data: &PrivateData) -> Result<()> {
        self.update(|inner| {
            inner.require(&[
                Stage::Routing,
                Stage::RequestSent,
                Stage::RequestReceived,
                Stage::ReplySent,
                Stage::ReplyReceived,
            ])?;
            let data = data.within(if inner.is_datagram() { ANSWER_DATA } else { REJECT_DATA })?;
            if matches!(inner.stage, Stage::RequestReceived | Stage::ReplyReceived) {
                // It fails if the peer has given up, or for a reply on iWARP. The id's end then does the rest.
                let _ = inner.id()?.reject(data);
            }
            (inner.id, inner.stage) = (None, Stage::Ended);
            inner.waiting.answer.fail_all(Status::CANCELLED);
            Ok(())
        })
    }

    pub(crate) fn disconnect(
        &self,
        qp: Option<&Arc<QueuePair>>,
        operation: &Arc<Operation>,
    ) -> Result<()> {
        self.update(|inner| {
            if !std::mem::take(&mut inner.may_disconnect) && inner.stage != Stage::DisconnectSent {
                return Err(Status::INVALID_DEVICE_STATE.into());
            }
            qp.inspect(|qp| qp.fail());
            let is_first = inner.stage != Stage::DisconnectSent;
            let is_sent = is_first && inner.id().and_then(|id| id.disconnect()).is_ok();
            // A second disconnect stops waiting for the peer.
            inner.stage = match inner.stage {
                Stage::Established if is_sent => Stage::DisconnectSent,
                _ => Stage::Ended,
            };
            inner.waiting.close.add(operation);
            Ok(())
        })
    }

    pub(crate) fn wait_for_disconnect(&self, operation: &Arc<Operation>) -> Result<()> {
        self.update(|inner| {
            inner.require(&[
                Stage::Established,
                Stage::DisconnectSent,
                Stage::DisconnectReceived,
                Stage::Ended,
            ])?;
            inner.waiting.peer_disconnect.add(operation);
            Ok(())
        })
    }

    pub(crate) fn wait_for_end(&self, operation: &Arc<Operation>) {
        self.update(|inner| inner.waiting.end.add(operation));
    }
}

impl Inner {
    pub(super) fn handle_disconnect(&mut self) {
        self.stage = match self.stage {
            // The peer has confirmed, even if that message was lost.
            Stage::ReplySent | Stage::Established => {
                self.may_disconnect = true;
                self.waiting.answer.end_all(&Ok(&[]));
                Stage::DisconnectReceived
            }
            Stage::DisconnectReceived => Stage::DisconnectReceived,
            _ => Stage::Ended,
        };
    }
}
