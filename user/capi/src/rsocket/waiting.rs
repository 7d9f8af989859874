//! Sleeping as the system's own calls do: a signal interrupts it, and the thread can be cancelled.
//!
//! A cancelled thread skips our destructors. So nothing is owned during a sleep, and each attempt
//! finds its socket again.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use winverbs::stream::nonblocking::{Alarm, Sleeper, Waiter, spin};

use super::socket::{Direction, Socket};
use super::system::{self, pollfd};
use crate::call::guard;
use crate::errno::{Errno, Result};
use crate::sys;

/// What a thread keeps for its sleeps.
#[derive(Default)]
struct Local {
    alarm: Option<Arc<Alarm>>,
    descriptors: Vec<pollfd>,
}

/// `LOCAL` has no destructor, so that calls still work in a hook that runs after destructors.
struct Cleanup;

thread_local! {
    static LOCAL: RefCell<ManuallyDrop<Local>> =
        const { RefCell::new(ManuallyDrop::new(Local { alarm: None, descriptors: Vec::new() })) };
    static CLEANUP: Cleanup = const { Cleanup };
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        sys::without_cancellation(|| LOCAL.with_borrow_mut(|local| **local = Local::default()));
    }
}

/// This thread as a sleeper that nothing has woken, and the descriptor on which it sleeps.
pub(super) fn sleeper() -> Result<(Arc<dyn Sleeper>, c_int)> {
    let _ = CLEANUP.try_with(|_| ());
    LOCAL.with_borrow_mut(|local| {
        loop {
            if let Some(alarm) = &local.alarm
                && let Some(descriptor) = alarm.reset()
            {
                return Ok((alarm.clone() as _, system::number(descriptor)));
            }
            local.alarm = Some(Arc::new(Alarm::new()?));
        }
    })
}

/// A list that stays where it is until this thread makes the next.
pub(super) fn keep(descriptors: impl Iterator<Item = pollfd>) -> *mut [pollfd] {
    LOCAL.with_borrow_mut(|local| {
        local.descriptors.clear();
        local.descriptors.extend(descriptors);
        &raw mut local.descriptors[..]
    })
}

pub(super) fn readable(fd: c_int) -> pollfd {
    system::entry(fd, system::POLLIN)
}

/// Repeats `attempt` until it has a result, for as long as the socket and `flags` allow. Call this
/// outside [`guard`].
pub(super) fn wait<T>(
    (descriptor, direction, flags): (c_int, Direction, c_int),
    mut attempt: impl FnMut(&Socket, Waiter<'_>) -> Result<Option<T>>,
) -> Result<T> {
    const AGAIN: Errno = Errno(libc::EAGAIN);
    let (mut serial, mut timeout) = (0, None);
    let spun = guard(|| {
        let socket = Socket::find(descriptor)?;
        let state = socket.state.lock();
        let blocks =
            state.status_flags & system::O_NONBLOCK == 0 && flags & system::MSG_DONTWAIT == 0;
        (serial, timeout) = (socket.serial, state.settings.timeouts[direction as usize]);
        drop(state);
        let most = if blocks { timeout.unwrap_or(Duration::MAX) } else { Duration::ZERO };
        match spin(&socket.provider, most, || attempt(&socket, Waiter::Nobody).transpose()) {
            None if !blocks => Err(AGAIN),
            result => result.transpose(),
        }
    })?;
    if let Some(result) = spun {
        return Ok(result);
    }

    let (start, mut slept) = (Instant::now(), Ok(()));
    loop {
        let mut alarm = -1;
        let result = guard(|| {
            let socket = Socket::find(descriptor)?;
            Errno(libc::EBADF)
                .unless(socket.serial == serial, "another thread has closed the socket")?;
            let thread;
            (thread, alarm) = sleeper()?;
            let result = slept.and_then(|()| attempt(&socket, Waiter::Thread(&thread)));
            if !matches!(result, Ok(None)) {
                socket.forget(&thread);
            }
            result
        })?;
        if let Some(result) = result {
            return Ok(result);
        }
        // As on Linux, `SA_RESTART` restarts only a call that has no timeout.
        slept = match timeout.map(|timeout| timeout.saturating_sub(start.elapsed())) {
            None => system::wait_until_readable(alarm).map_err(Errno),
            // SAFETY: the list is this call's own.
            Some(left) => unsafe { system::poll(&mut [readable(alarm)][..], left) }
                .and_then(|count| if count == 0 { Err(AGAIN) } else { Ok(()) }),
        };
    }
}
