use core::net::SocketAddr;

use winverbs_abi::{EntryKind, LinkKind, OverviewEntry};
use winverbs_framework::Platform;

use super::Qp;
use super::unreliable::Peer;
use crate::ioctl::overview::entry;

impl<P: Platform> Qp<P> {
    pub(crate) fn describe(&self) -> OverviewEntry {
        let mut inner = self.inner.lock();
        let mut entry = entry(EntryKind::QueuePair, inner.queues.counters().values.iter().copied());
        (entry.qp_number, entry.name) = (self.number, self.adapter.info.name);
        (entry.qp_kind, entry.qp_state) = (self.kind as u8, inner.state as u8);
        let (local, route) = match (&inner.link, inner.unreliable.as_ref().map(|it| &it.peer)) {
            (Some(link), _) => (link.local_address, &link.destination.route),
            (_, Some(Peer::One { way, .. })) => (way.addresses.source, &way.destination.route),
            _ => return entry,
        };
        let link = if route.flow.is_in_memory() { LinkKind::SharedMemory } else { LinkKind::Udp };
        (entry.link, entry.local) = (link as u8, SocketAddr::new(local, 0).into());
        (entry.peer.ip, entry.peer_qp) = (inner.attributes.peer_gid, inner.attributes.peer_qp);
        entry
    }
}
