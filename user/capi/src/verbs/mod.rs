//! libibverbs.

mod ah;
mod batch;
mod context;
mod cq;
mod device;
mod events;
mod held_lock;
mod memory;
mod modify;
mod poll;
mod post;
mod qp;
mod query;
mod srq;

pub(crate) use ah::{ah_attributes, gid_of};
pub(crate) use context::DeviceDefaults;
pub(crate) use device::process;
pub(crate) use modify::qp_attributes;
pub(crate) use query::mtu_code;
