//! A peer that writes its own frames, on an ordinary queue pair.

use std::cell::Cell;
use std::time::Duration;

use winverbs_abi::RdsNotifyWhen::MessageSent;
use winverbs_abi::ring::{SendEntry, SendFlags, SendOpcode};
use winverbs_abi::{
    ConnectParameters, EndpointConnect, EndpointState, PrivateData, RdsOptions, Status, limits,
};
use winverbs_rds::wire::{FRAGMENT_BYTES, HEADER_BYTES, Header, Hello, service_port};
use winverbs_sim::rds::{Got, Socket, Stage, TwoNodes, options};
use winverbs_sim::{Client, Link, Side};

const FRAME_BYTES: usize = HEADER_BYTES + FRAGMENT_BYTES;
const RECEIVES: usize = 200;
const SEND_SLOTS: usize = 128;
const MOMENT: Duration = Duration::from_millis(10);

struct Scene {
    stage: TwoNodes,
    victim: Socket<Client>,
    peer: Side,
    posted: Cell<usize>,
    completed: Cell<usize>,
    received: Cell<Vec<Header>>,
}

impl Scene {
    fn new() -> Self {
        let stage = TwoNodes::new(1);
        let victim = Socket::with(
            &stage.start(0),
            RdsOptions { receive_buffer: 65_536, ..options(MessageSent) },
        );
        let (peer, (posted, completed, received)) = (Side::on(&stage.nodes[1]), Default::default());
        Self { stage, victim, peer, posted, completed, received }
    }

    fn hello(&self) -> Hello {
        let [receiver, sender] = self.stage.nodes.each_ref().map(|node| node.ipv4);
        Hello { sender, receiver, version: Hello::VERSION, ack: 0, credits: 0 }
    }

    fn request(&self, hello: Hello) -> (Link<'_>, Status) {
        let victim = self.victim.address.ip();
        let link = self.peer.resolve(victim, service_port(victim));
        let data = PrivateData::new(&hello.encode()).unwrap();
        let parameters = ConnectParameters { data, ..link.parameters() };
        (link, self.peer.client.start(EndpointConnect { parameters }).wait())
    }

    fn connect(&self, hello: Hello) -> Link<'_> {
        let (link, status) = self.request(hello);
        assert_eq!([status, link.accept().wait()], [Status::SUCCESS; 2]);
        for slot in SEND_SLOTS..SEND_SLOTS + RECEIVES {
            self.peer.post_receive(&[self.peer.segment(slot * FRAME_BYTES, FRAME_BYTES)]);
        }
        link
    }

    fn header(&self, sequence: u64, length: usize) -> Header {
        let (length, destination_port) = (length as u32, self.victim.address.port());
        Header { sequence, length, source_port: 9, destination_port, ..Header::default() }
    }

    fn post(&self, frame: &[u8]) {
        let offset = self.posted.replace(self.posted.get() + 1) % SEND_SLOTS * FRAME_BYTES;
        self.peer.write(offset, frame);
        let (opcode, flags) = (SendOpcode::Send as u8, SendFlags::SIGNALLED.bits());
        let entry = SendEntry { opcode, flags, ..SendEntry::default() };
        self.peer.post_send(entry, &[self.peer.segment(offset, frame.len())]);
    }

    fn send(&self, header: Header, payload: &[u8]) {
        self.post(&[&header.encode(), payload].concat());
    }

    fn run(&self, time: Duration) {
        self.stage.world.run_for(time);
        self.stage.world.take_log();
        let mut received = self.received.take();
        for entry in std::iter::from_fn(|| self.peer.poll()).filter(|entry| entry.status == 0) {
            if entry.kind == 0 {
                self.completed.set(self.completed.get() + 1);
            } else {
                let frame =
                    self.peer.read((SEND_SLOTS + entry.id as usize) * FRAME_BYTES, HEADER_BYTES);
                received.push(Header::parse(&frame).unwrap().0);
            }
        }
        self.received.set(received);
    }

    fn messages(&self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.victim.poll()).map(Got::into_bytes).collect()
    }
}

#[test]
fn a_request_with_another_version_or_a_borrowed_address_is_rejected_as_linux_expects() {
    let scene = Scene::new();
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
    for (number, fault) in faults.into_iter().enumerate() {
        let scene = Scene::new();
        let link = scene.connect(scene.hello());
        fault(&scene);
        scene.run(MOMENT);
        assert_eq!(link.state(), EndpointState::PassiveDisconnect, "fault {number}");
        assert_eq!((scene.victim.poll(), scene.victim.info().receive_bytes), (None, 0));
    }
}

#[test]
fn only_a_flagged_message_below_the_next_expected_is_a_duplicate() {
    let scene = Scene::new();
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
    let scene = Scene::new();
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
    let scene = Scene::new();
    scene.connect(scene.hello());
    let mut sequence = 0_u64;
    let mut flood = |rounds| {
        for _ in 0..rounds {
            while scene.posted.get() - scene.completed.get() < SEND_SLOTS {
                sequence += 1;
                let payload = sequence.to_be_bytes().repeat(FRAGMENT_BYTES / 8);
                scene.send(scene.header(sequence, FRAGMENT_BYTES), &payload);
            }
            scene.run(MOMENT);
        }
    };
    flood(60);
    let (held, most) =
        (scene.victim.info().receive_bytes as usize, 65_536 + limits::RDS_OVERRUN_BYTES);
    assert!(held <= most && held > most - 2 * FRAME_BYTES, "the socket holds {held} bytes");
    let third = scene.stage.world.add_node();
    let sender = Socket::with(&(Client::new(&third).into(), third.ipv4), options(MessageSent));
    sender.greet(&scene.stage, &Socket::on(&scene.stage, 0));

    let mut messages = scene.messages();
    scene.run(10 * MOMENT);
    messages.extend(scene.messages());
    assert_eq!((messages.len(), scene.completed.get()), (scene.posted.get(), scene.posted.get()));
    assert!((1_u64..).zip(messages).all(|(expected, bytes)| bytes[..8] == expected.to_be_bytes()));
}

#[test]
fn one_peer_cannot_fill_more_than_its_share_through_many_sockets() {
    let scene = Scene::new();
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
    let scene = Scene::new();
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
