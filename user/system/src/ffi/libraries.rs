//! Loading the two libraries, once. They are never unloaded.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libc::sockaddr;
use libloading::Library;

use super::*;

macro_rules! functions {
    ($($library:ident: $file:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        pub(crate) struct Libraries {
            $($(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        fn load() -> Result<Libraries, String> {
            $(let $library = open($file)?;)*
            Ok(Libraries { $($(
                // SAFETY: this is the function's type in rdma-core's headers.
                $name: *unsafe { $library.get(stringify!($name)) }.map_err(|_| {
                    format!("{} lacks {}; it must be of rdma-core 32 or later", $file, stringify!($name))
                })?,
            )*)* })
        }
    };
}

functions! {
    verbs: "libibverbs.so.1" {
        ibv_get_device_list(*mut c_int) -> *mut *mut Device;
        ibv_free_device_list(*mut *mut Device);
        ibv_open_device(*mut Device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut Pd;
        ibv_dealloc_pd(*mut Pd) -> c_int;
        ibv_reg_mr_iova(*mut Pd, *mut c_void, usize, u64, u32) -> *mut Mr;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut CompChannel;
        ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
        ibv_resize_cq(*mut Cq, c_int) -> c_int;
        ibv_destroy_cq(*mut Cq) -> c_int;
        ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut Cq, u32);
        ibv_create_srq(*mut Pd, *mut ibv_srq_init_attr) -> *mut Srq;
        ibv_modify_srq(*mut Srq, *mut ibv_srq_attr, u32) -> c_int;
        ibv_destroy_srq(*mut Srq) -> c_int;
        ibv_create_qp(*mut Pd, *mut ibv_qp_init_attr) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut ibv_qp_attr, u32) -> c_int;
        ibv_query_qp(*mut Qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
        ibv_create_ah(*mut Pd, *mut ibv_ah_attr) -> *mut Ah;
        ibv_destroy_ah(*mut Ah) -> c_int;
        ibv_attach_mcast(*mut Qp, *const ibv_gid, u16) -> c_int;
        ibv_detach_mcast(*mut Qp, *const ibv_gid, u16) -> c_int;
    }
    cm: "librdmacm.so.1" {
        rdma_create_event_channel() -> *mut Channel;
        rdma_destroy_event_channel(*mut Channel);
        rdma_get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
        rdma_ack_cm_event(*mut Event) -> c_int;
        rdma_create_id(*mut Channel, *mut *mut Id, *mut c_void, u32) -> c_int;
        rdma_destroy_id(*mut Id) -> c_int;
        rdma_set_option(*mut Id, u32, u32, *const c_void, usize) -> c_int;
        rdma_bind_addr(*mut Id, *const sockaddr) -> c_int;
        rdma_resolve_addr(*mut Id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        rdma_resolve_route(*mut Id, c_int) -> c_int;
        rdma_listen(*mut Id, c_int) -> c_int;
        rdma_connect(*mut Id, *mut rdma_conn_param) -> c_int;
        rdma_accept(*mut Id, *mut rdma_conn_param) -> c_int;
        rdma_establish(*mut Id) -> c_int;
        rdma_reject(*mut Id, *const u8, u8) -> c_int;
        rdma_notify(*mut Id, u32) -> c_int;
        rdma_disconnect(*mut Id) -> c_int;
        rdma_init_qp_attr(*mut Id, *mut ibv_qp_attr, *mut u32) -> c_int;
        rdma_join_multicast_ex(*mut Id, *mut rdma_cm_join_mc_attr_ex, *mut c_void) -> c_int;
        rdma_leave_multicast(*mut Id, *const sockaddr) -> c_int;
    }
}

/// Or why they cannot be used.
pub(crate) fn libraries() -> Result<&'static Libraries, String> {
    static LOADED: OnceLock<Result<Libraries, String>> = OnceLock::new();
    LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
}

fn open(file: &str) -> Result<&'static Library, String> {
    // SAFETY: the constructors of rdma-core ask nothing of the program.
    let library = unsafe { Library::new(file) }.map_err(|error| {
        let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        format!("{cause}; install rdma-core's libibverbs, librdmacm and providers")
    })?;
    let library = Box::leak(Box::new(library));
    // SAFETY: the symbol is only looked for.
    match unsafe { library.get::<*const ()>("winverbs_ibv_open_device") } {
        Ok(_) => Err(format!(
            "{file} is WinVerbs's own here, as under `winverbs run`, and leads to no card"
        )),
        Err(_) => Ok(library),
    }
}
