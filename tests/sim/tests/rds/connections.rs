use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use winverbs_abi::RdsNotifyWhen::{MessageAcknowledged, MessageSent};
use winverbs_abi::RdsTransferStatus::{Dropped, Success};
use winverbs_abi::{RdsOptions, RdsReady, RdsReceive, RdsTransferFlags as Flags, RdsWait, Status};
use winverbs_roce::wire::Operation::Send;
use winverbs_sim::rds::{Gate, Got, Socket, Stage, TwoNodes, options, traffic_survives_breaks};
use winverbs_sim::{Client, Fate, pattern};

use crate::{BLACKOUT, black_out, greeted};

/// Besides bad cookies: an ACK that turns into a fatal NAK at any point of a message, silence, and
/// the loss of one packet in a hundred, those that make and end links included.
#[test]
fn a_thousand_random_breaks_lose_repeat_and_reorder_nothing() {
    const SYNDROME: usize = 12;
    const REMOTE_OPERATIONAL_ERROR: u8 = 0x63;
    let seed = std::env::var("WINVERBS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (stage, is_dark) = (TwoNodes::new(seed), Arc::new(AtomicBool::new(false)));
    let (mut random, darkness) = (fastrand::Rng::with_seed(seed), is_dark.clone());
    stage.world.set_rule(move |datagram| {
        if datagram.name() == "ACK" && random.u8(..40) == 0 {
            datagram.bytes[SYNDROME] = REMOTE_OPERATIONAL_ERROR;
            datagram.reseal();
        }
        if darkness.load(Relaxed) || random.u8(..100) == 0 { Fate::Drop } else { Fate::Deliver }
    });
    let tally = traffic_survives_breaks(&stage, seed, 1000, |random| match random.u16(..1000) {
        0 => {
            is_dark.store(true, Relaxed);
            stage.world.run_for(BLACKOUT);
            is_dark.store(false, Relaxed);
        }
        // The traffic pauses now and then, or it would wait out every timeout step by step.
        1..20 => stage.world.run_for(Duration::from_millis(100)),
        _ => {}
    });
    assert!(tally.congested_sends > 0, "{tally:?}");
    println!("{tally:?}");
}

#[test]
fn requests_that_cross_make_one_connection_however_they_are_timed() {
    for (lead, late) in [0, 5, 15, 40].into_iter().flat_map(|lead| (0..3).map(move |n| (lead, n))) {
        let stage = TwoNodes::new(lead);
        let (low, high) = (Socket::on(&stage, 0), Socket::on(&stage, 1));
        stage.world.disturb("REQ", Fate::Delay(Duration::from_micros(60)), move |n| n == late);
        for (first, second) in [(&low, &high), (&high, &low)] {
            first.send(second.address, b"crossing").unwrap();
            stage.world.run_for(Duration::from_micros(lead));
        }
        stage.world.settle();
        for socket in [&low, &high] {
            assert_eq!(socket.poll().unwrap().into_bytes(), b"crossing");
            assert_eq!((socket.poll(), socket.info().send_bytes), (None, 0));
        }
        let requests = stage.world.take_names().iter().filter(|name| **name == "REQ").count();
        assert!(requests <= 4, "{requests} requests");
        assert_eq!([&low, &high].map(|socket| socket.info().connects), [1, 1]);
    }
}

#[test]
fn all_sockets_of_two_addresses_share_one_connection() {
    let (stage, near, far) = greeted(1);
    Socket::on(&stage, 1).greet(&stage, &Socket::on(&stage, 0));
    far.greet(&stage, &near);
    assert_eq!(stage.world.take_names().iter().filter(|name| **name == "REQ").count(), 1);
}

#[test]
fn a_peer_that_comes_late_is_tried_about_every_second_until_the_message_is_cancelled() {
    let stage = TwoNodes::new(1);
    let (near, absent) = (Socket::on(&stage, 0), SocketAddr::new(stage.nodes[1].ipv4, 4000));
    near.send(absent, b"early").unwrap();
    stage.world.run_for(Duration::from_secs(100));
    let requests = stage.world.take_names().iter().filter(|name| **name == "REQ").count();
    assert!((100..300).contains(&requests), "{requests} requests");
    let far = Socket::bind(&stage.start(1).0, absent, options(MessageSent)).unwrap();
    assert_eq!(far.next(&stage).into_bytes(), b"early");

    drop(far);
    near.send(absent, b"in vain").unwrap();
    stage.world.run_for(Duration::from_secs(3));
    near.cancel_sent_to(absent);
    stage.world.settle();
    assert_eq!(near.info().send_bytes, 0);
}

#[test]
fn a_node_that_starts_again_gets_nothing_twice_and_is_not_taken_for_its_predecessor() {
    let (stage, near, far) = greeted(1);
    let address = far.address;
    (0..3).for_each(|_| far.greet(&stage, &near));
    near.send(address, b"for the first").unwrap();
    far.next(&stage);
    drop(far);
    let far = Socket::bind(&stage.start(1).0, address, options(MessageSent)).unwrap();
    // Its first message is lost with its link, and so comes flagged as a repeat.
    let gate = Gate { stage: &stage, initiator: address.ip() };
    gate.hold(&[Send], &[], || far.send(near.address, b"from the second").unwrap());
    black_out(&stage);
    assert_eq!(near.next(&stage).into_bytes(), b"from the second");
    stage.world.settle();
    assert_eq!((near.poll(), far.poll()), (None, None));
}

#[test]
fn a_peer_that_dies_owing_an_ack_or_with_a_port_congested_is_noticed() {
    let stage = TwoNodes::new(1);
    let near = Socket::with(&stage.start(0), options(MessageAcknowledged));
    let far =
        Socket::with(&stage.start(1), RdsOptions { receive_buffer: 1, ..options(MessageSent) });
    let die = |far: Socket<Client>| {
        stage.world.set_rule(|_| Fate::Drop);
        let address = far.address;
        drop(far);
        stage.world.set_rule(|_| Fate::Deliver);
        Socket::bind(&stage.start(1).0, address, options(MessageSent)).unwrap()
    };
    near.send(far.address, b"unread").unwrap();
    stage.world.run_for(Duration::from_secs(30));
    assert_eq!(near.send(far.address, b""), Err(Status::RDS_PORT_CONGESTED));
    let far = die(far);
    stage.until(|| near.send(far.address, b"after").ok());
    assert_eq!(far.next(&stage).into_bytes(), b"after");

    Gate { stage: &stage, initiator: near.address.ip() }.hold(&[], &[Send], || {
        let memory = (near.range(0, 8), far.lend());
        near.transfer(near.message(far.address, b""), memory, (Flags::WRITE | Flags::NOTIFY, 1))
            .unwrap();
    });
    let _next = die(far);
    assert_eq!(near.next(&stage), Got::Notification(1, Dropped));
}

#[test]
fn ipv6_a_smaller_mtu_and_a_nodes_own_address_all_carry_messages_and_transfers() {
    let stage = TwoNodes::new(1);
    let [first, second] = &stage.nodes;
    second.set_interface(1500, &[second.ipv4, second.ipv6]);
    for ends in [[(first, first.ipv6), (second, second.ipv6)], [(first, first.ipv4); 2]] {
        let bind =
            |(node, ip)| Socket::with(&(Rc::new(Client::new(node)), ip), options(MessageSent));
        let [near, far] = ends.map(bind);
        near.write(0, &pattern(9000));
        let (request, flags) =
            (near.message(far.address, &pattern(5000)), Flags::WRITE | Flags::NOTIFY);
        near.transfer(request, (near.range(0, 9000), far.lend()), (flags, 1)).unwrap();
        assert_eq!(
            far.next(&stage),
            Got::Message { from: near.address, bytes: pattern(5000), cookie: 0 }
        );
        assert_eq!(
            (near.next(&stage), far.read(0, 9000)),
            (Got::Notification(1, Success), pattern(9000))
        );
        far.greet(&stage, &near);
    }
    stage.world.settle();
}

#[test]
fn losing_the_address_fails_the_waits_and_reports_the_transfers() {
    let (stage, near, far) = greeted(1);
    let (memory, flags) = ((near.range(0, 8), far.lend()), Flags::WRITE | Flags::NOTIFY);
    near.transfer(near.message(far.address, b"lost"), memory, (flags, 1)).unwrap();
    let other = Socket::on(&stage, 0);
    other.send(far.address, b"lost too").unwrap();
    let flushes = [&near, &other].map(|socket| {
        let until = RdsReady::Flushed as u8;
        socket.process.start(RdsWait { socket: socket.handle, until, ..<_>::default() })
    });
    stage.nodes[0].remove_interface();
    assert_eq!(flushes.map(|flush| flush.status()), [Status::DEVICE_REMOVED; 2]);
    assert_eq!(near.poll(), Some(Got::Notification(1, Dropped)));
    let receive = RdsReceive { socket: near.handle, ..<_>::default() };
    assert_eq!(near.process.call(receive), Err(Status::DEVICE_REMOVED));
    assert_eq!(near.send(far.address, b""), Err(Status::DEVICE_REMOVED));
    stage.world.settle();

    stage.nodes[0].set_interface(9000, &[stage.nodes[0].ipv4]);
    while far.poll().is_some() {}
    Socket::on(&stage, 0).greet(&stage, &far);
}
