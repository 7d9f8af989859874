//! The datagram queue pair that a socket has for one of its local addresses.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use winverbs_stream::Config;
use winverbs_stream::datagram::MOST_BYTES;

use crate::stream::waiting::{Notification, Waiters};
use crate::{
    Access, AddressHandle, AddressPath, Completion, CompletionQueue, DATAGRAM_QKEY, Endpoint,
    Provider, QpConfig, QueuePair, ReceiveWork, Region, Result, RoutingHeader, SendWork,
};

const SLOT_BYTES: usize = RoutingHeader::BYTES + MOST_BYTES;
/// The id of a send. A receive's is its slot.
const SEND: u64 = u64::MAX;

pub(super) struct Port {
    notification: Notification,
    qp: QueuePair,
    cq: CompletionQueue,
    _endpoint: Endpoint,
    /// The slots of the receives, and then those of the sends, which are used in turn.
    memory: Region,
    receive_slots: usize,
    send_slots: usize,
    next_send: usize,
    sends_in_flight: usize,
    /// The slot, length and sending queue pair of each datagram that is not yet taken.
    arrived: VecDeque<(usize, usize, u32)>,
    gid_index: u16,
    /// The most that one datagram holds, with its header.
    pub(super) mtu: usize,
}

impl Port {
    pub(super) fn new(provider: &Provider, address: IpAddr, config: &Config) -> Result<Self> {
        let endpoint = provider.create_datagram_endpoint()?;
        endpoint.bind(SocketAddr::new(address, 0))?;
        let device = endpoint.device()?;
        let slots = |bytes: usize| (bytes / MOST_BYTES).min(provider.limits().queue_depth);
        let (receive_slots, send_slots) = (slots(config.receive_buffer), slots(config.send_buffer));
        let (pd, cq) = (device.create_pd()?, device.create_cq(receive_slots + send_slots)?);
        let shape = QpConfig::new(&cq).send_depth(send_slots).receive_depth(receive_slots);
        let gids = device.gids(1)?;
        let port = Self {
            notification: Notification::default(),
            qp: endpoint.create_qp(&pd, &shape.max_inline(0))?,
            memory: pd
                .create_region((receive_slots + send_slots) * SLOT_BYTES, Access::LOCAL_WRITE)?,
            cq,
            _endpoint: endpoint,
            receive_slots,
            send_slots,
            next_send: 0,
            sends_in_flight: 0,
            arrived: VecDeque::new(),
            // Loopback's table has 127.0.0.1 for all of its IPv4 addresses.
            gid_index: gids.iter().position(|gid| *gid == Some(address)).unwrap_or(0) as u16,
            mtu: device.query_port(1)?.mtu.min(MOST_BYTES),
        };
        (0..receive_slots).try_for_each(|slot| port.post_receive(slot))?;
        Ok(port)
    }

    pub(super) fn qp_number(&self) -> u32 {
        self.qp.number()
    }

    pub(super) fn path_to(&self, peer: IpAddr) -> Result<AddressHandle> {
        self.qp.pd().create_address_handle(&AddressPath::new(self.gid_index, peer))
    }

    fn post_receive(&self, slot: usize) -> Result<()> {
        let memory = self.memory.slice(slot * SLOT_BYTES, SLOT_BYTES)?;
        Ok(self.qp.post_receive(ReceiveWork::new(memory).id(slot as u64))?)
    }

    /// After an error the port is of no more use.
    pub(super) fn advance(&mut self, waiters: &Arc<Waiters>, is_awaited: bool) -> Result<()> {
        self.notification.renew(&self.cq, waiters, is_awaited)?;
        let mut one = [Completion::default()];
        for _ in 0..self.receive_slots + self.send_slots {
            if self.cq.take(&mut one)? == 0 {
                break;
            }
            let [completion] = &one;
            match (completion.id(), completion.result()) {
                (SEND, result) => self.sends_in_flight -= result.map(|_| 1)?,
                (slot, Ok(length)) => {
                    self.arrived.push_back((slot as usize, length, completion.peer_qp()));
                }
                // It was too long for the slot.
                (slot, Err(_)) if self.qp.state() != crate::QpState::Error => {
                    self.post_receive(slot as usize)?;
                }
                (_, Err(error)) => return Err(error),
            }
        }
        Ok(())
    }

    /// Puts the oldest datagram into `bytes`, and returns the queue pair that sent it.
    pub(super) fn take(&mut self, bytes: &mut Vec<u8>) -> Result<Option<u32>> {
        let Some((slot, length, qp_number)) = self.arrived.pop_front() else { return Ok(None) };
        bytes.resize(length.saturating_sub(RoutingHeader::BYTES), 0);
        self.memory.read(slot * SLOT_BYTES + RoutingHeader::BYTES, bytes)?;
        self.post_receive(slot).map(|()| Some(qp_number))
    }

    pub(super) fn can_send(&self) -> bool {
        self.sends_in_flight < self.send_slots
    }

    pub(super) fn has_sent_all(&self) -> bool {
        self.sends_in_flight == 0
    }

    pub(super) fn send(&mut self, bytes: &[u8], path: &AddressHandle, qp: u32) -> Result<()> {
        let offset = (self.receive_slots + self.next_send) * SLOT_BYTES;
        self.memory.write(offset, bytes)?;
        let work = SendWork::send(self.memory.slice(offset, bytes.len())?);
        self.qp.post_send(work.to(path, qp, DATAGRAM_QKEY).id(SEND))?;
        self.next_send = (self.next_send + 1) % self.send_slots;
        self.sends_in_flight += 1;
        Ok(())
    }
}
