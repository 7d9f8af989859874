//! Deadlines of many objects, served by one host timer.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use winverbs_abi::Status;

use crate::{Instant, Lock, Platform, heap};

/// The timers of a driver. Each names its owner by a key, so none keeps an object alive.
pub struct Timers<P: Platform, Key> {
    heap: Lock<P, Heap<Key>>,
    earliest: AtomicU64,
}

/// One timer, kept under its owner's lock. Its memory is reserved, so setting it cannot fail.
///
/// It can fire early: a deadline that moves later leaves the heap alone, which keeps the shared
/// lock off the data path. The owner checks its real deadlines and sets the timer again.
#[derive(Debug)]
pub struct Timer {
    slot: Option<usize>,
    due: Instant,
}

impl Timer {
    /// Setting it does nothing.
    pub const UNREGISTERED: Self = Self { slot: None, due: Instant::NEVER };

    /// The owner calls this first when its key comes from [`Timers::pop_due`].
    pub fn fired(&mut self) {
        self.due = Instant::NEVER;
    }
}

impl<P: Platform, Key: Copy> Timers<P, Key> {
    pub fn create(&self, key: Key) -> Result<Timer, Status> {
        Ok(Timer { slot: Some(self.heap.lock().add_slot(key)?), due: Instant::NEVER })
    }

    /// Setting the timer afterwards does nothing.
    pub fn destroy(&self, timer: &mut Timer) {
        if let Some(slot) = timer.slot.take() {
            self.change(|heap| heap.remove_slot(slot));
        }
    }

    /// Makes the timer fire no later than `due`.
    #[inline(always)]
    pub fn set(&self, host: &P, timer: &mut Timer, due: Instant) {
        if due < timer.due {
            self.bring_forward(host, timer, due);
        }
    }

    #[inline(never)]
    fn bring_forward(&self, host: &P, timer: &mut Timer, due: Instant) {
        if let Some(slot) = timer.slot {
            timer.due = due;
            self.change(|heap| heap.schedule(slot, due));
            host.wake_engine(due);
        }
    }

    #[inline]
    pub fn earliest(&self) -> Instant {
        Instant(self.earliest.load(SeqCst))
    }

    pub fn pop_due(&self, now: Instant) -> Option<Key> {
        if self.earliest() > now {
            return None;
        }
        self.change(|heap| heap.pop_due(now))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Heap<Key>) -> T) -> T {
        let mut heap = self.heap.lock();
        let result = change(&mut heap);
        self.earliest.store(heap.due_at(0).0, SeqCst);
        result
    }
}

impl<P: Platform, Key> Default for Timers<P, Key> {
    fn default() -> Self {
        Self { heap: Lock::new(Heap::new()), earliest: AtomicU64::new(Instant::NEVER.0) }
    }
}

/// A binary heap whose slots know their place in it. `order` and `free` have room for every slot.
struct Heap<Key> {
    order: Vec<(Instant, usize)>,
    slots: Vec<Slot<Key>>,
    free: Vec<usize>,
}

struct Slot<Key> {
    key: Key,
    place: Option<usize>,
}

impl<Key> Heap<Key> {
    const fn new() -> Self {
        Self { order: Vec::new(), slots: Vec::new(), free: Vec::new() }
    }

    fn add_slot(&mut self, key: Key) -> Result<usize, Status> {
        let new = Slot { key, place: None };
        let slot = self.free.pop().unwrap_or(self.slots.len());
        if let Some(old) = self.slots.get_mut(slot) {
            *old = new;
            return Ok(slot);
        }
        self.order.try_reserve(slot + 1 - self.order.len()).map_err(heap::exhausted)?;
        self.free.try_reserve(slot + 1).map_err(heap::exhausted)?;
        heap::push(&mut self.slots, new)?;
        Ok(slot)
    }

    fn remove_slot(&mut self, slot: usize) {
        self.unschedule(slot);
        #[expect(
            clippy::disallowed_methods,
            reason = "`add_slot` has reserved room for every slot"
        )]
        self.free.push(slot);
    }

    fn schedule(&mut self, slot: usize, due: Instant) {
        self.unschedule(slot);
        #[expect(
            clippy::disallowed_methods,
            reason = "`add_slot` has reserved room for every slot"
        )]
        self.order.push((due, slot));
        self.settle(self.order.len() - 1);
    }

    fn unschedule(&mut self, slot: usize) {
        if let Some(place) = self.slots.get_mut(slot).and_then(|slot| slot.place.take()) {
            #[expect(clippy::disallowed_methods, reason = "a slot's place is in `order`")]
            self.order.swap_remove(place);
            self.settle(place);
        }
    }

    fn pop_due(&mut self, now: Instant) -> Option<Key>
    where
        Key: Copy,
    {
        let &(_, slot) = self.order.first().filter(|(due, _)| *due <= now)?;
        self.unschedule(slot);
        self.slots.get(slot).map(|slot| slot.key)
    }

    fn due_at(&self, place: usize) -> Instant {
        self.order.get(place).map_or(Instant::NEVER, |(due, _)| *due)
    }

    /// Moves the entry at `place` up or down to where it belongs.
    fn settle(&mut self, mut place: usize) {
        while let Some(&(due, _)) = self.order.get(place) {
            let (parent, left) = (place.saturating_sub(1) / 2, 2 * place + 1);
            let child = left + usize::from(self.due_at(left + 1) < self.due_at(left));
            let next = if due < self.due_at(parent) {
                parent
            } else if self.due_at(child) < due {
                child
            } else {
                return self.record(place);
            };
            #[expect(clippy::disallowed_methods, reason = "both entries have just been read")]
            self.order.swap(place, next);
            self.record(place);
            place = next;
        }
    }

    fn record(&mut self, place: usize) {
        if let Some(slot) = self.order.get(place).and_then(|(_, slot)| self.slots.get_mut(*slot)) {
            slot.place = Some(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heap_agrees_with_a_plain_list_and_never_grows_on_schedule() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut heap = Heap::new();
        let mut model = [Instant::NEVER; 40];
        let slots: Vec<_> = (0..model.len()).map(|key| heap.add_slot(key).unwrap()).collect();
        let capacity = heap.order.capacity();
        for _ in 0..20_000 {
            let (key, time) = (random.usize(..model.len()), Instant(random.u64(..1000)));
            let earliest = *model.iter().min().unwrap();
            assert_eq!(heap.due_at(0), earliest);
            match random.u8(..5) {
                0 => match heap.pop_due(time) {
                    Some(key) => {
                        assert!(earliest <= time);
                        assert_eq!(core::mem::replace(&mut model[key], Instant::NEVER), earliest);
                    }
                    None => assert!(earliest > time),
                },
                1 => {
                    heap.remove_slot(slots[key]);
                    assert_eq!(heap.add_slot(key), Ok(slots[key]));
                    model[key] = Instant::NEVER;
                }
                _ => {
                    heap.schedule(slots[key], time);
                    model[key] = time;
                }
            }
        }
        assert_eq!(heap.order.capacity(), capacity);
    }
}
