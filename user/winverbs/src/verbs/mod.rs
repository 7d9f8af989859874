//! Safe queues, which own the memory of posted work, and the channels for their events.

pub(crate) mod channel;
pub(crate) mod completion;
pub(crate) mod cq;
pub(crate) mod entries;
#[cfg(doctest)]
mod posted;
pub(crate) mod qp;
pub(crate) mod srq;
pub(crate) mod window;
