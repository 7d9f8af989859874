//! The installed driver, through `DeviceIoControl`.

mod discovery;
mod file;
mod ioctl;
mod port;
mod removal;
mod sections;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{FromRawHandle, OwnedHandle, RawHandle};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_OVERLAPPED;
use winverbs_abi::{Handle, Ioctl, PinPages, QpDoorbell, Status};
use zerocopy::IntoBytes;

use super::{Callback, Doorbell, Failure, Host, HostKind, Overlapped};
use crate::{Error, ErrorKind, Result};
use file::DeviceFile;
use port::{Operation, Port};
use removal::RemovalWatch;
use sections::Sections;

pub(super) fn open_if_present() -> Result<Option<Box<dyn Host>>> {
    let Some(path) = discovery::device_path().map_err(|error| refusal("look for", &error))? else {
        return Ok(None);
    };
    let mut options = OpenOptions::new();
    let file = options.read(true).write(true).custom_flags(FILE_FLAG_OVERLAPPED).open(path);
    let device = file.and_then(Device::new).map_err(|error| refusal("open", &error))?;
    Ok(Some(Box::new(Arc::new(device))))
}

fn refusal(verb: &str, error: &io::Error) -> Error {
    let (kind, cause) = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            (ErrorKind::PermissionDenied, "this account has no access to its device".to_owned())
        }
        _ => (ErrorKind::Unavailable, error.to_string()),
    };
    Error::new(kind, format!("{verb} the installed driver"), cause)
}

/// # Safety
/// `handle` must be the result of a call that has just made it, or that gives null for a failure.
unsafe fn created(handle: RawHandle) -> io::Result<OwnedHandle> {
    if handle.is_null() {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the handle is open, and nobody else owns it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

struct Device {
    _removal: Option<RemovalWatch>,
    /// Dropped before the file, as it waits for the operations that are still in flight.
    port: Port,
    file: Arc<DeviceFile>,
    sections: Sections,
}

impl Device {
    fn new(file: File) -> io::Result<Self> {
        let (port, file) = (Port::bind(&file)?, Arc::new(DeviceFile::new(file)));
        let watched = file.clone();
        let watch = file.with(|open| RemovalWatch::new(open, Box::new(move || watched.give_up())));
        Ok(Self {
            _removal: watch.map_err(io::Error::other)??,
            port,
            file,
            sections: Sections::default(),
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = self.file.with(|file| ioctl::cancel(file, None));
    }
}

impl Host for Arc<Device> {
    fn kind(&self) -> HostKind {
        HostKind::Driver
    }

    fn call(&self, code: u32, input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
        Ok(self.file.with(|file| ioctl::call(file, code, input, output))??)
    }

    unsafe fn submit(
        &self,
        code: u32,
        input: &[u8],
        output_capacity: usize,
    ) -> Result<Box<dyn Overlapped>, Status> {
        // SAFETY: the port is bound to this file, and the caller answers for locked pages.
        let operation = self
            .file
            .with(|file| unsafe { self.port.start(file, code, input, output_capacity) })?;
        // KMDF calls a request pending even if it has failed already, and the failure may show
        // only when its packet is taken from the port.
        if code == PinPages::CODE && operation.status() == Status::PENDING {
            self.port.catch_up();
        }
        Ok(Box::new(Submitted { operation, device: self.clone() }))
    }

    fn doorbell(&self, qp: Handle) -> Result<Doorbell, Status> {
        let (device, input) = (self.clone(), QpDoorbell { qp });
        let ring = move || device.call(QpDoorbell::CODE, input.as_bytes(), &mut []);
        Ok(Box::new(move || ring().map(drop).map_err(|failure| failure.status)))
    }

    fn progress(&self, _: bool) {
        // The driver's thread may be waiting for this very processor.
        thread_local!(static POLLS: std::cell::Cell<u8> = const { std::cell::Cell::new(0) });
        if POLLS.replace(POLLS.get().wrapping_add(1)) == u8::MAX {
            std::thread::yield_now();
        }
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        self.sections.allocate(bytes)
    }

    unsafe fn free(&self, start: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.sections.free(start, bytes) }
    }
}

struct Submitted {
    operation: Arc<Operation>,
    device: Arc<Device>,
}

impl Overlapped for Submitted {
    fn status(&self) -> Status {
        self.device.file.explain(self.operation.status())
    }

    fn read_output(&self, into: &mut [u8]) {
        self.operation.read_output(into);
    }

    fn cancel(&self) {
        if self.status() == Status::PENDING {
            let _ = self.device.file.with(|file| ioctl::cancel(file, Some(self.operation.block())));
        }
    }

    fn sleep(&self, deadline: Option<Instant>) {
        self.operation.sleep(deadline);
    }

    fn on_completion(&self, callback: Callback) {
        let file = self.device.file.clone();
        self.operation.on_completion(Box::new(move |status| callback(file.explain(status))));
    }
}

#[cfg(test)]
mod tests {
    use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_NOT_READY};

    use super::*;

    #[test]
    fn no_access_is_told_apart_from_other_refusals() {
        let refused = |code: u32| refusal("open", &io::Error::from_raw_os_error(code as i32));
        assert_eq!(refused(ERROR_ACCESS_DENIED).kind(), ErrorKind::PermissionDenied);
        assert_eq!(refused(ERROR_NOT_READY).kind(), ErrorKind::Unavailable);
        assert!(refused(ERROR_NOT_READY).to_string().contains("os error 21"));
    }
}
