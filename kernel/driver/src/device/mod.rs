//! Ports, their GID and partition tables, and their events.

pub(crate) mod adapter;
pub(crate) mod counters;
pub(crate) mod open;
pub(crate) mod timer;
