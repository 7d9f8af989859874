//! RDS sockets between a peer that sends any frame on a real link, and a program that makes any call.
//!
//! Only registered memory is reached, a transfer is reported at most once, and an honest peer is
//! served all the while.

mod rogue;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use winverbs_abi::{
    self as abi, Access, Address, Handle, RdsEventKind, RdsOptions, RdsRange, RdsTransferFlags,
};
use winverbs_sim::{Fate, World};
use zerocopy::IntoBytes;

use crate::heap;
use crate::input::{Input, VERBATIM};
use crate::memory::Part;
use crate::peer::{FLIGHT, Observer};
use crate::program::{PIN, Program};
use rogue::Rogue;

const PORTS: [u16; 2] = [4000, 4001];
/// Of a socket that the program leaves to the honest peer.
const QUIET_PORT: u16 = 5000;
const LENGTHS: [usize; 8] = [10, 0, 1, 600, 4095, 4096, 4097, 9000];

struct Stage {
    world: World,
    observer: Observer,
    program: Program,
    ours: IpAddr,
    sockets: [Handle; 2],
    rogue: Rogue,
    /// For payloads, received messages and transfers; for a list of pieces; for regions.
    buffer: Part,
    list: Part,
    regions: [Lent; 2],
    /// The tokens of the transfers that have not been reported.
    unreported: Vec<u64>,
    last_token: u64,
}

#[derive(Clone, Copy)]
struct Lent {
    part: Part,
    access: Access,
    /// With its socket, once it has been registered.
    cookie: (Handle, u64),
}

pub fn run(data: &[u8]) {
    heap::assert_leaves_nothing(|| {
        let (mut setting, mut input) = Input::split(data);
        let mut stage = Stage::new(&mut setting, data);
        heap::maybe_run_short(&mut setting);
        while let Some(action) = input.action() {
            let socket = usize::from(action >> 6 == 3);
            match action % 32 {
                _ if action == VERBATIM => stage.rogue.send_verbatim(input.blob()),
                0..8 => stage.rogue.send_message(&stage.regions, &mut input),
                8 | 9 => stage.rogue.send_map(&mut input),
                10..13 => stage.rogue.reach_into(&stage.regions, &mut input),
                13 | 14 => stage.rogue.change_link(&mut input),
                15..22 => stage.send(socket, &mut input),
                22..25 => stage.receive(socket, &mut input),
                25..30 => stage.call(socket, &mut input),
                30 => stage.world.run_for(input.pause(Duration::from_millis(1500))),
                _ => stage.disturb(&mut input),
            }
            if action & 32 == 0 {
                stage.world.run_for(2 * FLIGHT);
            }
            stage.rogue.listen();
            stage.observer.take();
        }
        let node = stage.program.client.node.clone();
        stage.finish();
        node
    });
}

pub(crate) fn options(input: &mut Input<'_>) -> RdsOptions {
    RdsOptions {
        send_buffer: input.pick(&[1 << 16, 1 << 16, 9000, 100]),
        receive_buffer: input.pick(&[1 << 16, 9000, 1]),
        notify_when: input.below(3) as u8,
        report_failures: input.below(2) as u8,
        monitor_congestion: input.below(2) as u8,
        ..<_>::default()
    }
}

fn address(ip: IpAddr, port: u16) -> Address {
    SocketAddr::new(ip, port).into()
}

fn bind(program: &Program, address: Address, input: &mut Input<'_>) -> Handle {
    program.client.call(abi::RdsBind { address, options: options(input) }).unwrap().handle
}

/// Usually within `part`, and never outside it unless it is outside the pin too.
fn range(part: Part, length: usize, input: &mut Input<'_>) -> RdsRange {
    let length = length.min(part.length);
    let offset = (part.offset + input.pick(&[0, part.length - length])) as u64;
    let range = RdsRange { pin: PIN, offset, length: length as u64 };
    match input.below(64) {
        61 => RdsRange { pin: 9, ..range },
        62 => RdsRange { offset: input.edge().max(1 << 20), ..range },
        63 => RdsRange { length: input.edge().max(1 << 20), ..range },
        _ => range,
    }
}

impl Stage {
    fn new(setting: &mut Input<'_>, data: &[u8]) -> Self {
        let world = World::new(1);
        let mut nodes = [world.add_node(), world.add_node()];
        // Of two requests that cross, the lower address's wins.
        nodes.rotate_left(setting.below(2));
        let is_ipv6 = setting.one_in(4);
        let [ours, theirs] =
            nodes.each_ref().map(|node| if is_ipv6 { node.ipv6 } else { node.ipv4 });
        let program = Program::new(&nodes[0], 28 << 10);
        let sockets = PORTS.map(|port| bind(&program, address(ours, port), setting));
        let regions =
            [(9001, Access::REMOTE_WRITE), (5000, Access::empty())].map(|(length, more)| {
                let part = program.memory.carve(length);
                Lent { part, access: Access::REMOTE_READ | more, cookie: (Handle::NONE, 0) }
            });
        program.memory.freeze(regions[1].part);
        let mut stage = Self {
            observer: Observer::new(&world, data),
            rogue: Rogue::new(&nodes[1], theirs, ours),
            buffer: program.memory.carve(9000),
            list: program.memory.carve(3 * size_of::<RdsRange>()),
            world,
            program,
            ours,
            sockets,
            regions,
            unreported: Vec::new(),
            last_token: 0,
        };
        (0..2).for_each(|region| stage.register(0, region, &mut Input::honest()));
        if !setting.one_in(4) {
            stage.rogue.connect(setting);
        }
        stage
    }

    fn peer(&self, input: &mut Input<'_>) -> Address {
        let ip = if input.one_in(4) { self.ours } else { self.rogue.address };
        address(ip, input.pick(&[4000, 4000, 4001, 0]))
    }

    fn send(&mut self, socket: usize, input: &mut Input<'_>) {
        let (peer, payload) = (self.peer(input), range(self.buffer, input.pick(&LENGTHS), input));
        let mut send =
            abi::RdsSend { socket: self.sockets[socket], peer, payload, ..<_>::default() };
        if input.one_in(4) {
            send.cookie = input.near(self.regions[socket].cookie.1);
        }
        if input.one_in(2) {
            let count = 1 + input.below(3);
            let piece = |_| range(self.buffer, input.pick(&LENGTHS) / count, input);
            let pieces: Vec<_> = (0..count).map(piece).collect();
            self.program.memory.span().copy_in(self.list.offset, pieces.as_bytes()).unwrap();
            let (offset, length) = (self.list.offset as u64, pieces.as_bytes().len() as u64);
            send.pieces = RdsRange { pin: PIN, offset, length };
            let direction = input.pick(&[RdsTransferFlags::WRITE, RdsTransferFlags::READ]);
            let flags = direction.bits() | (input.below(8) as u32) << 2;
            send.flags = input.near(flags) as u32;
            let is_own = peer.ip.address() == self.ours;
            let cookie =
                if is_own { input.pick(&self.regions).cookie.1 } else { self.rogue.cookie() };
            (send.remote_cookie, send.remote_offset) = (input.near(cookie), input.near(0_u64));
            self.last_token += 1;
            send.token = self.last_token;
        }
        if self.program.client.call(send).is_ok() && send.flags != 0 {
            self.unreported.push(send.token);
        }
    }

    fn receive(&mut self, socket: usize, input: &mut Input<'_>) {
        let (buffer, peek) =
            (range(self.buffer, input.pick(&LENGTHS), input), input.one_in(8).into());
        let receive =
            abi::RdsReceive { socket: self.sockets[socket], buffer, peek, ..<_>::default() };
        for _ in 0..=input.below(4) {
            let event = self.program.client.call(receive).unwrap_or_default();
            if event.kind == RdsEventKind::Notification as u8 {
                assert!(self.unreported.contains(&event.value), "{event:?} is owed to nobody");
                self.unreported.retain(|token| *token != event.value || peek == 1);
            }
        }
    }

    fn register(&mut self, socket: usize, region: usize, input: &mut Input<'_>) {
        let (socket, lent) = (self.sockets[socket], &mut self.regions[region]);
        let (memory, use_once) = (range(lent.part, usize::MAX, input), input.one_in(3).into());
        let register = abi::RdsRegister {
            socket,
            memory,
            access: lent.access.bits(),
            use_once,
            ..<_>::default()
        };
        if let Ok(registered) = self.program.client.call(register) {
            let (socket, cookie) = std::mem::replace(&mut lent.cookie, (socket, registered.cookie));
            let _ = self.program.client.call(abi::RdsFree { socket, cookie });
        }
    }

    fn call(&mut self, index: usize, input: &mut Input<'_>) {
        let (client, socket) = (self.program.client.clone(), self.sockets[index]);
        match input.below(16) {
            0..4 => self.register(index, input.below(2), input),
            4..8 => {
                let (peer, until) = (self.peer(input), input.pick(&[1, 2, 4]));
                self.program.start(abi::RdsWait { socket, peer, until, ..<_>::default() });
            }
            8 => self.program.cancel_a_call(input),
            9..12 => self.program.attempt(abi::RdsCancelSent { socket, peer: self.peer(input) }),
            12 | 13 => self.program.attempt(abi::RdsConfigure { socket, options: options(input) }),
            14 => {
                client.call(abi::Destroy { object: socket }).unwrap();
                self.sockets[index] = bind(&self.program, address(self.ours, PORTS[index]), input);
            }
            _ => {
                // From here on the region is never writable again, whatever is in flight.
                let lent = &mut self.regions[0];
                let _ = client.call(abi::RdsFree { socket: lent.cookie.0, cookie: lent.cookie.1 });
                lent.access = Access::REMOTE_READ;
                self.program.memory.freeze(lent.part);
            }
        }
    }

    fn disturb(&self, input: &mut Input<'_>) {
        if input.one_in(16) {
            return self.program.calls[0].1.cancel();
        }
        let mut to_lose = input.pick(&[1, 2, 5, 40, 0_u32]);
        self.world.set_rule(move |_| match to_lose.checked_sub(1) {
            Some(left) => {
                to_lose = left;
                Fate::Drop
            }
            None => Fate::Deliver,
        });
    }

    fn finish(self) {
        heap::end_shortage();
        self.world.set_rule(|_| Fate::Deliver);
        let node = self.world.add_node();
        let (honest, local) =
            (Program::new(&node, 64), Program::new(&self.program.client.node, 64));
        let from = address(if self.ours.is_ipv4() { node.ipv4 } else { node.ipv6 }, QUIET_PORT);
        let peer = address(self.ours, QUIET_PORT);
        let socket = bind(&honest, from, &mut Input::honest());
        let quiet = bind(&local, peer, &mut Input::honest());
        honest.client.call(abi::RdsSend { socket, peer, ..<_>::default() }).unwrap();
        self.world.run_for(Duration::from_millis(1));
        let event = local.client.call(abi::RdsReceive { socket: quiet, ..<_>::default() }).unwrap();
        assert_eq!((event.kind, event.source), (RdsEventKind::Message as u8, from));

        [&self.program, &local, &honest, &self.rogue.program].into_iter().for_each(Program::close);
        self.observer.assert_comes_to_rest();
    }
}
