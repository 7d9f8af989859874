//! Ioctls: how one enters, and the framework's request as a `WDFREQUEST`.

use core::ptr::{NonNull, null_mut};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use wdk_sys::_WDF_REQUEST_TYPE::WdfRequestTypeDeviceControl;
use wdk_sys::{
    METHOD_BUFFERED, PASSIVE_LEVEL, WDF_REQUEST_PARAMETERS, WDFDEVICE, WDFQUEUE, WDFREQUEST,
    WDFREQUEST__, call_unsafe_wdf_function_binding as wdf, ntddk,
};
use winverbs_abi::Status;
use winverbs_framework::{HostRequest, Label, Passive, Shared};

use crate::file::OpenFile;
use crate::object::{Handle, Reference, check, context, context_type, size};

/// More than any ioctl that never pends takes, and than any listing needs.
const MAX_INPUT_BYTES: usize = 320;
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// What one MDL can describe. KMDF would silently cut a longer length to 32 bits.
const MAX_PIN_BYTES: usize = (1 << 32) - 4096;

pub(crate) struct RequestContext {
    code: AtomicU32,
    tag: AtomicU64,
}
context_type!(unsafe RequestContext, c"Request");

/// # Safety
/// The request must be ours, or referenced.
pub(crate) unsafe fn label(request: WDFREQUEST) -> Label {
    // SAFETY: every request of the device has this context.
    let RequestContext { code, tag } = unsafe { context(request.cast()) };
    Label { code: code.load(Relaxed), tag: tag.load(Relaxed) }
}

/// Invariant: the driver owns the request.
pub(crate) struct Request(Handle<WDFREQUEST__>);

impl Request {
    /// # Safety
    /// The driver must own the request, and no other `Request` may stand for it.
    pub(crate) unsafe fn own(request: WDFREQUEST) -> Self {
        Self(Handle(request))
    }

    /// Takes a request out of a queue, or fails with `NOT_FOUND` if it has left.
    ///
    /// # Safety
    /// The queue must be alive.
    pub(crate) unsafe fn retrieve(queue: WDFQUEUE, found: &Reference) -> Result<Self, Status> {
        let mut request = null_mut();
        // SAFETY: the caller vouches for the queue, and success makes the request ours.
        unsafe {
            check(wdf!(WdfIoQueueRetrieveFoundRequest, queue, found.handle(), &mut request))?;
            Ok(Self::own(request))
        }
    }

    pub(crate) fn handle(&self) -> WDFREQUEST {
        self.0.0
    }

    fn context(&self) -> &RequestContext {
        // SAFETY: by the invariant, and every request of the device has this context.
        unsafe { context(self.handle().cast()) }
    }

    /// It shares its memory with the input, and is not initialised beyond that.
    fn output(&self) -> *mut [u8] {
        let (mut start, mut length) = (null_mut(), 0);
        // SAFETY: by the invariant.
        let status = unsafe {
            wdf!(WdfRequestRetrieveOutputBuffer, self.handle(), 0, &mut start, &mut length)
        };
        check(status)
            .map_or(&mut [], |()| core::ptr::slice_from_raw_parts_mut(start.cast(), length))
    }

    fn finish(self, status: Status, output_bytes: usize) {
        let status = status.0.cast_signed();
        // SAFETY: by the invariant, which ends here.
        unsafe {
            wdf!(WdfRequestCompleteWithInformation, self.handle(), status, output_bytes as _)
        };
    }

    /// Checks what every request must meet, and returns its file.
    fn admit(&self) -> Result<Shared<OpenFile>, Status> {
        let mut parameters = WDF_REQUEST_PARAMETERS {
            Size: size::<WDF_REQUEST_PARAMETERS>() as u16,
            ..Default::default()
        };
        // SAFETY: by the invariant; and any bits are a valid code.
        let (code, irql, file) = unsafe {
            wdf!(WdfRequestGetParameters, self.handle(), &mut parameters);
            let code = parameters.Parameters.DeviceIoControl.IoControlCode;
            (code, ntddk::KeGetCurrentIrql(), OpenFile::of_request(self.handle()))
        };
        let is_ours = parameters.Type == WdfRequestTypeDeviceControl && code & 3 == METHOD_BUFFERED;
        let file = file.filter(|_| is_ours && u32::from(irql) == PASSIVE_LEVEL);
        let file = file.ok_or(Status::INVALID_DEVICE_REQUEST)?;
        self.context().code.store(code, Relaxed);
        file.check_caller().map(|()| file)
    }

    /// This and `call` are not inlined, so that neither carries the other's stack frame.
    #[inline(never)]
    fn submit(self, irql: &Passive, file: &OpenFile) {
        file.provider.submit(irql, winverbs_framework::Request::new(self));
    }

    #[inline(never)]
    fn call(&mut self, irql: &Passive, file: &OpenFile) -> Result<usize, Status> {
        let (mut copy, input) = ([0; MAX_INPUT_BYTES], self.input());
        let copy = copy.get_mut(..input.len()).ok_or(Status::INFO_LENGTH_MISMATCH)?;
        #[expect(clippy::disallowed_methods, reason = "the lengths are equal")]
        copy.copy_from_slice(input);
        let output = self.output();
        let (start, length) = (output.cast::<u8>(), output.len().min(MAX_OUTPUT_BYTES));
        // SAFETY: the buffer is ours until completion, and the input is no longer borrowed.
        let output = unsafe {
            start.write_bytes(0, length);
            core::slice::from_raw_parts_mut(start, length)
        };
        file.provider.call(irql, self.label().code, copy, output)
    }

    /// Passes the request through the default queue, without leaving this thread. KMDF forwards
    /// only what has come from a queue, and a queue that dispatched might use another thread.
    ///
    /// # Safety
    /// This must be the request's `EvtIoInCallerContext`, on that device.
    unsafe fn pass_through_queue(self, device: WDFDEVICE) -> Option<Self> {
        // SAFETY: by the invariant. The reference keeps the handle valid if it is cancelled.
        unsafe {
            let reference = Reference::new(self.handle().cast());
            if let Err(status) = check(wdf!(WdfDeviceEnqueueRequest, device, self.handle())) {
                self.finish(status, 0);
                return None;
            }
            // If it is not there, KMDF has completed it as cancelled.
            Self::retrieve(wdf!(WdfDeviceGetDefaultQueue, device), &reference).ok()
        }
    }
}

/// `EvtIoInCallerContext`. When it returns, the ioctl is complete or parked.
pub(crate) unsafe extern "C" fn dispatch(device: WDFDEVICE, request: WDFREQUEST) {
    // SAFETY: KMDF hands us the request.
    let mut request = unsafe { Request::own(request) };
    let file = match request.admit() {
        Ok(file) => file,
        Err(status) => return request.finish(status, 0),
    };
    // SAFETY: `admit` has checked the level.
    let irql = &unsafe { Passive::assume() };
    if winverbs_abi::pends(request.label().code) {
        // SAFETY: this is that callback.
        if let Some(request) = unsafe { request.pass_through_queue(device) } {
            request.submit(irql, &file);
        }
        return;
    }
    match request.call(irql, &file) {
        Ok(output_bytes) => request.finish(Status::SUCCESS, output_bytes),
        Err(status) => request.finish(status, 0),
    }
}

// SAFETY: KMDF maps the pages into system space, and unlocks them when the request completes.
unsafe impl HostRequest for Request {
    fn label(&self) -> Label {
        // SAFETY: by the invariant.
        unsafe { label(self.handle()) }
    }

    fn set_tag(&mut self, tag: u64) {
        self.context().tag.store(tag, Relaxed);
    }

    fn input(&self) -> &[u8] {
        let (mut start, mut length) = (null_mut(), 0);
        // SAFETY: by the invariant. The buffer is the system's copy, and lasts until completion.
        unsafe {
            check(wdf!(WdfRequestRetrieveInputBuffer, self.handle(), 0, &mut start, &mut length))
                .map_or(&[], |()| core::slice::from_raw_parts(start.cast(), length))
        }
    }

    fn output_capacity(&self) -> usize {
        self.output().len()
    }

    fn lock_pages(
        &mut self,
        _: &Passive,
        address: u64,
        length: usize,
        writable: bool,
    ) -> Result<NonNull<u8>, Status> {
        if length > MAX_PIN_BYTES {
            return Err(Status::INVALID_PARAMETER);
        }
        // KMDF stops the machine for a null pointer, instead of failing.
        if address == 0 {
            return Err(Status::ACCESS_VIOLATION);
        }
        let (request, mut memory) = (self.handle(), null_mut());
        let start = core::ptr::without_provenance_mut(address as usize);
        // SAFETY: by the invariant. KMDF probes the range as the user's, and catches any fault.
        let mapped = unsafe {
            check(match writable {
                true => wdf!(
                    WdfRequestProbeAndLockUserBufferForWrite,
                    request,
                    start,
                    length,
                    &mut memory
                ),
                false => wdf!(
                    WdfRequestProbeAndLockUserBufferForRead,
                    request,
                    start,
                    length,
                    &mut memory
                ),
            })?;
            wdf!(WdfMemoryGetBuffer, memory, null_mut())
        };
        NonNull::new(mapped.cast()).ok_or(Status::INSUFFICIENT_RESOURCES)
    }

    fn complete(self, status: Status, output: &[u8]) {
        let mut length = 0;
        if !output.is_empty() {
            let buffer = self.output();
            length = output.len().min(buffer.len());
            // SAFETY: the buffer is ours, and has room for that many bytes.
            unsafe { buffer.cast::<u8>().copy_from(output.as_ptr(), length) };
        }
        self.finish(status, length);
    }
}
