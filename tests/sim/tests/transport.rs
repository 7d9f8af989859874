//! The reliable transport, on a link that behaves and on one that does not.

use std::time::Duration;

use parking_lot::Mutex;
use winverbs_abi::ring::SendOpcode::{Read, Send, SendImmediate, Write, WriteImmediate};
use winverbs_abi::ring::WorkStatus::{self, Flushed, Success};
use winverbs_abi::ring::{SendEntry, SendFlags};
use winverbs_abi::{Counter, QpAttributes, QpKind, QpState};
use winverbs_framework::network::SMALL_WINDOW;
use winverbs_sim::{Fate, Pair, Terms, World, pattern};

fn pair_with(change: impl FnOnce(&mut QpAttributes)) -> Pair {
    let mut terms = Terms::default();
    change(&mut terms.0);
    Pair::connected(terms)
}

fn count(names: &[&str], wanted: &str) -> usize {
    names.iter().filter(|name| **name == wanted).count()
}

#[test]
fn every_opcode_arrives_whole_and_padded_at_every_mtu_over_both_families() {
    for (mtu, gid_index) in [(256, 0), (512, 1), (1024, 0), (2048, 1), (4096, 0), (4096, 1)] {
        let Pair { world, client, server } =
            &pair_with(|terms| (terms.mtu, terms.gid_index) = (mtu, gid_index));
        let mtu = usize::from(mtu);
        let sizes = [1, 2, 3, 70].into_iter().flat_map(|k| [k * mtu - 1, k * mtu, k * mtu + 1]);
        for size in sizes.chain([0, 1, 2]) {
            for opcode in [Send, SendImmediate, Write, WriteImmediate, Read] {
                let (from, to) = if opcode == Read { (server, client) } else { (client, server) };
                from.write(0, &pattern(size));
                to.write(0, &vec![0xEE; size + 4]);
                let takes_receive = !matches!(opcode, Write | Read);
                if takes_receive {
                    server.post_receive(&[server.segment(0, size + 4)]);
                }
                let work = SendEntry { immediate: 0x0102_0304, ..server.target(opcode, 0) };
                client.post_send(work, &[client.segment(0, size)]);
                assert_eq!(client.next_status(), Success);
                assert!(
                    to.read(0, size + 4) == [pattern(size), vec![0xEE; 4]].concat(),
                    "{opcode:?} {size}"
                );
                let immediate = if opcode == Send { 0 } else { 0x0102_0304 };
                let received = server.poll().map(|entry| (entry.length as usize, entry.immediate));
                assert_eq!(received, takes_receive.then_some((size, immediate)));

                let log = world.take_log();
                let data: Vec<_> = log
                    .iter()
                    .filter(|one| !matches!(one.name(), "ACK" | "read" | "greeting" | "SACK"))
                    .collect();
                assert_eq!(data.len(), size.div_ceil(mtu).max(1));
                assert_eq!(
                    usize::from(data.last().unwrap().bytes[1] >> 4 & 3),
                    size.wrapping_neg() % 4
                );
                assert!(log.iter().all(|one| one.bytes.len() % 4 == 0 && one.bytes[1] & 0x40 != 0));
            }
        }
    }
}

#[test]
fn segments_and_inline_data_survive_retransmission() {
    let Pair { world, client, server } = &pair_with(|terms| terms.mtu = 256);
    let data = pattern(1000);
    client.write(0, &data);
    let pieces = |side: &winverbs_sim::Side, at: usize| {
        [(0, 255), (255, 0), (255, 2), (257, 743)]
            .map(|(from, length)| side.segment(at + from, length))
    };
    server.post_receive(&pieces(server, 5000));
    server.post_receive(&[server.segment(7000, 600)]);
    world.disturb("send", Fate::Drop, |turn| turn == 1 || turn == 6);
    client.post_send(server.target(Send, 0), &pieces(client, 0));
    let flags = (SendFlags::SIGNALLED | SendFlags::INLINE).bits();
    client.post_send_bytes(SendEntry { flags, count: 600, ..server.target(Send, 0) }, &data[..600]);
    client.post_send(server.target(Read, 5000), &pieces(client, 9000));
    world.settle();
    assert_eq!(client.drain(), [(0, Success), (1, Success), (2, Success)]);
    assert!(server.read(7000, 600) == data[..600] && client.read(9000, 1000) == data);
    assert!(client.client.counter(Counter::Retransmissions) >= 2);
}

#[test]
fn a_cleared_migration_bit_is_accepted() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    world.set_rule(|datagram| {
        datagram.bytes[1] &= !0x40;
        datagram.reseal();
        Fate::Deliver
    });
    client.post_send(server.target(Write, 0), &[client.segment(0, 8)]);
    assert_eq!((client.next_status(), world.take_names()), (Success, vec!["write", "ACK"]));
}

#[test]
fn a_lost_ack_or_a_duplicate_does_not_repeat_a_message() {
    for (name, fate) in [("ACK", Fate::Drop), ("send", Fate::Duplicate)] {
        let Pair { world, client, server } = &Pair::connected(Terms::default());
        server.post_receive(&[server.segment(0, 8)]);
        server.post_receive(&[server.segment(8, 8)]);
        world.disturb(name, fate, |turn| turn == 0);
        client.post_send(server.target(Send, 0), &[client.segment(0, 8)]);
        world.settle();
        assert_eq!((client.drain(), server.drain()), (vec![(0, Success)], vec![(0, Success)]));
    }
}

#[test]
fn a_disconnect_does_not_overtake_the_answer_that_another_thread_is_sending() {
    for (key_error, answer, status) in [(0, "ACK", Success), (1, "NAK", WorkStatus::RemoteAccess)] {
        let pair @ Pair { world, client, server } = &Pair::unconnected(1);
        let _links = pair.establish();
        world.settle();
        world.take_log();
        let victim = Mutex::new(Some(server.client.clone()));
        server.client.node.before_send(move || {
            let victim = victim.lock().take();
            victim.inspect(|victim| victim.close());
        });
        world.disturb(answer, Fate::Drop, |turn| turn > 0);
        let mut write = server.target(Write, 0);
        write.remote_key ^= key_error;
        client.post_send(write, &[client.segment(0, 8)]);
        assert_eq!(client.next_status(), status);
        assert_eq!(world.take_names()[..3], ["write", answer, "DREQ"]);
    }
}

#[test]
fn on_one_machine_a_gap_gets_one_nak_and_needs_no_timer() {
    let world = World::new(1);
    world.make_local(SMALL_WINDOW);
    let Pair { world, client, server } = &Pair::in_world(world, QpKind::Reliable, Terms::default());
    world.disturb("write", Fate::Drop, |turn| turn == 2);
    client.post_send(server.target(Write, 0), &[client.segment(0, 40 * 1024)]);
    assert_eq!((client.next_status(), count(&world.take_names(), "NAK")), (Success, 1));
    assert!(world.now() < Duration::from_millis(1));
}

#[test]
fn a_lost_tail_is_probed_long_before_the_timeout_and_spends_no_retry() {
    for (opcode, name) in [(Write, "write"), (Read, "read"), (Read, "response")] {
        let Pair { world, client, server } = &pair_with(|terms| terms.retry_count = 0);
        world.disturb(name, Fate::Drop, |turn| turn < 2);
        client.post_send(server.target(opcode, 0), &[client.segment(0, 8)]);
        assert_eq!(client.next_status(), Success);
        assert!(world.now() < Duration::from_millis(50));
    }
}

#[test]
fn a_silent_peer_costs_the_retry_count_and_then_all_is_flushed_in_order() {
    let Pair { world, client, server } =
        &pair_with(|terms| (terms.retry_count, terms.ack_timeout) = (2, 1));
    world.set_rule(|_| Fate::Drop);
    client.post_receive(&[]);
    client.post_send(server.target(Write, 0), &[]);
    client.post_send(SendEntry { flags: 0, ..server.target(Write, 0) }, &[]);
    assert_eq!(client.next_status(), WorkStatus::RetryExceeded);
    assert_eq!(world.now(), Duration::from_millis(300), "three timeouts, each at the floor");
    client.post_send(server.target(Write, 0), &[]);
    client.post_receive(&[]);
    assert_eq!(client.drain(), [(1, Flushed), (0, Flushed), (2, Flushed), (1, Flushed)]);
    assert_eq!(client.state(), QpState::Error);
    world.settle();
}

#[test]
fn a_sender_that_outruns_receives_waits_without_a_storm_and_delivers_once() {
    for opcode in [Send, WriteImmediate] {
        let Pair { world, client, server } = &Pair::connected(Terms::default());
        client.write(0, &pattern(3000));
        for _ in 0..8 {
            client.post_send(server.target(opcode, 0), &[client.segment(0, 3000)]);
        }
        world.run_for(Duration::from_secs(2));
        let names = world.take_names();
        assert!(count(&names, "RNR") < 600 && names.len() < 1300, "{} packets", names.len());
        (0..9).for_each(|_| server.post_receive(&[server.segment(0, 3000)]));
        world.settle();
        let all: Vec<_> = (0..8).map(|id| (id, Success)).collect();
        assert_eq!((client.drain(), server.drain()), (all.clone(), all));
        assert!(server.read(0, 3000) == pattern(3000));
    }
}

#[test]
fn a_finite_rnr_count_ends_in_its_error_after_the_receivers_timer() {
    let Pair { world, client, server } =
        &pair_with(|terms| (terms.rnr_retry_count, terms.rnr_timer) = (2, 0));
    client.post_send(server.target(Send, 0), &[]);
    assert_eq!(client.next_status(), WorkStatus::RnrRetryExceeded);
    assert_eq!((count(&world.take_names(), "RNR"), world.now().as_millis()), (3, 1310));
}

#[test]
fn reads_keep_to_their_depth_and_a_fence_waits_for_them() {
    let Pair { world, client, server } =
        &pair_with(|terms| (terms.initiator_depth, terms.responder_resources) = (2, 2));
    (0..3).for_each(|_| client.post_send(server.target(Read, 0), &[client.segment(0, 8)]));
    let flags = (SendFlags::SIGNALLED | SendFlags::FENCE).bits();
    client.post_send(SendEntry { flags, ..server.target(Write, 0) }, &[]);
    world.settle();
    let mut names = world.take_names();
    names.retain(|name| !["greeting", "SACK"].contains(name));
    assert_eq!(names, ["read", "read", "response", "response", "read", "response", "write", "ACK"]);
}

#[test]
fn a_lost_response_is_read_again_before_later_work_completes() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    server.write(0, &pattern(200_000));
    world.disturb("response", Fate::Drop, |turn| turn == 3 || turn == 200);
    client.post_send(server.target(Read, 0), &[client.segment(0, 200_000)]);
    client.post_send(server.target(Write, 300_000), &[]);
    assert_eq!(client.next().id, 0);
    assert!(client.read(0, 200_000) == pattern(200_000));
    assert_eq!(client.next().id, 1);
}

#[test]
fn an_ack_travels_with_the_reply_in_a_ping_pong_and_at_once_otherwise() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    let hit = |from: &winverbs_sim::Side, to: &winverbs_sim::Side| {
        to.post_receive(&[to.segment(0, 8)]);
        from.post_send(SendEntry { flags: 0, ..to.target(Send, 0) }, &[from.segment(0, 8)]);
        to.next();
    };
    for _ in 0..10 {
        world.take_log();
        hit(client, server);
        hit(server, client);
    }
    let sends: Vec<_> = world.take_log().iter().map(|one| (one.name(), one.send)).collect();
    assert_eq!(sends, [("send", 0), ("ACK", 0), ("send", 2), ("ACK", 2)]);

    // When the answers stop, one ACK is late, and none after it.
    let round_trips = [(); 3].map(|()| {
        let start = world.now();
        client.post_send(server.target(Write, 0), &[]);
        client.next();
        (world.now() - start).as_micros() / 100
    });
    assert_eq!(round_trips, [2, 0, 0]);
}

#[test]
fn unsignalled_work_completes_only_if_it_fails() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    let quiet = SendEntry { flags: 0, ..server.target(Write, 0) };
    client.post_send(quiet, &[client.segment(0, 8)]);
    client.post_send(SendEntry { remote_key: 1, ..quiet }, &[client.segment(0, 8)]);
    world.settle();
    assert_eq!(client.drain(), [(1, WorkStatus::RemoteAccess)]);
}
