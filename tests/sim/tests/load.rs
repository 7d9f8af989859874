//! Long transfers, bad links and shared receivers.

use std::sync::Arc;
use std::time::Duration;

use winverbs_abi::ring::SendOpcode::{self, Read, Send, Write, WriteImmediate};
use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Counter, Destroy};
use winverbs_sim::{Client, Fate, Node, Pair, Side, Terms, World, pattern};

const CHUNK: usize = 256 << 10;

fn join(from: Side, to: Side, terms: Terms) -> (Side, Side) {
    from.connect_by_hand(&to, terms);
    to.connect_by_hand(&from, terms);
    (from, to)
}

fn flows_into(server: &Node, senders: usize) -> Vec<(Side, Side)> {
    (0..senders)
        .map(|_| join(Side::on(&server.world.add_node()), Side::on(server), Terms::default()))
        .collect()
}

/// Keeps two chunks in flight on each flow, and returns how many each has moved.
fn stream(
    world: &World,
    flows: &[(Side, Side)],
    opcode: SendOpcode,
    duration: Duration,
) -> Vec<usize> {
    let post =
        |(from, to): &(Side, Side)| from.post_send(to.target(opcode, 0), &[from.segment(0, CHUNK)]);
    flows.iter().chain(flows).for_each(post);
    let (end, mut moved) = (world.now() + duration, vec![0; flows.len()]);
    world.run_until(|| {
        for (flow, moved) in flows.iter().zip(&mut moved) {
            for (_, status) in flow.0.drain() {
                assert_eq!(status, WorkStatus::Success);
                *moved += 1;
                post(flow);
            }
        }
        world.take_log();
        (world.now() >= end).then_some(())
    });
    moved
}

fn lose(world: &World, percent: u8) {
    let mut random = fastrand::Rng::with_seed(9);
    world.set_rule(move |_| if random.u8(..100) < percent { Fate::Drop } else { Fate::Deliver });
}

#[test]
fn two_senders_into_one_receiver_share_about_one_senders_rate() {
    let moved_by = |senders| {
        let world = World::new(1);
        stream(&world, &flows_into(&world.add_node(), senders), Write, Duration::from_millis(50))
    };
    let (alone, together) = (moved_by(1)[0], moved_by(2));
    assert!(alone * CHUNK > 45_000_000, "one sender fills the link");
    assert!(together.iter().sum::<usize>() * 10 > alone * 7, "{together:?} against {alone}");
    assert!(together.iter().all(|moved| moved * 5 > alone), "{together:?} against {alone}");
}

#[test]
fn two_clients_write_to_one_server_for_minutes_while_packets_drop() {
    let world = World::new(2);
    let flows = flows_into(&world.add_node(), 2);
    // A long round trip fits minutes into few packets.
    let mut random = fastrand::Rng::with_seed(3);
    world.set_rule(move |_| match random.u8(..100) {
        0..5 => Fate::Drop,
        _ => Fate::Delay(Duration::from_millis(20)),
    });
    let moved = stream(&world, &flows, Write, Duration::from_secs(180));
    assert!(moved.iter().all(|moved| *moved > 20), "{moved:?}");
}

#[test]
fn light_loss_keeps_much_of_the_rate() {
    for opcode in [Write, Read] {
        let moved_at = |percent| {
            let world = World::new(1);
            lose(&world, percent);
            stream(&world, &flows_into(&world.add_node(), 1), opcode, Duration::from_millis(50))[0]
        };
        let (clean, lossy) = (moved_at(0), moved_at(1));
        assert!(lossy * 10 > clean * 4, "{opcode:?}: {lossy} against {clean}");
    }
}

#[test]
fn queue_pairs_to_one_peer_share_its_window_fairly_and_never_overflow_it() {
    for opcode in [Write, Read] {
        let world = World::new(1);
        let [near, far] = [(); 2].map(|()| Arc::new(Client::new(&world.add_node())));
        let flows: Vec<_> =
            (0..12).map(|_| join(Side::new(&near), Side::new(&far), Terms::default())).collect();
        let moved = stream(&world, &flows, opcode, Duration::from_millis(40));
        let (least, most) = (moved.iter().min().unwrap(), moved.iter().max().unwrap());
        assert!(*least >= 5 && most - least <= least / 2, "{opcode:?}: {moved:?}");
        assert_eq!(near.counter(Counter::Retransmissions), 0);
    }
}

#[test]
fn a_dead_or_destroyed_queue_pair_does_not_keep_the_window() {
    for destroys_sender in [false, true] {
        let world = World::new(1);
        let [near, far] = [(); 2].map(|()| Arc::new(Client::new(&world.add_node())));
        let [(stuck, gone), (live, target)] =
            [(); 2].map(|()| join(Side::new(&near), Side::new(&far), Terms::default()));
        far.call(Destroy { object: gone.qp }).unwrap();
        stuck.post_send(gone.target(Write, 0), &[stuck.segment(0, CHUNK)]);
        live.post_send(target.target(Write, 0), &[live.segment(0, CHUNK)]);
        if destroys_sender {
            world.run_for(Duration::from_micros(200));
            near.call(Destroy { object: stuck.qp }).unwrap();
        }
        assert_eq!(live.next_status(), WorkStatus::Success);
        assert!(world.now() < Duration::from_millis(if destroys_sender { 1 } else { 20 }));
    }
}

#[test]
fn mixed_work_in_both_directions_is_exact_under_every_fault_at_once() {
    const SLOT: usize = 12_000;
    const WORKS: usize = 40;
    const TARGETS: usize = 1 << 20;
    let source = pattern(SLOT * WORKS);
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut terms = Terms::default();
        (terms.0.mtu, terms.0.gid_index) = (256 << random.u8(..5), random.u16(..2));
        terms.0.initiator_depth = random.u8(1..5);
        terms.0.responder_resources = terms.0.initiator_depth;
        let Pair { world, client, server } = &Pair::connected(terms);
        let mut faults = random.fork();
        world.set_rule(move |_| match faults.u8(..100) {
            0..5 => Fate::Drop,
            5..8 => Fate::Duplicate,
            8..12 => Fate::Delay(Duration::from_micros(faults.u64(..5000))),
            12 => Fate::Corrupt(faults.usize(..)),
            _ => Fate::Deliver,
        });

        let (mut expected, mut late_receives) = (Vec::new(), Vec::new());
        for side in [client, server] {
            side.write(0, &source);
        }
        for (half, (from, to)) in [(client, server), (server, client)].into_iter().enumerate() {
            for slot in 0..WORKS {
                let opcode = [Send, Write, WriteImmediate, Read][random.usize(..4)];
                let (length, origin, target) =
                    (random.usize(..SLOT), slot * SLOT, TARGETS + (half * WORKS + slot) * SLOT);
                match opcode {
                    Read => {
                        from.post_send(to.target(Read, origin), &[from.segment(target, length)])
                    }
                    _ => from.post_send(to.target(opcode, target), &[from.segment(origin, length)]),
                }
                if matches!(opcode, Send | WriteImmediate) {
                    late_receives.push((to, to.segment(target, SLOT)));
                }
                expected.push((
                    if opcode == Read { from } else { to },
                    target,
                    &source[origin..origin + length],
                ));
            }
        }
        for (side, segment) in &late_receives {
            world.run_for(Duration::from_micros(random.u64(..300)));
            side.post_receive(&[*segment]);
        }
        world.settle();

        let completions = [client.drain(), server.drain()].concat();
        assert_eq!(completions.len(), 2 * WORKS + late_receives.len(), "seed {seed}");
        assert!(
            completions.iter().all(|(_, status)| *status == WorkStatus::Success),
            "seed {seed}"
        );
        for (side, target, bytes) in expected {
            assert!(side.read(target, bytes.len() + 1) == [bytes, &[0]].concat(), "seed {seed}");
        }
    }
}
