//! The allocator of every program that links this crate, which counts and can fail.

use winverbs_sim::{Node, heap};

use crate::input::Input;

#[global_allocator]
static ALLOCATOR: heap::Allocator = heap::Allocator;

/// `run` returns its node, with every provider gone.
pub(crate) fn assert_leaves_nothing(run: impl FnOnce() -> Node) {
    let before = heap::live_bytes();
    assert_eq!(run().holdings(), (0, 0, 0), "the driver holds sockets, queues or quota");
    assert_eq!(heap::live_bytes() - before, 0, "bytes remain after the driver has gone");
}

/// On some stages, some of the driver's allocations fail from now on.
pub(crate) fn maybe_run_short(setting: &mut Input<'_>) {
    heap::fail_one_in(setting.pick(&[0, 0, 0, 0, 0, 0, 40, 12]), 1);
}

pub(crate) fn end_shortage() {
    heap::fail_one_in(0, 0);
}
