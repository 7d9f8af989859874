//! The program's `OVERLAPPED`.

use std::ffi::c_void;
use std::ptr::{NonNull, null};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use windows_sys::Win32::System::Threading::{
    INFINITE, WaitForSingleObject, WaitOnAddress, WakeByAddressAll,
};

use crate::spi::{HANDLE, OVERLAPPED};
use crate::status::{Result, Status};

/// In the event's handle, it keeps the request from the completion port.
const NO_PACKET: usize = 1;

/// Invariant: the `OVERLAPPED` is valid until this value is dropped or [finished](Self::finish).
pub(crate) struct Block {
    overlapped: NonNull<OVERLAPPED>,
    event: HANDLE,
}

// SAFETY: any thread may use a handle, and the status is only accessed atomically.
unsafe impl Send for Block {}

impl Block {
    /// # Safety
    /// `overlapped` must be null, or as the invariant says.
    pub(crate) unsafe fn new(overlapped: *mut OVERLAPPED) -> Result<Self> {
        let overlapped = NonNull::new(overlapped).ok_or(Status::INVALID_PARAMETER)?;
        // SAFETY: as the caller promises.
        Ok(Self { overlapped, event: unsafe { (*overlapped.as_ptr()).hEvent } })
    }

    /// It may be null.
    pub(super) fn event(&self) -> HANDLE {
        self.event.map_addr(|handle| handle & !NO_PACKET)
    }

    /// What the packet is to carry. The system queues none for a null.
    pub(super) fn packet_context(&self) -> *const c_void {
        if self.event.addr() & NO_PACKET == 0 { self.overlapped.as_ptr().cast() } else { null() }
    }

    fn word(&self) -> *mut usize {
        // SAFETY: by the invariant.
        unsafe { &raw mut (*self.overlapped.as_ptr()).Internal }
    }

    pub(super) fn status(&self) -> Status {
        // SAFETY: by the invariant.
        Status(unsafe { AtomicUsize::from_ptr(self.word()) }.load(Acquire) as i32)
    }

    pub(super) fn set_status(&self, status: Status) {
        // SAFETY: by the invariant, which holds up to the last store.
        unsafe {
            (*self.overlapped.as_ptr()).InternalHigh = 0;
            AtomicUsize::from_ptr(self.word()).store(status.0 as u32 as usize, Release);
        }
    }

    /// Gives the `OVERLAPPED` back to the program.
    pub(crate) fn finish(self, status: Status) {
        let word = self.word();
        self.set_status(status);
        // SAFETY: the address is only compared.
        unsafe { WakeByAddressAll(word.cast()) };
    }

    pub(super) fn wait(&self) {
        // As in Win32, a wait takes the event's signal.
        if self.status() == Status::PENDING && !self.event().is_null() {
            // SAFETY: a wrong handle only makes the call fail.
            unsafe { WaitForSingleObject(self.event(), INFINITE) };
        }
        let pending = Status::PENDING.0 as usize;
        while self.status() == Status::PENDING {
            let (word, bytes) = (self.word().cast(), size_of::<usize>());
            // SAFETY: both words can be read.
            unsafe { WaitOnAddress(word, (&raw const pending).cast(), bytes, INFINITE) };
        }
    }
}
