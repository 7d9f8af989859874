//! What the receive callback is shown.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use wdk_sys::{MDL, MDL_SOURCE_IS_NONPAGED_POOL};
use winverbs_abi::{IpFields, Status};

use super::control::control_message;
use super::socket::Socket;
use crate::DISPATCH;
use crate::cpu::as_driver;
use crate::headers::netio::SOCKADDR_INET;
use crate::headers::wsk::*;
use crate::rules::{Rule, require};

const HEADER: usize = 8;

/// The lists that the driver has not given back, by their address, each with its socket.
static LENT: Mutex<BTreeMap<usize, (usize, List)>> = Mutex::new(BTreeMap::new());
static LISTS: AtomicUsize = AtomicUsize::new(0);
static LISTS_COPIED: AtomicUsize = AtomicUsize::new(0);

/// The lists of datagrams that the driver has not kept, and so has copied or dropped.
pub fn lists_not_kept() -> usize {
    LISTS_COPIED.load(SeqCst)
}

/// One indication's bytes, which lie in an MDL each, and its control messages.
pub(super) struct Datagram {
    pub(super) pieces: Vec<Vec<u8>>,
    pub(super) control: Vec<u8>,
}

struct List {
    indications: Vec<WSK_DATAGRAM_INDICATION>,
    _mdls: Vec<Vec<MDL>>,
    _from: Box<SOCKADDR_INET>,
    datagrams: Vec<Datagram>,
}

// SAFETY: its pointers lead only into itself.
unsafe impl Send for List {}

impl List {
    /// As a card might have them: after a header, before a trailer, and not all mapped yet.
    fn new(from: SocketAddr, mut datagrams: Vec<Datagram>) -> Self {
        let (from, mut mdls) = (Box::new(SOCKADDR_INET::from(from)), Vec::new());
        let mut indications =
            Vec::from_iter(datagrams.iter_mut().map(|Datagram { pieces, control }| {
                let length = pieces.iter().map(Vec::len).sum();
                pieces[0].splice(..0, [0xEE; HEADER]);
                pieces.last_mut().expect("it has a first").extend([0xEE; 4]);
                let describe = |piece: &mut Vec<u8>| MDL {
                    StartVa: piece.as_mut_ptr().cast(),
                    ByteCount: piece.len() as u32,
                    ..MDL::default()
                };
                let mut chain = Vec::from_iter(pieces.iter_mut().map(describe));
                (chain[0].MappedSystemVa, chain[0].MdlFlags) =
                    (chain[0].StartVa, MDL_SOURCE_IS_NONPAGED_POOL as i16);
                (1..chain.len()).for_each(|next| chain[next - 1].Next = &raw mut chain[next]);
                let buffer =
                    WSK_BUF { Mdl: chain.as_mut_ptr(), Offset: HEADER as u32, Length: length };
                mdls.push(chain);
                WSK_DATAGRAM_INDICATION {
                    Next: null_mut(),
                    Buffer: buffer,
                    ControlInfo: if control.is_empty() {
                        null_mut()
                    } else {
                        control.as_mut_ptr().cast()
                    },
                    ControlInfoLength: control.len() as u32,
                    RemoteAddress: &*from,
                }
            }));
        (1..indications.len())
            .for_each(|next| indications[next - 1].Next = &raw mut indications[next]);
        Self { indications, _mdls: mdls, _from: from, datagrams }
    }
}

impl Drop for List {
    /// A use after this reads nonsense.
    fn drop(&mut self) {
        let pieces = self.datagrams.iter_mut().flat_map(|datagram| &mut datagram.pieces);
        pieces.for_each(|piece| std::hint::black_box(piece).fill(0xDD));
    }
}

impl Socket {
    /// `segment_bytes` is what the system says of packets that it has put in one datagram. Every
    /// other list has its packets cut in two.
    pub(super) fn indicate(
        &self,
        (from, to, ip): (SocketAddr, IpAddr, IpFields),
        datagrams: &[&[&[u8]]],
        segment_bytes: Option<u32>,
    ) {
        let octets = match to {
            IpAddr::V4(to) => to.octets().to_vec(),
            IpAddr::V6(to) => to.octets().to_vec(),
        };
        let destination =
            control_message(self.level(), IP_PKTINFO, &[&octets[..], &[0; 4]].concat());
        let destination = self.options().multicast.tells_destination.then_some(destination);
        let segment = segment_bytes
            .map(|bytes| control_message(IPPROTO_UDP, UDP_COALESCED_INFO, &bytes.to_ne_bytes()));
        let control: Vec<_> = destination
            .into_iter()
            .chain([self.show_fields(ip)])
            .chain(segment)
            .flatten()
            .collect();
        let is_cut = LISTS.fetch_add(1, SeqCst).is_multiple_of(2);
        let cut = |packet: &&[u8]| {
            let (front, back) = packet.split_at(packet.len() / 3);
            if is_cut { vec![front.to_vec(), back.to_vec()] } else { vec![packet.to_vec()] }
        };
        let datagram = |packets: &&[&[u8]]| Datagram {
            pieces: packets.iter().flat_map(cut).collect(),
            control: control.clone(),
        };
        self.show(from, datagrams.iter().map(datagram).collect());
    }

    /// Windows names the peer, and quotes nothing.
    pub(super) fn indicate_closed_port(&self, peer: SocketAddr) {
        let (protocol, kind_and_code) = if self.is_ipv4 { (1_u32, [3, 3]) } else { (58, [1, 4]) };
        let error = [&protocol.to_ne_bytes()[..], &[0; 4], &kind_and_code, &[0; 2]].concat();
        if self.options().tells_errors {
            let control = control_message(self.level(), IP_RECVERR, &error);
            self.show(peer, vec![Datagram { pieces: vec![vec![]], control }]);
        }
    }

    fn show(&self, from: SocketAddr, datagrams: Vec<Datagram>) {
        let is_receiving = self.is_receiving.read();
        if !*is_receiving || datagrams.is_empty() {
            return;
        }
        let mut list = List::new(from, datagrams);
        let (first, context) =
            (list.indications.as_mut_ptr(), with_exposed_provenance_mut(self.context));
        // First, since another thread may release it before the callback has returned.
        LENT.lock().insert(first.addr(), (self.handle, list));
        // SAFETY: the driver gave this callback and context for this socket.
        let status = as_driver(DISPATCH, || unsafe { (self.on_receive)(context, 8, first) });
        if Status(status.cast_unsigned()) != Status::PENDING {
            // A raw socket is also shown what the UDP socket gets.
            LISTS_COPIED.fetch_add(usize::from(!self.is_raw), SeqCst);
            let _ = require(status == 0, Rule::BadArgument, "refusing data is not modelled");
            self.take_back(first);
        }
    }

    pub(super) fn take_back(&self, list: *mut WSK_DATAGRAM_INDICATION) {
        let lent = LENT.lock().remove(&list.addr());
        let is_its = lent.is_some_and(|(socket, _)| socket == self.handle);
        let _ = require(is_its, Rule::NotOwner, "a list was released that its socket has not lent");
    }

    pub(super) fn has_lent(&self) -> bool {
        LENT.lock().values().any(|(socket, _)| *socket == self.handle)
    }
}
