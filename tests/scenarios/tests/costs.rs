//! What messages and idle queue pairs take from the heap. One test, since it counts the whole process.

use std::time::Instant;

use winverbs::{
    Access, Completion, CompletionQueue, HostKind, Memory, ProtectionDomain, Provider, QpChange,
    QpConfig, QpKind, QpState, QueuePair, ReceiveWork, Region, SendWork,
};
use winverbs_abi::ring::HEADER_BYTES;
use winverbs_abi::{Hello, HelloReply, Ioctl, PinPages, Status, VERSION};
use winverbs_embedded::File;
use winverbs_scenarios::datagrams::{Port, QKEY};
use winverbs_scenarios::heap::Counting;
use winverbs_scenarios::{WAIT, loopback};
use zerocopy::IntoBytes;

#[global_allocator]
static HEAP: Counting = Counting::new();

const LIST: usize = 16;
/// Several packets on any link.
const LONG: usize = 40_000;

fn connect(qp: &QueuePair, peer: &QueuePair) {
    let init = QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::all());
    let receiving = QpChange::to(QpState::ReadyToReceive).path(0, loopback().ip()).mtu(4096);
    let receiving = receiving.peer_qp(peer.number()).receive_psn(0);
    let sending = QpChange::to(QpState::ReadyToSend).send_psn(0).initiator_depth(16);
    qp.modify(&init).unwrap();
    qp.modify(&receiving.responder_resources(16).rnr_timer(1)).unwrap();
    qp.modify(&sending.ack_timeout(18).retry_count(7).rnr_retry_count(7)).unwrap();
}

fn pair(pd: &ProtectionDomain, config: &QpConfig<'_>) -> [QueuePair; 2] {
    let pair = [(); 2].map(|()| pd.create_qp(config).unwrap());
    connect(&pair[0], &pair[1]);
    connect(&pair[1], &pair[0]);
    pair
}

fn poll_for(cq: &CompletionQueue, mut count: usize) {
    let (mut polled, start) = (<[Completion; LIST]>::default(), Instant::now());
    while count > 0 {
        let taken = cq.poll(&mut polled[..count.min(LIST)]).unwrap();
        assert!(polled[..taken].iter().all(|one| one.result().is_ok()) && start.elapsed() < WAIT);
        count -= taken;
    }
}

/// Tables grow to their working size at first, and a thread allocates when it first sleeps.
#[track_caller]
fn assert_allocates_nothing(what: &str, mut send_a_list: impl FnMut()) {
    let mut allocations_of_a_round = || {
        let before = HEAP.allocations();
        (0..64).for_each(|_| send_a_list());
        HEAP.allocations() - before
    };
    let rounds: Vec<_> =
        (0..20).map_while(|_| Some(allocations_of_a_round()).filter(|n| *n > 0)).collect();
    assert!(rounds.len() < 20, "{what} allocate, in each round: {rounds:?}");
}

fn receives(region: &Region) -> impl Iterator<Item = ReceiveWork<'static>> {
    (0..LIST).map(|_| ReceiveWork::new(region.slice(LONG, LONG).unwrap()))
}

fn reliable_work_allocates_nothing() {
    let (pd, cq) = &domain_and_cq(&Provider::open().unwrap());
    let region = pd.create_region(2 * LONG, Access::all()).unwrap();
    let (local, remote) = (|bytes| region.slice(0, bytes).unwrap(), region.remote().offset(LONG));
    let config = QpConfig::new(cq).send_depth(LIST).receive_depth(LIST).max_inline(8);
    let [client, server] = pair(pd, &config);
    let kinds: [(&str, bool, &dyn Fn() -> SendWork<'static>); _] = [
        ("inline sends", true, &|| SendWork::send(Memory::inline(b"8 bytes."))),
        ("long sends", true, &|| SendWork::send(local(LONG))),
        ("writes", false, &|| SendWork::write(local(LONG), remote)),
        ("writes with immediate data", true, &|| SendWork::write(local(8), remote).immediate(1)),
        ("reads", false, &|| SendWork::read(local(LONG), remote)),
        ("atomics", false, &|| SendWork::fetch_add(local(8), remote, 1)),
    ];
    for (what, is_received, work) in kinds {
        assert_allocates_nothing(what, || {
            server.post_receives(receives(&region).filter(|_| is_received)).unwrap();
            client.post_sends((0..LIST).map(|_| work())).unwrap();
            poll_for(cq, if is_received { 2 * LIST } else { LIST });
        });
    }
}

fn unreliable_work_allocates_nothing(kind: QpKind) {
    let [client, server] =
        [(); 2].map(|()| if kind == QpKind::Datagram { Port::new() } else { Port::of_kind(kind) });
    let address = client.address(loopback().ip());
    if kind == QpKind::Unreliable {
        client.connect(server.qp.number());
        server.connect(client.qp.number());
    }
    let [from, into] = [&client, &server]
        .map(|port| port.qp.pd().create_region(2 * LONG, Access::LOCAL_WRITE).unwrap());
    let send = |_| match (kind, SendWork::send(from.slice(0, 4096).unwrap())) {
        (QpKind::Datagram, send) => send.to(&address, server.qp.number(), QKEY),
        (_, send) => send,
    };
    // Enough at once for the sender to be paced.
    assert_allocates_nothing(&format!("{kind:?} sends"), || {
        (0..4).for_each(|_| server.qp.post_receives(receives(&into)).unwrap());
        client.qp.post_sends((0..4 * LIST).map(send)).unwrap();
        poll_for(&server.cq, 4 * LIST);
        poll_for(&client.cq, 4 * LIST);
    });
}

const MANY: usize = 1000;
const RINGS_IN_A_BLOCK: isize = 32;

/// The mean of what `make` leaves on the heap, with the tables that it fills.
fn bytes_of_each<T>(make: impl FnOnce() -> Vec<T>) -> isize {
    let before = HEAP.live_bytes();
    let made = make();
    (HEAP.live_bytes() - before) / made.len() as isize
}

/// In the library and the driver together, once it has been used.
fn bytes_of_a_queue_pair(depth: usize) -> isize {
    let (pd, cq) = domain_and_cq(&Provider::open().unwrap());
    let config = QpConfig::new(&cq).send_depth(depth).receive_depth(depth);
    let used_pair = |_| {
        let [client, server] = pair(&pd, &config);
        server.post_receive(ReceiveWork::new(Memory::default())).unwrap();
        client.post_send(SendWork::send(Memory::default())).unwrap();
        poll_for(&cq, 2);
        [client, server]
    };
    let _first_meeting = used_pair(0);
    bytes_of_each(|| (0..MANY / 2).flat_map(used_pair).collect())
}

/// Of the request that keeps a block of rings locked.
fn bytes_of_a_pin() -> isize {
    static PAGE: [u8; 64] = [0; _];
    let (file, hello) = (File::open().unwrap(), Hello { version: VERSION, ..Hello::default() });
    file.call(Hello::CODE, hello.as_bytes(), HelloReply::default().as_mut_bytes()).unwrap();
    let pin = |pin| {
        let address = PAGE.as_ptr().expose_provenance() as u64;
        let input = PinPages { pin, address, length: 64, ..PinPages::default() };
        // SAFETY: a static stays mapped.
        let request = unsafe { file.submit(PinPages::CODE, input.as_bytes(), 0) }.unwrap();
        assert_eq!(request.status(), Status::PENDING);
        request
    };
    bytes_of_each(|| (1..=MANY as u64).map(pin).collect())
}

/// Its rings are their two headers, all that grows with their depth, and their share of a pin.
fn an_idle_queue_pair_is_small() {
    let ([shallow, deeper], pin) =
        ([2, 4].map(bytes_of_a_queue_pair), 2 * bytes_of_a_pin() / RINGS_IN_A_BLOCK);
    let bytes = 2 * shallow - deeper - 2 * HEADER_BYTES as isize - pin;
    println!(
        "an idle queue pair takes {bytes} bytes beside its rings, whose share of a pin is {pin}"
    );
    assert!((1..2048).contains(&bytes));
}

fn domain_and_cq(provider: &Provider) -> (ProtectionDomain, CompletionQueue) {
    let device = provider.resolve(loopback()).unwrap().device().unwrap();
    (device.create_pd().unwrap(), device.create_cq(2 * LIST).unwrap())
}

#[test]
fn messages_allocate_nothing_and_an_idle_queue_pair_is_small() {
    reliable_work_allocates_nothing();
    unreliable_work_allocates_nothing(QpKind::Unreliable);
    unreliable_work_allocates_nothing(QpKind::Datagram);
    if Provider::open().unwrap().host() == HostKind::Embedded {
        an_idle_queue_pair_is_small();
    } else {
        println!("skipped: the size of a queue pair, as the installed driver has its own heap");
    }
}
