//! Memory windows: keys that work binds to a part of a region, and takes back.

use winverbs_abi::ring::{WorkStatus, ZERO_BASED};
use winverbs_abi::{Access, Handle, MwCreate, MwCreated, MwInfo, MwQuery, Status, WindowKind};
use winverbs_framework::{Passive, Platform, Shared};
use winverbs_roce::rc::{SendWork, WorkResult};

use crate::Provider;
use crate::ioctl::dispatch::Serve;
use crate::ioctl::objects::Object;
use crate::memory::keys::{Domain, Keyed, index_of};
use crate::memory::region::{Region, View};

pub(crate) struct Window<P: Platform> {
    kind: WindowKind,
    pd: Handle,
    key: u32,
    pub(crate) view: Option<Shared<Region<P>>>,
}

impl<P: Platform> Window<P> {
    /// A view dies with its region.
    fn live_view(&self) -> Option<&Shared<Region<P>>> {
        self.view.as_ref().filter(|view| view.is_live())
    }
}

/// Who asks for an invalidation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    Owner,
    Peer,
}

impl<P: Platform> Domain<P> {
    /// A failure leaves the window as it was.
    pub(crate) fn bind<Ticket>(&self, work: &SendWork<Ticket>) -> WorkResult {
        let replaced = self.replace_view(work).ok_or(WorkStatus::WindowBind)?;
        replaced.inspect(|view| view.revoke());
        Ok(())
    }

    /// On return no access through the window is in progress.
    pub(crate) fn invalidate(&self, key: u32, asker: Asker) -> WorkResult {
        let may_end = |view: &Shared<Region<P>>| asker == Asker::Owner || view.is_only_for(self.qp);
        let view = match self.keys.0.lock().get_mut(&index_of(key)) {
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
    fn replace_view<Ticket>(&self, work: &SendWork<Ticket>) -> Option<Option<Shared<Region<P>>>> {
        const REMOTE: Access =
            Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);
        let (key, region_key) = (work.remote_key, work.swap_or_add as u32);
        let mut keys = self.keys.0.lock();
        let region = match keys.get(&index_of(region_key)) {
            Some(Keyed::Region(region)) if (region.key, region.pd) == (region_key, self.pd) => {
                Some(region.clone())
            }
            _ => None,
        };
        let Some(Keyed::Window(window)) = keys.get_mut(&index_of(key)) else { return None };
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

impl<P: Platform> Serve<P> for MwCreate {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<MwCreated, Status> {
        provider.objects.pd(self.pd)?.adapter.check_present()?;
        let kind = WindowKind::from_code(self.kind).ok_or(Status::INVALID_PARAMETER)?;
        let window = |key| Ok(Keyed::Window(Window { kind, pd: self.pd, key, view: None }));
        let mut key = 0;
        let handle = provider.objects.insert([self.pd], |_| {
            key = provider.keys.add(&provider.driver.host, window)?;
            Ok(Object::Window { key })
        })?;
        Ok(MwCreated { handle, key, reserved: 0 })
    }
}

impl<P: Platform> Serve<P> for MwQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<MwInfo, Status> {
        let Object::Window { key } = provider.objects.get(self.window)? else {
            return Err(Status::NOT_FOUND);
        };
        let keys = provider.keys.0.read();
        let Some(Keyed::Window(window)) = keys.get(&index_of(key)) else {
            return Err(Status::NOT_FOUND);
        };
        let mut info = MwInfo { key: window.key, ..MwInfo::default() };
        if let Some(view) = window.live_view() {
            (info.address, info.length) = (view.address, view.length as u64);
            info.access = view.access.bits();
        }
        Ok(info)
    }
}
