//! Making, naming, connecting and closing rsockets.

use std::ffi::c_int;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;

use winverbs::stream::nonblocking::{Acceptor, Connecting, LINGER, Waiter};
use winverbs::{BindOptions, Endpoint, ListenOptions};

use super::address::{self, Room, in_family, unspecified};
use super::socket::{Descriptor, Direction, Role, Settings, Socket, State};
use super::system::{self, socklen_t};
use super::waiting::wait;
use crate::abi::sockaddr_storage;
use crate::call::{guard, minus_one_if, or_minus_one};
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref};
use crate::verbs::process;

pub(super) fn number_or_minus_one(result: Result<c_int>) -> c_int {
    result.map_err(Errno::set).unwrap_or(-1)
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rsocket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    number_or_minus_one(guard(|| {
        // librspreload.so tries every socket here first, so this is no cause for a warning.
        let refusal = || Errno::UNSUPPORTED.because("an rsocket is TCP or UDP, on IPv4 or IPv6");
        let flag = |asked, flag| if kind & asked != 0 { flag } else { 0 };
        let descriptor = match (kind & !(system::SOCK_NONBLOCK | system::SOCK_CLOEXEC), protocol) {
            _ if ![system::AF_INET, system::AF_INET6].contains(&family) => return Err(refusal()),
            (system::SOCK_STREAM, 0 | system::IPPROTO_TCP) => Descriptor::for_stream()?,
            (system::SOCK_DGRAM, 0 | system::IPPROTO_UDP) => {
                Descriptor::Datagram(system::udp_socket(family)?.into())
            }
            _ => return Err(refusal()),
        };
        let state = State {
            status_flags: flag(system::SOCK_NONBLOCK, system::O_NONBLOCK),
            descriptor_flags: flag(system::SOCK_CLOEXEC, system::FD_CLOEXEC),
            ..State::new(descriptor, Role::Unused, Settings::DEFAULT)
        };
        let provider = process()?.provider.clone();
        Ok(Socket::add(family == system::AF_INET6, provider, state))
    }))
}

/// It is made late, so that a child can use a socket that its parent has only created.
fn new_endpoint(settings: &Settings, address: Option<SocketAddr>) -> Result<Endpoint> {
    let endpoint = process()?.provider.create_endpoint()?;
    if let Some(address) = address {
        let options = BindOptions::new()
            .reuse_address(settings.number(system::SOL_SOCKET, system::SO_REUSEADDR) != 0)
            .ipv6_only(settings.number(system::IPPROTO_IPV6, system::IPV6_V6ONLY) != 0);
        endpoint.set_options(&options)?;
        endpoint.bind(address)?;
    }
    Ok(endpoint)
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rbind(fd: c_int, local: Ref<sockaddr_storage>, length: socklen_t) -> c_int {
    or_minus_one(|| {
        let socket = Socket::find(fd)?;
        let local = address::read(local, length, socket.is_ipv6)?.ok_or(Errno::INVALID)?;
        let mut state = socket.state.lock();
        if let Some(udp) = state.udp() {
            address::bind(udp, in_family(local, socket.is_ipv6))?;
            return state.datagrams(socket.is_ipv6).map(drop);
        }
        let is_unbound = matches!(state.role, Role::Unused) && state.endpoint.is_none();
        Errno::INVALID.unless(is_unbound, "the socket has an address already")?;
        state.endpoint = Some(new_endpoint(&state.settings, Some(local))?);
        Ok(())
    })
}

/// The backlog is the library's: a short one would only have clients ask again.
#[unsafe(no_mangle)]
extern "C" fn winverbs_rlisten(fd: c_int, _backlog: c_int) -> c_int {
    or_minus_one(|| {
        let socket = Socket::find(fd)?;
        let mut state = socket.state.lock();
        Errno::UNSUPPORTED.unless(state.udp().is_none(), "a datagram socket cannot listen")?;
        match state.role {
            Role::Unused => {}
            Role::Listening(_) => return Ok(()),
            _ => return Err(Errno::INVALID.because("the socket is connected")),
        }
        let endpoint = match state.endpoint.take() {
            Some(bound) => bound,
            None => new_endpoint(&state.settings, Some(unspecified(socket.is_ipv6)))?,
        };
        let acceptor = Acceptor::new(endpoint, &ListenOptions::new(), state.settings.config)?;
        state.role = Role::Listening(Arc::new(acceptor));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_raccept(fd: c_int, peer: Out<u8>, length: Out<socklen_t>) -> c_int {
    // SAFETY: as the manual page asks.
    let room = unsafe { Room::new(peer, length) };
    number_or_minus_one(wait((fd, Direction::Receive, 0), |socket, waiter| {
        let Role::Listening(acceptor) = socket.state.lock().role.clone() else {
            return Err(Errno::INVALID.because("the socket does not listen"));
        };
        if !acceptor.is_ready(waiter) {
            return Ok(None);
        }
        // First, so that a lack of descriptors leaves the stream where it is.
        let descriptor = Descriptor::for_stream()?;
        let Some(connection) = acceptor.accept(waiter).transpose()? else { return Ok(None) };
        room.put(in_family(connection.peer_address(), socket.is_ipv6));
        let settings = socket.state.lock().settings.clone();
        let state = State::new(descriptor, Role::Connected(connection), settings);
        Ok(Some(Socket::add(socket.is_ipv6, socket.provider.clone(), state)))
    }))
}

/// Tells whether the caller has a handshake to wait for.
fn start_connecting(fd: c_int, address: Ref<sockaddr_storage>, length: socklen_t) -> Result<bool> {
    let socket = Socket::find(fd)?;
    let peer = address::read(address, length, socket.is_ipv6)?;
    let state = &mut *socket.state.lock();
    if let Some(udp) = state.udp().cloned() {
        // SAFETY: the caller's address has been read, and has that length.
        Errno::of_call(unsafe {
            system::connect(system::number(&udp), address.as_ptr().cast(), length)
        })?;
        state
            .datagrams(socket.is_ipv6)?
            .inspect(|datagrams| datagrams.set_peer(udp.peer_addr().ok()));
        return Ok(false);
    }
    match state.settle(Waiter::Nobody).clone() {
        Role::Unused => state.error.take().map_or(Ok(()), Err)?,
        Role::Connecting(_) if state.status_flags & system::O_NONBLOCK != 0 => {
            return Err(Errno(libc::EALREADY));
        }
        Role::Connecting(_) | Role::Connected(_) if !state.has_reported_connect => return Ok(true),
        _ => return Err(Errno(libc::EISCONN)),
    }
    let peer = peer.ok_or(Errno(libc::EAFNOSUPPORT))?;
    let endpoint = state.endpoint.take().map_or_else(|| new_endpoint(&state.settings, None), Ok)?;
    state.role =
        Role::Connecting(Arc::new(Connecting::start(endpoint, peer, state.settings.config)?));
    Ok(true)
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rconnect(
    fd: c_int,
    peer: Ref<sockaddr_storage>,
    length: socklen_t,
) -> c_int {
    let finish = |socket: &Socket, waiter: Waiter<'_>| {
        let mut state = socket.state.lock();
        let connected = state.connection(waiter)?.map(drop);
        state.has_reported_connect = connected.is_some();
        Ok(connected)
    };
    minus_one_if(match guard(|| start_connecting(fd, peer, length)) {
        Ok(true) => wait((fd, Direction::Send, 0), finish).map_err(|errno| {
            if errno.0 == libc::EAGAIN { Errno(libc::EINPROGRESS) } else { errno }
        }),
        result => result.map(drop),
    })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rshutdown(fd: c_int, how: c_int) -> c_int {
    or_minus_one(|| {
        let how = match how {
            system::SHUT_RD => Shutdown::Read,
            system::SHUT_WR => Shutdown::Write,
            system::SHUT_RDWR => Shutdown::Both,
            _ => return Err(Errno::INVALID),
        };
        let socket = Socket::find(fd)?;
        let mut state = socket.state.lock();
        match state.settle(Waiter::Nobody).clone() {
            Role::Connected(connection) => Ok(connection.shut_down(how)?),
            // As on Linux, where it is the way to end another thread's accept.
            Role::Listening(acceptor) if how != Shutdown::Write => {
                state.role = Role::Unused;
                acceptor.close();
                Ok(())
            }
            Role::Listening(_) | Role::Datagrams(_) => Ok(()),
            Role::Unused | Role::Connecting(_) => Err(Errno(libc::ENOTCONN)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_rclose(fd: c_int) -> c_int {
    or_minus_one(|| {
        let socket = Socket::remove(fd)?;
        let mut state = socket.state.lock();
        state.settle(Waiter::Nobody);
        let (role, linger) =
            (std::mem::replace(&mut state.role, Role::Unused), state.settings.linger);
        // Another thread's call may hold the socket for a moment longer.
        let _rest =
            (state.descriptor.take(), state.endpoint.take(), std::mem::take(&mut state.mappings));
        drop(state);
        match role {
            Role::Listening(acceptor) => acceptor.close(),
            Role::Connected(connection) => connection.close(linger.unwrap_or(LINGER)),
            Role::Datagrams(datagrams) => datagrams.close(),
            Role::Unused | Role::Connecting(_) => {}
        }
        Ok(())
    })
}

fn put_name(fd: c_int, room: Room, name: fn(&mut State) -> Result<Option<SocketAddr>>) -> c_int {
    or_minus_one(|| {
        let socket = Socket::find(fd)?;
        let name = name(&mut socket.state.lock())?.unwrap_or(unspecified(socket.is_ipv6));
        room.put(in_family(name, socket.is_ipv6));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rgetsockname(
    fd: c_int,
    local: Out<u8>,
    length: Out<socklen_t>,
) -> c_int {
    // SAFETY: as the manual page asks.
    put_name(fd, unsafe { Room::new(local, length) }, |state| {
        Ok(match (state.udp(), &state.role) {
            (Some(udp), _) => udp.local_addr().ok(),
            (_, Role::Listening(acceptor)) => Some(acceptor.local_address()),
            (_, Role::Connecting(connecting)) => Some(connecting.local_address()),
            (_, Role::Connected(connection)) => Some(connection.local_address()),
            _ => state.endpoint.as_ref().map(Endpoint::local_address).transpose()?,
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rgetpeername(
    fd: c_int,
    peer: Out<u8>,
    length: Out<socklen_t>,
) -> c_int {
    // SAFETY: as the manual page asks.
    put_name(fd, unsafe { Room::new(peer, length) }, |state| {
        match (state.udp().cloned(), state.settle(Waiter::Nobody)) {
            (Some(udp), _) => Ok(Some(udp.peer_addr()?)),
            (_, Role::Connected(connection)) => Ok(Some(connection.peer_address())),
            _ => Err(Errno(libc::ENOTCONN)),
        }
    })
}
