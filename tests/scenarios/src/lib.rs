//! What the scenarios share: connected pairs, and a peer in another process.

pub mod datagrams;
pub mod heap;
pub mod wine;

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use winverbs::{
    Completion, CompletionQueue, ConnectParams, Endpoint, ErrorKind, HostKind, LinkKind, Listener,
    Memory, ProtectionDomain, Provider, QpConfig, QueuePair, ReceiveWork, SendWork,
};

/// Only a hang takes this long.
pub const WAIT: Duration = Duration::from_secs(60);
pub const PARAMS: ConnectParams<'static> = ConnectParams::new();

/// Whether a test is to leave something out, because it runs on the system host and `reason` holds
/// there. It then says so, past the capture of the test's output.
pub fn skips(reason: &str) -> bool {
    static HOST: LazyLock<HostKind> = LazyLock::new(|| Provider::open().unwrap().host());
    let (is_system, test) = (*HOST == HostKind::System, std::thread::current());
    if is_system {
        let line = format!("skipped in {}: {reason}\n", test.name().unwrap_or("a thread"));
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    is_system
}

/// Ends the test where [`skips`] says so.
#[macro_export]
macro_rules! skip_on_devices {
    ($reason:expr) => {
        if $crate::skips($reason) {
            return;
        }
    };
}

pub const NO_COUNTERS: &str = "only the software adapter has these counters";
pub const ONE_LOOPBACK: &str = "one address of a device stands for all loopback addresses";

pub fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

/// Bytes that differ at every offset that a packet or a segment could be misplaced by.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[track_caller]
pub fn kind_of<T: std::fmt::Debug, E: Into<winverbs::Error>>(result: Result<T, E>) -> ErrorKind {
    result.map_err(Into::into).unwrap_err().kind()
}

/// One end of a connection, with objects of its own.
pub struct Side {
    pub qp: QueuePair,
    pub endpoint: Endpoint,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
}

impl Side {
    pub fn new(endpoint: Endpoint) -> Self {
        Self::with(endpoint, 64, |config| config)
    }

    pub fn with(
        endpoint: Endpoint,
        cq_depth: usize,
        adjust: impl Fn(QpConfig) -> QpConfig,
    ) -> Self {
        let device = endpoint.device().unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(cq_depth).unwrap());
        let qp = endpoint.create_qp(&pd, &adjust(QpConfig::new(&cq))).unwrap();
        Self { qp, endpoint, cq, pd }
    }

    pub fn connected_to(provider: &Provider, address: SocketAddr) -> Self {
        let side = Self::new(provider.resolve(address).unwrap());
        side.endpoint.connect(&side.qp, &PARAMS, WAIT).unwrap();
        side
    }

    #[track_caller]
    pub fn next(&self) -> Completion {
        self.cq.next(WAIT).unwrap()
    }

    pub fn post_receive(&self, capacity: usize) {
        self.qp.post_receive(ReceiveWork::new(self.pd.create_buffer(capacity).unwrap())).unwrap();
    }

    pub fn post_inline(&self, data: &[u8]) {
        self.qp.post_send(SendWork::send(Memory::inline(data))).unwrap();
    }

    /// Sends a message, and returns the one that comes back.
    #[track_caller]
    pub fn exchange(&self, message: &[u8]) -> Vec<u8> {
        self.post_receive(64);
        self.post_inline(message);
        let both =
            [self.next(), self.next()].map(|mut one| one.result().map(|_| one.take_buffer()));
        both.into_iter().find_map(Result::unwrap).unwrap().to_vec()
    }
}

/// What carries the packets of a side in this process.
pub fn link_of(provider: &Provider, side: &Side) -> LinkKind {
    let mut all = provider.processes().unwrap().into_iter().flat_map(|one| one.queue_pairs);
    all.find(|qp| qp.number == side.qp.number()).unwrap().path.unwrap().link
}

pub struct Pair {
    pub client: Side,
    pub server: Side,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(64, |config| config)
    }

    /// Each end has a provider of its own.
    pub fn with(cq_depth: usize, adjust: impl Fn(QpConfig) -> QpConfig) -> Self {
        let listener = Provider::open().unwrap().listen(loopback()).unwrap();
        let endpoint = Provider::open().unwrap().resolve(listener.local_address()).unwrap();
        Self::through(&listener, endpoint, |endpoint| Side::with(endpoint, cq_depth, &adjust))
    }

    /// Connects from one thread, with the overlapped calls.
    pub fn through(listener: &Listener, client: Endpoint, side: impl Fn(Endpoint) -> Side) -> Self {
        let client = side(client);
        let requested = client.endpoint.start_request(&client.qp, &PARAMS).unwrap();
        let server = side(listener.next_request(WAIT).unwrap());
        let accepted = server.endpoint.start_accept(&server.qp, &PARAMS).unwrap();
        requested.wait(WAIT).unwrap();
        client.endpoint.accept(&client.qp, &PARAMS, WAIT).unwrap();
        accepted.wait(WAIT).unwrap();
        Self { client, server }
    }

    #[track_caller]
    pub fn assert_works(&self) {
        self.server.post_receive(8);
        self.client.post_inline(b"works");
        assert_eq!(self.server.next().take_buffer().as_deref(), Some(&b"works"[..]));
        self.client.next().result().unwrap();
    }
}

impl Default for Pair {
    fn default() -> Self {
        Self::new()
    }
}

/// The program `scenario-peer`, which is killed when this is dropped.
pub struct OtherProcess {
    pub child: Child,
    /// Where it listens, or why it cannot.
    pub address: Result<SocketAddr, String>,
}

impl OtherProcess {
    pub fn start(program: &str, mode: &str, address: SocketAddr) -> Self {
        Self::from_command(Command::new(program), mode, address)
    }

    pub fn from_command(mut command: Command, mode: &str, address: SocketAddr) -> Self {
        command.args([mode, &address.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut child, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { address: line.trim().parse().map_err(|_| line), child }
    }

    pub fn address(&self) -> SocketAddr {
        self.address.clone().unwrap()
    }
}

impl Drop for OtherProcess {
    fn drop(&mut self) {
        #[cfg(all(windows, target_arch = "x86_64"))]
        wine::kill(self.child.id());
        // It may have ended by itself.
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }
}
