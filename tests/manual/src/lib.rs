//! The Rust blocks of the README and the manual, as doctests that are named by page and line.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/blocks.rs"));
