//! Pinned memory with a key.

use std::sync::Arc;

use winverbs_abi::{Access, Handle, MrRegister};

use crate::host::pages::Pages;
use crate::host::session::Object;
use crate::{ProtectionDomain, Result};

/// A memory region in the driver.
pub(crate) struct Registered {
    pub(crate) object: Object,
    pub(crate) pages: Pages,
    pub(crate) pd: ProtectionDomain,
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
    may_have_windows: bool,
}

pub(crate) const REGISTER: &str = "register memory";

impl Registered {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        pages: Pages,
        length: usize,
        access: Access,
        address: Option<u64>,
        replaces: Handle,
    ) -> Result<Self> {
        let (Object { session, handle }, address) =
            (pd.object(), address.unwrap_or(pages.address()));
        let register = MrRegister {
            pd: *handle,
            replaces,
            pin: pages.pin_id(),
            length: length as u64,
            address,
            access: access.bits(),
            ..MrRegister::default()
        };
        let region = session.call(REGISTER, register)?;
        Ok(Self {
            object: session.own(region.handle),
            pages,
            pd: pd.clone(),
            address,
            length,
            local_key: region.local_key,
            remote_key: region.remote_key,
            may_have_windows: access.contains(Access::WINDOW_BIND),
        })
    }

    pub(crate) fn allocate(
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        address: Option<u64>,
    ) -> Result<Arc<Self>> {
        let pages =
            Pages::allocate_for(&pd.object().session, REGISTER, length, address.unwrap_or(0))?;
        Self::new(pd, pages, length, access, address, Handle::NONE).map(Arc::new)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // The end of the pin, which follows, ends all access. Only a destroy unbinds windows.
        if !self.may_have_windows {
            self.object.destroy_later();
        }
    }
}
