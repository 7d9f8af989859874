//! Hostile peers and programs for the real driver on the simulated host.
//!
//! Each target reads its choices from bytes, which libFuzzer or a seed supplies. A choice is
//! usually the one that an honest party would make, so that a run gets past the first checks.

pub mod connections;
mod heap;
mod input;
pub mod ioctls;
mod memory;
pub mod parsers;
pub mod peer;
mod program;
mod queue;
pub mod queues;
pub mod rds;

pub use input::replay;

pub fn random_input(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut input = vec![0; random.usize(..2048)];
    random.fill(&mut input);
    input
}
