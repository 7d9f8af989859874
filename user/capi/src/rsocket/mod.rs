//! rsockets: the calls of sockets, on the library's streams and datagrams.

mod address;
mod connect;
mod mapping;
mod options;
mod poll;
mod socket;
#[cfg_attr(unix, path = "system/linux.rs")]
#[cfg_attr(windows, path = "system/windows.rs")]
mod system;
mod transfer;
mod waiting;
