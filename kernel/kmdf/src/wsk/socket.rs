//! A datagram socket of Winsock Kernel.

use core::net::SocketAddr;
use core::ptr::{from_mut, null_mut};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize, Ordering::SeqCst};

use wdk_sys::{DEVICE_OBJECT, NTSTATUS, PIRP, PVOID};
use winverbs_abi::Status;
use winverbs_framework::network::control::Settable;
use winverbs_framework::{Passive, Shared, heap};

use super::client::Client;
use super::irp;
use crate::headers::netio::SOCKADDR_INET;
use crate::headers::wsk::{
    self, WSK_CLIENT_DATAGRAM_DISPATCH, WSK_DATAGRAM_INDICATION, WSK_EVENT_CALLBACK_CONTROL,
    WSK_PROVIDER_DATAGRAM_DISPATCH, WSK_SOCKET,
};
use crate::object::{Handle, check};
use crate::sync::nap_until;

const KEEPS_NO_MORE: usize = 1 << (usize::BITS - 1);

pub(crate) struct Socket {
    pub(crate) address: SocketAddr,
    /// Over IPv4 it sends whole IP packets. Over IPv6 it receives every UDP datagram, with its header.
    pub(super) is_raw: bool,
    pub(super) can_segment: AtomicBool,
    /// A [`Settable`].
    pub(super) settable: AtomicU8,
    pub(crate) sees_marks: AtomicBool,
    /// It has been allowed to coalesce, so what it receives may be several datagrams.
    pub(crate) has_coalesced: AtomicBool,
    /// It has coalesced without saying so, and is to stop.
    pub(crate) has_misled: AtomicBool,
    /// Null unless it is open.
    handle: AtomicPtr<WSK_SOCKET>,
    device: Handle<DEVICE_OBJECT>,
    /// The lists of datagrams that the driver has kept and not released, and `KEEPS_NO_MORE`.
    kept: AtomicUsize,
}

impl Socket {
    pub(super) fn new(
        device: &Handle<DEVICE_OBJECT>,
        address: SocketAddr,
        is_raw: bool,
    ) -> Result<Shared<Self>, Status> {
        let (can_segment, has_coalesced, has_misled, sees_marks, handle) = Default::default();
        let (device, kept) = (Handle(device.0), KEEPS_NO_MORE.into());
        heap::share(Self {
            address,
            is_raw,
            can_segment,
            settable: (Settable::All as u8).into(),
            sees_marks,
            has_coalesced,
            has_misled,
            handle,
            device,
            kept,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.handle.load(SeqCst).is_null()
    }

    pub(super) fn ip_level(&self) -> u32 {
        if self.address.is_ipv4() { wsk::IPPROTO_IP } else { wsk::IPPROTO_IPV6 }
    }

    /// # Safety
    /// It must not be open. `context` must suit the callbacks until [`close`](Self::close) has returned.
    pub(super) unsafe fn open(
        &self,
        irql: &Passive,
        client: &Client,
        (callbacks, context): (&'static WSK_CLIENT_DATAGRAM_DISPATCH, PVOID),
    ) -> Result<(), Status> {
        let (kind, protocol) = match (self.is_raw, self.address) {
            (false, _) => (wsk::SOCK_DGRAM, wsk::IPPROTO_UDP),
            // With UDP's own number, it would get a copy of every datagram.
            (true, SocketAddr::V4(_)) => (wsk::SOCK_RAW, wsk::IPPROTO_RAW),
            (true, SocketAddr::V6(_)) => (wsk::SOCK_RAW, wsk::IPPROTO_UDP),
        };
        // SAFETY: the provider is captured, and the caller keeps the context.
        let socket = unsafe {
            irp::call(irql, &self.device, |irp| {
                ((*client.provider.Dispatch).WskSocket)(
                    client.provider.Client,
                    SOCKADDR_INET::from(self.address).si_family,
                    kind,
                    protocol,
                    wsk::WSK_FLAG_DATAGRAM_SOCKET,
                    context,
                    callbacks,
                    client.owner,
                    null_mut(),
                    null_mut(),
                    irp,
                )
            })
        }?;
        self.handle.store(core::ptr::with_exposed_provenance_mut(socket), SeqCst);
        Ok(())
    }

    /// # Safety
    /// The socket must be open, and stay so while the result is used.
    pub(super) unsafe fn parts(&self) -> (*mut WSK_SOCKET, &WSK_PROVIDER_DATAGRAM_DISPATCH) {
        let socket = self.handle.load(SeqCst);
        // SAFETY: an open socket points to its table.
        (socket, unsafe { &*(*socket).Dispatch })
    }

    /// # Safety
    /// The socket must be open, and `T` and the IRP must be what the option takes.
    unsafe fn set<T>(&self, level: u32, option: u32, value: &mut T, irp: PIRP) -> NTSTATUS {
        let (bytes, value) = (size_of::<T>(), from_mut(value).cast());
        // SAFETY: the caller's promise.
        unsafe {
            let (socket, table) = self.parts();
            let (control, set) = (table.WskControlSocket, wsk::WskSetOption);
            control(socket, set, option, level, bytes, value, 0, null_mut(), null_mut(), irp)
        }
    }

    /// # Safety
    /// The socket must be open, and `T` must be what the option takes.
    pub(super) unsafe fn set_option<T>(
        &self,
        irql: &Passive,
        level: u32,
        option: u32,
        mut value: T,
    ) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { irp::call(irql, &self.device, |irp| self.set(level, option, &mut value, irp)) }
            .map(drop)
    }

    /// # Safety
    /// The socket must be open.
    pub(super) unsafe fn bind(&self, irql: &Passive) -> Result<(), Status> {
        let mut address = self.address;
        address.set_port(if self.is_raw { 0 } else { address.port() });
        let address = SOCKADDR_INET::from(address);
        // SAFETY: the caller's promise.
        let bound = unsafe {
            let (socket, table) = self.parts();
            irp::call(irql, &self.device, |irp| (table.WskBind)(socket, &address, 0, irp))
        };
        bound.map(drop).map_err(|status| match status {
            Status::ADDRESS_ALREADY_EXISTS | Status::ACCESS_DENIED => Status::ROCE_PORT_IN_USE,
            other => other,
        })
    }

    /// # Safety
    /// The socket must be open and bound.
    pub(super) unsafe fn start_receiving(&self) -> Result<(), Status> {
        let mut events = WSK_EVENT_CALLBACK_CONTROL {
            NpiId: &wsk::NPI_WSK_INTERFACE_ID,
            EventMask: wsk::WSK_EVENT_RECEIVE_FROM,
        };
        // SAFETY: the caller's promise, and enabling a callback takes no IRP.
        check(unsafe {
            self.set(wsk::SOL_SOCKET, wsk::SO_WSK_EVENT_CALLBACK, &mut events, null_mut())
        })
    }

    pub(super) fn allow_keeping(&self) {
        self.kept.fetch_and(!KEEPS_NO_MORE, SeqCst);
    }

    /// Tells whether nothing is kept, so that the socket may be closed.
    pub(super) fn stop_keeping(&self) -> bool {
        self.kept.fetch_or(KEEPS_NO_MORE, SeqCst) & !KEEPS_NO_MORE == 0
    }

    /// Whether the receive callback may keep its list, which it then has to have released.
    pub(super) fn try_keep(&self) -> bool {
        self.kept
            .fetch_update(SeqCst, SeqCst, |kept| (kept < KEEPS_NO_MORE).then(|| kept + 1))
            .is_ok()
    }

    /// # Safety
    /// The list must be one that this socket has let the driver keep, and must not be used again.
    pub(super) unsafe fn release(&self, list: *mut WSK_DATAGRAM_INDICATION) {
        // SAFETY: a socket stays open while it has a list out.
        unsafe {
            let (socket, table) = self.parts();
            (table.WskRelease)(socket, list);
        }
        self.kept.fetch_sub(1, SeqCst);
    }

    /// Returns when the last callback has. It does nothing to a socket that is not open.
    ///
    /// # Safety
    /// Nothing may be kept, and no other call on the socket may be in progress or follow.
    pub(super) unsafe fn close(&self, irql: &Passive) {
        // Short of memory for the IRP, there is nothing to do but try again.
        nap_until(irql, || {
            // SAFETY: it is open, and the caller's promise.
            let close = || unsafe {
                irp::call(irql, &self.device, |irp| {
                    let (socket, table) = self.parts();
                    self.handle.store(null_mut(), SeqCst);
                    (table.WskCloseSocket)(socket, irp)
                })
            };
            let _ = self.is_open().then(close);
            !self.is_open()
        });
    }
}
