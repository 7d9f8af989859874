//! State transitions of a queue pair.

use core::net::IpAddr;

use winverbs_abi::{
    Access, IpFields, QpAttributes, QpEvents, QpKind, QpMask, QpState, Status, limits,
};
use winverbs_framework::heap::{self, Owned};
use winverbs_framework::network::instance;
use winverbs_framework::network::{Network, Recipient, Route};
use winverbs_framework::{Passive, Platform};
use winverbs_roce::rc::{Path, Remote as RemoteTerms, RetryPolicy, Terms, Transport};
use winverbs_roce::unreliable::Sender;
use winverbs_roce::wire::Reception;
use winverbs_roce::{Mtu, Psn};

use super::unreliable::{Remote, Unreliable};
use super::{Inner, Qp, QueuePairs, Reliable, WindowTurn};
use crate::device::Socket;
use crate::device::adapter::PORT;

impl<P: Platform> Qp<P> {
    /// Takes the queue pair through to "ready to send" for a connection. If it is there for that
    /// connection already, as after a cancelled accept, it stays as it is.
    pub(crate) fn connect(
        &self,
        irql: &Passive,
        qps: &QueuePairs<P>,
        attributes: &QpAttributes,
        local_address: IpAddr,
        (connection, peer_is_winverbs): (u32, bool),
    ) -> Result<(), Status> {
        self.check_reliable()?;
        let is_ours = |reliable: &Reliable<P>| reliable.made_for == Some(connection);
        if self.inner.lock().is_ready_to_send_on(is_ours) {
            return Ok(());
        }
        let mut reliable = self.new_reliable(irql, qps, attributes, local_address)?;
        (reliable.made_for, reliable.peer_is_winverbs) = (Some(connection), peer_is_winverbs);
        let mut inner = self.inner.lock();
        if !matches!(inner.state, QpState::Reset | QpState::Init) {
            return Err(Status::QP_TRANSITION_ILLEGAL);
        }
        // The caller's choice among equal keys stands.
        let mut attributes = *attributes;
        let chosen = inner.attributes.pkey_index;
        if self.adapter.pkey(chosen) == self.adapter.pkey(attributes.pkey_index) {
            attributes.pkey_index = chosen;
        }
        inner.advance(QpState::ReadyToSend, attributes, Some(reliable))
    }

    pub(crate) fn check_connectable(&self) -> Result<(), Status> {
        self.check_reliable()?;
        let is_unused = matches!(self.inner.lock().state, QpState::Reset | QpState::Init);
        if is_unused { Ok(()) } else { Err(Status::QP_TRANSITION_ILLEGAL) }
    }

    fn check_reliable(&self) -> Result<(), Status> {
        if self.kind == QpKind::Reliable { Ok(()) } else { Err(Status::WRONG_QP_KIND) }
    }

    /// Has the next packet reported as proof that the connection is established.
    pub(crate) fn await_first_packet(&self, connection: u32) {
        self.inner.lock().awaiting_first_packet = Some(connection);
    }

    pub(crate) fn handle_adapter_change(&self, irql: &Passive, qps: &QueuePairs<P>) {
        let address = self.inner.lock().local_address();
        let has_lost_address = address.is_some_and(|address| !self.adapter.has_address(address));
        if !has_lost_address && self.adapter.check_present().is_ok() {
            return self.refresh_sockets(irql, qps);
        }
        self.fail_fatally(irql, qps);
    }

    pub(crate) fn fail_fatally(&self, irql: &Passive, qps: &QueuePairs<P>) {
        self.stop(irql, qps, |inner| {
            let is_in_use = !matches!(inner.state, QpState::Reset | QpState::Error);
            is_in_use.then(|| inner.source.report(QpEvents::FATAL)).map(|()| QpState::Error)
        });
    }

    pub(crate) fn modify(
        &self,
        irql: &Passive,
        qps: &QueuePairs<P>,
        mask: QpMask,
        given: &QpAttributes,
    ) -> Result<(), Status> {
        let (to, attributes) = self.inner.lock().plan(self.kind, mask, given)?;
        if matches!(to, QpState::Reset | QpState::Error) {
            let mut planned = Ok(());
            self.stop(irql, qps, |inner| {
                planned = inner.plan(self.kind, mask, given).map(drop);
                planned.ok().map(|()| to)
            });
            return planned;
        }
        self.adapter.check_present()?;
        // Finding the route may sleep, so the plan is made again under the lock.
        let (mut reliable, mut unreliable) = (None, None);
        if to == QpState::ReadyToReceive && self.kind == QpKind::Reliable {
            let local = self.local_address(&attributes)?;
            reliable = Some(self.new_reliable(irql, qps, &attributes, local)?);
        } else if to == QpState::ReadyToReceive {
            unreliable = Some(heap::own(self.new_unreliable(irql, qps, &attributes)?)?);
        }
        let mut inner = self.inner.lock();
        let (to, attributes) = inner.plan(self.kind, mask, given)?;
        inner.advance(to, attributes, reliable)?;
        if unreliable.is_some() {
            inner.unreliable = unreliable;
        }
        drop(inner);
        self.serve(irql, qps);
        Ok(())
    }

    pub(super) fn local_address(&self, attributes: &QpAttributes) -> Result<IpAddr, Status> {
        self.adapter.gid(attributes.gid_index).ok_or(Status::INVALID_ADDRESS)
    }

    /// Checks the path of a connection, and returns its MTU.
    pub(super) fn path_mtu(&self, attributes: &QpAttributes) -> Result<Mtu, Status> {
        let mtu = Mtu::from_bytes(attributes.mtu).ok_or(Status::INVALID_PARAMETER)?;
        if attributes.peer_gid.address().is_multicast() {
            return Err(Status::NETWORK_UNREACHABLE);
        }
        if mtu > self.adapter.mtu() { Err(Status::MTU_LIMIT) } else { Ok(mtu) }
    }

    fn new_reliable(
        &self,
        irql: &Passive,
        qps: &QueuePairs<P>,
        attributes: &QpAttributes,
        local_address: IpAddr,
    ) -> Result<Owned<Reliable<P>>, Status> {
        let mtu = self.path_mtu(attributes)?;
        let peer = attributes.peer_gid.address();
        let recipient = Recipient::Instance(instance::of_qp(attributes.peer_qp));
        let interface = self.adapter.interface;
        let route = qps.host.network().route(irql, interface, local_address, peer, recipient)?;
        self.reliable_on(qps, (route, mtu), attributes, local_address)
    }

    /// Not inlined, to keep the transport off the stack while the route is found.
    #[inline(never)]
    fn reliable_on(
        &self,
        qps: &QueuePairs<P>,
        (route, mtu): (Route<Socket<P>>, Mtu),
        attributes: &QpAttributes,
        local_address: IpAddr,
    ) -> Result<Owned<Reliable<P>>, Status> {
        let peer_qp = attributes.peer_qp;
        let path = Path { peer_qp, pkey: self.adapter.pkey(attributes.pkey_index), mtu };
        let (expected, resources) =
            (Psn::new(attributes.receive_psn), attributes.responder_resources);
        let may_delay_acks = qps.host.network().may_delay_acks(&route);
        let remote = (!route.is_local).then(|| {
            let (room, sees_marks) = (route.window.bytes, qps.host.network().sees_marks(&route));
            RemoteTerms { reception: Reception { room, sees_marks }, budget: qps.budget.clone() }
        });
        let responding = (resources, attributes.rnr_timer);
        heap::own(Reliable {
            ip: if route.is_local { IpFields::DEFAULT } else { attributes.ip },
            transport: Transport::new(path, expected, responding, may_delay_acks, remote)?,
            destination: qps.destinations.lease(qps.host.network(), route, mtu)?,
            local_address,
            charged: 0,
            turn: WindowTurn::NotNeeded,
            made_for: None,
            peer_is_winverbs: false,
            last_probe: 0,
        })
    }
}

impl<P: Platform> Inner<P> {
    fn is_ready_to_send_on(&self, wanted: impl FnOnce(&Reliable<P>) -> bool) -> bool {
        self.state == QpState::ReadyToSend && self.reliable.as_deref().is_some_and(wanted)
    }

    fn local_address(&self) -> Option<IpAddr> {
        match self.unreliable.as_deref() {
            Some(Unreliable { remote: Remote::One { path, .. }, .. }) => {
                Some(path.addresses.source)
            }
            _ => self.reliable.as_ref().map(|reliable| reliable.local_address),
        }
    }

    /// Checks a change, and returns the state and the attributes that it leads to.
    fn plan(
        &self,
        kind: QpKind,
        mask: QpMask,
        given: &QpAttributes,
    ) -> Result<(QpState, QpAttributes), Status> {
        let to = match mask.contains(QpMask::STATE) {
            true => QpState::from_code(given.state).ok_or(Status::INVALID_PARAMETER)?,
            false => self.state,
        };
        let (required, optional) =
            QpMask::for_kind(kind, self.state, to).ok_or(Status::QP_TRANSITION_ILLEGAL)?;
        if !mask.contains(required) {
            return Err(Status::QP_ATTRIBUTE_MISSING);
        }
        if !(required | optional).contains(mask) {
            return Err(Status::QP_ATTRIBUTE_UNEXPECTED);
        }
        let is_unexpected =
            mask.contains(QpMask::EXPECTED_STATE) && given.expected_state != self.state as u8;
        if is_unexpected || (to == QpState::SendDrained && self.attributes.is_draining != 0) {
            return Err(Status::INVALID_DEVICE_STATE);
        }
        let mut new = self.attributes;
        new.is_draining =
            u8::from((self.state, to) == (QpState::ReadyToSend, QpState::SendDrained));
        macro_rules! take {
            ($($bit:ident $field:ident $(<= $most:expr => $status:ident)?,)*) => {$(
                if mask.contains(QpMask::$bit) {
                    $(if given.$field > $most { return Err(Status::$status) })?
                    new.$field = given.$field;
                }
            )*};
        }
        take! {
            ACCESS access <= Access::all().bits() => INVALID_PARAMETER,
            PKEY_INDEX pkey_index <= limits::PKEYS - 1 => INVALID_PARAMETER_2,
            PORT port,
            QKEY qkey,
            NOTIFY_WHEN_DRAINED notify_when_drained <= 1 => INVALID_PARAMETER,
            PATH peer_gid,
            PATH gid_index,
            PATH ip,
            MTU mtu,
            PEER_QP peer_qp <= 0xFF_FFFF => INVALID_PARAMETER,
            RECEIVE_PSN receive_psn,
            SEND_PSN send_psn,
            ACK_TIMEOUT ack_timeout <= 31 => INVALID_PARAMETER,
            RNR_TIMER rnr_timer <= 31 => INVALID_PARAMETER,
            RETRY_COUNT retry_count <= 7 => INVALID_PARAMETER,
            RNR_RETRY_COUNT rnr_retry_count <= 7 => INVALID_PARAMETER,
            INITIATOR_DEPTH initiator_depth <= limits::READ_DEPTH => READ_DEPTH_LIMIT,
            RESPONDER_RESOURCES responder_resources <= limits::READ_DEPTH => READ_DEPTH_LIMIT,
        }
        if mask.contains(QpMask::PORT) && new.port != PORT {
            return Err(Status::INVALID_PARAMETER_1);
        }
        new.ip = new.ip.cleaned();
        Ok((to, new))
    }

    /// Enters a working state, with a new transport if it needs one. A failure changes nothing.
    fn advance(
        &mut self,
        to: QpState,
        attributes: QpAttributes,
        mut new_reliable: Option<Owned<Reliable<P>>>,
    ) -> Result<(), Status> {
        if self.is_destroyed {
            return Err(Status::NOT_FOUND);
        }
        let is_starting = to == QpState::ReadyToSend
            && matches!(self.state, QpState::Reset | QpState::Init | QpState::ReadyToReceive);
        let first = Psn::new(attributes.send_psn);
        if let Some(reliable) = new_reliable.as_deref_mut().or(self.reliable.as_deref_mut()) {
            // A drained requester holds nothing but its next number, so it can be made anew.
            if is_starting || (self.state, to) == (QpState::SendDrained, QpState::SendDrained) {
                let QpAttributes { ack_timeout, retry_count, rnr_retry_count, .. } = attributes;
                let Route { window, is_local, .. } = reliable.destination.route;
                let terms = Terms {
                    retry: RetryPolicy { ack_timeout, retry_count, rnr_retry_count },
                    initiator_depth: attributes.initiator_depth,
                    window,
                    // On this machine, the peer is one of ours.
                    peer_acks_unasked: is_local,
                };
                reliable.transport.start_sending(
                    reliable.transport.sequence_numbers().1.unwrap_or(first),
                    terms,
                )?;
            }
            reliable.transport.set_responding(attributes.responder_resources, attributes.rnr_timer);
        }
        if let Some(unreliable) = self.unreliable.as_mut().filter(|_| is_starting) {
            unreliable.sender = Some(Sender::new(first)?);
        }
        if new_reliable.is_some() {
            self.reliable = new_reliable;
        }
        self.attributes = attributes;
        self.enter(to);
        Ok(())
    }
}
