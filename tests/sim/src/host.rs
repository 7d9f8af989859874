//! The framework's `Platform`, on the simulator.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_abi::{IpFields, Status};
use winverbs_driver::Provider;
use winverbs_embedded::{SleepingLock, request};
use winverbs_framework::network::{
    Arrival, ClaimTerms, Flow, Network, Reach, Recipient, Route, Service, Window,
};
use winverbs_framework::{self as framework, HostQueue, HostRequest, Instant, Label, Passive};
use winverbs_roce::UDP_PORT;

use crate::heap::{self, enter_driver, enter_host};
use crate::wire::Wire;

const MAX_SEGMENTS: usize = 64;
const DATAGRAMS_PER_RECEIVE: usize = 16;

thread_local!(static LOCKS_HELD: Cell<u32> = const { Cell::new(0) });

#[track_caller]
fn assert_unlocked(what: &str) {
    assert!(LOCKS_HELD.get() == 0 || std::thread::panicking(), "the driver {what} under a lock");
}

pub(crate) fn passive() -> Passive {
    // SAFETY: every thread of a process is at passive level.
    unsafe { Passive::assume() }
}

pub(crate) type SendHook = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct Sim {
    pub(crate) wire: Arc<Mutex<Wire>>,
    pub(crate) addresses: [IpAddr; 2],
    pub(crate) before_send: Mutex<Option<SendHook>>,
    /// When the driver has asked to be woken.
    pub(crate) wake_at: Mutex<Instant>,
    pub(crate) machine_bytes: Option<u64>,
    /// The machine has crashed, so nothing that it sends leaves.
    pub(crate) is_down: AtomicBool,
    /// What its sockets hold.
    pub(crate) room: AtomicU32,
    /// Each socket, claim and queue that the driver holds is a clone.
    pub(crate) loans: Loan,
}

pub(crate) type Loan = Arc<()>;

fn lend(loans: &Loan) -> Result<Loan, Status> {
    if heap::is_refused() { Err(Status::INSUFFICIENT_RESOURCES) } else { Ok(loans.clone()) }
}

impl framework::Platform for Sim {
    type Lock = CountedLock;
    type Request = Request;
    type Queue = Queue;
    type Session = Session;
    type Network = Self;

    fn crc32(crc: u32, bytes: &[u8]) -> u32 {
        winverbs_embedded::crc32(crc, bytes)
    }

    fn now(&self) -> Instant {
        self.wire.lock().now
    }

    fn random(&self) -> u64 {
        self.wire.lock().random.u64(..)
    }

    fn processors(&self) -> usize {
        2
    }

    fn machine_bytes(&self) -> Option<u64> {
        self.machine_bytes
    }

    fn network(&self) -> &Self {
        self
    }

    fn wake_engine(&self, deadline: Instant) {
        let mut wake_at = self.wake_at.lock();
        *wake_at = deadline.min(*wake_at);
    }
}

impl Network for Sim {
    type Socket = Loan;
    type Claim = Loan;

    fn instance(&self) -> u16 {
        0
    }

    fn source_for(&self, _: &Passive, peer: SocketAddr) -> Result<IpAddr, Status> {
        Ok(self.addresses[usize::from(peer.is_ipv6())])
    }

    fn route(
        &self,
        _: &Passive,
        _: u32,
        source: IpAddr,
        destination: IpAddr,
        _: Recipient,
    ) -> Result<Route<Loan>, Status> {
        assert_unlocked("looked for a route");
        let flow = Flow { source, destination, source_port: UDP_PORT, destination_port: UDP_PORT };
        let socket = lend(&self.loans)?;
        let local = self.wire.lock().local_window;
        Ok(Route {
            reach: Reach::All,
            socket,
            flow,
            window: local.unwrap_or(Window::of_socket(self.room.load(Relaxed))),
            is_local: local.is_some(),
        })
    }

    fn open(&self, _: &Passive, _: u32, _: IpAddr) -> Result<Loan, Status> {
        assert_unlocked("opened a socket");
        lend(&self.loans)
    }

    fn join(&self, _: &Passive, _: u32, address: IpAddr, group: IpAddr) -> Result<Loan, Status> {
        assert_unlocked("joined a group");
        let _host = enter_host();
        self.wire.lock().members.insert((group, address));
        lend(&self.loans)
    }

    fn claim(&self, _: &Passive, _: Service, _: ClaimTerms) -> Result<Loan, Status> {
        assert_unlocked("claimed a port");
        lend(&self.loans)
    }

    fn sees_marks(&self, _: &Route<Loan>) -> bool {
        true
    }

    fn keep_alive(&self) -> Option<Duration> {
        self.wire.lock().keep_alive
    }

    fn max_segments(&self, _: &Route<Loan>) -> usize {
        if self.wire.lock().are_sockets_full { 0 } else { MAX_SEGMENTS }
    }

    fn send(
        &self,
        _: &Passive,
        (route, ip): (&Route<Loan>, IpFields),
        bytes: &[u8],
        segment: usize,
    ) -> Result<(), Status> {
        assert_unlocked("sent");
        assert!(bytes.chunks(segment).len() <= MAX_SEGMENTS);
        let _host = enter_host();
        let hook = self.before_send.lock().clone();
        hook.iter().for_each(|hook| hook());
        if !self.is_down.load(Relaxed) {
            self.wire.lock().send((route.flow, ip), bytes.chunks(segment));
        }
        Ok(())
    }

    fn receive(&self, _: &Passive, _: usize, deliver: &mut impl FnMut(Arrival<'_>)) -> bool {
        let _host = enter_host();
        let next = || self.wire.lock().take_arrived(&self.addresses);
        let arrived: Vec<_> = std::iter::from_fn(next).take(DATAGRAMS_PER_RECEIVE).collect();
        for (datagram, undelivered) in &arrived {
            let (flow, ip, bytes) = (datagram.flow, datagram.ip, datagram.bytes.as_slice());
            let _driver = enter_driver();
            deliver(match *undelivered {
                // No route here has such a flow, so a test has forged the datagram.
                None if flow.is_in_memory() => {
                    Arrival::Shared { flow: &flow, batch: bytes.into(), segment_bytes: bytes.len() }
                }
                None => Arrival::Datagrams { flow, ip, bytes, segment_bytes: bytes.len() },
                Some(cause) => Arrival::Undelivered { flow, bytes, cause },
            });
        }
        !arrived.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Session {
    /// In the order of their making.
    pub(crate) queues: Mutex<Vec<request::Queue>>,
    pub(crate) scheduled_workers: Mutex<VecDeque<usize>>,
    pub(crate) loans: Loan,
    pub(crate) user: u8,
}

impl framework::Session for Session {
    type Queue = Queue;

    fn opener(&self) -> framework::Opener {
        framework::Opener { user: [self.user; _], ..framework::Opener::UNKNOWN }
    }

    fn create_queue(&self) -> Result<Queue, Status> {
        let (_loan, _host) = (lend(&self.loans)?, enter_host());
        let queue = request::Queue::default();
        self.queues.lock().push(queue.clone());
        Ok(Queue { queue, _loan })
    }

    fn schedule_worker(&self, worker: usize) {
        let _host = enter_host();
        let mut scheduled = self.scheduled_workers.lock();
        assert!(worker < 2 && !scheduled.contains(&worker), "worker {worker} is scheduled wrongly");
        scheduled.push_back(worker);
    }
}

pub(crate) struct Opened(pub(crate) Provider<Sim>);

impl request::Owner for Opened {
    fn cancelled(&self, request: request::Request) {
        let _driver = enter_driver();
        self.0.cancelled(framework::Request::new(Request(request)));
    }
}

pub(crate) struct Request(pub(crate) request::Request);

// SAFETY: it passes everything to a request that makes the same promise.
unsafe impl HostRequest for Request {
    fn label(&self) -> Label {
        self.0.label()
    }

    fn set_tag(&mut self, tag: u64) {
        self.0.set_tag(tag);
    }

    fn input(&self) -> &[u8] {
        self.0.input()
    }

    fn output_capacity(&self) -> usize {
        self.0.output_capacity()
    }

    fn lock_pages(
        &mut self,
        irql: &Passive,
        address: u64,
        length: usize,
        writable: bool,
    ) -> Result<NonNull<u8>, Status> {
        assert_unlocked("locked pages");
        let _host = enter_host();
        self.0.lock_pages(irql, address, length, writable)
    }

    fn complete(self, status: Status, output: &[u8]) {
        assert_unlocked("completed a request");
        assert!(
            status != Status::INTERNAL_ERROR || std::thread::panicking(),
            "a request was dropped"
        );
        let _host = enter_host();
        self.0.complete(status, output);
    }
}

pub(crate) struct Queue {
    queue: request::Queue,
    _loan: Loan,
}

impl HostQueue for Queue {
    type Request = Request;

    fn forward(&self, request: Request) -> Result<(), (Request, Status)> {
        assert_unlocked("forwarded a request");
        let _host = enter_host();
        self.queue.forward(request.0).map_err(|(request, status)| (Request(request), status))
    }

    fn take(&self, wanted: &dyn Fn(Label) -> bool) -> Option<Request> {
        self.queue.take(wanted).map(Request)
    }

    fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct CountedLock(SleepingLock);

/// Returns the depth before, as a kernel's lock returns the earlier IRQL.
fn raise() -> u32 {
    LOCKS_HELD.replace(LOCKS_HELD.get() + 1)
}

fn lower(to: u32) {
    let is_in_order = LOCKS_HELD.replace(to) == to + 1;
    assert!(is_in_order || std::thread::panicking(), "the driver released locks out of order");
}

// SAFETY: each call passes to a lock that makes the same promise.
unsafe impl framework::RawLock for CountedLock {
    type Held = u32;

    fn acquire(&self) -> u32 {
        self.0.acquire();
        raise()
    }

    fn acquire_shared(&self) -> u32 {
        self.0.acquire_shared();
        raise()
    }

    unsafe fn release(&self, held: u32) {
        // SAFETY: the caller holds the lock exclusively.
        unsafe { self.0.release(()) };
        lower(held);
    }

    unsafe fn release_shared(&self, held: u32) {
        // SAFETY: the caller holds the lock shared.
        unsafe { self.0.release_shared(()) };
        lower(held);
    }
}
