//! One end of a stream.

use std::collections::VecDeque;
use std::net::Shutdown;

use crate::config::SLOTS;
use crate::incoming::{Grant, Incoming};
use crate::mappings::Mappings;
use crate::outgoing::Outgoing;
use crate::wire::{ByteOrder, Mapping, Message, Offer, Target};
use crate::{Config, Payload, Source, Transport};

const NOTHING: (Payload<'_>, Target) =
    (Payload::Inline(&[]), Target { address: 0, key: 0, length: 0 });

/// Why a call has moved no bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A later completion will change that.
    WouldBlock,
    /// This end has shut down its writing, or the peer has closed the stream.
    Closed,
    /// The peer has mapped nothing at that offset.
    Unmapped,
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Work has failed, or was flushed.
    Transport,
    /// The peer has broken the protocol in this way.
    Protocol(&'static str),
}

/// Which calls would return at once, as `poll` reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    pub is_readable: bool,
    pub is_writable: bool,
    /// No more bytes will come.
    pub is_read_closed: bool,
    /// All has been read, and nothing can be written.
    pub has_ended: bool,
    /// It has ended, and not by the will of either program.
    pub has_failed: bool,
}

/// How much of the stream one end has given up.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    #[default]
    Nothing,
    Writing,
    Everything,
}

pub struct Connection {
    incoming: Incoming,
    outgoing: Outgoing,
    mappings: Mappings,
    most_mappings: usize,
    peer_order: ByteOrder,
    /// The peer's pieces that are not yet full, and the slot in which the next will be.
    targets: VecDeque<Target>,
    next_slot: usize,
    /// Messages that have used a credit, and the count at which the credits end.
    sent: u16,
    limit: u16,
    is_reading: bool,
    is_writing: bool,
    /// What we have told the peer, and the number of the work that did so.
    told: (Ending, u64),
    heard: Ending,
    failure: Option<Failure>,
}

impl Connection {
    /// `config` is [fitted](Config::fitted), and `ours` is its [offer](Config::offer).
    pub fn new(config: &Config, ours: &Offer, theirs: &Offer) -> Self {
        Self {
            incoming: Incoming::new(config, ours, theirs),
            outgoing: Outgoing::new(config),
            mappings: Mappings::new(theirs),
            most_mappings: config.mappings,
            peer_order: theirs.order,
            targets: [theirs.buffer].into(),
            next_slot: 1,
            sent: 0,
            limit: theirs.credits,
            is_reading: true,
            is_writing: true,
            told: Default::default(),
            heard: Ending::Nothing,
            failure: None,
        }
    }

    /// A receive has succeeded, for a write of `length` bytes. The caller posts another.
    pub fn handle_message(
        &mut self,
        transport: &impl Transport,
        immediate: Option<u32>,
        length: usize,
    ) {
        if !matches!(self.failure, Some(Failure::Protocol(_)))
            && let Err(fault) = self.take_message(transport, immediate, length)
        {
            self.failure = Some(Failure::Protocol(fault));
        }
    }

    fn take_message(
        &mut self,
        transport: &impl Transport,
        immediate: Option<u32>,
        length: usize,
    ) -> Result<(), &'static str> {
        let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        match immediate.and_then(Message::parse).ok_or("a message of an unknown kind")? {
            Message::Data(bytes) => {
                require(self.heard == Ending::Nothing, "data after the end of the stream")?;
                require(bytes as usize == length, "data with a wrong length")?;
                require(self.incoming.add(bytes), "more data than there was room for")?;
                self.incoming.count_message();
            }
            Message::Grant(limit) if length == 0 => self.limit = limit,
            Message::Grant(limit) => {
                let mut slot = [0; Target::BYTES];
                transport.copy_out(self.next_slot * Target::BYTES, &mut slot);
                let target = Target::parse(slot);
                require(length == Target::BYTES && target.length > 0, "a malformed grant")?;
                require(self.targets.len() < SLOTS, "more buffers than the table has slots")?;
                self.targets.push_back(target);
                (self.next_slot, self.limit) = ((self.next_slot + 1) % SLOTS, limit);
            }
            Message::Mapping(index) => {
                require(usize::from(index) < self.most_mappings, "a mapping outside the table")?;
                let mut entry = [0; Mapping::BYTES];
                transport.copy_out(Config::mapping_offset(index.into()), &mut entry);
                self.mappings.add_theirs(index, Mapping::parse(entry));
                self.incoming.count_message();
            }
            Message::Shutdown => self.heard = self.heard.max(Ending::Writing),
            Message::Disconnect => self.heard = Ending::Everything,
            Message::KeepAlive => {}
        }
        Ok(())
    }

    /// The oldest signalled work has succeeded.
    pub fn handle_sent(&mut self) {
        self.outgoing.complete();
    }

    /// Work has failed. What had arrived before can still be read.
    pub fn handle_failure(&mut self) {
        self.failure.get_or_insert(Failure::Transport);
    }

    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Posts what the peer is owed: grants, mappings, and the end of the stream.
    pub fn transmit(&mut self, transport: &mut impl Transport) {
        if self.failure.is_some() || self.heard.max(self.told.0) == Ending::Everything {
            return;
        }
        let (ending, message) = match (self.is_writing, self.is_reading) {
            (true, _) => (Ending::Nothing, None),
            (false, true) => (Ending::Writing, Some(Message::Shutdown)),
            (false, false) => (Ending::Everything, Some(Message::Disconnect)),
        };
        if ending > self.told.0 && self.outgoing.has_room_for_control() {
            self.outgoing.post(transport, NOTHING, message, false);
            self.told = (ending, self.outgoing.latest());
        }
        // A peer that has shut down its writing has no use for a grant.
        while ending != Ending::Everything
            && self.heard == Ending::Nothing
            && self.outgoing.has_room_for_control()
            && let Some(Grant { limit, piece }) = self.incoming.next_grant()
        {
            let entry = piece.map(|(piece, slot)| (piece.encode(self.peer_order), slot));
            let write = entry.as_ref().map_or(NOTHING, |(it, slot)| (Payload::Inline(it), *slot));
            self.outgoing.post(transport, write, Some(Message::Grant(limit)), false);
        }
        while !self.mappings.are_announced()
            && self.is_writing
            && self.can_post_message()
            && let Some((mapping, index, place)) = self.mappings.next_unannounced()
        {
            let entry = mapping.encode(self.peer_order);
            self.post_message(transport, (Payload::Inline(&entry), place), Message::Mapping(index));
        }
    }

    fn can_post_message(&self) -> bool {
        self.sent != self.limit && self.outgoing.has_room_for_data()
    }

    fn post_message(
        &mut self,
        transport: &mut impl Transport,
        write: (Payload<'_>, Target),
        message: Message,
    ) {
        self.sent = self.sent.wrapping_add(1);
        self.outgoing.post(transport, write, Some(message), self.sent == self.limit);
    }

    fn check_writing(&self) -> Result<(), Stop> {
        match self.failure {
            _ if !self.is_writing || self.heard == Ending::Everything => Err(Stop::Closed),
            Some(failure) => Err(Stop::Failed(failure)),
            None => Ok(()),
        }
    }

    /// Mappings go first, so that the peer knows of them when it reads what was written later.
    fn next_target(&self) -> Option<Target> {
        let may_send = self.can_post_message() && self.mappings.are_announced();
        self.targets.front().copied().filter(|_| may_send)
    }

    /// Sends as much as the peer has room for. So all that is taken is on its way, and needs
    /// nothing more of either program.
    pub fn write(
        &mut self,
        transport: &mut impl Transport,
        source: &mut Source<'_>,
    ) -> Result<usize, Stop> {
        self.check_writing()?;
        let before = source.taken();
        while source.remaining() > 0
            && let Some(target) = self.next_target()
        {
            let payload = self.outgoing.take(transport, source, target.length as usize);
            let length = payload.length() as u32;
            self.targets[0] = target.after(length);
            self.targets.pop_front_if(|target| target.length == 0);
            self.post_message(transport, (payload, target), Message::Data(length));
        }
        taken_since(before, source, Stop::WouldBlock)
    }

    /// Writes to the peer's mapped memory, which its program is not told of.
    pub fn write_at(
        &mut self,
        transport: &mut impl Transport,
        source: &mut Source<'_>,
        offset: u64,
    ) -> Result<usize, Stop> {
        self.check_writing()?;
        let before = source.taken();
        while source.remaining() > 0 && self.outgoing.has_room_for_data() {
            let offset = offset.checked_add((source.taken() - before) as u64);
            let Some(target) = offset.and_then(|offset| self.mappings.find_theirs(offset)) else {
                return taken_since(before, source, Stop::Unmapped);
            };
            let payload = self.outgoing.take(transport, source, target.length as usize);
            self.outgoing.post(transport, (payload, target), None, false);
        }
        taken_since(before, source, Stop::WouldBlock)
    }

    /// Has [`transmit`](Self::transmit) announce it. `None` if the peer's table is full.
    pub fn map(&mut self, mapping: Mapping) -> Option<u16> {
        self.mappings.add_ours(mapping)
    }

    /// Frees the index that [`map`](Self::map) gave. The protocol cannot tell the peer.
    pub fn unmap(&mut self, index: u16) {
        self.mappings.remove_ours(index);
    }

    /// The bytes that can be read now. 0 is the end of the stream.
    pub fn available(&self) -> Result<usize, Stop> {
        match (self.incoming.unread(), self.failure) {
            (0, _) if !self.is_reading || self.heard != Ending::Nothing => Ok(0),
            (0, Some(failure)) => Err(Stop::Failed(failure)),
            (0, None) => Err(Stop::WouldBlock),
            (unread, _) => Ok(unread),
        }
    }

    /// Copies what is available beyond the first `skip` bytes, and returns how much that was.
    pub fn peek(&self, transport: &impl Transport, skip: usize, into: &mut [u8]) -> usize {
        self.incoming.peek(transport, skip, into)
    }

    /// Takes what is available, and offers the room to the peer.
    pub fn read(&mut self, transport: &mut impl Transport, into: &mut [u8]) -> usize {
        let length = self.incoming.peek(transport, 0, into);
        self.incoming.consume(length);
        self.transmit(transport);
        length
    }

    /// Has [`transmit`](Self::transmit) tell the peer. Once both directions are shut down, the
    /// peer's writes fail. Tells whether anything has changed.
    pub fn shut_down(&mut self, how: Shutdown) -> bool {
        let before = (self.is_reading, self.is_writing);
        self.is_reading &= how == Shutdown::Write;
        self.is_writing &= how == Shutdown::Read;
        before != (self.is_reading, self.is_writing)
    }

    /// After writing has been shut down: whether the peer has all of the stream and its end, or wants
    /// no more. Unless this would block, the queue pair may be destroyed.
    pub fn check_delivered(&self) -> Result<(), Stop> {
        let owed = if self.is_reading { Ending::Writing } else { Ending::Everything };
        match self.failure {
            _ if self.told.0 >= owed && self.outgoing.has_completed(self.told.1) => Ok(()),
            _ if self.heard == Ending::Everything => Ok(()),
            // Linux disconnects once both directions have ended, which may overtake its last ACK.
            Some(Failure::Transport) if self.heard == Ending::Writing => Ok(()),
            Some(failure) => Err(Stop::Failed(failure)),
            None => Err(Stop::WouldBlock),
        }
    }

    pub fn readiness(&self) -> Readiness {
        let (reading, is_write_closed) = (self.available(), self.check_writing().is_err());
        Readiness {
            is_readable: reading != Err(Stop::WouldBlock),
            is_writable: is_write_closed || self.next_target().is_some(),
            is_read_closed: !self.is_reading
                || self.heard != Ending::Nothing
                || self.failure.is_some(),
            has_ended: is_write_closed && matches!(reading, Ok(0) | Err(Stop::Failed(_))),
            has_failed: matches!(reading, Err(Stop::Failed(_))),
        }
    }
}

fn taken_since(before: usize, source: &Source<'_>, otherwise: Stop) -> Result<usize, Stop> {
    match source.taken() - before {
        0 if source.remaining() > 0 => Err(otherwise),
        taken => Ok(taken),
    }
}
