//! Receiving what is sent to a group.

use std::net::IpAddr;
use std::sync::Arc;

use winverbs_abi::{Handle, QpAttach, QpDetach};

use super::QueuePair;
use crate::Result;
use crate::host::session::Session;

/// A queue pair's place in a multicast group, which ends when this or the queue pair is dropped.
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    session: Arc<Session>,
    qp: Handle,
    group: IpAddr,
}

impl QueuePair {
    /// Has a datagram queue pair receive what is sent to an IP multicast group on its device, from
    /// this process too. Attaching again changes nothing.
    pub fn attach_multicast(&self, group: IpAddr) -> Result<()> {
        let attach = QpAttach { qp: self.object.handle, group: group.into() };
        let result = self.object.session.call("join a group", attach);
        result.map(drop).map_err(|error| error.doing(format!("join the group {group}")))
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    pub fn detach_multicast(&self, group: IpAddr) -> Result<()> {
        let detach = QpDetach { qp: self.object.handle, group: group.into() };
        let result = self.object.session.call("leave a group", detach);
        result.map(drop).map_err(|error| error.doing(format!("leave the group {group}")))
    }

    /// Attaches, until the result is dropped.
    pub fn multicast_membership(&self, group: IpAddr) -> Result<Membership> {
        self.attach_multicast(group)?;
        Ok(Membership { session: self.object.session.clone(), qp: self.object.handle, group })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // It fails only if the queue pair has gone or left.
        let _ =
            self.session.call("leave a group", QpDetach { qp: self.qp, group: self.group.into() });
    }
}

debug_as!(Membership, |it| "Membership({})", it.group);
