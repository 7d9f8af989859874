//! Writing requests into the rings.

use winverbs::raw::{Entry, Header, Refusal, Segment, WorkRing};
use winverbs_abi::limits::MESSAGE_BYTES;
use winverbs_abi::ring::{ReceiveEntry, SendEntry, SendFlags};

use crate::spi::*;
use crate::status::{Result, Status, require};

/// # Safety
/// Unless it is null, the list must be that long.
#[inline(always)]
pub(crate) unsafe fn list_of<'a>(list: *const Sge, count: u32) -> Result<&'a [Sge]> {
    if count == 0 {
        return Ok(&[]);
    }
    require(!list.is_null(), Status::parameter(2))?;
    // SAFETY: as the caller promises.
    Ok(unsafe { std::slice::from_raw_parts(list, count as usize) })
}

/// Logs the cause. `past_limit` is the status for too many segments or too much data.
#[cold]
fn refuse<H: Header>(refusal: Refusal, past_limit: Status) -> Status {
    drop(refusal.error::<H>());
    match refusal {
        Refusal::State(_) => Status::CONNECTION_INVALID,
        Refusal::Full => Status::NO_MORE_ENTRIES,
        Refusal::Limit(..) => past_limit,
        Refusal::Invalid(_) | Refusal::SharedReceives => Status::INVALID_DEVICE_REQUEST,
    }
}

/// # Safety
/// The caller must be the ring's only poster.
#[inline(always)]
pub(crate) unsafe fn next_entry<H: Header>(ring: &WorkRing<H>) -> Result<Entry<'_, H>> {
    // SAFETY: the caller makes the same promise.
    unsafe { ring.next_entry() }.map_err(|refusal| refuse::<H>(refusal, Status::NO_MORE_ENTRIES))
}

#[inline(always)]
pub(crate) fn put_segments<H: Header>(entry: &Entry<'_, H>, list: &[Sge]) -> Result<u32> {
    let segment = |it: &Sge| {
        Ok(Segment {
            address: it.buffer.expose_provenance() as u64,
            length: it.length,
            key: it.token,
        })
    };
    let count = entry.put_segments(list.iter().map(segment));
    let count = count.map_err(|refusal| refuse::<H>(refusal, Status::DATA_OVERRUN))?;
    let bytes: u64 = list.iter().map(|it| u64::from(it.length)).sum();
    require(bytes <= MESSAGE_BYTES.into(), Status::BUFFER_OVERFLOW).map(|()| count)
}

/// # Safety
/// Each piece must be null, or memory of this process.
#[inline(always)]
pub(crate) unsafe fn put_inline(entry: &Entry<'_, SendEntry>, list: &[Sge]) -> Result<u32> {
    list.iter().filter(|piece| piece.length != 0).try_fold(0, |written, piece| {
        require(!piece.buffer.is_null(), Status::ACCESS_VIOLATION)?;
        // SAFETY: as the caller promises.
        let data = unsafe { std::slice::from_raw_parts(piece.buffer, piece.length as usize) };
        let written = entry.put_inline(written, data);
        written.map_err(|refusal| refuse::<SendEntry>(refusal, Status::BUFFER_OVERFLOW))
    })
}

/// # Safety
/// The caller must be the ring's only poster.
#[inline(always)]
pub(crate) unsafe fn write_receive(
    ring: &WorkRing<ReceiveEntry>,
    context: usize,
    list: &[Sge],
) -> Result {
    // SAFETY: the caller makes the same promise.
    let entry = unsafe { next_entry(ring) }?;
    let count = put_segments(&entry, list)?;
    // SAFETY: no Rust reference covers the program's memory.
    unsafe { entry.commit(&ReceiveEntry { id: context as u64, count, reserved: 0 }) };
    Ok(())
}

/// Every request of the initiator queue may be silent or fenced, and this one may have `others` too.
/// `position` is that of the flags among the method's parameters.
#[inline(always)]
pub(crate) fn send_flags(flags: u32, others: u32, position: i32) -> Result<SendFlags> {
    let known = ND_OP_FLAG_SILENT_SUCCESS | ND_OP_FLAG_READ_FENCE | others;
    require(flags & !known == 0, Status::parameter(position))?;
    let mut ours = SendFlags::empty();
    ours.set(SendFlags::SIGNALLED, flags & ND_OP_FLAG_SILENT_SUCCESS == 0);
    ours.set(SendFlags::FENCE, flags & ND_OP_FLAG_READ_FENCE != 0);
    ours.set(SendFlags::SOLICITED, flags & ND_OP_FLAG_SEND_AND_SOLICIT_EVENT != 0);
    ours.set(SendFlags::INLINE, flags & ND_OP_FLAG_INLINE != 0);
    Ok(ours)
}
