//! The part of a node that all of its connections act on.

use alloc::vec::Vec;
use core::net::IpAddr;
use core::time::Duration;

use winverbs_abi::{RdsReady, Status};
use winverbs_framework::heap;

use crate::buffer::BufferPool;
use crate::congestion::CongestionMap;
use crate::list::List;
use crate::memory::Regions;
use crate::socket::Socket;
use crate::{Memory, Options, Quotas, SocketId};

/// Port 0 is for pings, and Linux probes from port 1. Those below 1024 are for services to ask for.
const FIRST_PICKED_PORT: u16 = 1024;

pub(crate) struct Local<M> {
    pub(crate) address: IpAddr,
    pub(crate) quotas: Quotas,
    pub(crate) buffers: BufferPool,
    /// Sorted by port.
    sockets: List<Socket>,
    last_serial: u64,
    pub(crate) regions: Regions<M>,
    pub(crate) congestion: CongestionMap,
    /// Grows with each change of `congestion`, from 1.
    pub(crate) congestion_version: u64,
    /// The ports of the sockets that have waiters to wake. It has room for all.
    woken: Vec<u16>,
    /// The shortest wait for service that was asked for since the last, and whether that is news.
    service_within: Duration,
    is_service_unannounced: bool,
}

impl<M: Memory> Local<M> {
    pub(crate) fn new(address: IpAddr, quotas: Quotas) -> Result<Self, Status> {
        Ok(Self {
            address,
            buffers: BufferPool::new(quotas.spare_bytes.clone())?,
            quotas,
            sockets: List::new(),
            last_serial: 0,
            regions: Regions::new(),
            congestion: CongestionMap::new()?,
            congestion_version: 1,
            woken: Vec::new(),
            service_within: Duration::MAX,
            is_service_unannounced: false,
        })
    }

    pub(crate) fn bind(
        &mut self,
        port: u16,
        options: Options,
        random: u64,
    ) -> Result<SocketId, Status> {
        options.check()?;
        let charge = self.quotas.sockets.charge(1)?;
        let free = |port| Some((port, self.search(port).err()?));
        let (port, index) = match port {
            0 => {
                let start = (random as u16).max(FIRST_PICKED_PORT);
                let mut in_turn = (start..=u16::MAX).chain(FIRST_PICKED_PORT..start);
                in_turn.find_map(free).ok_or(Status::TOO_MANY_ADDRESSES)?
            }
            1 => return Err(Status::RDS_BAD_ADDRESS),
            port => free(port).ok_or(Status::ADDRESS_ALREADY_EXISTS)?,
        };
        self.woken.try_reserve(self.sockets.len() + 1).map_err(heap::exhausted)?;
        self.last_serial += 1;
        let id = SocketId { port, serial: self.last_serial };
        self.sockets.insert(index, Socket::new(id, options, charge)).map(|_| id)
    }

    pub(crate) fn unbind(&mut self, id: SocketId) {
        if let Some(index) = self.search(id.port).ok().filter(|_| self.socket(id).is_ok()) {
            self.sockets.remove(index);
            self.woken.retain(|port| *port != id.port);
            self.regions.remove_each(|owner, _, _| owner == id);
            self.set_congested(id.port, false);
        }
    }

    pub(crate) fn has_sockets(&self) -> bool {
        !self.sockets.is_empty()
    }

    pub(crate) fn bound_to(&mut self, port: u16) -> Option<&mut Socket> {
        self.sockets.find(port, |socket| socket.id.port)
    }

    pub(crate) fn socket(&mut self, id: SocketId) -> Result<&mut Socket, Status> {
        self.bound_to(id.port).filter(|socket| socket.id == id).ok_or(Status::NOT_FOUND)
    }

    /// Changes a socket, if it is still there, and draws the consequences for its waiters and for
    /// its port's congestion.
    pub(crate) fn change<T>(
        &mut self,
        id: SocketId,
        change: impl FnOnce(&mut Socket) -> T,
    ) -> Result<T, Status> {
        let socket = self.sockets.find(id.port, |socket| socket.id.port);
        let socket = socket.filter(|socket| socket.id == id).ok_or(Status::NOT_FOUND)?;
        let before = socket.readiness();
        let result = change(socket);
        wake(socket, socket.readiness() & !before, &mut self.woken);
        let is_congested = socket.is_congested(self.congestion.has(id.port));
        self.set_congested(id.port, is_congested);
        Ok(result)
    }

    /// Some ports of a peer take messages again.
    pub(crate) fn note_cleared(&mut self, mask: u64) {
        for socket in self.sockets.iter_mut().filter(|socket| socket.refused_by & mask != 0) {
            socket.note_cleared(mask);
            let ready = socket.readiness() & !(RdsReady::Flushed as u8);
            wake(socket, ready, &mut self.woken);
        }
    }

    pub(crate) fn poll_woken(&mut self) -> Option<(SocketId, u8)> {
        let port = self.woken.pop()?;
        self.bound_to(port).map(|socket| (socket.id, core::mem::take(&mut socket.woken)))
    }

    pub(crate) fn ask_for_service(&mut self, within: Duration) {
        if within < self.service_within {
            (self.service_within, self.is_service_unannounced) = (within, true);
        }
    }

    pub(crate) fn poll_service(&mut self) -> Option<Duration> {
        core::mem::take(&mut self.is_service_unannounced).then_some(self.service_within)
    }

    pub(crate) fn begin_service(&mut self) {
        (self.service_within, self.is_service_unannounced) = (Duration::MAX, false);
    }

    fn search(&self, port: u16) -> Result<usize, usize> {
        self.sockets.binary_search_by_key(&port, |socket| socket.id.port)
    }

    fn set_congested(&mut self, port: u16, is_congested: bool) {
        if self.congestion.has(port) != is_congested {
            self.congestion.flip(port);
            self.congestion_version += 1;
            self.ask_for_service(Duration::ZERO);
        }
    }
}

fn wake(socket: &mut Socket, ready: u8, woken: &mut Vec<u16>) {
    let due = ready & socket.awaited;
    if due != 0 && socket.woken == 0 {
        #[expect(clippy::disallowed_methods, reason = "binding reserves room for every socket")]
        woken.push(socket.id.port);
    }
    socket.woken |= due;
    socket.awaited &= !due;
}
