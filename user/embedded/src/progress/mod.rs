//! Which thread receives and serves the driver's deadlines, and when the instance's own threads sleep.

pub(crate) mod control;
pub(crate) mod engine;
pub(crate) mod machine;
pub(crate) mod receive;
pub(crate) mod signals;
