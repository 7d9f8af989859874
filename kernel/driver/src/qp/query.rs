//! What a queue pair tells of itself.

use core::net::SocketAddr;

use winverbs_abi::{Counter, EntryKind, LinkKind, OverviewEntry, QpAttributes};
use winverbs_framework::Platform;

use super::Qp;
use super::unreliable::{Remote, Unreliable};

impl<P: Platform> Qp<P> {
    pub(crate) fn attributes(&self) -> QpAttributes {
        let inner = self.inner.lock();
        let mut attributes = QpAttributes { state: inner.state as u8, ..inner.attributes };
        if let Some(reliable) = &inner.reliable {
            let (receive, send) = reliable.transport.sequence_numbers();
            attributes.receive_psn = receive.value();
            attributes.send_psn = send.map_or(attributes.send_psn, |psn| psn.value());
        }
        if let Some(sender) = inner.unreliable_sender() {
            attributes.send_psn = sender.next_psn().value();
        }
        match inner.unreliable.as_deref() {
            Some(Unreliable { remote: Remote::One { receiver, .. }, .. }) => {
                attributes.receive_psn = receiver.expected().value();
            }
            Some(_) => attributes.mtu = self.adapter.mtu().bytes() as u16,
            None => {}
        }
        attributes
    }

    pub(crate) fn counts(&self) -> [u64; Counter::COUNT] {
        self.inner.lock().source.counters().values()
    }

    pub(crate) fn describe(&self) -> OverviewEntry {
        let mut entry = OverviewEntry::new(EntryKind::QueuePair, self.counts());
        let inner = self.inner.lock();
        (entry.qp_number, entry.name) = (self.number, self.adapter.info.name);
        (entry.qp_kind, entry.qp_state) = (self.kind as u8, inner.state as u8);
        let (local, route) = match (&inner.reliable, inner.unreliable.as_ref().map(|it| &it.remote))
        {
            (Some(reliable), _) => (reliable.local_address, &reliable.destination.route),
            (_, Some(Remote::One { path, .. })) => (path.addresses.source, &path.destination.route),
            _ => return entry,
        };
        let link = if route.flow.is_in_memory() { LinkKind::SharedMemory } else { LinkKind::Udp };
        (entry.link, entry.local) = (link as u8, SocketAddr::new(local, 0).into());
        (entry.peer.ip, entry.peer_qp) = (inner.attributes.peer_gid, inner.attributes.peer_qp);
        entry
    }
}
