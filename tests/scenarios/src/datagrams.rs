//! Datagram queue pairs on loopback.

use std::net::IpAddr;

use winverbs::{
    Access, AddressHandle, AddressPath, Completion, CompletionQueue, Device, Provider, QpChange,
    QpConfig, QpKind, QpState, QueuePair, ReceiveWork,
};

use crate::WAIT;

pub const QKEY: u32 = 0x1234_5678;
pub const DEPTH: usize = 1024;

pub struct Port {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
}

impl Port {
    /// A datagram queue pair with a provider of its own, ready to send.
    pub fn new() -> Self {
        Self::on(&first_device())
    }

    pub fn on(device: &Device) -> Self {
        let port = Self::unready(device, QpKind::Datagram);
        port.step(QpChange::to(QpState::Init).port(1).pkey_index(0).qkey(QKEY));
        port.step(QpChange::to(QpState::ReadyToReceive));
        port.step(QpChange::to(QpState::ReadyToSend).send_psn(1));
        port
    }

    pub fn of_kind(kind: QpKind) -> Self {
        Self::unready(&first_device(), kind)
    }

    fn unready(device: &Device, kind: QpKind) -> Self {
        let cq = device.create_cq(2 * DEPTH).unwrap();
        let config = QpConfig::new(&cq).kind(kind).send_depth(DEPTH).receive_depth(DEPTH);
        Self { qp: device.create_pd().unwrap().create_qp(&config).unwrap(), cq }
    }

    /// For an unreliable connection.
    pub fn connect(&self, peer_qp: u32) {
        let path = self.path([127, 0, 0, 1].into());
        self.step(QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::REMOTE_WRITE));
        let ready = QpChange::to(QpState::ReadyToReceive).path(path.gid_index, path.peer);
        self.step(ready.mtu(self.mtu() as u16).peer_qp(peer_qp).receive_psn(0));
        self.step(QpChange::to(QpState::ReadyToSend).send_psn(0));
    }

    pub fn mtu(&self) -> usize {
        self.qp.pd().device().query_port(1).unwrap().mtu
    }

    #[track_caller]
    fn step(&self, change: QpChange) {
        self.qp.modify(&change).unwrap();
    }

    fn path(&self, peer: IpAddr) -> AddressPath {
        let gids = self.qp.pd().device().gids(1).unwrap();
        let index =
            gids.iter().position(|gid| gid.is_some_and(|ip| ip.is_ipv4() == peer.is_ipv4()));
        AddressPath::new(index.unwrap() as u16, peer)
    }

    pub fn address(&self, peer: impl Into<IpAddr>) -> AddressHandle {
        self.qp.pd().create_address_handle(&self.path(peer.into())).unwrap()
    }

    /// The buffers are dirty.
    pub fn post_receives(&self, count: usize, capacity: usize) {
        for mut buffer in self.qp.pd().create_buffers(count, capacity).unwrap() {
            buffer.fill(0xEE);
            self.qp.post_receive(ReceiveWork::new(buffer)).unwrap();
        }
    }

    /// The next receive. Sends before it must have succeeded.
    #[track_caller]
    pub fn next_receive(&self) -> Completion {
        loop {
            let completion = self.cq.next(WAIT).unwrap();
            completion.result().unwrap();
            if completion.kind().is_receive() {
                return completion;
            }
        }
    }
}

fn first_device() -> Device {
    Provider::open().unwrap().devices().unwrap().remove(0)
}

impl Default for Port {
    fn default() -> Self {
        Self::new()
    }
}
