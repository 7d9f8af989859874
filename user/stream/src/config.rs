//! The sizes of one end, and the layout of the memory that the peer writes to.

use crate::wire::{self, ByteOrder, Mapping, Offer, Target};

/// The slots of our table. Linux's has two, and it fills one of any size.
pub(crate) const SLOTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Bytes that have been written and are not yet acknowledged.
    pub send_buffer: usize,
    /// Bytes that have arrived and are not yet read.
    pub receive_buffer: usize,
    /// Work requests in the send queue.
    pub send_depth: usize,
    /// The credits that the peer gets.
    pub receive_depth: usize,
    /// A write of up to this many bytes goes into the work request itself.
    pub inline: usize,
    /// How many mappings the peer may announce.
    pub mappings: usize,
}

impl Config {
    pub const DEFAULT: Self = Self {
        send_buffer: 256 << 10,
        receive_buffer: 256 << 10,
        send_depth: 128,
        receive_depth: 256 - Self::SPARE_RECEIVES,
        inline: 64,
        mappings: 0,
    };
    pub const BUFFER_BYTES: std::ops::RangeInclusive<usize> = 4 << 10..=256 << 20;
    /// Receives beyond the credits. Grants and the ends of a stream need no credit, and take these.
    pub const SPARE_RECEIVES: usize = 32;

    /// The nearest sizes that the protocol and a queue pair can have.
    #[must_use]
    pub fn fitted(self) -> Self {
        let (least, most) = Self::BUFFER_BYTES.into_inner();
        let buffer = |bytes: usize| bytes.clamp(least, most).next_multiple_of(SLOTS);
        let depth = |entries: usize| entries.clamp(16, 16 << 10);
        let mappings = if self.mappings > 128 { self.mappings.max(256) } else { self.mappings };
        Self {
            send_buffer: buffer(self.send_buffer),
            receive_buffer: buffer(self.receive_buffer),
            send_depth: depth(self.send_depth),
            receive_depth: depth(self.receive_depth),
            inline: self.inline.clamp(Mapping::BYTES, 1024),
            mappings: wire::unscale(wire::scale(mappings.try_into().unwrap_or(u16::MAX))).into(),
        }
    }

    /// The receives to keep posted. They have no memory.
    pub fn receives(&self) -> usize {
        self.receive_depth + Self::SPARE_RECEIVES
    }

    /// The size of the region that the peer writes to: the table, the mappings, the receive buffer.
    pub fn exposed_bytes(&self) -> usize {
        self.buffer_offset() + self.receive_buffer
    }

    /// What to tell the peer, given the address and the key of that region.
    pub fn offer(&self, address: u64, key: u32) -> Offer {
        Offer {
            order: ByteOrder::NATIVE,
            credits: self.receive_depth as u16,
            table: Target { address, key, length: SLOTS as u32 },
            mappings: self.mappings as u16,
            // Half, because the peer's table may have only two slots.
            buffer: Target {
                address: address + self.buffer_offset() as u64,
                key,
                length: (self.receive_buffer / 2) as u32,
            },
        }
    }

    pub(crate) fn mapping_offset(index: usize) -> usize {
        SLOTS * Target::BYTES + index * Mapping::BYTES
    }

    /// On a cache line of its own.
    pub(crate) fn buffer_offset(&self) -> usize {
        Self::mapping_offset(self.mappings).next_multiple_of(64)
    }
}
