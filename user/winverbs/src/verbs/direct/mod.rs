//! The safe queues on a device of the system host. Posting and polling call its provider.
//!
//! A device returns 64 bits of our choosing with each completion, and of failed work nothing more. They
//! are the address of the work's slot, which holds the rest.

mod batch;
pub(super) mod cq;
mod ledger;
mod list;
mod post;
pub(super) mod qp;
mod queue;
mod report;
pub(super) mod srq;

#[cold]
pub(super) fn no_rings() -> ! {
    panic!("only the software adapter has rings")
}
