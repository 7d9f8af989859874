//! The handshake in a task. Its steps belong to the endpoint, so a future can be dropped at any
//! point, and the next one goes on from there.

use super::Endpoint;
use crate::host::pending::Resumable;
use crate::{ConnectParams, Peer, QueuePair, Result};

#[derive(Default)]
pub(super) struct Steps {
    request: Resumable<Peer>,
    accept: Resumable<()>,
}

impl Endpoint {
    /// Like [`connect`](Self::connect), in a task. If the future is dropped, the next call goes on
    /// with the same attempt, and must name the same queue pair.
    pub async fn connect_async(&self, qp: &QueuePair, params: &ConnectParams<'_>) -> Result<Peer> {
        if !self.steps.accept.is_running() {
            self.steps.request.run(|| self.start_request(qp, params)).await?;
        }
        self.accept_async(qp, &ConnectParams::new()).await?;
        self.peer()
    }

    /// Like [`accept`](Self::accept), in a task. If the future is dropped, the next call waits for
    /// the same confirmation.
    pub async fn accept_async(&self, qp: &QueuePair, params: &ConnectParams<'_>) -> Result<()> {
        self.steps.accept.run(|| self.start_accept(qp, params)).await
    }
}
