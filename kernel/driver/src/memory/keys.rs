//! What keys stand for, and the check that every access goes through.

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Access, Handle, OutOfBounds, Span, Status};
use winverbs_framework::heap::Map;
use winverbs_framework::{Lock, Platform, Shared};

use crate::memory::region::Region;
use crate::memory::window::Window;

pub(crate) enum Keyed<P: Platform> {
    Region(Shared<Region<P>>),
    Window(Window<P>),
}

/// One provider's regions and windows, by the [`index_of`] their keys.
pub(crate) struct Keys<P: Platform>(pub(crate) Lock<P, Map<u32, Keyed<P>>>);

/// The specification leaves the low byte to the key's owner.
pub(crate) const fn index_of(key: u32) -> u32 {
    key >> 8
}

impl<P: Platform> Keys<P> {
    pub(crate) fn new(host: &P) -> Self {
        Self(Lock::new(Map::new(host.random())))
    }

    /// Adds what `make` builds for a key that no peer can predict, and returns that key.
    pub(crate) fn add(
        &self,
        host: &P,
        make: impl FnOnce(u32) -> Result<Keyed<P>, Status>,
    ) -> Result<u32, Status> {
        let mut keys = self.0.lock();
        // The object limit keeps the space at most a sixteenth full.
        let mut random_keys = core::iter::repeat_with(|| host.random() as u32).take(64);
        let key = random_keys.find(|key| index_of(*key) != 0 && !keys.contains(&index_of(*key)));
        let key = key.ok_or(Status::INSUFFICIENT_RESOURCES)?;
        keys.insert(index_of(key), make(key)?).map(|()| key)
    }

    /// On return no access with the key is in progress, and none can begin.
    pub(crate) fn remove(&self, key: u32) {
        let removed = self.0.lock().remove(&index_of(key));
        removed.as_ref().and_then(Keyed::memory).inspect(|memory| memory.revoke());
    }

    pub(crate) fn memory(&self, key: u32) -> Option<Shared<Region<P>>> {
        self.0.read().get(&index_of(key))?.memory().cloned()
    }
}

impl<P: Platform> Keyed<P> {
    pub(crate) fn memory(&self) -> Option<&Shared<Region<P>>> {
        match self {
            Self::Region(region) => Some(region),
            Self::Window(window) => window.view.as_ref(),
        }
    }
}

/// A queue pair's way to the memory of its domain.
pub(crate) struct Domain<P: Platform> {
    pub(crate) keys: Shared<Keys<P>>,
    pub(crate) pd: Handle,
    pub(crate) qp: Handle,
    /// Saves the shared table's lock: one for sources, one for targets.
    recent: [Option<Shared<Region<P>>>; 2],
}

impl<P: Platform> Domain<P> {
    pub(crate) fn new(keys: Shared<Keys<P>>, pd: Handle) -> Self {
        Self { keys, pd, qp: Handle::NONE, recent: [None, None] }
    }

    /// Lends a range after checking its key, domain, rights and bounds.
    #[inline]
    pub(crate) fn access<T>(
        &mut self,
        key: u32,
        address: u64,
        length: usize,
        rights: Access,
        access: impl FnOnce(Span<'_>) -> Result<T, OutOfBounds>,
    ) -> Result<T, WorkStatus> {
        let [source, target] = &mut self.recent;
        let recent = if rights.writes() { target } else { source };
        if recent.as_ref().is_none_or(|old| old.key != key || !old.is_live()) {
            *recent = self.keys.memory(key);
        }
        let permitted = recent.as_ref().filter(|region| {
            region.key == key && region.pd == self.pd && region.permits(rights, self.qp)
        });
        let done = permitted.and_then(|region| region.lend(address, length, access));
        done.ok_or(WorkStatus::LocalProtection)
    }
}
