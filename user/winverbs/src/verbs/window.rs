//! Memory windows.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use winverbs_abi::{Access, MwCreate, MwQuery, WindowKind};

use crate::host::session::Object;
use crate::raw::{self, WindowRange};
use crate::{ProtectionDomain, RemoteMemory, Result, SendWork, Slice};

/// A key for the peer that posted work points at a part of a region, and takes back, with no call
/// to the driver. Dropping the window or the region ends the peer's access at once.
///
/// ```
/// # use winverbs::*;
/// # fn lend(qp: &QueuePair) -> Result<()> {
/// let region = qp.pd().create_region(4096, Access::LOCAL_WRITE | Access::WINDOW_BIND)?;
/// let window = qp.pd().create_window(WindowKind::Two)?;
/// let (bind, remote) = window.bind(region.slice(512, 64)?, Access::REMOTE_WRITE);
/// qp.post_send(bind)?;
/// qp.post_send(SendWork::send(Memory::inline(&remote.to_bytes())))?;
/// // Once the peer has written:
/// qp.post_send(SendWork::invalidate(remote.key))?;
/// # Ok(()) }
/// ```
pub struct MemoryWindow {
    object: Object,
    first_key: u32,
    binds: AtomicU8,
    /// A device has rules of its own for the keys.
    #[cfg(all(feature = "system", target_os = "linux"))]
    direct: Option<std::sync::Arc<winverbs_system::Window>>,
    _pd: ProtectionDomain,
}

/// What a bound window shows to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowBinding {
    /// How the peer names the first byte.
    pub remote: RemoteMemory,
    /// In bytes.
    pub length: usize,
    /// The peer's rights.
    pub access: Access,
}

impl ProtectionDomain {
    /// An unbound memory window.
    pub fn create_window(&self, kind: WindowKind) -> Result<MemoryWindow> {
        let Object { session, handle } = self.object();
        let create = MwCreate { pd: *handle, kind: kind as u8, ..MwCreate::default() };
        let created = session.call("create a memory window", create)?;
        let object = session.own(created.handle);
        Ok(MemoryWindow {
            object,
            first_key: created.key,
            binds: 0.into(),
            #[cfg(all(feature = "system", target_os = "linux"))]
            direct: session.host.system().and_then(|system| system.window(created.handle).ok()),
            _pd: self.clone(),
        })
    }
}

impl MemoryWindow {
    /// Its first key. Each binding has a key that differs from this in the low byte alone. On the system
    /// host it gets another if its region is dropped while it is bound.
    pub fn key(&self) -> u32 {
        #[cfg(all(feature = "system", target_os = "linux"))]
        if let Some(window) = &self.direct {
            return window.key();
        }
        self.first_key
    }

    fn next_key(&self) -> u32 {
        #[cfg(all(feature = "system", target_os = "linux"))]
        if let Some(window) = &self.direct {
            return window.next_key();
        }
        self.first_key ^ u32::from(self.binds.fetch_add(1, Relaxed).wrapping_add(1))
    }

    /// Work that binds the window, and what the peer may use once that work is done. The slice's
    /// region needs [`Access::WINDOW_BIND`], and `LOCAL_WRITE` if the peer is to change it. A key
    /// comes again after 256 bindings. On the system host, post each bind of a window of type 1 before
    /// making the next.
    pub fn bind(&self, slice: Slice, access: Access) -> (SendWork<'static>, RemoteMemory) {
        let (key, (address, region_key, length)) = (self.next_key(), slice.place());
        let range =
            WindowRange { region_key, address, length: length as u64, is_zero_based: false };
        (
            SendWork { memory: slice.into(), ..raw::bind(key, range, access) },
            RemoteMemory { address, key },
        )
    }

    /// Asks the driver what the window is bound to.
    pub fn query(&self) -> Result<Option<WindowBinding>> {
        let Object { session, handle } = &self.object;
        let info = session.call("query the memory window", MwQuery { window: *handle })?;
        Ok((info.length != 0).then_some(WindowBinding {
            remote: RemoteMemory { address: info.address, key: info.key },
            length: info.length as usize,
            access: Access::from_bits_retain(info.access),
        }))
    }
}

debug_as!(MemoryWindow, |_it| "MemoryWindow");
