//! Datagrams on their way from a receive callback, or a loopback send, to an engine thread.
//!
//! The driver works at passive level, and the callback may not. So that keeps the system's buffers,
//! and the engine reads them where they lie. A card has few of those, so a backlog is copied.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use winverbs_abi::{Gid, Status};
use winverbs_driver::rendezvous::DRIVER_WINDOW;
use winverbs_framework::network::Window;
use winverbs_framework::{Shared, TryLock, heap};

use super::indication::{self, Content, Datagram, Indication, Pieces};
use super::socket::Socket;
use crate::headers::wsk::WSK_DATAGRAM_INDICATION;
use crate::object::Handle;
use crate::sync::SpinLocked;
use crate::trace;
use crate::wakeup::EngineWakeup;

/// What may wait in a lane. More is dropped, as by a full socket buffer, so no peer can make us allocate.
const BYTES: usize = 2 * DRIVER_WINDOW.bytes as usize;
/// A full packet costs a socket more than twice its bytes, and a lane only those.
pub(crate) const ROOM: Window = Window::of_socket(2 * BYTES as u32);
const ENTRIES: usize = 4096;
/// Of all lanes. Cards commonly have 256 receive buffers or more.
const MOST_PACKETS_KEPT: usize = 128;
const LONGEST_DATAGRAM: usize = 1 << 16;

pub(crate) struct Inbox {
    lanes: Vec<Lane>,
    packets_kept: AtomicUsize,
    wakeup: Shared<EngineWakeup>,
}

struct Lane {
    /// `None` once the engines have stopped.
    filling: SpinLocked<Option<Buffer>>,
    /// The engine swaps the buffers, and reads this one with no lock held. Beside it is room for a
    /// datagram that has come in pieces.
    draining: TryLock<(Buffer, Vec<u8>)>,
}

struct Buffer {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

enum Entry {
    /// A loopback send has no socket.
    Copied(Datagram, Option<Shared<Socket>>, Range<usize>),
    Kept {
        list: Handle<WSK_DATAGRAM_INDICATION>,
        socket: Shared<Socket>,
        packets: usize,
    },
}

fn with_room<T>(room: usize) -> Result<Vec<T>, Status> {
    let mut list = Vec::new();
    list.try_reserve_exact(room).map(|()| list).map_err(heap::exhausted)
}

impl Buffer {
    fn new() -> Result<Self, Status> {
        Ok(Self { bytes: with_room(BYTES)?, entries: with_room(ENTRIES)? })
    }
}

/// Appends pieces of up to `length` bytes in all, or nothing if there are fewer or there is no room.
fn append<'a>(
    list: &mut Vec<u8>,
    length: usize,
    pieces: impl Iterator<Item = &'a [u8]>,
) -> Option<Range<usize>> {
    let start = list.len();
    (length <= list.capacity() - start).then_some(())?;
    for piece in pieces {
        #[expect(clippy::disallowed_methods, reason = "there is room")]
        list.extend_from_slice(piece);
    }
    let is_whole = list.len() == start + length;
    list.truncate(if is_whole { start + length } else { start });
    is_whole.then_some(start..start + length)
}

impl Inbox {
    pub(crate) fn new(wakeup: &Shared<EngineWakeup>) -> Result<Shared<Self>, Status> {
        let mut lanes = Vec::new();
        for _ in &wakeup.events {
            let draining = TryLock::new((Buffer::new()?, with_room(LONGEST_DATAGRAM)?));
            heap::push(
                &mut lanes,
                Lane { filling: SpinLocked::new(Some(Buffer::new()?)), draining },
            )?;
        }
        heap::share(Self { lanes, packets_kept: AtomicUsize::new(0), wakeup: wakeup.clone() })
    }

    fn lane_of(&self, datagram: &Datagram) -> usize {
        let [.., last] = Gid::from(datagram.peer()).bytes;
        usize::from(last) % self.lanes.len().max(1)
    }

    /// Tells whether there was room for what `make` has made.
    fn add(&self, lane: usize, make: impl FnOnce(&mut Vec<u8>) -> Option<Entry>) -> bool {
        let add = |buffer: &mut Option<Buffer>| {
            let Buffer { bytes, entries } =
                buffer.as_mut().filter(|it| it.entries.len() < ENTRIES)?;
            #[expect(clippy::disallowed_methods, reason = "a buffer is made with all its room")]
            entries.push(make(bytes)?);
            Some(entries.len() == 1)
        };
        let is_first = self.lanes.get(lane).and_then(|lane| lane.filling.with(add));
        if is_first == Some(true) {
            self.wakeup.wake(lane);
        }
        is_first.is_some()
    }

    pub(crate) fn copy<'a>(
        &self,
        (datagram, socket): (Datagram, Option<&Shared<Socket>>),
        length: usize,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Status> {
        let copy = |bytes: &mut _| {
            Some(Entry::Copied(datagram, socket.cloned(), append(bytes, length, pieces)?))
        };
        if self.add(self.lane_of(&datagram), copy) {
            return Ok(());
        }
        trace::dropped(datagram.peer(), length as u32);
        Err(Status::INSUFFICIENT_RESOURCES)
    }

    /// Takes what a receive callback is given, and tells whether it has kept the list.
    ///
    /// # Safety
    /// The list must be valid until the callback returns, and if it is kept until it is released.
    pub(super) unsafe fn take(
        &self,
        socket: &Shared<Socket>,
        list: *mut WSK_DATAGRAM_INDICATION,
    ) -> bool {
        // SAFETY: the caller's promise.
        let all = unsafe { indication::each(list) };
        if let Some((lane, packets)) = self.survey(socket, all.clone()) {
            let keep = |_: &mut _| {
                socket.try_keep().then(|| Entry::Kept {
                    list: Handle(list),
                    socket: socket.clone(),
                    packets,
                })
            };
            if self.packets_kept.fetch_add(packets, Relaxed) + packets <= MOST_PACKETS_KEPT
                && self.add(lane, keep)
            {
                return true;
            }
            self.packets_kept.fetch_sub(packets, Relaxed);
        }
        for (datagram, pieces) in all.filter_map(|one| one.read(socket)) {
            let _ = self.copy((datagram, Some(socket)), pieces.left, pieces);
        }
        false
    }

    /// The lane of a list and its count of packets, if it has only packets for that lane.
    fn survey<'a>(
        &self,
        socket: &Socket,
        all: impl Iterator<Item = Indication<'a>>,
    ) -> Option<(usize, usize)> {
        let (mut lane, mut packets) = (None, 0);
        for one in all {
            let (datagram, pieces) = one.read(socket)?;
            let own = self.lane_of(&datagram);
            (*lane.get_or_insert(own) == own).then_some(())?;
            let Content::Packets(segment) = datagram.content else { return None };
            packets += segment.map_or(1, |each| pieces.left.div_ceil(each.into()));
        }
        Some((lane?, packets))
    }

    #[inline(always)]
    pub(crate) fn drain(
        &self,
        lane: usize,
        deliver: &mut impl FnMut(&Datagram, Option<&Socket>, &[u8]),
    ) -> bool {
        let Some((lane, mut draining)) =
            self.lanes.get(lane).and_then(|it| Some((it, it.draining.try_lock()?)))
        else {
            return false;
        };
        let (buffer, gathered) = &mut *draining;
        lane.filling.with(|filling| filling.iter_mut().for_each(|it| core::mem::swap(buffer, it)));
        for entry in &buffer.entries {
            let (list, socket) = match entry {
                Entry::Copied(datagram, socket, place) => {
                    deliver(
                        datagram,
                        socket.as_deref(),
                        buffer.bytes.get(place.clone()).unwrap_or_default(),
                    );
                    continue;
                }
                Entry::Kept { list, socket, .. } => (list.0, &**socket),
            };
            // SAFETY: a list that is kept stays valid until it is released, just below.
            let all = unsafe { indication::each(list) };
            for (datagram, mut pieces) in all.filter_map(|one| one.read(socket)) {
                while let Some(bytes) = next_packets(&datagram, &mut pieces, gathered) {
                    deliver(&datagram, Some(socket), bytes);
                }
            }
            // SAFETY: each entry is visited once.
            unsafe { self.release(entry) };
        }
        let has_worked = !buffer.entries.is_empty();
        buffer.bytes.clear();
        buffer.entries.clear();
        has_worked
    }

    /// # Safety
    /// Once for each entry, after its last use.
    unsafe fn release(&self, entry: &Entry) {
        if let Entry::Kept { list, socket, packets } = entry {
            // SAFETY: the caller's promise.
            unsafe { socket.release(list.0) };
            self.packets_kept.fetch_sub(*packets, Relaxed);
        }
    }

    /// Drops what waits and all that follows, so that the sockets can close with no engine.
    pub(crate) fn close(&self) {
        for buffer in self.lanes.iter().filter_map(|lane| lane.filling.with(Option::take)) {
            // SAFETY: the entries are dropped next.
            buffer.entries.iter().for_each(|entry| unsafe { self.release(entry) });
        }
    }
}

/// The next piece if that holds whole packets, and else all that is left, put together.
#[inline(never)]
fn next_packets<'a, 'p: 'a>(
    datagram: &Datagram,
    pieces: &mut Pieces<'p>,
    gathered: &'a mut Vec<u8>,
) -> Option<&'a [u8]> {
    let (length, piece) = (pieces.left, pieces.next()?);
    let ends_with_a_packet = matches!(datagram.content, Content::Packets(Some(each)) if piece.len().is_multiple_of(each.into()));
    if pieces.left == 0 || ends_with_a_packet {
        return Some(piece);
    }
    gathered.clear();
    let whole = append(gathered, length, [piece].into_iter().chain(pieces))?;
    gathered.get(whole)
}
