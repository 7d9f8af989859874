//! Queue pairs with their rings and memory, and ways to connect them.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::ring::{
    CompletionEntry, ReceiveEntry, Ring, Segment, SendEntry, SendFlags, SendOpcode, Shape,
    WorkStatus,
};
use winverbs_abi::{
    Access, AhCreate, Counter, CqCreate, Handle, MrRegister, MrRegistered, PdCreate, QpAttributes,
    QpCounterList, QpCreate, QpDoorbell, QpEvents, QpKind, QpMask, QpModify, QpNotify, QpQuery,
    QpState, RingPlace, SrqCreate, Status,
};

use crate::{Client, Link, Node, Pages, World};

/// How to make a [`Side`].
#[derive(Clone, Copy)]
pub struct Plan {
    pub kind: QpKind,
    /// Of each work queue.
    pub depth: u32,
    pub memory_bytes: usize,
    pub shares_receives: bool,
}

/// A queue pair, its completion queue, and one region with all rights that is addressed from 0.
pub struct Side {
    pub client: Arc<Client>,
    pub device: Handle,
    pub pd: Handle,
    pub cq: Handle,
    pub qp: Handle,
    pub number: u32,
    pub kind: QpKind,
    pub region: MrRegistered,
    pub memory: Pages,
    pub rings: Pages,
    shapes: [Shape; 3],
}

/// What two queue pairs are connected with by hand.
#[derive(Clone, Copy)]
pub struct Terms(pub QpAttributes);

impl Default for Terms {
    /// Sequence numbers start just below the wrap.
    fn default() -> Self {
        Self(QpAttributes {
            access: Access::all().bits(),
            receive_psn: 0xFF_FFFE,
            send_psn: 0xFF_FFFE,
            mtu: 1024,
            port: 1,
            qkey: 0x1111_1111,
            ack_timeout: 14,
            retry_count: 7,
            rnr_retry_count: 7,
            rnr_timer: 1,
            initiator_depth: 4,
            responder_resources: 4,
            ..QpAttributes::default()
        })
    }
}

impl Side {
    pub const MEMORY_BYTES: usize = 2 << 20;

    pub fn on(node: &Node) -> Self {
        Self::new(&Arc::new(Client::new(node)))
    }

    pub fn new(client: &Arc<Client>) -> Self {
        Self::of_kind(client, QpKind::Reliable)
    }

    pub fn of_kind(client: &Arc<Client>, kind: QpKind) -> Self {
        let memory_bytes = Self::MEMORY_BYTES;
        Self::build(client, Plan { kind, depth: 256, memory_bytes, shares_receives: false })
    }

    pub fn build(client: &Arc<Client>, plan: Plan) -> Self {
        let Plan { kind, depth, memory_bytes, shares_receives } = plan;
        let shapes =
            [Shape::sends(depth, 4, 600), Shape::receives(depth, 4), Shape::completions(2 * depth)];
        let (device, memory, rings) =
            (client.open_device(), client.pin(memory_bytes), client.pin(offset_of(&shapes, 3)));
        let place = |ring: usize| {
            let Shape { entries, entry_bytes } = shapes[ring];
            RingPlace {
                pin: rings.id,
                offset: offset_of(&shapes, ring) as u64,
                entries,
                entry_bytes,
            }
        };
        let (pd, cq) = (
            client.create(PdCreate { device }),
            client.create(CqCreate { device, ring: place(2) }),
        );
        let mut create = QpCreate {
            pd,
            send_cq: cq,
            receive_cq: cq,
            send_ring: place(0),
            receive_ring: place(1),
            max_inline_bytes: 600,
            max_send_segments: 4,
            max_receive_segments: 4,
            kind: kind as u8,
            ..QpCreate::default()
        };
        if shares_receives {
            create.srq =
                client.create(SrqCreate { pd, ring: place(1), max_segments: 4, ..<_>::default() });
            (create.receive_ring, create.max_receive_segments) = Default::default();
        }
        let qp = client.call(create).unwrap();
        let (length, access) = (memory_bytes as u64, Access::all().bits());
        let region = client
            .call(MrRegister { pd, pin: memory.id, length, access, ..<_>::default() })
            .unwrap();
        Self {
            client: client.clone(),
            device,
            pd,
            cq,
            qp: qp.handle,
            number: qp.number,
            kind,
            region,
            memory,
            rings,
            shapes,
        }
    }

    fn ring(&self, ring: usize) -> Ring<'_> {
        let memory = self
            .rings
            .span()
            .part(offset_of(&self.shapes, ring), self.shapes[ring].bytes() as usize);
        Ring::new(memory.unwrap(), self.shapes[ring]).unwrap()
    }

    pub fn send_ring(&self) -> Ring<'_> {
        self.ring(0)
    }

    pub fn completion_ring(&self) -> Ring<'_> {
        self.ring(2)
    }

    pub fn segment(&self, address: usize, length: usize) -> Segment {
        Segment { address: address as u64, length: length as u32, key: self.region.local_key }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.memory.span().copy_in(offset, bytes).unwrap();
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.span().copy_out(offset, &mut bytes).unwrap();
        bytes
    }

    /// Signalled work on this side's memory at `offset`, for a peer to post.
    pub fn target(&self, opcode: SendOpcode, offset: usize) -> SendEntry {
        SendEntry {
            opcode: opcode as u8,
            flags: SendFlags::SIGNALLED.bits(),
            remote_address: offset as u64,
            remote_key: self.region.remote_key,
            ..SendEntry::default()
        }
    }

    /// The work's id is its index. The doorbell rings only if the driver asks for it.
    pub fn post_send(&self, entry: SendEntry, segments: &[Segment]) {
        let count = segments.len() as u32;
        self.post_send_bytes(SendEntry { count, ..entry }, zerocopy::IntoBytes::as_bytes(segments));
    }

    pub fn post_send_bytes(&self, entry: SendEntry, tail: &[u8]) {
        self.post(0, |id| SendEntry { id, ..entry }, tail);
    }

    pub fn post_receive(&self, segments: &[Segment]) {
        let entry = |id| ReceiveEntry { id, count: segments.len() as u32, reserved: 0 };
        self.post(1, entry, zerocopy::IntoBytes::as_bytes(segments));
    }

    fn post<E: zerocopy::IntoBytes + zerocopy::Immutable>(
        &self,
        ring: usize,
        entry: impl Fn(u64) -> E,
        tail: &[u8],
    ) {
        let ring = self.ring(ring);
        let index = ring.producer.load(SeqCst);
        let slot = ring.entry(index);
        slot.write(0, &entry(index.into())).unwrap();
        slot.copy_in(size_of::<E>(), tail).unwrap();
        ring.producer.store(index + 1, SeqCst);
        if ring.signal.load(SeqCst) != 0 {
            self.client.call(QpDoorbell { qp: self.qp }).unwrap();
        }
    }

    pub fn poll(&self) -> Option<CompletionEntry> {
        let ring = self.completion_ring();
        let next =
            Some(ring.consumer.load(SeqCst)).filter(|next| *next != ring.producer.load(SeqCst))?;
        ring.consumer.store(next + 1, SeqCst);
        Some(ring.entry(next).read(0).unwrap())
    }

    /// Runs the world until there is a completion.
    #[track_caller]
    pub fn next(&self) -> CompletionEntry {
        self.client.node.world.run_until(|| self.poll())
    }

    #[track_caller]
    pub fn next_status(&self) -> WorkStatus {
        WorkStatus::from_code(self.next().status).unwrap()
    }

    /// The ids and statuses of the completions that are there now.
    pub fn drain(&self) -> Vec<(u64, WorkStatus)> {
        let all = std::iter::from_fn(|| self.poll());
        all.map(|entry| (entry.id, WorkStatus::from_code(entry.status).unwrap())).collect()
    }

    pub fn attributes(&self) -> QpAttributes {
        self.client.call(QpQuery { qp: self.qp }).unwrap()
    }

    pub fn state(&self) -> QpState {
        QpState::from_code(self.attributes().state).unwrap()
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.client.list(QpCounterList { qp: self.qp }).unwrap()[counter as usize].value
    }

    /// Takes the events that are there now.
    pub fn events(&self) -> QpEvents {
        let notify = self.client.start(QpNotify { qp: self.qp });
        notify.cancel();
        let bits = if notify.status() == Status::SUCCESS { notify.output().events } else { 0 };
        QpEvents::from_bits(bits).unwrap()
    }

    /// A signalled send from this datagram queue pair, on a new address handle.
    pub fn datagram(&self, peer: IpAddr, qp: u32, qkey: u32) -> SendEntry {
        let (peer_gid, gid_index) = (peer.into(), peer.is_ipv6().into());
        let create = AhCreate { pd: self.pd, peer_gid, gid_index, port: 1, ..<_>::default() };
        SendEntry {
            remote_address: self.client.create(create).0,
            remote_key: qkey,
            compare: qp.into(),
            ..self.target(SendOpcode::Send, 0)
        }
    }

    /// Gives the attributes that the transition requires.
    pub fn move_to(&self, state: QpState, attributes: QpAttributes) -> Result<(), Status> {
        let required =
            QpMask::for_kind(self.kind, self.state(), state).map(|(required, _)| required);
        let mask = (required.unwrap_or_default() | QpMask::STATE).bits();
        let attributes = QpAttributes { state: state as u8, ..attributes };
        self.client.call(QpModify { qp: self.qp, mask, attributes, ..<_>::default() }).map(drop)
    }

    /// GID index 0 is IPv4, and 1 IPv6.
    pub fn connect_by_hand(&self, peer: &Self, Terms(terms): Terms) {
        let peer_gid =
            [peer.client.node.ipv4, peer.client.node.ipv6][usize::from(terms.gid_index)].into();
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            self.move_to(state, QpAttributes { peer_gid, peer_qp: peer.number, ..terms }).unwrap();
        }
    }
}

fn offset_of(shapes: &[Shape], ring: usize) -> usize {
    shapes[..ring].iter().map(|shape| shape.bytes() as usize).sum()
}

/// Two sides on two nodes.
pub struct Pair {
    pub world: World,
    pub client: Side,
    pub server: Side,
}

impl Pair {
    pub const PORT: u16 = 7471;

    pub fn unconnected(seed: u64) -> Self {
        let world = World::new(seed);
        Self { client: Side::on(&world.add_node()), server: Side::on(&world.add_node()), world }
    }

    pub fn connected(terms: Terms) -> Self {
        Self::of_kind(QpKind::Reliable, terms)
    }

    /// Ready to send.
    pub fn of_kind(kind: QpKind, terms: Terms) -> Self {
        Self::in_world(World::new(1), kind, terms)
    }

    pub fn in_world(world: World, kind: QpKind, terms: Terms) -> Self {
        let side = || Side::of_kind(&Arc::new(Client::new(&world.add_node())), kind);
        let pair = Self { client: side(), server: side(), world };
        pair.client.connect_by_hand(&pair.server, terms);
        pair.server.connect_by_hand(&pair.client, terms);
        pair
    }

    /// The server's listener, and the client's endpoint with a path to it.
    pub fn endpoints(&self) -> (Link<'_>, Link<'_>) {
        let address = self.server.client.node.ipv4;
        (self.server.listen(address, Self::PORT, 16), self.client.resolve(address, Self::PORT))
    }

    /// Connects through the CM, and returns the client's endpoint and the server's.
    pub fn establish(&self) -> (Link<'_>, Link<'_>) {
        let (listener, active) = self.endpoints();
        let connect = active.connect();
        let passive = listener.next_request(&self.server);
        let accept = passive.accept();
        assert_eq!([connect.wait(), active.accept().wait(), accept.wait()], [Status::SUCCESS; 3]);
        (active, passive)
    }
}
