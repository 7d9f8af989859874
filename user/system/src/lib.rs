//! The system host: the library's ioctls, served by the machine's own RDMA devices.
//!
//! Control goes through [`System`], as it does through the driver on the other hosts. Work does not:
//! the library posts and polls on [`QueuePair`], [`SharedQueue`] and [`CompletionQueue`], which call the
//! device's provider and nothing else.
//!
//! | Room | Holds |
//! |---|---|
//! | `provider/` | Handles, the dispatch of ioctls, and the thread that reads events |
//! | `cm/` | Endpoints and listeners, on librdmacm's ids |
//! | `queue/` | Queue pairs, completion queues, shared receive queues, address handles |
//! | `memory/` | Domains, regions, windows |
//! | `device/` | Devices, their ports' tables and addresses, and multicast groups |
//! | `ffi/` | The two libraries, and their ids |
//!
//! A room imports only from those below it.

#![cfg(target_os = "linux")]

mod cm;
mod device;
mod failure;
mod ffi;
mod memory;
mod operation;
mod provider;
mod queue;

pub use failure::Failure;
pub use memory::Window;
pub use operation::Operation;
pub use provider::{EventThread, System};
pub use queue::{CompletionQueue, Polled, Post, QpShape, QueuePair, SharedQueue};
