//! The driver: providers and their objects, and the engine that runs the protocols for them.
//!
//! A host makes one [`Driver`], tells it the network interfaces, and calls [`Driver::step`] when
//! a packet or a deadline is due. For each open handle it makes a [`Provider`].
//!
//! Locks are taken in this order: the list of RDS nodes, the connection registry, a provider's
//! objects, an endpoint, the multicast groups, a queue pair, an RDS node or a shared receive queue,
//! a completion queue. All others are leaves.

#![no_std]
#![deny(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
#![deny(clippy::unreachable, clippy::todo, clippy::unimplemented, clippy::string_slice)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_macros))]
#![cfg_attr(not(test), deny(clippy::disallowed_types))]

extern crate alloc;

mod adapter;
mod address_handle;
mod alarm;
mod counters;
mod cq;
mod destination;
mod device;
mod dispatch;
mod driver;
mod endpoint;
mod engine;
mod keys;
mod multicast;
mod objects;
mod overview;
mod pacing;
mod pd;
mod pin;
mod provider;
mod qp;
mod rds;
mod region;
mod ring;
mod srq;
mod waiters;
mod window;

pub use driver::Driver;
pub use provider::Provider;
pub use qp::Doorbell;

/// Gives `body` a stack frame of its own, which is gone before the caller's deeper calls.
#[inline(never)]
fn apart<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// A yes or no in an ioctl.
fn flag(byte: u8) -> Result<bool, winverbs_abi::Status> {
    if byte <= 1 { Ok(byte == 1) } else { Err(winverbs_abi::Status::INVALID_PARAMETER) }
}
