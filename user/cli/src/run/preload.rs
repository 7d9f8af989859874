//! What `LD_PRELOAD` does, on Windows: a program loads a DLL of ours before its entry point runs.
//!
//! The program starts suspended, and its first thread gets an asynchronous call of `LoadLibraryW`. The
//! system makes that call once the program's own DLLs are ready. This needs no right beyond those
//! that every process has over its child.

use std::io;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, HandleOrNull, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::ptr::{null, null_mut};

use windows_sys::Win32::Foundation::{HANDLE, PAPCFUNC};
use windows_sys::Win32::System::Diagnostics::Debug::WriteProcessMemory;
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleW, GetProcAddress};
use windows_sys::Win32::System::Memory::{MEM_COMMIT, MEM_RESERVE, PAGE_READWRITE, VirtualAllocEx};
use windows_sys::Win32::System::SystemInformation::IMAGE_FILE_MACHINE_ARM64;
use windows_sys::Win32::System::Threading::*;
use windows_sys::{s, w};
use winverbs::log::{self, Level};

/// A program that cannot take the DLL still runs, since it may need only the C libraries.
pub(super) fn spawn(command: &mut Command, library: &Path) -> io::Result<Child> {
    let mut child = command.creation_flags(CREATE_SUSPENDED).spawn()?;
    let resumed = first_thread(&child).and_then(|thread| {
        if let Err(error) = queue_load(&child, &thread, library) {
            log::write(
                Level::Warn,
                format_args!("the program will not see NetworkDirect: {error}"),
            );
        }
        // SAFETY: the handle is open.
        check(unsafe { ResumeThread(thread.as_raw_handle()) } != u32::MAX)
    });
    if resumed.is_err() {
        child.kill()?;
    }
    resumed.map(|()| child)
}

fn check(has_succeeded: bool) -> io::Result<()> {
    if has_succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// `std` keeps its own handle to itself. Threads are listed in the order in which they were made.
fn first_thread(child: &Child) -> io::Result<OwnedHandle> {
    // SAFETY: the result is a new handle or invalid.
    let list =
        unsafe { HandleOrInvalid::from_raw_handle(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0)) };
    let list = OwnedHandle::try_from(list).map_err(|_| io::Error::last_os_error())?;
    let mut entry = THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..<_>::default() };
    // SAFETY: the entry has the size that it says.
    check(unsafe { Thread32First(list.as_raw_handle(), &mut entry) } != 0)?;
    while entry.th32OwnerProcessID != child.id() {
        // SAFETY: as above.
        check(unsafe { Thread32Next(list.as_raw_handle(), &mut entry) } != 0)?;
    }
    let rights = THREAD_SET_CONTEXT | THREAD_SUSPEND_RESUME;
    // SAFETY: the result is a new handle or null.
    let thread =
        unsafe { HandleOrNull::from_raw_handle(OpenThread(rights, 0, entry.th32ThreadID)) };
    OwnedHandle::try_from(thread).map_err(|_| io::Error::last_os_error())
}

/// Equal for processes of one architecture.
fn architecture(process: HANDLE) -> [u16; 2] {
    let (mut if_32_bit, mut native) = (0, 0);
    // SAFETY: the results have room.
    unsafe { IsWow64Process2(process, &mut if_32_bit, &mut native) };
    let mut about = PROCESS_MACHINE_INFORMATION::default();
    // Only there do two 64-bit architectures run.
    if native == IMAGE_FILE_MACHINE_ARM64 {
        let (place, room) = ((&raw mut about).cast(), size_of_val(&about) as u32);
        // SAFETY: the result has that room.
        unsafe { GetProcessInformation(process, ProcessMachineTypeInfo, place, room) };
    }
    [if_32_bit, about.ProcessMachine]
}

fn queue_load(child: &Child, thread: &OwnedHandle, library: &Path) -> io::Result<()> {
    let process = child.as_raw_handle();
    // SAFETY: the call takes no memory.
    if architecture(process) != architecture(unsafe { GetCurrentProcess() }) {
        return Err(io::Error::other("it is built for another architecture than this command"));
    }
    let path: Vec<_> = library.as_os_str().encode_wide().chain([0]).collect();
    let (bytes, kind) = (size_of_val(&path[..]), MEM_RESERVE | MEM_COMMIT);
    // SAFETY: it changes only the child.
    let place = unsafe { VirtualAllocEx(process, null(), bytes, kind, PAGE_READWRITE) };
    check(!place.is_null())?;
    let from = path.as_ptr().cast();
    // SAFETY: the path has that many bytes.
    check(unsafe { WriteProcessMemory(process, place, from, bytes, null_mut()) } != 0)?;
    // SAFETY: the names are terminated strings. All processes of one architecture have that DLL at
    // one address, and the function takes one pointer, as an asynchronous call does.
    check(unsafe {
        let load = GetProcAddress(GetModuleHandleW(w!("kernel32.dll")), s!("LoadLibraryW"));
        let load: PAPCFUNC = std::mem::transmute(load);
        load.is_some() && QueueUserAPC(load, thread.as_raw_handle(), place.addr()) != 0
    })
}
