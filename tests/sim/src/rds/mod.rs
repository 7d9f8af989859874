//! RDS through the ABI, and stories that any host which can withhold packets can tell: the
//! simulator, and the KMDF driver on its test double.

mod scene;
mod semantics;
mod socket;
mod traffic;

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use winverbs_abi::{Immediate, Span, Status};

use crate::{Client, Fate, Node, Pages, World};
pub use scene::{FRAME_BYTES, SEND_SLOTS, Scene};
pub use semantics::{Gate, notification_comes_at_its_point_and_no_earlier};
pub use socket::{Got, Socket, options};
pub use traffic::{Tally, slow_port_stalls_no_other, traffic_survives_breaks};

/// An open handle to the driver.
pub trait Process {
    fn call<I: Immediate>(&self, input: I) -> Result<I::Output, Status>;

    fn pin(&self, bytes: usize) -> Result<Box<dyn Pinned>, Status>;
}

pub trait Pinned {
    fn id(&self) -> u64;

    fn span(&self) -> Span<'_>;
}

/// Tells from a datagram's source and bytes whether it gets through.
pub type Filter = Box<dyn FnMut(IpAddr, &[u8]) -> bool + Send>;

/// Two addresses, numbered 0 and 1, with a network between them.
pub trait Stage {
    type Process: Process;

    /// A new process that can use the address.
    fn start(&self, side: usize) -> (Rc<Self::Process>, IpAddr);

    fn set_filter(&self, filter: Filter);

    /// Lets the drivers work for a moment.
    fn pause(&self);

    fn until<T>(&self, outcome: impl FnMut() -> Option<T>) -> T;
}

impl Process for Client {
    fn call<I: Immediate>(&self, input: I) -> Result<I::Output, Status> {
        Client::call(self, input)
    }

    fn pin(&self, bytes: usize) -> Result<Box<dyn Pinned>, Status> {
        Ok(Box::new(Client::pin(self, bytes)))
    }
}

impl Pinned for Pages {
    fn id(&self) -> u64 {
        self.id
    }

    fn span(&self) -> Span<'_> {
        Pages::span(self)
    }
}

/// The simulator's stage.
pub struct TwoNodes {
    pub world: World,
    pub nodes: [Node; 2],
}

impl TwoNodes {
    pub fn new(seed: u64) -> Self {
        let world = World::new(seed);
        Self { nodes: [world.add_node(), world.add_node()], world }
    }
}

impl Stage for TwoNodes {
    type Process = Client;

    fn start(&self, side: usize) -> (Rc<Client>, IpAddr) {
        (Rc::new(Client::new(&self.nodes[side])), self.nodes[side].ipv4)
    }

    fn set_filter(&self, mut filter: Filter) {
        self.world.set_rule(move |datagram| match filter(datagram.flow.source, &datagram.bytes) {
            true => Fate::Deliver,
            false => Fate::Drop,
        });
    }

    fn pause(&self) {
        self.world.run_for(Duration::from_micros(40));
        // A long story would fill the memory with its log.
        self.world.take_log();
    }

    #[track_caller]
    fn until<T>(&self, outcome: impl FnMut() -> Option<T>) -> T {
        self.world.run_until(outcome)
    }
}
