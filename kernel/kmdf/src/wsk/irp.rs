//! The IRPs that Winsock Kernel's calls take.

use core::ptr::NonNull;

use wdk_sys::{
    DEVICE_OBJECT, IRP, NTSTATUS, PDEVICE_OBJECT, PIO_COMPLETION_ROUTINE, PIRP, PVOID,
    STATUS_MORE_PROCESSING_REQUIRED, ntddk,
};
use winverbs_abi::Status;
use winverbs_framework::Passive;

use crate::object::{Handle, check};
use crate::sync::Event;

/// Invariant: the IRP is ours to free, which Winsock Kernel's use of it must not outlast.
pub(super) struct Irp(NonNull<IRP>);

impl Irp {
    pub(super) fn new() -> Result<Self, Status> {
        // SAFETY: callable up to dispatch level.
        let irp = unsafe { ntddk::IoAllocateIrp(1, 0) };
        NonNull::new(irp).map(Self).ok_or(Status::INSUFFICIENT_RESOURCES)
    }

    /// Has `routine` run however the IRP ends, with the driver kept loaded until it returns.
    ///
    /// # Safety
    /// `device` must be ours. On success the result must be passed to Winsock Kernel, and
    /// `routine` must return `STATUS_MORE_PROCESSING_REQUIRED`.
    pub(super) unsafe fn arm(
        &self,
        device: &Handle<DEVICE_OBJECT>,
        routine: PIO_COMPLETION_ROUTINE,
        context: PVOID,
    ) -> Result<PIRP, Status> {
        let irp = self.0.as_ptr();
        // SAFETY: by the invariant and the caller's promise.
        check(unsafe {
            ntddk::IoSetCompletionRoutineEx(device.0, irp, routine, context, 1, 1, 1)
        })?;
        Ok(irp)
    }
}

impl Drop for Irp {
    fn drop(&mut self) {
        // SAFETY: by the invariant.
        unsafe { ntddk::IoFreeIrp(self.0.as_ptr()) };
    }
}

/// Makes a call and waits for it. Returns what it left in `Information`.
///
/// # Safety
/// `device` must be ours, and `start` must pass the IRP to Winsock Kernel.
pub(super) unsafe fn call(
    irql: &Passive,
    device: &Handle<DEVICE_OBJECT>,
    start: impl FnOnce(PIRP) -> NTSTATUS,
) -> Result<usize, Status> {
    unsafe extern "C" fn wake(_: PDEVICE_OBJECT, _: PIRP, done: PVOID) -> NTSTATUS {
        // SAFETY: `call` keeps the event until it has been set.
        unsafe { &*done.cast::<Event>() }.set();
        STATUS_MORE_PROCESSING_REQUIRED
    }
    let (done, irp) = (Event::new()?, Irp::new()?);
    // SAFETY: the caller vouches for the device and for `start`.
    let armed = unsafe { irp.arm(device, Some(wake), (&raw const done).cast_mut().cast()) }?;
    // Winsock Kernel completes the IRP even when it fails at once.
    let _ = start(armed);
    done.wait(irql, None);
    // SAFETY: the IRP is ours again, with its status set.
    let (status, information) =
        unsafe { ((*armed).IoStatus.__bindgen_anon_1.Status, (*armed).IoStatus.Information) };
    check(status).map(|()| information as usize)
}
