//! The network: a [path](Path) into each address, and a rule for faults.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use winverbs_abi::{IpFields, Status};
use winverbs_framework::Instant;
use winverbs_framework::network::{Flow, Window};
use winverbs_roce::cm::{self, Message};
use winverbs_roce::wire::{Headers, Packet, icrc};

use crate::path::{Bottleneck, Path};

#[derive(Clone, Debug)]
pub struct Datagram {
    pub flow: Flow,
    pub ip: IpFields,
    pub bytes: Vec<u8>,
    /// Datagrams of one segmented send have the same number.
    pub send: u64,
    pub sent_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Deliver,
    Drop,
    Duplicate,
    Delay(Duration),
    /// Flips this bit, counted modulo the length.
    Corrupt(usize),
    /// Returns to its sender as an ICMP error.
    Bounce(Status),
}

pub(crate) type Rule = Box<dyn FnMut(&mut Datagram) -> Fate + Send>;

pub(crate) struct Wire {
    pub(crate) now: Instant,
    pub(crate) random: fastrand::Rng,
    pub(crate) rule: Rule,
    /// Everything sent, as it was sent.
    pub(crate) log: Vec<Datagram>,
    pub(crate) is_logging: bool,
    pub(crate) path: Path,
    /// Off at first, so that a world with connections can come to rest.
    pub(crate) keep_alive: Option<Duration>,
    /// Each group with each address that has ever joined it.
    pub(crate) members: BTreeSet<(IpAddr, IpAddr)>,
    /// If this is set, routes are local and have this window.
    pub(crate) local_window: Option<Window>,
    pub(crate) are_sockets_full: bool,
    /// With the address at which each arrives.
    in_flight: BTreeMap<(Instant, u64), (IpAddr, Datagram, Option<Status>)>,
    pub(crate) bottlenecks: HashMap<IpAddr, Bottleneck>,
    /// Addresses whose packets all pass one bottleneck on their way in.
    pub(crate) shared_bottleneck: Vec<IpAddr>,
    serial: u64,
}

impl Datagram {
    pub fn headers(&self) -> Headers {
        Packet::parse(&self.bytes).unwrap().headers
    }

    pub fn message(&self) -> Option<Message<'_>> {
        let packet = Packet::parse(&self.bytes).unwrap();
        cm::is_management(&packet.headers).then(|| Message::parse(packet.payload).unwrap())
    }

    /// `REQ`, `RTU` and so on for the CM; otherwise the operation, or the kind of NAK.
    pub fn name(&self) -> &'static str {
        use cm::Body;
        use winverbs_roce::wire::{Operation, Syndrome};
        if winverbs_framework::network::PacingMessage::parse(self.bytes.as_slice().into()).is_some()
        {
            return "tally";
        }
        let headers = self.headers();
        match (self.message().map(|message| message.body), headers.opcode.operation) {
            (Some(Body::Request(_)), _) => "REQ",
            (Some(Body::Receipt { .. }), _) => "MRA",
            (Some(Body::Reject(_)), _) => "REJ",
            (Some(Body::Reply(_)), _) => "REP",
            (Some(Body::ReadyToUse), _) => "RTU",
            (Some(Body::DisconnectRequest { .. }), _) => "DREQ",
            (Some(Body::DisconnectReply), _) => "DREP",
            (None, Operation::Send) => "send",
            (None, Operation::Write) => "write",
            (None, Operation::ReadRequest) => "read",
            (None, Operation::ReadResponse) => "response",
            (None, Operation::CongestionNotice) => "CNP",
            (None, Operation::SelectiveAcknowledge) => "SACK",
            (None, _) if headers.aeth.msn >> 8 == u16::from_be_bytes(*b"WV").into() => "greeting",
            (None, _) => match headers.aeth.syndrome {
                Syndrome::Ack => "ACK",
                Syndrome::NotReady { .. } => "RNR",
                Syndrome::Nak(_) => "NAK",
            },
        }
    }

    /// Makes the ICRC right again after a change.
    pub fn reseal(&mut self) {
        icrc::seal(winverbs_embedded::crc32, &self.flow, 0, &mut self.bytes);
    }
}

impl std::fmt::Display for Datagram {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Flow { source, destination, .. }, at) = (self.flow, self.sent_at.since(Instant(0)));
        write!(formatter, "{at:>12.6?} {source} > {destination} {}", self.name())?;
        let Ok(Packet { headers, payload, .. }) = Packet::parse(&self.bytes) else { return Ok(()) };
        let (qp, psn, position) =
            (headers.destination_qp, headers.psn.value(), headers.opcode.position);
        write!(formatter, " qp {qp:#x} psn {psn:#x} {position:?} {} bytes", payload.len())
    }
}

impl Wire {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            now: Instant(0),
            random: fastrand::Rng::with_seed(seed),
            rule: Box::new(|_| Fate::Deliver),
            log: Vec::new(),
            is_logging: true,
            path: Path::default(),
            keep_alive: None,
            members: BTreeSet::new(),
            local_window: None,
            are_sockets_full: false,
            in_flight: BTreeMap::new(),
            bottlenecks: HashMap::new(),
            shared_bottleneck: Vec::new(),
            serial: 0,
        }
    }

    pub(crate) fn send<'a>(
        &mut self,
        (flow, ip): (Flow, IpFields),
        datagrams: impl Iterator<Item = &'a [u8]>,
    ) {
        let send = self.log.len() as u64;
        for bytes in datagrams {
            let mut datagram =
                Datagram { flow, ip, bytes: bytes.to_vec(), send, sent_at: self.now };
            self.log.extend(self.is_logging.then(|| datagram.clone()));
            let fate = (self.rule)(&mut datagram);
            self.carry(datagram, fate);
        }
    }

    pub(crate) fn carry(&mut self, datagram: Datagram, fate: Fate) {
        let destination = datagram.flow.destination;
        if !destination.is_multicast() {
            return self.carry_to(destination, datagram, fate);
        }
        for (_, member) in self.members.clone().iter().filter(|(group, _)| *group == destination) {
            self.carry_to(*member, datagram.clone(), fate);
        }
    }

    fn carry_to(&mut self, mut address: IpAddr, mut datagram: Datagram, fate: Fate) {
        if fate == Fate::Drop {
            return;
        }
        let sharers = &self.shared_bottleneck;
        let entrance = if sharers.contains(&address) { sharers[0] } else { address };
        let (bottleneck, frame) = (
            self.bottlenecks.entry(entrance).or_default(),
            (datagram.bytes.len(), datagram.ip.ecn() != 0),
        );
        let passage = bottleneck.pass(&self.path, self.now, frame, &mut self.random);
        let (Some((mut arrival, is_marked)), mut undelivered) = (passage, None) else { return };
        datagram.ip.traffic_class |= if is_marked { 3 } else { 0 };
        match fate {
            Fate::Deliver | Fate::Drop => {}
            Fate::Duplicate => self.carry_to(address, datagram.clone(), Fate::Deliver),
            Fate::Delay(extra) => arrival = arrival + extra,
            Fate::Corrupt(bit) => {
                let byte = bit / 8 % datagram.bytes.len();
                datagram.bytes[byte] ^= 1 << (bit % 8);
            }
            Fate::Bounce(cause) => (address, undelivered) = (datagram.flow.source, Some(cause)),
        }
        self.serial += 1;
        self.in_flight.insert((arrival, self.serial), (address, datagram, undelivered));
    }

    pub(crate) fn next_arrival(&self) -> Instant {
        self.in_flight.first_key_value().map_or(Instant::NEVER, |((arrival, _), _)| *arrival)
    }

    pub(crate) fn take_arrived(&mut self, at: &[IpAddr]) -> Option<(Datagram, Option<Status>)> {
        let mut arrived = self.in_flight.range(..=(self.now, u64::MAX));
        let (&key, _) = arrived.find(|(_, (address, ..))| at.contains(address))?;
        self.in_flight.remove(&key).map(|(_, datagram, undelivered)| (datagram, undelivered))
    }

    /// What no node has taken was for an address that nobody has.
    pub(crate) fn discard_arrived(&mut self) {
        self.in_flight = self.in_flight.split_off(&(self.now, u64::MAX));
        // A test that keeps the log reads no counts, and may use any number of addresses.
        self.bottlenecks.retain(|_, it| !self.is_logging || it.busy_until > self.now);
    }
}
