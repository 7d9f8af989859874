//! Descriptors that the child of a `fork` closes at once.
//!
//! Otherwise it would keep its parent's ports bound, and hide its parent's death from the peers.
//! The child neither uses nor drops what it has inherited, so nothing is closed twice.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

/// Locked while one is opened or closed, so that a fork finds the list true.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local!(static HELD_OVER_FORK: RefCell<Option<Open>> = const { RefCell::new(None) });

/// Holds its value until the drop.
pub(in crate::sys) struct Private<T: AsRawFd>(Option<T>);

fn lock() -> Open {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: AsRawFd> Private<T> {
    /// `open` must not block.
    pub(super) fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut all = lock();
        let value = open()?;
        all.insert(value.as_raw_fd());
        Ok(Self(Some(value)))
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        let mut all = lock();
        all.remove(&self.as_raw_fd());
        self.0 = None;
    }
}

pub(super) extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(lock()));
}

pub(super) extern "C" fn in_parent() {
    HELD_OVER_FORK.set(None);
}

pub(super) extern "C" fn in_child() {
    let inherited = HELD_OVER_FORK.take().map(|mut all| std::mem::take(&mut *all));
    for fd in inherited.into_iter().flatten() {
        // SAFETY: its owner is never used or dropped in this process.
        unsafe { libc::close(fd) };
    }
}
