//! Dispatch, providers, handles and quotas: the only room that knows the codes of requests.

pub(crate) mod dispatch;
pub(crate) mod driver;
pub(crate) mod objects;
pub(crate) mod overview;
pub(crate) mod pin;
pub(crate) mod provider;
