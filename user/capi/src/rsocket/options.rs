//! Socket options, and the flags of `rfcntl`.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use winverbs::stream::nonblocking::{Config, Waiter};

use super::connect::number_or_minus_one;
use super::poll::Time;
use super::socket::{Direction, Role, Socket, State};
use super::system::{self, IPPROTO_TCP, SOL_SOCKET, socklen_t};
use crate::call::{guard, or_minus_one};
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref};

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;

/// What Linux's rsockets report before they have a path. A stream has no segments.
const SEGMENT_BYTES: c_int = 2048;

#[derive(Clone, Copy)]
enum Kind {
    /// It is kept as 0 or 1. Only the two that a bind looks at have any effect.
    Switch,
    /// It is kept, and has no effect.
    Number,
    /// A field of the configuration, and what a value is multiplied by.
    Size(fn(&mut Config) -> &mut usize, usize),
    Timeout(Direction),
    Linger,
    Error,
    Other,
}

fn kind_of(level: c_int, name: c_int) -> Kind {
    use system::*;
    match (level, name) {
        (SOL_SOCKET, SO_REUSEADDR | SO_KEEPALIVE | SO_OOBINLINE | SO_BROADCAST)
        | (IPPROTO_TCP, TCP_NODELAY)
        | (IPPROTO_IPV6, IPV6_V6ONLY) => Kind::Switch,
        #[cfg(unix)]
        (SOL_SOCKET, libc::SO_REUSEPORT) | (IPPROTO_TCP, libc::TCP_CORK | libc::TCP_QUICKACK) => {
            Kind::Switch
        }
        #[cfg(unix)]
        (SOL_SOCKET, libc::SO_PRIORITY) => Kind::Number,
        (IPPROTO_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT)
        | (IPPROTO_IP, IP_TOS)
        | (IPPROTO_IPV6, IPV6_TCLASS) => Kind::Number,
        // Doubled, as by Linux.
        (SOL_SOCKET, SO_SNDBUF) => Kind::Size(|it| &mut it.send_buffer, 2),
        (SOL_SOCKET, SO_RCVBUF) => Kind::Size(|it| &mut it.receive_buffer, 2),
        (SOL_RDMA, RDMA_SQSIZE) => Kind::Size(|it| &mut it.send_depth, 1),
        (SOL_RDMA, RDMA_RQSIZE) => Kind::Size(|it| &mut it.receive_depth, 1),
        (SOL_RDMA, RDMA_INLINE) => Kind::Size(|it| &mut it.inline, 1),
        (SOL_RDMA, RDMA_IOMAPSIZE) => Kind::Size(|it| &mut it.mappings, 1),
        (SOL_SOCKET, SO_RCVTIMEO) => Kind::Timeout(Direction::Receive),
        (SOL_SOCKET, SO_SNDTIMEO) => Kind::Timeout(Direction::Send),
        (SOL_SOCKET, SO_LINGER) => Kind::Linger,
        (SOL_SOCKET, SO_ERROR) => Kind::Error,
        _ => Kind::Other,
    }
}

/// The UDP socket, if the option is one that it keeps.
fn udp_for(state: &State, level: c_int, kind: Kind) -> Option<c_int> {
    let is_plain = matches!(kind, Kind::Switch | Kind::Number | Kind::Other) && level != SOL_RDMA;
    state.udp().filter(|_| is_plain).map(system::number)
}

fn unknown(level: c_int, name: c_int) -> Errno {
    match (level, name) {
        (SOL_RDMA, RDMA_ROUTE) => Errno::lacking("the socket option RDMA_ROUTE"),
        _ => {
            Errno::UNSUPPORTED.because(&format!("an rsocket has no option {name} at level {level}"))
        }
    }
}

/// # Safety
/// `value` must be null or have `length` bytes, and any bytes must be a valid `T`.
unsafe fn read<T>(value: Ref<c_void>, length: socklen_t) -> Result<T> {
    let is_whole = !value.is_null() && length as usize >= size_of::<T>();
    Errno::INVALID.unless(is_whole, "the option's value is too short")?;
    // SAFETY: as the caller promises.
    Ok(unsafe { value.as_ptr().cast::<T>().read_unaligned() })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rsetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: Ref<c_void>,
    length: socklen_t,
) -> c_int {
    or_minus_one(|| {
        let (socket, kind) = (Socket::find(fd)?, kind_of(level, name));
        let state = &mut *socket.state.lock();
        if let Some(udp) = udp_for(state, level, kind) {
            // SAFETY: as the manual page asks.
            return Errno::of_call(unsafe {
                system::setsockopt(udp, level, name, value.as_ptr(), length)
            })
            .map(drop);
        }
        // SAFETY: as the manual page asks, and it is a plain number.
        let (number, settings) = (|| unsafe { read::<c_int>(value, length) }, &mut state.settings);
        match kind {
            Kind::Switch => _ = settings.numbers.insert((level, name), (number()? != 0).into()),
            Kind::Number => _ = settings.numbers.insert((level, name), number()?),
            Kind::Size(field, factor) => {
                let size = usize::try_from(number()?).map_err(|_| Errno::INVALID)?;
                if !matches!(state.role, Role::Unused | Role::Listening(_)) {
                    // As on Linux, a size of a buffer that comes too late is no error.
                    return Errno::INVALID.unless(level != SOL_RDMA, "the queues exist already");
                }
                *field(&mut settings.config) = size * factor;
                if let Role::Listening(acceptor) = &state.role {
                    acceptor.configure(settings.config);
                }
            }
            Kind::Timeout(direction) => {
                // SAFETY: as the manual page asks, and it holds plain numbers.
                let timeout = unsafe { read::<system::Timeout>(value, length) }?.to_duration()?;
                settings.timeouts[direction as usize] = Some(timeout).filter(|it| !it.is_zero());
            }
            Kind::Linger => {
                // SAFETY: as above.
                let system::linger { l_onoff, l_linger } = unsafe { read(value, length) }?;
                settings.linger = (l_onoff != 0).then(|| Duration::from_secs(l_linger as u64));
            }
            _ if (level, name) == (IPPROTO_TCP, system::TCP_MAXSEG) => {}
            #[cfg(unix)]
            _ if (level, name) == (IPPROTO_TCP, libc::TCP_CONGESTION) => {}
            Kind::Error | Kind::Other => return Err(unknown(level, name)),
        }
        Ok(())
    })
}

fn take_error(state: &mut State) -> Option<Errno> {
    match state.settle(Waiter::Nobody).clone() {
        Role::Connected(stream) => stream
            .readiness(|it| it.has_failed, Waiter::Nobody)
            .filter(|_| !std::mem::replace(&mut state.has_reported_reset, true))
            .map(|_| Errno(libc::ECONNRESET)),
        Role::Datagrams(socket) => socket.take_error().map(Errno::from),
        _ => state.error.take(),
    }
}

/// Where an option's value goes: as much as fits, with the length that was written.
struct Answer<'a>(Out<u8>, &'a mut socklen_t);

impl Answer<'_> {
    /// # Safety
    /// The length must be the count of bytes at the pointer, and `T` must have no padding.
    unsafe fn put<T>(self, value: T) -> Result<()> {
        *self.1 = (*self.1).min(size_of::<T>() as socklen_t);
        // SAFETY: as the caller promises.
        unsafe { self.0.cast().put_sized(0, &value, *self.1 as usize) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rgetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: Out<u8>,
    length: Out<socklen_t>,
) -> c_int {
    or_minus_one(|| {
        let (socket, kind) = (Socket::find(fd)?, kind_of(level, name));
        let state = &mut *socket.state.lock();
        // SAFETY: as the manual page asks.
        let length = unsafe { length.get_mut() }?;
        if let Some(udp) = udp_for(state, level, kind) {
            let value = value.as_ptr().cast();
            // SAFETY: as the manual page asks.
            return Errno::of_call(unsafe { system::getsockopt(udp, level, name, value, length) })
                .map(drop);
        }
        let (answer, role) = (Answer(value, length), state.settle(Waiter::Nobody).clone());
        let number = match (kind, level, name) {
            (Kind::Switch | Kind::Number, ..) => state.settings.number(level, name),
            (Kind::Size(field, _), ..) => match role {
                Role::Connected(stream) => *field(&mut stream.config()) as c_int,
                _ => *field(&mut state.settings.config.fitted()) as c_int,
            },
            (Kind::Timeout(direction), ..) => {
                let timeout = state.settings.timeouts[direction as usize].unwrap_or_default();
                // SAFETY: as the manual page asks, and it has no padding.
                return unsafe { answer.put(system::Timeout::of(timeout)) };
            }
            (Kind::Linger, ..) => {
                let (l_onoff, time) =
                    (state.settings.linger.is_some().into(), state.settings.linger);
                let linger =
                    system::linger { l_onoff, l_linger: time.unwrap_or_default().as_secs() as _ };
                // SAFETY: as the manual page asks.
                return unsafe { answer.put(linger) };
            }
            (Kind::Error, ..) => take_error(state).map_or(0, |errno| errno.0),
            (_, SOL_SOCKET, system::SO_TYPE) => system::SOCK_STREAM,
            #[cfg(unix)]
            (_, SOL_SOCKET, libc::SO_PROTOCOL) => IPPROTO_TCP,
            #[cfg(unix)]
            (_, SOL_SOCKET, libc::SO_DOMAIN) if socket.is_ipv6 => system::AF_INET6,
            #[cfg(unix)]
            (_, SOL_SOCKET, libc::SO_DOMAIN) => system::AF_INET,
            (_, SOL_SOCKET, system::SO_ACCEPTCONN) => matches!(role, Role::Listening(_)).into(),
            (_, IPPROTO_TCP, system::TCP_MAXSEG) => SEGMENT_BYTES,
            #[cfg(unix)]
            // SAFETY: as the manual page asks.
            (_, IPPROTO_TCP, libc::TCP_CONGESTION) => return unsafe { answer.put(*b"rdma\0") },
            #[cfg(unix)]
            // SAFETY: as the manual page asks.
            (_, IPPROTO_TCP, libc::TCP_INFO) => return unsafe { answer.put(tcp_info(&role)) },
            _ => return Err(unknown(level, name)),
        };
        // SAFETY: as the manual page asks.
        unsafe { answer.put(number) }
    })
}

/// Only its first byte, the state, has a meaning here. It is as long as any kernel's.
#[cfg(unix)]
fn tcp_info(role: &Role) -> [u8; 512] {
    let mut info = [0; _];
    info[0] = match role {
        Role::Connected(_) => 1,
        Role::Connecting(_) => 2,
        Role::Listening(_) => 10,
        Role::Unused | Role::Datagrams(_) => 7,
    };
    info
}

/// C declares it with `...`. On our systems an integer among those is passed as a named one is.
#[unsafe(no_mangle)]
extern "C" fn winverbs_rfcntl(fd: c_int, command: c_int, argument: c_int) -> c_int {
    number_or_minus_one(guard(|| {
        let socket = Socket::find(fd)?;
        let mut state = socket.state.lock();
        match command {
            system::F_GETFL => return Ok(state.status_flags),
            system::F_GETFD => return Ok(state.descriptor_flags),
            system::F_SETFL => state.status_flags = argument,
            system::F_SETFD => state.descriptor_flags = argument & system::FD_CLOEXEC,
            _ => return Err(Errno::lacking("rfcntl with other commands than those for flags")),
        }
        Ok(0)
    }))
}
