//! What instances on one machine say to each other beside RoCE. Each message begins with a byte that is
//! no opcode.

use core::net::IpAddr;

use winverbs_abi::{Gid, IpFields, Span};
use zerocopy::IntoBytes;

const ADDRESSES: u8 = 0xF3;
const QUESTION: u8 = 0xF1;
const ANSWER: u8 = 0xF2;

/// Goes before a datagram that travels between other addresses than its own. The datagram's ICRC
/// is for the addresses that it travels between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub ip: IpFields,
}

impl AddressHeader {
    pub const BYTES: usize = 44;
    /// How every such header begins.
    pub const MARK: [u8; 4] = [ADDRESSES, 0, 0, 0];

    /// The header with which the bytes begin, if any.
    pub fn parse(bytes: Span<'_>) -> Option<Self> {
        bytes.read::<[u8; 4]>(0).ok().filter(|mark| *mark == Self::MARK)?;
        let [source, destination] = bytes.read::<[Gid; 2]>(4).ok()?.map(Gid::address);
        let ip = bytes.read::<IpFields>(36).ok()?.cleaned();
        (source.is_ipv4() == destination.is_ipv4()).then_some(Self { source, destination, ip })
    }

    /// The header and the packet after it, if the bytes begin with one.
    pub fn open(bytes: &[u8]) -> Option<(Self, &[u8])> {
        Self::parse(bytes.into()).zip(bytes.get(Self::BYTES..))
    }

    pub fn encode(self) -> [u8; Self::BYTES] {
        let addresses = [self.source, self.destination].map(|address| Gid::from(address).bytes);
        join(Self::MARK, addresses.as_flattened().iter().chain(self.ip.as_bytes()))
    }
}

/// An ACK as one word of shared memory, which outlasts the process that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub to_qp: u32,
    /// The sequence number that its writer expects next.
    pub expected: u32,
}

impl Receipt {
    /// No queue pair has the number 0.
    pub const NONE: u64 = 0;

    #[inline(always)]
    pub fn encode(self) -> u64 {
        u64::from(self.to_qp) << 32 | u64::from(self.expected)
    }

    pub fn parse(word: u64) -> Option<Self> {
        (word != Self::NONE).then_some(Self { to_qp: (word >> 32) as u32, expected: word as u32 })
    }
}

/// How a sender learns that the receiver has taken its packets from the link: the question waits in
/// line behind them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacingMessage {
    Question {
        instance: u16,
        sent: u64,
    },
    Answer {
        /// How many instances have asked lately, and so share the socket.
        senders: u8,
        sent: u64,
    },
}

impl PacingMessage {
    /// Shorter than any packet.
    pub const BYTES: usize = 12;

    #[inline]
    pub fn parse(bytes: Span<'_>) -> Option<Self> {
        let bytes = Some(bytes).filter(|bytes| bytes.length() == Self::BYTES)?;
        let [kind, low, high, 0, sent @ ..] = bytes.read::<[u8; Self::BYTES]>(0).ok()? else {
            return None;
        };
        let sent = u64::from_be_bytes(sent);
        match kind {
            QUESTION => Some(Self::Question { instance: u16::from_le_bytes([low, high]), sent }),
            ANSWER if high == 0 => Some(Self::Answer { senders: low, sent }),
            _ => None,
        }
    }

    pub fn encode(self) -> [u8; Self::BYTES] {
        let (kind, small, sent) = match self {
            Self::Question { instance, sent } => (QUESTION, instance, sent),
            Self::Answer { senders, sent } => (ANSWER, senders.into(), sent),
        };
        let [low, high] = u16::to_le_bytes(small);
        join([kind, low, high, 0], sent.to_be_bytes().iter())
    }
}

fn join<'a, const N: usize>(start: [u8; 4], rest: impl Iterator<Item = &'a u8>) -> [u8; N] {
    let mut bytes = start.into_iter().chain(rest.copied());
    core::array::from_fn(|_| bytes.next().unwrap_or(0))
}
