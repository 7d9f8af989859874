//! What the first byte of a packet means.

use super::WireError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Transport {
    Reliable = 0x00,
    Unreliable = 0x20,
    Datagram = 0x60,
}

/// Where in its message a packet stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

/// The word that the last packet of a message may carry for the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trailer {
    None,
    Immediate,
    Invalidate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    ReadRequest,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    CompareSwap,
    FetchAdd,
    /// A CNP: packets of this connection have arrived with a congestion mark.
    CongestionNotice,
    /// Our own, from the manufacturers' range. Only a peer that has shown itself to be WinVerbs gets one.
    SelectiveAcknowledge,
}

const CONGESTION_NOTICE: u8 = 0x81;
const SELECTIVE_ACKNOWLEDGE: u8 = 0xD1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opcode {
    pub transport: Transport,
    pub operation: Operation,
    pub position: Position,
    /// Counts only in a last packet.
    pub trailer: Trailer,
}

/// The headers between the base transport header and the trailer. Each value is their length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extension {
    None = 0,
    Aeth = 4,
    Deth = 8,
    /// After an AETH.
    AtomicResult = 12,
    Reth = 16,
    Atomic = 28,
}

impl Position {
    pub const fn new(is_first: bool, is_last: bool) -> Self {
        match (is_first, is_last) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, true) => Self::Last,
            (false, false) => Self::Middle,
        }
    }

    pub const fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub const fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

impl Opcode {
    pub const fn reliable(operation: Operation, position: Position) -> Self {
        Self { transport: Transport::Reliable, operation, position, trailer: Trailer::None }
    }

    #[inline]
    pub fn parse(byte: u8) -> Result<Self, WireError> {
        static MEANINGS: [Option<Opcode>; 256] = {
            let mut table = [None; _];
            let mut rest: &mut [Option<Opcode>] = &mut table;
            while let [before @ .., entry] = rest {
                (*entry, rest) = (Opcode::meaning_of(before.len() as u8), before);
            }
            table
        };
        MEANINGS.get(usize::from(byte)).copied().flatten().ok_or(WireError::Opcode)
    }

    /// As [`parse`](Self::parse), for a constant.
    pub const fn meaning_of(byte: u8) -> Option<Self> {
        use Operation::*;
        use Position::*;
        match byte {
            CONGESTION_NOTICE => return Some(Self::reliable(CongestionNotice, Only)),
            SELECTIVE_ACKNOWLEDGE => return Some(Self::reliable(SelectiveAcknowledge, Only)),
            _ => {}
        }
        let code = byte & 0x1F;
        let transport = match (byte & 0xE0, code) {
            (0x00, _) => Transport::Reliable,
            (0x20, 0..=11) => Transport::Unreliable,
            (0x60, 4 | 5) => Transport::Datagram,
            _ => return None,
        };
        let (operation, position) = match code {
            0 => (Send, First),
            1 => (Send, Middle),
            2 | 3 | 22 => (Send, Last),
            4 | 5 | 23 => (Send, Only),
            6 => (Write, First),
            7 => (Write, Middle),
            8 | 9 => (Write, Last),
            10 | 11 => (Write, Only),
            12 => (ReadRequest, Only),
            13 => (ReadResponse, First),
            14 => (ReadResponse, Middle),
            15 => (ReadResponse, Last),
            16 => (ReadResponse, Only),
            17 => (Acknowledge, Only),
            18 => (AtomicAcknowledge, Only),
            19 => (CompareSwap, Only),
            20 => (FetchAdd, Only),
            _ => return None,
        };
        let trailer = match code {
            3 | 5 | 9 | 11 => Trailer::Immediate,
            22 | 23 => Trailer::Invalidate,
            _ => Trailer::None,
        };
        Some(Self { transport, operation, position, trailer })
    }

    #[inline(always)]
    pub fn byte(self) -> u8 {
        let immediate = u8::from(self.trailer == Trailer::Immediate);
        let within_message = match self.position {
            Position::First => 0,
            Position::Middle => 1,
            Position::Last => 2 + immediate,
            Position::Only => 4 + immediate,
        };
        let code = match self.operation {
            Operation::Send if self.has_trailer() && self.trailer == Trailer::Invalidate => {
                22 + u8::from(self.position.is_first())
            }
            Operation::Send => within_message,
            Operation::Write => 6 + within_message,
            Operation::ReadRequest => 12,
            Operation::ReadResponse => 13 + within_message.min(3),
            Operation::Acknowledge => 17,
            Operation::AtomicAcknowledge => 18,
            Operation::CompareSwap => 19,
            Operation::FetchAdd => 20,
            Operation::CongestionNotice => CONGESTION_NOTICE,
            Operation::SelectiveAcknowledge => SELECTIVE_ACKNOWLEDGE,
        };
        self.transport as u8 | code
    }

    /// Whether the requester, not the responder, takes this packet.
    #[inline(always)]
    pub fn is_response(self) -> bool {
        use Operation::*;
        !matches!(self.operation, Send | Write | ReadRequest | CompareSwap | FetchAdd)
    }

    #[inline(always)]
    pub(super) fn extension(self) -> Extension {
        use Operation::*;
        match self.operation {
            Send if self.transport == Transport::Datagram => Extension::Deth,
            Write | ReadRequest if self.position.is_first() => Extension::Reth,
            Send | Write | ReadRequest | CongestionNotice => Extension::None,
            ReadResponse if self.position == Position::Middle => Extension::None,
            ReadResponse | Acknowledge | SelectiveAcknowledge => Extension::Aeth,
            AtomicAcknowledge => Extension::AtomicResult,
            CompareSwap | FetchAdd => Extension::Atomic,
        }
    }

    #[inline(always)]
    pub(super) fn has_trailer(self) -> bool {
        self.trailer != Trailer::None && self.position.is_last()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_known_opcode_round_trips() {
        let known = (0..=255).filter_map(|byte| Some((byte, Opcode::parse(byte).ok()?)));
        assert_eq!(known.inspect(|(byte, opcode)| assert_eq!(opcode.byte(), *byte)).count(), 39);
    }
}
