//! Which ports of a node are congested.

use alloc::vec::Vec;

use winverbs_abi::Status;
use winverbs_framework::heap;

use crate::wire::MAP_BYTES;

/// In the form in which it travels.
pub(crate) struct CongestionMap {
    bytes: Vec<u8>,
    congested_ports: u32,
}

/// The bit of a port in a mask of 64.
pub(crate) const fn mask_of(port: u16) -> u64 {
    1 << (port % 64)
}

impl CongestionMap {
    pub(crate) fn new() -> Result<Self, Status> {
        Ok(Self { bytes: heap::filled(0, MAP_BYTES)?, congested_ports: 0 })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn is_clear(&self) -> bool {
        self.congested_ports == 0
    }

    pub(crate) fn has(&self, port: u16) -> bool {
        self.bytes.get(usize::from(port / 8)).is_some_and(|byte| byte >> (port % 8) & 1 != 0)
    }

    pub(crate) fn flip(&mut self, port: u16) {
        let index = usize::from(port / 8);
        let byte = self.bytes.get(index).map_or(0, |byte| byte ^ 1 << (port % 8));
        self.update(index, &[byte]);
    }

    /// Replaces a part, and returns the [mask](mask_of) of the ports that this clears.
    pub(crate) fn update(&mut self, offset: usize, part: &[u8]) -> u64 {
        let old = self.bytes.iter_mut().enumerate().skip(offset);
        let mut cleared = 0;
        for ((index, old), new) in old.zip(part).filter(|((_, old), new)| **old != **new) {
            cleared |= u64::from(*old & !new) << (index % 8 * 8);
            self.congested_ports = self.congested_ports + new.count_ones() - old.count_ones();
            *old = *new;
        }
        cleared
    }
}
