//! Domains, and the regions and windows in them.

pub(crate) mod pages;
mod region;
mod window;

use std::sync::Arc;

use foldhash::HashMap;
use winverbs_abi::Access;
use winverbs_locks::Mutex;

use crate::device::Device;
use crate::failure::Result;
use crate::ffi::{Foreign, ibv_mr, ibv_pd};
pub(crate) use region::Region;
pub use window::Window;
use window::WindowState;

/// Invariant: `raw` is valid until this is dropped.
pub(crate) struct Domain {
    pub(crate) device: Arc<Device>,
    pub(crate) raw: Foreign<ibv_pd>,
    keys: Mutex<Keys>,
}

/// The library's work names regions and windows by key, where a bind needs the objects.
///
/// Invariant: each is valid for as long as it is in here.
#[derive(Default)]
struct Keys {
    /// By local key.
    regions: HashMap<u32, (Foreign<ibv_mr>, Access)>,
    /// By the key without its low byte.
    windows: HashMap<u32, WindowState>,
}

impl Domain {
    pub(crate) fn new(device: Arc<Device>) -> Result<Self> {
        // SAFETY: the context is valid.
        let raw = unsafe { (device.libraries.ibv_alloc_pd)(device.context.raw.0) };
        let raw = device.made("ibv_alloc_pd", "protection domains", raw)?;
        Ok(Self { device, raw, keys: Mutex::default() })
    }

    pub(crate) fn access_of(&self, local_key: u32) -> Access {
        self.keys.lock().regions.get(&local_key).map_or(Access::empty(), |(_, access)| *access)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its objects keep it alive, so they have gone.
        unsafe { (self.device.libraries.ibv_dealloc_pd)(self.raw.0) };
    }
}
