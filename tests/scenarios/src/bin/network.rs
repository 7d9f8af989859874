//! The programs at the two ends of a path between machines. Each mode prints one line of JSON. They sleep
//! while they wait, as `iperf3` does.
//!
//! | Arguments | |
//! |---|---|
//! | `serve ADDRESS` | Offers memory to every client |
//! | `write ADDRESS SECONDS`, `read ADDRESS SECONDS` | Fills the path, checks the bytes, and gives the rate after the first quarter |
//! | `ping ADDRESS SECONDS` | Times small writes on one connection while a second one fills the path |
//! | `wait ADDRESS` | Connects, posts a receive, and waits until that fails |
//! | `listen-datagram FROM` | Gives its queue pair's number, and then the header of the datagram that it gets |
//! | `datagrams FROM TO QP COUNT` | Sends full datagrams, with a traffic class, hop limit and flow label |

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use winverbs::{
    Access, AddressPath, Completion, ConnectParams, Counter, Device, IpHeader, Memory, Provider,
    Region, RemoteMemory, RoutingHeader, SendWork,
};
use winverbs_scenarios::datagrams::{DEPTH, Port, QKEY};
use winverbs_scenarios::{Side, WAIT, pattern};

const REQUEST_BYTES: usize = 64 << 10;
const REQUESTS: u8 = 128;
const TRAFFIC_CLASS: u8 = 0x68;
const PARAMS: ConnectParams<'static> = ConnectParams::new()
    .initiator_depth(REQUESTS)
    .responder_resources(REQUESTS)
    .traffic_class(TRAFFIC_CLASS);

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let provider = &Provider::open().unwrap();
    let seconds = |text: &str| Duration::from_secs_f64(text.parse().unwrap());
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(provider, address.parse().unwrap()),
        [operation @ ("write" | "read"), address, time] => {
            let client = Client::connect(provider, address.parse().unwrap());
            let rate = client.fill(operation == "read", seconds(time));
            let count = |counter| provider.counters().unwrap().get(counter);
            let [resent, timeouts, marks, notices] = [
                Counter::Retransmissions,
                Counter::Timeouts,
                Counter::MarksReceived,
                Counter::CongestionNoticesReceived,
            ]
            .map(count);
            let counts = format!(r#""resent": {resent}, "timeouts": {timeouts}"#);
            println!(r#"{{"mbits": {rate}, {counts}, "marks": {marks}, "notices": {notices}}}"#);
        }
        ["ping", address, time] => ping(provider, address.parse().unwrap(), seconds(time)),
        ["wait", address] => wait(provider, address.parse().unwrap()),
        ["listen-datagram", own] => listen_datagram(provider, own.parse().unwrap()),
        ["datagrams", own, to, qp, count] => {
            let addresses = [own, to].map(|address| address.parse().unwrap());
            send_datagrams(provider, addresses, qp.parse().unwrap(), count.parse().unwrap());
        }
        _ => panic!("the arguments are wrong"),
    }
}

fn new_side(endpoint: winverbs::Endpoint) -> Side {
    Side::with(endpoint, 2 * usize::from(REQUESTS), |config| config.send_depth(REQUESTS.into()))
}

/// The first half of each region is for writes, and the second holds a pattern.
fn new_region(side: &Side) -> Region {
    let region =
        side.pd.create_region(2 * REQUEST_BYTES, Access::REMOTE_READ | Access::REMOTE_WRITE);
    region.inspect(|region| region.write(REQUEST_BYTES, &pattern(REQUEST_BYTES)).unwrap()).unwrap()
}

fn serve(provider: &Provider, address: SocketAddr) {
    let (listener, mut clients) = (provider.listen(address).unwrap(), Vec::new());
    println!(r#"{{"event": "listening", "pid": {}}}"#, std::process::id());
    loop {
        let side = new_side(listener.next_request(Duration::MAX).unwrap());
        let region = new_region(&side);
        let place = region.remote().to_bytes();
        side.endpoint.accept(&side.qp, &PARAMS.private_data(&place), WAIT).unwrap();
        clients.push((side, region));
    }
}

struct Client {
    side: Side,
    own: Region,
    remote: RemoteMemory,
}

impl Client {
    fn connect(provider: &Provider, address: SocketAddr) -> Self {
        let side = new_side(provider.resolve(address).unwrap());
        let data = side.endpoint.connect(&side.qp, &PARAMS, WAIT).unwrap().private_data;
        let remote = RemoteMemory::from_bytes(*data.first_chunk().unwrap());
        Self { own: new_region(&side), side, remote }
    }

    fn post_read(&self, from: usize) {
        let into = self.own.slice(0, REQUEST_BYTES).unwrap();
        self.side.qp.post_send(SendWork::read(into, self.remote.offset(from))).unwrap();
    }

    /// Returns megabits a second.
    fn fill(&self, is_reading: bool, time: Duration) -> f64 {
        let post = || match is_reading {
            true => self.post_read(REQUEST_BYTES),
            false => {
                let from = self.own.slice(REQUEST_BYTES, REQUEST_BYTES).unwrap();
                self.side.qp.post_send(SendWork::write(from, self.remote)).unwrap();
            }
        };
        (0..REQUESTS).for_each(|_| post());
        let (start, mut counted) = (Instant::now(), 0);
        let mut completions: [Completion; 32] = std::array::from_fn(|_| Completion::default());
        while start.elapsed() < time {
            // A wait for each completion would spin, and so take a processor from the path.
            std::thread::sleep(Duration::from_millis(5));
            let count = self.side.cq.wait(&mut completions, WAIT).unwrap();
            for completion in &completions[..count] {
                completion.result().unwrap();
                post();
            }
            counted += if start.elapsed() > time / 4 { count } else { 0 };
        }
        let rate =
            (8 * counted * REQUEST_BYTES) as f64 / (start.elapsed() - time / 4).as_secs_f64();
        let mut bytes = vec![0; REQUEST_BYTES];
        if !is_reading {
            // This makes room to read back what was written.
            self.side.next().result().unwrap();
            self.post_read(0);
        }
        (0..REQUESTS).for_each(|_| _ = self.side.next().result().unwrap());
        self.own.read(0, &mut bytes).unwrap();
        assert!(bytes == pattern(REQUEST_BYTES), "the bytes are wrong");
        rate / 1e6
    }
}

fn ping(provider: &Provider, address: SocketAddr, time: Duration) {
    let [small, bulk] = [(); 2].map(|()| Client::connect(provider, address));
    let round_trips = |time| {
        let (start, mut all) = (Instant::now(), Vec::new());
        while start.elapsed() < time {
            std::thread::sleep(Duration::from_millis(10));
            let sent = Instant::now();
            small
                .side
                .qp
                .post_send(SendWork::write(Memory::inline(b"ping"), small.remote))
                .unwrap();
            small.side.next().result().unwrap();
            all.push(sent.elapsed().as_secs_f64() * 1e3);
        }
        all.sort_by(f64::total_cmp);
        [50, 95, 100].map(|percent| all[(all.len() - 1) * percent / 100])
    };
    let alone = round_trips(time / 4);
    let beside = std::thread::scope(|scope| {
        scope.spawn(|| bulk.fill(false, time));
        round_trips(time)
    });
    println!(r#"{{"alone_ms": {alone:?}, "beside_ms": {beside:?}}}"#);
}

fn wait(provider: &Provider, address: SocketAddr) {
    let Client { side, .. } = Client::connect(provider, address);
    side.post_receive(8);
    println!(r#"{{"event": "connected"}}"#);
    let is_disconnect = side.next().result().unwrap_err().is_disconnect();
    side.endpoint.wait_for_disconnect(WAIT).unwrap();
    println!(r#"{{"is_disconnect": {is_disconnect}}}"#);
}

fn device_with(provider: &Provider, address: IpAddr) -> (Device, u16) {
    let with_index = |device: Device| device.find_gid(1, address).ok().map(|index| (device, index));
    provider.devices().unwrap().into_iter().find_map(with_index).unwrap()
}

fn listen_datagram(provider: &Provider, own: IpAddr) {
    let port = Port::on(&device_with(provider, own).0);
    port.post_receives(1, 2048);
    println!(r#"{{"event": "listening", "qp": {}}}"#, port.qp.number());
    let datagram = port.next_receive().take_buffer().unwrap();
    let header = RoutingHeader::parse(&datagram).unwrap().ip_header();
    let fields = [header.traffic_class().into(), header.hop_limit().into(), header.flow_label()];
    println!(r#"{{"fields": {fields:?}}}"#);
}

fn send_datagrams(provider: &Provider, [own, to]: [IpAddr; 2], qp: u32, count: usize) {
    let (device, gid_index) = device_with(provider, own);
    let port = Port::on(&device);
    let header = IpHeader::new().with_traffic_class(TRAFFIC_CLASS).with_hop_limit(9);
    let path = AddressPath::new(gid_index, to).ip_header(header.with_flow_label(0x12345));
    let (pd, mut one) = (port.qp.pd(), [Completion::default()]);
    let (address, region) = (
        pd.create_address_handle(&path).unwrap(),
        pd.create_region(1024, Access::empty()).unwrap(),
    );
    for index in 0..count + DEPTH {
        if index >= DEPTH {
            port.cq.wait(&mut one, WAIT).unwrap();
            one[0].result().unwrap();
        }
        if index < count {
            let work = SendWork::send(region.slice(0, 1024).unwrap());
            port.qp.post_send(work.to(&address, qp, QKEY)).unwrap();
        }
    }
    println!(r#"{{"errors": {}}}"#, provider.counters().unwrap().get(Counter::SendErrors));
}
