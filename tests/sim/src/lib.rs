//! The real driver on a simulated host: virtual time, a virtual network, and workers that run
//! when a test says so. Nothing sleeps, and a seed replays a run exactly.
//!
//! The host is strict: it panics if the driver completes, forwards or sends under a lock.

mod client;
pub mod heap;
mod host;
mod link;
mod path;
pub mod rds;
mod rig;
mod wire;
mod world;

pub use client::{Call, Client, Pages};
pub use link::Link;
pub use path::{Path, PathCounts};
pub use rig::{Pair, Plan, Side, Terms};
pub use wire::{Datagram, Fate};
pub use world::{Node, World};

/// Bytes that differ at every offset that a packet or a segment could be misplaced by.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}
