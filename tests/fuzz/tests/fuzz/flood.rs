//! A listener under a flood of junk, and of requests whose senders do not exist.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use winverbs_abi::{Counter, EndpointState, Status};
use winverbs_fuzz::peer::{encode, flow, inject, sealed};
use winverbs_roce::Mtu;
use winverbs_roce::cm::{self, Body, Message, Offer, Request};
use winverbs_sim::{Link, Pair, Side, heap};

/// How many packets a flood has.
pub(crate) fn size() -> u64 {
    let is_full = std::env::var("WINVERBS_TEST_SIZE").is_ok_and(|size| size == "full");
    if is_full { 1_000_000 } else { 20_000 }
}

/// In 10.128.0.0/9.
pub(crate) fn forged_address(random: &mut fastrand::Rng) -> IpAddr {
    Ipv4Addr::from_bits(0x0A80_0001 + random.u32(..0x7F_FFFE)).into()
}

fn request(source: IpAddr, to: SocketAddr, sender: u32) -> Message<'static> {
    let body = Body::Request(Request {
        traffic_class: 0,
        flow_label: 0,
        service: Some((cm::CONNECTION_SPACE, to.port())),
        is_reliable: true,
        source,
        source_port: 1,
        destination: to.ip(),
        pkey: 0xFFFF,
        mtu: Mtu::MIN,
        ack_timeout: 14,
        retry_count: 7,
        offer: Offer { qp: 77, ..Offer::default() },
        data: [0; _],
    });
    Message { transaction: 1, sender, recipient: 0, body }
}

/// Half are good requests. The rest are damaged ones, guesses at a challenge's answer, and noise.
pub(crate) fn forged_packet(random: &mut fastrand::Rng, source: IpAddr, to: SocketAddr) -> Vec<u8> {
    let mut message = request(source, to, random.u32(1..));
    let kind = random.u8(..8);
    if kind == 4 {
        (message.transaction, message.body) = (random.u64(..), Body::DisconnectReply);
    }
    let mut packet = encode(&cm::headers(0xFFFF), &message.encode());
    if kind == 5 {
        packet[random.usize(..200)] = random.u8(..);
    } else if kind > 5 {
        packet.resize(random.usize(1..1200), 0);
        random.fill(&mut packet);
    }
    if kind == 7 { packet } else { sealed(&flow(source, to.ip()), packet) }
}

/// A server with one thread, which gives each client five seconds to confirm.
struct Server<'a> {
    listener: Link<'a>,
    current: Link<'a>,
    gives_up_at: Option<Duration>,
    requests: u32,
}

impl<'a> Server<'a> {
    fn new(listener: Link<'a>) -> Self {
        let current = listener.side.spare();
        listener.get_request(current);
        Self { listener, current, gives_up_at: None, requests: 0 }
    }

    fn serve(&mut self, now: Duration) {
        let state = self.current.state();
        if state == EndpointState::PassiveConnect && self.gives_up_at.is_none() {
            let parameters = winverbs_abi::ConnectParameters {
                qp: winverbs_abi::Handle::NONE,
                qp_number: 77,
                ..self.current.parameters()
            };
            self.current.side.client.start(winverbs_abi::EndpointAccept { parameters });
            (self.gives_up_at, self.requests) =
                (Some(now + Duration::from_secs(5)), self.requests + 1);
        } else if self
            .gives_up_at
            .is_some_and(|end| end <= now || state != EndpointState::PassiveConnect)
        {
            self.current.destroy();
            *self = Self { requests: self.requests, ..Self::new(self.listener) };
        }
    }
}

#[test]
fn a_flooded_listener_keeps_its_memory_and_serves_real_clients() {
    const SECONDS: u32 = 100;
    const BURST: u64 = 20;
    let pair = Pair::unconnected(1);
    let (world, to) = (&pair.world, SocketAddr::new(pair.server.client.node.ipv4, Pair::PORT));
    let mut server = Server::new(pair.server.listen(to.ip(), to.port(), 1024));
    let mut clients: Vec<_> = (0..4).map(|_| Side::on(&world.add_node())).collect();
    let (mut random, bursts) = (fastrand::Rng::with_seed(1), (size() / BURST) as u32);
    let mut pass = |burst: u64, duration: Duration| {
        for _ in 0..burst {
            let source = forged_address(&mut random);
            inject(world, flow(source, to.ip()), forged_packet(&mut random, source, to));
        }
        world.run_for(duration);
        world.take_log();
        server.serve(world.now());
    };
    let (before, mut most) = (heap::live_bytes(), 0);
    // The first few requests do reach the server, which spends 40 s on them.
    let visits = [bursts / 2, bursts * 7 / 10, bursts * 9 / 10, bursts];
    for burst in 1..=bursts {
        pass(BURST, Duration::from_secs(SECONDS.into()) / bursts);
        most = most.max(heap::live_bytes() - before);
        if visits.contains(&burst) {
            let client = clients.pop().unwrap();
            let link = client.resolve(to.ip(), to.port());
            let connect = link.connect();
            let flood = if burst == bursts { 0 } else { BURST };
            (0..10).for_each(|_| pass(flood, Duration::from_micros(100)));
            assert_eq!([connect.status(), link.accept().wait()], [Status::SUCCESS; 2]);
            pass(0, Duration::from_millis(1));
            // Kept, so that freeing it hides no growth.
            clients.insert(0, client);
        }
    }
    println!("{} packets: at most {most} more bytes, {} requests seen", size(), server.requests);
    assert!(pair.server.client.counter(Counter::PacketsReceived) >= size());
    assert!(most < 256 << 10, "{most}");
    assert_eq!(server.requests, 8 + 4);
}

#[test]
fn many_real_clients_at_once_all_get_in_without_repeating_themselves() {
    let pair = Pair::unconnected(1);
    let address = pair.server.client.node.ipv4;
    let listener = pair.server.listen(address, Pair::PORT, 1024);
    let clients: Vec<_> = (0..20).map(|_| Side::on(&pair.world.add_node())).collect();
    let links: Vec<_> = clients.iter().map(|side| side.resolve(address, Pair::PORT)).collect();
    let _connects: Vec<_> = links.iter().map(Link::connect).collect();
    for link in &links {
        assert_eq!(listener.next_request(&pair.server).info().peer, link.info().local);
    }
    let names = pair.world.take_names();
    let count = |name| names.iter().filter(|one| **one == name).count();
    assert_eq!(["REQ", "DREQ", "DREP"].map(count), [20, 12, 12]);
}

#[test]
fn a_challenges_answer_counts_only_for_the_address_that_was_asked() {
    let pair = Pair::unconnected(1);
    let to = SocketAddr::new(pair.server.client.node.ipv4, Pair::PORT);
    let listener = pair.server.listen(to.ip(), to.port(), 1024);
    let send = |last: u8, message: &dyn Fn(IpAddr) -> Message<'static>| {
        let flow = flow([10, 9, 0, last].into(), to.ip());
        let packet = encode(&cm::headers(0xFFFF), &message(flow.source).encode());
        inject(&pair.world, flow, sealed(&flow, packet));
        pair.world.run_for(Duration::from_millis(1));
    };
    (1..=10).for_each(|last| send(last, &|source| request(source, to, 1)));
    (1..=8).for_each(|_| assert!(listener.next_request(&pair.server).info().peer.port == 1));
    let challenges = pair.world.take_log();
    let answer = challenges[0].message().unwrap().answer(Body::DisconnectReply);
    let spare = pair.server.spare();
    let get = listener.get_request(spare);
    send(10, &|_| answer);
    assert_eq!(get.status(), Status::PENDING);
    send(9, &|_| answer);
    assert_eq!(
        (get.status(), spare.info().peer.ip.address()),
        (Status::SUCCESS, [10, 9, 0, 9].into())
    );
}
