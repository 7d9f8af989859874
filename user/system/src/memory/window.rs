//! Memory windows.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use winverbs_abi::{Status, WindowKind};

use super::{Domain, Keys};
use crate::failure::{Failure, Result};
use crate::ffi::*;

/// A memory window. It gets a new key if a region is dropped that it may be bound to.
pub struct Window {
    domain: Arc<Domain>,
    kind: WindowKind,
    key: Arc<AtomicU32>,
    binds: AtomicU32,
}

pub(super) struct WindowState {
    raw: Foreign<ibv_mw>,
    kind: WindowKind,
    /// The first key of `raw`.
    key: Arc<AtomicU32>,
    /// The local keys of the regions that it may be bound to.
    regions: Vec<u32>,
}

/// The key that follows, as `ibv_inc_rkey` has it.
fn advanced(key: u32, steps: u32) -> u32 {
    key & !0xFF | key.wrapping_add(steps) & 0xFF
}

impl Window {
    pub(crate) fn new(domain: &Arc<Domain>, kind: WindowKind) -> Result<Self> {
        let key = Arc::default();
        domain.add_window(&mut domain.keys.lock(), kind, Arc::clone(&key))?;
        Ok(Self { domain: domain.clone(), kind, key, binds: 0.into() })
    }

    pub fn key(&self) -> u32 {
        self.key.load(Relaxed)
    }

    /// The key for its next bind. The device chooses that of a window of type 1.
    pub fn next_key(&self) -> u32 {
        let keys = self.domain.keys.lock();
        match keys.windows.get(&(self.key() >> 8)).filter(|_| self.kind == WindowKind::One) {
            // SAFETY: it is in the table.
            Some(window) => advanced(unsafe { (*window.raw.0).rkey }, 1),
            None => advanced(self.key(), self.binds.fetch_add(1, Relaxed).wrapping_add(1)),
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let mut keys = self.domain.keys.lock();
        let (index, own) = (self.key() >> 8, |it: &WindowState| Arc::ptr_eq(&it.key, &self.key));
        if keys.windows.get(&index).is_some_and(own) {
            keys.windows.remove(&index).into_iter().for_each(|window| self.domain.free(&window));
        }
    }
}

impl Domain {
    fn add_window(&self, keys: &mut Keys, kind: WindowKind, key: Arc<AtomicU32>) -> Result<()> {
        let (device, feature) = (&self.device, format!("memory windows of type {}", kind as u8));
        let is_known = kind == WindowKind::One
            || device.has(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
        let allocate =
            device.operations().alloc_mw.filter(|_| is_known && device.limits.max_mw > 0);
        // SAFETY: the domain is valid.
        let raw =
            unsafe { allocate.ok_or_else(|| device.lacks(&feature))?(self.raw.0, kind as u32) };
        let raw = device.made("ibv_alloc_mw", &feature, raw)?;
        // SAFETY: it has just been made.
        let first = unsafe { (*raw.0).rkey };
        key.store(first, Relaxed);
        keys.windows.insert(first >> 8, WindowState { raw, kind, key, regions: Vec::new() });
        Ok(())
    }

    /// For one that has left the table.
    fn free(&self, window: &WindowState) {
        // SAFETY: nothing else uses it any more.
        self.device.operations().dealloc_mw.map(|free| unsafe { free(window.raw.0) });
    }

    /// Forgets a region. With `must_unbind`, each window that may be bound to it is made anew.
    pub(super) fn release_windows(&self, region: u32, must_unbind: bool) {
        let mut keys = self.keys.lock();
        let is_in_the_way = |_: &u32, window: &mut WindowState| {
            let place = window.regions.iter().position(|key| *key == region);
            place.map(|place| window.regions.swap_remove(place)).is_some() && must_unbind
        };
        for (_, window) in keys.windows.extract_if(is_in_the_way).collect::<Vec<_>>() {
            self.free(&window);
            // After a failure its binds are refused.
            let _ = self.add_window(&mut keys, window.kind, window.key);
        }
    }

    /// Has `post` send work that gives a window `key`, and shows the region with that local key.
    /// It gets the window's kind too, and both objects stay valid while it runs.
    pub(crate) fn bind(
        &self,
        key: u32,
        region: u32,
        post: impl FnOnce(WindowKind, *mut ibv_mw, *mut ibv_mr) -> Result<()>,
    ) -> Result<()> {
        let refusal = |detail| Failure::new(Status::INVALID_PARAMETER, detail);
        let Keys { regions, windows } = &mut *self.keys.lock();
        let window = windows.get_mut(&(key >> 8));
        let window = window.ok_or_else(|| refusal("the domain has no window with that key"))?;
        let (memory, _) = regions
            .get(&region)
            .ok_or_else(|| refusal("the window's domain has no such region"))?;
        // SAFETY: it is in the table.
        if window.kind == WindowKind::One && key != advanced(unsafe { (*window.raw.0).rkey }, 1) {
            return Err(refusal("post each bind of a window of type 1 before making the next"));
        }
        post(window.kind, window.raw.0, memory.0)?;
        // SAFETY: it is in the table. For type 2, libibverbs leaves this to the program.
        unsafe { (*window.raw.0).rkey = key };
        if !window.regions.contains(&region) {
            window.regions.push(region);
        }
        Ok(())
    }
}
