//! Which thread receives and runs the driver's work, and when the instance's own threads sleep.

pub(crate) mod control;
pub(crate) mod courtesy;
pub(crate) mod engine;
pub(crate) mod handover;
pub(crate) mod linger;
pub(crate) mod receive;
pub(crate) mod workers;
