//! Inputs and outputs of the ioctls, a file for each family of objects.

mod device;
mod endpoint;
mod memory;
mod overview;
mod provider;
mod queue;
mod rds;
mod transitions;

pub use device::*;
pub use endpoint::*;
pub use memory::*;
pub use overview::*;
pub use provider::*;
pub use queue::*;
pub use rds::*;
pub use transitions::*;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// A byte that is valid only as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Zero {
    Zero = 0,
}

/// Bytes of an input that a later version may give a meaning to.
pub type Reserved<const BYTES: usize> = [Zero; BYTES];

/// Names an object within its provider. Zero is never valid, nor is a stale handle ever reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    pub const NONE: Self = Self(0);
}

layouts! {
    output Nothing {}

    output Created { handle: Handle }

    /// The start of a listing's output.
    output Count { total: u32, reserved: u32 }
}
