//! The flood on real sockets. It changes the network, so `tests/run flood` runs it in an empty
//! namespace. The real client is this program again, in a second one.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use winverbs::{Counter, Listener, Provider};
use winverbs_roce::UDP_PORT;
use winverbs_scenarios::{PARAMS, Side, WAIT};

use crate::flood::{forged_address, forged_packet, size};

const SERVER: &str = "10.1.0.1:7471";
/// Few enough for the socket's buffer, so that every packet reaches the driver.
const BURST: u64 = 32;
const CLIENTS: u64 = 4;

fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().unwrap();
    assert!(status.success(), "ip {arguments}");
}

fn assert_namespace_is_empty() {
    let routes = std::fs::read_to_string("/proc/self/net/route").unwrap();
    assert_eq!(routes.lines().skip(1).count(), 0, "this must run in an empty namespace");
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// With one thread. Returns how many clients never confirmed.
fn serve(listener: &Listener, has_ended: &AtomicBool) -> u64 {
    let mut unconfirmed = 0;
    while !has_ended.load(Relaxed) {
        let Ok(endpoint) = listener.next_request(Duration::from_millis(100)) else { continue };
        let is_real = endpoint.peer_address().unwrap().ip() == IpAddr::from([10, 1, 0, 2]);
        let side = Side::new(endpoint);
        side.post_receive(64);
        let patience = if is_real { WAIT } else { Duration::from_millis(100) };
        if side.endpoint.accept(&side.qp, &PARAMS, patience).is_err() {
            unconfirmed += 1;
            continue;
        }
        let message = side.next().take_buffer().unwrap();
        side.post_inline(&message);
        side.next();
    }
    unconfirmed
}

/// Sends a burst from an address that nobody has, and waits until the driver has seen it.
fn send_burst(provider: &Provider, random: &mut fastrand::Rng, received: u64) -> u64 {
    let (source, to) = (forged_address(random), SERVER.parse::<SocketAddr>().unwrap());
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    socket.set_ip_transparent_v4(true).unwrap();
    socket.bind(&SocketAddr::new(source, UDP_PORT).into()).unwrap();
    for _ in 0..BURST {
        let packet = forged_packet(random, source, to);
        socket.send_to(&packet, &SocketAddr::new(to.ip(), UDP_PORT).into()).unwrap();
    }
    // Noise that names another process on the machine is passed on, and not counted.
    let start = Instant::now();
    loop {
        let now = provider.counters().unwrap().get(Counter::PacketsReceived);
        if now >= received + BURST / 4 {
            return now;
        }
        assert!(start.elapsed() < WAIT, "the driver has stopped receiving");
        std::thread::sleep(Duration::from_micros(50));
    }
}

#[test]
#[ignore = "needs an empty network namespace"]
fn on_real_sockets() {
    assert_namespace_is_empty();
    if std::env::var_os("WINVERBS_FLOOD_CLIENT").is_some() {
        return be_the_client();
    }
    let mut client = Command::new("unshare")
        .arg("--net")
        .args(std::env::args())
        .env("WINVERBS_FLOOD_CLIENT", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut orders = client.stdin.take().unwrap();
    let lines = BufReader::new(client.stdout.take().unwrap()).lines();
    let mut reports = lines.map(Result::unwrap).filter(|line| line.ends_with("client: done"));
    reports.next().unwrap();
    ip(&format!("link add near type veth peer name far netns {}", client.id()));
    for command in ["link set lo up", "address add 10.1.0.1/24 dev near", "link set near up"] {
        ip(command);
    }
    // The client's machine forwards nothing, so answers to the forged addresses end there.
    ip("route add 10.128.0.0/9 via 10.1.0.2");
    writeln!(orders).unwrap();
    reports.next().unwrap();

    let (provider, listener) = retry(|| {
        let provider = Provider::open()?;
        provider.listen(SERVER.parse().unwrap()).map(|listener| (provider, listener))
    });
    let has_ended = std::sync::Arc::new(AtomicBool::new(false));
    let flag = has_ended.clone();
    let server = std::thread::spawn(move || serve(&listener, &flag));
    let (mut random, mut received, mut growth) = (fastrand::Rng::with_seed(1), 0, 0);
    let (before, descriptors) = (resident_kib(), open_descriptors());
    for visit in 1..=CLIENTS {
        while received < size() * visit / CLIENTS {
            received = send_burst(&provider, &mut random, received);
        }
        // All but the last connect while the flood goes on.
        writeln!(orders).unwrap();
        std::thread::scope(|scope| {
            let served = scope.spawn(|| reports.next().expect("the real client has failed"));
            while visit < CLIENTS && !served.is_finished() {
                received = send_burst(&provider, &mut random, received);
            }
        });
        growth = growth.max(resident_kib().saturating_sub(before));
    }
    assert!(open_descriptors() <= descriptors + 8);
    has_ended.store(true, Relaxed);
    let unconfirmed = server.join().unwrap();
    drop(orders);
    reports.for_each(drop);
    assert!(client.wait().unwrap().success());
    println!("{received} packets: at most {growth} KiB more, {unconfirmed} forged requests seen");
    assert!(growth < 2048 && unconfirmed == 8);
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// A link takes a moment to come up.
fn retry<T>(mut attempt: impl FnMut() -> winverbs::Result<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(start.elapsed() < WAIT, "{error}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn be_the_client() {
    let mut orders = std::io::stdin().lines();
    let report = || println!("client: done");
    report();
    orders.next();
    for command in ["link set lo up", "address add 10.1.0.2/24 dev far", "link set far up"] {
        ip(command);
    }
    let provider = Provider::open().unwrap();
    retry(|| provider.resolve(SERVER.parse().unwrap()));
    report();
    for _ in orders {
        let side = Side::connected_to(&provider, SERVER.parse().unwrap());
        assert_eq!(side.exchange(b"hello"), b"hello");
        report();
    }
}
