//! Connections by IP address and port: endpoints, and on them librdmacm's ids and events.

pub(crate) mod endpoint;
pub(crate) mod id;
