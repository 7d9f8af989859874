//! `libibverbs` and `librdmacm` with the ABI of rdma-core 44 to 65, as a thin layer on [`winverbs`].
//!
//! This crate's shared library holds the code of both, with `winverbs_` before each name.
//! `build.rs` links the two libraries that programs load, which lead here.
//!
//! An `unsafe extern` function asks of C what its manual page does, beyond what its types say.

mod abi;
mod call;
mod cm;
#[cfg(target_os = "linux")]
mod device_files;
mod errno;
mod pointer;
mod rsocket;
mod sys;
mod texts;
mod unsupported;
mod verbs;

/// The name by which [`LIBRARIES`] look for this crate's shared library, in their own folder.
pub const SHARED_LIBRARY: &str =
    if cfg!(windows) { "winverbs_capi.dll" } else { "libwinverbs_capi.so" };

/// The names and contents of the files that programs link and load. Empty on other targets than
/// Linux with glibc and Windows with MSVC.
pub const LIBRARIES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/libraries.rs"));

/// Those of them that a program is to load before its own, on Linux.
pub const PRELOADED: &[&str] = &["libwinverbs_preload.so", "libibverbs.so.1", "librdmacm.so.1"];

macro_rules! files {
    ($($path:literal),*) => { &[$(($path, include_bytes!(concat!("../", $path)))),*] };
}

/// The paths and contents of the C headers.
pub const HEADERS: &[(&str, &[u8])] = files![
    "include/infiniband/verbs.h",
    "include/infiniband/verbs_constants.h",
    "include/infiniband/verbs_types.h",
    "include/rdma/rdma_cma.h",
    "include/rdma/rdma_verbs.h",
    "include/rdma/rsocket.h"
];
