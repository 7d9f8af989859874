//! Sending and receiving.

use std::ffi::{c_int, c_void};
use std::io::{IoSlice, IoSliceMut};

use winverbs::stream::nonblocking::{Source, Waiter};

use super::address::{self, Room};
use super::socket::{Direction, Socket};
use super::system::{self, iovec, msghdr, socklen_t};
use super::waiting::wait;
use crate::abi::sockaddr_storage;
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref};

/// Linux's `IOV_MAX`.
const MOST_PIECES: usize = 1024;

/// A caller's buffers. Invariant: each is valid for its length, and writable if it is to be filled.
#[derive(Clone, Copy)]
pub(super) struct Buffers<'a> {
    pieces: &'a [iovec],
    length: usize,
    /// The bytes that have been moved.
    pub(super) done: usize,
}

pub(super) fn piece(start: *const c_void, length: usize) -> [iovec; 1] {
    [iovec { iov_base: start.cast_mut(), iov_len: length }]
}

impl<'a> Buffers<'a> {
    /// # Safety
    /// Those that are not null must keep the invariant.
    pub(super) unsafe fn new(pieces: &'a [iovec]) -> Result<Self> {
        let mut length = 0_isize;
        for piece in pieces {
            let is_usable = piece.iov_len == 0 || !piece.iov_base.is_null();
            Errno(libc::EFAULT).unless(is_usable, "a buffer is null")?;
            length = length.checked_add_unsigned(piece.iov_len).ok_or(Errno::INVALID)?;
        }
        Ok(Self { pieces, length: length as usize, done: 0 })
    }

    /// # Safety
    /// `first` must begin `count` pieces, of which the same holds as for [`new`](Self::new).
    unsafe fn of_array(first: *const iovec, count: impl TryInto<usize>) -> Result<Self> {
        let count = count.try_into().ok().filter(|count| *count <= MOST_PIECES);
        // SAFETY: as the caller promises.
        unsafe { Self::new(Ref::new(first).slice(count.ok_or(Errno::INVALID)?)?) }
    }

    /// The start and length of each part that has not been moved.
    fn rest(self) -> impl Iterator<Item = (*mut u8, usize)> {
        let mut skip = self.done;
        self.pieces.iter().filter_map(move |&iovec { iov_base, iov_len }| {
            let skipped = skip.min(iov_len);
            skip -= skipped;
            (skipped < iov_len)
                .then(|| (iov_base.cast::<u8>().wrapping_add(skipped), iov_len - skipped))
        })
    }

    pub(super) fn read<T>(self, call: impl FnOnce(Source<'_>) -> T) -> T {
        // SAFETY: by the invariant.
        let mut rest =
            self.rest().map(|(at, length)| unsafe { std::slice::from_raw_parts(at, length) });
        match self.pieces {
            [_] => call(Source::new(rest.next().unwrap_or_default())),
            _ => call(Source::gather(&rest.map(IoSlice::new).collect::<Vec<_>>())),
        }
    }

    fn fill<T>(self, call: impl FnOnce(&mut [IoSliceMut<'_>]) -> T) -> T {
        // SAFETY: by the invariant.
        let slice = |(at, length)| unsafe { std::slice::from_raw_parts_mut(at, length) };
        let mut rest = self.rest().map(slice);
        match self.pieces {
            [_] => call(&mut [IoSliceMut::new(rest.next().unwrap_or_default())]),
            _ => call(&mut rest.map(IoSliceMut::new).collect::<Vec<_>>()),
        }
    }
}

/// What one attempt has done.
pub(super) enum Moved {
    /// The call goes on if its buffers have more, and it may wait.
    Part(usize),
    /// The call ends.
    Last(usize),
}

/// Once bytes have been moved, an error only ends the call.
pub(super) fn transfer(
    how: (c_int, Direction, c_int),
    buffers: Result<Buffers<'_>>,
    mut attempt: impl FnMut(&Socket, Buffers<'_>, Waiter<'_>) -> Result<Option<Moved>>,
) -> isize {
    let result = buffers.and_then(|mut buffers| {
        Errno::lacking_unless(how.2 & system::MSG_OOB == 0, "out-of-band data")?;
        loop {
            match wait(how, |socket, waiter| attempt(socket, buffers, waiter)) {
                Ok(Moved::Part(length)) if buffers.done + length < buffers.length => {
                    buffers.done += length;
                }
                Ok(Moved::Part(length) | Moved::Last(length)) => return Ok(buffers.done + length),
                Err(_) if buffers.done > 0 => return Ok(buffers.done),
                Err(errno) => return Err(errno),
            }
        }
    });
    result.map_err(Errno::set).map_or(-1, |length| length as isize)
}

/// As with TCP, one call fails with `ECONNRESET`, and later ones find the stream ended.
fn is_old_reset(socket: &Socket, errno: Errno, buffers: Buffers<'_>) -> bool {
    // A call that has moved bytes will not report it.
    errno.0 == libc::ECONNRESET
        && buffers.done == 0
        && std::mem::replace(&mut socket.state.lock().has_reported_reset, true)
}

fn receive(
    fd: c_int,
    buffers: Result<Buffers<'_>>,
    flags: c_int,
    (sender, result_flags): (Room, &mut c_int),
) -> isize {
    let has = |flag| flags & flag != 0;
    *result_flags = 0;
    transfer((fd, Direction::Receive, flags), buffers, |socket, buffers, waiter| {
        let mut state = socket.state.lock();
        if let Some(datagrams) = state.datagrams(socket.is_ipv6)? {
            drop(state);
            let received =
                buffers.fill(|into| datagrams.receive(into, has(system::MSG_PEEK), waiter));
            return Ok(received.transpose()?.map(|(length, source)| {
                sender.put(address::in_family(source, socket.is_ipv6));
                *result_flags = if length > buffers.length { system::MSG_TRUNC } else { 0 };
                Moved::Last(if has(system::MSG_TRUNC) {
                    length
                } else {
                    length.min(buffers.length)
                })
            }));
        }
        let Some(connection) = state.connection(waiter)? else { return Ok(None) };
        drop(state);
        let received = buffers.fill(|into| match has(system::MSG_PEEK) {
            true => connection.peek(into, waiter),
            false => connection.read(into, waiter),
        });
        let length = match received.transpose().map_err(Errno::from) {
            Err(errno) if is_old_reset(socket, errno, buffers) => 0,
            Ok(None) => return Ok(None),
            received => received?.unwrap_or(0),
        };
        if buffers.done == 0 {
            sender.put(address::in_family(connection.peer_address(), socket.is_ipv6));
        }
        let goes_on = has(system::MSG_WAITALL) && !has(system::MSG_PEEK) && length > 0;
        Ok(Some(if goes_on { Moved::Part(length) } else { Moved::Last(length) }))
    })
}

fn send(
    fd: c_int,
    buffers: Result<Buffers<'_>>,
    flags: c_int,
    (peer, length): (Ref<sockaddr_storage>, socklen_t),
) -> isize {
    transfer((fd, Direction::Send, flags), buffers, |socket, buffers, waiter| {
        let mut state = socket.state.lock();
        if let Some(datagrams) = state.datagrams(socket.is_ipv6)? {
            drop(state);
            let peer = address::read(peer, length, socket.is_ipv6)?;
            let sent = buffers.read(|source| datagrams.send(source, peer, waiter));
            return Ok(sent.transpose()?.map(Moved::Last));
        }
        let Some(connection) = state.connection(waiter)? else { return Ok(None) };
        drop(state);
        match buffers.read(|mut source| connection.write(&mut source, waiter)).transpose() {
            Ok(sent) => Ok(sent.map(Moved::Part)),
            Err(error) => Err(match error.into() {
                errno if is_old_reset(socket, errno, buffers) => Errno(libc::EPIPE),
                errno => errno,
            }),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rrecvfrom(
    fd: c_int,
    into: *mut c_void,
    size: usize,
    flags: c_int,
    sender: Out<u8>,
    length: Out<socklen_t>,
) -> isize {
    let into = piece(into, size);
    // SAFETY: as the manual page asks.
    let (into, sender) = unsafe { (Buffers::new(&into), Room::new(sender, length)) };
    receive(fd, into, flags, (sender, &mut 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rrecv(
    fd: c_int,
    into: *mut c_void,
    size: usize,
    flags: c_int,
) -> isize {
    // SAFETY: as the manual page asks.
    unsafe { winverbs_rrecvfrom(fd, into, size, flags, Out::NULL, Out::NULL) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rread(fd: c_int, into: *mut c_void, size: usize) -> isize {
    // SAFETY: as the manual page asks.
    unsafe { winverbs_rrecv(fd, into, size, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rreadv(fd: c_int, pieces: *const iovec, count: c_int) -> isize {
    // SAFETY: as the manual page asks.
    receive(fd, unsafe { Buffers::of_array(pieces, count) }, 0, (Room::NONE, &mut 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rrecvmsg(fd: c_int, message: Out<msghdr>, flags: c_int) -> isize {
    // SAFETY: as the manual page asks.
    let Ok(message) = (unsafe { message.get_mut() }) else {
        return receive(fd, Err(Errno(libc::EFAULT)), flags, (Room::NONE, &mut 0));
    };
    message.msg_controllen = 0;
    // SAFETY: as the manual page asks.
    let (into, sender) = unsafe {
        let sender =
            Room::new(Out::new(message.msg_name.cast()), Out::new(&mut message.msg_namelen));
        (Buffers::of_array(message.msg_iov, message.msg_iovlen), sender)
    };
    receive(fd, into, flags, (sender, &mut message.msg_flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rsendto(
    fd: c_int,
    from: *const c_void,
    size: usize,
    flags: c_int,
    peer: Ref<sockaddr_storage>,
    length: socklen_t,
) -> isize {
    let from = piece(from, size);
    // SAFETY: as the manual page asks.
    send(fd, unsafe { Buffers::new(&from) }, flags, (peer, length))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rsend(
    fd: c_int,
    from: *const c_void,
    size: usize,
    flags: c_int,
) -> isize {
    // SAFETY: as the manual page asks.
    unsafe { winverbs_rsendto(fd, from, size, flags, Ref::NULL, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rwrite(fd: c_int, from: *const c_void, size: usize) -> isize {
    // SAFETY: as the manual page asks.
    unsafe { winverbs_rsend(fd, from, size, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rwritev(fd: c_int, pieces: *const iovec, count: c_int) -> isize {
    // SAFETY: as the manual page asks.
    send(fd, unsafe { Buffers::of_array(pieces, count) }, 0, (Ref::NULL, 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_rsendmsg(fd: c_int, message: Ref<msghdr>, flags: c_int) -> isize {
    let Some(message) = message.optional() else {
        return send(fd, Err(Errno(libc::EFAULT)), flags, (Ref::NULL, 0));
    };
    let is_plain = message.msg_control.is_null() || message.msg_controllen == 0;
    // SAFETY: as the manual page asks.
    let (from, peer) = unsafe {
        (Buffers::of_array(message.msg_iov, message.msg_iovlen), Ref::new(message.msg_name.cast()))
    };
    let from = Errno::lacking_unless(is_plain, "control messages on an rsocket").and(from);
    send(fd, from, flags, (peer, message.msg_namelen))
}
