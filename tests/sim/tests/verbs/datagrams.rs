//! Datagram queue pairs and multicast.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use winverbs_abi::ring::{CompletionFlags, MULTICAST_QP, SendEntry, SendOpcode, WorkStatus};
use winverbs_abi::{
    Counter, Destroy, Hello, QpAttach, QpAttributes, QpDetach, QpKind, QpState, Status,
};
use winverbs_sim::{Client, Fate, Node, Pair, Side, Terms, World, pattern};

use crate::{assert_sent_as, first_speakers, linuxs};

const QKEY: u32 = 0x1111_1111;
const GROUP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(239, 1, 2, 3));

fn pair() -> Pair {
    Pair::of_kind(QpKind::Datagram, Terms::default())
}

fn ready_on(node: &Node) -> Side {
    let side = Side::of_kind(&Arc::new(Client::new(node)), QpKind::Datagram);
    side.connect_by_hand(&side, Terms::default());
    side
}

fn to(from: &Side, peer: &Side) -> SendEntry {
    from.datagram(peer.client.node.ipv4, peer.number, QKEY)
}

#[test]
fn our_packets_match_linuxs_field_by_field() {
    for name in ["ud-pingpong", "udaddy-sidr", "mckey-multicast"] {
        let all = linuxs(name);
        let (linux, mut terms) = (first_speakers(&all), Terms::default());
        terms.0.send_psn = linux[0].check().unwrap().headers.psn.value();
        let Pair { world, client, server } = &Pair::of_kind(QpKind::Datagram, terms);
        for captured in &linux {
            let (packet, peer) = (captured.check().unwrap(), captured.flow.destination);
            let qp = if peer.is_multicast() { MULTICAST_QP } else { server.number };
            let mut work = client.datagram(peer, qp, packet.headers.deth.qkey);
            if packet.headers.opcode.byte() == 0x65 {
                work.opcode = SendOpcode::SendImmediate as u8;
                work.immediate = packet.headers.trailer;
            }
            client.write(0, packet.payload);
            client.post_send(work, &[client.segment(0, packet.payload.len())]);
        }
        assert_sent_as(world, &linux);
    }
}

#[test]
fn linuxs_datagram_is_received_behind_its_real_ip_header() {
    let all = linuxs("ud-pingpong");
    let (captured, world) = (&all[0], World::new(1));
    let mut datagram = winverbs_sim::Datagram {
        ip: <_>::default(),
        flow: captured.flow,
        bytes: captured.bytes.clone(),
        send: 0,
        sent_at: <_>::default(),
    };
    let side = ready_on(&world.add_node_at(captured.flow.destination));
    datagram.bytes[5..8].copy_from_slice(&side.number.to_be_bytes()[1..]);
    let (crc, identification) = (winverbs_interop::crc32, captured.identification);
    winverbs_roce::wire::icrc::seal(crc, &datagram.flow, identification, &mut datagram.bytes);
    side.write(0, &[0xEE; 400]);
    side.post_receive(&[side.segment(0, 400)]);
    world.inject(datagram);

    let (done, packet) = (side.next(), captured.check().unwrap());
    let expected = [&[0; 20], &captured.outer[..20], packet.payload].concat();
    assert_eq!(side.read(0, done.length as usize), expected);
    assert_eq!(done.peer_qp, packet.headers.deth.source_qp);
    assert_eq!(done.flags, CompletionFlags::ROUTING_HEADER.bits());
}

#[test]
fn an_ipv6_datagram_of_a_whole_mtu_is_scattered_behind_its_header() {
    let Pair { client, server, .. } = &pair();
    client.write(0, &pattern(4096));
    server.post_receive(&[server.segment(0, 30), server.segment(100, 4106)]);
    let (from, peer) = (client.client.node.ipv6, server.client.node.ipv6);
    client.post_send(client.datagram(peer, server.number, QKEY), &[client.segment(0, 4096)]);
    assert_eq!(server.next().length, 4136);
    let octets = |address: IpAddr| winverbs_abi::Gid::from(address).bytes;
    let header = [&[0x60, 0, 0, 0, 0x10, 0x20, 17, 64][..], &octets(from), &octets(peer)].concat();
    let received = [server.read(0, 30), server.read(100, 4106)].concat();
    assert_eq!(received, [header, pattern(4096)].concat());
}

#[test]
fn what_a_peer_gets_wrong_is_dropped_and_counted_and_the_queue_pair_goes_on() {
    let Pair { world, client, server } = &pair();
    let send = |work, length| {
        client.post_send(work, &[client.segment(0, length)]);
        world.settle();
    };
    send(to(client, server), 1);
    server.post_receive(&[server.segment(0, 50)]);
    server.post_receive(&[server.segment(0, 50)]);
    send(SendEntry { remote_key: QKEY + 1, ..to(client, server) }, 1);
    send(to(client, server), 11);
    send(SendEntry { remote_key: 1 << 31, ..to(client, server) }, 10);
    assert_eq!(server.drain(), [(0, WorkStatus::LocalLength), (1, WorkStatus::Success)]);
    let drops = [Counter::NoReceive, Counter::BadQkey, Counter::Refused];
    assert_eq!(drops.map(|counter| server.counter(counter)), [1; 3]);
    assert_eq!(drops.map(|counter| server.client.counter(counter)), [1; 3]);
    assert!(client.drain().iter().all(|(_, status)| *status == WorkStatus::Success));
}

#[test]
fn a_faulty_send_stops_the_send_queue_alone_until_it_is_restarted() {
    let Pair { world, client, server } = &pair();
    let (good, foreign) = (to(client, server), Side::of_kind(&client.client, QpKind::Datagram));
    let faults = [
        (good, 4097, WorkStatus::LocalLength),
        (SendEntry { remote_address: 1, ..good }, 1, WorkStatus::LocalOperation),
        (to(&foreign, server), 1, WorkStatus::LocalOperation),
        (SendEntry { opcode: SendOpcode::Write as u8, ..good }, 1, WorkStatus::LocalOperation),
    ];
    for (work, length, expected) in faults {
        client.post_receive(&[client.segment(0, 41)]);
        for (work, length) in [(good, 1), (work, length), (good, 1)] {
            client.post_send(work, &[client.segment(0, length)]);
        }
        server.post_send(to(server, client), &[]);
        world.settle();
        let statuses: Vec<_> = client.drain().into_iter().map(|(_, status)| status).collect();
        let fine = WorkStatus::Success;
        assert_eq!(statuses, [fine, expected, WorkStatus::Flushed, fine]);
        assert_eq!(client.state(), QpState::SendError);
        client.move_to(QpState::ReadyToSend, QpAttributes::default()).unwrap();
    }
}

#[test]
fn only_the_privileged_may_own_a_key_that_could_forge_the_cms_messages() {
    let client = Client::silent(&World::new(1).add_node(), false);
    client.call(Hello { version: winverbs_abi::VERSION, ..Hello::default() }).unwrap();
    let side = Side::of_kind(&Arc::new(client), QpKind::Datagram);
    let init = |qkey| side.move_to(QpState::Init, QpAttributes { qkey, ..Terms::default().0 });
    assert_eq!([init(0x8001_0000), init(1)], [Err(Status::ACCESS_DENIED), Ok(())]);
}

#[test]
fn a_group_reaches_each_attached_queue_pair_once_until_it_leaves() {
    let world = World::new(1);
    let (here, there) = (world.add_node(), world.add_node());
    let sides = [ready_on(&here), ready_on(&here), ready_on(&there), ready_on(&there)];
    let group = GROUP.into();
    for side in sides.iter().take(3).chain(&sides[..1]) {
        side.client.call(QpAttach { qp: side.qp, group }).unwrap();
    }
    for side in sides.iter().cycle().take(16) {
        side.post_receive(&[side.segment(0, 64)]);
    }
    let receipts = || {
        let work = SendEntry { flags: 0, ..sides[0].datagram(GROUP, MULTICAST_QP, QKEY) };
        sides[0].post_send(work, &[]);
        world.settle();
        sides.each_ref().map(|side| side.drain().len())
    };
    assert_eq!(receipts(), [1, 1, 1, 0]);
    assert_eq!(sides[2].read(36, 4), [239, 1, 2, 3]);
    let detach = || sides[0].client.call(QpDetach { qp: sides[0].qp, group }).map(drop);
    assert_eq!([detach(), detach()], [Ok(()), Err(Status::INVALID_ADDRESS)]);
    sides[2].client.call(Destroy { object: sides[2].qp }).unwrap();
    assert_eq!(receipts(), [0, 1, 0, 0]);

    let attach = |side: &Side, group: IpAddr| {
        side.client.call(QpAttach { qp: side.qp, group: group.into() }).map(drop)
    };
    assert_eq!(attach(&sides[0], here.ipv4), Err(Status::NOT_MULTICAST));
    assert_eq!(attach(&Side::on(&here), GROUP), Err(Status::WRONG_QP_KIND));
    let groups = (0..).map(|index| std::net::Ipv4Addr::from_bits(0xEF02_0000 + index).into());
    let refusal = groups.enumerate().find_map(|(n, one)| Some((n, attach(&sides[0], one).err()?)));
    assert_eq!(refusal, Some((winverbs_abi::limits::GROUPS as usize - 1, Status::MULTICAST_LIMIT)));
}

#[test]
fn a_burst_on_one_machine_waits_for_room_though_tallies_are_lost_but_not_for_ever() {
    let world = World::new(1);
    let node = world.add_node();
    let (sender, receiver) = (ready_on(&node), ready_on(&node));
    let burst = || {
        for _ in 0..200 {
            receiver.post_receive(&[receiver.segment(0, 4136)]);
            sender.post_send(to(&sender, &receiver), &[sender.segment(0, 4096)]);
        }
    };
    // The link's buffer holds 26 of them.
    world.disturb("tally", Fate::Drop, |turn| turn % 5 == 0);
    burst();
    world.settle();
    assert_eq!((sender.drain().len(), receiver.drain().len()), (200, 200));

    world.set_rule(|_| Fate::Drop);
    burst();
    world.run_for(Duration::from_secs(1));
    let early = sender.drain().len();
    world.run_for(Duration::from_secs(2));
    assert!(early < 26 && early + sender.drain().len() == 200, "{early} left at first");
}
