//! A peer that writes its own frames, on an ordinary queue pair.

use std::cell::Cell;
use std::time::Duration;

use winverbs_abi::RdsNotifyWhen::MessageSent;
use winverbs_abi::ring::{SendEntry, SendFlags, SendOpcode};
use winverbs_abi::{ConnectParameters, EndpointConnect, PrivateData, RdsOptions, Status};
use winverbs_rds::wire::{
    FIRST_OF_LONG_BYTES, FRAGMENT_BYTES, Framing, HEADER_BYTES, Header, Hello, service_port,
};

use super::{Got, Socket, Stage, TwoNodes, options};
use crate::{Client, Link, Side};

pub const FRAME_BYTES: usize = HEADER_BYTES + FRAGMENT_BYTES;
const RECEIVES: usize = 200;
/// The most sends that may be outstanding.
pub const SEND_SLOTS: usize = 128;

/// A socket, and a peer on another node.
pub struct Scene {
    pub stage: TwoNodes,
    pub victim: Socket<Client>,
    peer: Side,
    pub posted: Cell<usize>,
    pub completed: Cell<usize>,
    pub received: Cell<Vec<Header>>,
}

impl Scene {
    pub fn new(seed: u64) -> Self {
        let stage = TwoNodes::new(seed);
        let victim = Socket::with(
            &stage.start(0),
            RdsOptions { receive_buffer: 65_536, ..options(MessageSent) },
        );
        let (peer, (posted, completed, received)) = (Side::on(&stage.nodes[1]), Default::default());
        Self { stage, victim, peer, posted, completed, received }
    }

    /// Closes the peer's queue pair, and gives it a new one to connect.
    pub fn replace_peer(&mut self) {
        self.peer.client.close();
        self.peer = Side::on(&self.stage.nodes[1]);
        (self.posted, self.completed) = Default::default();
    }

    pub fn hello(&self) -> Hello {
        let [receiver, sender] = self.stage.nodes.each_ref().map(|node| node.ipv4);
        Hello {
            sender,
            receiver,
            version: Hello::VERSION,
            ack: 0,
            credits: 0,
            framing: Framing::Linux,
        }
    }

    pub fn request(&self, hello: Hello) -> (Link<'_>, Status) {
        let victim = self.victim.address.ip();
        let link = self.peer.resolve(victim, service_port(victim));
        let data = PrivateData::new(&hello.encode()).unwrap();
        let parameters = ConnectParameters { data, ..link.parameters() };
        (link, self.peer.client.start(EndpointConnect { parameters }).wait())
    }

    pub fn connect(&self, hello: Hello) -> Link<'_> {
        let (link, status) = self.request(hello);
        assert_eq!([status, link.accept().wait()], [Status::SUCCESS; 2]);
        for slot in SEND_SLOTS..SEND_SLOTS + RECEIVES {
            self.peer.post_receive(&[self.peer.segment(slot * FRAME_BYTES, FRAME_BYTES)]);
        }
        link
    }

    pub fn header(&self, sequence: u64, length: usize) -> Header {
        let (length, destination_port) = (length as u32, self.victim.address.port());
        Header { sequence, length, source_port: 9, destination_port, ..Header::default() }
    }

    pub fn post(&self, frame: &[u8]) {
        let offset = self.posted.replace(self.posted.get() + 1) % SEND_SLOTS * FRAME_BYTES;
        self.peer.write(offset, frame);
        let (opcode, flags) = (SendOpcode::Send as u8, SendFlags::SIGNALLED.bits());
        let entry = SendEntry { opcode, flags, ..SendEntry::default() };
        self.peer.post_send(entry, &[self.peer.segment(offset, frame.len())]);
    }

    pub fn send(&self, header: Header, payload: &[u8]) {
        self.post(&[&header.encode(), payload].concat());
    }

    pub fn send_message(&self, header: Header, payload: &[u8], framing: Framing) {
        if framing == Framing::Long && payload.len() > FRAGMENT_BYTES {
            self.send(header, &payload[..FIRST_OF_LONG_BYTES]);
            self.post(&payload[FIRST_OF_LONG_BYTES..]);
        } else {
            payload.chunks(FRAGMENT_BYTES).for_each(|fragment| self.send(header, fragment));
        }
    }

    /// Also notes what has completed, and the headers that have come.
    pub fn run(&self, time: Duration) {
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

    pub fn messages(&self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.victim.poll()).map(Got::into_bytes).collect()
    }
}
