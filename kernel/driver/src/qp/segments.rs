//! Walking the scatter/gather lists of posted work.

use core::ops::Range;

use winverbs_abi::ring::{Segment, SendEntry, WorkStatus};
use winverbs_abi::{Access, OutOfBounds, Span};
use winverbs_framework::Platform;
use winverbs_roce::rc::WorkResult;
use winverbs_roce::wire::Payload;

use crate::memory::keys::Domain;
use crate::queue::ring::WorkRing;

#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub(super) id: u64,
    pub(super) index: u32,
    pub(super) source: Source,
}

/// Lists and inline data stay in the ring, so that the driver's memory does not grow with a
/// queue's depth. They are copied out and checked again at each use.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Inline,
    One(Segment),
    List {
        count: u32,
    },
    /// The work is from no ring.
    Rds(winverbs_rds::Ticket),
}

#[inline]
pub(super) fn send_segment(slot: Span<'_>, position: u32) -> Result<Segment, OutOfBounds> {
    slot.read(size_of::<SendEntry>() + position as usize * size_of::<Segment>())
}

#[inline]
pub(super) fn send_segments<P: Platform>(
    ring: &WorkRing<P>,
    ticket: &Ticket,
) -> impl Iterator<Item = Result<Segment, WorkStatus>> {
    let count = match ticket.source {
        Source::Inline | Source::Rds(_) => 0,
        Source::One(_) => 1,
        Source::List { count } => count,
    };
    (0..count).map(|position| match ticket.source {
        Source::One(segment) => Ok(segment),
        _ => ring
            .revisit(ticket.index, |slot| send_segment(slot, position))
            .map_err(|_| WorkStatus::LocalOperation),
    })
}

/// Lends the memory behind `length` bytes at `offset` of a segment list, piece by piece, each
/// with its range within those bytes.
#[inline]
pub(super) fn for_each_piece<P: Platform>(
    domain: &mut Domain<P>,
    mut segments: impl Iterator<Item = Result<Segment, WorkStatus>>,
    (mut offset, length): (u32, usize),
    rights: Access,
    mut copy: impl FnMut(Span<'_>, Range<usize>) -> Result<(), OutOfBounds>,
) -> WorkResult {
    let mut done = 0;
    while done < length {
        let segment = segments.next().ok_or(WorkStatus::LocalLength)??;
        if offset >= segment.length {
            offset -= segment.length;
            continue;
        }
        let piece = ((segment.length - offset) as usize).min(length - done);
        let address = segment.address.checked_add(offset.into());
        let address = address.ok_or(WorkStatus::LocalProtection)?;
        domain.access(segment.key, address, piece, rights, |memory| {
            copy(memory, done..done + piece)
        })?;
        (done, offset) = (done + piece, 0);
    }
    Ok(())
}

#[inline]
pub(super) fn place<P: Platform>(
    domain: &mut Domain<P>,
    segments: impl Iterator<Item = Result<Segment, WorkStatus>>,
    offset: u32,
    from: Payload<'_>,
) -> WorkResult {
    for_each_piece(
        domain,
        segments,
        (offset, from.length()),
        Access::LOCAL_WRITE,
        |memory, range| from.place(range, memory),
    )
}
