//! Memory that the peer of a stream writes to directly.

use std::ffi::{c_int, c_void};

use winverbs::stream::nonblocking::Waiter;
use winverbs::{Access, raw};

use super::socket::{Direction, Mapped, Socket};
use super::system::{self, off_t};
use super::transfer::{Buffers, Moved, piece, transfer};
use crate::call::{guard, or_minus_one};
use crate::errno::Errno;

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_riomap(
    fd: c_int,
    start: *mut c_void,
    size: usize,
    protection: c_int,
    _flags: c_int,
    offset: off_t,
) -> off_t {
    let offset = if offset == -1 { start.addr() as off_t } else { offset };
    let mapped = guard(|| {
        let socket = Socket::find(fd)?;
        let mut state = socket.state.lock();
        Errno::INVALID.unless(protection & !system::PROT_WRITE == 0, "a peer can only write")?;
        Errno::INVALID.unless(offset >= 0, "the offset is negative")?;
        let length =
            u32::try_from(size).map_err(|_| Errno::INVALID.because("4 GiB is too long"))?;
        let connection = state.connection(Waiter::Nobody)?.ok_or(Errno(libc::ENOTCONN))?;
        let mut exposed = None;
        if protection == system::PROT_WRITE {
            let memory = std::ptr::slice_from_raw_parts_mut(start.cast(), size);
            let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
            // SAFETY: the program keeps the memory until it unmaps it, or closes the socket.
            let registration = unsafe { raw::register(&connection.pd()?, memory, access, None) }?;
            let index = connection.map(offset as u64, registration.remote(), length)?;
            let full = || Errno(libc::ENOMEM).because("the peer's RDMA_IOMAPSIZE allows no more");
            exposed = Some((registration, index.ok_or_else(full)?));
        }
        state.mappings.push(Mapped { memory: (start.addr(), size), exposed });
        Ok(offset)
    });
    mapped.map_err(Errno::set).unwrap_or(-1)
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_riounmap(fd: c_int, start: *mut c_void, size: usize) -> c_int {
    or_minus_one(|| {
        let socket = Socket::find(fd)?;
        let mut state = socket.state.lock();
        let place = state.mappings.iter().position(|it| it.memory == (start.addr(), size));
        let place = place.ok_or_else(|| Errno::INVALID.because("that memory is not mapped"))?;
        if let Some((_registration, index)) = state.mappings.remove(place).exposed
            && let Some(connection) = state.connection(Waiter::Nobody)?
        {
            connection.unmap(index)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_riowrite(
    fd: c_int,
    from: *const c_void,
    size: usize,
    offset: off_t,
    flags: c_int,
) -> isize {
    let from = piece(from, size);
    // SAFETY: as the manual page asks.
    transfer(
        (fd, Direction::Send, flags),
        unsafe { Buffers::new(&from) },
        |socket, from, waiter| {
            let offset = u64::try_from(offset).map_err(|_| Errno::INVALID)? + from.done as u64;
            let Some(connection) = socket.state.lock().connection(waiter)? else { return Ok(None) };
            let sent = from.read(|mut source| connection.write_at(&mut source, offset, waiter));
            Ok(sent.transpose()?.map(Moved::Part))
        },
    )
}
