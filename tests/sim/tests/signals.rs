//! The fields of the IP header, congestion notices, and keep-alive probes.

use std::time::Duration;

use winverbs_abi::ring::SendOpcode::{Read, Write};
use winverbs_abi::ring::{SendEntry, WorkStatus};
use winverbs_abi::{
    AhCreate, ConnectParameters, Counter, EndpointConnect, EndpointState, IpFields, QpAttributes,
    QpKind, Status,
};
use winverbs_framework::network::KEEP_ALIVE;
use winverbs_roce::wire::routing_header;
use winverbs_sim::{Datagram, Fate, Pair, Terms};

const FIELDS: IpFields = IpFields::new(0x68, 9, 0x12345);

fn write(Pair { client, server, .. }: &Pair, bytes: usize) {
    client.post_send(server.target(Write, 0), &[client.segment(0, bytes)]);
    assert_eq!(client.next_status(), WorkStatus::Success);
}

#[test]
fn a_connection_s_packets_carry_its_fields_and_are_ecn_capable_once_the_peer_can_answer() {
    let terms = Terms(QpAttributes { ip: FIELDS, ..Terms::default().0 });
    let unreliable = Pair::of_kind(QpKind::Unreliable, terms);
    write(&unreliable, 8);
    assert_eq!(unreliable.world.take_log()[0].ip, FIELDS);

    let pair = Pair::connected(terms);
    for (bytes, wanted) in [(8, FIELDS), (4096, FIELDS), (8, FIELDS.ecn_capable())] {
        write(&pair, bytes);
        pair.world.settle();
        let log = pair.world.take_log();
        assert_eq!((log[0].ip, log[1].ip), (wanted, wanted));
    }
    assert_eq!(pair.client.attributes().ip, FIELDS);
}

#[test]
fn the_request_s_traffic_class_is_that_of_both_ends() {
    let pair = Pair::unconnected(1);
    let (listener, active) = pair.endpoints();
    let parameters = ConnectParameters { traffic_class: 0x68, ..active.parameters() };
    let connect = pair.client.client.start(EndpointConnect { parameters });
    let accept = listener.next_request(&pair.server).accept();
    assert_eq!([connect.wait(), active.accept().wait(), accept.wait()], [Status::SUCCESS; 3]);
    pair.world.take_log();
    write(&pair, 8);
    let sent =
        Vec::from_iter(pair.world.take_log().iter().map(|it| (it.name(), it.ip.traffic_class)));
    assert_eq!(sent, [("write", 0x68), ("ACK", 0x68)]);
}

#[test]
fn a_routing_header_shows_the_fields_that_arrived() {
    for gid_index in [0, 1] {
        let Pair { world, client, server } = &Pair::of_kind(QpKind::Datagram, Terms::default());
        let [from, to] =
            [client, server].map(|it| [it.client.node.ipv4, it.client.node.ipv6][gid_index]);
        world.set_rule(|datagram| {
            datagram.ip.hop_limit -= 2;
            Fate::Deliver
        });
        let create = AhCreate {
            pd: client.pd,
            peer_gid: to.into(),
            ip: FIELDS,
            gid_index: gid_index as u16,
            port: 1,
            ..<_>::default()
        };
        let work = client.datagram(to, server.number, Terms::default().0.qkey);
        server.post_receive(&[server.segment(0, 100)]);
        client.post_send(SendEntry { remote_address: client.client.create(create).0, ..work }, &[]);
        assert_eq!(server.next_status(), WorkStatus::Success);
        let header = server.read(0, 40);
        assert_eq!(
            header,
            routing_header((from, to), (0, IpFields { hop_limit: 7, ..FIELDS }), 24)
        );
        match gid_index {
            0 => assert_eq!([header[21], header[28]], [0x68, 7]),
            _ => assert_eq!(header[..8], [0x66, 0x81, 0x23, 0x45, 0, 32, 17, 7]),
        }
    }
}

#[test]
fn marks_are_answered_with_a_standard_notice_but_not_each_one() {
    for (opcode, name) in [(Write, "write"), (Read, "response")] {
        let Pair { world, client, server } = &Pair::connected(Terms::default());
        world.set_rule(|datagram| {
            datagram.ip.traffic_class = 3;
            Fate::Deliver
        });
        client.post_send(server.target(opcode, 0), &[client.segment(0, 8 << 10)]);
        world.settle();
        let (from, to) = if opcode == Read { (server, client) } else { (client, server) };
        let is_notice = |it: &Datagram| it.name() == "CNP" && it.flow.source == to.client.node.ipv4;
        let notices = Vec::from_iter(world.take_log().into_iter().filter(is_notice));
        let [_, high, middle, low] = from.number.to_be_bytes();
        let start = [0x81, 0x40, 0xFF, 0xFF, 0x40, high, middle, low, 0, 0, 0, 0];
        assert_eq!(notices.len(), 1, "{name}");
        assert_eq!(notices[0].bytes[..notices[0].bytes.len() - 4], [&start[..], &[0; 16]].concat());
        assert_eq!(to.counter(Counter::MarksReceived), 8);
        assert_eq!(from.counter(Counter::CongestionNoticesReceived), 1);
    }
}

fn watched_pair() -> Pair {
    let pair = Pair::unconnected(1);
    pair.world.set_keep_alive(Some(KEEP_ALIVE));
    pair
}

#[test]
fn a_connection_that_only_waits_learns_that_its_peer_has_gone_or_has_restarted() {
    for (has_restarted, idle_seconds) in
        [(false, 0), (false, 19), (false, 21), (true, 25), (true, 300)]
    {
        let pair @ Pair { world, client, server } = &watched_pair();
        let (active, _) = pair.establish();
        let notify = active.notify_disconnect();
        client.post_receive(&[client.segment(0, 8)]);
        world.run_for(Duration::from_secs(idle_seconds));
        match has_restarted {
            true => drop(world.restart(&server.client.node)),
            false => world.set_rule(|_| Fate::Drop),
        }
        let gone_at = world.now();
        assert_eq!(client.next_status(), WorkStatus::Flushed);
        assert!((KEEP_ALIVE / 3..=KEEP_ALIVE).contains(&(world.now() - gone_at)));
        assert_eq!(
            (notify.status(), active.state()),
            (Status::SUCCESS, EndpointState::PassiveDisconnect)
        );
    }
}

#[test]
fn an_idle_connection_lasts_under_loss_and_its_probes_change_nothing() {
    let pair @ Pair { world, client, server } = &watched_pair();
    let (active, passive) = pair.establish();
    server.post_receive(&[server.segment(0, 8)]);
    let before = [client, server].map(|side| side.attributes());
    let mut dice = fastrand::Rng::with_seed(4);
    world.set_rule(move |_| if dice.u8(..10) == 0 { Fate::Drop } else { Fate::Deliver });
    world.take_log();
    world.run_for(Duration::from_secs(3600));
    assert_eq!([active.state(), passive.state()], [EndpointState::Connected; 2]);
    assert_eq!([client, server].map(|side| side.attributes()), before);
    assert!(client.poll().is_none() && server.poll().is_none());
    assert!((200..1000).contains(&world.take_log().len()));
    write(pair, 8);
}

#[test]
fn a_connection_in_use_is_never_probed() {
    let pair = watched_pair();
    pair.establish();
    for _ in 0..20 {
        pair.world.take_log();
        pair.world.run_for(KEEP_ALIVE / 4);
        write(&pair, 8);
        assert_eq!(pair.world.take_names(), ["write", "ACK"]);
    }
}
