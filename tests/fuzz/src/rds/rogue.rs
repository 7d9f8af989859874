//! A peer that speaks RDS by hand, on a queue pair of its own.

use std::net::{IpAddr, SocketAddr};

use winverbs_abi::ring::{CompletionKind, Segment, SendEntry, SendOpcode};
use winverbs_abi::{self as abi, Access, Handle, PrivateData, QpKind, QpState};
use winverbs_rds::wire::{
    FIRST_OF_LONG_BYTES, FRAGMENT_BYTES, Framing, HEADER_BYTES, Header, Hello, MAP_BYTES,
    service_port,
};
use winverbs_roce::wire::Packet;
use winverbs_sim::Node;
use zerocopy::IntoBytes;

use super::{LENGTHS, Lent, PORTS};
use crate::input::Input;
use crate::memory::Part;
use crate::peer::FLIGHT;
use crate::program::{Program, Region};
use crate::queue::{Completions, DEPTH, Queue};

const FRAME_BYTES: usize = HEADER_BYTES + FRAGMENT_BYTES + 1024;

pub(super) struct Rogue {
    pub(super) program: Program,
    pub(super) address: IpAddr,
    victim: IpAddr,
    listener: Handle,
    endpoint: Handle,
    cq: Completions,
    queue: Queue,
    /// A frame for each place in the send ring; one for all receives; what transfers reach.
    outgoing: Region,
    incoming: Region,
    target: Region,
    frames_sent: usize,
    sequence: u64,
    heard: u64,
    is_deaf: bool,
    /// Of what it sends. With long frames it cannot tell which of those that come have a header.
    framing: Framing,
}

impl Rogue {
    pub(super) fn new(node: &Node, address: IpAddr, victim: IpAddr) -> Self {
        let program = Program::new(node, 80 << 10);
        let (client, cq) = (&program.client, Completions::new(&program, 4 * DEPTH));
        let endpoint = client.create(abi::EndpointCreate::default());
        let service = SocketAddr::new(address, service_port(address)).into();
        client.call(abi::EndpointBind { endpoint, address: service }).unwrap();
        client.call(abi::EndpointListen { endpoint, backlog: 4, ..<_>::default() }).unwrap();
        let lengths = [DEPTH as usize * FRAME_BYTES, FRAME_BYTES, 9000];
        let [outgoing, incoming, target] =
            lengths.map(|length| program.register(program.pd, length, Access::all()));
        Self {
            queue: Queue::new(&program, QpKind::Reliable, cq.handle, Handle::NONE),
            program,
            address,
            victim,
            listener: endpoint,
            endpoint: Handle::NONE,
            cq,
            outgoing,
            incoming,
            target,
            frames_sent: 0,
            sequence: 0,
            heard: 0,
            is_deaf: false,
            framing: Framing::Linux,
        }
    }

    pub(super) fn cookie(&self) -> u64 {
        (self.target.part.offset as u64) << 32 | u64::from(self.target.key)
    }

    /// Takes completions, and keeps receives posted.
    pub(super) fn listen(&mut self) {
        for entry in self.cq.poll(&self.program.memory) {
            if entry.kind != CompletionKind::Receive as u32 {
                self.queue.sends.complete(&entry, false);
                continue;
            }
            self.queue.receives.complete(&entry, false);
            let header =
                self.program.memory.read(Part { length: HEADER_BYTES, ..self.incoming.part });
            if entry.status == 0 {
                let header = Header::parse(&header).map(|(header, _)| header);
                assert!(
                    header.is_some() || self.framing == Framing::Long,
                    "a malformed frame was sent"
                );
                self.heard = self.heard.max(header.map_or(0, |header| header.sequence));
            }
        }
        if !self.is_deaf && self.queue.state(&self.program) == QpState::ReadyToSend {
            let all = self.incoming.range(&mut Input::honest(), FRAME_BYTES);
            for _ in self.queue.receives.outstanding.len()..DEPTH as usize {
                self.queue.post_receive(&self.program, &[all]);
            }
        }
    }

    pub(super) fn change_link(&mut self, input: &mut Input<'_>) {
        match input.below(8) {
            0 | 1 => self.connect(input),
            2..5 => self.accept(input),
            5 => self.hang_up(),
            6 => self.is_deaf = !self.is_deaf,
            _ => self.sequence = input.edge(),
        }
    }

    fn hang_up(&mut self) {
        let _ = self.program.client.call(abi::Destroy { object: self.endpoint });
        self.queue.move_to(&self.program, QpState::Reset, <_>::default());
        self.listen();
        self.queue.forget_work();
        self.endpoint = self.program.client.create(abi::EndpointCreate::default());
    }

    fn terms(&mut self, input: &mut Input<'_>) -> abi::ConnectParameters {
        let hello = Hello {
            sender: self.address,
            receiver: self.victim,
            credits: input.pick(&[0, 0, 1, 2, 3, 100, u32::MAX]),
            version: input.pick(&[Hello::VERSION, (4, 1)]),
            ack: input.near(self.heard),
            framing: if input.one_in(2) { Framing::Long } else { Framing::Linux },
        };
        let mut hello = hello.encode().to_vec();
        input.damage(&mut hello, 56);
        hello.truncate(56);
        self.framing =
            Hello::parse(&hello, self.address.is_ipv4()).map_or(Framing::Linux, |it| it.framing);
        let depth = input.pick(&[4, 4, 1, 0]);
        abi::ConnectParameters {
            endpoint: self.endpoint,
            qp: self.queue.handle,
            responder_resources: depth,
            initiator_depth: depth,
            retry_count: 2,
            rnr_retry_count: input.pick(&[7, 1]),
            ack_timeout: 14,
            data: PrivateData::new(&hello).unwrap(),
            ..<_>::default()
        }
    }

    pub(super) fn connect(&mut self, input: &mut Input<'_>) {
        self.hang_up();
        let (endpoint, parameters) = (self.endpoint, self.terms(input));
        let peer = SocketAddr::new(self.victim, service_port(self.victim)).into();
        self.program
            .client
            .call(abi::EndpointResolve { endpoint, peer, ..<_>::default() })
            .unwrap();
        self.program.start(abi::EndpointConnect { parameters });
        self.wait_and_accept(parameters);
    }

    fn accept(&mut self, input: &mut Input<'_>) {
        self.hang_up();
        self.program
            .start(abi::EndpointGetRequest { listener: self.listener, spare: self.endpoint });
        let terms = self.terms(input);
        self.wait_and_accept(terms);
    }

    fn wait_and_accept(&mut self, parameters: abi::ConnectParameters) {
        let world = self.program.client.node.world.clone();
        world.run_for(FLIGHT);
        self.program.start(abi::EndpointAccept { parameters });
        world.run_for(FLIGHT);
        self.listen();
    }

    /// Most faults end a link, and a dead one reaches little code.
    fn revive(&mut self, input: &mut Input<'_>) {
        let info = self.program.client.call(abi::EndpointQuery { endpoint: self.endpoint });
        if info.is_ok_and(|info| info.state != abi::EndpointState::Connected as u8) {
            self.connect(input);
        }
    }

    fn send_frame(&mut self, frame: &[u8]) {
        if self.queue.sends.outstanding.len() < DEPTH as usize {
            let (frame, Region { key, part, .. }) =
                (&frame[..frame.len().min(FRAME_BYTES)], self.outgoing);
            let offset = part.offset + self.frames_sent % DEPTH as usize * FRAME_BYTES;
            self.frames_sent += 1;
            self.program.memory.span().copy_in(offset, frame).unwrap();
            let segment = Segment { address: offset as u64, length: frame.len() as u32, key };
            self.post(SendEntry { opcode: SendOpcode::Send as u8, ..<_>::default() }, segment);
        }
    }

    fn post(&mut self, entry: SendEntry, segment: Segment) {
        let entry = SendEntry { flags: 2, count: 1, ..entry };
        self.queue.post_send(&self.program, entry, segment.as_bytes());
    }

    pub(super) fn send_verbatim(&mut self, bytes: &[u8]) {
        self.revive(&mut Input::honest());
        self.send_frame(Packet::parse(bytes).map_or(bytes, |packet| packet.payload));
    }

    fn header(&self, length: usize, input: &mut Input<'_>) -> Header {
        Header {
            length: input.near(length as u64) as u32,
            ack: input.near(self.heard),
            credits: input.pick(&[1, 0, 8, 255]),
            wants_ack: input.one_in(2),
            ..Header::default()
        }
    }

    pub(super) fn send_message(&mut self, regions: &[Lent; 2], input: &mut Input<'_>) {
        let (length, ports) = (input.pick(&LENGTHS), [PORTS[0], PORTS[0], PORTS[1], 0, 9]);
        let mut header = self.header(length, input);
        if input.one_in(4) {
            return self.send_fragments(Header { length: 0, ..header }, &[], input);
        }
        self.sequence = self.sequence.wrapping_add(input.pick(&[1, 1, 1, 1, 0, 5]));
        (header.sequence, header.is_retransmitted) = (input.near(self.sequence), input.one_in(4));
        (header.source_port, header.destination_port) = (input.pick(&ports), input.pick(&ports));
        header.cookie = input.one_in(4).then(|| self.cookie());
        header.used_key = input.one_in(4).then(|| input.pick(regions).cookie.1 as u32);
        self.send_fragments(header, &vec![0x11; length], input);
    }

    pub(super) fn send_map(&mut self, input: &mut Input<'_>) {
        let mut map = vec![0; MAP_BYTES];
        map[usize::from(PORTS[0] / 8)] = input.pick(&[0, 1, 2, 3]);
        map[0] = input.one_in(8).into();
        self.send_fragments(Header { is_map: true, ..self.header(MAP_BYTES, input) }, &map, input);
    }

    fn send_fragments(&mut self, header: Header, payload: &[u8], input: &mut Input<'_>) {
        self.revive(input);
        let is_long =
            self.framing == Framing::Long && !header.is_map && payload.len() > FRAGMENT_BYTES;
        let (payload, rest) =
            payload.split_at(if is_long { FIRST_OF_LONG_BYTES } else { payload.len() });
        let fragments = payload.chunks(FRAGMENT_BYTES).chain(payload.is_empty().then_some(payload));
        for fragment in fragments {
            let mut frame = [&header.encode(), fragment].concat();
            // No checksum, so that damage gets past it.
            frame[30..32].fill(0);
            input.damage(&mut frame, HEADER_BYTES);
            if !input.one_in(32) {
                self.send_frame(&frame);
            }
        }
        if is_long {
            self.send_frame(rest);
        }
    }

    pub(super) fn reach_into(&mut self, regions: &[Lent; 2], input: &mut Input<'_>) {
        use SendOpcode::{FetchAdd, Read, SendImmediate, SendInvalidate, Write, WriteImmediate};
        self.revive(input);
        let odd = input.pick(&[FetchAdd, WriteImmediate, SendInvalidate, SendImmediate]);
        let opcode = input.pick(&[Write, Write, Write, Read, Read, Read, Read, odd]);
        let (Lent { part, cookie: (_, cookie), .. }, length) =
            (input.pick(regions), input.pick(&LENGTHS));
        let length = if opcode.is_atomic() { 8 } else { length };
        let region =
            Region { handle: Handle::NONE, key: cookie as u32, part: Part { offset: 0, ..part } };
        let remote = region.range(input, length);
        let entry = SendEntry {
            opcode: opcode as u8,
            remote_address: remote.address,
            remote_key: remote.key,
            immediate: remote.key,
            ..<_>::default()
        };
        self.post(entry, self.target.range(&mut Input::honest(), length));
    }
}
