//! Objects by a number that their table chooses, found with one index and one comparison.

use alloc::vec::Vec;

use winverbs_abi::Status;

use crate::heap;

/// The low bits of a number are its slot, and the table hands out only numbers whose slots are
/// free. Numbers that differ in their low bits still do when the table doubles.
pub struct SlotTable<T> {
    /// None, or a power of two of them, of which at most half are used.
    slots: Vec<Option<(u32, T)>>,
    len: usize,
}

impl<T> Default for SlotTable<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), len: 0 }
    }
}

impl<T> SlotTable<T> {
    /// Adds what `make` builds for the first of the `candidates` whose slot is free.
    pub fn insert(
        &mut self,
        candidates: impl IntoIterator<Item = u32>,
        make: impl FnOnce(u32) -> Result<T, Status>,
    ) -> Result<&T, Status> {
        if self.len >= self.slots.len() / 2 {
            self.grow()?;
        }
        let is_free = |number: &u32| matches!(self.slots.get(self.slot_of(*number)), Some(None));
        let number = candidates.into_iter().find(is_free).ok_or(Status::INSUFFICIENT_RESOURCES)?;
        let (index, value) = (self.slot_of(number), make(number)?);
        let slot = self.slots.get_mut(index).ok_or(Status::INTERNAL_ERROR)?;
        self.len += 1;
        Ok(&slot.insert((number, value)).1)
    }

    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&T> {
        let (own, value) = self.slots.get(self.slot_of(number))?.as_ref()?;
        (*own == number).then_some(value)
    }

    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let index = self.slot_of(number);
        let (own, value) = self.slots.get_mut(index)?.as_mut()?;
        (*own == number).then_some(value)
    }

    pub fn remove(&mut self, number: u32) -> Option<T> {
        let index = self.slot_of(number);
        let (_, value) = self.slots.get_mut(index)?.take_if(|(own, _)| *own == number)?;
        self.len -= 1;
        Some(value)
    }

    /// For a walk that does not hold the table's lock throughout: `None` past the last slot.
    /// Growing moves an object only to a later slot, so such a walk misses none.
    pub fn at(&self, slot: usize) -> Option<Option<&T>> {
        self.slots.get(slot).map(|slot| slot.as_ref().map(|(_, value)| value))
    }

    pub fn count(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn slot_of(&self, number: u32) -> usize {
        number as usize & self.slots.len().wrapping_sub(1)
    }

    fn grow(&mut self) -> Result<(), Status> {
        let (mut larger, length) = (Vec::new(), (2 * self.slots.len()).max(4));
        larger.try_reserve_exact(length).map_err(heap::exhausted)?;
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        larger.resize_with(length, || None);
        for (number, value) in core::mem::replace(&mut self.slots, larger).into_iter().flatten() {
            let index = self.slot_of(number);
            if let Some(slot) = self.slots.get_mut(index) {
                *slot = Some((number, value));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_table_agrees_with_a_set_while_it_grows() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (SlotTable::default(), BTreeSet::new());
        for _ in 0..5000 {
            let candidates = core::iter::repeat_with(|| random.u32(..1 << 14)).take(64);
            assert!(model.insert(*table.insert(candidates, Ok).unwrap()));
            let (asked, removed) = (random.u32(..1 << 14), random.u32(..1 << 14));
            assert_eq!(table.get(asked), model.get(&asked));
            assert_eq!(table.remove(removed), model.take(&removed));
        }
        let walked = (0..).map_while(|slot| table.at(slot)).flatten().copied();
        assert_eq!((walked.collect::<BTreeSet<_>>(), table.count()), (model.clone(), model.len()));
    }
}
