//! `winverbs.sys`: the driver's host in the Windows kernel, on KMDF and Winsock Kernel.
//!
//! This is glue only. It gives the framework real requests, queues, locks and sockets, and holds
//! nothing of RDMA. `docs/internals/driver.md` explains it.

#![no_std]
#![deny(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
#![deny(clippy::unreachable, clippy::todo, clippy::unimplemented, clippy::string_slice)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_macros))]
#![cfg_attr(not(test), deny(clippy::disallowed_types))]
#![allow(clippy::unsafe_removed_from_name, reason = "`wdf!` still needs an unsafe block")]

extern crate alloc;
extern crate wdk_panic;

mod crc;
mod deferred_delete;
mod device;
mod dispatch;
mod engine;
mod event_log;
mod file;
mod headers;
mod host;
mod network;
mod object;
mod pool;
mod queue;
mod request;
mod sync;
mod token;
mod trace;
mod wakeup;
mod wsk;

use wdk_sys::{
    NTSTATUS, PCUNICODE_STRING, PDRIVER_OBJECT, WDF_DRIVER_CONFIG, WDF_NO_HANDLE,
    WDF_NO_OBJECT_ATTRIBUTES, WDFDRIVER, call_unsafe_wdf_function_binding as wdf,
};
use winverbs_framework::Passive;

pub use crc::crc32;

#[global_allocator]
static POOL: pool::Aligned = pool::Aligned;

/// # Safety
/// Only KMDF's loader may call this, with the arguments that the kernel gave it.
#[unsafe(export_name = "DriverEntry")]
pub unsafe extern "system" fn driver_entry(
    driver: PDRIVER_OBJECT,
    registry_path: PCUNICODE_STRING,
) -> NTSTATUS {
    let mut config = WDF_DRIVER_CONFIG {
        Size: object::size::<WDF_DRIVER_CONFIG>(),
        EvtDriverDeviceAdd: Some(device::add),
        EvtDriverUnload: Some(unload),
        DriverPoolTag: u32::from_le_bytes(*b"WVrb"),
        ..Default::default()
    };
    let (attributes, handle) = (WDF_NO_OBJECT_ATTRIBUTES, WDF_NO_HANDLE.cast());
    // SAFETY: the caller vouches for its arguments and its level, and `config` is initialised. KMDF
    // calls `unload` only after a success.
    let (created, irql) = unsafe {
        let irql = Passive::assume();
        event_log::set_driver(driver);
        trace::register(&irql);
        (wdf!(WdfDriverCreate, driver, registry_path, attributes, &mut config, handle), irql)
    };
    let created = event_log::attempt("register with KMDF", object::check(created));
    object::nt_status(created.inspect_err(|_| trace::unregister(&irql)))
}

unsafe extern "C" fn unload(_: WDFDRIVER) {
    // SAFETY: KMDF calls this at passive level.
    trace::unregister(&unsafe { Passive::assume() });
}
