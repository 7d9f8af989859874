//! A host of the driver whose packets come back to it, and the exploration of a model.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use winverbs_abi::Status;
use winverbs_driver::Driver;
use winverbs_framework::network::{
    Arrival, ClaimTerms, Flow, Interface, Network, Reach, Recipient, Route, Service,
};
use winverbs_framework::{HostQueue, Instant, Label, Passive, Platform, Shared};

use crate::locks::{DriverLock, switch};
use crate::{Condvar, File, Mutex, Provider, request};

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const SEED: u64 = 1;

/// Runs `model` under `schedules` random schedules, and as many that each preempt only a few
/// times; twenty times more if `WINVERBS_TEST_SIZE` is `full`. A thread that never ends fails it.
pub fn explore(schedules: usize, model: fn(&Machine)) {
    let is_full = std::env::var("WINVERBS_TEST_SIZE").is_ok_and(|size| size == "full");
    let schedules = if is_full { schedules * 20 } else { schedules };
    let mut config = shuttle::Config::new();
    config.stack_size = 256 << 10;
    config.failure_persistence = shuttle::FailurePersistence::None;
    let run = move || {
        let machine = Machine::start();
        model(&machine);
        machine.0.host().change(|wire| wire.is_stopping = true);
    };
    shuttle::Runner::new(RandomScheduler::new_from_seed(SEED, schedules), config.clone()).run(run);
    shuttle::Runner::new(PctScheduler::new_from_seed(SEED, 3, schedules), config).run(run);
}

/// A driver with a thread for its engine, and one for each worker that it schedules.
pub struct Machine(Shared<Driver<Model>>);

impl Machine {
    fn start() -> Self {
        let driver = Driver::new(Model::default()).unwrap();
        let loopback = Interface {
            index: 1,
            name: "lo",
            hardware_address: [0; 6],
            mtu: 9000,
            is_up: true,
            is_loopback: true,
            addresses: &[ADDRESS],
        };
        driver.set_interfaces(&passive(), &[loopback]).unwrap();
        let for_engine = driver.clone();
        shuttle::thread::spawn(move || {
            while for_engine.host().wait_for_work() {
                while for_engine.step(&passive()) {}
            }
        });
        Self(driver)
    }

    pub fn open(&self) -> Arc<File> {
        File::open(&self.0)
    }

    pub fn provider(&self) -> Provider {
        self.open().provider()
    }
}

pub(crate) fn passive() -> Passive {
    // SAFETY: every thread of a process is at passive level.
    unsafe { Passive::assume() }
}

#[derive(Default)]
pub struct Model {
    wire: Mutex<Wire>,
    changed: Condvar,
    last_random: AtomicU64,
}

#[derive(Default)]
struct Wire {
    datagrams: VecDeque<(Flow, Vec<u8>)>,
    has_work: bool,
    is_stopping: bool,
}

impl Model {
    fn change(&self, change: impl FnOnce(&mut Wire)) {
        change(&mut self.wire.lock());
        self.changed.notify_one();
    }

    fn wait_for_work(&self) -> bool {
        let mut wire = self.wire.lock();
        self.changed.wait_while(&mut wire, |wire| !wire.has_work && !wire.is_stopping);
        std::mem::take(&mut wire.has_work)
    }
}

impl Platform for Model {
    type Lock = DriverLock;
    type Request = request::Request;
    type Queue = Queue;
    type Session = Session;
    type Network = Self;

    fn crc32(crc: u32, bytes: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(crc);
        hasher.update(bytes);
        hasher.finalize()
    }

    fn now(&self) -> Instant {
        Instant(1)
    }

    fn random(&self) -> u64 {
        self.last_random.fetch_add(0x9E37_79B9_7F4A_7C15, Relaxed)
    }

    fn processors(&self) -> usize {
        2
    }

    fn network(&self) -> &Self {
        self
    }

    fn wake_engine(&self, deadline: Instant) {
        if deadline <= self.now() {
            self.change(|wire| wire.has_work = true);
        }
    }
}

impl Network for Model {
    type Socket = ();
    type Claim = ();

    fn instance(&self) -> u16 {
        0
    }

    fn source_for(&self, _: &Passive, _: SocketAddr) -> Result<IpAddr, Status> {
        Ok(ADDRESS)
    }

    fn route(
        &self,
        _: &Passive,
        _: u32,
        source: IpAddr,
        destination: IpAddr,
        _: Recipient,
    ) -> Result<Route<()>, Status> {
        let flow = Flow { source, destination, source_port: 4791, destination_port: 4791 };
        Ok(Route {
            reach: Reach::All,
            socket: (),
            flow,
            window: winverbs_framework::network::Window::of_socket(1 << 20),
            is_local: false,
        })
    }

    fn open(&self, _: &Passive, _: u32, _: IpAddr) -> Result<(), Status> {
        Ok(())
    }

    fn join(&self, _: &Passive, _: u32, _: IpAddr, _: IpAddr) -> Result<(), Status> {
        Ok(())
    }

    fn claim(&self, _: &Passive, _: Service, _: ClaimTerms) -> Result<(), Status> {
        Ok(())
    }

    fn max_segments(&self, _: &Route<()>) -> usize {
        1
    }

    fn send(
        &self,
        _: &Passive,
        (route, _): (&Route<()>, winverbs_abi::IpFields),
        bytes: &[u8],
        _: usize,
    ) -> Result<(), Status> {
        self.change(|wire| {
            wire.datagrams.push_back((route.flow, bytes.to_vec()));
            wire.has_work = true;
        });
        Ok(())
    }

    fn receive(&self, _: &Passive, _: usize, deliver: &mut impl FnMut(Arrival<'_>)) -> bool {
        let Some((flow, bytes)) = self.wire.lock().datagrams.pop_front() else { return false };
        deliver(Arrival::Datagrams {
            flow,
            ip: <_>::default(),
            bytes: &bytes,
            segment_bytes: bytes.len(),
        });
        true
    }
}

type Worker = Arc<dyn Fn(usize) + Send + Sync>;

#[derive(Default)]
pub struct Session(OnceLock<Worker>);

impl Session {
    pub fn set_worker(&self, body: impl Fn(usize) + Send + Sync + 'static) {
        self.0.get_or_init(|| Arc::new(body));
    }
}

impl winverbs_framework::Session for Session {
    type Queue = Queue;

    fn create_queue(&self) -> Result<Queue, Status> {
        Ok(Queue::default())
    }

    fn schedule_worker(&self, worker: usize) {
        let body = self.0.get().expect("a worker has been set").clone();
        shuttle::thread::spawn(move || body(worker));
    }
}

/// The embedded host's queue. Threads also switch after each call, before the atomic that follows.
#[derive(Default)]
pub struct Queue(request::Queue);

fn then_switch<T>(result: T) -> T {
    switch();
    result
}

impl HostQueue for Queue {
    type Request = request::Request;

    fn forward(&self, request: Self::Request) -> Result<(), (Self::Request, Status)> {
        then_switch(self.0.forward(request))
    }

    fn take(&self, wanted: &dyn Fn(Label) -> bool) -> Option<Self::Request> {
        then_switch(self.0.take(wanted))
    }

    fn is_empty(&self) -> bool {
        then_switch(self.0.is_empty())
    }
}
