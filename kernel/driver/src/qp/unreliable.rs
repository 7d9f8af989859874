//! The data path of unreliable connections and datagram queue pairs.

use alloc::vec::Vec;
use core::net::IpAddr;

use winverbs_abi::ring::WorkStatus;
use winverbs_abi::{Counter, Handle, QpAttributes, QpKind, QpState, Status};
use winverbs_framework::network::Network;
use winverbs_framework::{Instant, Passive, Platform, Shared};
use winverbs_roce::rc::{Failed, Path, SendWork};
use winverbs_roce::unreliable::{Dropped, Receiver, Sender, Stop, Target, receive_datagram};
use winverbs_roce::wire::{Batch, Deth, Envelope, Transport, routing_header};
use winverbs_roce::{Mtu, Psn};

use super::segments::Ticket;
use super::transmit::{Arrived, BATCH_BUDGET};
use super::{Inner, Owner, Qp};
use crate::Driver;
use crate::ioctl::driver::Socket;
use crate::path::address_handle::{AddressHandle, DatagramPath};
use crate::path::pacing::Pacer;

/// In a send's queue key, this stands for the queue pair's own. Only the privileged may own one.
pub(super) const CONTROLLED_QKEY: u32 = 1 << 31;

/// From "ready to receive" until reset.
pub(super) struct Unreliable<P: Platform> {
    /// From "ready to send".
    pub(super) sender: Option<Sender<Ticket>>,
    pub(super) peer: Peer<P>,
}

pub(super) enum Peer<P: Platform> {
    One {
        receiver: Receiver,
        mtu: Mtu,
        way: Shared<DatagramPath<P>>,
    },
    /// The sockets let other machines reach the queue pair.
    Anyone {
        sockets: Vec<Socket<P>>,
    },
}

/// What has to be done next, without the lock.
enum Next<'a, P: Platform> {
    /// The batch may be empty. The question follows it.
    Send {
        way: Shared<DatagramPath<P>>,
        batch: Batch<'a>,
        question: Option<u64>,
    },
    FindPath(Shared<AddressHandle<P>>, u8),
    Again,
    RestUntil(Instant),
}

/// The address handle and the instance that a datagram is for. One batch has one.
fn addressee(work: &SendWork<Ticket>) -> (Handle, u8) {
    (Handle(work.remote_address), (work.compare >> 16) as u8)
}

impl<P: Platform> Qp<P> {
    pub(super) fn new_unreliable(
        &self,
        irql: &Passive,
        driver: &Driver<P>,
        attributes: &QpAttributes,
    ) -> Result<Unreliable<P>, Status> {
        if self.kind == QpKind::Datagram {
            let sockets = self.adapter.open_addresses(irql, driver)?;
            return Ok(Unreliable { sender: None, peer: Peer::Anyone { sockets } });
        }
        let (mtu, source) = (self.path_mtu(attributes)?, self.local_address(attributes)?);
        let addresses = Envelope { source, destination: attributes.peer_gid.address() };
        let instance = (attributes.peer_qp >> 16) as u8;
        let way = DatagramPath::find(irql, driver, self.adapter.interface, addresses, instance)?;
        let receiver = Receiver::new(Psn::new(attributes.receive_psn));
        Ok(Unreliable { sender: None, peer: Peer::One { receiver, mtu, way } })
    }

    /// Has a datagram queue pair follow its port's addresses.
    pub(super) fn refresh_sockets(&self, irql: &Passive, driver: &Driver<P>) {
        if self.kind == QpKind::Datagram
            && self.inner.lock().unreliable.is_some()
            && let Ok(new) = self.adapter.open_addresses(irql, driver)
            && let Some(Unreliable { peer: Peer::Anyone { sockets }, .. }) =
                self.inner.lock().unreliable.as_deref_mut()
        {
            *sockets = new;
        }
    }

    #[inline]
    pub(super) fn take_unreliable(
        &self,
        inner: &mut Inner<P>,
        arrived: &Arrived<'_>,
    ) -> Result<(), Counter> {
        let (Arrived { flow, packet, .. }, queues) = (arrived, &mut inner.queues);
        let addresses = arrived.addresses();
        let peer = &mut inner.unreliable.as_mut().ok_or(Counter::Misdirected)?.peer;
        let check_pkey =
            || self.adapter.check_pkey(inner.attributes.pkey_index, packet.headers.pkey);
        let is_ours = |address: IpAddr| address.is_multicast() || self.adapter.has_address(address);
        let taken = match (peer, packet.headers.opcode.transport) {
            (Peer::One { receiver, mtu, way }, Transport::Unreliable)
                if way.destination.is_source_of(flow) =>
            {
                check_pkey()?;
                receiver.handle_packet(packet, *mtu, queues)
            }
            (Peer::Anyone { .. }, Transport::Datagram) if is_ours(addresses.destination) => {
                check_pkey()?;
                let header = routing_header(addresses, arrived.identification, arrived.bytes);
                receive_datagram(packet, &header, inner.attributes.qkey, queues)
            }
            _ => return Err(Counter::Misdirected),
        };
        inner.fail_if((taken == Err(Dropped::Fatally)).then_some(Failed));
        if let Err(Dropped::Because(reason)) = taken { Err(reason) } else { Ok(()) }
    }

    #[inline(never)]
    pub(super) fn transmit_unreliable(&self, irql: &Passive, driver: &Driver<P>) {
        let mut buffer = driver.take_batch_buffer(self.number);
        let mut inner = self.inner.lock();
        let mut resting_until = None;
        let rounds = if inner.is_transmitting { 0 } else { BATCH_BUDGET };
        for _ in 0..rounds {
            let Some(buffer) = &mut buffer else { break };
            let next = self.fill_unreliable(&mut inner, driver, buffer);
            inner.fail_if(None);
            if let Next::RestUntil(instant) = next {
                resting_until = Some(instant);
                break;
            }
            inner.is_transmitting = true;
            drop(inner);
            let result = carry_out(irql, driver, next);
            inner = self.inner.lock();
            inner.is_transmitting = false;
            if result.is_err() {
                inner.fault_current_send();
            }
        }
        if rounds > 0 {
            let wake_at = resting_until.unwrap_or_else(|| driver.host.now());
            driver.timers.set(&driver.host, &mut inner.timer, wake_at);
        }
        drop(buffer);
        self.deliver(driver, inner);
    }

    #[inline]
    fn fill_unreliable<'a>(
        &self,
        inner: &mut Inner<P>,
        driver: &Driver<P>,
        buffer: &'a mut [u8],
    ) -> Next<'a, P> {
        if matches!(inner.state, QpState::Error | QpState::SendError) {
            return if inner.flush() { Next::Again } else { Next::RestUntil(Instant::NEVER) };
        }
        let Inner { unreliable, queues, attributes, .. } = inner;
        let (
            Some(Unreliable { sender: Some(sender), peer }),
            Some(queues),
            Owner::Provider { addresses, .. },
        ) = (unreliable.as_deref_mut(), queues.rings(), &self.owner)
        else {
            return Next::RestUntil(Instant::NEVER);
        };
        sender.note_sent(queues);
        let Some(work) = sender.current(queues) else {
            return if queues.is_broken() { Next::Again } else { Next::RestUntil(Instant::NEVER) };
        };
        let first @ (handle, instance) = addressee(work);
        let (way, mtu, envelope) = match peer {
            Peer::One { way, mtu, .. } => (way.clone(), *mtu, None),
            Peer::Anyone { .. } => {
                let address = addresses.read().get(&handle).cloned();
                let Some(address) = address.filter(|address| address.pd == queues.pd()) else {
                    sender.fail(WorkStatus::LocalOperation, queues);
                    inner.enter(QpState::SendError);
                    return Next::Again;
                };
                let Some(way) = address.way(instance) else {
                    return Next::FindPath(address, instance);
                };
                let envelope = way.envelope();
                (way, self.adapter.mtu(), envelope)
            }
        };

        let (destination, now) = (&way.destination, driver.host.now());
        let max_packets = driver.host.network().max_segments(&destination.route);
        let mut batch = Batch::new(buffer, max_packets).enclosed(envelope);
        let is_paced = way.is_paced && !destination.is_gone();
        let mut room = u64::MAX;
        if is_paced {
            let mut pacer = destination.pacer.lock();
            room = pacer.room(now);
            if room == 0 {
                queues.silence_doorbell();
                let (question, again_at) = pacer.wait(now, self.number);
                drop(pacer);
                return match question {
                    Some(_) => Next::Send { way, batch, question },
                    None => Next::RestUntil(again_at),
                };
            }
        }

        let pkey = self.adapter.pkey(attributes.pkey_index);
        let mut target =
            Target { path: Path { peer_qp: attributes.peer_qp, pkey, mtu }, deth: None };
        let (mut spent, mut stop) = (0, None);
        while let Some(work) = sender.current(queues).filter(|_| spent < room && stop.is_none()) {
            if self.kind == QpKind::Datagram {
                if addressee(work) != first {
                    break;
                }
                let wants_own = work.remote_key & CONTROLLED_QKEY != 0;
                let qkey = if wants_own { attributes.qkey } else { work.remote_key };
                target.path.peer_qp = work.compare as u32;
                target.deth = Some(Deth { qkey, source_qp: self.number });
            }
            match sender.push(&target, queues, &mut batch) {
                Ok(bytes) => spent += Pacer::cost(destination.route.window_bytes, bytes),
                Err(why) => stop = Some(why),
            }
        }
        queues.counters.add_own(Counter::PacketsSent, batch.packets() as u64);
        if stop == Some(Stop::Failed) {
            inner.enter(QpState::SendError);
        }
        let question = is_paced.then(|| destination.pacer.lock().spend(now, spent)).flatten();
        Next::Send { way, batch, question }
    }
}

fn carry_out<P: Platform>(
    irql: &Passive,
    driver: &Driver<P>,
    next: Next<'_, P>,
) -> Result<(), Status> {
    match next {
        Next::Send { way, batch, question } => {
            let route = &way.destination.route;
            if batch.packets() > 0 {
                driver.send(irql, route, batch);
            }
            question.into_iter().for_each(|sent| driver.ask_for_tally(irql, route, sent));
            Ok(())
        }
        Next::FindPath(address, instance) => address.find_path(irql, driver, instance),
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
        {
            sender.fail(WorkStatus::LocalOperation, &mut self.queues);
            self.enter(QpState::SendError);
        }
    }
}
