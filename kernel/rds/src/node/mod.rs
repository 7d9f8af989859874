//! A node, as its sockets use it.

mod links;

use core::net::IpAddr;
use core::time::Duration;

use winverbs_abi::{Access, RdsInfo, RdsNotifyWhen, RdsReady, RdsTransferFlags, Status, limits};

use crate::congestion::mask_of;
use crate::connection::{Connection, Peer, Phase};
use crate::list::List;
use crate::local::Local;
use crate::message::{Outgoing, Rdma};
use crate::wire::Header;
use crate::{Buffer, Event, LinkId, Memory, Message, Options, Quotas, SocketId};

/// RDS on one local address. After any call, its owner must see to
/// [`poll_woken`](Self::poll_woken) and [`poll_service`](Self::poll_service).
pub struct Node<M> {
    local: Local<M>,
    /// Sorted by peer.
    connections: List<Connection<M>>,
    last_link: u64,
    connects: u64,
}

impl<M: Memory> Node<M> {
    pub fn new(address: IpAddr, quotas: Quotas) -> Result<Self, Status> {
        let (local, connections) = (Local::new(address, quotas)?, List::new());
        Ok(Self { local, connections, last_link: 0, connects: 0 })
    }

    /// Port 0 picks one.
    pub fn bind(&mut self, port: u16, options: Options, random: u64) -> Result<SocketId, Status> {
        self.local.bind(port, options, random)
    }

    /// Cancels what the socket has sent, and frees its regions.
    pub fn close(&mut self, id: SocketId) {
        self.local.unbind(id);
        self.cancel_each(|message| message.owner == Some(id));
    }

    pub fn has_sockets(&self) -> bool {
        self.local.has_sockets()
    }

    pub fn configure(&mut self, id: SocketId, options: Options) -> Result<(), Status> {
        options.check()?;
        self.local.change(id, |socket| socket.options = options)
    }

    pub fn info(&mut self, id: SocketId) -> Result<RdsInfo, Status> {
        let socket = self.local.socket(id)?;
        Ok(RdsInfo {
            send_bytes: socket.send_bytes as u64,
            receive_bytes: socket.receive_bytes as u64,
            connects: self.connects,
            reserved: [0; _],
        })
    }

    /// Whether a message of this length would be taken now.
    pub fn check_send(
        &mut self,
        id: SocketId,
        to: (IpAddr, u16),
        length: usize,
    ) -> Result<(), Status> {
        let is_refused = self.find(Peer::at(to.0)).is_some_and(|it| it.refuses(to.1));
        let socket = self.local.socket(id)?;
        if length > limits::RDS_MESSAGE_BYTES.min(socket.options.send_buffer) {
            return Err(Status::RDS_MESSAGE_LIMIT);
        }
        if is_refused {
            socket.refused_by |= mask_of(to.1);
            return Err(Status::RDS_PORT_CONGESTED);
        }
        if socket.has_send_room() { Ok(()) } else { Err(Status::RDS_SEND_BUFFER_FULL) }
    }

    /// Empty, with room for the payload of a message.
    pub fn buffer(&self, length: usize) -> Result<Buffer, Status> {
        self.local.buffers.take(length)
    }

    /// Queues a message, and returns the link that has work now, if one is up.
    pub fn send(
        &mut self,
        id: SocketId,
        to: (IpAddr, u16),
        Message { payload, cookie, transfer }: Message<M>,
    ) -> Result<Option<LinkId>, Status> {
        let length = payload.len();
        self.check_send(id, to, length)?;
        cookie.iter().try_for_each(|cookie| self.local.regions.check_owner(id, *cookie as u32))?;
        let socket = self.local.socket(id)?;
        let Options { notify_when, report_failures, .. } = socket.options;
        let flags = transfer.as_ref().map(|transfer| transfer.flags);
        let may_notify =
            flags.is_some_and(|flags| report_failures || flags.contains(RdsTransferFlags::NOTIFY));
        if may_notify {
            socket.prepare_notification()?;
        }
        let report_when = may_notify.then_some(notify_when);
        let rdma = transfer.map(|transfer| Rdma::new(transfer, report_when)).transpose()?;
        let list_bytes = rdma.as_ref().map_or(0, |rdma| size_of_val(rdma.pieces()));
        let cost = length + list_bytes + limits::RDS_MESSAGE_OVERHEAD;
        let charge = self.local.quotas.send_bytes.charge(cost)?;

        let header =
            Header { source_port: id.port, destination_port: to.1, cookie, ..Header::default() };
        let (connection, local) = self.find_or_add(Peer::at(to.0))?;
        let queued = connection.enqueue(Outgoing::new(Some(id), header, payload, rdma, charge))?;
        let is_half_full = local.change(id, |socket| socket.note_queued(length, may_notify))?;
        queued.header.wants_ack =
            is_half_full || report_when == Some(RdsNotifyWhen::MessageAcknowledged);
        if connection.phase == Phase::Down {
            local.ask_for_service(Duration::ZERO);
        }
        Ok(connection.link().filter(|_| connection.phase == Phase::Up))
    }

    /// The next event, and whether there is one after this call.
    pub fn receive(&mut self, id: SocketId, peek: bool) -> Result<(Option<Event>, bool), Status> {
        self.local.change(id, |socket| {
            let event = socket.peek();
            if !peek {
                socket.consume();
            }
            (event, socket.has_event())
        })
    }

    /// Returns the cookie.
    pub fn register(
        &mut self,
        id: SocketId,
        (memory, access, use_once): (M, Access, bool),
        random: impl FnMut() -> u64,
    ) -> Result<u64, Status> {
        self.local.socket(id)?;
        let Local { regions, quotas, .. } = &mut self.local;
        regions.register(&quotas.regions, id, (memory, access, use_once), random).map(u64::from)
    }

    pub fn free(&mut self, id: SocketId, cookie: u64) -> Result<(), Status> {
        self.local.regions.free(id, cookie as u32)
    }

    pub fn cancel_sent(&mut self, id: SocketId, to: (IpAddr, u16)) {
        if let Some(connection) = self.connections.find(Peer::at(to.0), |it| it.peer) {
            connection.cancel(&mut self.local, |message| {
                message.owner == Some(id) && message.header.destination_port == to.1
            });
        }
    }

    /// Frees the regions in memory that is about to go, and cancels the transfers that use it.
    pub fn revoke(&mut self, is_going: impl Fn(&M) -> bool) {
        self.local.regions.remove_each(|_, _, memory| is_going(memory));
        self.cancel_each(|message| {
            message.rdma.as_ref().is_some_and(|rdma| rdma.pieces().iter().any(&is_going))
        });
    }

    /// The address has gone: ends every link and every message.
    pub fn abort(&mut self) {
        self.connections.iter_mut().for_each(|connection| connection.drop_link(&mut self.local));
        self.cancel_each(|_| true);
    }

    /// Tells whether the socket is ready. If not, [`poll_woken`](Self::poll_woken) names it once it
    /// may be.
    pub fn watch(
        &mut self,
        id: SocketId,
        until: RdsReady,
        peer: (IpAddr, u16),
    ) -> Result<bool, Status> {
        let is_ready = match until {
            RdsReady::Send => self.check_send(id, peer, 0).is_ok(),
            _ => self.local.socket(id)?.readiness() & until as u8 != 0,
        };
        if !is_ready {
            self.local.socket(id)?.awaited |= until as u8;
        }
        Ok(is_ready)
    }

    /// A socket whose waiters are to be woken, and for which [`RdsReady`] bits.
    pub fn poll_woken(&mut self) -> Option<(SocketId, u8)> {
        self.local.poll_woken()
    }

    /// How soon [`serve`](Self::serve) must be called, if that is sooner than was known.
    pub fn poll_service(&mut self) -> Option<Duration> {
        self.local.poll_service()
    }

    fn cancel_each(&mut self, unwanted: impl Fn(&Outgoing<M>) -> bool) {
        self.connections.retain(|connection| {
            connection.cancel(&mut self.local, &unwanted);
            !connection.is_blank()
        });
    }

    fn find(&mut self, peer: Peer) -> Option<&mut Connection<M>> {
        self.connections.find(peer, |connection| connection.peer)
    }

    fn find_or_add(&mut self, peer: Peer) -> Result<(&mut Connection<M>, &mut Local<M>), Status> {
        if self.find(peer).is_none() {
            let charge = self.local.quotas.connections.charge(1).or_else(|_| {
                self.evict();
                self.local.quotas.connections.charge(1)
            })?;
            let index = self.connections.partition_point(|connection| connection.peer < peer);
            self.connections.insert(index, Connection::new(peer, charge)?)?;
        }
        let connection = self.connections.find(peer, |connection| connection.peer);
        Ok((connection.ok_or(Status::INTERNAL_ERROR)?, &mut self.local))
    }

    /// Forgets an idle connection, by choice one with no link.
    fn evict(&mut self) {
        let idle = self.connections.iter().enumerate().filter(|(_, it)| it.is_idle());
        let index = idle.min_by_key(|(_, it)| it.phase as u8).map(|(index, _)| index);
        if let Some(mut connection) = index.and_then(|index| self.connections.remove(index)) {
            connection.drop_link(&mut self.local);
        }
    }
}

impl Peer {
    const fn at(address: IpAddr) -> Self {
        Self { address, is_far_end: false }
    }
}
