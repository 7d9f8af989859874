//! librdmacm.

mod address;
mod channel;
mod connect;
mod endpoint;
mod event;
mod id;
mod queues;
