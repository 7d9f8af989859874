//! Multicast groups on a datagram id.

use std::net::IpAddr;

use super::event::EventData;
use super::{CmEventKind, CmRef};
use crate::{Error, ErrorKind, Membership, PortSpace, QueuePair, Result};

pub(super) struct Group {
    /// Of its event.
    tag: u64,
    _membership: Option<Membership>,
}

impl CmRef {
    /// Joins an IP multicast group on the device of a datagram id that is bound to one address, or
    /// has resolved one. `MulticastJoined` follows, with `context` and the group's destination.
    ///
    /// A queue pair that is given receives from the group until it is left or the id is dropped.
    /// Sending needs none.
    pub fn join_multicast(
        &self,
        group: IpAddr,
        qp: Option<&QueuePair>,
        context: u64,
    ) -> Result<()> {
        let (group, action) = (group.to_canonical(), "join a group");
        self.with(action, |live| {
            let refuse =
                |kind, cause: &str| Err(Error::new(kind, action, format!("{group} {cause}")));
            if !group.is_multicast() {
                return refuse(ErrorKind::InvalidInput, "is not a multicast address");
            }
            if self.0.space != PortSpace::Datagram {
                return refuse(ErrorKind::InvalidState, "can be joined only by a datagram id");
            }
            if live.groups.iter().any(|(joined, _)| *joined == group) {
                return refuse(ErrorKind::AddressInUse, "has been joined by this id already");
            }
            let destination = Some(live.endpoint.group_destination(group)?);
            let _membership = qp.map(|qp| qp.multicast_membership(group)).transpose()?;
            let tag = live.groups.iter().map(|(_, group)| group.tag).max().unwrap_or(0) + 1;
            live.groups.push((group, Group { tag, _membership }));
            let join_context = Some(context);
            self.0.post(
                tag,
                EventData { destination, join_context, ..CmEventKind::MulticastJoined.into() },
            );
            Ok(())
        })
    }

    /// Leaves a group, and withdraws its event if that is still queued.
    pub fn leave_multicast(&self, group: IpAddr) -> Result<()> {
        const ACTION: &str = "leave a group";
        self.with(ACTION, |live| {
            let index = live.groups.iter().position(|(joined, _)| *joined == group.to_canonical());
            let absent = || {
                Error::new(ErrorKind::NotFound, ACTION, format!("the id has not joined {group}"))
            };
            let (_, left) = live.groups.swap_remove(index.ok_or_else(absent)?);
            self.0.source.withdraw(left.tag);
            Ok(())
        })
    }
}
