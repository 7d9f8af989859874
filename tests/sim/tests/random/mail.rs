//! The model of RDS: sockets that send each other numbered messages, some with a transfer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use winverbs_abi::{
    Access, Handle, RdsBind, RdsCancelSent, RdsEventKind, RdsOptions, RdsRange, RdsReceive,
    RdsRegister, RdsSend, RdsTransferFlags, RdsTransferStatus,
};
use winverbs_sim::{Client, Pages};

use crate::memory::{Change, Shadow, read};
use crate::run::Seen;

const LETTERS: usize = 10;
const MOST_BYTES: usize = 9000;
const TRANSFER_BYTES: usize = 1500;
/// The memory of a socket: what it sends, what it receives, a list of pieces, and its transfers.
const INBOX: usize = MOST_BYTES;
const PIECES: usize = 2 * MOST_BYTES;
const SOURCES: usize = PIECES + 64;
const TARGETS: usize = SOURCES + LETTERS * TRANSFER_BYTES;
const BYTES: usize = TARGETS + LETTERS * TRANSFER_BYTES + 64;

struct Letter {
    bytes: Vec<u8>,
    /// What it writes to the peer.
    transfer: Option<Vec<u8>>,
    /// Its cookie is wrong, so it breaks the connection and writes nothing.
    is_illegal: bool,
    /// It was cancelled, or a node that it concerns was restarted.
    may_be_lost: bool,
    has_arrived: bool,
}

pub(crate) struct Socket {
    pub(crate) program: usize,
    pub(crate) is_gone: bool,
    client: Arc<Client>,
    handle: Handle,
    address: SocketAddr,
    memory: Pages,
    shadow: Shadow,
    cookie: u64,
    sent: Vec<Letter>,
    /// The transfers that are not yet notified, by token.
    unnotified: BTreeSet<u64>,
}

/// Two sockets that write to each other.
pub(crate) struct Mail(pub(crate) [Socket; 2]);

impl Socket {
    pub(crate) fn new(
        (program, client): (usize, &Arc<Client>),
        port: u16,
        random: &mut fastrand::Rng,
    ) -> Self {
        let options = RdsOptions {
            send_buffer: random.u32(MOST_BYTES as u32..40_000),
            receive_buffer: random.u32(1..40_000),
            notify_when: random.u8(..3),
            ..RdsOptions::default()
        };
        let (address, memory) = (SocketAddr::new(client.node.ipv4, port), client.pin(BYTES));
        let handle = client.call(RdsBind { address: address.into(), options }).unwrap().handle;
        let register = RdsRegister {
            socket: handle,
            memory: range(&memory, TARGETS, LETTERS * TRANSFER_BYTES),
            access: Access::REMOTE_WRITE.bits(),
            ..RdsRegister::default()
        };
        Self {
            program,
            is_gone: false,
            client: client.clone(),
            handle,
            address,
            shadow: Shadow::new(memory.span()),
            memory,
            cookie: client.call(register).unwrap().cookie,
            sent: Vec::new(),
            unnotified: BTreeSet::new(),
        }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> RdsRange {
        self.shadow.write(self.memory.span(), offset, bytes);
        range(&self.memory, offset, bytes.len())
    }

    pub(crate) fn note_gone(&mut self) {
        self.is_gone = true;
        self.sent.iter_mut().for_each(|letter| letter.may_be_lost = true);
        self.shadow.freeze(self.memory.span());
    }
}

fn range(memory: &Pages, offset: usize, length: usize) -> RdsRange {
    RdsRange { pin: memory.id, offset: offset as u64, length: length as u64 }
}

impl Mail {
    /// Does one thing that this side can do now, and tells whether there was any.
    pub(crate) fn act(&mut self, side: usize, random: &mut fastrand::Rng, seen: &Seen) -> bool {
        let [own, peer] = self.0.get_disjoint_mut([side, 1 - side]).unwrap();
        let sends_first = random.bool();
        !own.is_gone
            && ((sends_first && send(own, peer, random))
                || receive(own, peer, seen)
                || send(own, peer, random))
    }

    /// Gives up on what was sent, which is the only way out if the peer has gone.
    pub(crate) fn cancel(&mut self, side: usize) {
        let [own, peer] = self.0.get_disjoint_mut([side, 1 - side]).unwrap();
        if !own.is_gone {
            own.client
                .call(RdsCancelSent { socket: own.handle, peer: peer.address.into() })
                .unwrap();
            own.sent.iter_mut().for_each(|letter| letter.may_be_lost = true);
        }
    }

    pub(crate) fn has_lost_a_side(&self) -> bool {
        self.0.iter().any(|socket| socket.is_gone)
    }

    /// The faults have stopped and the world has come to rest.
    pub(crate) fn assert_finished(&mut self) {
        let is_whole = !self.has_lost_a_side();
        for socket in &mut self.0 {
            let is_owed = |letter: &Letter| {
                !letter.has_arrived && !letter.may_be_lost && letter.transfer.is_none()
            };
            assert!(!is_whole || socket.sent.len() == LETTERS, "a socket can never send again");
            assert!(!is_whole || !socket.sent.iter().any(is_owed), "an RDS message was lost");
            assert!(socket.is_gone || socket.unnotified.is_empty(), "a transfer is never notified");
            socket.shadow.freeze(socket.memory.span());
        }
    }
}

fn send(own: &mut Socket, peer: &mut Socket, random: &mut fastrand::Rng) -> bool {
    let number = own.sent.len();
    if number == LETTERS || peer.is_gone {
        return false;
    }
    let mut filled = |most| {
        let mut bytes = vec![0; random.usize(1..=most)];
        random.fill(&mut bytes);
        bytes
    };
    let (mut bytes, transfer) = (filled(MOST_BYTES), filled(TRANSFER_BYTES));
    let (transfer, offset) = (random.bool().then_some(transfer), number * TRANSFER_BYTES);
    bytes[0] = number as u8;
    let (socket, payload) = (own.handle, own.write(0, &bytes));
    let mut send = RdsSend { socket, peer: peer.address.into(), payload, ..RdsSend::default() };
    if let Some(transfer) = &transfer {
        let piece = own.write(SOURCES + offset, transfer);
        send.pieces = own.write(PIECES, zerocopy::IntoBytes::as_bytes(&piece));
        (send.remote_cookie, send.remote_offset, send.token) =
            (peer.cookie, offset as u64, number as u64);
        send.flags = (RdsTransferFlags::WRITE | RdsTransferFlags::NOTIFY).bits();
    }
    let is_illegal = transfer.is_some() && random.u8(..6) == 0;
    send.remote_cookie ^= u64::from(is_illegal);
    if own.client.call(send).is_err() {
        return false;
    }
    if let Some(transfer) = &transfer {
        if !is_illegal {
            peer.shadow.open(TARGETS + offset, Change::To(transfer.clone()));
        }
        own.unnotified.insert(number as u64);
    }
    own.sent.push(Letter { bytes, transfer, is_illegal, may_be_lost: false, has_arrived: false });
    true
}

fn receive(own: &mut Socket, peer: &mut Socket, seen: &Seen) -> bool {
    let buffer = range(&own.memory, INBOX, MOST_BYTES);
    let event =
        own.client.call(RdsReceive { socket: own.handle, buffer, ..<_>::default() }).unwrap();
    let written = |socket: &Socket, number: usize, transfer: &[u8]| {
        read(socket.memory.span(), TARGETS + number * TRANSFER_BYTES, transfer.len()) == transfer
    };
    match RdsEventKind::from_code(event.kind).unwrap() {
        RdsEventKind::Message => {
            let bytes = read(own.memory.span(), INBOX, event.length as usize);
            own.write(INBOX, &bytes);
            let (earlier, [letter, later @ ..]) = peer.sent.split_at_mut(bytes[0].into()) else {
                panic!("nobody sent this RDS message");
            };
            assert!(bytes == letter.bytes && SocketAddr::from(event.source) == peer.address);
            assert!(!std::mem::replace(&mut letter.has_arrived, true), "an RDS message came twice");
            assert!(later.iter().all(|one| !one.has_arrived), "RDS messages are out of order");
            let may_be_missing = |one: &Letter| one.may_be_lost || one.transfer.is_some();
            assert!(
                earlier.iter().all(|one| one.has_arrived || may_be_missing(one)),
                "a gap in RDS"
            );
            assert!(letter.transfer.as_ref().is_none_or(|one| written(own, earlier.len(), one)));
            seen.note("an RDS message");
        }
        RdsEventKind::Notification => {
            assert!(own.unnotified.remove(&event.value), "a transfer is notified twice");
            let transfer = own.sent[event.value as usize].transfer.as_ref().unwrap();
            let has_succeeded = event.status == RdsTransferStatus::Success as u8;
            assert!(!has_succeeded || !own.sent[event.value as usize].is_illegal);
            assert!(!has_succeeded || written(peer, event.value as usize, transfer));
            seen.note(if has_succeeded { "an RDS transfer" } else { "a failed RDS transfer" });
        }
        kind => return kind != RdsEventKind::None,
    }
    true
}
