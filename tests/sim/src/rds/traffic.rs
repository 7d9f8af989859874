//! Many sockets on one connection.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use fastrand::Rng;
use winverbs_abi::RdsNotifyWhen::{self, MessageAcknowledged, MessageSent, TransferDone};
use winverbs_abi::{RdsOptions, RdsTransferFlags as Flags, RdsTransferStatus, Status};

use super::{Got, Process, Socket, Stage, options};
use crate::pattern;

const SOCKETS_A_SIDE: usize = 6;
const SEMANTICS: [RdsNotifyWhen; 3] = [TransferDone, MessageSent, MessageAcknowledged];
/// Each socket's memory is slots, which all hold the same bytes unless a read is about to fill them.
const SLOT_BYTES: usize = 12_000;
const SLOTS: usize = 16;
/// Small enough for ports to turn congested, and for senders to wait.
const BUFFER_BYTES: u32 = 100_000;

/// What a run has seen.
#[derive(Debug, Default)]
pub struct Tally {
    pub breaks: u64,
    pub plain_messages: u64,
    pub congested_sends: u64,
    /// Transfers by their status, and the messages of transfers that arrived.
    pub transfers: HashMap<RdsTransferStatus, u64>,
    pub transfer_messages: u64,
}

struct Sent {
    id: u64,
    length: usize,
    has_transfer: bool,
}

struct Owed {
    socket: usize,
    /// For a read: where it lands.
    slot: Option<usize>,
}

struct Traffic<P: Process> {
    sockets: Vec<Socket<P>>,
    cookies: Vec<u64>,
    random: Rng,
    last_id: u64,
    on_the_way: HashMap<(SocketAddr, SocketAddr), VecDeque<Sent>>,
    owed: HashMap<u64, Owed>,
    /// Messages that never came, and those whose notification says that they must.
    lost: Vec<u64>,
    promised: Vec<u64>,
    tally: Tally,
}

fn contents(id: u64, length: usize) -> Vec<u8> {
    id.to_le_bytes().into_iter().cycle().take(length).collect()
}

impl<P: Process> Traffic<P> {
    fn pick_pair(&mut self) -> (usize, usize) {
        let from = self.random.usize(..self.sockets.len());
        (from, self.random.usize(..SOCKETS_A_SIDE) + SOCKETS_A_SIDE * (1 - from / SOCKETS_A_SIDE))
    }

    /// With a bad cookie, the transfer breaks the connection.
    fn send(&mut self, has_transfer: bool, has_bad_cookie: bool) {
        let ((from, to), id) = (self.pick_pair(), self.last_id + 1);
        let longest = if self.random.u8(..8) == 0 { 30_000 } else { 300 };
        let length = self.random.usize(8..longest);
        let (socket, peer) = (&self.sockets[from], self.sockets[to].address);
        let message = socket.message(peer, &contents(id, length));
        let is_free = |slot: &usize| {
            !self.owed.values().any(|owed| (owed.socket, owed.slot) == (from, Some(*slot)))
        };
        let slot =
            Some(self.random.usize(..SLOTS / 2)).filter(|_| self.random.bool()).filter(is_free);
        let result = if has_transfer {
            let cookie = self.cookies[to] ^ u64::from(has_bad_cookie);
            let flags = match (slot, self.random.bool()) {
                (None, _) => Flags::WRITE,
                (Some(_), false) => Flags::READ,
                (Some(_), true) => Flags::READ | Flags::FENCE,
            };
            // Transfers use one offset at both ends, so the sides differ in what a slot is for.
            let side = from / SOCKETS_A_SIDE;
            let offset = SLOT_BYTES * slot.map_or(side ^ 1, |slot| 2 * (slot + 1) + side);
            if slot.is_some() {
                socket.write(offset, &[0; SLOT_BYTES]);
            }
            let memory = (socket.range(offset, SLOT_BYTES), cookie);
            socket.transfer(message, memory, (flags | Flags::NOTIFY, id))
        } else {
            socket.process.call(message).map(drop)
        };
        match result {
            Err(Status::RDS_SEND_BUFFER_FULL) => return,
            Err(Status::RDS_PORT_CONGESTED) => return self.tally.congested_sends += 1,
            result => result.unwrap(),
        }
        self.last_id = id;
        let queue = self.on_the_way.entry((socket.address, peer)).or_default();
        queue.push_back(Sent { id, length, has_transfer });
        if has_transfer {
            self.owed.insert(id, Owed { socket: from, slot });
        }
    }

    fn drain(&mut self, index: usize) {
        while let Some(got) = self.sockets[index].poll() {
            match got {
                Got::Message { from, bytes, .. } => self.take_message(index, from, &bytes),
                Got::Notification(id, status) => self.take_notification(index, id, status),
                Got::Uncongested(_) => panic!("nobody monitors congestion"),
            }
        }
    }

    /// It must be the oldest on its way, but for messages with transfers.
    fn take_message(&mut self, index: usize, from: SocketAddr, bytes: &[u8]) {
        let id = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        let queue = self.on_the_way.get_mut(&(from, self.sockets[index].address)).unwrap();
        while let Some(skipped) = queue.pop_front_if(|sent| sent.has_transfer && sent.id < id) {
            self.lost.push(skipped.id);
        }
        let sent = queue.pop_front().unwrap_or_else(|| panic!("message {id} came again"));
        assert_eq!(id, sent.id, "a message was lost, repeated or reordered");
        assert!(bytes == contents(id, sent.length), "message {id} is damaged");
        self.tally.transfer_messages += u64::from(sent.has_transfer);
        self.tally.plain_messages += u64::from(!sent.has_transfer);
    }

    fn take_notification(&mut self, index: usize, id: u64, status: RdsTransferStatus) {
        let owed = self.owed.remove(&id).unwrap_or_else(|| panic!("{id} was notified again"));
        assert_eq!(owed.socket, index);
        *self.tally.transfers.entry(status).or_default() += 1;
        if status != RdsTransferStatus::Success {
            return;
        }
        if SEMANTICS[index % 3] == MessageAcknowledged {
            self.promised.push(id);
        }
        if let Some(slot) = owed.slot {
            let offset = SLOT_BYTES * (2 * (slot + 1) + index / SOCKETS_A_SIDE);
            assert!(self.sockets[index].read(offset, SLOT_BYTES) == pattern(SLOT_BYTES));
        }
    }

    fn is_done(&mut self) -> bool {
        (0..self.sockets.len()).for_each(|index| self.drain(index));
        let mut awaited = self.on_the_way.values().flatten();
        self.owed.is_empty()
            && awaited.all(|sent| sent.has_transfer)
            && self.sockets.iter().all(|socket| socket.info().send_bytes == 0)
    }
}

/// Twelve sockets of four processes send at random while the connection breaks `breaks` times.
/// Transfers with bad cookies break it, and so may `disturb`, which is called between steps.
pub fn traffic_survives_breaks(
    stage: &impl Stage,
    seed: u64,
    breaks: u64,
    mut disturb: impl FnMut(&mut Rng),
) -> Tally {
    let processes = [0, 0, 1, 1].map(|side| stage.start(side));
    let bind = |index: usize| {
        let (send_buffer, receive_buffer) = (BUFFER_BYTES, BUFFER_BYTES);
        let options = RdsOptions { send_buffer, receive_buffer, ..options(SEMANTICS[index % 3]) };
        let socket = Socket::with(&processes[2 * index / SOCKETS_A_SIDE], options);
        (0..SLOTS + 2).for_each(|slot| socket.write(slot * SLOT_BYTES, &pattern(SLOT_BYTES)));
        socket
    };
    let sockets: Vec<_> = (0..2 * SOCKETS_A_SIDE).map(bind).collect();
    let mut traffic = Traffic {
        cookies: sockets.iter().map(Socket::lend).collect(),
        sockets,
        random: Rng::with_seed(seed),
        last_id: 0,
        on_the_way: HashMap::new(),
        owed: HashMap::new(),
        lost: Vec::new(),
        promised: Vec::new(),
        tally: Tally::default(),
    };
    while traffic.tally.breaks < breaks {
        for _ in 0..traffic.random.usize(..4) {
            let kind = traffic.random.u8(..100);
            traffic.send(kind < 25, kind < 4);
        }
        // The sockets differ in how often they are read.
        let reader = traffic.random.usize(..traffic.sockets.len());
        if traffic.random.usize(..1 << (reader % SOCKETS_A_SIDE)) == 0 {
            traffic.drain(reader);
        }
        disturb(&mut traffic.random);
        stage.pause();
        traffic.tally.breaks = traffic.sockets[0].info().connects.saturating_sub(1);
    }
    stage.set_filter(Box::new(|_, _| true));
    stage.until(|| traffic.is_done().then_some(()));
    traffic.is_done();

    let Traffic { mut lost, promised, on_the_way, tally, .. } = traffic;
    lost.extend(on_the_way.values().flatten().map(|sent| sent.id));
    lost.sort_unstable();
    assert!(promised.iter().all(|id| lost.binary_search(id).is_err()), "an ack was untrue");
    let count = |status| tally.transfers.get(&status).copied().unwrap_or(0);
    let [done, dropped] = [RdsTransferStatus::Success, RdsTransferStatus::Dropped].map(count);
    assert!(tally.plain_messages > 5 * breaks && done > breaks && dropped > 0, "{tally:?}");
    tally
}

/// Sockets keep sending to a port that nobody reads, and at the same time to one that is read.
/// Returns the most that the first ever held.
pub fn slow_port_stalls_no_other(stage: &impl Stage) -> u64 {
    const SENDERS: usize = 24;
    const ROUNDS: u64 = 100;
    const BYTES: usize = 60_000;
    let (near, far) = (stage.start(0), stage.start(1));
    let slow =
        Socket::with(&far, RdsOptions { receive_buffer: BUFFER_BYTES, ..options(MessageSent) });
    let fast = Socket::with(&far, options(MessageSent));
    let senders: Vec<_> = (0..SENDERS).map(|_| Socket::with(&near, options(MessageSent))).collect();

    // With no connection yet they all fill their buffers, which is more than the port ever takes.
    stage.set_filter(Box::new(|_, _| false));
    let mut queued = [0; SENDERS];
    let mut flood = || {
        for (sender, queued) in senders.iter().zip(&mut queued) {
            while sender.send(slow.address, &contents(*queued, BYTES)).is_ok() {
                *queued += 1;
            }
        }
    };
    flood();
    stage.set_filter(Box::new(|_, _| true));
    let mut most = 0;
    for (round, sender) in (0..ROUNDS).zip(senders.iter().cycle()) {
        stage.until(|| sender.send(fast.address, &contents(round, BYTES)).ok());
        assert!(fast.next(stage).into_bytes() == contents(round, BYTES));
        assert_eq!(sender.send(slow.address, b"more"), Err(Status::RDS_PORT_CONGESTED));
        flood();
        most = most.max(slow.info().receive_bytes);
    }
    assert!(most > BUFFER_BYTES.into() && most < 4 << 20, "the port held {most} bytes");

    let mut next: HashMap<_, _> = senders.iter().map(|sender| (sender.address, 0)).collect();
    for _ in 0..queued.iter().sum::<u64>() {
        let Got::Message { from, bytes, .. } = slow.next(stage) else { panic!() };
        assert!(bytes == contents(next[&from], BYTES));
        next.entry(from).and_modify(|count| *count += 1);
    }
    stage.until(|| senders[0].send(slow.address, b"again").ok());
    assert_eq!((slow.next(stage).into_bytes(), slow.info().connects), (b"again".into(), 1));
    most
}
