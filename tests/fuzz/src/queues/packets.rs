//! What the peer sends.

use winverbs_abi::ring::{MULTICAST_QP, Segment};
use winverbs_abi::{MwQuery, QpKind};
use winverbs_framework::network::{AddressHeader, Flow, PacingMessage};
use winverbs_roce::Psn;
use winverbs_roce::wire::{
    Aeth, Atomic, Deth, Headers, Nak, Opcode, Operation, Packet, Position, Reth, Syndrome, Trailer,
    Transport,
};

use super::Stage;
use crate::input::Input;
use crate::memory::Part;
use crate::peer::{enclosed, encode, flow, inject, sealed};
use crate::program::Region;

const PAYLOAD: [u8; 16 << 10] = [0x11; _];

impl Stage {
    /// Points a captured packet at the first queue pair, its next sequence number and its memory.
    pub(super) fn forge_verbatim(&self, bytes: &[u8]) {
        let mut bytes = bytes.to_vec();
        if let Ok(Packet { mut headers, payload, .. }) = Packet::parse(&bytes) {
            let Region { key, part, .. } = self.regions[0];
            headers.destination_qp = self.queues[0].number;
            headers.psn = Psn::new(self.queues[0].attributes(&self.program).receive_psn);
            headers.reth = Reth { key, address: part.offset as u64, ..headers.reth };
            headers.atomic = Atomic { key, address: part.offset as u64, ..headers.atomic };
            bytes = encode(&headers, payload);
        }
        let flow = flow(self.theirs, self.ours);
        inject(&self.world, flow, sealed(&flow, bytes));
    }

    /// A range of a region, or of a window as it is bound now.
    pub(super) fn remote_range(&self, input: &mut Input<'_>, length: usize) -> Segment {
        let Some(window) = input.one_in(4).then(|| input.pick(&self.windows).handle) else {
            return self.regions[input.pick(&[0, 0, 0, 0, 0, 0, 1, 2, 3])].range(input, length);
        };
        let bound = self.program.client.call(MwQuery { window }).unwrap_or_default();
        let part = Part { offset: bound.address as usize, length: bound.length as usize };
        Region { handle: window, key: bound.key, part }.range(input, length)
    }

    pub(super) fn message_length(&self, input: &mut Input<'_>) -> usize {
        let mtu = usize::from(self.terms.mtu);
        input.pick(&[8, 0, 1, 61, mtu - 1, mtu, mtu + 1, 2 * mtu, 2 * mtu + 3, 2000, 12_001])
    }

    /// A message, of which any packet may be wrong, and the rest may be missing.
    pub(super) fn forge_request(&self, index: usize, input: &mut Input<'_>) {
        use Operation::{CompareSwap, FetchAdd, ReadRequest, Send, Write};
        let queue = &self.queues[index];
        let (transport, operations): (_, &[_]) = match queue.kind {
            QpKind::Reliable => {
                (Transport::Reliable, &[Send, Write, ReadRequest, CompareSwap, FetchAdd])
            }
            QpKind::Unreliable => (Transport::Unreliable, &[Send, Write]),
            _ => (Transport::Datagram, &[Send]),
        };
        let operation = input.pick(operations);
        let trailers = [Trailer::None, Trailer::None, Trailer::Immediate, Trailer::Invalidate];
        let trailer = input.pick(&trailers);
        let is_atomic = matches!(operation, CompareSwap | FetchAdd);
        let length = if is_atomic { 8 } else { self.message_length(input) };
        let Segment { address, key, length: claimed } = self.remote_range(input, length);
        let step = input.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 5, -1, -1, -2, -3, -20, 1 << 23]);
        let first = queue.attributes(&self.program).receive_psn.wrapping_add_signed(step);

        let opcode = Opcode { transport, operation, position: Position::Only, trailer };
        let mut headers =
            Headers::new(opcode, input.near(0xFFFF_u16) as u16, queue.number, Psn::new(0));
        (headers.ack_request, headers.solicited) = (!input.one_in(3), input.one_in(3));
        headers.deth = Deth { qkey: input.near(self.terms.qkey) as u32, source_qp: 77 };
        headers.reth = Reth { address, key, length: claimed };
        let address = if input.one_in(8) { address } else { address & !7 };
        headers.atomic = Atomic { address, key, swap_or_add: 1, compare: input.below(2) as u64 };
        headers.trailer = key;
        let carried = if matches!(operation, Send | Write) { length } else { 0 };
        self.send_message(headers, first, carried, input);
    }

    /// An answer to something that was sent lately.
    pub(super) fn forge_response(&self, input: &mut Input<'_>) {
        let sent = self.sent.iter().filter_map(|datagram| Packet::parse(&datagram.bytes).ok());
        let requests = sent.map(|packet| packet.headers).filter(|one| !one.opcode.is_response());
        let Some(&request) = input.recent(&requests.collect::<Vec<_>>()) else { return };
        let sender = &self.queues[usize::from(request.destination_qp == self.queues[0].number)];
        if input.one_in(3) {
            return self.forge_signal(sender.number, request.psn, input);
        }
        let (mut operation, length) = match request.opcode.operation {
            Operation::ReadRequest => (Operation::ReadResponse, request.reth.length as usize),
            Operation::CompareSwap | Operation::FetchAdd => (Operation::AtomicAcknowledge, 0),
            _ => (Operation::Acknowledge, 0),
        };
        let fatal = [Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation];
        let syndrome = match input.below(12) {
            9 => Syndrome::Nak(Nak::Sequence),
            10 => Syndrome::NotReady { timer: input.any() },
            11 => Syndrome::Nak(input.pick(&fatal)),
            _ => Syndrome::Ack,
        };
        if syndrome != Syndrome::Ack || input.one_in(8) {
            use Operation::{Acknowledge, AtomicAcknowledge, ReadResponse};
            operation = input.pick(&[Acknowledge, Acknowledge, AtomicAcknowledge, ReadResponse]);
        }
        let opcode = Opcode::reliable(operation, Position::Only);
        let mut headers = Headers::new(opcode, 0xFFFF, sender.number, request.psn);
        headers.aeth = Aeth { syndrome, msn: 0 };
        let carried = if operation == Operation::ReadResponse { length } else { 0 };
        self.send_message(headers, input.near(request.psn.value()) as u32, carried, input);
    }

    /// A congestion notice, a greeting, or a selective ACK with gaps around a packet that was sent.
    fn forge_signal(&self, qp: u32, sent: Psn, input: &mut Input<'_>) {
        use Operation::{Acknowledge, CongestionNotice, SelectiveAcknowledge};
        let psn = sent.after((input.below(8) as u32).wrapping_sub(6));
        let operation = input.pick(&[
            SelectiveAcknowledge,
            SelectiveAcknowledge,
            Acknowledge,
            CongestionNotice,
        ]);
        let mut headers =
            Headers::new(Opcode::reliable(operation, Position::Only), 0xFFFF, qp, psn);
        let (room, packets) =
            (input.pick(&[1 << 20, 0, u32::MAX]), input.pick(&[0_u32, 1, 2, 3, 5, 9, 40]));
        let mut words = vec![room, packets | (input.below(2) as u32) << 24];
        words.extend((0..packets.div_ceil(32)).map(|_| input.any::<u32>()));
        if operation == Acknowledge {
            words.clear();
            (headers.psn, headers.aeth.msn) =
                (sent.after(3 << 22), u32::from_be_bytes(*b"\0WV\x01"));
        }
        let payload: Vec<_> = words.into_iter().flat_map(u32::to_be_bytes).collect();
        self.deliver(encode(&headers, &payload), false, input);
    }

    fn send_message(&self, mut headers: Headers, first: u32, length: usize, input: &mut Input<'_>) {
        // In shared memory a packet may take several sequence numbers.
        let numbers = input.pick(&[1, 1, 1, 1, 1, 1, 2, 4]);
        let mtu = usize::from(self.terms.mtu) * numbers;
        let packets = length.div_ceil(mtu).clamp(1, 64);
        let spoiled = input.one_in(4).then(|| input.below(packets));
        for number in 0..packets {
            headers.opcode.position = Position::new(number == 0, number + 1 == packets);
            headers.psn = Psn::new(first.wrapping_add((number * numbers) as u32));
            let mut packet = encode(&headers, &PAYLOAD[..mtu.min(length - number * mtu)]);
            if spoiled == Some(number) {
                match input.below(5) {
                    0 => return,
                    1 => continue,
                    2 => packet[0] = packet[0] & 0xE0 | input.below(24) as u8,
                    3 => packet.resize(4 * input.below(mtu / 2 + 16), PAYLOAD[0]),
                    _ => {
                        let index = input.below(packet.len().min(44));
                        packet[index] = input.any();
                    }
                }
            }
            if numbers > 1 {
                let flow = flow(self.theirs, self.ours);
                inject(&self.world, Flow { destination_port: Flow::MEMORY_PORT, ..flow }, packet);
            } else {
                self.deliver(packet, packets == 1 && input.one_in(3), input);
            }
        }
    }

    /// A `detour` is by way of a group, in an header, or from a stranger.
    fn deliver(&self, mut packet: Vec<u8>, detour: bool, input: &mut Input<'_>) {
        let (mut flow, mut header) = (flow(self.theirs, self.ours), None);
        if detour {
            let addresses = [self.ours, self.group, self.theirs];
            let destination = input.pick(&addresses);
            if let Some(number) = packet.get_mut(5..8).filter(|_| destination == self.group) {
                number.copy_from_slice(&MULTICAST_QP.to_be_bytes()[1..]);
            }
            match input.below(4) {
                0 | 1 => flow.destination = destination,
                2 => {
                    let (source, ip) = (input.pick(&addresses), <_>::default());
                    header = Some(AddressHeader { source, destination, ip });
                }
                _ => flow.source = input.pick(&addresses),
            }
        }
        let packet = sealed(&flow, packet);
        let packet = header.map(|header| enclosed(header, &packet)).unwrap_or(packet);
        inject(&self.world, flow, packet);
    }

    pub(super) fn forge_tally(&self, input: &mut Input<'_>) {
        let asked = self.sent.iter().rev().find_map(|datagram| {
            match PacingMessage::parse(datagram.bytes.as_slice().into()) {
                Some(PacingMessage::Question { sent, .. }) => Some(sent),
                _ => None,
            }
        });
        let (small, sent) = (input.any(), input.near(asked.unwrap_or(0)));
        let both = [
            PacingMessage::Answer { senders: small, sent },
            PacingMessage::Question { instance: small.into(), sent },
        ];
        inject(&self.world, flow(self.theirs, self.ours), input.pick(&both).encode().to_vec());
    }
}
