//! One seed's run: the world, its faults, and the order in which things happen.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use winverbs_abi::QpKind;
use winverbs_embedded::faults::{Dice, Mishap, Plan};
use winverbs_sim::{Client, Fate, Node, World, heap};

use crate::end::{End, Layout};
use crate::mail::{Mail, Socket};
use crate::talk::Talk;

/// A connection outlives a partition of this length.
const HARMLESS_PARTITION: Duration = Duration::from_millis(200);

/// What a batch of runs must have come across, or it proves little.
const SIGHTS: [&str; 21] = [
    "a connection",
    "a rejection",
    "a disconnect",
    "reliable work",
    "a reliable message",
    "an unreliable message",
    "a datagram",
    "a write through a window",
    "a remote invalidation",
    "illegal work",
    "a flush",
    "retries exceeded",
    "a remote access error",
    "another error",
    "an RDS message",
    "an RDS transfer",
    "a failed RDS transfer",
    "a partition",
    "a restart",
    "a close inside a send",
    "a failed allocation",
];

#[derive(Default)]
pub(crate) struct Seen([AtomicU64; SIGHTS.len()]);

impl Seen {
    pub(crate) fn note(&self, sight: &str) {
        self.0[SIGHTS.iter().position(|known| *known == sight).unwrap()].fetch_add(1, Relaxed);
    }

    pub(crate) fn never(&self) -> Vec<&'static str> {
        SIGHTS
            .into_iter()
            .zip(&self.0)
            .filter(|(_, count)| count.load(Relaxed) == 0)
            .map(|(sight, _)| sight)
            .collect()
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(SIGHTS.iter().zip(&self.0)).finish()
    }
}

struct Weather {
    dice: Dice,
    /// A node's addresses, and when it can be reached again.
    partition: Option<([IpAddr; 2], Duration)>,
}

struct Run<'a> {
    world: World,
    random: fastrand::Rng,
    weather: Arc<Mutex<Weather>>,
    nodes: Vec<Node>,
    /// Each with the index of its node, and whether it is open.
    programs: Vec<(Arc<Client>, usize, bool)>,
    /// Scheduled, and not yet run.
    workers: Vec<(usize, usize)>,
    talks: Vec<Talk>,
    mails: Vec<Mail>,
    digest: DefaultHasher,
    keeps_alive: bool,
    seen: &'a Seen,
}

pub(crate) fn run(seed: u64, seen: &Seen, is_traced: bool) -> u64 {
    let mut random = fastrand::Rng::with_seed(seed);
    let failures = heap::failures();
    heap::fail_one_in(random.choice([0, 0, 30, 300]).unwrap(), seed);
    let mut run = Run::new(random.fork(), seen, is_traced);
    let disruptions_in_1000 = random.choice([0, 0, 5, 20]).unwrap();
    for _ in 0..random.usize(..600) {
        match random.u16(..1000) {
            chance if chance < disruptions_in_1000 => run.disrupt(),
            ..30 if run.talks.len() + run.mails.len() < 6 => run.begin(),
            ..700 => _ = run.act(),
            700..800 => _ = run.run_a_worker(),
            _ => run.pass_time(),
        }
    }
    heap::fail_one_in(0, 0);
    if heap::failures() > failures {
        seen.note("a failed allocation");
    }
    run.finish()
}

impl<'a> Run<'a> {
    fn new(mut random: fastrand::Rng, seen: &'a Seen, is_traced: bool) -> Self {
        let world = World::new(random.u64(..));
        let mut rate = |most: f64| if random.bool() { 0.0 } else { random.f64() * most };
        let (loss, duplicate, corrupt, reorder) = (rate(0.15), rate(0.1), rate(0.05), rate(0.2));
        let (breakage, delay) = (rate(0.004), Duration::from_secs_f64(rate(0.003)));
        let plan =
            Plan { seed: random.u64(..), loss, duplicate, corrupt, reorder, breakage, delay };
        let weather = Arc::new(Mutex::new(Weather { dice: Dice::new(plan), partition: None }));
        let for_rule = weather.clone();
        // Ends that never hear a greeting treat each other as they do Linux.
        let are_strangers = random.u8(..3) == 0;
        let keeps_alive = random.bool();
        world.set_keep_alive(keeps_alive.then_some(winverbs_framework::network::KEEP_ALIVE));
        world.set_rule(move |datagram| {
            let Weather { dice, partition } = &mut *for_rule.lock().unwrap();
            let (flow, now) = (datagram.flow, Duration::from_nanos(datagram.sent_at.0));
            let is_cut = partition.is_some_and(|(cut, until)| {
                now < until && cut.contains(&flow.source) != cut.contains(&flow.destination)
            });
            let fate = match dice.throw(&datagram.bytes) {
                _ if is_cut || (are_strangers && datagram.name() == "greeting") => Fate::Drop,
                Some(Mishap::Lost) => Fate::Drop,
                Some(Mishap::Duplicated) => Fate::Duplicate,
                Some(Mishap::Corrupted(bit)) => Fate::Corrupt(bit),
                Some(Mishap::Late(lag)) => Fate::Delay(dice.delay() + lag),
                None => Fate::Delay(dice.delay()),
            };
            if is_traced {
                #[expect(
                    clippy::explicit_write,
                    reason = "a capture's buffer would count as a leak"
                )]
                writeln!(std::io::stderr(), "{datagram}: {fate:?}").unwrap();
            }
            fate
        });
        world.hold_workers(true);
        let nodes = (0..random.usize(2..=4)).map(|_| world.add_node_with_memory(1 << 30)).collect();
        let (programs, workers, talks, mails, digest) = Default::default();
        Self {
            world,
            keeps_alive,
            random,
            weather,
            nodes,
            programs,
            workers,
            talks,
            mails,
            digest,
            seen,
        }
    }

    /// An open program, which may be new.
    fn program(&mut self) -> (usize, Arc<Client>) {
        let mut index = self.random.usize(..=self.programs.len());
        if self.programs.get(index).is_none_or(|(_, _, is_open)| !is_open) {
            let node = self.random.usize(..self.nodes.len());
            index = self.programs.len();
            self.programs.push((Arc::new(Client::new(&self.nodes[node])), node, true));
        }
        (index, self.programs[index].0.clone())
    }

    fn begin(&mut self) {
        let (programs, port) = (
            [self.program(), self.program()],
            100 + 2 * (self.talks.len() + self.mails.len()) as u16,
        );
        let (random, mut ports) = (&mut self.random, port..);
        let programs = programs.each_ref().map(|(index, client)| (*index, client));
        let kind = match random.u8(..10) {
            0 => QpKind::Unreliable,
            1 => QpKind::Datagram,
            2 | 3 => {
                return self.mails.push(Mail(
                    programs.map(|one| Socket::new(one, ports.next().unwrap(), random)),
                ));
            }
            _ => QpKind::Reliable,
        };
        let layout = Layout { slot_bytes: if random.u8(..16) == 0 { 60_000 } else { 1600 } };
        let ends = programs.map(|program| End::new(program, kind, layout, random));
        self.talks.push(Talk::new(ends, layout, port, random));
    }

    /// Has some program do one thing, and tells whether any could.
    fn act(&mut self) -> bool {
        let count = 2 * (self.talks.len() + self.mails.len());
        let first = self.random.usize(..=count);
        self.note_breakages();
        (first..first + count).map(|index| (index % count / 2, index % 2)).any(|(index, side)| {
            match index.checked_sub(self.talks.len()) {
                None => self.talks[index].act(side, &mut self.random, self.seen),
                Some(index) => self.mails[index].act(side, &mut self.random, self.seen),
            }
        })
    }

    fn note_breakages(&mut self) {
        let dice = &self.weather.lock().unwrap().dice;
        for talk in &mut self.talks {
            talk.is_disturbed |= talk.ends.iter().any(|end| dice.has_broken(end.side.number));
        }
    }

    fn run_a_worker(&mut self) -> bool {
        for (index, (client, ..)) in self.programs.iter().enumerate() {
            self.workers
                .extend(client.take_scheduled_workers().into_iter().map(|one| (index, one)));
        }
        let Some(choice) = self.random.choice(0..self.workers.len()) else { return false };
        let (program, worker) = self.workers.swap_remove(choice);
        self.programs[program].0.run_worker(worker);
        true
    }

    /// A program that is slow to post a receive or to accept costs its peer no more than time.
    fn pass_time(&mut self) {
        let most = self.random.choice([20, 200, 2000, 10_000]).unwrap();
        self.world.run_for(Duration::from_micros(self.random.u64(..most)));
        for datagram in self.world.take_log() {
            (datagram.sent_at.0, datagram.bytes.last_chunk::<4>()).hash(&mut self.digest);
        }
    }

    fn disrupt(&mut self) {
        let (node, side) = (self.random.usize(..self.nodes.len()), self.random.usize(..2));
        let program = self.random.choice(0..self.programs.len());
        match (self.random.u8(..10), program) {
            (0, _) => self.partition(node),
            (1, _) => {
                self.seen.note("a restart");
                self.nodes[node] = self.world.restart(&self.nodes[node]);
                let there =
                    (0..self.programs.len()).filter(|index| self.programs[*index].1 == node);
                there.collect::<Vec<_>>().into_iter().for_each(|program| self.close(program));
            }
            (2, Some(program)) => self.close(program),
            (3 | 4, Some(program)) => self.close_inside_a_send(program),
            (5, _) => {
                self.random.choice(&mut self.mails).into_iter().for_each(|mail| mail.cancel(side))
            }
            _ => {
                if let Some(talk) = self.random.choice(&mut self.talks) {
                    talk.disrupt(side, &mut self.random, self.seen);
                }
            }
        }
    }

    fn partition(&mut self, node: usize) {
        self.seen.note("a partition");
        let length = Duration::from_millis(self.random.choice([5, 150, 5000]).unwrap());
        let (Node { ipv4, ipv6, .. }, now) = (&self.nodes[node], self.world.now());
        let earlier =
            self.weather.lock().unwrap().partition.replace(([*ipv4, *ipv6], now + length));
        if length > HARMLESS_PARTITION || earlier.is_some() {
            self.talks.iter_mut().for_each(|talk| talk.is_disturbed = true);
            self.world.run_for(length);
        }
    }

    /// As another thread would, while the driver is in the middle of its work.
    fn close_inside_a_send(&mut self, program: usize) {
        let (client, node, _) = self.programs[program].clone();
        let victim = Arc::new(Mutex::new(Some(client)));
        let for_hook = victim.clone();
        self.nodes[node].before_send(move || {
            let client = for_hook.lock().unwrap().take();
            client.iter().for_each(|client| client.close());
        });
        self.run_a_worker();
        self.pass_time();
        if victim.lock().unwrap().take().is_none() {
            self.seen.note("a close inside a send");
        }
        self.close(program);
    }

    fn close(&mut self, program: usize) {
        self.programs[program].0.close();
        self.programs[program].2 = false;
        for side in 0..2 {
            let talks = self.talks.iter_mut().filter(|talk| talk.ends[side].program == program);
            talks.for_each(|talk| talk.note_gone(side, self.seen));
            let sockets = self.mails.iter_mut().map(|mail| &mut mail.0[side]);
            sockets.filter(|socket| socket.program == program).for_each(Socket::note_gone);
        }
    }

    /// Lets everyone do all that they can, until nothing more happens.
    #[track_caller]
    fn come_to_rest(&mut self) {
        let end = self.world.now() + Duration::from_secs(600);
        let mut acted_at = self.world.now();
        loop {
            // Keep-alive probes go on for as long as connections do.
            let only_probes =
                self.keeps_alive && self.world.now() > acted_at + Duration::from_secs(200);
            if self.act() || self.run_a_worker() {
                acted_at = self.world.now();
            } else if only_probes || !self.world.tick() {
                return;
            }
            assert!(self.world.now() < end, "the world never comes to rest");
        }
    }

    fn finish(mut self) -> u64 {
        self.note_breakages();
        *self.weather.lock().unwrap() =
            Weather { dice: Dice::new(Plan::default()), partition: None };
        for mail in self.mails.iter_mut().filter(|mail| mail.has_lost_a_side()) {
            (0..2).for_each(|side| mail.cancel(side));
        }
        self.come_to_rest();
        self.talks.iter().for_each(Talk::assert_finished);
        self.mails.iter_mut().for_each(Mail::assert_finished);

        for talk in &mut self.talks {
            talk.hang_up(self.random.usize(..2));
        }
        self.come_to_rest();
        self.talks.iter_mut().for_each(|talk| (0..2).for_each(|side| talk.hang_up(side)));
        self.come_to_rest();
        self.talks.iter_mut().for_each(Talk::assert_flushed);

        (0..self.programs.len()).for_each(|program| self.close(program));
        self.keeps_alive = false;
        self.come_to_rest();
        self.pass_time();
        (self.talks, self.mails, self.programs) = Default::default();
        for node in &self.nodes {
            assert_eq!(node.holdings(), (0, 0, 0), "sockets, queues or charges remain after close");
            assert_eq!(node.recovery_bytes(), 0, "held packets remain after close");
        }
        self.digest.finish()
    }
}
