//! RDS between two nodes.

mod connections;
mod hostile;
mod notifications;
mod sockets;

use std::time::Duration;

use winverbs_sim::rds::{Socket, TwoNodes};
use winverbs_sim::{Client, Fate};

/// Longer than a link outlives silence.
const BLACKOUT: Duration = Duration::from_secs(10);

/// A socket on each node, and a connection between them.
fn greeted(seed: u64) -> (TwoNodes, Socket<Client>, Socket<Client>) {
    let stage = TwoNodes::new(seed);
    let (near, far) = (Socket::on(&stage, 0), Socket::on(&stage, 1));
    near.greet(&stage, &far);
    (stage, near, far)
}

fn black_out(stage: &TwoNodes) {
    stage.world.set_rule(|_| Fate::Drop);
    stage.world.run_for(BLACKOUT);
    stage.world.set_rule(|_| Fate::Deliver);
}
