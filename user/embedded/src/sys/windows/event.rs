//! What a thread can sleep on.

use std::io;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle, RawHandle};
use std::ptr::null;
use std::time::Duration;

use windows_sys::Win32::Foundation::WAIT_OBJECT_0;
use windows_sys::Win32::System::Threading::{
    CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, CreateEventW, CreateWaitableTimerExW, ResetEvent,
    SetEvent, SetWaitableTimer, TIMER_ALL_ACCESS, WaitForSingleObject,
};

/// # Safety
/// `handle` must be new, or null for the failure of the call that has just returned it.
pub(super) unsafe fn own(handle: RawHandle) -> io::Result<OwnedHandle> {
    // SAFETY: the caller makes the same promise.
    let handle = unsafe { HandleOrNull::from_raw_handle(handle) };
    handle.try_into().map_err(|_| io::Error::last_os_error())
}

pub(super) struct Event(OwnedHandle);

impl Event {
    /// Set until it ends a wait.
    pub(super) fn momentary() -> io::Result<Self> {
        Self::new(false)
    }

    /// Set until [`confirm`](Self::confirm) finds no cause.
    pub(super) fn lasting() -> io::Result<Self> {
        Self::new(true)
    }

    fn new(is_reset_by_hand: bool) -> io::Result<Self> {
        // SAFETY: the pointers may be null, and the result is a new handle or null.
        unsafe { own(CreateEventW(null(), is_reset_by_hand.into(), 0, null())) }.map(Self)
    }

    pub(super) fn raw(&self) -> RawHandle {
        self.0.as_raw_handle()
    }

    pub(super) fn set(&self) {
        // SAFETY: the event is open.
        unsafe { SetEvent(self.raw()) };
    }

    pub(super) fn is_set(&self) -> bool {
        // SAFETY: the event is open.
        unsafe { WaitForSingleObject(self.raw(), 0) == WAIT_OBJECT_0 }
    }

    /// Leaves the event set if `has_cause`, or if a cause comes meanwhile. Winsock sets it once
    /// for each read, so a wait that cleared it could strand a packet.
    pub(super) fn confirm(&self, has_cause: impl FnOnce() -> bool) -> bool {
        // SAFETY: the event is open.
        unsafe { ResetEvent(self.raw()) };
        has_cause().then(|| self.set()).is_some()
    }
}

/// A wait's own timeout is good to about 15 ms, which is longer than most retransmission timers.
pub(super) struct Timer(OwnedHandle);

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: the pointers may be null, and the result is a new handle or null.
        let create =
            |flags| unsafe { own(CreateWaitableTimerExW(null(), null(), flags, TIMER_ALL_ACCESS)) };
        create(CREATE_WAITABLE_TIMER_HIGH_RESOLUTION).or_else(|_| create(0)).map(Self)
    }

    /// Replaces the last setting, and returns what to wait on.
    pub(super) fn start(&self, after: Duration) -> RawHandle {
        // In units of 100 ns, and negative for a time from now.
        let due = -i64::try_from(after.as_nanos().div_ceil(100)).unwrap_or(i64::MAX);
        // SAFETY: the timer is open, `due` outlives the call, and there is no callback.
        unsafe { SetWaitableTimer(self.0.as_raw_handle(), &due, 0, None, null(), 0) };
        self.0.as_raw_handle()
    }
}
