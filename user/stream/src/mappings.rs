//! Memory that programs map for each other, to be written to outside the stream.

use std::collections::{BTreeMap, BTreeSet};

use crate::wire::{Mapping, Offer, Target};

pub(crate) struct Mappings {
    /// Where ours go in the peer's memory. Its length counts entries.
    peer_table: Target,
    used: BTreeSet<u16>,
    unannounced: BTreeMap<u16, Mapping>,
    /// With their indexes, the latest last. Nothing withdraws one, but another may take its index.
    theirs: Vec<(u16, Mapping)>,
}

impl Mappings {
    pub(crate) fn new(theirs: &Offer) -> Self {
        let Target { address, key, length: slots } = theirs.table;
        let address = address.wrapping_add(u64::from(slots) * Target::BYTES as u64);
        let peer_table = Target { address, key, length: theirs.mappings.into() };
        let (used, unannounced, theirs) = Default::default();
        Self { peer_table, used, unannounced, theirs }
    }

    pub(crate) fn add_ours(&mut self, mapping: Mapping) -> Option<u16> {
        let index = (0..self.peer_table.length as u16).find(|index| !self.used.contains(index))?;
        self.used.insert(index);
        self.unannounced.insert(index, mapping);
        Some(index)
    }

    pub(crate) fn remove_ours(&mut self, index: u16) {
        self.used.remove(&index);
        self.unannounced.remove(&index);
    }

    pub(crate) fn are_announced(&self) -> bool {
        self.unannounced.is_empty()
    }

    /// With its index, and its place in the peer's memory.
    pub(crate) fn next_unannounced(&mut self) -> Option<(Mapping, u16, Target)> {
        let (index, mapping) = self.unannounced.pop_first()?;
        let address =
            self.peer_table.address.wrapping_add(u64::from(index) * Mapping::BYTES as u64);
        Some((mapping, index, Target { address, ..self.peer_table }))
    }

    pub(crate) fn add_theirs(&mut self, index: u16, mapping: Mapping) {
        self.theirs.retain(|(other, _)| *other != index);
        self.theirs.push((index, mapping));
    }

    /// The peer's memory from `offset` to the end of its mapping.
    pub(crate) fn find_theirs(&self, offset: u64) -> Option<Target> {
        self.theirs.iter().rev().find_map(|(_, Mapping { offset: start, target })| {
            let within = offset.checked_sub(*start).filter(|it| *it < target.length.into())?;
            Some(target.after(within as u32))
        })
    }
}
