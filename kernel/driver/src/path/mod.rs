//! Destinations and their windows, address handles and multicast groups.

pub(crate) mod address_handle;
pub(crate) mod destination;
pub(crate) mod multicast;
pub(crate) mod pacing;
