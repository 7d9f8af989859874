//! The driver inside a process: no installation, no daemon and no privileges.
//!
//! A [`File`] is what an open handle to the installed driver is. All files of a process share
//! one instance of the driver, which ends with the last of them.

mod courtesy;
mod engine;
pub mod faults;
mod file;
mod handover;
mod host;
mod instance;
mod linger;
mod network;
mod overview;
pub mod request;
mod settings;
mod sys;
mod workers;

pub use file::{Doorbell, File, OpenError};
pub use host::{SleepingLock, crc32};
#[cfg(fuzzing)]
pub use network::hostile::parse as parse_hostile;
