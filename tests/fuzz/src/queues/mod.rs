//! Two live queue pairs of any kind, between a hostile peer and a program that rewrites its rings.
//!
//! Memory that no right covers is neither changed nor sent. Until the program breaks a rule, its
//! work completes once and in order.

mod packets;
mod work;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_abi::ring::{CompletionKind, Shape};
use winverbs_abi::{
    Access, AhCreate, Handle, MwCreate, MwCreated, PdCreate, QpAttach, QpAttributes, QpKind,
    QpState, RingPlace, SrqCreate,
};
use winverbs_sim::{Datagram, Terms, World};

use crate::heap;
use crate::input::{Input, VERBATIM};
use crate::peer::{FLIGHT, Observer};
use crate::program::{Program, Region};
use crate::queue::{Completions, DEPTH, Queue, SEGMENTS, WorkRing};

type Interruption = Box<dyn FnOnce() + Send>;

struct Stage {
    world: World,
    observer: Observer,
    program: Program,
    ours: IpAddr,
    /// If it is `ours`, the two queue pairs talk to each other too.
    theirs: IpAddr,
    group: IpAddr,
    terms: QpAttributes,
    cq: Completions,
    srq: Option<(Handle, WorkRing)>,
    queues: [Queue; 2],
    /// With all rights; only readable; only locally writable; of another domain.
    regions: [Region; 4],
    windows: [MwCreated; 2],
    address_handles: [Handle; 2],
    /// Every ring, and a spare one for completions and for shared receives.
    rings: Vec<RingPlace>,
    /// What another thread does while the driver is sending.
    interruptions: Arc<Mutex<Vec<Interruption>>>,
    sent: Vec<Datagram>,
    is_honest: bool,
}

pub fn run(data: &[u8]) {
    heap::assert_leaves_nothing(|| {
        let (mut setting, mut input) = Input::split(data);
        let mut stage = Stage::new(&mut setting, data);
        heap::maybe_run_short(&mut setting);
        stage.play(&mut input, setting.any());
        let node = stage.program.client.node.clone();
        stage.finish();
        node
    });
}

/// As [`run`], while a second thread rewrites the rings.
pub fn run_racing(data: &[u8], seed: u64) {
    let (mut setting, mut input) = Input::split(data);
    let mut stage = Stage::new(&mut setting, data);
    stage.is_honest = false;
    let (memory, rings) = (stage.program.memory.clone(), stage.rings.clone());
    let (has_begun, has_ended) = (std::sync::Barrier::new(2), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let noise = crate::random_input(seed);
            has_begun.wait();
            // Bounded, so that a panic of the other thread ends the test.
            for _ in (0..10_000).take_while(|_| !has_ended.load(Relaxed)) {
                let (_, mut noise) = Input::split(&noise);
                while noise.action().is_some() {
                    work::flicker(&memory, &rings, &mut noise);
                }
                std::thread::yield_now();
            }
        });
        has_begun.wait();
        stage.play(&mut input, false);
        has_ended.store(true, Relaxed);
    });
    stage.finish();
}

impl Stage {
    fn new(setting: &mut Input<'_>, data: &[u8]) -> Self {
        let world = World::new(1);
        let node = world.add_node_at(setting.pick(&[[10, 0, 0, 1], [127, 0, 0, 1]]).into());
        let gid_index = u16::from(setting.one_in(4));
        let ours = [node.ipv4, node.ipv6][usize::from(gid_index)];
        let [other, group] = match ours {
            IpAddr::V4(ours) => [[ours.octets()[0], 0, 0, 9].into(), [239, 0, 0, 1].into()],
            IpAddr::V6(_) => [0xFD00, 0xFF05].map(|first| [first, 0, 0, 0, 0, 0, 0, 9].into()),
        };
        let theirs = setting.pick(&[other, other, ours]);

        let program = Program::new(&node, 48 << 10);
        let (client, pd) = (&program.client, program.pd);
        let cq = Completions::new(&program, 64);
        let shared_ring = || program.place_ring(Shape::receives(DEPTH, SEGMENTS));
        let srq = setting.one_in(3).then(shared_ring).map(|ring| {
            let create = SrqCreate { pd, ring, max_segments: SEGMENTS, ..<_>::default() };
            (client.create(create), WorkRing::new(ring))
        });
        use QpKind::{Datagram, Reliable, Unreliable};
        let kind = setting.pick(&[Reliable, Reliable, Reliable, Unreliable, Datagram]);
        let shared = srq.as_ref().map_or(Handle::NONE, |(handle, _)| *handle);
        let queues = [(); 2].map(|()| Queue::new(&program, kind, cq.handle, shared));
        let mut rings = vec![cq.place];
        rings.extend(queues.iter().flat_map(|queue| [queue.sends.place, queue.receives.place]));
        rings.extend(srq.as_ref().map(|(_, ring)| ring.place));
        rings.extend([program.place_ring(Shape::completions(4)), shared_ring()]);

        let other_pd = client.create(PdCreate { device: program.device });
        let regions = [
            program.register(pd, 12_001, Access::all()),
            program.register(pd, 2000, Access::REMOTE_READ | Access::WINDOW_BIND),
            program.register(pd, 2000, Access::LOCAL_WRITE),
            program.register(other_pd, 2000, Access::all()),
        ];
        program.memory.freeze(regions[1].part);
        program.memory.hide(regions[3].part);
        let windows =
            [1, 2].map(|kind| client.call(MwCreate { pd, kind, ..<_>::default() }).unwrap());
        let address_handles = [theirs, group].map(|peer| {
            let peer_gid = peer.into();
            client.create(AhCreate { pd, peer_gid, gid_index, port: 1, ..<_>::default() })
        });

        let interruptions = Arc::<Mutex<Vec<Interruption>>>::default();
        let waiting = Arc::downgrade(&interruptions);
        node.before_send(move || {
            let next = waiting.upgrade().and_then(|waiting| waiting.lock().pop());
            next.into_iter().for_each(|interrupt| interrupt());
        });
        let terms = QpAttributes {
            peer_gid: theirs.into(),
            gid_index,
            mtu: setting.pick(&[1024, 256, 256, 4096]),
            ack_timeout: setting.pick(&[14, 0, 1, 31]),
            retry_count: setting.pick(&[7, 7, 1, 0]),
            rnr_retry_count: setting.pick(&[7, 7, 1, 0]),
            initiator_depth: setting.pick(&[4, 128, 1, 2, 0]),
            responder_resources: setting.pick(&[4, 128, 1, 2, 0]),
            notify_when_drained: 1,
            ..Terms::default().0
        };
        let mut stage = Self {
            observer: Observer::new(&world, data),
            world,
            program,
            ours,
            theirs,
            group,
            terms,
            cq,
            srq,
            queues,
            regions,
            windows,
            address_handles,
            rings,
            interruptions,
            sent: Vec::new(),
            is_honest: true,
        };
        for index in 0..2 {
            assert!(stage.restart(index));
            let attach = QpAttach { qp: stage.queues[index].handle, group: group.into() };
            assert_eq!(stage.program.client.call(attach).is_ok(), kind == Datagram);
        }
        stage
    }

    fn play(&mut self, input: &mut Input<'_>, may_cheat: bool) {
        while let Some(action) = input.action() {
            if action == VERBATIM {
                self.forge_verbatim(input.blob());
                self.world.run_for(FLIGHT);
                self.look();
                continue;
            }
            let index = usize::from(action >> 6 == 3);
            // Most faults end a queue pair, and a dead one reaches little code.
            let state = self.queues[index].state(&self.program);
            if state != QpState::ReadyToSend && !input.one_in(2) {
                self.restart(index);
            }
            match action % 32 {
                0..8 => self.forge_request(index, input),
                8..15 => self.forge_response(input),
                15 => self.forge_tally(input),
                16..22 => self.post_send(index, input),
                22..25 => self.post_receive(index, input),
                25 => self.change_state(index, input),
                26 => self.ask_for_events(index, input),
                27 => self.world.run_for(input.pause(Duration::from_millis(150))),
                28 if input.one_in(8) => self.take_something_away(index, input),
                28.. if may_cheat => self.cheat(index, input),
                _ => self.post_send(index, input),
            }
            if action & 32 == 0 {
                self.world.run_for(FLIGHT);
            }
            self.look();
        }
    }

    fn terms_for(&self, index: usize) -> QpAttributes {
        QpAttributes { peer_qp: self.queues[1 - index].number, ..self.terms }
    }

    fn move_to(&mut self, index: usize, state: QpState) -> bool {
        let terms = self.terms_for(index);
        let has_moved = self.queues[index].move_to(&self.program, state, terms);
        self.look();
        if has_moved && state == QpState::Reset {
            self.queues[index].forget_work();
        }
        has_moved
    }

    fn restart(&mut self, index: usize) -> bool {
        use QpState::{Init, ReadyToReceive, ReadyToSend, Reset};
        let is_up =
            [Reset, Init, ReadyToReceive, ReadyToSend].iter().all(|to| self.move_to(index, *to));
        (0..2).for_each(|_| self.post_receive(index, &mut Input::honest()));
        is_up
    }

    /// Takes what was sent and what has completed.
    fn look(&mut self) {
        self.sent.extend(self.observer.take());
        self.sent.drain(..self.sent.len().saturating_sub(64));
        for entry in self.cq.poll(&self.program.memory).iter().filter(|_| self.is_honest) {
            let queue = self.queues.iter_mut().find(|queue| queue.handle == entry.qp).unwrap();
            match (CompletionKind::from_code(entry.kind).unwrap().is_receive(), &mut self.srq) {
                (true, Some((_, shared))) => shared.complete(entry, true),
                (true, None) => queue.receives.complete(entry, false),
                (false, _) => queue.sends.complete(entry, false),
            }
        }
    }

    fn finish(mut self) {
        for index in 0..2 {
            if self.move_to(index, QpState::Error) && self.is_honest {
                let Queue { sends, receives, .. } = &self.queues[index];
                let mut all = sends.outstanding.iter().chain(&receives.outstanding);
                assert!(all.all(|(_, is_owed)| !is_owed), "work was never completed");
            }
        }
        self.interruptions.lock().clear();
        self.program.close();
        self.observer.assert_comes_to_rest();
    }
}
