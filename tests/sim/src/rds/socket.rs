//! An RDS socket, in raw ioctls.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use winverbs_abi::{
    Access, Destroy, Handle, RdsBind, RdsCancelSent, RdsEventKind, RdsInfo, RdsNotifyWhen,
    RdsOptions, RdsQuery, RdsRange, RdsReceive, RdsRegister, RdsSend, RdsTransferFlags,
    RdsTransferStatus, Status, limits,
};

use super::{Pinned, Process, Stage};

const BYTES: usize = limits::RDS_MESSAGE_BYTES;

/// Dropping it closes it.
pub struct Socket<P: Process> {
    pub handle: Handle,
    pub address: SocketAddr,
    /// For regions and transfers: 1 MiB.
    pub memory: Box<dyn Pinned>,
    staging: Box<dyn Pinned>,
    pub process: Rc<P>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Got {
    Message { from: SocketAddr, bytes: Vec<u8>, cookie: u64 },
    Notification(u64, RdsTransferStatus),
    Uncongested(u64),
}

pub fn options(notify_when: RdsNotifyWhen) -> RdsOptions {
    let (send_buffer, receive_buffer) = (BYTES as u32, BYTES as u32);
    RdsOptions { send_buffer, receive_buffer, notify_when: notify_when as u8, ..<_>::default() }
}

impl Got {
    #[track_caller]
    pub fn into_bytes(self) -> Vec<u8> {
        let Self::Message { bytes, .. } = self else { panic!("{self:?} is no message") };
        bytes
    }
}

impl<P: Process> Socket<P> {
    pub fn bind(process: &Rc<P>, address: SocketAddr, options: RdsOptions) -> Result<Self, Status> {
        let (memory, staging) = (process.pin(BYTES)?, process.pin(BYTES + size_of::<RdsRange>())?);
        let bound = process.call(RdsBind { address: address.into(), options })?;
        let (handle, address) = (bound.handle, bound.address.into());
        Ok(Self { handle, address, memory, staging, process: process.clone() })
    }

    pub fn with((process, ip): &(Rc<P>, IpAddr), options: RdsOptions) -> Self {
        Self::bind(process, SocketAddr::new(*ip, 0), options).unwrap()
    }

    /// In a process of its own, with the default options.
    pub fn on(stage: &impl Stage<Process = P>, side: usize) -> Self {
        Self::with(&stage.start(side), options(RdsNotifyWhen::MessageSent))
    }

    pub fn range(&self, offset: usize, length: usize) -> RdsRange {
        RdsRange { pin: self.memory.id(), offset: offset as u64, length: length as u64 }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.memory.span().copy_in(offset, bytes).unwrap();
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.span().copy_out(offset, &mut bytes).unwrap();
        bytes
    }

    /// The request for all of its memory, with both rights.
    pub fn registration(&self) -> RdsRegister {
        let access = (Access::REMOTE_READ | Access::REMOTE_WRITE).bits();
        RdsRegister { socket: self.handle, memory: self.range(0, BYTES), access, ..<_>::default() }
    }

    pub fn lend(&self) -> u64 {
        self.process.call(self.registration()).unwrap().cookie
    }

    /// The request for a plain message. It is good until the socket's next call.
    pub fn message(&self, to: SocketAddr, bytes: &[u8]) -> RdsSend {
        self.staging.span().copy_in(0, bytes).unwrap();
        let payload = RdsRange { pin: self.staging.id(), offset: 0, length: bytes.len() as u64 };
        RdsSend { socket: self.handle, peer: to.into(), payload, ..RdsSend::default() }
    }

    pub fn send(&self, to: SocketAddr, bytes: &[u8]) -> Result<(), Status> {
        self.process.call(self.message(to, bytes)).map(drop)
    }

    /// Sends a message with a transfer between `local` and the same offset behind the cookie.
    pub fn transfer(
        &self,
        message: RdsSend,
        (local, remote_cookie): (RdsRange, u64),
        (flags, token): (RdsTransferFlags, u64),
    ) -> Result<(), Status> {
        self.staging.span().write(BYTES, &local).unwrap();
        let length = size_of::<RdsRange>() as u64;
        let pieces = RdsRange { pin: self.staging.id(), offset: BYTES as u64, length };
        let (remote_offset, flags) = (local.offset, flags.bits());
        let send = RdsSend { pieces, remote_cookie, remote_offset, token, flags, ..message };
        self.process.call(send).map(drop)
    }

    pub fn poll(&self) -> Option<Got> {
        let buffer = RdsRange { pin: self.staging.id(), offset: 0, length: BYTES as u64 };
        let receive = RdsReceive { socket: self.handle, buffer, ..<_>::default() };
        let event = self.process.call(receive).unwrap();
        Some(match RdsEventKind::from_code(event.kind).unwrap() {
            RdsEventKind::Message => {
                let mut bytes = vec![0; event.length as usize];
                self.staging.span().copy_out(0, &mut bytes).unwrap();
                Got::Message { from: event.source.into(), bytes, cookie: event.value }
            }
            RdsEventKind::Notification => {
                Got::Notification(event.value, RdsTransferStatus::from_code(event.status).unwrap())
            }
            RdsEventKind::Uncongested => Got::Uncongested(event.value),
            _ => return None,
        })
    }

    #[track_caller]
    pub fn next(&self, stage: &impl Stage) -> Got {
        stage.until(|| self.poll())
    }

    pub fn info(&self) -> RdsInfo {
        self.process.call(RdsQuery { socket: self.handle }).unwrap()
    }

    pub fn cancel_sent_to(&self, peer: SocketAddr) {
        self.process.call(RdsCancelSent { socket: self.handle, peer: peer.into() }).unwrap();
    }

    /// Makes the connection, and waits until nothing is owed on it.
    #[track_caller]
    pub fn greet(&self, stage: &impl Stage, peer: &Self) {
        self.send(peer.address, b"hello").unwrap();
        assert_eq!(peer.next(stage).into_bytes(), b"hello");
        stage.until(|| (self.info().send_bytes == 0).then_some(()));
    }
}

impl<P: Process> Drop for Socket<P> {
    fn drop(&mut self) {
        // Its process may have been closed.
        let _ = self.process.call(Destroy { object: self.handle });
    }
}
