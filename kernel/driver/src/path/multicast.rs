//! Multicast groups, and the queue pairs attached to them.

use alloc::vec::Vec;
use core::net::IpAddr;

use winverbs_abi::{Status, limits};
use winverbs_framework::Platform;
use winverbs_framework::heap::{self, Map};

use crate::device::Socket;
use crate::device::adapter::Adapter;

/// The group, and whether it is on loopback. An arrival tells no more of its interface than that.
type GroupKey = (IpAddr, bool);

struct Group<P: Platform> {
    interface: u32,
    _socket: Socket<P>,
    /// Queue pairs, by number.
    members: Vec<u32>,
}

pub(crate) struct Groups<P: Platform>(Map<GroupKey, Group<P>>);

impl<P: Platform> Groups<P> {
    pub(crate) fn new(host: &P) -> Self {
        Self(Map::new(host.random()))
    }

    pub(crate) fn add(
        &mut self,
        adapter: &Adapter<P>,
        group: IpAddr,
        qp: u32,
        socket: Socket<P>,
    ) -> Result<(), Status> {
        let key = (group, adapter.is_loopback);
        let (interface, is_full) = (adapter.interface, self.0.len() >= limits::GROUPS as usize);
        match self.0.get_mut(&key) {
            None if is_full => Err(Status::MULTICAST_LIMIT),
            None => {
                let members = heap::filled(qp, 1)?;
                self.0.insert(key, Group { interface, _socket: socket, members })
            }
            Some(group) if group.interface != interface => Err(Status::GROUP_ELSEWHERE),
            Some(group) if group.members.contains(&qp) => Ok(()),
            Some(group) if group.members.len() >= limits::GROUP_MEMBERS as usize => {
                Err(Status::MULTICAST_LIMIT)
            }
            Some(group) => heap::push(&mut group.members, qp),
        }
    }

    /// Detaches a queue pair from the groups that are `wanted`, and tells whether it was in any.
    pub(crate) fn remove(&mut self, qp: u32, wanted: impl Fn(IpAddr) -> bool) -> bool {
        let mut was_member = false;
        self.0.retain(|(address, _), group| {
            let place = group.members.iter().position(|member| *member == qp);
            if let Some(place) = place.filter(|_| wanted(*address)) {
                #[expect(clippy::disallowed_methods, reason = "it was just found there")]
                group.members.remove(place);
                was_member = true;
            }
            !group.members.is_empty()
        });
        was_member
    }

    /// One of the queue pairs that receive what `sender` sends to a group.
    pub(crate) fn member(&self, group: IpAddr, sender: IpAddr, index: usize) -> Option<u32> {
        self.0.get(&(group, sender.is_loopback()))?.members.get(index).copied()
    }
}
