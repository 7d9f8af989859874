//! A provider's handles and pins.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use winverbs_abi::{Handle, PinPages, Status};
use winverbs_locks::Mutex;

use crate::cm::Endpoint;
use crate::failure::Result;
use crate::queue::QueuePair;

type Object = Arc<dyn Any + Send + Sync>;

/// Objects keep their parents alive, and end with their last owner. No device is called under a lock here.
#[derive(Default)]
pub(super) struct Objects {
    by_handle: Mutex<HashMap<Handle, Object>>,
    /// Each with the regions in it.
    pins: Mutex<HashMap<u64, (PinPages, Vec<Handle>)>>,
    last_handle: AtomicU64,
}

impl Objects {
    pub(super) fn add<T: Any + Send + Sync>(
        &self,
        create: impl FnOnce(Handle) -> Result<Arc<T>>,
    ) -> Result<(Handle, Arc<T>)> {
        let handle = Handle(self.last_handle.fetch_add(1, Relaxed) + 1);
        let object = create(handle)?;
        self.by_handle.lock().insert(handle, object.clone());
        Ok((handle, object))
    }

    pub(super) fn get<T: Any + Send + Sync>(&self, handle: Handle) -> Result<Arc<T>> {
        let object = self.by_handle.lock().get(&handle).cloned();
        Ok(object.and_then(|object| object.downcast().ok()).ok_or(Status::NOT_FOUND)?)
    }

    /// Nothing for [`Handle::NONE`].
    pub(super) fn get_optional<T: Any + Send + Sync>(
        &self,
        handle: Handle,
    ) -> Result<Option<Arc<T>>> {
        (handle != Handle::NONE).then(|| self.get(handle)).transpose()
    }

    pub(super) fn all<T: Any + Send + Sync>(&self) -> Vec<Arc<T>> {
        let by_handle = self.by_handle.lock();
        by_handle.values().filter_map(|object| object.clone().downcast().ok()).collect()
    }

    pub(super) fn destroy(&self, handle: Handle) {
        let Some(object) = self.by_handle.lock().remove(&handle) else { return };
        // The program can see the end of these two, so it must not wait for another owner.
        if let Some(qp) = object.downcast_ref::<QueuePair>() {
            qp.destroy();
        } else if let Some(endpoint) = object.downcast_ref::<Endpoint>() {
            endpoint.destroy().iter().for_each(|request| self.destroy(request.handle()));
        }
    }

    pub(super) fn pin(&self, pages: PinPages) {
        self.pins.lock().insert(pages.pin, (pages, Vec::new()));
    }

    /// The bytes at `offset` in a pin, for the region that will have the handle `region`.
    pub(super) fn claim(
        &self,
        pin: u64,
        offset: u64,
        length: u64,
        region: Handle,
    ) -> Result<*mut [u8]> {
        let mut pins = self.pins.lock();
        let (pages, regions) = pins.get_mut(&pin).ok_or(Status::NOT_FOUND)?;
        if offset.checked_add(length.max(1)).is_none_or(|end| end > pages.length) {
            return Err(Status::INVALID_PARAMETER.into());
        }
        regions.push(region);
        let start = std::ptr::with_exposed_provenance_mut((pages.address + offset) as usize);
        Ok(std::ptr::slice_from_raw_parts_mut(start, length as usize))
    }

    /// Nothing but this table holds a region, so the device's access has ended when this returns.
    pub(super) fn unpin(&self, pin: u64) {
        let removed = self.pins.lock().remove(&pin);
        removed
            .into_iter()
            .flat_map(|(_, regions)| regions)
            .for_each(|region| self.destroy(region));
    }
}
