//! rsockets: the calls of sockets, on the library's streams and datagrams.

mod address;
mod connect;
mod mapping;
mod options;
mod poll;
mod socket;
mod transfer;
mod waiting;

use std::ffi::c_int;

/// What `socket` means within this shared library: see `build.rs`.
#[unsafe(no_mangle)]
extern "C" fn winverbs_system_socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: the call takes no memory.
    unsafe { libc::syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}
