//! Reporting to a completion port of the application's.

use std::os::windows::io::{AsRawHandle, BorrowedHandle};

use windows_sys::Wdk::Foundation::{NtQueryObject, ObjectTypeInformation};
use windows_sys::Win32::Foundation::UNICODE_STRING;
use windows_sys::Win32::System::IO::PostQueuedCompletionStatus;

use crate::{Error, ErrorKind, Pending, Result};

const ACTION: &str = "report to the completion port";

impl<T> Pending<T> {
    /// Posts one packet to an I/O completion port when the operation ends, or at once if it has.
    /// [`wait`](Self::wait) then returns without waiting. Windows only, on either host.
    ///
    /// The packet has `key` for its key, `context` in place of the `OVERLAPPED` pointer, and the
    /// operation's NTSTATUS, which is 0 for success, in place of the byte count. It comes for an
    /// operation that is cancelled or dropped too.
    pub fn post_to(&self, port: BorrowedHandle<'_>, key: usize, context: usize) -> Result<()> {
        if !is_completion_port(port) {
            let cause = "the handle is not an I/O completion port";
            return Err(Error::new(ErrorKind::InvalidInput, ACTION, cause));
        }
        let port = port
            .try_clone_to_owned()
            .map_err(|error| Error::new(ErrorKind::OutOfResources, ACTION, error.to_string()))?;
        self.on_end(move |status| {
            let context = std::ptr::with_exposed_provenance(context);
            // SAFETY: the port is open, and the pointer is only passed on.
            unsafe { PostQueuedCompletionStatus(port.as_raw_handle(), status.0, key, context) };
        });
        Ok(())
    }
}

/// Asked beforehand, since nobody could be told if the post failed.
fn is_completion_port(handle: BorrowedHandle<'_>) -> bool {
    // The answer begins with the type's name, whose text lies further on in the buffer.
    let mut answer = [UNICODE_STRING::default(); 64];
    let (place, room) = (answer.as_mut_ptr().cast(), size_of_val(&answer) as u32);
    // SAFETY: `place` and `room` describe `answer`.
    if unsafe { NtQueryObject(handle.as_raw_handle(), ObjectTypeInformation, place, room, &mut 0) }
        < 0
    {
        return false;
    }
    // SAFETY: the system has filled in the name, and `answer` outlives the slice.
    let name =
        unsafe { std::slice::from_raw_parts(answer[0].Buffer, usize::from(answer[0].Length) / 2) };
    name.iter().copied().eq("IoCompletion".encode_utf16())
}
