//! A queue pair's states, events and counters.

use winverbs_abi::QpState::{Error, Init, ReadyToReceive, ReadyToSend, Reset, SendDrained};
use winverbs_abi::ring::SendOpcode::{FetchAdd, Send, Write};
use winverbs_abi::ring::{SendEntry, WorkStatus};
use winverbs_abi::{
    Counter, Destroy, PortCounterList, QpAttributes, QpEvents, QpKind, QpMask, QpModify, QpNotify,
    QpState, Status,
};
use winverbs_sim::{Fate, Pair, Side, Terms};

fn modify(side: &Side, to: QpState, mask: QpMask, given: QpAttributes) -> Result<(), Status> {
    let (mask, attributes) =
        ((mask | QpMask::STATE).bits(), QpAttributes { state: to as u8, ..given });
    side.client.call(QpModify { qp: side.qp, mask, attributes, ..<_>::default() }).map(drop)
}

#[test]
fn each_kind_requires_the_attributes_that_the_specification_lists() {
    let required = |kind| {
        [(Reset, Init), (Init, ReadyToReceive), (ReadyToReceive, ReadyToSend)]
            .map(|(from, to)| QpMask::for_kind(kind, from, to).unwrap().0.bits())
    };
    assert_eq!(required(QpKind::Reliable), [0x38, 0x12_9180, 0x1_2E00]);
    assert_eq!(required(QpKind::Unreliable), [0x38, 0x10_1180, 0x1_0000]);
    assert_eq!(required(QpKind::Datagram), [0x70, 0, 0x1_0000]);
    let Pair { client, .. } = &Pair::of_kind(QpKind::Datagram, Terms::default());
    let change = |mask, expected: QpState| {
        let given = QpAttributes { qkey: 9, expected_state: expected as u8, ..<_>::default() };
        modify(client, ReadyToSend, mask | QpMask::EXPECTED_STATE, given)
    };
    assert_eq!(change(QpMask::ACCESS, ReadyToSend), Err(Status::QP_ATTRIBUTE_UNEXPECTED));
    assert_eq!(change(QpMask::QKEY, SendDrained), Err(Status::INVALID_DEVICE_STATE));
    assert_eq!((change(QpMask::QKEY, ReadyToSend), client.attributes().qkey), (Ok(()), 9));
}

#[test]
fn draining_finishes_what_has_begun_and_holds_the_rest() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    let write = || client.post_send(server.target(Write, 0), &[client.segment(0, 500_000)]);
    let change = QpAttributes { notify_when_drained: 1, retry_count: 0, ..<_>::default() };
    write();
    modify(client, SendDrained, QpMask::NOTIFY_WHEN_DRAINED, change).unwrap();
    write();
    let fewer_retries = || modify(client, SendDrained, QpMask::RETRY_COUNT, change);
    assert_eq!((client.attributes().is_draining, client.events()), (1, QpEvents::empty()));
    assert_eq!(fewer_retries(), Err(Status::INVALID_DEVICE_STATE));

    world.settle();
    assert_eq!((client.attributes().is_draining, client.events()), (0, QpEvents::SEND_DRAINED));
    assert_eq!((client.drain(), fewer_retries()), (vec![(0, WorkStatus::Success)], Ok(())));
    client.move_to(ReadyToSend, change).unwrap();
    assert_eq!(client.next_status(), WorkStatus::Success);

    world.set_rule(|_| Fate::Drop);
    let start = world.now();
    write();
    assert_eq!(client.next_status(), WorkStatus::RetryExceeded);
    assert_eq!((world.now() - start).as_millis(), 100, "one timeout, and no retry");
}

#[test]
fn a_failure_that_no_completion_tells_of_is_an_event() {
    type Cause = fn(&Pair);
    let causes: [(QpEvents, Cause); 5] = [
        (QpEvents::ACCESS_ERROR, |Pair { client, server, .. }| {
            let wrong_key = SendEntry { remote_key: 1, ..server.target(Write, 0) };
            client.post_send(wrong_key, &[client.segment(0, 1)]);
        }),
        (QpEvents::REQUEST_ERROR, |Pair { client, server, .. }| {
            client.post_send(server.target(FetchAdd, 1), &[client.segment(0, 8)]);
        }),
        (QpEvents::empty(), |Pair { client, server, .. }| {
            server.post_receive(&[]);
            client.post_send(server.target(Send, 0), &[client.segment(0, 1)]);
        }),
        (QpEvents::FATAL, |Pair { world, client, server }| {
            for _ in 0..513 {
                server.post_send(client.target(Write, 0), &[]);
                world.settle();
            }
        }),
        (QpEvents::FATAL, |pair| pair.server.client.node.set_interface(9000, &[])),
    ];
    for (expected, cause) in causes {
        let pair = Pair::connected(Terms::default());
        cause(&pair);
        pair.world.settle();
        assert_eq!((pair.server.state(), pair.server.events()), (Error, expected));
        assert_eq!(pair.server.events(), QpEvents::empty());
    }
}

#[test]
fn the_first_packet_before_ready_to_send_wakes_a_waiter_once() {
    let Pair { world, client, server } = &Pair::unconnected(1);
    client.connect_by_hand(server, Terms::default());
    let peer_gid = client.client.node.ipv4.into();
    for state in [Init, ReadyToReceive] {
        let attributes = QpAttributes { peer_gid, peer_qp: client.number, ..Terms::default().0 };
        server.move_to(state, attributes).unwrap();
    }
    let [first, second] = [(); 2].map(|()| server.client.start(QpNotify { qp: server.qp }));
    for _ in 0..2 {
        client.post_send(server.target(Write, 0), &[]);
        world.settle();
    }
    assert_eq!(first.output().events, QpEvents::ESTABLISHED.bits());
    server.client.call(Destroy { object: server.qp }).unwrap();
    assert_eq!(second.status(), Status::CANCELLED);
}

#[test]
fn counters_agree_with_the_wire_for_the_queue_pair_its_port_and_the_driver() {
    let world = winverbs_sim::World::new(1);
    world.make_local(winverbs_framework::network::SMALL_WINDOW);
    let Pair { world, client, server } =
        &Pair::in_world(world, winverbs_abi::QpKind::Reliable, Terms::default());
    let mut turns = [Fate::Drop, Fate::Deliver, Fate::Deliver, Fate::Duplicate].into_iter();
    world.set_rule(move |one| match one.name() {
        "write" => turns.next().unwrap_or(Fate::Deliver),
        _ => Fate::Deliver,
    });
    client.post_send(server.target(Write, 0), &[client.segment(0, 3000)]);
    client.next();
    client.post_send(server.target(Send, 0), &[]);
    world.run_for(std::time::Duration::from_millis(1));
    server.post_receive(&[]);
    world.disturb("ACK", Fate::Drop, |turn| turn == 0);
    client.next();

    let names = world.take_names();
    let seen = |name| names.iter().filter(|one| **one == name).count() as u64;
    let expected = [
        (client, Counter::PacketsSent, seen("write") + seen("send")),
        (client, Counter::Retransmissions, seen("write") + seen("send") - 4),
        (client, Counter::RnrNaksReceived, seen("RNR")),
        (client, Counter::NaksReceived, 1),
        (client, Counter::Timeouts, 1),
        (server, Counter::PacketsReceived, seen("write") + seen("send")),
        (server, Counter::RnrNaksSent, seen("RNR")),
        (server, Counter::NaksSent, 1),
        (server, Counter::OutOfSequence, 2),
        (server, Counter::Duplicates, 2),
    ];
    for (side, counter, count) in expected {
        let port = PortCounterList { device: side.device, port: 1, ..<_>::default() };
        let of_port = side.client.list(port).unwrap()[counter as usize].value;
        let all = [side.counter(counter), of_port, side.client.counter(counter)];
        assert!(count > 0 && all == [count; 3], "{counter:?} is {all:?}, not {count}");
    }
}
