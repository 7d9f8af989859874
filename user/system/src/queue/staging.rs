//! Inline data that is longer than the device takes.

use std::ptr::NonNull;
use std::sync::Arc;

use winverbs_abi::ring::Segment;
use winverbs_abi::{Access, Status};

use crate::failure::Result;
use crate::ffi::Foreign;
use crate::memory::{Domain, Region, pages};

/// Registered room for it, with a place for each send.
pub(super) struct Staging {
    region: Option<Region>,
    memory: Foreign<u8>,
    places: usize,
    place_bytes: usize,
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: `allocate` has made it, with this size.
        unsafe {
            pages::free(NonNull::new_unchecked(self.memory.0), self.places * self.place_bytes)
        };
    }
}

impl Staging {
    pub(super) fn new(domain: &Arc<Domain>, place_bytes: usize, depth: u32) -> Result<Self> {
        let places = depth as usize;
        let start =
            pages::allocate(places * place_bytes).ok_or(Status::INSUFFICIENT_RESOURCES)?.as_ptr();
        let mut staging = Self { region: None, memory: Foreign(start), places, place_bytes };
        let memory = std::ptr::slice_from_raw_parts_mut(start, places * place_bytes);
        // SAFETY: the device only reads it, and the region goes before the memory.
        staging.region =
            Some(unsafe { Region::new(domain, memory, start.addr() as u64, Access::empty()) }?);
        Ok(staging)
    }

    /// # Safety
    /// `data` must be readable, and the earlier work with this place must have completed.
    pub(super) unsafe fn copy(&self, place: usize, data: &Segment) -> Segment {
        let place = self.memory.0.wrapping_add(place % self.places * self.place_bytes);
        let (from, length) =
            (std::ptr::with_exposed_provenance(data.address as usize), data.length as usize);
        assert!(length <= self.place_bytes, "the library has checked the inline data's length");
        // SAFETY: it fits the place, and the caller promises the rest.
        unsafe { place.copy_from_nonoverlapping(from, length) };
        let key = self.region.as_ref().map_or(0, |region| region.local_key);
        Segment { address: place.addr() as u64, length: data.length, key }
    }
}
