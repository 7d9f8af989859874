//! The entry by which programs find the NetworkDirect provider in the Winsock catalog. Elsewhere than
//! on Windows this crate is empty.
//!
//! Only an administrator can add it to the real catalog. So `winverbs run` loads this crate's DLL into
//! its program, where it adds the entry to what the catalog's calls return.

#![cfg(windows)]

mod entry;
mod overlay;
mod redirect;

pub use entry::{PROVIDER_ID, PROVIDER_LIBRARY, entry, is_ours, listed};

/// The name of this crate's DLL. It expects [`PROVIDER_LIBRARY`] in its own folder.
pub const SHARED_LIBRARY: &str = "winverbs_catalog.dll";
