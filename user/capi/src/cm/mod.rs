//! librdmacm.

mod address;
mod channel;
mod connect;
mod endpoint;
mod event;
mod id;
mod queues;

pub(crate) use channel::Channel;
pub(crate) use event::Event;
pub(crate) use id::{Id, Shared};
