//! The control messages of sends and of indications.

use winverbs_abi::{IpFields, Status};

use super::socket::Socket;
use super::wire::with_wire;
use crate::headers::wsk::{IPPROTO_UDP, UDP_SEND_MSG_SIZE};
use crate::rules::{Rule, require, violate};

/// Each is the same for both families.
pub(super) const IP_ECN: u32 = 50;
pub(super) const IP_RECVTOS: u32 = 40;
pub(super) const IP_RECVTTL: u32 = 21;
/// `WSACMSGHDR`, and a message of 32 bits with its padding.
const HEADER_BYTES: usize = 16;
const MESSAGE_BYTES: usize = 24;

pub(super) fn control_message(level: u32, kind: u32, data: &[u8]) -> Vec<u8> {
    let length = HEADER_BYTES + data.len();
    let mut message =
        [&length.to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data].concat();
    message.resize(length.next_multiple_of(8), 0);
    message
}

impl Socket {
    /// `IP_TOS` and `IP_TTL`, or `IPV6_TCLASS` and `IPV6_HOPLIMIT`.
    fn field_kinds(&self) -> [u32; 2] {
        if self.is_ipv4 { [3, 4] } else { [39, 21] }
    }

    /// A send's segment size and fields.
    pub(super) fn read_control(&self, control: &[u8]) -> Result<(Option<usize>, IpFields), Status> {
        let (mut segment, mut ip, [class, hops]) = (None, IpFields::DEFAULT, self.field_kinds());
        let (messages, rest) = control.as_chunks::<MESSAGE_BYTES>();
        require(rest.is_empty(), Rule::BadArgument, "a control message is cut short")?;
        for message in messages {
            let word = |index: usize| u32::from_ne_bytes(message.as_chunks().0[index]);
            let (level, kind, value) = (word(2), word(3), word(4));
            let is_whole =
                message[..20] == control_message(level, kind, &value.to_ne_bytes())[..20];
            require(is_whole, Rule::BadArgument, "a control message has the wrong length")?;
            let is_field = level == self.level() && [class, hops].contains(&kind);
            match (level, kind) {
                (IPPROTO_UDP, UDP_SEND_MSG_SIZE) => segment = Some(value as usize),
                // No program may say that a packet has met congestion.
                (_, IP_ECN) if level == self.level() && value < 3 => {
                    ip.traffic_class |= value as u8
                }
                (_, IP_ECN) if level == self.level() => return Err(Status::INVALID_PARAMETER),
                _ if is_field && with_wire(|wire| wire.sets_only_ecn) => {
                    return Err(Status::INVALID_PARAMETER);
                }
                _ if is_field && kind == class => ip.traffic_class = value as u8,
                _ if is_field => ip.hop_limit = value as u8,
                _ => return Err(violate(Rule::BadArgument, format!("control message {kind}"))),
            }
        }
        Ok((segment, ip))
    }

    /// What the socket has asked to be shown of a packet's fields.
    pub(super) fn show_fields(&self, ip: IpFields) -> Vec<u8> {
        let ([class, hops], asked) = (self.field_kinds(), self.options().shown_fields);
        let all = [
            (IP_RECVTOS, class, ip.traffic_class),
            (IP_RECVTTL, hops, ip.hop_limit),
            (IP_ECN, IP_ECN, ip.ecn()),
        ];
        let shown = all.into_iter().filter(|(option, ..)| asked.contains(option));
        shown
            .flat_map(|(_, kind, value)| {
                control_message(self.level(), kind, &u32::from(value).to_ne_bytes())
            })
            .collect()
    }
}
