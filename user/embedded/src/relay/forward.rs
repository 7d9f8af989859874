//! Gets what arrives on an outside address to the instance that it is for.
//!
//! The packet alone says which that is, so a new holder of the address has nothing to learn first.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use winverbs_abi::{IpFields, Status};
use winverbs_framework::network::instance;
use winverbs_framework::network::{Arrival, Flow, MAX_BATCH_BYTES, Service};
use winverbs_roce::UDP_PORT;
use winverbs_roce::cm::{self, Body, LookupBody, LookupMessage, Message};
use winverbs_roce::wire::Headers;

use super::relayed::{self, Kind, RelayKeys, Relayed};
use crate::link::capture::Direction;

use crate::link::udp::UdpLink;
use crate::rendezvous::addresses;
use crate::rendezvous::claims::Claims;

const REQUESTS_KEPT: usize = 1024;
/// Enough for a relayed CM message.
const QUOTED_BYTES: usize = 512;

#[derive(Default)]
pub(crate) struct Relay {
    /// The latest, since duplicates and withdrawals must follow a request whose listener has closed.
    requests: VecDeque<Request>,
    datagram: Vec<u8>,
}

struct Request {
    sender: (IpAddr, u32),
    service: Service,
    taken_by: Option<IpAddr>,
}

/// Whom a packet names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addressee {
    QueuePair {
        slot: u16,
    },
    Connection {
        slot: u16,
    },
    Service {
        space: u8,
        port: u16,
        sender: u32,
    },
    /// The one that has this sender's request.
    Taker {
        sender: u32,
    },
}

/// `None` if it names nobody, and is for this instance's driver to count or refuse.
#[inline]
pub(crate) fn addressee(packet: &[u8]) -> Option<Addressee> {
    let (headers, _, rest) = Headers::parse(packet).ok()?;
    if headers.destination_qp != cm::GSI_QP {
        return Some(Addressee::QueuePair { slot: instance::of_qp(headers.destination_qp) });
    }
    let mad: &cm::Mad = rest.first_chunk()?;
    let service = |(space, port), sender| Addressee::Service { space, port, sender };
    let connection =
        |identifier: u32| Addressee::Connection { slot: instance::of_connection(identifier) };
    if let Ok(lookup) = LookupMessage::parse(mad) {
        return Some(match lookup.body {
            LookupBody::Question(_) => service(lookup.service?, lookup.asker),
            LookupBody::Answer(_) => connection(lookup.asker),
        });
    }
    Some(match Message::parse(mad).ok()? {
        Message { body: Body::Request(request), sender, .. } => service(request.service?, sender),
        Message { recipient: 0, sender, .. } => Addressee::Taker { sender },
        Message { recipient, .. } => connection(recipient),
    })
}

pub(crate) type Deliver<'a> = &'a mut dyn FnMut(Arrival<'_>);

/// Whether a packet is one that goes to a claim.
pub(crate) fn is_request(packet: &[u8]) -> bool {
    matches!(addressee(packet), Some(Addressee::Service { .. } | Addressee::Taker { .. }))
}

/// What a relay works with.
#[derive(Clone, Copy)]
pub(crate) struct Relaying<'a> {
    pub(crate) link: &'a UdpLink,
    pub(crate) claims: &'a Claims,
    pub(crate) keys: &'a RelayKeys,
}

impl Relay {
    /// Delivers what a socket bound to `socket` has received, or passes it on.
    #[inline]
    pub(crate) fn sort(
        &mut self,
        with: Relaying<'_>,
        socket: SocketAddr,
        arrival: Arrival<'_>,
        deliver: Deliver<'_>,
    ) {
        let (flow, ip, bytes, segment_bytes) = match arrival {
            Arrival::Datagrams { flow, ip, bytes, segment_bytes } => {
                (flow, ip, bytes, segment_bytes.max(1))
            }
            Arrival::Undelivered { flow, bytes, cause } => {
                return self.take_back(with, flow, bytes, cause, deliver);
            }
            other => return deliver(other),
        };
        let packets = Relayed { kind: Kind::Packets, flow, ip, bytes, segment_bytes };
        let is_local = flow.source.is_loopback() && flow.destination.is_loopback();
        if flow.destination_port != UDP_PORT {
            // The socket is one that only sends.
        } else if flow.destination.is_multicast() {
            keep(with.link, packets, deliver);
        } else if socket.ip().is_unspecified() {
            if is_local && !bytes.is_empty() {
                self.bounce(with, packets);
            }
        } else if !flow.destination.is_loopback() {
            self.distribute(with, packets, deliver);
        } else if is_local && relayed::is_relayed(bytes) {
            // Windows may coalesce datagrams that were sent one by one.
            for bytes in bytes.chunks(segment_bytes) {
                self.unwrap(with, Relayed { bytes, ..packets }, deliver);
            }
        } else {
            keep(with.link, packets, deliver);
        }
    }

    /// Splits a batch into runs with one addressee.
    fn distribute(&mut self, with: Relaying<'_>, batch: Relayed<'_>, deliver: Deliver<'_>) {
        let mut rest = batch.bytes;
        while let Some(first) = rest.chunks(batch.segment_bytes).next() {
            let named = addressee(first);
            let (kind, most) = match named {
                Some(Addressee::QueuePair { slot }) if slot == with.link.instance => {
                    (Kind::Packets, usize::MAX)
                }
                Some(Addressee::QueuePair { .. }) => {
                    (Kind::Packets, (MAX_BATCH_BYTES - relayed::HEADER_BYTES) / batch.segment_bytes)
                }
                _ => (Kind::Message, 1),
            };
            let alike = rest.chunks(batch.segment_bytes).take_while(|one| addressee(one) == named);
            let bytes;
            (bytes, rest) = rest.split_at(alike.take(most.max(1)).map(<[u8]>::len).sum());
            let run = Relayed { kind, bytes, ..batch };
            match named.and_then(|named| self.locate(with, &batch.flow, named)) {
                Some(place) if place != addresses::slot(with.link.instance) => {
                    self.send(with, place, run)
                }
                _ => keep(with.link, run, deliver),
            }
        }
    }

    fn locate(&mut self, with: Relaying<'_>, flow: &Flow, named: Addressee) -> Option<IpAddr> {
        let (service, sender) = match named {
            Addressee::QueuePair { slot } | Addressee::Connection { slot } => {
                return addresses::SLOTS
                    .iter()
                    .any(|slots| slots.contains(&slot))
                    .then(|| addresses::slot(slot));
            }
            Addressee::Taker { sender } => {
                let request = self.request((flow.source, sender))?;
                return request.taken_by.or_else(|| with.claims.find(request.service));
            }
            Addressee::Service { space, port, sender } => {
                (Service { space, address: flow.destination, port }, (flow.source, sender))
            }
        };
        if let Some(known) = self.request(sender).filter(|known| known.service == service) {
            return known.taken_by.or_else(|| with.claims.find(service));
        }
        let taken_by = with.claims.is_ours(service).then(|| addresses::slot(with.link.instance));
        self.requests.truncate(REQUESTS_KEPT - 1);
        self.requests.push_front(Request { sender, service, taken_by });
        taken_by.or_else(|| with.claims.find(service))
    }

    fn request(&mut self, sender: (IpAddr, u32)) -> Option<&mut Request> {
        self.requests.iter_mut().find(|request| request.sender == sender)
    }

    /// `outer` is one datagram from another instance.
    fn unwrap(&mut self, with: Relaying<'_>, outer: Relayed<'_>, deliver: Deliver<'_>) {
        let (Some(relayed), from) = (Relayed::parse(outer.bytes), outer.flow.source) else {
            return;
        };
        match (
            relayed.kind,
            with.keys.check(outer.bytes, outer.flow.destination),
            addressee(relayed.bytes),
        ) {
            (Kind::Bounced, ..) => {
                self.take_back(with, relayed.flow, relayed.bytes, Status::PORT_UNREACHABLE, deliver)
            }
            (Kind::Message, None, _) => self.bounce(with, outer),
            (_, None | Some(false), _) => {}
            (Kind::Taken, _, Some(Addressee::Service { sender, .. })) => {
                if let Some(request) = self.request((relayed.flow.source, sender)) {
                    request.taken_by = Some(from);
                }
            }
            (Kind::Taken, ..) => {}
            (_, _, named) => {
                if let Some(Addressee::Service { .. }) = named {
                    self.send(with, from, Relayed { kind: Kind::Taken, ..relayed });
                }
                keep(with.link, relayed, deliver);
            }
        }
    }

    /// Tells its sender, as an ICMP error would, that a datagram has found nobody.
    fn bounce(&mut self, with: Relaying<'_>, datagram: Relayed<'_>) {
        let bytes = &datagram.bytes[..datagram.bytes.len().min(QUOTED_BYTES)];
        self.send(with, datagram.flow.source, Relayed { kind: Kind::Bounced, bytes, ..datagram });
    }

    /// A relayed message that finds its port unclaimed goes on to the wildcard. If it finds nobody
    /// at all, this instance's driver answers it as any would that does not know it.
    fn take_back(
        &mut self,
        with: Relaying<'_>,
        flow: Flow,
        bytes: &[u8],
        cause: Status,
        deliver: Deliver<'_>,
    ) {
        let relayed = Relayed::parse(bytes).filter(|_| flow.destination.is_loopback());
        let Some(message) = relayed.filter(|relayed| relayed.kind == Kind::Message) else {
            return deliver(Arrival::Undelivered { flow, bytes, cause });
        };
        if with.keys.check(bytes, flow.destination) != Some(true) {
            return;
        }
        let service = match addressee(message.bytes) {
            Some(Addressee::Service { space, port, .. }) => {
                Some(Service { space, address: message.flow.destination, port })
            }
            Some(Addressee::Taker { sender }) => {
                self.request((message.flow.source, sender)).map(|request| request.service)
            }
            _ => None,
        };
        match service.filter(|service| addresses::claim_address(*service) == flow.destination) {
            Some(service) if addresses::wildcard_address(service) != flow.destination => {
                self.send(with, addresses::wildcard_address(service), message);
            }
            _ => keep(with.link, message, deliver),
        }
    }

    /// What the system refuses is lost, as it may be on any network.
    fn send(&mut self, with: Relaying<'_>, to: IpAddr, relayed: Relayed<'_>) {
        relayed.emit(&mut self.datagram, with.keys.tag(&relayed, to).unwrap_or(0));
        let to = ((to, UDP_PORT).into(), IpFields::DEFAULT);
        let _ = with.link.slot.send(to, &self.datagram, self.datagram.len());
    }
}

/// Gives packets to this instance's driver.
#[inline]
fn keep(link: &UdpLink, packets: Relayed<'_>, deliver: Deliver<'_>) {
    let Relayed { flow, ip, bytes, segment_bytes, .. } = packets;
    // What an instance sends to itself is in the capture already.
    if let Some(capture) = &link.capture
        && flow.source != addresses::slot(link.instance)
    {
        capture.record(Direction::Received, (&flow, ip), bytes, segment_bytes);
    }
    deliver(Arrival::Datagrams { flow, ip, bytes, segment_bytes });
}

#[cfg(test)]
mod tests {
    use winverbs_roce::cm::{Answer, Answering};
    use winverbs_roce::wire::Batch;

    use super::*;

    fn named_by(mad: &cm::Mad) -> Option<Addressee> {
        let mut packet = [0; 280];
        assert!(Batch::new(&mut packet, 1).push_bytes(&cm::headers(0xFFFF), mad));
        for cut in 0..276 {
            assert_eq!(addressee(&packet[..cut]), None);
        }
        addressee(&packet)
    }

    #[test]
    fn each_kind_of_message_names_its_process() {
        let (sender, ours, transaction) = (0x1122_3344, 0x5500_0001, 9);
        let body = Body::reject(Answering::Other, 4);
        let message = |recipient| Message { transaction, sender, recipient, body }.encode();
        assert_eq!(named_by(&message(ours)), Some(Addressee::Connection { slot: 0x55 }));
        assert_eq!(named_by(&message(0)), Some(Addressee::Taker { sender }));

        let (address, service) = (IpAddr::from([10, 0, 0, 1]), Some((0x11, 7174)));
        let lookup = |asker, body| LookupMessage { transaction, asker, service, body }.encode();
        let question = cm::Question {
            source: address,
            source_port: 1,
            destination: address,
            pkey: 0xFFFF,
            data: [0; _],
        };
        let wanted = Addressee::Service { space: 0x11, port: 7174, sender };
        assert_eq!(named_by(&lookup(sender, LookupBody::Question(question))), Some(wanted));
        let answer = LookupBody::Answer(Answer::refusal(Answer::REJECTED, &[]));
        assert_eq!(named_by(&lookup(ours, answer)), Some(Addressee::Connection { slot: 0x55 }));
    }
}
