//! The structures and constants of rdma-core 44, under their C names.
//!
//! Our drop-in libraries offer this ABI, and the system host calls it. Each wants its own types for
//! C's pointers, so the structures come as a macro, [`declare!`]. The drop-in libraries' `check`
//! compares all of it with Debian's headers and with ours.

#![no_std]

macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => {
        $(pub const $name: u32 = $value;)*

        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

mod attributes;
mod cm;
mod constants;
mod objects;
mod work;

pub use constants::*;

/// The layout of one structure, to compare with C's.
pub struct Structure {
    pub c_type: &'static str,
    pub size: usize,
    pub alignment: usize,
    /// Each with its offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Declares the structures here. A field whose name starts with `_` only takes up room.
///
/// The caller names the pointers `Ref<T>` and `Out<T>`, the objects that they lead to (`Ah`, `Cq`, `Qp`
/// and so on), `Building` for a queue pair inside `ibv_wr_start`, and the C library's `Lock`,
/// `Condition` and `Timespec`.
#[macro_export]
macro_rules! declare {
    () => {
        $crate::declare!(attributes cm objects work);
    };
    ($($part:ident)+) => {
        type PostReceive<Queue> = Option<
            unsafe extern "C" fn(Ref<Queue>, Ref<ibv_recv_wr>, Out<Ref<ibv_recv_wr>>) -> std::ffi::c_int,
        >;
        type RefuseWith<T> = Option<extern "C" fn() -> T>;
        type Read<T> = Option<unsafe extern "C" fn(Ref<Cq>) -> T>;

        $(
            #[allow(dead_code, non_camel_case_types, unused_imports)]
            mod $part {
                use std::ffi::{c_char, c_int, c_void};

                use super::*;

                $crate::$part!();
            }
            pub(crate) use self::$part::*;
        )+
    };
}

/// `as` gives the C spelling of a type or of a field, where that is not its name.
#[doc(hidden)]
#[macro_export]
macro_rules! structures {
    ($($(#[$packing:meta])? $kind:ident $name:ident $(as $c_type:literal)? {
        $($field:ident $(as $c_field:literal)?: $type:ty),* $(,)?
    })*) => {
        $(
            #[repr(C)]
            $(#[$packing])?
            #[derive(Clone, Copy)]
            pub(crate) $kind $name { $(pub(crate) $field: $type),* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: each field is a number or a pointer that may be null.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub(super) const STRUCTURES: &[$crate::Structure] = &[$($crate::Structure {
            c_type: [$($c_type,)? concat!(stringify!($kind), " ", stringify!($name))][0],
            size: size_of::<$name>(),
            alignment: align_of::<$name>(),
            fields: &[$((
                [$($c_field,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            )),*],
        }),*];
    };
}
