//! The data path of unreliable connections and datagram queue pairs.

use alloc::vec::Vec;
use core::time::Duration;

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Counter, Handle, QpAttributes, QpKind, QpState, Status};
use winverbs_framework::network::{AddressHeader, Flow, instance};
use winverbs_framework::{Instant, Passive, Platform, Shared};
use winverbs_roce::rc::{Path, SendWork};
use winverbs_roce::unreliable::{Dropped, Receiver, Sender, Stop, Target, receive_datagram};
use winverbs_roce::wire::{Deth, Transport, routing_header};
use winverbs_roce::{Mtu, Psn};

use super::rings::RingVisit;
use super::segments::Ticket;

use super::transmit::BATCH_BUDGET;
use super::{Inner, Owner, Qp, QueuePairs};
use crate::device::Socket;
use crate::device::adapter::Adapter;
use crate::path::address_handle::{AddressHandle, DatagramPath};
use crate::path::arrivals::Arrived;
use crate::path::output::Departure;
use crate::path::pacing::Pacer;

/// In a send's queue key, this stands for the queue pair's own. Only the privileged may own one.
pub(crate) const CONTROLLED_QKEY: u32 = 1 << 31;

/// From "ready to receive" until reset.
pub(super) struct Unreliable<P: Platform> {
    /// From "ready to send".
    pub(super) sender: Option<Sender<Ticket>>,
    pub(super) remote: Remote<P>,
}

/// Whom the queue pair talks to.
pub(super) enum Remote<P: Platform> {
    One {
        receiver: Receiver,
        mtu: Mtu,
        path: Shared<DatagramPath<P>>,
    },
    /// The sockets let other machines reach the queue pair.
    Anyone {
        sockets: Vec<Socket<P>>,
    },
}

/// What has to be done next, without the lock.
enum Next<'a, P: Platform> {
    /// The pacer's question follows the batch.
    Send {
        path: Shared<DatagramPath<P>>,
        departure: Option<Departure<'a>>,
        question: Option<u64>,
    },
    FindPath(Shared<AddressHandle<P>>, u16),
    Again,
    RestUntil(Instant),
}

/// The address handle and the instance that a datagram is for. One batch has one.
fn addressee(work: &SendWork<Ticket>) -> (Handle, u16) {
    (Handle(work.remote_address), instance::of_qp(work.compare as u32))
}

impl<P: Platform> Unreliable<P> {
    /// Tells whether the queue pair must fail. The error is the counter of the reason for dropping
    /// the packet.
    #[inline(never)]
    pub(super) fn receive(
        &mut self,
        adapter: &Adapter<P>,
        attributes: &QpAttributes,
        (flow, arrived): (&Flow, &Arrived<'_>),
        visit: &mut RingVisit<'_, P>,
    ) -> Result<bool, Counter> {
        let (packet, AddressHeader { source, destination, ip }) =
            (&arrived.packet, arrived.addresses(flow)?);
        let check_pkey = || adapter.check_pkey(attributes.pkey_index, packet.headers.pkey);
        let is_ours = || destination.is_multicast() || adapter.has_address(destination);
        let taken = match (&mut self.remote, packet.headers.opcode.transport) {
            (Remote::One { receiver, mtu, path }, Transport::Unreliable)
                if path.destination.is_source_of(flow) =>
            {
                check_pkey()?;
                receiver.handle_packet(packet, *mtu, visit)
            }
            (Remote::Anyone { .. }, Transport::Datagram) if is_ours() => {
                check_pkey()?;
                let header = routing_header(
                    (source, destination),
                    (arrived.identification, ip),
                    arrived.bytes,
                );
                visit.state.note_datagram(source.is_ipv4());
                receive_datagram(packet, &header, attributes.qkey, visit)
            }
            _ => return Err(Counter::Misdirected),
        };
        if let Err(Dropped::Because(reason)) = taken { Err(reason) } else { Ok(taken.is_err()) }
    }
}

impl<P: Platform> Qp<P> {
    pub(super) fn new_unreliable(
        &self,
        irql: &Passive,
        qps: &QueuePairs<P>,
        attributes: &QpAttributes,
    ) -> Result<Unreliable<P>, Status> {
        if self.kind == QpKind::Datagram {
            let sockets = qps.open_addresses(irql, &self.adapter)?;
            return Ok(Unreliable { sender: None, remote: Remote::Anyone { sockets } });
        }
        let (mtu, source) = (self.path_mtu(attributes)?, self.local_address(attributes)?);
        let addresses =
            AddressHeader { source, destination: attributes.peer_gid.address(), ip: attributes.ip };
        let instance = instance::of_qp(attributes.peer_qp);
        let path = DatagramPath::find(irql, qps, self.adapter.interface, addresses, instance)?;
        let receiver = Receiver::new(Psn::new(attributes.receive_psn));
        Ok(Unreliable { sender: None, remote: Remote::One { receiver, mtu, path } })
    }

    /// Has a datagram queue pair follow its port's addresses.
    pub(super) fn refresh_sockets(&self, irql: &Passive, qps: &QueuePairs<P>) {
        if self.kind == QpKind::Datagram
            && self.inner.lock().unreliable.is_some()
            && let Ok(new) = qps.open_addresses(irql, &self.adapter)
            && let Some(Unreliable { remote: Remote::Anyone { sockets }, .. }) =
                self.inner.lock().unreliable.as_deref_mut()
        {
            *sockets = new;
        }
    }

    #[inline(never)]
    pub(super) fn transmit_unreliable(&self, irql: &Passive, qps: &QueuePairs<P>) {
        let mut inner = self.inner.lock();
        if inner.is_transmitting {
            return self.deliver(qps, inner);
        }
        let mut resting_until = None;
        for _ in 0..BATCH_BUDGET {
            let next = self.build_unreliable(qps, &mut inner);
            let next = next.unwrap_or_else(|wait| Next::RestUntil(qps.host.now() + wait));
            inner.fail_if(false);
            if let Next::RestUntil(instant) = next {
                resting_until = Some(instant);
                break;
            }
            inner.is_transmitting = true;
            drop(inner);
            let result = carry_out(irql, qps, next);
            inner = self.inner.lock();
            inner.is_transmitting = false;
            if result.is_err() {
                inner.fault_current_send();
            }
        }
        let wake_at = resting_until.unwrap_or_else(|| qps.host.now());
        qps.timers.set(&qps.host, &mut inner.timer, wake_at);
        self.deliver(qps, inner);
    }

    #[inline]
    fn build_unreliable<'a>(
        &self,
        qps: &'a QueuePairs<P>,
        inner: &mut Inner<P>,
    ) -> Result<Next<'a, P>, Duration> {
        let again_if =
            |again| Ok(if again { Next::Again } else { Next::RestUntil(Instant::NEVER) });
        if matches!(inner.state, QpState::Error | QpState::SendError) {
            return again_if(inner.flush());
        }
        let Inner { unreliable, source, attributes, .. } = inner;
        let (
            Some(Unreliable { sender: Some(sender), remote }),
            Some(rings),
            Owner::Provider(owner),
        ) = (unreliable.as_deref_mut(), source.rings(), &self.owner)
        else {
            return again_if(false);
        };
        // The work says which ring to take, and that has to be taken before the memory.
        let first = rings.visit(|visit| {
            sender.note_sent(visit);
            sender.current(visit).map(|work| addressee(work))
        });
        let Some(first @ (handle, instance)) = first else {
            return again_if(rings.state.is_broken);
        };
        let (path, mtu, header) = match remote {
            Remote::One { path, mtu, .. } => (path.clone(), *mtu, None),
            Remote::Anyone { .. } => {
                let address = owner.addresses.read().get(&handle).cloned();
                let Some(address) = address.filter(|address| address.pd == rings.state.domain.pd)
                else {
                    inner.fault_current_send();
                    return again_if(true);
                };
                let Some(path) = address.path(instance) else {
                    return Ok(Next::FindPath(address, instance));
                };
                let header = path.address_header().map(AddressHeader::encode);
                (path, self.adapter.mtu(), header)
            }
        };
        let (destination, now) = (&path.destination, qps.host.now());
        let is_paced = path.is_paced && !destination.is_gone();
        let mut room = u64::MAX;
        if is_paced {
            let mut pacer = destination.pacer.lock();
            room = pacer.room(now);
            if room == 0 {
                let (question, again_at) = pacer.wait(now, self.number);
                drop(pacer);
                rings.visit(|visit| visit.silence_doorbell());
                return Ok(match question {
                    Some(_) => Next::Send { path, departure: None, question },
                    None => Next::RestUntil(again_at),
                });
            }
        }
        let mut target = Target {
            path: Path {
                peer_qp: attributes.peer_qp,
                pkey: self.adapter.pkey(attributes.pkey_index),
                mtu,
            },
            prefix: header.as_ref().map_or(&[], |header| header),
            deth: None,
        };
        let mut output = qps.output(&destination.route, self.number)?;
        let (mut spent, mut stop) = (0, None);
        let (packets, departure) = rings.visit(|visit| {
            let mut batch = output.batch();
            while let Some(work) = sender.current(visit).filter(|_| spent < room && stop.is_none())
            {
                if self.kind == QpKind::Datagram {
                    if addressee(work) != first {
                        break;
                    }
                    let wants_own = work.remote_key & CONTROLLED_QKEY != 0;
                    let qkey = if wants_own { attributes.qkey } else { work.remote_key };
                    target.path.peer_qp = work.compare as u32;
                    target.deth = Some(Deth { qkey, source_qp: self.number });
                }
                match sender.push(&target, visit, &mut batch) {
                    Ok(bytes) => spent += Pacer::cost(&destination.route.window, bytes),
                    Err(why) => stop = Some(why),
                }
            }
            let sizes = batch.sizes();
            (sizes.packets, output.finish(sizes))
        });
        rings.state.counters.add_sent(packets);
        if stop == Some(Stop::Failed) {
            inner.enter(QpState::SendError);
        }
        let question = is_paced.then(|| destination.pacer.lock().spend(now, spent)).flatten();
        Ok(Next::Send { path, departure, question })
    }
}

fn carry_out<P: Platform>(
    irql: &Passive,
    qps: &QueuePairs<P>,
    next: Next<'_, P>,
) -> Result<(), Status> {
    match next {
        Next::Send { path, departure, question } => {
            let route = &path.destination.route;
            departure
                .into_iter()
                .for_each(|departure| qps.dispatch(irql, (route, path.carriage()), departure));
            question.into_iter().for_each(|sent| qps.ask_for_room(irql, route, sent));
            Ok(())
        }
        Next::FindPath(address, instance) => address.find_path(irql, qps, instance),
        Next::Again | Next::RestUntil(_) => Ok(()),
    }
}

impl<P: Platform> Inner<P> {
    pub(super) fn unreliable_sender(&self) -> Option<&Sender<Ticket>> {
        self.unreliable.as_ref()?.sender.as_ref()
    }

    fn fault_current_send(&mut self) {
        if let Some(Unreliable { sender: Some(sender), .. }) = self.unreliable.as_deref_mut()
            && sender.is_busy()
            && let Some(rings) = self.source.rings()
        {
            rings.visit(|visit| sender.fail(WorkStatus::LocalOperation, visit));
            self.enter(QpState::SendError);
        }
    }
}
