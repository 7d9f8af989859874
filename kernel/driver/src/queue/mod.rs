//! Rings, completion queues and shared receive queues.

pub(crate) mod cq;
pub(crate) mod ring;
pub(crate) mod srq;
pub(crate) mod waiters;
