//! What the transports do with what a link says of itself: its window, its room, and its peer.

use std::time::Duration;

use winverbs_abi::ring::SendOpcode::{Send, Write};
use winverbs_abi::ring::{SendEntry, WorkStatus};
use winverbs_abi::{Counter, QpAttributes, QpKind, QpState};
use winverbs_framework::network::Window;
use winverbs_sim::{Fate, Pair, Terms, World, pattern};

const RING: Window = Window::of_ring(16 << 10, 128);

fn local_pair(seed: u64, window: Window) -> Pair {
    let world = World::new(seed);
    world.make_local(window);
    Pair::in_world(world, QpKind::Reliable, Terms::default())
}

/// Posts unsignalled writes one at a time, and tells for each packet whether it asks for an ACK.
fn ack_requests(Pair { world, client, server }: &Pair) -> Vec<bool> {
    for _ in 0..3 {
        client
            .post_send(SendEntry { flags: 0, ..server.target(Write, 0) }, &[client.segment(0, 8)]);
    }
    world.run_for(Duration::from_secs(1));
    assert_eq!(client.counter(Counter::Retransmissions), 0);
    let headers = world.take_log().into_iter().map(|datagram| datagram.headers());
    headers.filter(|it| !it.opcode.is_response()).map(|it| it.ack_request).collect()
}

#[test]
fn unsignalled_work_asks_a_stranger_for_acks_and_gets_one_from_a_neighbour_unasked() {
    assert_eq!(ack_requests(&Pair::connected(Terms::default())), [true; 3]);
    let pair = local_pair(1, RING);
    assert_eq!(ack_requests(&pair), [false; 3]);
    assert_eq!(pair.server.counter(Counter::PacketsSent), 1);
}

#[test]
fn a_ring_charges_small_packets_for_their_size_and_a_socket_for_the_mtu() {
    let sent_at_once = |window| {
        let Pair { client, server, .. } = &local_pair(1, window);
        (0..12).for_each(|_| client.post_send(server.target(Write, 0), &[client.segment(0, 128)]));
        client.counter(Counter::PacketsSent)
    };
    assert_eq!(sent_at_once(Window::of_ring(10 * 256, 128)), 10);
    assert_eq!(sent_at_once(Window::of_socket(10 * 256)), 1);
}

#[test]
fn unsignalled_messages_of_mixed_sizes_survive_loss() {
    for seed in 0..50 {
        let Pair { world, client, server } = &local_pair(seed, RING);
        let (mut random, mut dice) =
            (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(!seed));
        world.set_rule(move |_| if dice.u8(..10) == 0 { Fate::Drop } else { Fate::Deliver });
        client.write(0, &pattern(40_000));
        for _ in 0..20 {
            server.write(0, &[0; 40_000]);
            let mut end = 0;
            for last in [false, false, false, true] {
                let most = [64, 10_000][random.usize(..2)];
                let length = random.usize(..most);
                let work = server.target(Write, end);
                let flags = if last { work.flags } else { 0 };
                client.post_send(SendEntry { flags, ..work }, &[client.segment(end, length)]);
                end += length;
            }
            assert_eq!(client.next_status(), WorkStatus::Success, "seed {seed}");
            assert!(server.read(0, end) == pattern(40_000)[..end], "seed {seed}");
        }
    }
}

#[test]
fn a_full_socket_holds_sends_back_and_loses_none() {
    for kind in [QpKind::Reliable, QpKind::Unreliable] {
        let Pair { world, client, server } = &Pair::of_kind(kind, Terms::default());
        world.fill_sockets(true);
        server.post_receive(&[server.segment(0, 8)]);
        client.post_send(server.target(Send, 0), &[client.segment(0, 8)]);
        world.run_for(Duration::from_millis(10));
        assert!(world.take_log().is_empty() && client.poll().is_none());
        world.fill_sockets(false);
        assert_eq!([server, client].map(|side| side.next_status()), [WorkStatus::Success; 2]);
        assert_eq!(client.counter(Counter::PacketsSent), 1);
    }
}

#[test]
fn a_full_socket_does_not_hold_back_a_flush() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    world.fill_sockets(true);
    client.post_send(server.target(Send, 0), &[client.segment(0, 8)]);
    client.move_to(QpState::Error, QpAttributes::default()).unwrap();
    assert_eq!(client.drain(), [(0, WorkStatus::Flushed)]);
}
