use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::sync::Once;

pub(crate) use libc::ENODATA;
use windows_sys::Win32::Foundation::{WAIT_OBJECT_0, WAIT_TIMEOUT};
use windows_sys::Win32::Networking::WinSock;
pub(crate) use windows_sys::Win32::Networking::WinSock::{
    ADDRINFOA as AddressInfo, AF_INET, AF_INET6, AI_NUMERICHOST, AI_PASSIVE, SOCK_STREAM,
    freeaddrinfo,
};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
    GetModuleHandleW, GetProcAddress,
};
use windows_sys::Win32::System::Threading::{INFINITE, WaitForSingleObject};
use windows_sys::{s, w};
use winverbs_locks::Mutex;

/// As large as x86-64 Linux has them, so that one set of offsets serves both.
pub(crate) type Lock = [u64; 5];
pub(crate) type Condition = [u64; 6];

type ErrnoPlace = unsafe extern "C" fn() -> *mut c_int;

unsafe extern "C" {
    fn _errno() -> *mut c_int;
}

/// For each channel's descriptor, whether a call on it fails where it would wait.
static IS_NONBLOCKING: Mutex<BTreeMap<c_int, bool>> = Mutex::new(BTreeMap::new());

/// For a program that has a C runtime of its own inside it, or none.
#[unsafe(no_mangle)]
extern "C" fn winverbs_errno_location() -> *mut c_int {
    thread_local!(static ERRNO: Cell<c_int> = const { Cell::new(0) });
    ERRNO.with(Cell::as_ptr)
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_set_nonblocking(descriptor: c_int, is_on: c_int) -> c_int {
    let known = IS_NONBLOCKING.lock().get_mut(&descriptor).map(|flag| *flag = is_on != 0);
    known.ok_or(libc::EBADF).map_err(set_errno).map_or(-1, |()| 0)
}

pub(crate) fn prepare() {
    static ONCE: Once = Once::new();
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: the address lies in this module, and the results have room.
    ONCE.call_once(|| unsafe {
        // The driver's threads outlive a `FreeLibrary`.
        GetModuleHandleExW(flags, (&raw const ONCE).cast(), &mut std::ptr::null_mut());
        WinSock::WSAStartup(0x0202, &mut WinSock::WSADATA::default());
    });
}

/// The C runtime's number for one of Winsock's errors.
pub(crate) fn errno_of(system_error: c_int) -> c_int {
    match system_error {
        WinSock::WSAEACCES => libc::EACCES,
        WinSock::WSAEADDRINUSE => libc::EADDRINUSE,
        WinSock::WSAEADDRNOTAVAIL => libc::EADDRNOTAVAIL,
        WinSock::WSAEAFNOSUPPORT => libc::EAFNOSUPPORT,
        WinSock::WSAECONNREFUSED | WinSock::WSAECONNRESET => libc::ECONNREFUSED,
        WinSock::WSAEDESTADDRREQ => libc::EDESTADDRREQ,
        WinSock::WSAEFAULT => libc::EFAULT,
        WinSock::WSAEHOSTUNREACH => libc::EHOSTUNREACH,
        WinSock::WSAEINVAL => libc::EINVAL,
        WinSock::WSAEMFILE => libc::EMFILE,
        WinSock::WSAEMSGSIZE => libc::EMSGSIZE,
        WinSock::WSAENETUNREACH => libc::ENETUNREACH,
        WinSock::WSAENOBUFS => libc::ENOBUFS,
        WinSock::WSAENOPROTOOPT => libc::ENOPROTOOPT,
        WinSock::WSAENOTCONN => libc::ENOTCONN,
        WinSock::WSAENOTSOCK => libc::EBADF,
        _ => libc::EIO,
    }
}

/// In our own place, in the universal C runtime, and in the older one that MinGW's programs use.
pub(crate) fn set_errno(value: c_int) {
    // SAFETY: the last function is `_errno` too, and each place is this thread's own.
    unsafe {
        *winverbs_errno_location() = value;
        *_errno() = value;
        let older = GetModuleHandleW(w!("msvcrt.dll"));
        if !older.is_null()
            && let Some(place) = GetProcAddress(older, s!("_errno"))
        {
            *std::mem::transmute::<unsafe extern "system" fn() -> isize, ErrnoPlace>(place)() =
                value;
        }
    }
}

#[inline]
pub(crate) fn without_cancellation<T>(call: impl FnOnce() -> T) -> T {
    call()
}

/// For a new channel. Only the low 32 bits of a handle are significant.
pub(crate) fn descriptor(channel: &impl AsHandle) -> c_int {
    let descriptor = channel.as_handle().as_raw_handle().addr() as c_int;
    IS_NONBLOCKING.lock().insert(descriptor, false);
    descriptor
}

pub(crate) fn is_blocking(descriptor: c_int) -> bool {
    IS_NONBLOCKING.lock().get(&descriptor) != Some(&true)
}

pub(crate) fn wait_until_readable(descriptor: c_int) -> Result<(), c_int> {
    let event = std::ptr::without_provenance_mut(descriptor as usize);
    let milliseconds = if is_blocking(descriptor) { INFINITE } else { 0 };
    // SAFETY: the channel keeps its event open.
    match unsafe { WaitForSingleObject(event, milliseconds) } {
        WAIT_OBJECT_0 => Ok(()),
        WAIT_TIMEOUT => Err(libc::EAGAIN),
        _ => Err(libc::EIO),
    }
}

/// # Safety
/// As for the function of C.
pub(crate) unsafe fn getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const AddressInfo,
    found: *mut *mut AddressInfo,
) -> c_int {
    prepare();
    // SAFETY: as the caller promises.
    unsafe { WinSock::getaddrinfo(node.cast(), service.cast(), hints, found) }
}

/// What a thread does on Linux whose channel is destroyed while it waits.
pub(crate) fn wait_for_ever() -> c_int {
    loop {
        std::thread::park();
    }
}
