//! The slots of one send or receive queue, which hold its work's memory from the post to the poll.
//!
//! They form a circle, and work has the address of its slot as its id. So neither end looks anything up.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8};

use winverbs_system::Polled;

use super::report::{Note, Reporter};
use crate::memory::{Held, Source};
use crate::verbs::entries::Work;
use crate::{AddressHandle, Completion};

const FREE: u8 = 0;
const POSTED: u8 = 1;
const POSTED_WITH_ADDRESS: u8 = 2;

/// Invariant: the contents of a slot that is posted belong to whoever holds the completion queue's lock.
/// The others hold nothing, and belong to whoever holds the posting lock.
pub(super) struct Slot {
    contents: UnsafeCell<(Held, Option<AddressHandle>, Note)>,
    state: AtomicU8,
    next: NonNull<Slot>,
    shared: NonNull<Shared>,
}

/// Invariant: the slots from `oldest` up to the ledger's `cursor` are the posted ones.
struct Shared {
    oldest: AtomicPtr<Slot>,
    reporter: Reporter,
}

/// Invariant: both allocations are valid until this is dropped, and all pointers in it lead into them.
pub(super) struct Ledger {
    cursor: AtomicPtr<Slot>,
    slots: NonNull<[Slot]>,
    shared: NonNull<Shared>,
}

// SAFETY: by the invariant a slot's contents have one owner at a time, and they may change threads.
unsafe impl Send for Ledger {}
// SAFETY: as above.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// With a depth of 0 it has one slot, which must stay unused.
    pub(super) fn new(reporter: Reporter, depth: usize) -> Self {
        let shared =
            NonNull::from(Box::leak(Box::new(Shared { oldest: AtomicPtr::default(), reporter })));
        let slot = |_| Slot {
            contents: <_>::default(),
            state: FREE.into(),
            next: NonNull::dangling(),
            shared,
        };
        let slots = NonNull::from(Box::<[Slot]>::leak((0..depth.max(1)).map(slot).collect()));
        let first = slots.cast::<Slot>();
        for index in 0..slots.len() {
            // SAFETY: both are slots of the allocation, which nothing else uses yet.
            unsafe { first.add(index).as_mut().next = first.add((index + 1) % slots.len()) };
        }
        let ledger = Self { cursor: first.as_ptr().into(), slots, shared };
        ledger.shared().oldest.store(first.as_ptr(), Relaxed);
        ledger
    }

    fn shared(&self) -> &Shared {
        // SAFETY: by the invariant.
        unsafe { self.shared.as_ref() }
    }

    /// The slot for the next work.
    #[inline(always)]
    pub(super) fn cursor(&self) -> &Slot {
        // SAFETY: by the invariant.
        unsafe { &*self.cursor.load(Relaxed) }
    }

    /// Makes `slot`, which must be this ledger's, the one for the next work.
    #[inline(always)]
    pub(super) fn move_to(&self, slot: &Slot) {
        self.cursor.store(std::ptr::from_ref(slot).cast_mut(), Relaxed);
    }

    /// Counts from 0, for the slot with this id.
    pub(super) fn place_of(&self, id: u64) -> usize {
        (id as usize).wrapping_sub(self.slots.addr().get()) / size_of::<Slot>()
    }

    pub(super) fn has(&self, id: u64) -> bool {
        id <= isize::MAX as u64 && self.place_of(id) < self.slots.len()
    }

    /// The work that is posted and not yet polled.
    pub(super) fn outstanding(&self) -> usize {
        let (cursor, depth) = (self.cursor(), self.slots.len());
        if !cursor.is_free() {
            return depth;
        }
        let oldest = self.shared().oldest.load(Acquire).addr() as u64;
        (self.place_of(cursor.id()) + depth - self.place_of(oldest)) % depth
    }

    /// Drops the memory of all posted work.
    ///
    /// # Safety
    /// The caller must hold both locks, and the device must be done with the work.
    pub(super) unsafe fn clear(&self) {
        // SAFETY: by the invariant, and as the caller promises.
        unsafe { self.slots.as_ref() }.iter().for_each(|slot| unsafe { slot.clear() });
        self.shared().oldest.store(self.cursor.load(Relaxed), Release);
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // If the destroy has failed, or this is the child of a fork, a completion may yet name a slot.
        if self.shared().reporter.qp.is_gone() {
            // SAFETY: both were boxes, and nothing names them any more.
            unsafe {
                drop((Box::from_raw(self.slots.as_ptr()), Box::from_raw(self.shared.as_ptr())))
            };
        }
    }
}

impl Slot {
    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        std::ptr::from_ref(self).expose_provenance() as u64
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.state.load(Acquire) == FREE
    }

    #[inline(always)]
    pub(super) fn next(&self) -> &Self {
        // SAFETY: it is a slot of the same allocation.
        unsafe { self.next.as_ref() }
    }

    /// Takes over what must live until the work has completed. Do it before the post, since another thread
    /// may poll the completion at once.
    ///
    /// # Safety
    /// The caller must hold the posting lock, and the slot must be the next free one. The work must never
    /// be used or dropped again, unless [`unfill`](Self::unfill) is called first.
    #[inline(always)]
    pub(super) unsafe fn fill<'a>(&self, work: &ManuallyDrop<impl Work<'a>>, note: Note) {
        let ((memory, address), contents) = (work.parts(), self.contents.get());
        // SAFETY: the slot is the caller's and holds nothing, and the originals are given up.
        unsafe {
            if let Source::Held(held) = &memory.0 {
                (&raw mut (*contents).0).write(std::ptr::read(held));
            }
            if let Some(address) = address {
                (&raw mut (*contents).1).write(Some(std::ptr::read(address)));
            }
            (*contents).2 = note;
        }
        self.state.store(if address.is_some() { POSTED_WITH_ADDRESS } else { POSTED }, Release);
    }

    /// Gives the work its memory back.
    ///
    /// # Safety
    /// The caller must have held the posting lock since the fill, and the device must have refused the work.
    pub(super) unsafe fn unfill(&self) {
        // SAFETY: no completion can name it, so it is still the caller's.
        unsafe { self.contents.get().write(<_>::default()) };
        self.state.store(FREE, Release);
    }

    /// # Safety
    /// The slot's contents must be the caller's.
    unsafe fn clear(&self) {
        // SAFETY: as the caller promises.
        unsafe { *self.contents.get() = <_>::default() };
        self.state.store(FREE, Release);
    }

    /// Moves its memory into a completion that holds none, and frees the slot.
    ///
    /// # Safety
    /// The caller must hold the completion queue's lock. The slot must be the oldest that is posted, and
    /// hold no address handle.
    #[inline(always)]
    unsafe fn retire(&self, shared: &Shared, memory: &mut Held) -> Note {
        // SAFETY: as the caller promises.
        let (held, _, note) = unsafe { &mut *self.contents.get() };
        // SAFETY: the original is forgotten at once. Safe moves would copy it twice.
        unsafe { std::ptr::copy_nonoverlapping(held, memory, 1) };
        std::mem::forget(std::mem::take(held));
        let note = *note;
        shared.oldest.store(self.next.as_ptr(), Release);
        self.state.store(FREE, Release);
        note
    }
}

/// The slot that a completion names, and its ledger's shared part.
///
/// # Safety
/// Unless its top bit is set, the id must be that of a slot which is not freed during `'a`.
#[inline(always)]
unsafe fn slot_of<'a>(polled: &Polled) -> Option<(&'a Slot, &'a Shared)> {
    let id = i64::try_from(polled.id()).ok()?;
    // SAFETY: as the caller promises.
    let slot = unsafe { &*std::ptr::with_exposed_provenance::<Slot>(id as usize) };
    // SAFETY: it is freed with the slot.
    Some((slot, unsafe { slot.shared.as_ref() }))
}

/// Delivers a success of its queue's oldest work, unless something has to be dropped for that.
///
/// # Safety
/// As for [`deliver`].
#[inline(always)]
pub(super) unsafe fn deliver_next(polled: &Polled, completion: &mut Completion) -> bool {
    // SAFETY: as the caller promises.
    let Some((slot, shared)) = polled.has_succeeded().then(|| unsafe { slot_of(polled) }).flatten()
    else {
        return false;
    };
    if slot.state.load(Acquire) != POSTED
        || !std::ptr::eq(slot, shared.oldest.load(Relaxed))
        || !completion.memory.is_nothing()
    {
        return false;
    }
    // SAFETY: that has just been checked.
    let note = unsafe { slot.retire(shared, &mut completion.memory) };
    shared.reporter.describe_success(polled, note, completion);
    true
}

/// Drops the memory of the unsignalled work before it too. Tells whether it is of a posted slot.
///
/// # Safety
/// The caller must hold the lock of the completion's queue, under which its ledger cannot be withdrawn.
pub(super) unsafe fn deliver(polled: &Polled, completion: &mut Completion) -> bool {
    // SAFETY: as the caller promises.
    let Some((slot, shared)) = unsafe { slot_of(polled) }.filter(|(slot, _)| !slot.is_free())
    else {
        return false;
    };
    completion.memory.clear();
    // SAFETY: the slots from the oldest to this one are posted, and the device is done with them.
    let note = unsafe {
        while let earlier = &*shared.oldest.load(Relaxed)
            && !std::ptr::eq(earlier, slot)
        {
            shared.oldest.store(earlier.next.as_ptr(), Release);
            earlier.clear();
        }
        (*slot.contents.get()).1 = None;
        slot.retire(shared, &mut completion.memory)
    };
    shared.reporter.describe(polled, note, completion);
    true
}
