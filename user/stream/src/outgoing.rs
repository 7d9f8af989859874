//! The send queue and the send buffer: what is posted, and what completions have freed.

use std::collections::VecDeque;

use crate::wire::{Message, Target};
use crate::{Config, Payload, Source, Transport, Work};

/// The peer can read one write while the next is being copied. Linux's limit is the same.
const MOST_IN_ONE_WRITE: usize = 64 << 10;
/// Entries that data leaves free, so that a grant does not wait behind it.
const KEPT_FOR_CONTROL: u64 = 4;
/// Work is signalled each time that this fraction of the queue or of the buffer has been used.
/// So whenever either is full, a completion is on its way.
const SIGNALS_PER_ROUND: u64 = 4;

/// Counts since the start of the connection.
#[derive(Clone, Copy, Default)]
struct Position {
    entries: u64,
    bytes: u64,
}

pub(crate) struct Outgoing {
    capacity: Position,
    inline: usize,
    posted: Position,
    last_signalled: Position,
    retired: Position,
    /// Where the next byte goes in the buffer.
    offset: usize,
    /// What each completion that is to come will retire.
    signalled: VecDeque<Position>,
}

impl Outgoing {
    pub(crate) fn new(config: &Config) -> Self {
        let capacity =
            Position { entries: config.send_depth as u64, bytes: config.send_buffer as u64 };
        let (posted, last_signalled, retired, signalled) = Default::default();
        let inline = config.inline;
        Self { capacity, inline, posted, last_signalled, retired, offset: 0, signalled }
    }

    fn free_entries(&self) -> u64 {
        self.capacity.entries - (self.posted.entries - self.retired.entries)
    }

    fn free_bytes(&self) -> usize {
        (self.capacity.bytes - (self.posted.bytes - self.retired.bytes)) as usize
    }

    pub(crate) fn has_room_for_control(&self) -> bool {
        self.free_entries() > 0
    }

    pub(crate) fn has_room_for_data(&self) -> bool {
        self.free_entries() > KEPT_FOR_CONTROL && self.free_bytes() > 0
    }

    /// The number of the latest work.
    pub(crate) fn latest(&self) -> u64 {
        self.posted.entries
    }

    pub(crate) fn has_completed(&self, work: u64) -> bool {
        self.retired.entries >= work
    }

    pub(crate) fn complete(&mut self) {
        self.retired = self.signalled.pop_front().unwrap_or(self.retired);
    }

    /// Takes the payload of one write, of at least one byte and at most `most`.
    pub(crate) fn take<'a>(
        &mut self,
        transport: &mut impl Transport,
        source: &mut Source<'a>,
        most: usize,
    ) -> Payload<'a> {
        let wanted = source.remaining().min(most);
        if wanted <= self.inline && wanted <= source.contiguous().len() {
            return Payload::Inline(source.take(wanted));
        }
        let (offset, size) = (self.offset, self.capacity.bytes as usize);
        let length = wanted.min(MOST_IN_ONE_WRITE).min(self.free_bytes()).min(size - offset);
        while self.offset < offset + length {
            let bytes = source.take(offset + length - self.offset);
            transport.copy_in(self.offset, bytes);
            self.offset += bytes.len();
        }
        if self.offset == size {
            self.offset = 0;
        }
        self.posted.bytes += length as u64;
        Payload::SendBuffer { offset, length }
    }

    pub(crate) fn post(
        &mut self,
        transport: &mut impl Transport,
        (payload, to): (Payload<'_>, Target),
        message: Option<Message>,
        is_solicited: bool,
    ) {
        self.posted.entries += 1;
        let (now, last, all) = (self.posted, self.last_signalled, self.capacity);
        let is_signalled = matches!(message, Some(Message::Shutdown | Message::Disconnect))
            || now.entries - last.entries >= all.entries / SIGNALS_PER_ROUND
            || now.bytes - last.bytes >= all.bytes / SIGNALS_PER_ROUND;
        if is_signalled {
            self.last_signalled = now;
            self.signalled.push_back(now);
        }
        let immediate = message.map(Message::encode);
        transport.post(Work { payload, to, immediate, is_signalled, is_solicited });
    }
}
