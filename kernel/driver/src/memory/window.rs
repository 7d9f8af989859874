//! Memory windows: keys that work binds to a part of a region, and takes back.

use winverbs_abi::ring::{WorkStatus, ZERO_BASED};
use winverbs_abi::{Access, Handle, MwInfo, WindowKind};
use winverbs_framework::Shared;
use winverbs_roce::rc::{SendWork, WorkResult};

use super::keys::{Domain, Keyed, Keys};
use super::region::{Region, View};

pub(crate) struct Window {
    kind: WindowKind,
    pd: Handle,
    key: u32,
    pub(crate) view: Option<Shared<Region>>,
}

impl Window {
    pub(crate) fn new(kind: WindowKind, pd: Handle, key: u32) -> Self {
        Self { kind, pd, key, view: None }
    }

    pub(crate) fn info(&self) -> MwInfo {
        let mut info = MwInfo { key: self.key, ..MwInfo::default() };
        if let Some(view) = self.live_view() {
            (info.address, info.length) = (view.address, view.length as u64);
            info.access = view.access.bits();
        }
        info
    }

    fn live_view(&self) -> Option<&Shared<Region>> {
        self.view.as_ref().filter(|view| view.is_live())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InvalidatedBy {
    Owner,
    Peer,
}

impl Domain {
    /// A failure leaves the window as it was.
    pub(crate) fn bind<Ticket>(&self, keys: &mut Keys, work: &SendWork<Ticket>) -> WorkResult {
        let replaced = self.replace_view(keys, work).ok_or(WorkStatus::WindowBind)?;
        replaced.inspect(|view| view.revoke());
        Ok(())
    }

    pub(crate) fn invalidate(&self, keys: &mut Keys, key: u32, by: InvalidatedBy) -> WorkResult {
        let may_end =
            |view: &Shared<Region>| by == InvalidatedBy::Owner || view.is_only_for(self.qp);
        let view = match keys.get_mut(key) {
            Some(Keyed::Window(window))
                if (window.kind, window.pd, window.key) == (WindowKind::Two, self.pd, key) =>
            {
                window.view.take_if(|view| may_end(view))
            }
            _ => None,
        };
        view.map(|view| view.revoke()).ok_or(WorkStatus::LocalOperation)
    }

    /// `None` if the bind is refused, and else the view that it replaces.
    fn replace_view<Ticket>(
        &self,
        keys: &mut Keys,
        work: &SendWork<Ticket>,
    ) -> Option<Option<Shared<Region>>> {
        const REMOTE: Access =
            Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);
        let (key, region_key) = (work.remote_key, work.swap_or_add as u32);

        let region = match keys.get(region_key) {
            Some(Keyed::Region(region)) if (region.key, region.pd) == (region_key, self.pd) => {
                Some(region.clone())
            }
            _ => None,
        };
        let Some(Keyed::Window(window)) = keys.get_mut(key) else { return None };
        let is_type_one = window.kind == WindowKind::One;
        let view = View {
            key,
            address: work.remote_address,
            length: work.compare,
            access: Access::from_bits(work.immediate & !ZERO_BASED)? & REMOTE,
            is_zero_based: work.immediate & ZERO_BASED != 0,
            only_for: if is_type_one { Handle::NONE } else { self.qp },
        };
        let suits_kind = match is_type_one {
            true => !view.is_zero_based,
            false => view.length != 0 && window.live_view().is_none(),
        };
        if window.pd != self.pd || !suits_kind {
            return None;
        }
        let view = if view.length == 0 { None } else { Some(Region::view(&region?, &view)?) };
        window.key = key;
        Some(core::mem::replace(&mut window.view, view))
    }
}
