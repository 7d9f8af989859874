//! A connection, as both programs need one.

use std::net::SocketAddr;
use std::time::Duration;

use winverbs::{
    Completion, CompletionQueue, Endpoint, Listener, ProtectionDomain, Provider, QpConfig,
    QueuePair,
};

use crate::Outcome;

/// The guest is emulated, and may share its processors with a build.
pub(crate) const WAIT: Duration = Duration::from_secs(120);

pub(crate) struct Peer {
    pub(crate) qp: QueuePair,
    pub(crate) endpoint: Endpoint,
    pub(crate) sends: CompletionQueue,
    pub(crate) receives: CompletionQueue,
    pub(crate) pd: ProtectionDomain,
}

impl Peer {
    pub(crate) fn new(endpoint: Endpoint, depth: usize) -> Outcome<Self> {
        let device = endpoint.device()?;
        let (pd, sends, receives) =
            (device.create_pd()?, device.create_cq(depth)?, device.create_cq(depth)?);
        let config =
            QpConfig::new(&sends).receive_cq(&receives).send_depth(depth).receive_depth(depth);
        Ok(Self { qp: endpoint.create_qp(&pd, &config)?, endpoint, sends, receives, pd })
    }
}

/// Prints a line once it listens, which the suite waits for.
pub(crate) fn listen(address: SocketAddr) -> Outcome<Listener> {
    let listener = Provider::open()?.listen(address)?;
    println!("listening on {}", listener.local_address());
    Ok(listener)
}

/// The next completion, which must be a success.
pub(crate) fn next(cq: &CompletionQueue) -> Outcome<Completion> {
    let mut one = [Completion::default()];
    cq.wait(&mut one, WAIT)?;
    let [completion] = one;
    completion.result()?;
    Ok(completion)
}
