//! Many connections at once, or one after another. Each mode prints one line of JSON.
//!
//! | Arguments | |
//! |---|---|
//! | `open COUNT` | Opens that many connections in this process, and then uses each |
//! | `cycle COUNT` | Connects, sends and closes that often, and compares what the process holds |
//! | `gather ADDRESS COUNT` | Waits for that many senders, lets all start, and checks their bytes |
//! | `send FROM ADDRESS` | Is one of them |

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use winverbs::{Access, ConnectParams, Counter, Listener, Provider, RemoteMemory, SendWork};
use winverbs_scenarios::heap::Counting;
use winverbs_scenarios::{PARAMS, Pair, Side, WAIT, loopback, pattern};

const SENDER_BYTES: usize = 4 << 20;

#[global_allocator]
static HEAP: Counting = Counting::new();

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let provider = &Provider::open().unwrap();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["open", count] => open(provider, count.parse().unwrap()),
        ["cycle", count] => cycle(provider, count.parse().unwrap()),
        ["gather", address, count] => {
            gather(provider, address.parse().unwrap(), count.parse().unwrap());
        }
        ["send", from, to] => send(provider, from.parse().unwrap(), to.parse().unwrap()),
        _ => panic!("the arguments are wrong"),
    }
}

fn connect(provider: &Provider, listener: &Listener) -> Pair {
    let client = provider.resolve(listener.local_address()).unwrap();
    Pair::through(listener, client, |endpoint| Side::with(endpoint, 16, |config| config))
}

fn open(provider: &Provider, count: usize) {
    let listener = provider.listen(loopback()).unwrap();
    connect(provider, &listener).assert_works();
    let (start, before) = (Instant::now(), HEAP.live_bytes());
    let pairs: Vec<_> = (0..count).map(|_| connect(provider, &listener)).collect();
    let (seconds, bytes) = (start.elapsed().as_secs_f64(), HEAP.live_bytes() - before);
    pairs.iter().for_each(Pair::assert_works);
    println!(r#"{{"connections": {count}, "seconds": {seconds}, "bytes": {bytes}}}"#);
}

fn cycle(provider: &Provider, count: usize) {
    /// The driver remembers a connection for 4 s, and then forgets it at the next.
    const TIME_WAIT: Duration = Duration::from_millis(4500);
    let listener = provider.listen(loopback()).unwrap();
    let run = |cycles| (0..cycles).for_each(|_| connect(provider, &listener).assert_works());
    let holdings = || {
        std::thread::sleep(Duration::from_millis(200));
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        let (fds, threads) = (entries("/proc/self/fd"), entries("/proc/self/task"));
        format!(r#"{{"bytes": {}, "fds": {fds}, "threads": {threads}}}"#, HEAP.live_bytes())
    };
    // The threads start on first use.
    run(100);
    let first = holdings();
    run(count);
    std::thread::sleep(TIME_WAIT);
    run(1);
    let last = holdings();
    println!(r#"{{"cycles": {count}, "first": {first}, "last": {last}}}"#);
}

fn gather(provider: &Provider, address: SocketAddr, count: usize) {
    let listener = provider.listen(address).unwrap();
    println!(r#"{{"event": "listening"}}"#);
    let accept = |_| {
        let side = Side::new(listener.next_request(WAIT).unwrap());
        let region = side.pd.create_region(SENDER_BYTES, Access::REMOTE_WRITE).unwrap();
        side.post_receive(1);
        let place = region.remote().to_bytes();
        side.endpoint.accept(&side.qp, &ConnectParams::new().private_data(&place), WAIT).unwrap();
        (side, region)
    };
    let senders: Vec<_> = (0..count).map(accept).collect();
    let start = Instant::now();
    senders.iter().for_each(|(side, _)| side.post_inline(b"!"));
    for (side, _) in senders.iter().chain(&senders) {
        side.next().result().unwrap();
    }
    let (seconds, expected) = (start.elapsed().as_secs_f64(), pattern(SENDER_BYTES));
    let mut bytes = vec![0; SENDER_BYTES];
    for (side, region) in &senders {
        region.read(0, &mut bytes).unwrap();
        assert!(bytes == expected, "a sender's bytes are wrong");
        // Only now may it exit: its last messages are sent once, and the crowd would have crushed them.
        side.post_inline(b"!");
        side.endpoint.wait_for_disconnect(WAIT).unwrap();
    }
    let (bytes, gaps) = (count * SENDER_BYTES, provider.counters().unwrap().get(Counter::NaksSent));
    println!(r#"{{"senders": {count}, "bytes": {bytes}, "seconds": {seconds}, "naks": {gaps}}}"#);
}

fn send(provider: &Provider, from: SocketAddr, to: SocketAddr) {
    let endpoint = provider.create_endpoint().unwrap();
    endpoint.bind(from).unwrap();
    endpoint.resolve(to).unwrap();
    let side = Side::new(endpoint);
    let mut buffer = side.pd.create_buffer(SENDER_BYTES).unwrap();
    buffer.fill_from(&pattern(SENDER_BYTES)).unwrap();
    side.post_receive(1);
    side.post_receive(1);
    let data = side.endpoint.connect(&side.qp, &PARAMS, WAIT).unwrap().private_data;
    side.next().result().unwrap();
    let place = RemoteMemory::from_bytes(*data.first_chunk().unwrap());
    side.qp.post_send(SendWork::write(buffer, place).immediate(0)).unwrap();
    println!(r#"{{"bytes": {}}}"#, side.next().result().unwrap());
    side.next().result().unwrap();
}
