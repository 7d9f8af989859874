//! Networks side by side, as those of several processes are.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use winverbs_abi::Status;
use winverbs_framework::network::{Arrival, Flow, Network as _, Recipient, Service};
use winverbs_roce::UDP_PORT;

use super::network::Network;
use super::passive;
use super::settings::Settings;
use crate::relay::relayed::{Kind, Relayed};
use crate::relay::{Relay, Relaying};
use crate::rendezvous::addresses::udp_flow;
use crate::sys;

fn network() -> Network {
    Network::new(getrandom::u64().unwrap(), &Settings::default()).unwrap()
}

fn loopback() -> (u32, IpAddr) {
    let all = sys::interfaces().unwrap();
    (all.iter().find(|one| one.is_loopback).unwrap().index, Ipv4Addr::LOCALHOST.into())
}

fn relaying(network: &Network) -> Relaying<'_> {
    Relaying {
        link: &network.sources.udp,
        claims: &network.sources.claims,
        keys: &network.sources.keys,
    }
}

/// The next datagram, or the cause for which one was not delivered.
fn next(network: &Network) -> (Flow, Result<Vec<u8>, Status>) {
    let (start, mut all) = (Instant::now(), Vec::new());
    while all.is_empty() {
        assert!(start.elapsed() < Duration::from_secs(60), "nothing arrives");
        network.wait(true, Some(Duration::from_millis(100)));
        network.receive(&passive(), 0, &mut |arrival| match arrival {
            // Under Wine these probe for a closed port.
            Arrival::Datagrams { bytes: [], .. } => {}
            Arrival::Datagrams { flow, bytes, .. } => all.push((flow, Ok(bytes.to_vec()))),
            Arrival::Undelivered { flow, cause, .. } => all.push((flow, Err(cause))),
            Arrival::Shared { flow, batch, .. } => {
                let mut bytes = vec![0; batch.length()];
                batch.copy_out(0, &mut bytes).unwrap();
                all.push((*flow, Ok(bytes)));
            }
            Arrival::Receipt { .. } | Arrival::Departed { .. } => panic!("there is no such peer"),
        });
    }
    assert_eq!(all.len(), 1, "{all:?}");
    all.remove(0)
}

#[test]
fn a_group_reaches_each_member_once_and_a_closed_port_is_still_reported() {
    let ((interface, address), irql) = (loopback(), &passive());
    let [_, b, c, d] = getrandom::u32().unwrap().to_ne_bytes();
    let (group, networks) = (IpAddr::from([239, b, c, d]), [network(), network()]);
    let join = |network: &Network| network.join(irql, interface, address, group).unwrap();
    let _members = [&networks[0], &networks[0], &networks[1]].map(join);
    let route = networks[0].route(irql, interface, address, group, Recipient::Instance(0)).unwrap();
    assert!(!route.is_local && route.flow.source_port != UDP_PORT);
    for message in [b"first", b"again"] {
        networks[0].send(irql, (&route, <_>::default()), message, message.len()).unwrap();
        for network in &networks {
            assert_eq!(next(network), (route.flow, Ok(message.to_vec())));
        }
    }

    let nobody = Recipient::Claimant(Service { space: 6, address, port: 1 });
    let route = networks[1].route(irql, interface, address, address, nobody).unwrap();
    networks[1].send(irql, (&route, <_>::default()), b"anyone?", 7).unwrap();
    assert_eq!(next(&networks[1]), (route.flow, Err(Status::PORT_UNREACHABLE)));
}

/// A member of a group has such a socket on Windows.
#[test]
fn what_a_wildcard_socket_takes_from_a_closed_port_is_reported_to_its_sender() {
    let (sender, member) = (network(), network());
    let flow = udp_flow(sender.sources.udp.instance, 255);
    let stray =
        Arrival::Datagrams { flow, ip: <_>::default(), bytes: b"anyone?", segment_bytes: 7 };
    let everywhere = (Ipv4Addr::UNSPECIFIED, UDP_PORT).into();
    Relay::default().sort(relaying(&member), everywhere, stray, &mut |_| panic!("it is not ours"));
    assert_eq!(next(&sender), (flow, Err(Status::PORT_UNREACHABLE)));
}

#[test]
fn a_datagram_from_an_instances_address_counts_only_from_its_socket() {
    let (sender, receiver) = (network(), network());
    let flow = udp_flow(sender.sources.udp.instance, receiver.sources.udp.instance);
    let to = (flow.destination, UDP_PORT).into();
    let forger = sys::Udp::bind((flow.source, 0).into(), sys::Sharing::Exclusive).unwrap();
    forger.send((to, <_>::default()), b"forged", 6).unwrap();
    sender.sources.udp.slot.send((to, <_>::default()), b"real", 4).unwrap();
    assert_eq!(next(&receiver), (flow, Ok(b"real".to_vec())));
}

#[test]
fn a_relayed_datagram_counts_only_from_this_machine_and_with_its_tag() {
    let (network, mut datagram) = (network(), Vec::new());
    let local = udp_flow(1, network.sources.udp.instance);
    let remote =
        Flow { source: [192, 0, 2, 1].into(), destination: [192, 0, 2, 2].into(), ..local };
    let inner = Flow { source: [192, 0, 2, 9].into(), ..remote };
    let relayed = Relayed {
        kind: Kind::Packets,
        flow: inner,
        ip: <_>::default(),
        bytes: b"inside",
        segment_bytes: 6,
    };
    network.sources.keys.set(inner.destination, Some([7; 16]));
    let tag = |recipient| network.sources.keys.tag(&relayed, recipient).unwrap();
    let (right, anothers) = (tag(local.destination), tag(local.source));
    for (flow, tag, expected) in
        [(local, right, Some(inner)), (local, anothers, None), (remote, right, Some(remote))]
    {
        relayed.emit(&mut datagram, tag);
        let (socket, mut seen) = ((flow.destination, UDP_PORT).into(), Vec::new());
        let arrival = Arrival::Datagrams {
            flow,
            ip: <_>::default(),
            bytes: &datagram,
            segment_bytes: datagram.len(),
        };
        Relay::default().sort(relaying(&network), socket, arrival, &mut |arrival| match arrival {
            Arrival::Datagrams { flow, .. } => seen.push(flow),
            _ => panic!("only datagrams came"),
        });
        assert_eq!(seen, expected.as_slice());
    }
}

#[test]
fn a_poller_that_takes_the_datagram_meant_to_wake_a_sleeper_wakes_it_instead() {
    const HANG: Duration = Duration::from_secs(60);
    let settings = Settings { shares_memory: true, ..Settings::default() };
    let network = &Network::new(getrandom::u64().unwrap(), &settings).unwrap();
    let route = network.local_route(0, Recipient::Instance(network.sources.udp.instance)).unwrap();
    assert!(route.flow.is_in_memory());
    let is_stopping = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| network.serve_control(&is_stopping, &Vec::new));
        network.send(&passive(), (&route, <_>::default()), b"first", 5).unwrap();
        let first = next(network).1;
        is_stopping.store(true, Relaxed);
        network.interrupt();
        assert_eq!(first, Ok(b"first".to_vec()));
    });
    // The sleeper is about to enter its wait, with no interruption left over.
    network.wait(true, Some(Duration::ZERO));
    while network.receive(&passive(), 0, &mut |_| {}) {}
    assert!(network.sources.events.begin_sleep());

    network.send(&passive(), (&route, <_>::default()), b"again", 5).unwrap();
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(50) {
        network.sources.events.mark_unread();
        network.receive(&passive(), 0, &mut |_| {});
    }
    network.sources.poller.wait(Some(&network.sources.udp.slot), Some(HANG));
    assert!(start.elapsed() < HANG, "nothing wakes it, and so it never asks to be woken again");
}
