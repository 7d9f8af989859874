//! The handle that `CreateOverlappedFile` returns.
//!
//! Only I/O on a handle reaches the completion port that the program has bound it to, and nobody can
//! ask which port that is. So the handle is one end of a pipe. To report a request's end we start a
//! read there, with the request's event and `OVERLAPPED`, and at once write to the other end or cancel
//! the read. The system then signals the event and queues the packet, on either host.

use std::cell::UnsafeCell;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, IntoRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use windows_core::HSTRING;
use windows_sys::Wdk::Storage::FileSystem::NtReadFile;
use windows_sys::Win32::Foundation::CompareObjectHandles;
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_FIRST_PIPE_INSTANCE, FILE_FLAG_OVERLAPPED, PIPE_ACCESS_INBOUND,
    SetFileCompletionNotificationModes,
};
use windows_sys::Win32::System::IO::{CancelIoEx, IO_STATUS_BLOCK};
use windows_sys::Win32::System::Pipes::{CreateNamedPipeW, PIPE_REJECT_REMOTE_CLIENTS};
use windows_sys::Win32::System::Threading::{ResetEvent, SetEvent};
use windows_sys::Win32::System::WindowsProgramming::{
    FILE_SKIP_COMPLETION_PORT_ON_SUCCESS, FILE_SKIP_SET_EVENT_ON_HANDLE,
};
use winverbs::log::{self, Level};
use winverbs_locks::Mutex;

use super::block::Block;
use crate::spi::HANDLE;
use crate::status::{Result, Status, require};

/// Where every read puts its status and its byte. Windows may write them as late as when the packet
/// is taken from the port, so they never go away.
struct Discarded(UnsafeCell<(std::mem::MaybeUninit<IO_STATUS_BLOCK>, u8)>);

// SAFETY: only the system touches it.
unsafe impl Sync for Discarded {}

static DISCARDED: Discarded = Discarded(UnsafeCell::new((std::mem::MaybeUninit::zeroed(), 0)));

pub(crate) struct File {
    /// Our own handle to the program's end, which the program may close at any time.
    reader: OwnedHandle,
    /// Its lock is held from the start of a read to its end.
    writer: Mutex<std::fs::File>,
}

/// An adapter's files, each with the handle that the program got.
#[derive(Default)]
pub(crate) struct Files(Mutex<Vec<(usize, Arc<File>)>>);

impl Files {
    pub(crate) fn create(&self) -> Result<HANDLE> {
        let made = File::new().and_then(|file| Ok((file.reader.try_clone()?, file)));
        let (theirs, file) = made.map_err(|error| {
            log::write(Level::Info, format_args!("cannot create an overlapped file: {error}"));
            Status::INSUFFICIENT_RESOURCES
        })?;
        let (handle, mut files) = (theirs.into_raw_handle(), self.0.lock());
        // Those that the program has closed live on only in the objects that use them.
        files.retain(|(given, file)| file.is(std::ptr::without_provenance_mut(*given)));
        files.push((handle.addr(), Arc::new(file)));
        Ok(handle)
    }

    pub(super) fn find(&self, handle: HANDLE) -> Result<Arc<File>> {
        let files = self.0.lock();
        let found = files.iter().rev().find(|(_, file)| file.is(handle));
        found.map(|(_, file)| file.clone()).ok_or(Status::INVALID_HANDLE)
    }
}

impl File {
    fn new() -> io::Result<Self> {
        let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let name = format!(r"\\.\pipe\winverbs-{}-{random:016x}", std::process::id());
        let mode = PIPE_ACCESS_INBOUND | FILE_FLAG_OVERLAPPED | FILE_FLAG_FIRST_PIPE_INSTANCE;
        let (wide, local) = (HSTRING::from(&name), PIPE_REJECT_REMOTE_CLIENTS);
        // SAFETY: the name is a terminated string, and the result is a new handle or invalid.
        let reader = unsafe {
            let pipe = CreateNamedPipeW(wide.as_ptr(), mode, local, 1, 0, 64, 0, null());
            HandleOrInvalid::from_raw_handle(pipe)
        };
        let reader = OwnedHandle::try_from(reader).map_err(|_| io::Error::last_os_error())?;
        // The pipe has one instance, so this fails if anybody else has come first.
        let writer = OpenOptions::new().write(true).open(name)?;
        let modes = FILE_SKIP_COMPLETION_PORT_ON_SUCCESS | FILE_SKIP_SET_EVENT_ON_HANDLE;
        // SAFETY: the handle is open.
        match unsafe { SetFileCompletionNotificationModes(reader.as_raw_handle(), modes as u8) } {
            0 => Err(io::Error::last_os_error()),
            _ => Ok(Self { reader, writer: writer.into() }),
        }
    }

    fn is(&self, handle: HANDLE) -> bool {
        // SAFETY: a wrong handle only compares as different.
        unsafe { CompareObjectHandles(self.reader.as_raw_handle(), handle) != 0 }
    }

    /// For a new request. The lock lets the signal of the `OVERLAPPED`'s last request come first.
    pub(super) fn reset_event(&self, block: &Block) -> Result {
        let _reporting = self.writer.lock();
        // SAFETY: a wrong handle only makes the call fail.
        let is_reset = block.event().is_null() || unsafe { ResetEvent(block.event()) } != 0;
        require(is_reset, Status::INVALID_HANDLE)
    }

    /// Stores the status, signals the event and queues the packet, in the order that Windows does.
    pub(super) fn report(&self, block: Block, status: Status) {
        let mut writer = self.writer.lock();
        // The second try is for a program that has closed the event.
        if !self.start_read(&block, block.event()) && !self.start_read(&block, null_mut()) {
            log::write(Level::Warn, format_args!("cannot report the end of a request"));
            // SAFETY: a wrong handle only makes the call fail.
            unsafe { SetEvent(block.event()) };
            return block.finish(status);
        }
        block.finish(status);
        if status != Status::SUCCESS || writer.write_all(&[0]).is_err() {
            // SAFETY: the handle is open.
            unsafe { CancelIoEx(self.reader.as_raw_handle(), null()) };
        }
    }

    fn start_read(&self, block: &Block, event: HANDLE) -> bool {
        let (file, context) = (self.reader.as_raw_handle(), block.packet_context());
        loop {
            // SAFETY: the places for the results are static, and the context is only passed on.
            let started = unsafe {
                let (io, byte) = (&raw mut (*DISCARDED.0.get()).0, &raw mut (*DISCARDED.0.get()).1);
                NtReadFile(file, event, None, context, io.cast(), byte.cast(), 1, null(), null())
            };
            // A byte is left over if the program has cancelled an earlier read. It brings no packet.
            if Status(started) != Status::SUCCESS {
                return Status(started) == Status::PENDING;
            }
        }
    }
}
