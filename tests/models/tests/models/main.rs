//! Races between threads, each run under many schedules. The seed is fixed, so a failure recurs.
#![cfg(target_os = "linux")]

mod cancellation;
mod event_channel;
mod pkey_cache;
mod work_queue;
