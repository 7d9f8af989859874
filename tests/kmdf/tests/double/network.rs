//! The driver on Windows's IP stack, with the test as the other machines.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use winverbs_abi::ring::{SendOpcode, WorkStatus};
use winverbs_abi::*;
use winverbs_framework::network::Flow;
use winverbs_roce::cm::{self, Answering, Body, Message, Offer, Reply, reason};
use winverbs_roce::wire::{self, Batch, icrc};
use winverbs_wdf_double::pool::drivers_allocations;
use winverbs_wdf_double::wsk::{self, Packet, with_wire};

use crate::client::{Side, TRAFFIC_CLASS, connected};
use crate::machine::{ETHERNET, ETHERNET_V6, Machine, eventually};

const AFAR: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 99));
const AFAR_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xDB8, 0, 0, 0, 0, 0, 99));
const WRITE_BYTES: u32 = 64 << 10;

fn flow_of(Packet { from, to, .. }: &Packet) -> Flow {
    Flow {
        source: from.ip(),
        destination: to.ip(),
        source_port: from.port(),
        destination_port: to.port(),
    }
}

/// As Soft-RoCE and cards check it.
fn is_acceptable(packet: &Packet) -> bool {
    let solved = icrc::verify(
        winverbs_kmdf::crc32,
        &flow_of(packet),
        packet.identification,
        &packet.payload,
    );
    solved == Some(packet.identification) && !packet.may_be_fragmented
}

fn next_acceptable() -> Packet {
    let next = || with_wire(|wire| wire.outbound.extract_if(.., |it| is_acceptable(it)).next());
    eventually(next).unwrap()
}

/// Answers the next request as Linux would, with no checksum, or else with the mark of WinVerbs.
fn answer(body: Body<'_>, is_winverbs: bool) {
    let request = next_acceptable();
    let mut mad = Message::parse(wire::Packet::parse(&request.payload).unwrap().payload)
        .unwrap()
        .answer(body)
        .encode();
    if !is_winverbs {
        mad[6..8].fill(0);
    }
    let from = (request.to.ip(), 0xC123).into();
    let packet = Packet {
        from,
        to: request.from,
        has_checksum: is_winverbs,
        payload: vec![0; 280],
        ..request
    };
    receive(packet, &cm::headers(0xFFFF), &mad);
}

/// The packet's payload must have the length of the headers, `data` and the ICRC.
fn receive(mut packet: Packet, headers: &wire::Headers, data: &[u8]) {
    let (flow, mut batch) = (flow_of(&packet), Batch::new(&mut packet.payload, 1));
    assert!(batch.push_bytes(headers, data));
    batch.sizes().seal(winverbs_kmdf::crc32, &flow, &mut packet.payload);
    wsk::receive(&[packet]);
}

fn connected_afar(machine: &Machine, (own, afar): (IpAddr, IpAddr), is_winverbs: bool) -> Side {
    let side = Side::new(machine, own).unwrap();
    let request = side.connect(afar).unwrap();
    answer(
        Body::Reply(Reply { offer: Offer { qp: 17, ..Offer::default() }, data: &[] }),
        is_winverbs,
    );
    request.wait().unwrap();
    side.accept().wait().unwrap();
    assert_eq!(side.query().peer_is_winverbs, u8::from(is_winverbs));
    side
}

fn data_sent(count: usize) -> Vec<Packet> {
    let data = |wire: &mut wsk::Wire| {
        Vec::from_iter(
            wire.outbound.iter().filter(|it| !cm::is_management_packet(&it.payload)).cloned(),
        )
    };
    eventually(|| Some(with_wire(data)).filter(|sent| sent.len() >= count)).unwrap()
}

#[test]
fn any_peer_accepts_what_it_is_sent_and_is_heard_without_a_checksum() {
    for addresses in [(ETHERNET, AFAR), (ETHERNET_V6, AFAR_V6)] {
        let machine = Machine::with_driver();
        let side = connected_afar(&machine, addresses, false);
        side.length.set(WRITE_BYTES);
        side.post_send(SendOpcode::Write, &side).unwrap();
        // Nothing is acknowledged, so the last of these have waited for a timer.
        assert!(data_sent(18).iter().all(is_acceptable), "{addresses:?}");
    }
}

#[test]
fn winverbs_is_sent_segments_on_the_udp_socket() {
    let machine = Machine::with_driver();
    let side = connected_afar(&machine, (ETHERNET, AFAR), true);
    side.post_send(SendOpcode::Write, &side).unwrap();
    assert!(data_sent(16).iter().all(|packet| packet.has_checksum && !packet.may_be_fragmented));
}

#[test]
fn the_traffic_class_reaches_the_wire_by_either_socket_and_sends_go_on_if_windows_refuses_it() {
    for (addresses, is_winverbs, sets_only_ecn) in [
        ((ETHERNET, AFAR), false, true),
        ((ETHERNET, AFAR), true, false),
        ((ETHERNET_V6, AFAR_V6), true, false),
        ((ETHERNET, AFAR), true, true),
    ] {
        let machine = Machine::with_driver();
        with_wire(|wire| wire.sets_only_ecn = sets_only_ecn);
        let side = connected_afar(&machine, addresses, is_winverbs);
        side.post_send(SendOpcode::Write, &side).unwrap();
        let wanted = if is_winverbs && sets_only_ecn { 0 } else { TRAFFIC_CLASS };
        assert!(
            data_sent(2).iter().all(|packet| packet.ip.traffic_class == wanted),
            "{addresses:?}"
        );
    }
}

#[test]
fn a_marked_packet_is_answered_with_a_congestion_notice() {
    const CONGESTION_NOTICE: u8 = 0x81;
    for addresses in [(ETHERNET, AFAR), (ETHERNET_V6, AFAR_V6)] {
        let machine = Machine::with_driver();
        let side = connected_afar(&machine, addresses, true);
        let opcode = wire::Opcode::reliable(wire::Operation::Write, wire::Position::Only);
        let expected = winverbs_roce::Psn::new(side.query().qp.receive_psn);
        let headers = wire::Headers::new(opcode, 0xFFFF, side.number, expected);
        let packet = Packet {
            from: (addresses.1, 0xC123).into(),
            to: (addresses.0, 4791).into(),
            identification: 0,
            ip: IpFields::new(3, 60, 0),
            may_be_fragmented: false,
            has_checksum: true,
            payload: vec![0; 32],
        };
        receive(packet, &headers, &[]);
        assert!(data_sent(2).iter().any(|packet| packet.payload[0] == CONGESTION_NOTICE));
    }
}

#[test]
fn without_raw_sockets_the_endpoint_says_so_until_winverbs_answers() {
    let machine = Machine::with_driver();
    with_wire(|wire| wire.forbids_raw_sockets = true);
    let side = Side::new(&machine, ETHERNET_V6).unwrap();
    let request = side.connect(AFAR_V6).unwrap();
    eventually(|| (side.query().lacks_raw_socket == 1).then_some(())).unwrap();
    answer(Body::reject(Answering::Request, reason::CONSUMER), true);
    assert_eq!(
        (request.wait(), side.query().lacks_raw_socket),
        (Err(Status::CONNECTION_REFUSED), 0)
    );
}

#[test]
fn a_connect_to_a_closed_port_fails_without_a_timeout() {
    for (own, afar) in [(ETHERNET, AFAR), (ETHERNET_V6, AFAR_V6)] {
        let machine = Machine::with_driver();
        with_wire(|wire| wire.closed.push(afar));
        let side = Side::new(&machine, own).unwrap();
        assert_eq!(side.connect(afar).unwrap().wait(), Err(Status::PORT_UNREACHABLE));
    }
}

fn write(client: &Side, server: &Side, count: usize) {
    // With more in flight a backlog forms, and that is copied.
    const DEPTH: usize = 2;
    client.length.set(WRITE_BYTES);
    for index in 0..count + DEPTH {
        if index >= DEPTH {
            assert_eq!(client.next().unwrap().status, WorkStatus::Success as u32);
        }
        if index < count {
            client.post_send(SendOpcode::Write, server).unwrap();
        }
    }
    assert!(client.contents()[..WRITE_BYTES as usize] == server.contents()[..WRITE_BYTES as usize]);
}

#[test]
fn a_stream_of_writes_allocates_nothing_and_leaves_in_batches() {
    const WRITES: usize = 500;
    const ACKNOWLEDGE: u8 = 0x11;
    static ACKS: AtomicUsize = AtomicUsize::new(0);
    for (address, lacks_offloads) in [(ETHERNET, false), (ETHERNET_V6, false), (ETHERNET, true)] {
        let machine = Machine::with_driver();
        with_wire(|wire| {
            (wire.sends_at_once, wire.lacks_offloads) = (true, lacks_offloads);
            wire.filter = Some(Box::new(|_, packet| {
                ACKS.fetch_add(usize::from(packet[0] == ACKNOWLEDGE), SeqCst);
                true
            }));
        });
        let (client, server) = connected(&machine, address).unwrap();
        client.fill(1);
        // Each ACK is a send of the other end's.
        let counts = || {
            with_wire(|wire| {
                let acks = ACKS.load(SeqCst);
                let (sends, packets) =
                    (wire.send_calls.wrapping_sub(acks), wire.packets_sent.wrapping_sub(acks));
                [drivers_allocations(), sends, packets, wsk::lists_not_kept()]
            })
        };
        let measure = |_| {
            let before = counts();
            write(&client, &server, WRITES);
            std::array::from_fn(|index| counts()[index].wrapping_sub(before[index]))
        };
        // The pools of buffers grow until they have one for each thread that sends.
        let steady = (0..6).map(measure).find(|[allocations, ..]: &[usize; 4]| *allocations == 0);
        let [_, sends, packets, copied] = steady.expect("every round has allocated");
        println!("{packets} packets in {sends} sends; {copied} lists were copied");
        assert!(packets >= WRITES * 64 && sends * 16 <= packets && copied * 10 <= sends);
    }
}

#[test]
fn trains_that_come_unannounced_are_split_and_coalescing_stops() {
    for address in [ETHERNET, ETHERNET_V6] {
        let machine = Machine::with_driver();
        let (client, server) = connected(&machine, address).unwrap();
        assert!(wsk::is_any_socket_coalescing());
        with_wire(|wire| wire.hides_coalescing = true);
        client.fill(2);
        write(&client, &server, 4);
        let counters = server.handle.list(CounterList::default()).unwrap();
        assert_eq!(
            [Counter::BadIcrc, Counter::Malformed].map(|it| counters[it as usize].value),
            [0; 2]
        );
        eventually(|| (!wsk::is_any_socket_coalescing()).then_some(())).unwrap();
    }
}

#[test]
fn a_system_that_refuses_to_segment_after_all_gets_lists() {
    let machine = Machine::with_driver();
    let (client, server) = connected(&machine, ETHERNET).unwrap();
    with_wire(|wire| wire.lacks_offloads = true);
    client.fill(3);
    write(&client, &server, 2);
}

#[test]
fn peers_on_several_engines_keep_their_data_apart() {
    let addresses = [1, 2, 3].map(|host| IpAddr::from([192, 0, 2, host]));
    let mut machine = Machine::empty();
    crate::machine::set_ethernet(&addresses);
    machine.boot(winverbs_kmdf::driver_entry).unwrap();
    let pairs = addresses.map(|address| connected(&machine, address).unwrap());
    std::thread::scope(|scope| {
        for (seed, (client, server)) in (1..).zip(pairs) {
            client.fill(seed);
            scope.spawn(move || write(&client, &server, 100));
        }
    });
}
