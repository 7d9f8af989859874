use std::ffi::c_int;
use std::os::fd::AsRawFd;

pub(crate) use libc::{
    AF_INET, AF_INET6, AI_NUMERICHOST, AI_PASSIVE, ENODATA, SOCK_STREAM, addrinfo as AddressInfo,
    freeaddrinfo, getaddrinfo, pthread_cond_t as Condition, pthread_mutex_t as Lock,
};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
}

pub(crate) fn prepare() {}

pub(crate) fn errno_of(system_error: c_int) -> c_int {
    system_error
}

pub(crate) fn set_errno(value: c_int) {
    // SAFETY: the place is this thread's own.
    unsafe { *libc::__errno_location() = value };
}

#[inline]
pub(crate) fn without_cancellation<T>(call: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: `state` is there to be written.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = call();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

pub(crate) fn descriptor(channel: &impl AsRawFd) -> c_int {
    channel.as_raw_fd()
}

pub(crate) fn is_blocking(descriptor: c_int) -> bool {
    // SAFETY: the call takes no memory.
    unsafe { libc::fcntl(descriptor, libc::F_GETFL) & libc::O_NONBLOCK == 0 }
}

/// A peek obeys `O_NONBLOCK` and `SA_RESTART` as the `read` in rdma-core does; `poll` would not.
pub(crate) fn wait_until_readable(descriptor: c_int) -> Result<(), c_int> {
    // SAFETY: there is room for the one byte.
    match unsafe { libc::recv(descriptor, [0_u8].as_mut_ptr().cast(), 1, libc::MSG_PEEK) } {
        1 => Ok(()),
        0 => Err(wait_for_ever()),
        _ => Err(match std::io::Error::last_os_error().raw_os_error() {
            // Its other end has been closed with data unread.
            Some(libc::ECONNRESET) => wait_for_ever(),
            errno => errno.unwrap_or(libc::EIO),
        }),
    }
}

/// What a thread does on Linux whose channel is destroyed while it waits.
pub(crate) fn wait_for_ever() -> c_int {
    // SAFETY: the call takes no memory.
    unsafe { libc::pause() };
    libc::EINTR
}
