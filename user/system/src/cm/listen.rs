//! Listeners, and the endpoints that requests become.

use std::net::SocketAddr;
use std::sync::Arc;

use winverbs_abi::{Gid, limits};
use zerocopy::IntoBytes;

use super::{Endpoint, Inner, Stage};
use crate::device::addresses::is_of_machine;
use crate::failure::Result;
use crate::ffi::id::{CmEvent, Route};
use crate::operation::Operation;

impl Endpoint {
    /// The kernel gives us no way to have a peer ask again, so the backlog is always the longest.
    pub(crate) fn listen(&self, is_local_only: bool) -> Result<()> {
        self.update(|inner| {
            inner.require(&[Stage::Bound])?;
            inner.id()?.listen(limits::BACKLOG)?;
            // The address that stands for a loopback one is open to the network.
            inner.is_local_only = is_local_only || inner.info.local.ip.address().is_loopback();
            inner.stage = Stage::Listening;
            Ok(())
        })
    }

    pub(crate) fn wait_for_request(&self, operation: &Arc<Operation>) -> Result<()> {
        self.update(|inner| {
            inner.require(&[Stage::Listening])?;
            inner.waiting.request.add(operation);
            inner.hand_over();
            Ok(())
        })
    }

    /// Makes `new` the endpoint of a request. Tells whether the listener has taken it.
    pub(crate) fn handle_request(&self, mut event: CmEvent, new: &Arc<Self>) -> bool {
        let (mut listener, Some(mut id)) = (self.inner.lock(), event.request.take()) else {
            return false;
        };
        let (route, mut inner) = (id.route(), new.inner.lock());
        id.report_to(inner.info.endpoint);
        (inner.id, inner.options, inner.stage) =
            (Some(id), listener.options, Stage::RequestReceived);
        let is_welcome = listener.stage == Stage::Listening
            && listener.backlog.len() < limits::BACKLOG as usize
            && inner.note_device(&self.manager).is_ok()
            && (!listener.is_local_only || self.is_from_this_machine(&inner, &route));
        if !is_welcome {
            // The id's end would reject a connection, but leave a lookup to time out.
            let _ = inner.id().and_then(|id| id.reject(&[]));
            return false;
        }
        inner.info.peer = route.peer.into();
        if listener.info.local.ip.address().is_loopback() {
            inner.info.local = listener.info.local;
            inner.info.peer =
                SocketAddr::new(listener.info.local.ip.address(), route.peer.port()).into();
        }
        inner.note_offer(&event);
        drop(inner);
        listener.backlog.push_back(new.clone());
        listener.hand_over();
        true
    }

    /// A request states its sender's IP address itself, so we check where the reply would go too.
    fn is_from_this_machine(&self, request: &Inner, route: &Route) -> bool {
        let entries = self
            .manager
            .devices
            .all()
            .into_iter()
            .flat_map(|it| it.gid_entries().unwrap_or_default());
        let mut gids = entries.map(|entry| Gid::from(entry.gid));
        let has_no_path = request.is_datagram() || request.device().is_ok_and(|it| it.is_iwarp);
        is_of_machine(route.peer.ip()) && (has_no_path || gids.any(|gid| gid == route.peer_gid))
    }
}

impl Inner {
    fn hand_over(&mut self) {
        while let Some(oldest) = self.backlog.front()
            && self.waiting.request.end_oldest(oldest.info().as_bytes())
        {
            self.backlog.pop_front();
        }
    }
}
