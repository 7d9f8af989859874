//! The life of two queue pairs: how they meet, and how they part. Holds the model of the CM.

use std::net::IpAddr;
use std::sync::Arc;

use winverbs_abi::ring::{MULTICAST_QP, SendEntry};
use winverbs_abi::{
    Cancel, ConnectParameters, CqNotify, Destroy, EndpointAccept, EndpointConnect, EndpointReject,
    Handle, PrivateData, QpAttach, QpKind, QpState, Status,
};
use winverbs_embedded::request::Operation;
use winverbs_sim::{Link, Terms};

use crate::end::{End, Layout};
use crate::run::Seen;
use crate::traffic::Traffic;

/// Where one side of a connection is. Each wait holds its request.
#[derive(Clone)]
enum Step {
    Idle,
    AwaitsRequest(Arc<Operation>),
    AwaitsReply(Arc<Operation>),
    Accepts(Arc<Operation>),
    /// With the wait for the peer's disconnect, unless it was connected by hand.
    Up(Option<Arc<Operation>>),
    Disconnects(Arc<Operation>),
    Over,
}

pub(crate) struct Talk {
    /// The active side first.
    pub(crate) ends: [End; 2],
    pub(crate) is_disturbed: bool,
    steps: [Step; 2],
    endpoints: [Handle; 2],
    listener: Handle,
    port: u16,
    terms: Terms,
    layout: Layout,
    datagrams: [Option<SendEntry>; 2],
    will_reject: bool,
}

impl Talk {
    pub(crate) fn new(
        ends: [End; 2],
        layout: Layout,
        port: u16,
        random: &mut fastrand::Rng,
    ) -> Self {
        let mut terms = Terms::default();
        (terms.0.mtu, terms.0.gid_index) = (256 << random.u8(..5), random.u16(..2));
        (terms.0.initiator_depth, terms.0.responder_resources) = [random.u8(1..5); 2].into();
        let mut talk = Self {
            ends,
            is_disturbed: false,
            steps: [Step::Idle, Step::Idle],
            endpoints: [Handle::NONE; 2],
            listener: Handle::NONE,
            port,
            terms,
            layout,
            datagrams: [None; 2],
            will_reject: false,
        };
        if talk.ends[0].side.kind == QpKind::Reliable && random.u8(..4) != 0 {
            talk.will_reject = random.u8(..12) == 0;
            talk.listen();
        } else {
            talk.connect_by_hand(random.bool());
        }
        talk
    }

    fn address(&self, side: usize) -> IpAddr {
        let node = &self.ends[side].side.client.node;
        [node.ipv4, node.ipv6][usize::from(self.terms.0.gid_index)]
    }

    fn link(&self, side: usize) -> Link<'_> {
        Link { side: &self.ends[side].side, endpoint: self.endpoints[side] }
    }

    fn connect_by_hand(&mut self, multicasts: bool) {
        for (own, peer) in [(0, 1), (1, 0)] {
            let (side, to) = (&self.ends[own].side, &self.ends[peer].side);
            side.connect_by_hand(to, self.terms);
            if side.kind == QpKind::Datagram {
                let group = IpAddr::from([239, own as u8, 0, self.port as u8]);
                let (address, qp) = if multicasts {
                    (group, MULTICAST_QP)
                } else {
                    (self.address(peer), to.number)
                };
                to.client.call(QpAttach { qp: to.qp, group: group.into() }).unwrap();
                self.datagrams[own] = Some(side.datagram(address, qp, self.terms.0.qkey));
            }
            (self.steps[own], self.ends[own].may_send) = (Step::Up(None), true);
        }
    }

    fn listen(&mut self) {
        let [client, server] = self.ends.each_ref().map(|end| &end.side);
        [client, server].iter().for_each(|side| side.move_to(QpState::Init, self.terms.0).unwrap());
        let (listener, spare) = (server.listen(self.address(1), self.port, 4), server.spare());
        self.steps[1] = Step::AwaitsRequest(listener.get_request(spare).operation());
        self.endpoints = [client.resolve(self.address(1), self.port).endpoint, spare.endpoint];
        self.listener = listener.endpoint;
    }

    fn parameters(&self, side: usize) -> ConnectParameters {
        ConnectParameters {
            mtu: self.terms.0.mtu,
            responder_resources: self.terms.0.responder_resources,
            initiator_depth: self.terms.0.initiator_depth,
            data: self.greeting(side),
            ..self.link(side).parameters()
        }
    }

    fn greeting(&self, side: usize) -> PrivateData {
        PrivateData::new(format!("side {side} of {}", self.port).as_bytes()).unwrap()
    }

    #[track_caller]
    fn assert_greeted(&self, side: usize) {
        assert_eq!(self.link(side).info().data.bytes, self.greeting(1 - side).bytes);
    }

    fn accept(&self, side: usize) -> Step {
        let accept = EndpointAccept { parameters: self.parameters(side) };
        Step::Accepts(self.ends[side].side.client.start(accept).operation())
    }

    pub(crate) fn traffic<'a>(&'a mut self, side: usize, seen: &'a Seen) -> Traffic<'a> {
        let [own, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let (layout, mtu) = (self.layout, self.terms.0.mtu.into());
        Traffic { own, peer, layout, mtu, is_disturbed: &mut self.is_disturbed, seen }
    }

    /// Does one thing that this side can do now, and tells whether there was any.
    pub(crate) fn act(&mut self, side: usize, random: &mut fastrand::Rng, seen: &Seen) -> bool {
        let (datagram, first) = (self.datagrams[side], random.u8(..4));
        (first..first + 4).any(|choice| match choice % 4 {
            0 if self.ends[side].can_post_send() => {
                self.traffic(side, seen).post_send(datagram, random);
                true
            }
            1 if self.ends[side].can_post_receive() => {
                self.traffic(side, seen).post_receive(random);
                true
            }
            2 => self.traffic(side, seen).poll(),
            3 => !self.ends[side].is_gone && self.go_on(side, seen),
            _ => false,
        })
    }

    /// The request that this side waits for.
    pub(crate) fn awaited(&self, side: usize) -> Option<&Arc<Operation>> {
        match &self.steps[side] {
            Step::Idle | Step::Over | Step::Up(None) => None,
            Step::AwaitsRequest(request)
            | Step::AwaitsReply(request)
            | Step::Accepts(request)
            | Step::Up(Some(request))
            | Step::Disconnects(request) => Some(request),
        }
    }

    fn go_on(&mut self, side: usize, seen: &Seen) -> bool {
        let status = self.awaited(side).map(|request| request.status());
        let client = self.ends[side].side.client.clone();
        self.steps[side] = match (self.steps[side].clone(), status) {
            (Step::Idle, _) => {
                let connect = EndpointConnect { parameters: self.parameters(side) };
                Step::AwaitsReply(client.start(connect).operation())
            }
            (_, None | Some(Status::PENDING)) => return false,
            (Step::AwaitsRequest(_), Some(Status::SUCCESS)) => {
                client.call(Destroy { object: self.listener }).unwrap();
                self.answer_request(side)
            }
            (Step::AwaitsReply(_), Some(Status::SUCCESS)) => {
                assert!(!self.will_reject, "a rejected connect succeeded");
                if !self.is_disturbed {
                    self.assert_greeted(side);
                }
                self.accept(side)
            }
            (Step::AwaitsReply(_), Some(Status::CONNECTION_REFUSED))
                if self.will_reject && !self.is_disturbed =>
            {
                // If the rejection was lost, the repeated request is refused as stale.
                if self.link(side).info().reject_reason == 28 {
                    self.assert_greeted(side);
                    seen.note("a rejection");
                }
                self.abandon(side)
            }
            (Step::Accepts(_), Some(Status::SUCCESS)) => {
                seen.note("a connection");
                self.ends[side].may_send = true;
                Step::Up(Some(self.link(side).notify_disconnect().operation()))
            }
            (Step::Up(_), Some(Status::SUCCESS)) => {
                assert!(self.is_disturbed, "a disconnect that nobody asked for");
                self.disconnect(side)
            }
            (Step::Disconnects(_), Some(Status::SUCCESS)) => {
                seen.note("a disconnect");
                self.abandon(side)
            }
            (_, Some(status)) => {
                let statuses =
                    [0, 1].map(|side| self.awaited(side).map(|request| request.status()));
                self.is_disturbed |= statuses.contains(&Some(Status::INSUFFICIENT_RESOURCES));
                assert!(self.is_disturbed, "side {side} fails with {status:?} for no cause");
                self.abandon(side)
            }
        };
        true
    }

    fn answer_request(&mut self, side: usize) -> Step {
        if !self.is_disturbed {
            self.assert_greeted(side);
        }
        if !self.will_reject {
            return self.accept(side);
        }
        let reject = EndpointReject { endpoint: self.endpoints[side], data: self.greeting(side) };
        assert!(self.ends[side].side.client.call(reject).is_ok() || self.is_disturbed);
        self.abandon(side)
    }

    fn disconnect(&mut self, side: usize) -> Step {
        self.is_disturbed = true;
        Step::Disconnects(self.link(side).disconnect().operation())
    }

    /// Ends the endpoint and fails the queue pair, which flushes its work.
    fn abandon(&mut self, side: usize) -> Step {
        self.ends[side].has_quit = true;
        let client = self.ends[side].side.client.clone();
        if self.endpoints[side] != Handle::NONE {
            self.link(side).destroy();
        }
        if side == 1 {
            // It has gone already if it took a request.
            let _ = client.call(Destroy { object: self.listener });
        }
        self.ends[side].side.move_to(QpState::Error, self.terms.0).unwrap();
        self.ends[side].may_send = true;
        Step::Over
    }

    /// Ends one side's part in an orderly way, whatever it is doing.
    pub(crate) fn hang_up(&mut self, side: usize) {
        self.is_disturbed = true;
        self.steps[side] = match self.steps[side] {
            _ if self.ends[side].is_gone => return,
            Step::Over | Step::Disconnects(_) => return,
            Step::Up(Some(_)) => self.disconnect(side),
            _ => self.abandon(side),
        };
    }

    pub(crate) fn disrupt(&mut self, side: usize, random: &mut fastrand::Rng, seen: &Seen) {
        if self.ends[side].is_gone {
            return;
        }
        self.is_disturbed = true;
        let (end, client) = (&self.ends[side], self.ends[side].side.client.clone());
        match random.u8(..7) {
            0 => self.awaited(side).into_iter().for_each(|request| request.cancel()),
            1 => _ = client.call(Cancel { object: self.endpoints[side] }),
            2 if end.is_open_to_peer => {
                client.call(Destroy { object: end.open.handle }).unwrap();
                self.traffic(side, seen).revoke_peers_access();
            }
            3 => {
                client.call(Destroy { object: end.side.qp }).unwrap();
                let _ = client.call(Destroy { object: self.endpoints[side] });
                let _ = client
                    .call(Destroy { object: if side == 1 { self.listener } else { Handle::NONE } });
                self.note_gone(side, seen);
            }
            4 => {
                let wait = client.start(CqNotify { cq: end.side.cq, ..<_>::default() });
                if client.call(Cancel { object: end.side.cq }).is_ok() {
                    assert_ne!(wait.status(), Status::PENDING, "a wait has outlived its cancel");
                }
            }
            _ => self.hang_up(side),
        }
    }

    /// The driver has let go of this end, and so must never touch it again.
    pub(crate) fn note_gone(&mut self, side: usize, seen: &Seen) {
        self.is_disturbed = true;
        self.traffic(side, seen).poll();
        let end = &mut self.ends[side];
        end.is_gone = true;
        end.shadow.freeze(end.side.memory.span());
        assert!(self.awaited(side).is_none_or(|request| request.status() != Status::PENDING));
    }

    /// The faults have stopped and the world has come to rest.
    pub(crate) fn assert_finished(&self) {
        for (side, end) in self.ends.iter().enumerate().filter(|(_, end)| !end.is_gone) {
            assert!(end.in_progress.is_empty(), "side {side} has work that never ends");
            let is_waiting = matches!(
                self.steps[side],
                Step::AwaitsReply(_) | Step::Accepts(_) | Step::Disconnects(_)
            );
            assert!(!is_waiting, "side {side} has a request that never ends");
            assert!(
                self.is_disturbed || end.works_posted == end.works_wanted,
                "side {side} is stuck"
            );
        }
    }

    /// Both sides have hung up, and the world has come to rest.
    pub(crate) fn assert_flushed(&mut self) {
        self.assert_finished();
        let (counter, atomics) = (
            self.layout.counter(),
            self.ends.each_ref().map(|end| end.atomics_done..=end.atomics_posted),
        );
        for (end, peers_atomics) in self.ends.iter_mut().zip(atomics.into_iter().rev()) {
            let is_flushed = end.receives_ended == end.receives_posted;
            assert!(is_flushed || end.is_gone || end.shares_receives, "a receive never ends");
            let count = u64::from_ne_bytes(end.side.read(counter, 8).try_into().unwrap());
            assert!(
                peers_atomics.contains(&count),
                "{count} atomics were done of {peers_atomics:?}"
            );
            end.shadow.freeze(end.side.memory.span());
        }
    }
}
