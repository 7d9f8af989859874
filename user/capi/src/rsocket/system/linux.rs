//! The system's names and calls, as rsockets use them.

use std::ffi::c_int;
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

pub(super) use libc::{
    AF_INET, AF_INET6, AF_UNSPEC, F_GETFD, F_GETFL, F_SETFD, F_SETFL, FD_CLOEXEC, IP_TOS,
    IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, IPV6_TCLASS, IPV6_V6ONLY, MSG_DONTWAIT,
    MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, O_NONBLOCK, POLLERR, POLLHUP, POLLIN, POLLNVAL,
    POLLOUT, POLLPRI, POLLRDHUP, POLLRDNORM, POLLWRNORM, PROT_WRITE, SHUT_RD, SHUT_RDWR, SHUT_WR,
    SO_ACCEPTCONN, SO_BROADCAST, SO_ERROR, SO_KEEPALIVE, SO_LINGER, SO_OOBINLINE, SO_RCVBUF,
    SO_RCVTIMEO, SO_REUSEADDR, SO_SNDBUF, SO_SNDTIMEO, SO_TYPE, SOCK_CLOEXEC, SOCK_DGRAM,
    SOCK_NONBLOCK, SOCK_STREAM, SOL_SOCKET, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_MAXSEG,
    TCP_NODELAY, bind, connect, fd_set, getsockopt, iovec, linger, msghdr, nfds_t, off_t, pollfd,
    setsockopt, socklen_t, timeval,
};

use crate::errno::{Errno, Result};
pub(super) use crate::sys::wait_until_readable;

/// It only holds a number.
pub(super) type Placeholder = OwnedFd;
/// The value of `SO_RCVTIMEO`.
pub(super) type Timeout = timeval;

/// What `socket` means within this shared library: see `build.rs`.
#[unsafe(no_mangle)]
extern "C" fn winverbs_system_socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: the call takes no memory.
    unsafe { libc::syscall(libc::SYS_socket, family, kind, protocol) as c_int }
}

pub(super) fn placeholder() -> Result<Placeholder> {
    // SAFETY: the call takes no memory, and gives a new descriptor or fails.
    unsafe {
        Errno::of_call(libc::eventfd(0, libc::EFD_CLOEXEC)).map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub(super) fn udp_socket(family: c_int) -> Result<UdpSocket> {
    let fd = Errno::of_call(winverbs_system_socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0))?;
    // SAFETY: it is new.
    Ok(unsafe { UdpSocket::from_raw_fd(fd) })
}

pub(super) fn number(descriptor: impl AsFd) -> c_int {
    descriptor.as_fd().as_raw_fd()
}

pub(super) fn entry(fd: c_int, events: i16) -> pollfd {
    pollfd { fd, events, revents: 0 }
}

pub(super) fn number_in(entry: &pollfd) -> c_int {
    entry.fd
}

/// It is `ppoll`, since `librspreload.so` replaces `poll`.
///
/// # Safety
/// The list must be valid, and used by nothing else.
pub(super) unsafe fn poll(list: *mut [pollfd], timeout: Duration) -> Result<c_int> {
    let seconds = timeout.as_secs().min(c_int::MAX as u64);
    let time = libc::timespec { tv_sec: seconds as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: as the caller promises.
    Errno::of_call(unsafe { libc::ppoll(list.cast(), list.len() as _, &time, std::ptr::null()) })
}

/// Leaves in the set those of its members below `limit` that `keeps` accepts.
///
/// # Safety
/// The set must be valid, and used by nothing else.
pub(super) unsafe fn retain(set: *mut fd_set, limit: c_int, mut keeps: impl FnMut(c_int) -> bool) {
    for fd in 0..limit.min(libc::FD_SETSIZE as c_int) {
        // SAFETY: as the caller promises, and the descriptor is within a set.
        unsafe {
            if libc::FD_ISSET(fd, set) && !keeps(fd) {
                libc::FD_CLR(fd, set);
            }
        }
    }
}
