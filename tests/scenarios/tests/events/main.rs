//! Channels, ids and futures. `race_N` is row N of the table of races in docs/internals/events.md.

mod completions;
mod connections;
mod datagrams;
mod destroy;
mod futures;
mod ioctls;
mod logging;
mod rig;
