//! The safe queues on the software adapter's rings.

pub(super) mod cq;
pub(super) mod qp;
pub(super) mod srq;
