//! A peer that breaks the rules.

use std::time::Duration;

use winverbs_abi::RdsNotifyWhen::MessageSent;
use winverbs_abi::{EndpointState, Status, limits};
use winverbs_rds::wire::{
    FIRST_OF_LONG_BYTES, FRAGMENT_BYTES, Framing, HEADER_BYTES, Header, Hello,
};
use winverbs_sim::rds::{FRAME_BYTES, SEND_SLOTS, Scene, Socket, Stage, options};
use winverbs_sim::{Client, pattern};

const MOMENT: Duration = Duration::from_millis(10);

#[test]
fn a_request_with_another_version_or_a_borrowed_address_is_rejected_as_linux_expects() {
    let scene = Scene::new(1);
    let good = scene.hello();
    for hello in [Hello { version: (3, 0), ..good }, Hello { sender: [10, 0, 0, 9].into(), ..good }]
    {
        let (link, status) = scene.request(hello);
        assert_eq!(
            (status, &link.info().data.bytes[..4]),
            (Status::CONNECTION_REFUSED, &[1, 0, 0, 0][..])
        );
    }
    let reply = scene.connect(Hello { version: (4, 1), ..good }).info().data.bytes;
    assert_eq!(Hello::parse(&reply, true).unwrap().version, (4, 1));
}

#[test]
fn a_malformed_frame_ends_the_link_and_delivers_nothing() {
    const FULL: [u8; FRAGMENT_BYTES] = [0; _];
    let faults: [fn(&Scene); 8] = [
        |scene| scene.post(&[0; HEADER_BYTES - 1]),
        |scene| scene.post(&[1; HEADER_BYTES]),
        |scene| scene.send(scene.header(1, FRAGMENT_BYTES + 1), &[0; FRAGMENT_BYTES + 1]),
        |scene| scene.send(scene.header(1, 10), &[0; 9]),
        |scene| scene.send(scene.header(1, 10), &[0; 11]),
        |scene| scene.send(scene.header(1, limits::RDS_MESSAGE_BYTES + 1), &FULL),
        |scene| scene.send(Header { is_map: true, length: 4096, ..Header::default() }, &FULL),
        |scene| {
            [1, 2].into_iter().for_each(|sequence| scene.send(scene.header(sequence, 8192), &FULL))
        },
    ];
    assert_each_ends_the_link(Framing::Linux, &faults);
}

#[test]
fn a_long_message_with_a_wrong_cut_ends_the_link_and_delivers_nothing() {
    fn send(scene: &Scene, header: Header, first: usize, rest: usize) {
        scene.send(header, &vec![0; first]);
        scene.post(&vec![0; rest]);
    }
    const FIRST: usize = FIRST_OF_LONG_BYTES;
    let faults: [fn(&Scene); 7] = [
        |scene| send(scene, scene.header(1, 5000), FIRST, 5000 - FIRST + 1),
        |scene| send(scene, scene.header(1, 5000), FIRST, 5000 - FIRST - 1),
        |scene| send(scene, scene.header(1, 5000), FIRST, 0),
        |scene| send(scene, scene.header(1, 5000), FRAGMENT_BYTES, 5000 - FRAGMENT_BYTES),
        |scene| send(scene, scene.header(1, limits::RDS_MESSAGE_BYTES + 1), FIRST, 1),
        |scene| send(scene, Header { destination_port: 7, ..scene.header(1, 5000) }, FIRST, 4000),
        |scene| send(scene, Header { is_map: true, ..scene.header(0, 8192) }, FIRST, 8192 - FIRST),
    ];
    assert_each_ends_the_link(Framing::Long, &faults);
}

fn assert_each_ends_the_link(framing: Framing, faults: &[fn(&Scene)]) {
    for (number, fault) in faults.iter().enumerate() {
        let scene = Scene::new(1);
        let link = scene.connect(Hello { framing, ..scene.hello() });
        fault(&scene);
        scene.run(MOMENT);
        assert_eq!(link.state(), EndpointState::PassiveDisconnect, "fault {number}");
        assert_eq!((scene.victim.poll(), scene.victim.info().receive_bytes), (None, 0));
    }
}

#[test]
fn long_frames_are_used_only_if_the_peer_asks_for_them_and_for_no_credits() {
    use Framing::{Linux, Long};
    for (framing, credits, agreed) in [(Long, 0, Long), (Long, 10, Linux), (Linux, 0, Linux)] {
        let (scene, bytes) = (Scene::new(1), pattern(5000));
        let reply = scene.connect(Hello { framing, credits, ..scene.hello() }).info().data.bytes;
        assert_eq!(reply[28..32] == [0; 4], agreed == Linux);
        scene.send_message(scene.header(1, bytes.len()), &bytes, agreed);
        scene.run(MOMENT);
        assert_eq!(scene.messages(), [bytes]);
    }
}

#[test]
fn only_a_flagged_message_below_the_next_expected_is_a_duplicate() {
    let scene = Scene::new(1);
    scene.connect(scene.hello());
    let sent = [(5, false), (5, true), (3, true), (9, true), (1, false), (2, true), (2, true)];
    for (index, (sequence, is_retransmitted)) in (0..).zip(sent) {
        scene.send(Header { is_retransmitted, ..scene.header(sequence, 1) }, &[index]);
    }
    scene.run(MOMENT);
    assert_eq!(scene.messages(), [[0], [3], [4], [5]]);
}

#[test]
fn an_ack_above_all_that_was_sent_is_ignored() {
    let scene = Scene::new(1);
    scene.connect(scene.hello());
    scene.victim.send((scene.hello().sender, 9).into(), &vec![0; 1 << 19]).unwrap();
    scene.run(MOMENT);
    for (ack, send_bytes) in [(2, 1 << 19), (u64::MAX, 1 << 19), (1, 0)] {
        scene.send(Header { ack, ..Header::default() }, &[]);
        scene.run(MOMENT);
        assert_eq!(scene.victim.info().send_bytes, send_bytes);
    }
}

#[test]
fn a_peer_that_ignores_congestion_is_stopped_alone_and_loses_nothing() {
    ignore_congestion(Framing::Linux, FRAGMENT_BYTES);
    ignore_congestion(Framing::Long, 2 * FRAGMENT_BYTES);
}

fn ignore_congestion(framing: Framing, length: usize) {
    let scene = Scene::new(1);
    scene.connect(Hello { framing, ..scene.hello() });
    let mut sequence = 0_u64;
    let mut flood = |rounds| {
        for _ in 0..rounds {
            while scene.posted.get() - scene.completed.get() < SEND_SLOTS - 1 {
                sequence += 1;
                let payload = sequence.to_be_bytes().repeat(length / 8);
                scene.send_message(scene.header(sequence, length), &payload, framing);
            }
            scene.run(MOMENT);
        }
    };
    flood(60);
    let (held, most) =
        (scene.victim.info().receive_bytes as usize, 65_536 + limits::RDS_OVERRUN_BYTES);
    assert!(
        held <= most && held > most - 2 * (HEADER_BYTES + length),
        "the socket holds {held} bytes"
    );
    let third = scene.stage.world.add_node();
    let sender = Socket::with(&(Client::new(&third).into(), third.ipv4), options(MessageSent));
    sender.greet(&scene.stage, &Socket::on(&scene.stage, 0));

    let mut messages = scene.messages();
    scene.run(10 * MOMENT);
    messages.extend(scene.messages());
    assert_eq!((messages.len(), scene.completed.get()), (sequence as usize, scene.posted.get()));
    assert!((1_u64..).zip(messages).all(|(expected, bytes)| bytes[..8] == expected.to_be_bytes()));
}

#[test]
fn one_peer_cannot_fill_more_than_its_share_through_many_sockets() {
    let scene = Scene::new(1);
    let process = scene.stage.start(0);
    let sockets: Vec<_> = (0..8).map(|_| Socket::with(&process, options(MessageSent))).collect();
    scene.connect(scene.hello());
    for _ in 0..160 {
        while scene.posted.get() - scene.completed.get() < SEND_SLOTS {
            let destination_port = sockets[scene.posted.get() % 8].address.port();
            let header = Header { destination_port, ..scene.header(1, FRAGMENT_BYTES) };
            scene.send(header, &[0; FRAGMENT_BYTES]);
        }
        scene.run(MOMENT);
    }
    let held: u64 = sockets.iter().map(|socket| socket.info().receive_bytes).sum();
    assert!(limits::RDS_PEER_BYTES - (held as usize) < 2 * FRAME_BYTES, "they hold {held} bytes");
}

#[test]
fn a_peer_that_asks_for_credits_gets_no_more_frames_than_it_has_granted() {
    let scene = Scene::new(1);
    let reply = scene.connect(Hello { credits: 10, ..scene.hello() }).info().data.bytes;
    assert_ne!(Hello::parse(&reply, true).unwrap().credits, 0);
    scene.victim.send((scene.hello().sender, 9).into(), &vec![0; 100 * FRAGMENT_BYTES]).unwrap();
    scene.run(MOMENT);
    // The last is kept for a frame that grants some.
    assert_eq!(scene.received.take().len(), 9);
    scene.send(Header { credits: 20, ..Header::default() }, &[]);
    scene.run(MOMENT);
    let granted: Vec<_> = scene.received.take().iter().map(|header| header.credits).collect();
    assert_eq!((granted.len(), granted[0], granted.iter().sum::<u8>()), (20, 1, 1));

    scene.send(Header { credits: 255, ack: 1, ..Header::default() }, &[]);
    scene.run(MOMENT);
    scene.received.take();
    (1..=16).for_each(|sequence| scene.send(scene.header(sequence, 0), &[]));
    scene.run(MOMENT);
    let acks = scene.received.take();
    assert!(matches!(acks[..], [Header { credits: 16, ack: 16, length: 0, .. }]), "{acks:?}");
}
