//! Sharing an outside address between the instances of one machine.

mod forward;
mod outside;
pub(crate) mod relayed;
mod share;
mod sharer;

#[cfg(any(test, fuzzing))]
pub(crate) use forward::addressee;
pub(crate) use forward::{Deliver, Relay};
pub(crate) use share::{AddressShare, OutsideAddresses};
pub(crate) use sharer::DisconnectOnExit;
