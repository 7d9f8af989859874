//! The memory that all connections of a driver share for recovering from loss and reordering.
//!
//! Peers decide how much of it is wanted. When it is spent, recovery falls back to going back N.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use winverbs_abi::Status;
use winverbs_framework::{Shared, heap};

#[derive(Clone)]
pub struct Budget(Shared<AtomicUsize>);

/// One connection's part of a budget. It is given back when dropped.
pub(super) struct Share {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub const BYTES: usize = 32 << 20;

    pub fn new() -> Result<Self, Status> {
        heap::share(AtomicUsize::new(0)).map(Self)
    }

    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }
}

impl Share {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes `bytes` more, unless all shares together would then exceed `most`.
    pub(super) fn grow(&mut self, bytes: usize, most: usize) -> bool {
        let within = |used: usize| Some(used + bytes).filter(|sum| *sum <= most);
        let is_granted = self.budget.0.fetch_update(Relaxed, Relaxed, within).is_ok();
        self.bytes += if is_granted { bytes } else { 0 };
        is_granted
    }

    pub(super) fn shrink(&mut self, bytes: usize) {
        self.budget.0.fetch_sub(bytes, Relaxed);
        self.bytes -= bytes;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
