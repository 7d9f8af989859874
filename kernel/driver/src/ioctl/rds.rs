//! The ioctls of an RDS socket.

use core::net::{IpAddr, Ipv4Addr};

use winverbs_abi::{
    Access, Address, Nothing, RdsBind, RdsBound, RdsCancelSent, RdsConfigure, RdsEvent,
    RdsEventKind, RdsFree, RdsInfo, RdsNotifyWhen, RdsOptions, RdsQuery, RdsRange, RdsReady,
    RdsReceive, RdsRegister, RdsRegistered, RdsSend, RdsTransferFlags, RdsWait, Status, limits,
};
use winverbs_framework::network::{check_routable, on_interface};
use winverbs_framework::{Passive, Platform, Request, Shared, heap};
use winverbs_rds::{Buffer, Event, Memory, Message, Options, Transfer};

use super::dispatch::{Pend, Serve, flag, or_fail};
use super::objects::Object;
use super::provider::Provider;
use crate::device::Devices;
use crate::memory::piece::Piece;
use crate::queue::rds::wake;
use crate::queue::waiters::Waiters;
use crate::rds::RdsSocket;

/// Messages up to this size are copied before it is known that there is room for them.
const SHORT_MESSAGE_BYTES: usize = 1024;

fn check_peer<P: Platform>(
    devices: &Devices<P>,
    local: IpAddr,
    peer: Address,
) -> Result<(IpAddr, u16), Status> {
    let ip = unicast(peer)?;
    let is_own = local.is_loopback() && (ip.is_loopback() || devices.adapter_of(ip, 0).is_ok());
    check_routable(local, ip, is_own).map(|()| (ip, peer.port))
}

fn piece<P: Platform>(
    provider: &Provider<P>,
    range: RdsRange,
    is_written: bool,
) -> Result<Piece<P>, Status> {
    if range.length == 0 {
        return Ok(Piece::EMPTY);
    }
    Piece::new(provider.memory.clone(), provider.objects.pin(range.pin)?, range, is_written)
}

fn unicast(address: Address) -> Result<IpAddr, Status> {
    let ip = address.ip.address();
    if address.reserved != 0 {
        return Err(Status::INVALID_PARAMETER);
    }
    let is_many = ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST;
    if is_many { Err(Status::RDS_BAD_ADDRESS) } else { Ok(ip) }
}

fn options_of(given: &RdsOptions) -> Result<Options, Status> {
    Ok(Options {
        send_buffer: given.send_buffer as usize,
        receive_buffer: given.receive_buffer as usize,
        notify_when: RdsNotifyWhen::from_code(given.notify_when)
            .ok_or(Status::INVALID_PARAMETER)?,
        report_failures: flag(given.report_failures)?,
        monitor_congestion: flag(given.monitor_congestion)?,
    })
}

impl<P: Platform> Serve<P> for RdsBind {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<RdsBound, Status> {
        let (engine, ip) = (&provider.driver.engine, unicast(self.address)?);
        let (options, adapter) =
            (options_of(&self.options)?, engine.adapter_of(ip, self.address.scope)?);
        let waiters = heap::share(Waiters::new(&provider.session)?)?;
        let (interface, place) = (adapter.interface, (adapter, ip, self.address.port));
        let (node, id) = engine.rds.bind(irql, engine, place, options, waiters.clone())?;
        let socket = RdsSocket { node: node.clone(), id, waiters: waiters.clone() };
        let inserted = provider
            .objects
            .insert([], |_| heap::share(RdsSocket { node, id, waiters }).map(Object::RdsSocket));
        let handle = inserted.inspect_err(|_| socket.destroy(irql, engine, &engine.rds))?;
        // The address may have gone before the socket could be told.
        socket.handle_adapter_change(irql, engine, &engine.rds);
        Ok(RdsBound { handle, address: on_interface(ip, id.port, interface).into() })
    }
}

impl<P: Platform> Serve<P> for RdsConfigure {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let (socket, options) =
            (provider.objects.rds_socket(self.socket)?, options_of(&self.options)?);
        socket
            .node
            .queues
            .change(&provider.driver.engine, |it| it.protocol.configure(socket.id, options))?;
        Ok(Nothing {})
    }
}

impl<P: Platform> Serve<P> for RdsQuery {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<RdsInfo, Status> {
        let socket = provider.objects.rds_socket(self.socket)?;
        socket.node.queues.state.lock().protocol.info(socket.id)
    }
}

impl<P: Platform> Serve<P> for RdsSend {
    fn serve(self, irql: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        if let Some(qp) = enqueue(&self, provider)? {
            qp.serve(irql, &provider.driver.engine);
        }
        Ok(Nothing {})
    }
}

/// Returns the queue pair that has work now. Not inlined, so that its frame is gone by then.
#[inline(never)]
fn enqueue<P: Platform>(
    send: &RdsSend,
    provider: &Provider<P>,
) -> Result<Option<Shared<crate::qp::Qp<P>>>, Status> {
    let (engine, socket) = (&provider.driver.engine, provider.objects.rds_socket(send.socket)?);
    let (peer, payload) = (
        check_peer(engine, socket.node.address, send.peer)?,
        piece(provider, send.payload, false)?,
    );
    let mut bytes = Buffer::default();
    if payload.length() > SHORT_MESSAGE_BYTES {
        let protocol = &mut socket.node.queues.state.lock().protocol;
        protocol.check_send(socket.id, peer, payload.length())?;
        bytes = protocol.buffer(payload.length())?;
    }
    let flags = RdsTransferFlags::from_bits(send.flags).ok_or(Status::INVALID_PARAMETER)?;
    let transfer = match flags.is_empty() && send.pieces.length == 0 {
        true => None,
        false => Some(Transfer {
            pieces: piece(provider, send.pieces, false)?
                .to_list(|range| piece(provider, range, flags.contains(RdsTransferFlags::READ)))?,
            cookie: send.remote_cookie,
            offset: send.remote_offset,
            token: send.token,
            flags,
        }),
    };
    let cookie = Some(send.cookie).filter(|cookie| *cookie != 0);
    payload.append_to(&mut bytes)?;
    let message = Message { payload: bytes, cookie, transfer };
    let link = socket.node.queues.change(engine, |state| {
        state.check_running()?;
        state.protocol.send(socket.id, peer, message)
    })?;
    Ok(link.and_then(|link| socket.node.qp_of(link)))
}

impl<P: Platform> Serve<P> for RdsReceive {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<RdsEvent, Status> {
        let socket = provider.objects.rds_socket(self.socket)?;
        let (buffer, peek) = (piece(provider, self.buffer, true)?, flag(self.peek)?);
        let (event, has_more) = socket.node.queues.change(&provider.driver.engine, |state| {
            let (event, has_more) = state.protocol.receive(socket.id, peek)?;
            if event.is_some() { Ok(()) } else { state.check_running() }?;
            Ok::<_, Status>((event, has_more))
        })?;
        let mut output = RdsEvent { has_more: has_more.into(), ..RdsEvent::default() };
        let kind = match event {
            None => RdsEventKind::None,
            Some(Event::Notification { token, status }) => {
                (output.value, output.status) = (token, status as u8);
                RdsEventKind::Notification
            }
            Some(Event::Uncongested { mask }) => {
                output.value = mask;
                RdsEventKind::Uncongested
            }
            Some(Event::Message(message)) => {
                buffer.fill_from(&message.payload)?;
                let (ip, port) = message.source;
                output.source = on_interface(ip, port, socket.node.adapter.interface).into();
                output.value = message.cookie.unwrap_or(0);
                output.length = message.payload.len() as u32;
                RdsEventKind::Message
            }
        };
        Ok(RdsEvent { kind: kind as u8, ..output })
    }
}

impl<P: Platform> Serve<P> for RdsRegister {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<RdsRegistered, Status> {
        let socket = provider.objects.rds_socket(self.socket)?;
        let is_remote = |access: &Access| {
            !access.is_empty() && (Access::REMOTE_READ | Access::REMOTE_WRITE).contains(*access)
        };
        let access = Access::from_bits(self.access).filter(is_remote);
        let access = access.ok_or(Status::INVALID_PARAMETER)?;
        let region = (piece(provider, self.memory, access.writes())?, access, flag(self.use_once)?);
        let mut state = socket.node.queues.state.lock();
        state.check_running()?;
        let cookie =
            state.protocol.register(socket.id, region, || provider.driver.engine.host.random())?;
        Ok(RdsRegistered { cookie })
    }
}

impl<P: Platform> Serve<P> for RdsFree {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let socket = provider.objects.rds_socket(self.socket)?;
        socket.node.queues.state.lock().protocol.free(socket.id, self.cookie).map(|()| Nothing {})
    }
}

impl<P: Platform> Serve<P> for RdsCancelSent {
    fn serve(self, _: &Passive, provider: &Provider<P>) -> Result<Nothing, Status> {
        let socket = provider.objects.rds_socket(self.socket)?;
        let peer = (unicast(self.peer)?, self.peer.port);
        socket
            .node
            .queues
            .change(&provider.driver.engine, |state| state.protocol.cancel_sent(socket.id, peer));
        Ok(Nothing {})
    }
}

impl<P: Platform> Pend<P> for RdsWait {
    fn begin(self, _: &Passive, provider: &Provider<P>, mut request: Request<P>) {
        let socket = or_fail!(request, provider.objects.rds_socket(self.socket));
        let until = RdsReady::from_code(self.until).filter(|_| self.peer.reserved == 0);
        let until = or_fail!(request, until.ok_or(Status::INVALID_PARAMETER));
        if socket.pending_waits() >= limits::RDS_WAITS {
            return request.complete(Status::RDS_WAIT_LIMIT);
        }
        request.set_tag(until as u64);
        socket.waiters.park(request);
        let peer = (self.peer.ip.address(), self.peer.port);
        if socket.node.queues.state.lock().protocol.watch(socket.id, until, peer) == Ok(true) {
            wake(&socket.waiters, until as u8);
        }
    }
}
