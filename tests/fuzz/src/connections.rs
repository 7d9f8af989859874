//! CM and SIDR messages to endpoints in every state, while their program does as it likes.
//!
//! A stranger changes no endpoint, and whatever waits for the peer ends without the peer's help.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use winverbs_abi::{self as abi, Handle, Ioctl, PrivateData, QpKind, QpState, Status};
use winverbs_roce::cm::{
    self, Answer, Answering, Body, CONNECTION_SPACE, DATAGRAM_SPACE, LookupBody, LookupMessage,
    Mad, Message, Offer, Question, Reject, Reply, Request,
};
use winverbs_roce::wire::{Headers, Opcode, Operation, Packet, Position};
use winverbs_roce::{Mtu, Psn};
use winverbs_sim::{Fate, World};

use crate::heap;
use crate::input::{Input, VERBATIM};
use crate::peer::{FLIGHT, Observer, encode, flow, inject, sealed};
use crate::program::Program;
use crate::queue::{Completions, Queue};

const PORT: u16 = 7174;

struct Stage {
    world: World,
    observer: Observer,
    program: Program,
    ours: IpAddr,
    theirs: IpAddr,
    stranger: IpAddr,
    /// For connections, and for lookups.
    listeners: [Handle; 2],
    /// Each with its queue pair.
    endpoints: [(Handle, Queue); 3],
    /// The transaction and the two identifiers, ours first, of what was sent.
    heard: Vec<(u64, u32, u32)>,
}

pub fn run(data: &[u8]) {
    heap::assert_leaves_nothing(|| {
        let (mut setting, mut input) = Input::split(data);
        let mut stage = Stage::new(&mut setting, data);
        heap::maybe_run_short(&mut setting);
        while let Some(action) = input.action() {
            let index = usize::from(action >> 5).saturating_sub(5);
            match action % 32 {
                _ if action == VERBATIM => stage.forge_verbatim(input.blob()),
                0..12 => stage.forge(index, &mut input),
                12 => stage.forge_data(index),
                13 => stage.forge_as_stranger(index, &mut input),
                14..18 => stage.begin(index, &mut input),
                18..29 => stage.call(index, &mut input),
                29 | 30 => stage.world.run_for(input.pause(Duration::MAX)),
                _ => stage.disturb(&mut input),
            }
            stage.look();
        }
        let node = stage.program.client.node.clone();
        stage.finish();
        node
    });
}

impl Stage {
    fn new(setting: &mut Input<'_>, data: &[u8]) -> Self {
        let world = World::new(1);
        let node = world.add_node_at(setting.pick(&[[10, 0, 0, 1], [127, 0, 0, 1]]).into());
        let ours = setting.pick(&[node.ipv4, node.ipv4, node.ipv6]);
        let [other, stranger] = [9, 66].map(|last| match ours {
            IpAddr::V4(ours) => [ours.octets()[0], 0, 0, last].into(),
            IpAddr::V6(_) => [0xFD00, 0, 0, 0, 0, 0, 0, last.into()].into(),
        });
        let program = Program::new(&node, 12 << 10);
        let (client, cq) = (&program.client, Completions::new(&program, 4).handle);
        let listeners = [0, 1].map(|is_datagram| {
            let endpoint = client.create(abi::EndpointCreate::default());
            client
                .call(abi::EndpointConfigure { endpoint, is_datagram, ..<_>::default() })
                .unwrap();
            let address = SocketAddr::new(setting.pick(&[ours, [0; 16].into()]), PORT).into();
            client.call(abi::EndpointBind { endpoint, address }).unwrap();
            let backlog = setting.pick(&[4, 1, 64]);
            client.call(abi::EndpointListen { endpoint, backlog, ..<_>::default() }).unwrap();
            endpoint
        });
        let queue = || Queue::new(&program, QpKind::Reliable, cq, Handle::NONE);
        let endpoints = [(); 3].map(|()| (Handle::NONE, queue()));
        let (observer, theirs) = (Observer::new(&world, data), setting.pick(&[other, other, ours]));
        let heard = Vec::new();
        Self { world, observer, program, ours, theirs, stranger, listeners, endpoints, heard }
    }

    fn look(&mut self) {
        self.world.run_for(FLIGHT);
        for datagram in self.observer.take() {
            let Ok(packet) = Packet::parse(&datagram.bytes) else { continue };
            match (Message::parse(packet.payload), LookupMessage::parse(packet.payload)) {
                (Ok(one), _) => self.heard.push((one.transaction, one.sender, one.recipient)),
                (_, Ok(one)) => self.heard.push((one.transaction, one.asker, one.asker)),
                _ => assert!(!cm::is_management(&packet.headers), "a malformed message was sent"),
            }
            self.heard.dedup();
        }
    }

    fn send(&self, source: IpAddr, packet: Vec<u8>) {
        let flow = flow(source, self.ours);
        inject(&self.world, flow, sealed(&flow, packet));
    }

    /// Points a captured request at the listener, and any other message at the last one heard.
    fn forge_verbatim(&self, bytes: &[u8]) {
        let message = Packet::parse(bytes).and_then(|packet| Message::parse(packet.payload));
        let Ok(mut message) = message else { return self.send(self.theirs, bytes.to_vec()) };
        if let Body::Request(request) = &mut message.body {
            (request.source, request.destination) = (self.theirs, self.ours);
            request.service = Some((CONNECTION_SPACE, PORT));
        } else if let Some((_, ours, _)) = self.heard.last() {
            message.recipient = *ours;
        }
        self.send(self.theirs, encode(&cm::headers(0xFFFF), &message.encode()));
    }

    fn forge(&self, index: usize, input: &mut Input<'_>) {
        let headers = cm::headers(input.near(0xFFFF_u16) as u16);
        let mut mad = self.compose(index, input).to_vec();
        input.damage(&mut mad, 200);
        self.send(self.theirs, encode(&headers, &mad));
    }

    fn compose(&self, index: usize, input: &mut Input<'_>) -> Mad {
        let (transaction, ours, theirs) = input.recent(&self.heard).copied().unwrap_or_default();
        let new_id = 1 + input.below(6) as u32;
        let (source, destination, source_port, pkey) = (self.theirs, self.ours, 5000, 0xFFFF);
        let offer = Offer {
            qp: input.near(77_u32) as u32,
            responder_resources: input.pick(&[1, 0, 16, 255]),
            initiator_depth: input.pick(&[1, 0, 16, 255]),
            ..Offer::default()
        };
        let answering = input.pick(&[Answering::Request, Answering::Reply, Answering::Other]);
        let lookup = |asker, body| {
            LookupMessage { transaction, asker, service: Some((DATAGRAM_SPACE, PORT)), body }
                .encode()
        };
        let body = match input.below(16) {
            0..3 => {
                let body = Body::Request(Request {
                    service: Some((CONNECTION_SPACE, input.near(PORT) as u16)),
                    is_reliable: !input.one_in(16),
                    source,
                    source_port,
                    destination,
                    pkey,
                    mtu: input.pick(&[Mtu::MIN, Mtu::MAX]),
                    ack_timeout: input.below(32) as u8,
                    retry_count: 7,
                    traffic_class: input.any(),
                    flow_label: input.below(2) as u32,
                    offer,
                    data: [0; _],
                });
                return Message { transaction, sender: new_id, recipient: 0, body }.encode();
            }
            3 => {
                let question = Question { source, source_port, destination, pkey, data: [0; _] };
                return lookup(new_id, LookupBody::Question(question));
            }
            4 => {
                let status = input.pick(&[0, 1, 2, 255]);
                return lookup(
                    ours,
                    LookupBody::Answer(Answer { status, qp: 77, qkey: 1, data: &[] }),
                );
            }
            5..8 => Body::Reply(Reply { offer, data: &[] }),
            8..11 => Body::ReadyToUse,
            11 => Body::Receipt { answering, timeout: input.below(32) as u8 },
            12 => Body::Reject(Reject::new(answering, input.below(32) as u16)),
            13 | 14 => Body::DisconnectRequest { recipient_qp: self.endpoints[index].1.number },
            _ => Body::DisconnectReply,
        };
        let (sender, recipient) = match input.one_in(8) {
            true => (new_id, input.pick(&[0, ours])),
            false => (if theirs == 0 { new_id } else { theirs }, ours),
        };
        Message { transaction, sender, recipient, body }.encode()
    }

    /// The first packet of a connection stands in for its confirmation.
    fn forge_data(&self, index: usize) {
        let queue = &self.endpoints[index].1;
        let psn = Psn::new(queue.attributes(&self.program).receive_psn);
        let opcode = Opcode::reliable(Operation::Write, Position::Only);
        self.send(self.theirs, encode(&Headers::new(opcode, 0xFFFF, queue.number, psn), &[]));
    }

    fn forge_as_stranger(&mut self, index: usize, input: &mut Input<'_>) {
        let query = |(endpoint, _): &(Handle, Queue)| {
            self.program.client.call(abi::EndpointQuery { endpoint: *endpoint })
        };
        // Alone on the wire, and with a message that has nothing of the stranger's own.
        self.world.run_for(10 * FLIGHT);
        let before = self.endpoints.each_ref().map(query);
        self.observer.take();
        self.send(self.stranger, encode(&cm::headers(0xFFFF), &self.compose(index, input)));
        self.world.run_for(FLIGHT);
        let is_alone = self.observer.take().iter().all(|one| one.flow.destination == self.stranger);
        let after = self.endpoints.each_ref().map(query);
        // A timer may end an endpoint without a word, and on one machine instances trust each other.
        let is_excused =
            |(before, after): (&Result<abi::EndpointInfo, _>, &Result<abi::EndpointInfo, _>)| {
                before == after || before.is_ok_and(|info| info.is_datagram == 1 || info.state == 8)
            };
        let is_unchanged = before.iter().zip(&after).all(is_excused);
        assert!(
            is_unchanged || !is_alone || self.ours.is_loopback(),
            "{before:?} became {after:?}"
        );
    }

    /// Replaces an endpoint with one that connects, looks up, or waits for a request.
    fn begin(&mut self, index: usize, input: &mut Input<'_>) {
        let client = self.program.client.clone();
        let (endpoint, queue) = &mut self.endpoints[index];
        let _ = client.call(abi::Destroy { object: *endpoint });
        queue.move_to(&self.program, QpState::Reset, <_>::default());
        *endpoint = client.create(abi::EndpointCreate::default());
        let (endpoint, is_datagram) = (*endpoint, u8::from(input.one_in(4)));
        if input.one_in(2) {
            let listener = self.listeners[usize::from(is_datagram)];
            return self.program.start(abi::EndpointGetRequest { listener, spare: endpoint });
        }
        client.call(abi::EndpointConfigure { endpoint, is_datagram, ..<_>::default() }).unwrap();
        let peer = SocketAddr::new(self.theirs, PORT).into();
        let _ = client.call(abi::EndpointResolve { endpoint, peer, ..<_>::default() });
        match is_datagram {
            0 => self.program.start(abi::EndpointConnect { parameters: self.terms(index, input) }),
            _ => self.program.start(abi::EndpointLookup { endpoint, data: <_>::default() }),
        }
    }

    fn terms(&self, index: usize, input: &mut Input<'_>) -> abi::ConnectParameters {
        let (endpoint, queue) = &self.endpoints[index];
        abi::ConnectParameters {
            endpoint: *endpoint,
            qp: if input.one_in(4) { Handle::NONE } else { queue.handle },
            qp_number: queue.number,
            responder_resources: input.pick(&[1, 0, 16]),
            initiator_depth: input.pick(&[1, 0, 16]),
            ack_timeout: 14,
            shared_receives: input.one_in(4).into(),
            ..<_>::default()
        }
    }

    fn call(&mut self, index: usize, input: &mut Input<'_>) {
        let parameters @ abi::ConnectParameters { endpoint, qp, .. } = self.terms(index, input);
        let (program, data) = (&mut self.program, PrivateData::new(b"data").unwrap());
        match input.below(20) {
            0..8 => program.start(abi::EndpointAccept { parameters }),
            8 => program.start(abi::EndpointConnect { parameters }),
            9..12 => program.start(abi::EndpointDisconnect { endpoint, qp }),
            12 => program.start(abi::EndpointDisconnectNotify { endpoint }),
            13 => program.start(abi::EndpointEndNotify { endpoint }),
            14 => program.attempt(abi::EndpointReject { endpoint, data }),
            15 => program.attempt(abi::EndpointEstablish { endpoint }),
            16 => program.attempt(abi::Cancel { object: endpoint }),
            17 => program.cancel_a_call(input),
            _ => program.attempt(abi::EndpointAnswer {
                endpoint,
                qp_number: 77,
                data,
                ..<_>::default()
            }),
        }
    }

    fn disturb(&mut self, input: &mut Input<'_>) {
        let node = &self.program.client.node;
        match input.below(16) {
            0..6 => self.world.hold_workers(input.one_in(2)),
            6..12 => {
                let causes = [Status::PORT_UNREACHABLE, Status::NETWORK_UNREACHABLE];
                let mut fate = Some(Fate::Bounce(input.pick(&causes)));
                self.world.set_rule(move |_| fate.take().unwrap_or(Fate::Deliver));
            }
            12 => node.set_interface(input.pick(&[1500, 9000]), &[node.ipv4, node.ipv6]),
            13 => node.set_interface(9000, &[node.ipv6]),
            14 => node.remove_interface(),
            _ => self.program.attempt(abi::Destroy { object: input.pick(&self.listeners) }),
        }
    }

    fn finish(self) {
        self.observer.assert_comes_to_rest();
        let waits_for_peer = [
            abi::EndpointConnect::CODE,
            abi::EndpointAccept::CODE,
            abi::EndpointLookup::CODE,
            abi::EndpointDisconnect::CODE,
        ];
        for (code, call) in
            self.program.calls.iter().filter(|call| waits_for_peer.contains(&call.0))
        {
            assert_ne!(call.status(), Status::PENDING, "ioctl {code:#x} waits for ever");
        }
        self.program.close();
        self.observer.assert_comes_to_rest();
    }
}
