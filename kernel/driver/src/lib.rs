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

mod cm;
mod device;
mod engine;
mod ioctl;
mod memory;
mod path;
mod qp;
mod queue;
mod rds;

pub use ioctl::driver::Driver;
pub use ioctl::provider::Provider;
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
