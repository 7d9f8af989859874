//! Faults on request, so that programs can test their error paths.

mod injector;
mod model;

pub(crate) use injector::Injector;
pub use model::{Dice, Mishap, Plan};
