//! The receive buffer, and what the peer is owed for the part of it that has been read.

use crate::config::SLOTS;
use crate::wire::{Offer, Target};
use crate::{Config, Transport};

pub(crate) struct Incoming {
    /// The whole buffer, as the peer names it.
    buffer: Target,
    buffer_offset: usize,
    /// The buffer is offered in pieces of this size, no more at once than the peer's table has slots.
    piece: u32,
    peer_table: Target,
    next_slot: u32,
    /// Bytes since the start. Invariant: `read <= arrived <= offered <= read + buffer.length`.
    read: u64,
    arrived: u64,
    offered: u64,
    credits: u16,
    /// Messages that have used a credit: now, and at the last grant.
    messages: u16,
    messages_at_grant: u16,
}

/// A new limit for the peer's messages, and perhaps a piece with the slot that it goes to.
pub(crate) struct Grant {
    pub(crate) limit: u16,
    pub(crate) piece: Option<(Target, Target)>,
}

impl Incoming {
    pub(crate) fn new(config: &Config, ours: &Offer, theirs: &Offer) -> Self {
        let length = config.receive_buffer as u32;
        Self {
            buffer: Target { length, ..ours.buffer },
            buffer_offset: config.buffer_offset(),
            piece: length / if theirs.table.length >= SLOTS as u32 { SLOTS as u32 } else { 2 },
            peer_table: theirs.table,
            next_slot: 1,
            read: 0,
            arrived: 0,
            offered: ours.buffer.length.into(),
            credits: ours.credits,
            messages: 0,
            messages_at_grant: 0,
        }
    }

    pub(crate) fn unread(&self) -> usize {
        (self.arrived - self.read) as usize
    }

    /// A credit comes back when its receive is posted again, and does not wait for the program to
    /// read. So many short writes can fill the whole buffer.
    pub(crate) fn count_message(&mut self) {
        self.messages = self.messages.wrapping_add(1);
    }

    /// False if the bytes were never offered.
    pub(crate) fn add(&mut self, length: u32) -> bool {
        let fits = u64::from(length) <= self.offered - self.arrived;
        self.arrived += if fits { length.into() } else { 0 };
        fits
    }

    pub(crate) fn peek(&self, transport: &impl Transport, skip: usize, into: &mut [u8]) -> usize {
        let (size, length) =
            (self.buffer.length, self.unread().saturating_sub(skip).min(into.len()));
        let start = ((self.read + skip as u64) % u64::from(size)) as usize;
        let (first, second) = into[..length].split_at_mut(length.min(size as usize - start));
        transport.copy_out(self.buffer_offset + start, first);
        if !second.is_empty() {
            transport.copy_out(self.buffer_offset, second);
        }
        length
    }

    pub(crate) fn consume(&mut self, length: usize) {
        self.read += length as u64;
    }

    pub(crate) fn next_grant(&mut self) -> Option<Grant> {
        let size = u64::from(self.buffer.length);
        let has_piece = self.offered + u64::from(self.piece) <= self.read + size;
        if !has_piece && self.messages.wrapping_sub(self.messages_at_grant) < self.credits / 2 {
            return None;
        }
        self.messages_at_grant = self.messages;
        let piece = has_piece.then(|| {
            let piece = self.buffer.after((self.offered % size) as u32);
            let offset = u64::from(self.next_slot) * Target::BYTES as u64;
            let address = self.peer_table.address.wrapping_add(offset);
            self.offered += u64::from(self.piece);
            self.next_slot = (self.next_slot + 1) % self.peer_table.length;
            (Target { length: self.piece, ..piece }, Target { address, ..self.peer_table })
        });
        Some(Grant { limit: self.messages.wrapping_add(self.credits), piece })
    }
}
