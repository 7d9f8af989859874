//! The way in from C, and rdma-core's three ways of reporting a failure.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::errno::{Errno, Result};

use crate::pointer::Ref;
use crate::sys;

/// A panic becomes `EIO`. This is enough only where no system call is made: see [`guard`].
#[inline(always)]
pub(crate) fn catch<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno(libc::EIO)))
}

/// Also keeps the thread from being cancelled, as the library makes system calls where a card's
/// makes none, and holds locks across them.
#[inline]
pub(crate) fn guard<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    sys::without_cancellation(|| catch(call))
}

pub(crate) fn or_null<T>(call: impl FnOnce() -> Result<Ref<T>>) -> Ref<T> {
    guard(call).map_err(Errno::set).unwrap_or(Ref::NULL)
}

#[inline]
pub(crate) fn or_errno(call: impl FnOnce() -> Result<()>) -> c_int {
    guard(call).map_or_else(Errno::set, |()| 0)
}

pub(crate) fn or_minus_one(call: impl FnOnce() -> Result<()>) -> c_int {
    minus_one_if(guard(call))
}

pub(crate) fn minus_one_if(result: Result<()>) -> c_int {
    result.map_err(Errno::set).map_or(-1, |()| 0)
}

/// Repeats `take` until it has something, and waits as a `read` of the descriptor would.
///
/// Call this outside [`guard`], and own nothing meanwhile: a thread that is cancelled in the wait
/// skips our destructors, and `catch_unwind` would abort the process.
pub(crate) fn wait_on<T>(descriptor: c_int, take: impl Fn() -> Result<Option<T>>) -> Result<T> {
    loop {
        match guard(&take)? {
            Some(taken) => return Ok(taken),
            None => sys::wait_until_readable(descriptor).map_err(Errno)?,
        }
    }
}
