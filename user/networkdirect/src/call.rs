//! The way in from COM: arguments, results and panics.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use windows_core::{ComObjectInner, GUID, HRESULT, IUnknown, IUnknownImpl, Interface, Ref};
use windows_sys::Win32::System::Memory::IsBadReadPtr;

use crate::spi::Made;
use crate::status::{Result, Status, require};

/// A panic becomes `ND_INTERNAL_ERROR`.
#[inline(always)]
pub(crate) fn guard_status(call: impl FnOnce() -> Result<Status>) -> HRESULT {
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Status::INTERNAL_ERROR));
    result.unwrap_or_else(|failure| failure).into()
}

/// For a method that never returns `ND_PENDING`.
#[inline(always)]
pub(crate) fn guard(call: impl FnOnce() -> Result) -> HRESULT {
    guard_status(
        #[inline(always)]
        || call().map(|()| Status::SUCCESS),
    )
}

/// # Safety
/// `place` must be null or writable.
pub(crate) unsafe fn put<T>(place: *mut T, value: T) -> Result {
    require(!place.is_null(), Status::INVALID_PARAMETER)?;
    // SAFETY: as the caller promises.
    unsafe { place.write_unaligned(value) };
    Ok(())
}

/// Tells the program the size that is `needed`, and returns the room that it has offered.
///
/// # Safety
/// `size` must be null or writable.
pub(crate) unsafe fn exchange_size<T>(
    buffer: *mut T,
    size: *mut u32,
    needed: usize,
) -> Result<usize> {
    // SAFETY: as the caller promises.
    let size = unsafe { size.as_mut() }.ok_or(Status::INVALID_PARAMETER)?;
    let room = std::mem::replace(size, needed as u32);
    Ok(if buffer.is_null() { 0 } else { room as usize })
}

/// Copies all of `bytes` to the program's buffer, or nothing.
///
/// # Safety
/// `size` must be null or writable, and `buffer` null or as long as `size` says.
pub(crate) unsafe fn put_bytes(buffer: *mut u8, size: *mut u32, bytes: &[u8]) -> Result {
    // SAFETY: as the caller promises.
    let room = unsafe { exchange_size(buffer, size, bytes.len()) }?;
    require(bytes.len() <= room, Status::BUFFER_OVERFLOW)?;
    // SAFETY: it has the room.
    unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

/// # Safety
/// If the bytes can be read, nothing may change or unmap them for `'a`.
pub(crate) unsafe fn private_data<'a>(data: *const u8, size: u32, most: usize) -> Result<&'a [u8]> {
    let size = size as usize;
    require(size <= most, Status::INVALID_BUFFER_SIZE)?;
    if size == 0 {
        return Ok(&[]);
    }
    // SAFETY: the call catches its own fault.
    require(unsafe { IsBadReadPtr(data.cast(), size) } == 0, Status::ACCESS_VIOLATION)?;
    // SAFETY: they can be read, and the caller promises the rest.
    Ok(unsafe { std::slice::from_raw_parts(data, size) })
}

/// Makes an object, and gives the program the interface that it has asked for, or null.
///
/// # Safety
/// `iid` must be null or readable, and `made` null or writable.
pub(crate) unsafe fn create<T: Into<IUnknown>>(
    iid: *const GUID,
    made: Made,
    make: impl FnOnce() -> Result<T>,
) -> HRESULT {
    guard(|| {
        // SAFETY: as the caller promises.
        unsafe { put(made, std::ptr::null_mut()) }?;
        require(!iid.is_null(), Status::parameter(1))?;
        let object: IUnknown = make()?.into();
        // SAFETY: as the caller promises, and neither is null.
        require(unsafe { object.query(iid, made) }.is_ok(), Status::NO_INTERFACE)
    })
}

/// Our object behind an interface that the program has passed, if it is of this kind.
pub(crate) fn object_of<'a, T>(interface: &'a Ref<'_, IUnknown>) -> Option<&'a T>
where
    T: ComObjectInner<Outer: Any + IUnknownImpl<Impl = T>>,
{
    interface.as_ref()?.cast_object_ref::<T>().ok().map(IUnknownImpl::get_impl)
}
