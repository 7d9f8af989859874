//! Registered memory.

use std::sync::Arc;

use winverbs_abi::{Access, Status};

use super::Domain;
use crate::failure::Result;

/// Dropping it ends the device's access.
pub(crate) struct Region {
    domain: Arc<Domain>,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
}

impl Region {
    /// Work names the first byte by `address`.
    ///
    /// # Safety
    /// Until the result is dropped, the device may use the memory as `access` allows.
    pub(crate) unsafe fn new(
        domain: &Arc<Domain>,
        memory: *mut [u8],
        mut address: u64,
        mut access: Access,
    ) -> Result<Self> {
        let device = &domain.device;
        let wraps = address.checked_add(memory.len() as u64).is_none();
        if wraps || access.writes() && !access.contains(Access::LOCAL_WRITE) {
            return Err(Status::INVALID_PARAMETER.into());
        }
        if access.contains(Access::WINDOW_BIND) && device.limits.max_mw <= 0 {
            return Err(device.lacks("memory windows"));
        }
        // The kernel registers no empty range. An empty region lies in a byte of the library's own.
        if memory.is_empty() {
            (address, access) =
                (memory.addr() as u64, access & (Access::LOCAL_WRITE | Access::WINDOW_BIND));
        }
        if (address ^ memory.addr() as u64) & (rustix::param::page_size() as u64 - 1) != 0 {
            return Err(
                device.lacks("remote addresses that lie elsewhere in a page than their memory")
            );
        }
        let (register, length) = (device.libraries.ibv_reg_mr_iova, memory.len().max(1));
        // SAFETY: the domain is valid, and the caller answers for the memory.
        let raw = unsafe { register(domain.raw.0, memory.cast(), length, address, access.bits()) };
        let raw = device.made("ibv_reg_mr", "regions with those rights", raw)?;
        // SAFETY: it has just been made.
        let (local_key, remote_key) = unsafe { ((*raw.0).lkey, (*raw.0).rkey) };
        domain.keys.lock().regions.insert(local_key, (raw, access));
        Ok(Self { domain: domain.clone(), local_key, remote_key })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some((raw, access)) = self.domain.keys.lock().regions.remove(&self.local_key) else {
            return;
        };
        // SAFETY: it has left the table, so nothing else uses it, and a failure leaves it valid.
        let deregister = || unsafe { (self.domain.device.libraries.ibv_dereg_mr)(raw.0) } == 0;
        let is_gone = deregister();
        if access.contains(Access::WINDOW_BIND) {
            // A device refuses while a window is bound, and only work or its end unbinds one.
            self.domain.release_windows(self.local_key, !is_gone);
            let _ = is_gone || deregister();
        }
    }
}
