//! Loss and reordering between machines, with a WinVerbs peer and with one that knows only the standard.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use winverbs_abi::Counter;
use winverbs_abi::ring::SendOpcode::{self, FetchAdd, Read, Send, Write};
use winverbs_abi::ring::{SendEntry, WorkStatus::Success};
use winverbs_sim::{Datagram, Fate, Pair, Terms, pattern};

const BYTES: usize = 12 << 10;

/// The ends have greeted each other, unless the peer is to pass for a stranger.
fn pair(is_stranger: bool) -> Pair {
    let pair = Pair::connected(Terms::default());
    set_rule(&pair, is_stranger, |_| Fate::Deliver);
    pair.client.post_send(pair.server.target(Write, 0), &[pair.client.segment(0, 40 << 10)]);
    assert_eq!(pair.client.next_status(), Success);
    pair.world.settle();
    pair.world.take_log();
    pair
}

fn set_rule(
    pair: &Pair,
    is_stranger: bool,
    mut rule: impl FnMut(&Datagram) -> Fate + std::marker::Send + 'static,
) {
    pair.world.set_rule(
        move |it| if is_stranger && it.name() == "greeting" { Fate::Drop } else { rule(it) },
    );
}

/// Moves 12 packets, of which those whose turn is among `turns` meet `fate`. Returns what was sent.
fn disturbed(
    is_stranger: bool,
    opcode: SendOpcode,
    fate: Fate,
    turns: &'static [usize],
) -> Vec<&'static str> {
    let pair @ Pair { world, client, server } = &pair(is_stranger);
    let (from, to, name) =
        if opcode == Read { (server, client, "response") } else { (client, server, "write") };
    let mut turn = 0..;
    set_rule(pair, is_stranger, move |it| {
        if it.name() == name && turns.contains(&turn.next().unwrap()) {
            fate
        } else {
            Fate::Deliver
        }
    });
    from.write(0, &pattern(BYTES));
    client.post_send(server.target(opcode, 0), &[client.segment(0, BYTES)]);
    world.run_until(|| {
        // What has been written is always a start of the message, for programs that watch its end.
        let (seen, all) = (to.read(0, BYTES), pattern(BYTES));
        let right = seen.iter().zip(&all).take_while(|(a, b)| a == b).count();
        assert!(seen[right..].iter().all(|byte| *byte == 0), "a byte after {right} has come early");
        client.poll()
    });
    assert!(to.read(0, BYTES) == pattern(BYTES));
    assert_eq!(client.counter(Counter::Timeouts), 0);
    world.settle();
    world.take_names().into_iter().map(|it| if it == name { "data" } else { it }).collect()
}

fn count(names: &[&str], wanted: &str) -> usize {
    names.iter().filter(|name| **name == wanted).count()
}

#[test]
fn a_packet_that_is_a_little_late_is_not_sent_again() {
    for (is_stranger, opcode) in [(false, Write), (false, Read), (true, Write), (true, Read)] {
        let names = disturbed(is_stranger, opcode, Fate::Delay(Duration::from_micros(3)), &[1, 5]);
        assert_eq!((count(&names, "data"), count(&names, "NAK")), (12, 0), "{opcode:?} {names:?}");
    }
}

#[test]
fn between_winverbs_ends_only_what_was_lost_is_sent_again() {
    for opcode in [Write, Read] {
        let names = disturbed(false, opcode, Fate::Drop, &[1, 2, 6]);
        assert_eq!((count(&names, "data"), count(&names, "NAK")), (15, 0), "{opcode:?} {names:?}");
    }
}

#[test]
fn a_stranger_gets_one_nak_for_a_gap_and_nothing_that_the_standard_lacks() {
    let names = disturbed(true, Write, Fate::Drop, &[2]);
    assert_eq!((count(&names, "data"), count(&names, "NAK"), count(&names, "SACK")), (22, 1, 0));
    assert_eq!(count(&disturbed(true, Read, Fate::Drop, &[2]), "SACK"), 0);
}

/// Soft-RoCE drops a repeat that starts before the last one did, however often it comes.
#[test]
fn the_repeats_of_a_read_from_a_stranger_never_move_back() {
    const READ_BYTES: usize = 64 << 10;
    for seed in 0..200 {
        let pair @ Pair { world, client, server } = &pair(true);
        let mut random = fastrand::Rng::with_seed(seed);
        set_rule(pair, true, move |_| match random.u8(..25) {
            0 => Fate::Drop,
            1 => Fate::Delay(Duration::from_micros(random.u64(..500))),
            _ => Fate::Deliver,
        });
        server.write(0, &pattern(4 * READ_BYTES));
        for offset in (0..4).map(|read| read * READ_BYTES) {
            client.post_send(server.target(Read, offset), &[client.segment(offset, READ_BYTES)]);
        }
        assert_eq!([(); 4].map(|()| client.next_status()), [Success; 4]);
        assert!(client.read(0, 4 * READ_BYTES) == pattern(4 * READ_BYTES));

        let mut starts_by_end = std::collections::HashMap::new();
        for request in world.take_log().iter().filter(|it| it.name() == "read") {
            let range = request.headers().reth;
            let last = starts_by_end.insert(range.address + u64::from(range.length), range.address);
            assert!(last <= Some(range.address), "seed {seed}: {request}");
        }
    }
}

#[test]
fn a_stranger_is_greeted_ever_more_rarely_and_a_quiet_connection_never() {
    let Pair { world, client, server } = &pair(true);
    for _ in 0..100 {
        client.post_send(server.target(Write, 0), &[client.segment(0, 100 << 10)]);
        assert_eq!(client.next_status(), Success);
    }
    assert!((1..6).contains(&count(&world.take_names(), "greeting")));

    let Pair { world, client, server } = &Pair::connected(Terms::default());
    for _ in 0..100 {
        client.post_send(server.target(Write, 0), &[client.segment(0, 8)]);
        assert_eq!(client.next_status(), Success);
    }
    assert_eq!(count(&world.take_names(), "greeting"), 0);
}

/// A reader of a sequence lock reads the data and then the version. It must never see new data with the
/// old version.
#[test]
fn a_read_that_is_repaired_never_sees_memory_later_than_the_next_read_did() {
    const VERSION_AT: usize = 1 << 20;
    for changes_meanwhile in [false, true] {
        let pair @ Pair { world, client, server } = &pair(false);
        let has_lost = Arc::new(AtomicBool::new(false));
        let loses = has_lost.clone();
        set_rule(pair, false, move |it| {
            if it.name() == "response" && !loses.swap(true, Relaxed) {
                Fate::Drop
            } else {
                Fate::Deliver
            }
        });
        let store = |value| [0, VERSION_AT].map(|offset| server.write(offset, &[value; 8]));
        store(1);
        client.post_send(server.target(Read, 0), &[client.segment(0, 8)]);
        client.post_send(server.target(Read, VERSION_AT), &[client.segment(8, 8)]);
        world.run_until(|| (count(&world.take_names(), "response") != 0).then_some(()));
        world.run_for(Duration::from_micros(5));
        let latest = 1 + u8::from(changes_meanwhile);
        store(latest);
        assert_eq!([client.next_status(), client.next_status()], [Success; 2]);
        assert!(has_lost.load(Relaxed));
        assert_eq!(client.read(0, 16), [latest; 16]);
        assert_eq!(client.counter(Counter::NaksReceived), changes_meanwhile.into());
    }
}

#[test]
fn mixed_work_survives_loss_and_reordering_in_both_directions() {
    const SLOT: usize = 32 << 10;
    for seed in 0..300 {
        let is_stranger = seed % 4 == 0;
        let pair @ Pair { world, client, server } = &pair(is_stranger);
        let (mut random, mut dice) =
            (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(!seed));
        let percent = random.u8(1..12);
        set_rule(pair, is_stranger, move |_| match dice.u8(..100) / percent {
            0 => Fate::Drop,
            1 => Fate::Delay(Duration::from_micros(dice.u64(..200))),
            2 => Fate::Duplicate,
            _ => Fate::Deliver,
        });
        let all: Vec<_> = (1..=40)
            .map(|slot| {
                let opcode = random.choice([Send, Write, Read, Read, FetchAdd]).unwrap();
                (
                    slot * SLOT + (64 << 10),
                    opcode,
                    if opcode == FetchAdd { 8 } else { random.usize(..SLOT) },
                )
            })
            .collect();
        for &(at, opcode, length) in &all {
            if opcode == Read { server } else { client }.write(at, &pattern(length));
            let work = server.target(opcode, if opcode == FetchAdd { 0 } else { at });
            client.post_send(SendEntry { swap_or_add: 1, ..work }, &[client.segment(at, length)]);
        }
        // The receives come late, so some sends meet an RNR NAK with others held behind them.
        for &(at, _, length) in all.iter().filter(|(_, opcode, _)| *opcode == Send) {
            world.run_for(Duration::from_micros(random.u64(..300)));
            server.post_receive(&[server.segment(at, length)]);
        }
        world.settle();
        assert_eq!(client.drain(), Vec::from_iter((1..=40).map(|id| (id, Success))), "seed {seed}");
        let mut sums = 0_u64..;
        for (at, opcode, length) in all {
            let wanted = if opcode == FetchAdd {
                sums.next().unwrap().to_ne_bytes().into()
            } else {
                pattern(length)
            };
            let to = if opcode.fetches() { client } else { server };
            assert!(to.read(at, length) == wanted, "seed {seed}: {opcode:?} at {at}");
        }
    }
}

#[test]
fn a_peer_that_leaves_a_gap_open_cannot_make_us_hold_without_end() {
    const MOST_HELD_BYTES: usize = 8 << 20;
    let Pair { world, client, server } = &pair(false);
    client.post_send(server.target(Write, 0), &[client.segment(0, 1024)]);
    world.settle();
    let mut packet = world.take_log().remove(0);
    for ahead in 2..20_000 {
        let psn = server.attributes().receive_psn + ahead;
        packet.bytes[9..12].copy_from_slice(&psn.to_be_bytes()[1..]);
        packet.reseal();
        world.inject(packet.clone());
        world.run_for(Duration::from_micros(20));
        world.take_log();
    }
    let held = server.client.node.recovery_bytes();
    assert!((MOST_HELD_BYTES / 2..=MOST_HELD_BYTES).contains(&held), "{held}");
    server.client.call(winverbs_abi::Destroy { object: server.qp }).unwrap();
    assert_eq!(server.client.node.recovery_bytes(), 0);
}
