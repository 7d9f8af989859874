//! Eight threads connect, transfer and destroy ids at random moments beside an event thread.
//!
//! It has a process to itself, because it counts that process's memory and descriptors.
//! `WINVERBS_TEST_SIZE=full` makes 100,000 clients, and `WINVERBS_TEST_SEED` picks other choices.

use std::collections::HashMap;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use winverbs::{
    CmEvent, CmEventKind as Kind, CmId, Completion, CompletionQueue, ErrorKind, EventChannel,
    HostKind, Memory, PortSpace, ProtectionDomain, Provider, QpConfig, QueuePair, ReceiveWork,
    SendWork,
};
use winverbs_scenarios::heap::Counting;
use winverbs_scenarios::{PARAMS, WAIT, loopback};

const THREADS: u64 = 8;
const LISTENER: u64 = 0;

#[global_allocator]
static HEAP: Counting = Counting::new();

struct Shared {
    channel: EventChannel,
    listener: CmId,
    pd: ProtectionDomain,
    is_on_device: bool,
    /// A client is here from before its first call until its destroy has returned.
    clients: Mutex<HashMap<u64, mpsc::Sender<Kind>>>,
    last_context: AtomicU64,
    /// Ids of the server's that have not had their final event.
    serving: AtomicIsize,
    /// Requests that the server saw, and messages that it received.
    requests: AtomicU64,
    messages: AtomicU64,
}

impl Shared {
    fn queues(&self, id: &CmId) -> winverbs::Result<(QueuePair, CompletionQueue)> {
        let cq = self.pd.device().create_cq(4)?;
        let qp = id.create_qp(&self.pd, &QpConfig::new(&cq).send_depth(1).receive_depth(1))?;
        Ok((qp, cq))
    }

    fn new_context(&self) -> u64 {
        self.last_context.fetch_add(1, SeqCst) + 1
    }

    /// Takes one client through a random number of steps, each half a call and half a wait.
    fn be_client(&self, random: &mut fastrand::Rng) {
        let (context, (tell, events)) = (self.new_context(), mpsc::channel());
        self.clients.lock().unwrap().insert(context, tell);
        let id = self.channel.create_id(PortSpace::Connected, context).unwrap();
        let mut queues = None;
        let mut steps = 0..random.u8(1..=12);
        let mut go_on = || steps.next().map(drop);
        let next = || events.recv_timeout(WAIT).expect("the client's event comes");
        let mut play = || {
            go_on().map(|()| {
                id.resolve_address(None, self.listener.local_address().unwrap()).unwrap()
            })?;
            go_on().map(|()| assert_eq!(next(), Kind::AddressResolved))?;
            id.resolve_route().unwrap();
            let (qp, cq) = &*queues.insert(self.queues(&id).unwrap());
            go_on().map(|()| id.connect(qp, &PARAMS).unwrap())?;
            go_on().map(|()| assert_eq!(next(), Kind::RouteResolved))?;
            let answer = go_on().map(|()| next())?;
            if answer == Kind::Rejected {
                return Some(());
            }
            assert_eq!(answer, Kind::Established);
            qp.post_send(SendWork::send(Memory::inline(&context.to_le_bytes()))).unwrap();
            go_on()?;
            let mut sent = [Completion::default()];
            cq.wait(&mut sent, WAIT).and_then(|_| sent[0].result()).unwrap();
            go_on().map(|()| id.disconnect(qp).unwrap())?;
            go_on().map(|()| assert_eq!(next(), Kind::Disconnected))
        };
        let has_ended = play().is_some();
        for _ in 0..random.u8(..3) {
            std::thread::yield_now();
        }
        id.destroy_and_wait("a client");
        self.clients.lock().unwrap().remove(&context);
        assert!(!has_ended || events.try_recv().is_err(), "an event has followed the final one");
    }

    /// Passes the clients their events, and is the server.
    fn read_events(&self, random: &mut fastrand::Rng) {
        let mut served = HashMap::new();
        loop {
            let mut event = match self.channel.take(Duration::MAX) {
                Ok(event) => event,
                Err(error) => {
                    return assert!(error.kind() == ErrorKind::Cancelled && served.is_empty());
                }
            };
            let context = event.id().context();
            if context == LISTENER {
                served.extend(self.answer(&mut event, random));
            } else if let Some((id, qp, cq)) = served.get(&context) {
                match event.kind() {
                    Kind::Established => continue,
                    Kind::Disconnected if random.bool() => id.disconnect(qp).unwrap(),
                    // Linux can handle a withdrawal before its request. The reply then gets no answer.
                    Kind::Unreachable if self.is_on_device => {}
                    kind => {
                        assert!(matches!(kind, Kind::Disconnected | Kind::Rejected), "{event:?}")
                    }
                }
                let mut received = [Completion::default()];
                if cq.poll(&mut received).unwrap() == 1 && received[0].result().is_ok() {
                    self.messages.fetch_add(1, SeqCst);
                }
                served.remove(&context);
                self.serving.fetch_sub(1, SeqCst);
            } else {
                let clients = self.clients.lock().unwrap();
                let client = clients.get(&context).unwrap_or_else(|| panic!("stray {event:?}"));
                client.send(event.kind()).unwrap();
            }
        }
    }

    fn answer(
        &self,
        event: &mut CmEvent,
        random: &mut fastrand::Rng,
    ) -> Option<(u64, (CmId, QueuePair, CompletionQueue))> {
        assert_eq!(event.kind(), Kind::ConnectRequest);
        self.requests.fetch_add(1, SeqCst);
        let choice = random.u8(..16);
        let id = event.take_request().filter(|_| choice != 0)?;
        id.set_context(self.new_context());
        let (qp, cq) = self.queues(&id).unwrap();
        qp.post_receive(ReceiveWork::new(self.pd.create_buffer(8).unwrap())).unwrap();
        // The client may have gone already.
        let is_late = |error: &winverbs::Error| {
            matches!(error.kind(), ErrorKind::InvalidState | ErrorKind::Refused)
        };
        let answered = if choice == 1 { id.reject(b"no") } else { id.accept(&qp, &PARAMS) };
        answered
            .inspect_err(|error| assert!(is_late(error), "{error}"))
            .ok()
            .filter(|()| choice != 1)?;
        self.serving.fetch_add(1, SeqCst);
        Some((id.context(), (id, qp, cq)))
    }
}

/// Returns the counts of requests and of messages.
fn run(provider: &Provider, clients: u64, seed: u64) -> (u64, u64) {
    let channel = provider.create_event_channel().unwrap();
    let listener = channel.create_id(PortSpace::Connected, LISTENER).unwrap();
    listener.bind(loopback()).and_then(|()| listener.listen(4)).unwrap();
    let pd = listener.device().unwrap().create_pd().unwrap();
    let (clients_alive, last_context, serving, requests, messages) = Default::default();
    let shared = &Shared {
        channel,
        listener,
        pd,
        is_on_device: provider.host() == HostKind::System,
        clients: clients_alive,
        last_context,
        serving,
        requests,
        messages,
    };
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| shared.read_events(&mut fastrand::Rng::with_seed(seed)));
        let spawn = |thread| {
            let mut random = fastrand::Rng::with_seed(seed + thread);
            scope.spawn(move || (0..clients / THREADS).for_each(|_| shared.be_client(&mut random)))
        };
        let threads: Vec<_> = (1..=THREADS).map(spawn).collect();
        let failures = threads.into_iter().filter_map(|thread| thread.join().err()).count();
        // Requests are served in order, so once a last client has its answer none is left unseen.
        let is_drained = failures == 0 && last_client_is_answered(provider, shared);
        let has_ended = is_drained && soon(|| shared.serving.load(SeqCst) == 0);
        shared.channel.shut_down();
        assert!(reader.join().is_ok() && has_ended, "seed {seed}");
    });
    (shared.requests.load(SeqCst), shared.messages.load(SeqCst))
}

fn last_client_is_answered(provider: &Provider, shared: &Shared) -> bool {
    let endpoint = provider.resolve(shared.listener.local_address().unwrap()).unwrap();
    let answer = endpoint.request(winverbs::QpName::number(17), &PARAMS, WAIT);
    // The reader may not have counted it yet, but an event that follows finds it past that.
    let (context, (tell, events)) = (shared.new_context(), mpsc::channel());
    shared.clients.lock().unwrap().insert(context, tell);
    let marker = shared.channel.create_id(PortSpace::Connected, context).unwrap();
    marker.resolve_address(None, loopback()).unwrap();
    events.recv_timeout(WAIT).is_ok()
        && !answer.is_err_and(|error| error.kind() != ErrorKind::Refused)
}

fn soon(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    // Linux repeats an unanswered reply for over a minute.
    while !condition() && start.elapsed() < 2 * WAIT {
        std::thread::sleep(Duration::from_millis(1));
    }
    condition()
}

#[cfg(target_os = "linux")]
fn descriptors_and_threads() -> [usize; 2] {
    ["fd", "task"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count())
}

#[test]
fn ids_destroyed_at_random_moments_leave_no_hang_no_stray_event_and_no_leak() {
    let variable = |name| std::env::var(name).ok();
    let is_full = variable("WINVERBS_TEST_SIZE").is_some_and(|size| size == "full");
    let clients = if cfg!(windows) {
        400
    } else if is_full {
        100_000
    } else {
        4000
    };
    let seed = variable("WINVERBS_TEST_SEED")
        .map_or(1, |seed| seed.parse().expect("a number for the seed"));
    #[cfg(target_os = "linux")]
    let at_start = descriptors_and_threads();

    let provider = Provider::open().unwrap();
    // On Windows the embedded host keeps its last 1,024 requests, and those must be there first.
    let keeps_requests = cfg!(windows) && provider.host() == HostKind::Embedded;
    run(&provider, if keeps_requests { 2000 } else { 200 }, seed);
    let warm = HEAP.live_blocks();
    let (requests, messages) = run(&provider, clients, seed);
    assert!(
        requests > clients / 2 && messages > clients / 4,
        "{requests} requests, {messages} messages"
    );
    // While the provider is open, so that closing it tidies nothing away. Tables that grow keep
    // their count, and the slack is for threads that have started.
    let has_no_leak = soon(|| HEAP.live_blocks() < warm + 50);
    let left = HEAP.live_blocks() - warm;
    println!(
        "{clients} clients, {requests} requests, {messages} messages, {left} more allocations"
    );
    assert!(has_no_leak);
    drop(provider);
    #[cfg(target_os = "linux")]
    {
        let kept = if winverbs_scenarios::skips("librdmacm keeps two descriptors for good") {
            2
        } else {
            0
        };
        let at_end = [at_start[0] + kept, at_start[1]];
        assert!(soon(|| descriptors_and_threads() == at_end), "{:?}", descriptors_and_threads());
    }
}
