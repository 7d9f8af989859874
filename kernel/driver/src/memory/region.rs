//! Memory regions.

use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use winverbs_abi::{
    Access, Handle, MrInfo, MrQuery, MrRegister, MrRegistered, OutOfBounds, Span, Status,
};
use winverbs_framework::{Passive, Pin, Platform, Shared, heap};

use crate::Provider;
use crate::ioctl::dispatch::Serve;
use crate::ioctl::objects::Object;
use crate::memory::keys::Keyed;

/// A range of a pin with its key and rights: a region, or the view of one that a window gives.
pub(crate) struct Region<P: Platform> {
    pub(crate) key: u32,
    pub(crate) pd: Handle,
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(crate) access: Access,
    pin: Shared<Pin<P>>,
    offset: usize,
    /// Read under the pin's lock, which orders it against revocation.
    is_revoked: AtomicBool,
    /// For a view: its region, and the only queue pair that it serves, if any.
    view_of: Option<(Shared<Self>, Handle)>,
    views: AtomicU32,
}

/// What a window is to show of a region.
pub(crate) struct View {
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) access: Access,
    pub(crate) is_zero_based: bool,
    pub(crate) only_for: Handle,
}

impl<P: Platform> Region<P> {
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        let is_revoked = |region: &Self| region.is_revoked.load(Relaxed);
        !is_revoked(self) && self.view_of.as_ref().is_none_or(|(whole, _)| !is_revoked(whole))
    }

    /// A view is for the peer alone.
    #[inline]
    pub(crate) fn permits(&self, rights: Access, qp: Handle) -> bool {
        let serves = |only_for: Handle| only_for == Handle::NONE || only_for == qp;
        self.access.contains(rights)
            && self.view_of.as_ref().is_none_or(|(_, only)| !rights.is_empty() && serves(*only))
    }

    pub(crate) fn is_only_for(&self, qp: Handle) -> bool {
        self.view_of.as_ref().is_some_and(|(_, only_for)| *only_for == qp)
    }

    /// `None` if the range is out of bounds or revoked. It checks no right.
    #[inline]
    pub(crate) fn lend<T>(
        &self,
        address: u64,
        length: usize,
        access: impl FnOnce(Span<'_>) -> Result<T, OutOfBounds>,
    ) -> Option<T> {
        let start = usize::try_from(address.checked_sub(self.address)?).ok()?;
        self.pin.access(|pages| {
            let whole = pages.part(self.offset, self.length).ok().filter(|_| self.is_live())?;
            whole.part(start, length).and_then(access).ok()
        })?
    }

    /// On return no access is in progress, and none can begin.
    pub(crate) fn revoke(&self) {
        if !self.is_revoked.swap(true, Relaxed)
            && let Some((whole, _)) = &self.view_of
        {
            whole.views.fetch_sub(1, Relaxed);
        }
        self.pin.drain();
    }

    /// `None` if the region does not allow it, or memory is short.
    pub(crate) fn view(whole: &Shared<Self>, view: &View) -> Option<Shared<Self>> {
        let start = view.address.checked_sub(whole.address)?;
        let is_allowed = start.checked_add(view.length)? <= whole.length as u64
            && whole.access.contains(Access::WINDOW_BIND)
            && (whole.access.contains(Access::LOCAL_WRITE) || !view.access.writes());
        let shown = is_allowed.then(|| Self {
            key: view.key,
            pd: whole.pd,
            address: if view.is_zero_based { 0 } else { view.address },
            length: view.length as usize,
            access: view.access,
            pin: whole.pin.clone(),
            offset: whole.offset + start as usize,
            is_revoked: AtomicBool::new(false),
            view_of: Some((whole.clone(), view.only_for)),
            views: AtomicU32::new(0),
        });
        let shown = heap::share(shown?).ok()?;
        whole.views.fetch_add(1, Relaxed);
        Some(shown)
    }
}

impl<P: Platform> Serve<P> for MrRegister {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<MrRegistered, Status> {
        provider.objects.pd(self.pd)?.adapter.check_present()?;
        let pin = provider.objects.pin(self.pin)?;
        let access = Access::from_bits(self.access).ok_or(Status::INVALID_PARAMETER)?;
        let fits =
            self.offset.checked_add(self.length).is_some_and(|end| end <= pin.length() as u64)
                && self.address.checked_add(self.length).is_some();
        if !fits || access.writes() != access.contains(Access::LOCAL_WRITE) {
            return Err(Status::INVALID_PARAMETER);
        }
        if access.writes() && !pin.is_writable() {
            return Err(Status::ACCESS_VIOLATION);
        }
        let region = |key| {
            heap::share(Region {
                key,
                pd: self.pd,
                pin,
                offset: self.offset as usize,
                length: self.length as usize,
                address: self.address,
                access,
                is_revoked: AtomicBool::new(false),
                view_of: None,
                views: AtomicU32::new(0),
            })
        };
        let mut key = 0;
        let handle = provider.objects.insert([self.pd], |_| {
            key = provider.keys.add(&provider.driver.host, |key| region(key).map(Keyed::Region))?;
            Ok(Object::Region { key })
        })?;
        Ok(MrRegistered { handle, local_key: key, remote_key: key })
    }
}

impl<P: Platform> Serve<P> for MrQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<MrInfo, Status> {
        let Object::Region { key } = provider.objects.get(self.region)? else {
            return Err(Status::NOT_FOUND);
        };
        let region = provider.keys.memory(key).ok_or(Status::NOT_FOUND)?;
        Ok(MrInfo { bound_windows: region.views.load(Relaxed), reserved: [0; _] })
    }
}
