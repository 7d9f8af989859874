//! A node, as its links use it.

use core::net::IpAddr;

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Access, Span};
use winverbs_framework::Instant;

use super::Node;
use crate::connection::{Connection, Peer, Phase};
use crate::local::Local;
use crate::wire::Hello;
use crate::{Attempt, LinkId, Memory, Ticket, Work};

/// Making and ending links.
impl<M: Memory> Node<M> {
    /// Does what time has made due, and returns when to call again. The owner then ends the links
    /// that are not [current](Self::is_current), and serves those that [have work](Self::has_work).
    /// Call [`poll_request`](Self::poll_request) first.
    pub fn serve(&mut self, now: Instant) -> Instant {
        self.local.begin_service();
        let mut deadline = Instant::NEVER;
        self.connections.retain(|connection| {
            deadline = deadline.min(connection.serve(&mut self.local, now));
            !connection.is_blank()
        });
        deadline
    }

    /// A link to ask a peer for. Like Linux's, the request asks for no flow control.
    pub fn poll_request(&mut self, now: Instant, random: impl FnOnce() -> u64) -> Option<Attempt> {
        let connection = self.connections.iter_mut().find(|it| it.is_due_to_connect(now))?;
        self.last_link += 1;
        connection.request(now, random(), self.last_link);
        Some(connection.attempt(&self.local, false))
    }

    /// Returns the link to accept, or `None` to reject the request.
    ///
    /// Two requests that cross are both rejected, and the higher address lets the lower try again.
    /// Ours is never left in flight, as Linux ends a live link when a request meets it. Any other
    /// link is replaced, since a peer asks only when it has none.
    pub fn handle_request(&mut self, address: IpAddr, data: &[u8]) -> Option<Attempt> {
        let hello = self.parse_hello(address, data)?;
        self.last_link += 1;
        let (serial, is_far_end) = (self.last_link, address == self.local.address);
        let (connection, local) = self.find_or_add(Peer { address, is_far_end }).ok()?;
        if connection.phase == Phase::Requested {
            connection.gives_way = local.address > address;
            return None;
        }
        connection.drop_link(local);
        connection.accept(serial);
        connection.take_hello(local, &hello, true);
        let mut attempt = connection.attempt(local, hello.credits != 0);
        attempt.hello.version = hello.version;
        Some(attempt)
    }

    /// Tells whether to confirm the reply. If not, the link has ended.
    pub fn handle_reply(&mut self, link: LinkId, data: &[u8]) -> bool {
        let hello = self.parse_hello(link.peer.address, data);
        let Some((connection, local)) = self.current(link) else { return false };
        match &hello {
            Some(hello) => connection.take_hello(local, hello, false),
            None => connection.drop_link(local),
        }
        hello.is_some()
    }

    /// The peer can receive on the link.
    pub fn handle_link_up(&mut self, link: LinkId) {
        if let Some((connection, _)) = self.current(link).filter(|(it, _)| it.phase != Phase::Up) {
            connection.phase = Phase::Up;
            self.connects += 1;
        }
    }

    pub fn handle_link_down(&mut self, link: LinkId) {
        if let Some((connection, local)) = self.current(link) {
            connection.drop_link(local);
        }
    }

    /// The peer's MTU is smaller than the one requested.
    pub fn handle_mtu_refusal(&mut self, link: LinkId) {
        if let Some((connection, local)) = self.current(link) {
            connection.mtu_steps = connection.mtu_steps.saturating_add(1);
            connection.drop_link(local);
        }
    }

    pub fn is_current(&mut self, link: LinkId) -> bool {
        self.current(link).is_some()
    }

    /// Whether the link should be made to [poll](Self::poll_work).
    pub fn has_work(&mut self, link: LinkId) -> bool {
        self.current(link).is_some_and(|(connection, local)| connection.may_have_work(local))
    }

    /// For a node that is about to end: has each link acknowledge all that has come, so that none
    /// of it is sent again to the next node on the address.
    pub fn acknowledge_all(&mut self) {
        self.connections.iter_mut().for_each(Connection::acknowledge_all);
    }

    fn parse_hello(&self, peer: IpAddr, data: &[u8]) -> Option<Hello> {
        let hello = Hello::parse(data, peer.is_ipv4())?;
        ((hello.sender, hello.receiver) == (peer, self.local.address)).then_some(hello)
    }

    #[inline]
    fn current(&mut self, link: LinkId) -> Option<(&mut Connection<M>, &mut Local<M>)> {
        let connection = self.connections.find(link.peer, |connection| connection.peer)?;
        (connection.link() == Some(link)).then_some((connection, &mut self.local))
    }
}

/// The work of a link, which completes in order. `None` from a copy must fail that work.
///
/// Another process may change a span at any moment, so its bytes are copied once and then checked.
impl<M: Memory> Node<M> {
    pub fn poll_work(&mut self, link: LinkId) -> Option<Work> {
        self.current(link).and_then(|(connection, local)| connection.poll_work(local))
    }

    pub fn gather(
        &mut self,
        link: LinkId,
        work: Ticket,
        offset: u32,
        into: Span<'_>,
    ) -> Option<()> {
        let (connection, local) = self.current(link)?;
        connection.gather(local, work, offset as usize, into)
    }

    /// Places the answer to a read.
    pub fn scatter(
        &mut self,
        link: LinkId,
        work: Ticket,
        offset: u32,
        from: Span<'_>,
    ) -> Option<()> {
        self.current(link)?.0.scatter(work, offset as usize, from)
    }

    pub fn complete(&mut self, link: LinkId, work: Ticket, status: WorkStatus) {
        if let Some((connection, local)) = self.current(link) {
            connection.complete(local, work, status);
        }
    }

    /// Whether there is room for a send of the peer, which the two calls below then bring.
    pub fn begin_receive(&mut self, link: LinkId) -> bool {
        self.handle_link_up(link);
        self.current(link).is_some_and(|(connection, local)| connection.begin_receive(local))
    }

    pub fn place_receive(&mut self, link: LinkId, offset: u32, from: Span<'_>) -> Option<()> {
        self.current(link)?.0.place_receive(offset as usize, from)
    }

    pub fn complete_receive(&mut self, link: LinkId, length: u32) {
        if let Some((connection, local)) = self.current(link) {
            connection.complete_receive(local, length as usize);
        }
    }

    /// Whether a peer may begin this read or write.
    pub fn check_remote(&self, key: u32, address: u64, length: u32, right: Access) -> Option<()> {
        self.local.regions.lend(key, (address, length as usize), right, false).map(drop)
    }

    pub fn write_remote(&self, key: u32, address: u64, from: Span<'_>) -> Option<()> {
        let range = (address, from.length());
        let (memory, offset) = self.local.regions.lend(key, range, Access::REMOTE_WRITE, false)?;
        memory.place(offset, from)
    }

    pub fn read_remote(&self, key: u32, address: u64, into: Span<'_>) -> Option<()> {
        let range = (address, into.length());
        let (memory, offset) = self.local.regions.lend(key, range, Access::REMOTE_READ, true)?;
        memory.copy_out(offset, into)
    }
}
