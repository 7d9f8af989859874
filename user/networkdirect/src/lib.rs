//! A NetworkDirect v2 provider, as a thin layer on [`winverbs`]. Elsewhere than on Windows this
//! crate is empty.
//!
//! Each method of an interface asks of its caller what NetworkDirect's documentation does: a pointer
//! is null or leads to as much memory as the call says, and an `OVERLAPPED` stays until its request
//! has completed. The safety comments call this "the contract".

#![cfg(windows)]
#![expect(non_snake_case, reason = "the methods have NetworkDirect's names")]

mod adapter;
mod address;
mod affinity;
mod call;
mod completion_queue;
mod connection;
mod connector;
mod domain;
mod listener;
mod memory;
mod module;
mod overlapped;
mod provider;
mod queue_pair;
mod results;
mod shared_receive_queue;
mod spi;
mod status;
mod work;

/// The path and contents of the C++ header.
pub const HEADER: (&str, &[u8]) =
    ("include/networkdirect.h", include_bytes!("../include/networkdirect.h"));
