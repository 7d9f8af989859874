//! How an ioctl enters the driver.

use wdk_sys::_WDF_REQUEST_TYPE::WdfRequestTypeDeviceControl;
use wdk_sys::{
    METHOD_BUFFERED, PASSIVE_LEVEL, WDF_REQUEST_PARAMETERS, WDFDEVICE, WDFREQUEST,
    call_unsafe_wdf_function_binding as wdf, ntddk,
};
use winverbs_abi::Status;
use winverbs_framework::{HostRequest, Passive, Shared};

use crate::file::OpenFile;
use crate::object::{Reference, check, size};
use crate::request::Request;

/// More than any ioctl that never pends takes, and than any listing needs.
const MAX_INPUT_BYTES: usize = 320;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// `EvtIoInCallerContext`. When it returns, the ioctl is complete or parked.
pub(crate) unsafe extern "C" fn dispatch(device: WDFDEVICE, request: WDFREQUEST) {
    // SAFETY: KMDF hands us the request.
    let mut request = unsafe { Request::own(request) };
    let file = match admit(&request) {
        Ok(file) => file,
        Err(status) => return request.finish(status, 0),
    };
    // SAFETY: `admit` has checked the level.
    let irql = &unsafe { Passive::assume() };
    if winverbs_abi::pends(request.label().code) {
        // SAFETY: this is that callback.
        if let Some(request) = unsafe { pass_through_queue(request, device) } {
            submit(request, irql, &file);
        }
        return;
    }
    match call(&mut request, irql, &file) {
        Ok(output_bytes) => request.finish(Status::SUCCESS, output_bytes),
        Err(status) => request.finish(status, 0),
    }
}

/// Checks what every request must meet, and returns its file.
fn admit(request: &Request) -> Result<Shared<OpenFile>, Status> {
    let mut parameters = WDF_REQUEST_PARAMETERS {
        Size: size::<WDF_REQUEST_PARAMETERS>() as u16,
        ..Default::default()
    };
    // SAFETY: the request is ours; and any bits are a valid code.
    let (code, irql, file) = unsafe {
        wdf!(WdfRequestGetParameters, request.handle(), &mut parameters);
        let code = parameters.Parameters.DeviceIoControl.IoControlCode;
        (code, ntddk::KeGetCurrentIrql(), OpenFile::of_request(request.handle()))
    };
    let is_ours = parameters.Type == WdfRequestTypeDeviceControl && code & 3 == METHOD_BUFFERED;
    let file = file.filter(|_| is_ours && u32::from(irql) == PASSIVE_LEVEL);
    let file = file.ok_or(Status::INVALID_DEVICE_REQUEST)?;
    request.set_code(code);
    file.check_caller().map(|()| file)
}

/// This and `call` are not inlined, so that neither carries the other's stack frame.
#[inline(never)]
fn submit(request: Request, irql: &Passive, file: &OpenFile) {
    file.provider.submit(irql, winverbs_framework::Request::new(request));
}

#[inline(never)]
fn call(request: &mut Request, irql: &Passive, file: &OpenFile) -> Result<usize, Status> {
    let (mut copy, input) = ([0; MAX_INPUT_BYTES], request.input());
    let copy = copy.get_mut(..input.len()).ok_or(Status::INFO_LENGTH_MISMATCH)?;
    #[expect(clippy::disallowed_methods, reason = "the lengths are equal")]
    copy.copy_from_slice(input);
    let output = request.output();
    let (start, length) = (output.cast::<u8>(), output.len().min(MAX_OUTPUT_BYTES));
    // SAFETY: the buffer is ours until completion, and the input is no longer borrowed.
    let output = unsafe {
        start.write_bytes(0, length);
        core::slice::from_raw_parts_mut(start, length)
    };
    file.provider.call(irql, request.label().code, copy, output)
}

/// Passes the request through the default queue, without leaving this thread. KMDF forwards
/// only what has come from a queue, and a queue that dispatched might use another thread.
///
/// # Safety
/// This must be the request's `EvtIoInCallerContext`, on that device.
unsafe fn pass_through_queue(request: Request, device: WDFDEVICE) -> Option<Request> {
    // SAFETY: the request is ours. The reference keeps the handle valid if it is cancelled.
    unsafe {
        let reference = Reference::new(request.handle().cast());
        if let Err(status) = check(wdf!(WdfDeviceEnqueueRequest, device, request.handle())) {
            request.finish(status, 0);
            return None;
        }
        // If it is not there, KMDF has completed it as cancelled.
        Request::retrieve(wdf!(WdfDeviceGetDefaultQueue, device), &reference).ok()
    }
}
