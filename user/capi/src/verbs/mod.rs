//! libibverbs.

mod ah;
mod batch;
mod context;
mod cq;
mod device;
mod events;
mod memory;
mod modify;
mod poll;
mod post;
mod qp;
mod query;
mod srq;
mod turn;

pub(crate) use ah::{Ah, ah_attributes, gid_of};
pub(crate) use context::Context;
pub(crate) use cq::Cq;
pub(crate) use device::{Device, process};
pub(crate) use events::CompChannel;
pub(crate) use memory::{Mr, Mw, Pd};
pub(crate) use modify::qp_attributes;
pub(crate) use qp::Qp;
pub(crate) use query::mtu_code;
pub(crate) use srq::Srq;
