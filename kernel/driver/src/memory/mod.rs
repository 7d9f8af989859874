//! Domains, regions, windows and their keys.

pub(crate) mod keys;
pub(crate) mod pd;
pub(crate) mod region;
pub(crate) mod window;
