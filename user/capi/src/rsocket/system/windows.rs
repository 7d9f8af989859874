//! Winsock's names and calls, as rsockets use them. What it lacks is defined as in `rsocket.h`.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};
use std::net::UdpSocket;
use std::os::windows::io::{AsRawSocket, AsSocket, FromRawSocket};
use std::time::Duration;

pub(super) use WinSock::{
    FD_SET as fd_set, IP_TOS, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, IPV6_TCLASS,
    IPV6_V6ONLY, LINGER as linger, MSG_OOB, MSG_PEEK, MSG_WAITALL, POLLERR, POLLHUP, POLLIN,
    POLLNVAL, POLLOUT, POLLRDBAND as POLLPRI, POLLRDNORM, POLLWRNORM, SD_BOTH as SHUT_RDWR,
    SD_RECEIVE as SHUT_RD, SD_SEND as SHUT_WR, SO_ACCEPTCONN, SO_BROADCAST, SO_ERROR, SO_KEEPALIVE,
    SO_LINGER, SO_OOBINLINE, SO_RCVBUF, SO_RCVTIMEO, SO_REUSEADDR, SO_SNDBUF, SO_SNDTIMEO, SO_TYPE,
    SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_MAXSEG,
    TCP_NODELAY, TIMEVAL as timeval, WSAPOLLFD as pollfd,
};
use windows_sys::Win32::Networking::WinSock;

use crate::errno::{Errno, Result};

pub(super) const AF_UNSPEC: c_int = WinSock::AF_UNSPEC as _;
pub(super) const AF_INET: c_int = WinSock::AF_INET as _;
pub(super) const AF_INET6: c_int = WinSock::AF_INET6 as _;
pub(super) const MSG_TRUNC: c_int = WinSock::MSG_TRUNC as _;
pub(super) const MSG_DONTWAIT: c_int = 0x40;
pub(super) const F_GETFD: c_int = 1;
pub(super) const F_SETFD: c_int = 2;
pub(super) const F_GETFL: c_int = 3;
pub(super) const F_SETFL: c_int = 4;
pub(super) const FD_CLOEXEC: c_int = 1;
pub(super) const O_NONBLOCK: c_int = 0x800;
pub(super) const SOCK_NONBLOCK: c_int = 0x800;
pub(super) const SOCK_CLOEXEC: c_int = 0x80000;
pub(super) const PROT_WRITE: c_int = 2;
/// There is no such event.
pub(super) const POLLRDHUP: i16 = 0;

/// It is an `int`, of which a negative one then counts as too long.
pub(super) type socklen_t = u32;
pub(super) type nfds_t = u32;
pub(super) type off_t = i64;
/// It only holds a number that no other socket has.
pub(super) type Placeholder = UdpSocket;
/// The value of `SO_RCVTIMEO`, in milliseconds.
pub(super) type Timeout = u32;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct iovec {
    pub(super) iov_base: *mut c_void,
    pub(super) iov_len: usize,
}

#[repr(C)]
pub(super) struct msghdr {
    pub(super) msg_name: *mut c_void,
    pub(super) msg_namelen: socklen_t,
    pub(super) msg_iov: *mut iovec,
    pub(super) msg_iovlen: usize,
    pub(super) msg_control: *mut c_void,
    pub(super) msg_controllen: usize,
    pub(super) msg_flags: c_int,
}

/// Defines calls of Winsock's that take a socket as a number, and their other arguments as on Linux.
macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As for the function of C.
        pub(super) unsafe fn $name(fd: c_int, $($argument: $type),*) -> c_int {
            // SAFETY: as the caller promises.
            unsafe { WinSock::$name(fd as _, $($argument as _),*) }
        }
    )*};
}

calls! {
    bind(address: *const c_void, length: socklen_t);
    connect(address: *const c_void, length: socklen_t);
    getsockopt(level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t);
    setsockopt(level: c_int, name: c_int, value: *const c_void, length: socklen_t);
}

pub(super) fn placeholder() -> Result<Placeholder> {
    udp_socket(AF_INET)
}

pub(super) fn udp_socket(family: c_int) -> Result<UdpSocket> {
    crate::sys::prepare();
    let flags = WinSock::WSA_FLAG_OVERLAPPED | WinSock::WSA_FLAG_NO_HANDLE_INHERIT;
    // SAFETY: the call takes no memory, and gives a new socket or fails.
    unsafe {
        let socket = WinSock::WSASocketW(family, SOCK_DGRAM, 0, std::ptr::null(), 0, flags);
        Errno::of_call(socket as c_int).map(|_| UdpSocket::from_raw_socket(socket as _))
    }
}

/// Only the low 32 bits of a handle are significant.
pub(super) fn number(socket: impl AsSocket) -> c_int {
    socket.as_socket().as_raw_socket() as c_int
}

pub(super) fn entry(fd: c_int, events: i16) -> pollfd {
    pollfd { fd: fd as _, events, revents: 0 }
}

pub(super) fn number_in(entry: &pollfd) -> c_int {
    entry.fd as c_int
}

/// # Safety
/// The list must be valid, and used by nothing else.
pub(super) unsafe fn poll(list: *mut [pollfd], timeout: Duration) -> Result<c_int> {
    // SAFETY: as the caller promises.
    let list = unsafe { &mut *list };
    // `WSAPoll` refuses a list that has no socket.
    if list.iter().all(|entry| number_in(entry) < 0) {
        list.iter_mut().for_each(|entry| entry.revents = 0);
        std::thread::sleep(timeout);
        return Ok(0);
    }
    let milliseconds = timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(-1);
    // SAFETY: the pointer and the length are the list's.
    Errno::of_call(unsafe { WinSock::WSAPoll(list.as_mut_ptr(), list.len() as _, milliseconds) })?;
    // It may mark an entry that was to be skipped as invalid.
    list.iter_mut().filter(|entry| number_in(entry) < 0).for_each(|entry| entry.revents = 0);
    Ok(list.iter().filter(|entry| entry.revents != 0).count() as c_int)
}

pub(super) fn wait_until_readable(fd: c_int) -> Result<(), c_int> {
    // SAFETY: the list is this call's own.
    unsafe { poll(&mut [entry(fd, POLLIN)][..], Duration::MAX) }.map(drop).map_err(|errno| errno.0)
}

/// Leaves in the set those of its members that `keeps` accepts.
///
/// # Safety
/// The set must be valid, and used by nothing else. A program may have defined it to be of any size.
pub(super) unsafe fn retain(set: *mut fd_set, _limit: c_int, mut keeps: impl FnMut(c_int) -> bool) {
    // SAFETY: as the caller promises, and the array has as many members as it says.
    unsafe {
        let members = (&raw mut (*set).fd_array).cast::<WinSock::SOCKET>();
        for index in 0..std::mem::take(&mut (*set).fd_count) as usize {
            if keeps(*members.add(index) as c_int) {
                *members.add((*set).fd_count as usize) = *members.add(index);
                (*set).fd_count += 1;
            }
        }
    }
}
