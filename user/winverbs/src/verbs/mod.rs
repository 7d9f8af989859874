//! Safe queues, which own the memory of posted work, and the channels for their events.

pub(crate) mod channel;
pub(crate) mod completion;
pub(crate) mod cq;
mod entries;
#[cfg(doctest)]
mod posted;
pub(crate) mod qp;
mod slots;
pub(crate) mod srq;
pub(crate) mod window;
