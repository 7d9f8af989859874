//! The queues, and the address handles that datagrams name.

mod address;
mod attributes;
mod cq;
mod post;
mod qp;
mod srq;
mod staging;

pub(crate) use address::AddressHandle;
pub(crate) use attributes::from_device as attributes_of;
pub use cq::{CompletionQueue, Polled};
pub use post::Post;
pub use qp::{QpShape, QueuePair};
pub use srq::SharedQueue;
