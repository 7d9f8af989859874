//! Faults on request, so that programs can test their error paths.

mod model;

pub use model::{Dice, Mishap, Plan};
