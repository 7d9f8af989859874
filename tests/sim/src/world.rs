//! Nodes, and the clock that moves from one event to the next.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_driver::Driver;
use winverbs_framework::network::{Interface, SMALL_WINDOW, Window};
use winverbs_framework::{Instant, Resource, Shared};

use crate::heap::{enter_driver, until_granted};
use crate::host::{Opened, Sim, passive};
use crate::wire::Wire;
use crate::{Datagram, Fate, Path, PathCounts};

/// Longer than any protocol waits.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct World(Arc<Inner>);

struct Inner {
    wire: Arc<Mutex<Wire>>,
    drivers: Mutex<Vec<Shared<Driver<Sim>>>>,
    providers: Mutex<Vec<Weak<Opened>>>,
    holds_workers: AtomicBool,
}

/// A machine with one interface, which has 10.0.0.n and fd00::n.
#[derive(Clone)]
pub struct Node {
    pub world: World,
    pub ipv4: IpAddr,
    pub ipv6: IpAddr,
    pub(crate) driver: Shared<Driver<Sim>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (drivers, providers, holds_workers) = Default::default();
        let wire = Arc::new(Mutex::new(Wire::new(seed)));
        Self(Arc::new(Inner { wire, drivers, providers, holds_workers }))
    }

    pub fn add_node(&self) -> Node {
        self.add_machine(None, None)
    }

    pub fn add_node_at(&self, ipv4: IpAddr) -> Node {
        self.add_machine(Some(ipv4), None)
    }

    /// A node whose driver keeps quotas, as the kernel's does.
    pub fn add_node_with_memory(&self, bytes: u64) -> Node {
        self.add_machine(None, Some(bytes))
    }

    fn add_machine(&self, ipv4: Option<IpAddr>, machine_bytes: Option<u64>) -> Node {
        let number = self.0.drivers.lock().len() as u8 + 1;
        let ipv4 = ipv4.unwrap_or(Ipv4Addr::new(10, 0, 0, number).into());
        let ipv6 = Ipv6Addr::new(0xFD00, 0, 0, 0, 0, 0, 0, number.into()).into();
        let node = self.boot([ipv4, ipv6], machine_bytes);
        self.0.drivers.lock().push(node.driver.clone());
        node
    }

    /// The node falls silent, and a new one takes its addresses. Its clients can still be closed.
    pub fn restart(&self, node: &Node) -> Node {
        let host = node.driver.host();
        host.is_down.store(true, Relaxed);
        let new = self.boot(host.addresses, host.machine_bytes);
        let mut drivers = self.0.drivers.lock();
        *drivers.iter_mut().find(|one| Shared::ptr_eq(one, &node.driver)).unwrap() =
            new.driver.clone();
        new
    }

    fn boot(&self, addresses @ [ipv4, ipv6]: [IpAddr; 2], machine_bytes: Option<u64>) -> Node {
        let load = || {
            let (wire, wake_at) = (self.0.wire.clone(), Mutex::new(Instant::NEVER));
            let (before_send, is_down, loans) = Default::default();
            let room = SMALL_WINDOW.bytes.into();
            let host =
                Sim { wire, addresses, before_send, wake_at, machine_bytes, is_down, room, loans };
            let _driver = enter_driver();
            Driver::new(host)
        };
        let driver = until_granted(load, Result::is_err).unwrap();
        let node = Node { world: self.clone(), ipv4, ipv6, driver };
        node.set_interface(9000, &addresses);
        node
    }

    /// The time since the world began.
    pub fn now(&self) -> Duration {
        self.0.wire.lock().now.since(Instant(0))
    }

    /// Decides the fate of each datagram from now on, and may change it.
    pub fn set_rule(&self, rule: impl FnMut(&mut Datagram) -> Fate + Send + 'static) {
        self.0.wire.lock().rule = Box::new(rule);
    }

    /// Gives `fate` to those datagrams with this [name](Datagram::name) whose turn, counted from
    /// 0, is `wanted`.
    pub fn disturb(
        &self,
        name: &'static str,
        fate: Fate,
        wanted: impl Fn(usize) -> bool + Send + 'static,
    ) {
        let mut turns = 0..;
        self.set_rule(move |datagram| {
            let is_hit = datagram.name() == name && turns.next().is_some_and(&wanted);
            if is_hit { fate } else { Fate::Deliver }
        });
    }

    /// Later routes are to instances on the same machine, through a link with this window.
    pub fn make_local(&self, window: Window) {
        self.0.wire.lock().local_window = Some(window);
    }

    /// The way into every address from now on. Runs on such paths are long, so counts replace the log.
    pub fn set_path(&self, path: Path) {
        let mut wire = self.0.wire.lock();
        (wire.path, wire.is_logging) = (path, false);
    }

    /// What goes to these addresses passes one bottleneck, whose counts are the first one's.
    pub fn share_bottleneck(&self, addresses: Vec<IpAddr>) {
        self.0.wire.lock().shared_bottleneck = addresses;
    }

    /// The counts since the last call.
    pub fn take_path_counts(&self, to: IpAddr) -> PathCounts {
        std::mem::take(&mut self.0.wire.lock().bottlenecks.entry(to).or_default().counts)
    }

    /// For connections that are established from now on.
    pub fn set_keep_alive(&self, allowed: Option<Duration>) {
        self.0.wire.lock().keep_alive = allowed;
    }

    pub fn fill_sockets(&self, are_full: bool) {
        self.0.wire.lock().are_sockets_full = are_full;
    }

    pub fn inject(&self, datagram: Datagram) {
        self.0.wire.lock().carry(datagram, Fate::Deliver);
    }

    /// What was sent since the last call.
    pub fn take_log(&self) -> Vec<Datagram> {
        std::mem::take(&mut self.0.wire.lock().log)
    }

    pub fn take_names(&self) -> Vec<&'static str> {
        self.take_log().iter().map(Datagram::name).collect()
    }

    /// While they are held, scheduled workers do not run.
    pub fn hold_workers(&self, hold: bool) {
        self.0.holds_workers.store(hold, Relaxed);
    }

    /// Moves to the next event, and tells whether there was one.
    pub fn tick(&self) -> bool {
        self.next_event() != Instant::NEVER && self.advance(Instant::NEVER)
    }

    /// Runs until nothing more will happen.
    #[track_caller]
    pub fn settle(&self) {
        let end = self.deadline_in(PATIENCE);
        while self.advance(end) {}
        assert_eq!(self.next_event(), Instant::NEVER, "the world never comes to rest");
    }

    pub fn run_for(&self, duration: Duration) {
        let end = self.deadline_in(duration);
        while self.advance(end) {}
        self.0.wire.lock().now = end;
    }

    #[track_caller]
    pub fn run_until<T>(&self, mut outcome: impl FnMut() -> Option<T>) -> T {
        let end = self.deadline_in(PATIENCE);
        loop {
            if let Some(outcome) = outcome() {
                return outcome;
            }
            assert!(self.advance(end), "what the test waits for never happens");
        }
    }

    pub(crate) fn register(&self, provider: &Arc<Opened>) {
        self.0.providers.lock().push(Arc::downgrade(provider));
    }

    fn deadline_in(&self, duration: Duration) -> Instant {
        self.0.wire.lock().now + duration
    }

    /// A driver runs only when it has asked to, so a missed request for a wake-up shows.
    fn next_event(&self) -> Instant {
        let drivers = self.0.drivers.lock();
        let wakes = drivers.iter().map(|driver| *driver.host().wake_at.lock());
        wakes.fold(self.0.wire.lock().next_arrival(), Instant::min)
    }

    /// Runs one worker, or else the next moment's events unless they come after `end`.
    fn advance(&self, end: Instant) -> bool {
        if !self.0.holds_workers.load(Relaxed) && self.run_a_worker() {
            return true;
        }
        let next = self.next_event();
        if next > end {
            return false;
        }
        let mut wire = self.0.wire.lock();
        wire.now = wire.now.max(next);
        drop(wire);
        for driver in self.0.drivers.lock().iter() {
            let steps = (0..100_000).take_while(|_| step(driver)).count();
            assert!(steps < 100_000, "the engine spins");
            let mut wake_at = driver.host().wake_at.lock();
            if *wake_at <= next {
                *wake_at = driver.next_deadline();
            }
        }
        self.0.wire.lock().discard_arrived();
        true
    }

    fn run_a_worker(&self) -> bool {
        let providers: Vec<_> = self.0.providers.lock().iter().filter_map(Weak::upgrade).collect();
        providers.iter().any(|opened| {
            let worker = opened.0.session().scheduled_workers.lock().pop_front();
            let _driver = enter_driver();
            worker.inspect(|worker| opened.0.run_worker(&passive(), *worker)).is_some()
        })
    }
}

fn step(driver: &Driver<Sim>) -> bool {
    let _driver = enter_driver();
    driver.step(&passive())
}

impl Node {
    /// The sockets, claims and queues that the driver holds, and the bytes charged to its quotas.
    pub fn holdings(&self) -> (usize, u64, u64) {
        let (loans, account) = (&self.driver.host().loans, self.driver.account());
        let used = |resource| account.used(resource);
        (Arc::strong_count(loans) - 1, used(Resource::Memory), used(Resource::LockedBytes))
    }

    pub fn set_interface(&self, mtu: u32, addresses: &[IpAddr]) {
        let (hardware_address, is_up, is_loopback) = ([2, 0, 0, 0, 0, 1], true, false);
        let interface = Interface {
            index: 1,
            name: "sim",
            hardware_address,
            mtu,
            is_up,
            is_loopback,
            addresses,
        };
        let set = || {
            let _driver = enter_driver();
            self.driver.set_interfaces(&passive(), &[interface])
        };
        until_granted(set, Result::is_err).unwrap();
    }

    pub fn recovery_bytes(&self) -> usize {
        self.driver.recovery_bytes()
    }

    /// For connections that are made from now on. At first it is about what the default path's queue holds.
    pub fn set_room(&self, bytes: u32) {
        self.driver.host().room.store(bytes, Relaxed);
    }

    pub fn remove_interface(&self) {
        self.driver.set_interfaces(&passive(), &[]).unwrap();
    }

    /// Runs `hook` on the sending thread before each send of this node.
    pub fn before_send(&self, hook: impl Fn() + Send + Sync + 'static) {
        *self.driver.host().before_send.lock() = Some(Arc::new(hook));
    }
}
