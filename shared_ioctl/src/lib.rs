//! The ABI between the WinVerbs library and its driver: ioctls for control, rings for data.
//!
//! Every structure has fixed-width fields and no implicit padding, so 32-bit and 64-bit callers
//! share one layout. `tests/layout.rs` pins them: a change to one needs a new [`VERSION`].

#![no_std]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic)]
#![deny(clippy::unreachable, clippy::todo, clippy::unimplemented, clippy::string_slice)]
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_macros))]
#![cfg_attr(not(test), deny(clippy::disallowed_types))]

/// Declares structures of the ABI. Any bytes are a valid value of an `output`; an `input` may
/// hold [`Reserved`] fields, which the driver requires to be zero.
macro_rules! layouts {
    ($($(#[$meta:meta])* $direction:ident $name:ident { $($fields:tt)* })*) => {
        $(layouts!(@$direction $(#[$meta])* $name { $($fields)* });)*
    };
    (@input $($rest:tt)*) => { layouts!(@define zerocopy::FromZeros, $($rest)*); };
    (@output $($rest:tt)*) => { layouts!(@define zerocopy::FromBytes, $($rest)*); };
    (@define $from:path, $(#[$meta:meta])* $name:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive($from, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name { $($(#[$field_meta])* pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    };
}

/// Declares an enumeration that travels as an integer and is checked on arrival.
macro_rules! codes {
    ($(#[$meta:meta])* $name:ident: $repr:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $code:literal),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr($repr)]
        pub enum $name { $($(#[$variant_meta])* $variant = $code),* }

        impl $name {
            #[doc(hidden)]
            pub const fn from_code(code: $repr) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

pub mod cm;
mod copy;
mod ioctl;
pub mod limits;
#[allow(clippy::disallowed_methods, reason = "`bitflags` extends sets of flags")]
mod messages;
#[allow(clippy::disallowed_methods, reason = "`bitflags` extends sets of flags")]
pub mod ring;
mod span;
mod status;
pub mod traffic;

pub use copy::resumption_after_fault;
pub use ioctl::{Immediate, Ioctl, Listing, Pended, control_code, pends};
pub use messages::*;
pub use span::{OutOfBounds, Span, prefetch};
pub use status::Status;

/// The version that a library announces in [`Hello`]. A driver serves only its own.
pub const VERSION: u32 = 7;

/// The class of the installed driver's device interface: `{6f1c3a52-9d47-4b8e-a6d3-57e0c2b4f791}`.
pub const DEVICE_INTERFACE: u128 = 0x6f1c3a52_9d47_4b8e_a6d3_57e0c2b4f791;
