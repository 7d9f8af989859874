//! RoCEv2: packets and their ICRC, the three transports, and the InfiniBand connection manager.
//!
//! Nothing here does I/O or reads a clock. State machines take packets and the time through
//! `handle_*`, and give back packets through `poll_*`, and deadlines. No input makes them panic.

#![no_std]
#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
#![deny(clippy::unreachable, clippy::todo, clippy::unimplemented, clippy::string_slice)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_macros))]
#![cfg_attr(not(test), deny(clippy::disallowed_types))]

extern crate alloc;

pub mod cm;
pub mod congestion;
mod numbers;
mod placement;
pub mod rc;
pub mod unreliable;
pub mod wire;
mod work;

pub use numbers::{Mtu, Psn, pkeys_match, timeout_of};

/// The UDP port to which every RoCEv2 packet goes.
pub const UDP_PORT: u16 = 4791;
