//! Multicast groups, and the queue pairs attached to them.

use alloc::vec::Vec;
use core::net::IpAddr;

use winverbs_abi::{Gid, Nothing, QpAttach, QpDetach, QpKind, Status, limits};
use winverbs_framework::heap::{self, Map};
use winverbs_framework::network::Network;
use winverbs_framework::{Passive, Platform, Shared};

use crate::ioctl::dispatch::Serve;
use crate::ioctl::driver::Socket;
use crate::qp::Qp;
use crate::{Driver, Provider};

/// The group, and whether it is on loopback. An arrival tells no more of its interface than that.
type GroupKey = (IpAddr, bool);

struct Group<P: Platform> {
    interface: u32,
    _socket: Socket<P>,
    members: Vec<Shared<Qp<P>>>,
}

pub(crate) struct Groups<P: Platform>(Map<GroupKey, Group<P>>);

impl<P: Platform> Groups<P> {
    pub(crate) fn new(host: &P) -> Self {
        Self(Map::new(host.random()))
    }

    fn add(&mut self, key: GroupKey, qp: &Shared<Qp<P>>, socket: Socket<P>) -> Result<(), Status> {
        let (interface, is_full) = (qp.adapter.interface, self.0.len() >= limits::GROUPS as usize);
        match self.0.get_mut(&key) {
            None if is_full => Err(Status::MULTICAST_LIMIT),
            None => {
                let members = heap::filled(qp.clone(), 1)?;
                self.0.insert(key, Group { interface, _socket: socket, members })
            }
            Some(group) if group.interface != interface => Err(Status::GROUP_ELSEWHERE),
            Some(group) if group.members.iter().any(|member| Shared::ptr_eq(member, qp)) => Ok(()),
            Some(group) if group.members.len() >= limits::GROUP_MEMBERS as usize => {
                Err(Status::MULTICAST_LIMIT)
            }
            Some(group) => heap::push(&mut group.members, qp.clone()),
        }
    }

    /// Detaches a queue pair from the groups that are `wanted`, and tells whether it was in any.
    pub(crate) fn remove(&mut self, qp: &Qp<P>, wanted: impl Fn(IpAddr) -> bool) -> bool {
        let mut was_member = false;
        self.0.retain(|(address, _), group| {
            let place = group.members.iter().position(|member| core::ptr::eq(&**member, qp));
            if let Some(place) = place.filter(|_| wanted(*address)) {
                #[expect(clippy::disallowed_methods, reason = "it was just found there")]
                group.members.remove(place);
                was_member = true;
            }
            !group.members.is_empty()
        });
        was_member
    }
}

impl<P: Platform> Driver<P> {
    /// Holds no lock between members.
    pub(crate) fn members(
        &self,
        group: IpAddr,
        sender: IpAddr,
    ) -> impl Iterator<Item = Shared<Qp<P>>> {
        let key = (group, sender.is_loopback());
        (0..).map_while(move |index| self.groups.read().0.get(&key)?.members.get(index).cloned())
    }
}

fn group_of(gid: Gid) -> Result<IpAddr, Status> {
    Some(gid.address()).filter(IpAddr::is_multicast).ok_or(Status::NOT_MULTICAST)
}

impl<P: Platform> Serve<P> for QpAttach {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let (driver, qp) = (&provider.driver, provider.objects.qp(self.qp)?);
        let (group, adapter) = (group_of(self.group)?, &qp.adapter);
        if qp.kind != QpKind::Datagram {
            return Err(Status::WRONG_QP_KIND);
        }
        adapter.check_present()?;
        let address = adapter.addresses().find(|address| address.is_ipv4() == group.is_ipv4());
        let address = address.ok_or(Status::NETWORK_UNREACHABLE)?;
        let socket = driver.host.network().join(irql, adapter.interface, address, group)?;
        let mut groups = driver.groups.lock();
        qp.check_alive()?;
        groups.add((group, adapter.is_loopback), &qp, socket).map(|()| Nothing {})
    }
}

impl<P: Platform> Serve<P> for QpDetach {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let (qp, group) = (provider.objects.qp(self.qp)?, group_of(self.group)?);
        let was_member = provider.driver.groups.lock().remove(&qp, |address| address == group);
        if was_member { Ok(Nothing {}) } else { Err(Status::INVALID_ADDRESS) }
    }
}
