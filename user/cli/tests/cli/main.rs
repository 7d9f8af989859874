//! The command as a user runs it, on loopback.

mod administration;
mod arguments;
mod bench;
mod fake;
mod help;
mod hostile;
mod ping;
mod process;
mod rds;
mod run;
mod transfer;
mod watch;
