//! Safe queues, which own the memory of posted work, and the channels for their events.
//!
//! Each queue has one of two forms: `rings` that the software adapter shares, or `direct` calls to the
//! provider of one of the machine's own devices.

pub(crate) mod channel;
pub(crate) mod completion;
pub(crate) mod cq;
#[cfg(all(feature = "system", target_os = "linux"))]
mod direct;
mod entries;
#[cfg(doctest)]
mod posted;
pub(crate) mod qp;
mod rings;
mod slots;
pub(crate) mod srq;
pub(crate) mod window;
