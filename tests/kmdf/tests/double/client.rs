//! A connection's two ends, in raw ioctls and rings.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};

use winverbs_abi::ring::{
    CompletionEntry, ReceiveEntry, Ring, Segment, SendEntry, SendFlags, SendOpcode, Shape,
};
use winverbs_abi::{self as abi, *};
use zerocopy::IntoBytes;

use crate::machine::{Handle, Machine, Memory, Ticket, eventually};

pub(crate) const BUFFER_BYTES: usize = 100_000;
const PORT: u16 = 7471;
pub(crate) const TRAFFIC_CLASS: u8 = 0x68;
const SHAPES: [Shape; 3] = [Shape::completions(16), Shape::sends(8, 1, 0), Shape::receives(8, 1)];

pub(crate) struct Side {
    pub(crate) handle: Handle,
    pub(crate) device: abi::Handle,
    pub(crate) pd: abi::Handle,
    pub(crate) cq: abi::Handle,
    pub(crate) qp: abi::Handle,
    pub(crate) number: u32,
    pub(crate) endpoint: abi::Handle,
    pub(crate) buffer: Arc<Memory>,
    /// Those of the three rings, and then the buffer's.
    pub(crate) pins: Vec<Ticket>,
    rings: [Arc<Memory>; 3],
    region: MrRegistered,
    polled: Cell<u32>,
    /// How much of the buffer work covers.
    pub(crate) length: Cell<u32>,
}

pub(crate) fn open_device(handle: &Handle, address: IpAddr) -> Result<abi::Handle, Status> {
    let index = usize::from(!address.is_loopback());
    let find = || Some(handle.list(DeviceList::default()).ok()?.get(index)?.guid);
    Ok(handle.call(DeviceOpen { guid: eventually(find)? })?.handle)
}

impl Side {
    pub(crate) fn new(machine: &Machine, address: IpAddr) -> Result<Self, Status> {
        Self::of_kind(machine, address, QpKind::Reliable)
    }

    pub(crate) fn of_kind(
        machine: &Machine,
        address: IpAddr,
        kind: QpKind,
    ) -> Result<Self, Status> {
        let handle = machine.open()?;
        let device = open_device(&handle, address)?;
        let rings = SHAPES.map(|shape| handle.app.allocate(shape.bytes() as usize, true));
        let buffer = handle.app.allocate(BUFFER_BYTES, true);
        let pins = rings.iter().chain([&buffer]).map(|memory| handle.pin(memory));
        let pins = pins.collect::<Result<_, _>>()?;
        let [ring, send_ring, receive_ring] = std::array::from_fn(|index| {
            let Shape { entries, entry_bytes } = SHAPES[index];
            RingPlace { pin: rings[index].address(), offset: 0, entries, entry_bytes }
        });
        let pd = handle.call(PdCreate { device })?.handle;
        let cq = handle.call(CqCreate { device, ring })?.handle;
        let (pin, length, access) = (buffer.address(), BUFFER_BYTES as u64, Access::all().bits());
        let region = handle.call(MrRegister { pd, pin, length, access, ..Default::default() })?;
        let create = QpCreate {
            pd,
            send_cq: cq,
            receive_cq: cq,
            send_ring,
            receive_ring,
            max_send_segments: 1,
            max_receive_segments: 1,
            kind: kind as u8,
            ..Default::default()
        };
        let QpCreated { handle: qp, number, .. } = handle.call(create)?;
        let (required, _) = QpMask::for_kind(kind, QpState::Reset, QpState::Init).unwrap();
        let mask = (QpMask::STATE | required).bits();
        let state = QpState::Init as u8;
        let attributes = QpAttributes { state, port: 1, access, ..Default::default() };
        handle.call(QpModify { qp, mask, attributes, ..Default::default() })?;
        let (endpoint, polled) = (handle.call(EndpointCreate::default())?.handle, Cell::new(0));
        Ok(Self {
            handle,
            device,
            pd,
            cq,
            qp,
            number,
            endpoint,
            buffer,
            pins,
            rings,
            region,
            polled,
            length: Cell::new(BUFFER_BYTES as u32),
        })
    }

    /// Returns the listener.
    pub(crate) fn listen(&self, address: IpAddr) -> Result<abi::Handle, Status> {
        let endpoint = self.handle.call(EndpointCreate::default())?.handle;
        self.handle
            .call(EndpointBind { endpoint, address: SocketAddr::new(address, PORT).into() })?;
        let listen = EndpointListen { endpoint, backlog: 4, ..Default::default() };
        self.handle.call(listen).map(|_| endpoint)
    }

    pub(crate) fn get_request(&self, listener: abi::Handle) -> Ticket {
        self.handle.start(EndpointGetRequest { listener, spare: self.endpoint })
    }

    fn parameters(&self, data: &[u8]) -> ConnectParameters {
        ConnectParameters {
            endpoint: self.endpoint,
            qp: self.qp,
            responder_resources: 1,
            initiator_depth: 1,
            retry_count: 7,
            rnr_retry_count: 7,
            ack_timeout: 16,
            traffic_class: TRAFFIC_CLASS,
            data: PrivateData::new(data).unwrap(),
            ..Default::default()
        }
    }

    pub(crate) fn connect(&self, address: IpAddr) -> Result<Ticket, Status> {
        let (endpoint, peer) = (self.endpoint, SocketAddr::new(address, PORT).into());
        self.handle.call(EndpointResolve { endpoint, peer, ..Default::default() })?;
        Ok(self.handle.start(EndpointConnect { parameters: self.parameters(b"request") }))
    }

    pub(crate) fn accept(&self) -> Ticket {
        self.handle.start(EndpointAccept { parameters: self.parameters(b"reply") })
    }

    pub(crate) fn query(&self) -> EndpointInfo {
        self.handle.call(EndpointQuery { endpoint: self.endpoint }).unwrap()
    }

    pub(crate) fn watch_disconnect(&self) -> Ticket {
        self.handle.start(EndpointDisconnectNotify { endpoint: self.endpoint })
    }

    pub(crate) fn watch_cq(&self) -> Ticket {
        self.handle.start(CqNotify { cq: self.cq, ..Default::default() })
    }

    pub(crate) fn ring(&self, index: usize) -> Ring<'_> {
        Ring::new(self.rings[index].span(), SHAPES[index]).unwrap()
    }

    /// Posts work on the buffer.
    pub(crate) fn post(&self, ring: usize, entry: &[u8]) -> Result<(), Status> {
        let whole = Segment { address: 0, length: self.length.get(), key: self.region.local_key };
        let (ring, bytes) = (self.ring(ring), [entry, whole.as_bytes()].concat());
        ring.entry(ring.producer.load(SeqCst)).copy_in(0, &bytes).unwrap();
        ring.producer.fetch_add(1, SeqCst);
        fence(SeqCst);
        self.handle.call(QpDoorbell { qp: self.qp }).map(drop)
    }

    pub(crate) fn post_receive(&self) -> Result<(), Status> {
        self.post(2, ReceiveEntry { count: 1, ..Default::default() }.as_bytes())
    }

    pub(crate) fn post_send(&self, opcode: SendOpcode, peer: &Self) -> Result<(), Status> {
        let (opcode, flags, remote_key) =
            (opcode as u8, SendFlags::SIGNALLED.bits(), peer.region.remote_key);
        self.post(
            1,
            SendEntry { count: 1, opcode, flags, remote_key, ..Default::default() }.as_bytes(),
        )
    }

    pub(crate) fn next(&self) -> Result<CompletionEntry, Status> {
        let (ring, index) = (self.ring(0), self.polled.get());
        eventually(|| (ring.producer.load(SeqCst) != index).then_some(()))?;
        let entry = ring.entry(index).read(0).unwrap();
        self.polled.set(index + 1);
        ring.consumer.store(index + 1, SeqCst);
        Ok(entry)
    }

    pub(crate) fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; BUFFER_BYTES];
        self.buffer.span().copy_out(0, &mut bytes).unwrap();
        bytes
    }

    pub(crate) fn fill(&self, seed: u64) {
        let mut bytes = vec![0; BUFFER_BYTES];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        self.buffer.span().copy_in(0, &bytes).unwrap();
    }
}

/// A client and a server in two processes.
pub(crate) fn connected(machine: &Machine, address: IpAddr) -> Result<(Side, Side), Status> {
    let (client, server) = (Side::new(machine, address)?, Side::new(machine, address)?);
    let arrival = server.get_request(server.listen(address)?);
    let request = client.connect(address)?;
    arrival.wait()?;
    let reply = server.accept();
    request.wait()?;
    client.accept().wait()?;
    reply.wait()?;
    Ok((client, server))
}
