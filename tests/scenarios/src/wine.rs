//! Killing a process under Wine so that its sockets close.
//!
//! Wine 8's server keeps a socket for ever if a thread dies inside a send or a poll on it. The process
//! then looks silent and not gone, and its ports stay in use.
#![cfg(all(windows, target_arch = "x86_64"))]

use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::time::Duration;

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, CONTEXT_CONTROL_AMD64, GetThreadContext,
};
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32Next,
};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleW, GetProcAddress};
use windows_sys::Win32::System::Threading::{
    OpenProcess, OpenThread, PROCESS_ALL_ACCESS, THREAD_GET_CONTEXT, THREAD_QUERY_INFORMATION,
    TerminateProcess,
};
use windows_sys::core::PCSTR;
use windows_sys::{s, w};

windows_link::link!("ntdll.dll" "system" fn NtSuspendProcess(process: HANDLE) -> i32);
windows_link::link!("ntdll.dll" "system" fn NtResumeProcess(process: HANDLE) -> i32);
windows_link::link!("ntdll.dll" "system" fn NtQueryInformationThread(
    thread: HANDLE, class: i32, into: *mut [usize; 6], bytes: u32, written: *mut u32
) -> i32);

/// The size of the code through which a thread makes one system call.
const STUB_BYTES: u64 = 32;

/// Ends the process with this id, unless it has ended.
pub fn kill(id: u32) {
    // SAFETY: the call takes no memory, and opens a handle.
    if let Some(process) = unsafe { own(OpenProcess(PROCESS_ALL_ACCESS, 0, id)) } {
        suspend_between_socket_calls(&process, id);
        // SAFETY: the handle is open.
        unsafe { TerminateProcess(process.as_raw_handle(), 1) };
    }
}

/// On Windows it does nothing.
fn suspend_between_socket_calls(process: &OwnedHandle, id: u32) {
    let (Some(_), Some(stub)) =
        (export(s!("wine_get_version")), export(s!("NtDeviceIoControlFile")))
    else {
        return;
    };
    // Wine maps ntdll at one address in every process.
    let is_in_call = |thread| position(thread).is_some_and(|at| at.wrapping_sub(stub) < STUB_BYTES);
    let start = std::time::Instant::now();
    // SAFETY: the handle is open.
    while unsafe { NtSuspendProcess(process.as_raw_handle()) } == 0
        && threads_of(id).any(is_in_call)
    {
        // SAFETY: as above.
        unsafe { NtResumeProcess(process.as_raw_handle()) };
        assert!(start.elapsed() < crate::WAIT, "the process never leaves its call");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn export(name: PCSTR) -> Option<u64> {
    // SAFETY: the names are terminated strings, and every process has that module.
    unsafe { GetProcAddress(GetModuleHandleW(w!("ntdll.dll")), name) }
        .map(|code| code as usize as u64)
}

/// # Safety
/// The handle must be the result of a call that opens one.
unsafe fn own(handle: HANDLE) -> Option<OwnedHandle> {
    let is_valid = !handle.is_null() && handle != INVALID_HANDLE_VALUE;
    // SAFETY: as the caller promises.
    is_valid.then(|| unsafe { OwnedHandle::from_raw_handle(handle) })
}

fn threads_of(process: u32) -> impl Iterator<Item = u32> {
    // SAFETY: the call takes no memory, and opens a handle.
    let snapshot = unsafe { own(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0)) }.unwrap();
    let next = move || {
        let mut entry =
            THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..<_>::default() };
        // SAFETY: the snapshot is open, and the entry has its size. A new snapshot is at its start.
        (unsafe { Thread32Next(snapshot.as_raw_handle(), &mut entry) } != 0).then_some(entry)
    };
    std::iter::from_fn(next)
        .filter(move |it| it.th32OwnerProcessID == process)
        .map(|it| it.th32ThreadID)
}

/// The instruction pointer, of a thread that has begun and not ended. It waits until that has stopped.
fn position(thread: u32) -> Option<u64> {
    #[repr(align(16))]
    struct Aligned(CONTEXT);
    // SAFETY: the call takes no memory, and opens a handle.
    let thread =
        unsafe { own(OpenThread(THREAD_GET_CONTEXT | THREAD_QUERY_INFORMATION, 0, thread)) }?;
    // A thread whose maker was suspended too soon never begins, and so never stops.
    has_begun(&thread).then_some(())?;
    let mut context = Aligned(CONTEXT { ContextFlags: CONTEXT_CONTROL_AMD64, ..<_>::default() });
    // SAFETY: the thread is open, and the context is aligned as the call needs.
    (unsafe { GetThreadContext(thread.as_raw_handle(), &mut context.0) } != 0)
        .then_some(context.0.Rip)
}

fn has_begun(thread: &OwnedHandle) -> bool {
    const BASIC_INFORMATION: i32 = 0;
    let (thread, mut facts) = (thread.as_raw_handle(), [0; 6]);
    let bytes = size_of_val(&facts) as u32;
    // SAFETY: the thread is open, and the pointer and the size describe `facts`.
    unsafe { NtQueryInformationThread(thread, BASIC_INFORMATION, &mut facts, bytes, &mut 0) };
    let [_exit_status, environment_block, ..] = facts;
    environment_block != 0
}
