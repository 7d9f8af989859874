//! Filling paths with delay, queues, loss and reordering, and sharing them. Time is virtual, so these
//! rates are the same on every machine.

use std::sync::Arc;
use std::time::Duration;

use winverbs_abi::ring::SendOpcode::{self, Read, Write};
use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Counter, QpAttributes};
use winverbs_sim::{Client, Fate, Node, Path, PathCounts, Side, Terms, World};

const REQUEST_BYTES: usize = 64 << 10;
const REQUESTS: u8 = 128;
const MILLISECOND: Duration = Duration::from_millis(1);

/// Its queue holds a round trip.
fn long(megabits: u64, round_trip: Duration) -> Path {
    let queue_bytes = megabits * round_trip.as_micros() as u64 / 8;
    Path { megabits, queue_bytes, delay: round_trip / 2, ..Path::default() }
}

fn narrow(queue_bytes: u64) -> Path {
    Path { megabits: 100, queue_bytes, delay: MILLISECOND / 20, ..Path::default() }
}

struct Flow {
    requester: Side,
    responder: Side,
}

impl Flow {
    fn between(near: &Arc<Client>, far: &Arc<Client>) -> Self {
        let depths = QpAttributes {
            initiator_depth: REQUESTS,
            responder_resources: REQUESTS,
            ..Terms::default().0
        };
        let (requester, responder) = (Side::new(near), Side::new(far));
        requester.connect_by_hand(&responder, Terms(depths));
        responder.connect_by_hand(&requester, Terms(depths));
        Self { requester, responder }
    }

    fn post(&self, opcode: SendOpcode, bytes: usize) {
        let work = self.responder.target(opcode, 0);
        self.requester.post_send(work, &[self.requester.segment(0, bytes)]);
    }
}

/// Flows from machines of their own to one server. Their data passes one bottleneck.
struct Run {
    world: World,
    opcode: SendOpcode,
    flows: Vec<Flow>,
    bottleneck: Node,
}

struct Outcome {
    /// Each flow's payload, as a share of the path's rate. The headers leave 0.94 for it.
    shares: Vec<f64>,
    counts: PathCounts,
}

impl Run {
    fn new(path: Path, opcode: SendOpcode, senders: usize) -> Self {
        Self::prepared(path, opcode, senders, |_| {})
    }

    fn prepared(
        path: Path,
        opcode: SendOpcode,
        senders: usize,
        prepare: impl Fn([&Node; 2]),
    ) -> Self {
        let world = World::new(1);
        world.set_path(path);
        let server = Arc::new(Client::new(&world.add_node()));
        let clients: Vec<_> =
            (0..senders).map(|_| Arc::new(Client::new(&world.add_node()))).collect();
        // What Linux grants a socket if its limit is 4 MiB.
        clients.iter().chain([&server]).for_each(|end| end.node.set_room(8 << 20));
        clients.iter().for_each(|client| prepare([&client.node, &server.node]));
        world.share_bottleneck(clients.iter().map(|client| client.node.ipv4).collect());
        let bottleneck = if opcode == Read { &clients[0] } else { &server }.node.clone();
        let flows: Vec<_> = clients.iter().map(|client| Flow::between(client, &server)).collect();
        for flow in &flows {
            (0..REQUESTS).for_each(|_| flow.post(opcode, REQUEST_BYTES));
            world.run_for(5 * MILLISECOND);
        }
        Self { world, opcode, flows, bottleneck }
    }

    /// Returns the requests that each flow has completed.
    fn go_on(&self, time: Duration) -> Vec<usize> {
        let (end, mut completed) = (self.world.now() + time, vec![0; self.flows.len()]);
        while self.world.now() < end {
            self.world.run_for(MILLISECOND);
            for (flow, completed) in self.flows.iter().zip(&mut completed) {
                for (_, status) in flow.requester.drain() {
                    assert_eq!(status, WorkStatus::Success);
                    flow.post(self.opcode, REQUEST_BYTES);
                    *completed += 1;
                }
            }
        }
        completed
    }

    /// Over `time`, after a start of half as long.
    fn measure(&self, path: Path, time: Duration) -> Outcome {
        self.go_on(time / 2);
        self.world.take_path_counts(self.bottleneck.ipv4);
        let bits = path.megabits as f64 * time.as_micros() as f64;
        let share = |requests| (8 * requests * REQUEST_BYTES) as f64 / bits;
        let shares = self.go_on(time).into_iter().map(share).collect();
        let outcome = Outcome { shares, counts: self.world.take_path_counts(self.bottleneck.ipv4) };
        println!(
            "{:?} on {path:?}:\n  {:.2?} {:.3} dropped",
            self.opcode,
            outcome.shares,
            outcome.dropped()
        );
        outcome
    }

    fn counter(&self, counter: Counter) -> u64 {
        self.flows.iter().map(|flow| flow.requester.counter(counter)).sum()
    }
}

impl Outcome {
    fn total(&self) -> f64 {
        self.shares.iter().sum()
    }

    fn dropped(&self) -> f64 {
        self.counts.dropped as f64 / self.counts.offered as f64
    }
}

#[test]
fn a_long_path_is_filled() {
    for opcode in [Write, Read] {
        for (megabits, milliseconds) in [(1000, 1), (1000, 20), (20, 300)] {
            let path = long(megabits, milliseconds * MILLISECOND);
            let outcome =
                Run::new(path, opcode, 1).measure(path, 25 * milliseconds.max(4) * MILLISECOND);
            assert!(outcome.total() > 0.85 && outcome.dropped() < 0.01);
        }
    }
}

#[test]
fn reordering_costs_next_to_nothing() {
    for opcode in [Write, Read] {
        // The second is later than the first wait allows, so the wait must grow.
        for lateness in [MILLISECOND / 20, MILLISECOND * 3 / 5] {
            let path = Path { reordered: 0.01, lateness, ..long(1000, MILLISECOND) };
            let run = Run::new(path, opcode, 1);
            run.go_on(100 * MILLISECOND);
            let before = run.counter(Counter::Retransmissions);
            assert!(run.measure(path, 200 * MILLISECOND).total() > 0.85);
            // Of 350 that are reordered. The others are what the queue drops.
            let resent = run.counter(Counter::Retransmissions) - before;
            assert!(resent < 35, "{resent}");
        }
    }
}

#[test]
fn random_loss_is_not_taken_for_congestion_and_only_what_was_lost_is_sent_again() {
    for opcode in [Write, Read] {
        let path = Path { lost: 0.01, ..long(1000, MILLISECOND) };
        let outcome = Run::new(path, opcode, 1).measure(path, 300 * MILLISECOND);
        let PathCounts { offered, lost, dropped, .. } = outcome.counts;
        let useful = outcome.total() * 300e6 / 8.0 / 1024.0;
        assert!(outcome.total() > 0.6);
        assert!(
            offered as f64 - useful < 1.2 * (lost + dropped) as f64 + 300.0,
            "{useful} {offered} {lost}"
        );
    }
}

#[test]
fn heavy_loss_does_not_close_the_window() {
    // A window of one packet would leave less than half of this. A read can lose its request too.
    for (opcode, least) in [(Write, 0.08), (Read, 0.04)] {
        let path = Path { lost: 0.1, ..long(100, 2 * MILLISECOND) };
        assert!(Run::new(path, opcode, 1).measure(path, 2000 * MILLISECOND).total() > least);
    }
}

#[test]
fn a_short_queue_is_shared_and_seldom_overflows() {
    for (queue_bytes, senders) in [(16_000, 1), (16_000, 8), (64_000, 1), (64_000, 8)] {
        for opcode in [Write, Read] {
            let path = narrow(queue_bytes);
            let outcome = Run::new(path, opcode, senders).measure(path, 1500 * MILLISECOND);
            assert!(outcome.total() > 0.88 && outcome.dropped() < 0.05);
            assert!(outcome.shares.iter().all(|share| share * senders as f64 > 0.25));
        }
    }
}

#[test]
fn pacing_fills_a_long_path_whose_queue_is_short() {
    for opcode in [Write, Read] {
        let path = Path { queue_bytes: 16_000, ..long(100, 20 * MILLISECOND) };
        let outcome = Run::new(path, opcode, 1).measure(path, 3000 * MILLISECOND);
        assert!(outcome.total() > 0.7 && outcome.dropped() < 0.03);
    }
}

#[test]
fn marks_take_the_place_of_drops() {
    for opcode in [Write, Read] {
        let path = Path { marks_from_bytes: 20_000, ..narrow(64_000) };
        let run = Run::new(path, opcode, 2);
        let outcome = run.measure(path, 500 * MILLISECOND);
        assert!(outcome.total() > 0.88 && outcome.counts.marked > 0 && outcome.counts.dropped == 0);
    }
}

#[test]
fn the_room_of_whoever_receives_the_data_bounds_the_window() {
    const SMALL: u32 = 416 << 10;
    let path = long(1000, 5 * MILLISECOND);
    // A packet of 1,024 bytes costs a socket 2,560.
    let bound = f64::from(SMALL) / 2.5 * 8.0 / 5e6;
    for (opcode, small, is_bounded) in
        [(Write, 0, false), (Write, 1, true), (Read, 0, true), (Read, 1, false)]
    {
        let run = Run::prepared(path, opcode, 1, |nodes| nodes[small].set_room(SMALL));
        let share = run.measure(path, 200 * MILLISECOND).total();
        assert!(if is_bounded {
            (0.7 * bound..1.1 * bound).contains(&share)
        } else {
            share > 0.85
        });
    }
}

#[test]
fn a_peer_that_is_not_winverbs_fills_the_path_too_and_is_sent_nothing_of_ours() {
    for opcode in [Write, Read] {
        let path = Path { reordered: 0.01, ..long(200, 5 * MILLISECOND) };
        let run = Run::prepared(path, opcode, 1, |[node, _]| {
            node.world.set_rule(|datagram| {
                assert!(datagram.name() != "SACK" && datagram.ip.ecn() == 0);
                if datagram.name() == "greeting" { Fate::Drop } else { Fate::Deliver }
            })
        });
        assert!(run.measure(path, 1000 * MILLISECOND).total() > 0.8);
    }
}

#[test]
fn a_small_message_does_not_wait_for_bulk_transfers_to_the_same_machine() {
    let path = long(100, 5 * MILLISECOND);
    let mut run = Run::new(path, Write, 1);
    let ends = [&run.flows[0].requester, &run.flows[0].responder].map(|side| side.client.clone());
    let more = (0..7).map(|_| Flow::between(&ends[0], &ends[1]));
    run.flows
        .extend(more.inspect(|flow| (0..REQUESTS).for_each(|_| flow.post(Write, REQUEST_BYTES))));
    let small = Flow::between(&ends[0], &ends[1]);
    let mut waits = Vec::from_iter((0..100).map(|_| {
        run.go_on(3 * MILLISECOND);
        let start = run.world.now();
        small.post(Write, 64);
        assert_eq!(small.requester.next_status(), WorkStatus::Success);
        run.world.now() - start
    }));
    waits.sort();
    // One round trip and the queue. The few that the queue drops are sent again.
    assert!(waits[95] <= 10 * MILLISECOND + MILLISECOND / 10, "{waits:?}");
}
