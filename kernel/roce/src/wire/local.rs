//! What instances on one machine say to each other beside RoCE. Each begins with a byte that is
//! no opcode.

use core::net::IpAddr;

use winverbs_abi::Gid;

use super::headers::Writer;

const ENVELOPE: u8 = 0xF0;
const QUESTION: u8 = 0xF1;
const ANSWER: u8 = 0xF2;

/// The addresses of a datagram that travels between two others. Its ICRC is for those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: IpAddr,
    pub destination: IpAddr,
}

impl Envelope {
    pub(super) const BYTES: usize = 36;

    /// The envelope and the packet in it, if the bytes begin with one.
    #[inline]
    pub fn open(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (source, rest) = bytes.strip_prefix(&[ENVELOPE, 0, 0, 0])?.split_first_chunk()?;
        let (destination, packet) = rest.split_first_chunk()?;
        let [source, destination] = [*source, *destination].map(|bytes| Gid { bytes }.address());
        (source.is_ipv4() == destination.is_ipv4())
            .then_some((Self { source, destination }, packet))
    }

    pub(super) fn emit(&self, into: &mut [u8]) {
        let mut writer = Writer(into);
        writer.put([ENVELOPE, 0, 0, 0]);
        writer.put(Gid::from(self.source).bytes);
        writer.put(Gid::from(self.destination).bytes);
    }
}

/// How a sender of unreliable packets learns that the receiver has taken them from its socket:
/// the question waits in line behind them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tally {
    Question {
        instance: u8,
        sent: u64,
    },
    Answer {
        /// How many instances have asked lately, and so share the socket.
        senders: u8,
        sent: u64,
    },
}

impl Tally {
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let [kind, small, 0, 0, sent @ ..] = <[u8; 12]>::try_from(bytes).ok()? else { return None };
        let sent = u64::from_be_bytes(sent);
        match kind {
            QUESTION => Some(Self::Question { instance: small, sent }),
            ANSWER => Some(Self::Answer { senders: small, sent }),
            _ => None,
        }
    }

    pub fn encode(self) -> [u8; 12] {
        let (kind, small, sent) = match self {
            Self::Question { instance, sent } => (QUESTION, instance, sent),
            Self::Answer { senders, sent } => (ANSWER, senders, sent),
        };
        let mut bytes = [0; _];
        let mut writer = Writer(&mut bytes);
        writer.put([kind, small, 0, 0]);
        writer.put(sent.to_be_bytes());
        bytes
    }
}
