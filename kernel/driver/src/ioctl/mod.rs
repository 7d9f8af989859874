//! Dispatch, providers, handles and quotas: the only room that knows the codes of requests.

mod device;
pub(crate) mod dispatch;
pub(crate) mod driver;
mod endpoint;
mod memory;
pub(crate) mod objects;
mod overview;
pub(crate) mod provider;
pub(crate) mod qp;
mod queue;
mod rds;
