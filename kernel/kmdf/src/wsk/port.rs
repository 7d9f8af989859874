//! RoCE's port on one address: a UDP socket, and beside it the raw one that other peers than WinVerbs need.

use core::net::SocketAddr;
use core::sync::atomic::Ordering::Relaxed;

use wdk_sys::{DEVICE_OBJECT, NTSTATUS, PVOID};
use winverbs_abi::Status;
use winverbs_framework::network::control::windows as fields;
use winverbs_framework::network::{MAX_BATCH_BYTES, Reach};
use winverbs_framework::{Passive, Shared, heap};

use super::client::Client;
use super::inbox::Inbox;
use super::socket::Socket;
use crate::headers::wsk::{self, WSK_CLIENT_DATAGRAM_DISPATCH, WSK_DATAGRAM_INDICATION};
use crate::object::Handle;
use crate::trace;

static CALLBACKS: WSK_CLIENT_DATAGRAM_DISPATCH =
    WSK_CLIENT_DATAGRAM_DISPATCH { WskReceiveFromEvent: receive };

pub(crate) struct Port {
    /// With other sockets that are bound this way.
    pub(super) is_shared: bool,
    udp: Receiver,
    /// It stays closed on loopback, and where the system forbids it.
    raw: Receiver,
}

/// What the receive callback is given.
struct Receiver {
    socket: Shared<Socket>,
    inbox: Shared<Inbox>,
}

impl Port {
    pub(super) fn new(
        device: &Handle<DEVICE_OBJECT>,
        inbox: &Shared<Inbox>,
        (address, is_shared): (SocketAddr, bool),
    ) -> Result<Shared<Self>, Status> {
        let receiver = |is_raw| {
            Socket::new(device, address, is_raw)
                .map(|socket| Receiver { socket, inbox: inbox.clone() })
        };
        heap::share(Self { is_shared, udp: receiver(false)?, raw: receiver(true)? })
    }

    pub(crate) fn udp(&self) -> &Shared<Socket> {
        &self.udp.socket
    }

    pub(crate) fn raw(&self) -> Option<&Shared<Socket>> {
        Some(&self.raw.socket).filter(|socket| socket.is_open())
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &Shared<Socket>> {
        [self.udp()].into_iter().chain(self.raw())
    }

    pub(crate) fn reach(&self) -> Reach {
        match self.raw() {
            Some(raw) if raw.address.is_ipv4() => Reach::AllByRawSocket,
            Some(_) => Reach::All,
            None => Reach::WinVerbsOnly,
        }
    }

    /// # Safety
    /// Once only. After a success `self` must stay in place until `close` has returned.
    pub(super) unsafe fn open(&self, irql: &Passive, client: &Client) -> Result<(), Status> {
        let (udp, address) = (self.udp(), self.udp().address.ip());
        // SAFETY: the caller's promise, and nobody else has the sockets yet.
        unsafe {
            let opened = self
                .open_udp(irql, client)
                .inspect_err(|status| trace::socket_failed(address, "bind", *status));
            let opened = opened.and_then(|()| {
                if address.is_loopback() { Ok(()) } else { self.open_raw(irql, client) }
            });
            opened.inspect_err(|_| self.close(irql))?;
        }
        let (segments, coalesces) =
            (udp.can_segment.load(Relaxed), udp.has_coalesced.load(Relaxed));
        trace::port_opened(address, segments, coalesces, self.raw().is_some());
        Ok(())
    }

    /// # Safety
    /// As for `open`.
    unsafe fn open_udp(&self, irql: &Passive, client: &Client) -> Result<(), Status> {
        let (socket, level) = (self.udp(), self.udp().ip_level());
        // SAFETY: the caller's promise.
        unsafe { self.udp.open(irql, client) }?;
        // SAFETY: the socket is open, and each option takes 32 bits.
        let set =
            |level, option, value: u32| unsafe { socket.set_option(irql, level, option, value) };
        set(
            wsk::SOL_SOCKET,
            if self.is_shared { wsk::SO_REUSEADDR } else { wsk::SO_EXCLUSIVEADDRUSE },
            1,
        )?;
        set(level, wsk::IP_RECVERR, 1)?;
        socket
            .can_segment
            .store(is_granted(set(wsk::IPPROTO_UDP, wsk::UDP_SEND_MSG_SIZE, 0))?, Relaxed);
        // On loopback not all is RoCE, so a train that came unannounced could not be split.
        if !socket.address.ip().is_loopback() {
            // The ICRC covers IPv4's flag, and no RoCE peer puts fragments together.
            set(level, wsk::IP_DONTFRAGMENT, 1)?;
            let coalescing =
                set(wsk::IPPROTO_UDP, wsk::UDP_RECV_MAX_COALESCED_SIZE, MAX_BATCH_BYTES as u32);
            socket.has_coalesced.store(is_granted(coalescing)?, Relaxed);
            is_granted(set(level, fields::RECEIVE_TRAFFIC_CLASS as u32, 1))?;
            is_granted(set(level, fields::RECEIVE_HOP_LIMIT as u32, 1))?;
            socket.sees_marks.store(is_granted(set(level, fields::ECN as u32, 1))?, Relaxed);
        }
        // SAFETY: the socket is open.
        unsafe { socket.bind(irql).and_then(|()| socket.start_receiving()) }
    }

    /// # Safety
    /// As for `open`.
    unsafe fn open_raw(&self, irql: &Passive, client: &Client) -> Result<(), Status> {
        let socket = &self.raw.socket;
        // SAFETY: the caller's promise. Each call follows the success of the one before.
        let opened = unsafe {
            let bound = self.raw.open(irql, client).and_then(|()| socket.bind(irql));
            let opened = bound.and_then(|()| match socket.address {
                SocketAddr::V4(_) => {
                    socket.set_option(irql, wsk::IPPROTO_IP, wsk::IP_HDRINCL, 1_u32)
                }
                SocketAddr::V6(_) => socket.start_receiving(),
            });
            opened.inspect_err(|_| socket.close(irql))
        };
        let step = "open a raw socket, without which only WinVerbs is reached";
        is_granted(
            opened.inspect_err(|status| trace::socket_failed(socket.address.ip(), step, *status)),
        )
        .map(drop)
    }

    /// # Safety
    /// The port must be open.
    pub(super) unsafe fn stop_coalescing(&self, irql: &Passive) {
        // SAFETY: the caller's promise, and the option takes 32 bits. After a failure, the next train asks again.
        let _ = unsafe {
            self.udp().set_option(irql, wsk::IPPROTO_UDP, wsk::UDP_RECV_MAX_COALESCED_SIZE, 0_u32)
        };
        trace::socket_failed(
            self.udp().address.ip(),
            "trust coalescing",
            Status::INVALID_BUFFER_SIZE,
        );
    }

    /// # Safety
    /// As for [`Socket::close`].
    pub(super) unsafe fn close(&self, irql: &Passive) {
        // SAFETY: the caller's promise.
        self.sockets().for_each(|socket| unsafe { socket.close(irql) });
    }
}

/// For what a port can do without. A lack of memory passes, and so must not decide that.
fn is_granted(result: Result<(), Status>) -> Result<bool, Status> {
    match result {
        Err(Status::INSUFFICIENT_RESOURCES) => Err(Status::INSUFFICIENT_RESOURCES),
        other => Ok(other.is_ok()),
    }
}

impl Receiver {
    /// # Safety
    /// Once only, and `self` must stay in place until its socket has closed.
    unsafe fn open(&self, irql: &Passive, client: &Client) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe {
            self.socket.open(
                irql,
                client,
                (&CALLBACKS, core::ptr::from_ref(self).cast_mut().cast()),
            )
        }
    }
}

/// `WskReceiveFromEvent`, at up to dispatch level. Refusing data would switch it off, so what does
/// not fit is taken and dropped.
unsafe extern "C" fn receive(
    receiver: PVOID,
    _: u32,
    list: *mut WSK_DATAGRAM_INDICATION,
) -> NTSTATUS {
    // SAFETY: the context outlives the socket.
    let Receiver { socket, inbox } = unsafe { &*receiver.cast::<Receiver>() };
    if list.is_null() {
        trace::socket_failed(socket.address.ip(), "receive any more", Status::DEVICE_REMOVED);
    }
    // SAFETY: the stack lends us the list, and leaves it with us if we say "pending".
    let status =
        if unsafe { inbox.take(socket, list) } { Status::PENDING } else { Status::SUCCESS };
    status.0.cast_signed()
}
