//! The catalog's calls, as the program of `winverbs run` gets them.

use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use windows_sys::Win32::Foundation::{HANDLE, HMODULE};
use windows_sys::Win32::Networking::WinSock::*;
use windows_sys::Win32::System::IO::OVERLAPPED;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleFileNameW,
    GetModuleHandleExW, GetModuleHandleW,
};
use windows_sys::Win32::System::SystemServices::DLL_PROCESS_ATTACH;
use windows_sys::core::GUID;
use windows_sys::w;

use crate::entry::{Enumerate, PROVIDER_LIBRARY, entry, is_ours, list_with};
use crate::redirect::redirect;

type GetPath = unsafe extern "system" fn(*const GUID, *mut u16, *mut i32, *mut i32) -> i32;
type AwaitChange = unsafe extern "system" fn(
    *mut HANDLE,
    *mut OVERLAPPED,
    LPWSAOVERLAPPED_COMPLETION_ROUTINE,
) -> i32;

/// The provider's, with its terminator.
static PATH: OnceLock<Vec<u16>> = OnceLock::new();

/// Winsock is loaded by now, since this DLL imports it. Its imports are left as they are, so the
/// calls below reach Winsock's own functions.
#[unsafe(no_mangle)]
extern "system" fn DllMain(own: HMODULE, reason: u32, _: *mut c_void) -> i32 {
    if reason != DLL_PROCESS_ATTACH {
        return 1;
    }
    let mut path = vec![0; 1 << 15];
    let pin = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: the results have room. Both modules then stay for good.
    let (length, winsock) = unsafe {
        GetModuleHandleExW(pin, own.cast(), &mut std::ptr::null_mut());
        (
            GetModuleFileNameW(own, path.as_mut_ptr(), path.len() as u32),
            GetModuleHandleW(w!("ws2_32.dll")),
        )
    };
    let folder = path[..length as usize].iter().rposition(|unit| *unit == u16::from(b'\\'));
    let folder = path[..folder.map_or(0, |last| last + 1)].iter().copied();
    PATH.get_or_init(|| folder.chain(PROVIDER_LIBRARY.encode_utf16()).chain([0]).collect());

    let replacements: [(&CStr, *const ()); 3] = [
        (c"WSCEnumProtocols", enumerate as Enumerate as _),
        (c"WSCGetProviderPath", get_path as GetPath as _),
        (c"WSAProviderConfigChange", await_change as AwaitChange as _),
    ];
    // SAFETY: each has the signature of the function that it replaces, and we hold the loader's lock.
    if unsafe { redirect(winsock, &replacements, own) }.is_none() {
        eprintln!("winverbs: cannot show the NetworkDirect provider to this program");
    }
    1
}

/// Ours comes first, so that a program which takes the first provider gets it.
unsafe extern "system" fn enumerate(
    protocols: *const i32,
    buffer: *mut WSAPROTOCOL_INFOW,
    bytes: *mut u32,
    error: *mut i32,
) -> i32 {
    // A list of protocols ends in 0, so it cannot name ours.
    if !protocols.is_null() || bytes.is_null() || error.is_null() {
        // SAFETY: the caller makes the same promises.
        return unsafe { WSCEnumProtocols(protocols, buffer, bytes, error) };
    }
    // SAFETY: it is that function, and the caller's pointers lead to a size and a code.
    let (listed, bytes, error) =
        unsafe { (list_with(WSCEnumProtocols, null()), &mut *bytes, &mut *error) };
    let others = match listed {
        Ok(listed) => listed.into_iter().filter(|entry| !is_ours(&entry.ProviderId)),
        Err(code) => return fail(error, code),
    };
    let entries: Vec<_> = [entry()].into_iter().chain(others).collect();
    let needed = size_of_val(&entries[..]) as u32;
    if std::mem::replace(bytes, needed) < needed || buffer.is_null() {
        return fail(error, WSAENOBUFS);
    }
    // SAFETY: the caller has said that the buffer has the room.
    unsafe {
        buffer.cast::<u8>().copy_from_nonoverlapping(entries.as_ptr().cast(), needed as usize)
    };
    entries.len() as i32
}

unsafe extern "system" fn get_path(
    id: *const GUID,
    buffer: *mut u16,
    length: *mut i32,
    error: *mut i32,
) -> i32 {
    // SAFETY: each of the caller's pointers is null or valid.
    let (wanted, room, code) = unsafe { (id.as_ref(), length.as_mut(), error.as_mut()) };
    let (Some(path), Some(room), Some(code)) =
        (PATH.get().filter(|_| wanted.is_some_and(is_ours)), room, code)
    else {
        // SAFETY: the caller makes the same promises.
        return unsafe { WSCGetProviderPath(id, buffer, length, error) };
    };
    if buffer.is_null() || *room < path.len() as i32 {
        *room = path.len() as i32;
        return fail(code, WSAEFAULT);
    }
    // SAFETY: the caller has said that the buffer has the room.
    unsafe { buffer.copy_from_nonoverlapping(path.as_ptr(), path.len()) };
    0
}

/// Wine lacks this call, and Microsoft's helper library gives up without it. Wine's catalog never
/// changes, so any handle that takes a completion port will do, and a wait on it never ends.
unsafe extern "system" fn await_change(
    handle: *mut HANDLE,
    overlapped: *mut OVERLAPPED,
    routine: LPWSAOVERLAPPED_COMPLETION_ROUTINE,
) -> i32 {
    // SAFETY: the caller makes the same promises.
    let (result, error) = unsafe {
        WSASetLastError(0);
        (WSAProviderConfigChange(handle, overlapped, routine), WSAGetLastError())
    };
    // A real failure has a cause.
    if result != SOCKET_ERROR || error != 0 || handle.is_null() {
        return result;
    }
    // SAFETY: the pointer leads to a handle, and the calls take no other memory.
    unsafe {
        if !(*handle).is_null() {
            WSASetLastError(WSA_IO_PENDING);
            return SOCKET_ERROR;
        }
        let flags = WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT;
        let socket = WSASocketW(AF_INET.into(), SOCK_DGRAM, 0, null(), 0, flags);
        if socket == INVALID_SOCKET {
            return SOCKET_ERROR;
        }
        *handle = std::ptr::without_provenance_mut(socket);
    }
    0
}

fn fail(place: &mut i32, code: i32) -> i32 {
    *place = code;
    SOCKET_ERROR
}
