//! A datagram socket of Winsock Kernel, bound to RoCE's port on one address.

use alloc::vec::Vec;
use core::net::SocketAddr;
use core::ptr::{NonNull, from_mut, from_ref, null_mut};
use core::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};

use wdk_sys::_MEMORY_CACHING_TYPE::MmCached;
use wdk_sys::_MM_PAGE_PRIORITY::NormalPagePriority;
use wdk_sys::_MODE::KernelMode;
use wdk_sys::{
    DEVICE_OBJECT, MDL_MAPPED_TO_SYSTEM_VA, MDL_SOURCE_IS_NONPAGED_POOL, MdlMappingNoExecute,
    NTSTATUS, PDEVICE_OBJECT, PEPROCESS, PIRP, PMDL, PVOID, STATUS_MORE_PROCESSING_REQUIRED, ntddk,
};
use winverbs_abi::Status;
use winverbs_framework::network::Flow;
use winverbs_framework::{Passive, Shared, heap};

use super::inbox::Inbox;
use super::irp::{self, Irp};
use super::multicast::destination_in;
use super::sockets::Client;
use crate::headers::netio::SOCKADDR_INET;
use crate::headers::wsk::{
    self, WSK_BUF, WSK_BUF_LIST, WSK_CLIENT_DATAGRAM_DISPATCH, WSK_DATAGRAM_INDICATION,
    WSK_EVENT_CALLBACK_CONTROL, WSK_PROVIDER_DATAGRAM_DISPATCH, WSK_SOCKET,
};
use crate::object::{Handle, check};
use crate::sync::nap_until;

/// A send can stay with the stack for seconds, while it looks for a neighbour. Beyond this much,
/// packets count as lost.
const MAX_BYTES_IN_FLIGHT: usize = 8 << 20;
/// What a send costs beyond its bytes, roughly.
const SEND_OVERHEAD: usize = 1024;

static CALLBACKS: WSK_CLIENT_DATAGRAM_DISPATCH =
    WSK_CLIENT_DATAGRAM_DISPATCH { WskReceiveFromEvent: receive };

pub(crate) struct Udp {
    pub(crate) address: SocketAddr,
    /// Valid between `open` and `close`.
    socket: AtomicPtr<WSK_SOCKET>,
    device: Handle<DEVICE_OBJECT>,
    inbox: Shared<Inbox>,
    bytes_in_flight: AtomicUsize,
}

impl Udp {
    pub(crate) fn new(
        device: Handle<DEVICE_OBJECT>,
        inbox: &Shared<Inbox>,
        address: SocketAddr,
    ) -> Result<Shared<Self>, Status> {
        let (socket, bytes_in_flight) = Default::default();
        heap::share(Self { address, socket, device, inbox: inbox.clone(), bytes_in_flight })
    }

    /// # Safety
    /// Once only. After a success `self` must stay in place until `close` has returned.
    pub(crate) unsafe fn open(
        &self,
        irql: &Passive,
        client: &Client,
        owner: PEPROCESS,
    ) -> Result<(), Status> {
        let (family, context) = (SOCKADDR_INET::from(self.address).si_family, from_ref(self));
        // SAFETY: the provider is captured, and the caller keeps the context.
        let socket = unsafe {
            irp::call(irql, &self.device, |irp| {
                ((*client.provider.Dispatch).WskSocket)(
                    client.provider.Client,
                    family,
                    wsk::SOCK_DGRAM,
                    wsk::IPPROTO_UDP,
                    wsk::WSK_FLAG_DATAGRAM_SOCKET,
                    context.cast_mut().cast(),
                    &CALLBACKS,
                    owner,
                    null_mut(),
                    null_mut(),
                    irp,
                )
            })
        }?;
        self.socket.store(core::ptr::with_exposed_provenance_mut(socket), SeqCst);
        // SAFETY: the socket is open, and nobody else has it yet.
        unsafe { self.bind(irql).inspect_err(|_| self.close(irql)) }
    }

    /// # Safety
    /// The socket must be open, and stay so while the result is used.
    unsafe fn parts(&self) -> (*mut WSK_SOCKET, &WSK_PROVIDER_DATAGRAM_DISPATCH) {
        let socket = self.socket.load(SeqCst);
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
    pub(crate) unsafe fn set_option<T>(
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
    unsafe fn bind(&self, irql: &Passive) -> Result<(), Status> {
        let address = SOCKADDR_INET::from(self.address);
        // SAFETY: the socket is open, and each option takes a 32-bit flag.
        let enable = |level, option| unsafe { self.set_option(irql, level, option, 1_u32) };
        enable(wsk::SOL_SOCKET, wsk::SO_EXCLUSIVEADDRUSE)?;
        if self.address.is_ipv4() {
            // The ICRC covers this flag.
            enable(wsk::IPPROTO_IP, wsk::IP_DONTFRAGMENT)?;
        }
        // SAFETY: the socket is open.
        let bound = unsafe {
            let (socket, table) = self.parts();
            irp::call(irql, &self.device, |irp| (table.WskBind)(socket, &address, 0, irp))
        };
        bound.map_err(|status| match status {
            Status::ADDRESS_ALREADY_EXISTS | Status::ACCESS_DENIED => Status::ROCE_PORT_IN_USE,
            other => other,
        })?;
        let mut events = WSK_EVENT_CALLBACK_CONTROL {
            NpiId: &wsk::NPI_WSK_INTERFACE_ID,
            EventMask: wsk::WSK_EVENT_RECEIVE_FROM,
        };
        // SAFETY: the socket is bound, and enabling a callback takes no IRP.
        check(unsafe {
            self.set(wsk::SOL_SOCKET, wsk::SO_WSK_EVENT_CALLBACK, &mut events, null_mut())
        })
    }

    /// Returns when the last send has completed and the last callback has returned.
    ///
    /// # Safety
    /// The socket must be open, and must not be used again.
    pub(crate) unsafe fn close(&self, irql: &Passive) {
        let mut was_called = false;
        // Short of memory for the IRP, there is nothing to do but try again.
        nap_until(irql, || {
            // SAFETY: the caller's promise.
            let _ = unsafe {
                irp::call(irql, &self.device, |irp| {
                    was_called = true;
                    let (socket, table) = self.parts();
                    (table.WskCloseSocket)(socket, irp)
                })
            };
            was_called
        });
        nap_until(irql, || self.bytes_in_flight.load(SeqCst) == 0);
    }

    /// Sends a copy, so that nothing waits for the stack. The caller holds a lease.
    pub(crate) fn send(
        this: &Shared<Self>,
        to: SocketAddr,
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        let send = Send::new(this, to, bytes, segment_bytes.max(1))?;
        let (datagrams, to) = (send.datagrams.as_ptr().cast_mut(), &raw const send.to);
        // SAFETY: the lease keeps the socket open. `sent` takes over the count, and with it all
        // that the stack reads.
        unsafe {
            let irp = send.irp.arm(&this.device, Some(sent), send.as_ptr().cast_mut().cast())?;
            let _ = Shared::into_raw(send);
            let (socket, table) = this.parts();
            check((table.WskSendMessages)(socket, datagrams, 0, to, 0, null_mut(), irp))
        }
    }
}

/// Everything that one send lends to the stack.
struct Send {
    irp: Irp,
    to: SOCKADDR_INET,
    /// Each has an MDL of its own, since the stack may chain them.
    datagrams: Vec<WSK_BUF_LIST>,
    bytes: Vec<u8>,
    /// Last, so that `close` outwaits the rest.
    _charge: Charge,
}

struct Charge(Shared<Udp>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.bytes_in_flight.fetch_sub(self.1, SeqCst);
    }
}

impl Send {
    fn new(
        udp: &Shared<Udp>,
        to: SocketAddr,
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<Shared<Self>, Status> {
        let _charge = Charge(udp.clone(), bytes.len() + SEND_OVERHEAD);
        if udp.bytes_in_flight.fetch_add(_charge.1, SeqCst) > MAX_BYTES_IN_FLIGHT
            || bytes.is_empty()
        {
            return Err(Status::INSUFFICIENT_RESOURCES);
        }
        let (irp, to) = (Irp::new()?, to.into());
        let mut send = Self { irp, to, datagrams: Vec::new(), bytes: Vec::new(), _charge };
        let count = bytes.len().div_ceil(segment_bytes);
        send.datagrams.try_reserve_exact(count).map_err(heap::exhausted)?;
        send.bytes.try_reserve_exact(bytes.len()).map_err(heap::exhausted)?;
        #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
        send.bytes.extend_from_slice(bytes);
        for datagram in send.bytes.chunks_mut(segment_bytes) {
            let (start, length) = (datagram.as_mut_ptr().cast(), datagram.len());
            // SAFETY: it only describes the range.
            let mdl = unsafe { ntddk::IoAllocateMdl(start, length as u32, 0, 0, null_mut()) };
            if mdl.is_null() {
                return Err(Status::INSUFFICIENT_RESOURCES);
            }
            // SAFETY: the heap is non-paged pool.
            unsafe { ntddk::MmBuildMdlForNonPagedPool(mdl) };
            let buffer = WSK_BUF { Mdl: mdl, Offset: 0, Length: length };
            #[expect(clippy::disallowed_methods, reason = "the room is reserved")]
            send.datagrams.push(WSK_BUF_LIST { Next: null_mut(), Buffer: buffer });
        }
        let first = send.datagrams.as_mut_ptr();
        for next in 1..count {
            // SAFETY: both are within the list, which no longer moves.
            unsafe { (*first.add(next - 1)).Next = first.add(next) };
        }
        heap::share(send)
    }
}

impl Drop for Send {
    fn drop(&mut self) {
        for datagram in &self.datagrams {
            // SAFETY: `new` allocated it, and the stack has finished with it.
            unsafe { ntddk::IoFreeMdl(datagram.Buffer.Mdl) };
        }
    }
}

/// A send that fails later is a lost packet.
unsafe extern "C" fn sent(_: PDEVICE_OBJECT, _: PIRP, send: PVOID) -> NTSTATUS {
    // SAFETY: this is the count that `send` gave up.
    drop(unsafe { Shared::from_raw(send.cast::<Send>()) });
    STATUS_MORE_PROCESSING_REQUIRED
}

/// `MmGetSystemAddressForMdlSafe`, as a slice.
///
/// # Safety
/// The MDL must describe locked pages for all of `'a`.
unsafe fn mapped<'a>(mdl: PMDL) -> Option<&'a [u8]> {
    const IS_MAPPED: u32 = MDL_MAPPED_TO_SYSTEM_VA | MDL_SOURCE_IS_NONPAGED_POOL;
    const PRIORITY: u32 = NormalPagePriority as u32 | MdlMappingNoExecute;
    // SAFETY: the caller's promise; a mapping ends when its MDL's owner unlocks it.
    unsafe {
        let start = match (*mdl).MdlFlags as u32 & IS_MAPPED {
            0 => ntddk::MmMapLockedPagesSpecifyCache(
                mdl,
                KernelMode as _,
                MmCached,
                null_mut(),
                0,
                PRIORITY,
            ),
            _ => (*mdl).MappedSystemVa,
        };
        let length = (*mdl).ByteCount as usize;
        (!start.is_null()).then(|| core::slice::from_raw_parts(start.cast(), length))
    }
}

/// The bytes of an MDL chain from the buffer's offset on, as far as they can be mapped.
///
/// # Safety
/// The chain must stay valid for all of `'a`.
unsafe fn pieces<'a>(buffer: WSK_BUF) -> impl Iterator<Item = &'a [u8]> {
    let (mut mdl, mut skip) = (buffer.Mdl, buffer.Offset as usize);
    core::iter::from_fn(move || {
        // SAFETY: the caller's promise.
        let (next, piece) = unsafe { (mdl.as_ref()?.Next, mapped(mdl)?) };
        let rest = piece.get(skip..).unwrap_or_default();
        (mdl, skip) = (next, skip.saturating_sub(piece.len()));
        Some(rest)
    })
}

/// `WskReceiveFromEvent`, at up to dispatch level. Refusing data would switch it off, so what does
/// not fit is taken and dropped.
unsafe extern "C" fn receive(
    udp: PVOID,
    _: u32,
    mut next: *mut WSK_DATAGRAM_INDICATION,
) -> NTSTATUS {
    // SAFETY: the context outlives the socket.
    let udp = unsafe { &*udp.cast::<Udp>() };
    // SAFETY: the stack lends us the list for this call.
    while let Some(datagram) = unsafe { next.as_ref() } {
        // SAFETY: as above.
        let (from, pieces) =
            unsafe { (SOCKADDR_INET::read(datagram.RemoteAddress), pieces(datagram.Buffer)) };
        let control = NonNull::new(datagram.ControlInfo.cast()).map(|start| {
            let control = NonNull::slice_from_raw_parts(start, datagram.ControlInfoLength as usize);
            // SAFETY: as above.
            unsafe { control.as_ref() }
        });
        if let Some(from) = from {
            let flow = Flow {
                source: from.ip(),
                destination: control.and_then(destination_in).unwrap_or(udp.address.ip()),
                source_port: from.port(),
                destination_port: udp.address.port(),
            };
            let length = datagram.Buffer.Length;
            let _ = udp.inbox.add(flow, length, length, pieces);
        }
        next = datagram.Next;
    }
    0
}
