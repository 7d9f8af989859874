//! Where work comes from and where its end is reported: rings, completion queues, shared receive
//! queues, and the queues of an RDS node.

pub(crate) mod cq;
pub(crate) mod rds;
pub(crate) mod ring;
pub(crate) mod srq;
pub(crate) mod waiters;
