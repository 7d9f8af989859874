//! Datagrams, unreliable connections, multicast, windows, resizing and a queue pair's events.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use winverbs::{
    Access, AddressPath, Completion, Counter, ErrorKind, MULTICAST_QP, Memory, QpChange, QpConfig,
    QpEvents, QpKind, QpState, ReceiveWork, RemoteMemory, RoutingHeader, SendWork, WindowKind,
    WorkStatus,
};
use winverbs_scenarios::datagrams::{Port, QKEY};
use winverbs_scenarios::{NO_COUNTERS, Pair, WAIT, kind_of, pattern, skip_on_devices, skips};

const LOCALHOST: [u8; 4] = [127, 0, 0, 1];

fn inline(data: &[u8]) -> SendWork<'_> {
    SendWork::send(Memory::inline(data))
}

#[test]
fn an_ipv4_datagram_has_its_header_in_a_dirty_buffer_and_can_be_answered() {
    let (client, server) = (Port::new(), Port::new());
    server.post_receives(1, 100);
    client.post_receives(1, 100);
    // The work keeps the address handle alive.
    let work = inline(b"hello").to(&client.address(LOCALHOST), server.qp.number(), QKEY);
    client.qp.post_send(work.immediate(7)).unwrap();

    let mut received = server.next_receive();
    let bytes = received.take_buffer().unwrap();
    assert_eq!((received.has_routing_header(), received.immediate()), (true, Some(7)));
    assert_eq!(
        (&bytes[..21], &bytes[40..]),
        (&[&[0; 20][..], &[0x45]].concat()[..], &b"hello"[..])
    );
    let words = bytes[20..40].chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]));
    let header = RoutingHeader::parse(&bytes).unwrap();
    if !skips("Soft-RoCE sends to itself from its own address, and with no checksum") {
        assert_eq!(words.sum::<u32>() % 0xFFFF, 0, "the header's checksum is wrong");
        assert_eq!([header.source(), header.destination()], [IpAddr::from(LOCALHOST); 2]);
    }

    let pd = server.qp.pd();
    let back = pd.create_address_handle(&pd.device().reply_path(1, &header).unwrap()).unwrap();
    server.qp.post_send(inline(b"again").to(&back, received.peer_qp(), QKEY)).unwrap();
    assert_eq!(client.next_receive().take_buffer().unwrap()[40..], *b"again");
}

#[test]
fn bursts_of_datagrams_between_processes_lose_nothing() {
    const SENDERS: u64 = 4;
    const EACH: u64 = 250;
    let mut command = Command::new(env!("CARGO_BIN_EXE_datagram-peer"));
    let (mut peer, mut line) = (command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
    BufReader::new(peer.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let peer_qp = line.trim().parse().unwrap();

    let ports: Vec<_> = (0..SENDERS).map(|_| Port::new()).collect();
    for port in &ports {
        port.post_receives(EACH as usize, 48);
        let (address, buffers) =
            (port.address(LOCALHOST), port.qp.pd().create_buffers(EACH as usize, port.mtu()));
        let works = (0_u64..).zip(buffers.unwrap()).map(|(index, mut buffer)| {
            buffer[..8].copy_from_slice(&index.to_le_bytes());
            SendWork::send(buffer).to(&address, peer_qp, QKEY)
        });
        port.qp.post_sends(works).unwrap();
    }
    for port in &ports {
        for index in 0..EACH {
            assert_eq!(port.next_receive().take_buffer().unwrap()[40..], index.to_le_bytes());
        }
    }
    ports[0].qp.post_send(inline(&[]).to(&ports[0].address(LOCALHOST), peer_qp, QKEY)).unwrap();
    assert!(peer.wait().unwrap().success());
}

#[test]
fn an_unreliable_connection_carries_far_more_than_a_socket_holds() {
    let bytes = winverbs::Provider::open().unwrap().limits().message_bytes.min(24 << 20);
    let [client, server] = [(); 2].map(|()| Port::of_kind(QpKind::Unreliable));
    client.connect(server.qp.number());
    server.connect(client.qp.number());
    server.post_receives(1, bytes);
    let mut buffer = client.qp.pd().create_buffer(bytes).unwrap();
    buffer.fill_from(&pattern(bytes)).unwrap();
    client.qp.post_send(SendWork::send(buffer)).unwrap();
    assert!(*server.next_receive().take_buffer().unwrap() == pattern(bytes));
    skip_on_devices!(NO_COUNTERS);
    assert_eq!(server.qp.counters().unwrap().get(Counter::PacketsReceived), bytes as u64 / 4096);
}

#[test]
fn a_group_reaches_its_members_until_they_leave() {
    // Other runs on this machine have groups of their own.
    let [.., high, low] = std::process::id().to_be_bytes();
    let group = IpAddr::from([239, 77, high, low]);
    let [sender, staying, leaving] = [(); 3].map(|()| Port::new());
    staying.qp.attach_multicast(group).unwrap();
    let membership = leaving.qp.multicast_membership(group).unwrap();
    let address = sender.address(group);
    let round = |text: &[u8], members: &[&Port]| {
        [&staying, &leaving].iter().for_each(|port| port.post_receives(1, 50));
        sender.qp.post_send(inline(text).to(&address, MULTICAST_QP, QKEY)).unwrap();
        for member in members {
            let bytes = member.next_receive().take_buffer().unwrap();
            assert_eq!(
                (RoutingHeader::parse(&bytes).unwrap().destination(), &bytes[40..]),
                (group, text)
            );
        }
    };
    round(b"both", &[&staying, &leaving]);
    drop(membership);
    round(b"one", &[&staying]);
    let mut room = <[Completion; 2]>::default();
    assert_eq!(leaving.cq.poll(&mut room).unwrap(), 0);
    assert!(
        skips(NO_COUNTERS) || leaving.qp.counters().unwrap().get(Counter::PacketsReceived) == 1
    );
    assert_eq!(kind_of(leaving.qp.detach_multicast(group)), ErrorKind::NotFound);
}

#[test]
fn work_that_does_not_suit_its_queue_pair_is_refused_with_the_reason() {
    let (port, other, pair) = (Port::new(), Port::new(), Pair::new());
    let (own, foreign) = (port.address(LOCALHOST), other.address(LOCALHOST));
    let write = || SendWork::write(Memory::default(), RemoteMemory::default());
    let cases = [
        (&port.qp, inline(&[]), "needs an address handle"),
        (&port.qp, write().to(&own, 2, 0), "of this kind"),
        (&port.qp, inline(&[]).to(&foreign, 2, 0), "another protection domain"),
        (&port.qp, inline(&[]).to(&own, 1 << 24, 0), "24 bits"),
        (&pair.client.qp, inline(&[]).to(&own, 2, 0), "only a datagram"),
        (&pair.client.qp, write().invalidating(1), "only a send"),
    ];
    for (qp, work, reason) in cases {
        let refusal = qp.post_send(work).unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
    let outside = AddressPath::new(own.path().gid_index, [192, 0, 2, 1].into());
    assert_eq!(kind_of(port.qp.pd().create_address_handle(&outside)), ErrorKind::Unreachable);
    let unready = Port::of_kind(QpKind::Datagram).qp.modify(&QpChange::to(QpState::Init).port(1));
    assert!(unready.unwrap_err().to_string().ends_with("pkey_index, qkey"));
}

#[test]
fn a_window_is_lent_written_and_returned_and_its_late_use_is_an_event() {
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(100, Access::LOCAL_WRITE | Access::WINDOW_BIND).unwrap();
    let window = server.pd.create_window(WindowKind::Two).unwrap();
    let (bind, remote) = window.bind(region.slice(10, 4).unwrap(), Access::REMOTE_WRITE);
    server.qp.post_send(bind).unwrap();
    server.next().result().unwrap();
    let can_ask = !skips("a device does not tell what a window is bound to");
    let binding = || window.query().unwrap().map(|bound| (bound.remote, bound.length));
    assert!(!can_ask || binding() == Some((remote, 4)));

    server.post_receive(8);
    let write = || SendWork::write(Memory::inline(b"data"), remote).unsignalled();
    client.qp.post_sends([write(), inline(&[]).invalidating(remote.key).unsignalled()]).unwrap();
    assert_eq!(server.next().invalidated_key(), Some(remote.key));
    assert!(!can_ask || binding().is_none());
    let mut written = [9; 6];
    region.read(9, &mut written).unwrap();
    assert_eq!(&written, b"\0data\0");

    client.qp.post_send(write()).unwrap();
    assert_eq!(client.next().status(), WorkStatus::RemoteAccess);
    skip_on_devices!("Soft-RoCE raises no event for a refused access");
    assert_eq!(server.qp.next_events(WAIT).unwrap(), QpEvents::ACCESS_ERROR);
    assert_eq!(kind_of(server.qp.next_events(Duration::ZERO)), ErrorKind::TimedOut);
    assert!(server.pd.device().counters(1).unwrap().get(Counter::NaksSent) >= 1);
}

#[test]
fn a_completion_queue_is_resized_under_traffic_and_keeps_its_order() {
    const COUNT: u64 = 3000;
    let Pair { client, .. } = &Pair::with(8, |config| config);
    let write = |id| SendWork::write(Memory::default(), RemoteMemory::default()).id(id);
    std::thread::scope(|scope| {
        let poller = scope.spawn(|| {
            client.qp.post_sends((0..8).map(write)).unwrap();
            for id in 0..COUNT {
                assert_eq!(client.next().id(), id);
                client.qp.post_send(write(id + 8)).unwrap();
            }
        });
        for depth in [64, 8, 16].into_iter().cycle().take_while(|_| !poller.is_finished()) {
            client.cq.resize(depth).unwrap();
            assert_eq!(client.cq.depth(), depth);
            std::thread::sleep(Duration::from_micros(200));
        }
    });
    client.qp.modify(&QpChange::to(QpState::Error)).unwrap();
    assert_eq!(kind_of(client.cq.resize(4)), ErrorKind::InvalidInput);
    let mut rest: [Completion; 9] = Default::default();
    assert_eq!(client.cq.poll(&mut rest).unwrap(), 8);
}

#[test]
fn a_shared_queue_is_resized_with_receives_posted_and_tells_of_the_last() {
    let sender = Port::new();
    let (pd, cq) = (sender.qp.pd(), &sender.cq);
    let srq = pd.create_srq(4, 1).unwrap();
    let qp = pd.create_qp(&QpConfig::new(cq).kind(QpKind::Datagram).shared_receives(&srq)).unwrap();
    qp.modify(&QpChange::to(QpState::Init).port(1).pkey_index(0).qkey(0)).unwrap();
    qp.modify(&QpChange::to(QpState::ReadyToReceive)).unwrap();
    qp.modify(&QpChange::same_state().qkey(QKEY)).unwrap_err();
    let post = |ids: std::ops::Range<u64>| {
        for id in ids {
            srq.post_receive(ReceiveWork::new(pd.create_buffer(48).unwrap()).id(id)).unwrap();
        }
    };
    let receive = |ids: std::ops::Range<u64>| {
        for id in ids {
            let address = sender.address(LOCALHOST);
            sender.qp.post_send(inline(&id.to_le_bytes()).to(&address, qp.number(), 0)).unwrap();
            let mut done = sender.next_receive();
            assert_eq!(
                (done.id(), &done.take_buffer().unwrap()[40..]),
                (id, &id.to_le_bytes()[..])
            );
        }
    };
    post(0..4);
    receive(0..3);
    post(4..7);
    assert_eq!(kind_of(srq.resize(2)), ErrorKind::InvalidInput);
    srq.resize(16).unwrap();
    post(7..19);
    let limit = srq.start_wait_for_limit(3).unwrap();
    assert_eq!(srq.limit().unwrap(), Some(3));
    receive(3..17);
    limit.wait(WAIT).unwrap();
    srq.resize(2).unwrap();
    receive(17..19);
    assert_eq!((srq.limit().unwrap(), srq.depth()), (None, 2));
    qp.modify(&QpChange::to(QpState::Error)).unwrap();
    skip_on_devices!("Soft-RoCE raises no event for the last receive");
    assert_eq!(qp.next_events(WAIT).unwrap(), QpEvents::LAST_RECEIVE);
}

#[test]
fn dropping_its_region_unbinds_a_window_which_can_then_be_bound_again() {
    for kind in [WindowKind::One, WindowKind::Two] {
        let Pair { client, server } = &Pair::new();
        let window = server.pd.create_window(kind).unwrap();
        let write = |remote| {
            client.qp.post_send(SendWork::write(Memory::inline(b"data"), remote)).unwrap();
            client.next().status()
        };
        let lend = || {
            let region =
                server.pd.create_region(4, Access::LOCAL_WRITE | Access::WINDOW_BIND).unwrap();
            let (bind, remote) = window.bind(region.slice(0, 4).unwrap(), Access::REMOTE_WRITE);
            server.qp.post_send(bind).unwrap();
            server.next().result().unwrap();
            assert_eq!((write(remote), region.watch(3).unwrap()), (WorkStatus::Success, b'a'));
            remote
        };
        lend();
        assert_eq!(write(lend()), WorkStatus::RemoteAccess);
    }
}
