//! Sends. Each takes a copy of its packets, so that nothing waits for the stack, and its buffer, IRP
//! and MDLs are used again.

use alloc::vec::Vec;
use core::mem::offset_of;
use core::net::SocketAddr;
use core::ptr::{from_ref, null_mut};
use core::sync::atomic::Ordering::Relaxed;

use wdk_sys::{MDL, NTSTATUS, PDEVICE_OBJECT, PIRP, PVOID, STATUS_MORE_PROCESSING_REQUIRED, ntddk};
use winverbs_abi::{IpFields, Status};
use winverbs_framework::network::control::{Messages, Settable, windows as fields};
use winverbs_framework::network::{Flow, MAX_BATCH_BYTES};
use winverbs_framework::{Passive, Shared, heap};
use winverbs_roce::wire::raw;

use super::irp::{self, Irp};
use super::socket::Socket;
use crate::headers::netio::SOCKADDR_INET;
use crate::headers::wsk::{self, WSK_BUF, WSK_BUF_LIST};
use crate::object::check;
use crate::sync::{SpinLocked, nap_until};
use crate::trace;

const MAX_SEGMENTS: usize = 64;
const PAGE_BYTES: usize = 4096;
const LARGEST_BYTES: usize = MAX_BATCH_BYTES + MAX_SEGMENTS * raw::HEADER_BYTES;

struct Size {
    bytes: usize,
    datagrams: usize,
    /// A send can stay with the stack for seconds, while it looks for a neighbour.
    most: usize,
}

const SMALL: Size = Size { bytes: PAGE_BYTES + 128, datagrams: 1, most: 1024 };
const LARGE: Size = Size { bytes: LARGEST_BYTES, datagrams: MAX_SEGMENTS, most: 128 };
/// Of each size. More are made as the stack holds more.
const MADE_AT_FIRST: usize = 4;

/// Invariant: it outlives every send in flight, as [`finish`](Self::finish) ensures.
pub(crate) struct Sends {
    small: Pool,
    large: Pool,
}

struct Pool {
    size: Size,
    /// It has room for all, and the count is of those that exist.
    free: SpinLocked<(Vec<Shared<Send>>, usize)>,
}

/// Everything that one send lends to the stack. Its `Shared` is the only one.
struct Send {
    irp: Irp,
    to: SOCKADDR_INET,
    control: Messages,
    /// Each has an MDL of its own, since the stack may chain them.
    datagrams: Vec<Descriptor>,
    bytes: Vec<u8>,
    is_segmented: bool,
    /// How many IP fields it may set, if it has any.
    settable: Option<Settable>,
    /// These two are set while it is in flight.
    socket: Option<Shared<Socket>>,
    pool: *const Pool,
}

// SAFETY: its pointers lead into itself and to its pool, and one thread or the stack has it at a time.
unsafe impl core::marker::Send for Send {}
// SAFETY: as above.
unsafe impl Sync for Send {}

#[derive(Clone, Copy)]
#[repr(C)]
struct Descriptor {
    link: WSK_BUF_LIST,
    mdl: MDL,
    /// An MDL is followed by the numbers of its pages.
    pages: [usize; LARGEST_BYTES.div_ceil(PAGE_BYTES) + 1],
}

impl Pool {
    fn new(size: Size) -> Result<Self, Status> {
        let mut free = Vec::new();
        free.try_reserve_exact(size.most).map_err(heap::exhausted)?;
        (0..MADE_AT_FIRST).try_for_each(|_| heap::push(&mut free, Send::new(&size)?))?;
        Ok(Self { size, free: SpinLocked::new((free, MADE_AT_FIRST)) })
    }

    fn take(&self) -> Result<Shared<Send>, Status> {
        self.free.with(|(free, made)| match free.pop() {
            Some(send) => Ok(send),
            None if *made == self.size.most => Err(Status::INSUFFICIENT_RESOURCES),
            None => Send::new(&self.size).inspect(|_| *made += 1),
        })
    }

    fn put(&self, send: Shared<Send>) {
        #[expect(clippy::disallowed_methods, reason = "the list has room for all")]
        self.free.with(|(free, _)| free.push(send));
    }
}

impl Sends {
    pub(super) fn new() -> Result<Self, Status> {
        Ok(Self { small: Pool::new(SMALL)?, large: Pool::new(LARGE)? })
    }

    /// How many packets the next send may carry.
    pub(crate) fn max_segments(&self) -> usize {
        if self.large.free.with(|(free, made)| !free.is_empty() || *made < LARGE.most) {
            MAX_SEGMENTS
        } else {
            0
        }
    }

    /// A raw socket gets each packet with the headers of `flow`.
    ///
    /// # Safety
    /// The socket must stay open during the call.
    pub(crate) unsafe fn send(
        &self,
        socket: &Shared<Socket>,
        (flow, ip, to): (&Flow, IpFields, SocketAddr),
        bytes: &[u8],
        segment_bytes: usize,
    ) -> Result<(), Status> {
        let count = bytes.len().div_ceil(segment_bytes.max(1));
        if !(1..=MAX_SEGMENTS).contains(&count) || bytes.len() > MAX_BATCH_BYTES {
            return Err(Status::INVALID_PARAMETER);
        }
        let is_segmented = count > 1 && socket.can_segment.load(Relaxed);
        let is_small =
            (count == 1 || is_segmented) && bytes.len() + raw::HEADER_BYTES <= SMALL.bytes;
        let pool = if is_small { &self.small } else { &self.large };
        let mut shared = pool.take()?;
        let send = Shared::get_mut(&mut shared).ok_or(Status::INTERNAL_ERROR)?;
        (send.to, send.is_segmented) = (to.into(), is_segmented);
        send.describe_control(socket, ip, segment_bytes as u32);
        (send.socket, send.pool) = (Some(socket.clone()), from_ref(pool));
        send.fill(
            socket.is_raw.then_some((flow, ip)),
            bytes,
            if is_segmented { bytes.len() } else { segment_bytes },
        );
        let (datagrams, to) = (send.datagrams.as_mut_ptr().cast(), &raw const send.to);
        let (control_bytes, control) = match send.control.as_bytes() {
            [] => (0, null_mut()),
            control => (control.len() as u32, control.as_ptr().cast_mut().cast()),
        };
        // SAFETY: the caller keeps the socket open. The send is not in flight, and `sent` takes over
        // its count, and with it all that the stack reads.
        unsafe {
            let irp = shared.irp.rearm(Some(sent), shared.as_ptr().cast_mut().cast());
            let (_, (socket, table)) = (Shared::into_raw(shared), socket.parts());
            check((table.WskSendMessages)(socket, datagrams, 0, to, control_bytes, control, irp))
        }
    }

    /// Returns when no send is in flight. None may follow.
    pub(super) fn finish(&self, irql: &Passive) {
        for pool in [&self.small, &self.large] {
            nap_until(irql, || pool.free.with(|(free, made)| free.len() == *made));
        }
    }
}

impl Send {
    #[inline(never)]
    fn new(size: &Size) -> Result<Shared<Self>, Status> {
        let nothing = WSK_BUF { Mdl: null_mut(), Offset: 0, Length: 0 };
        let link = WSK_BUF_LIST { Next: null_mut(), Buffer: nothing };
        let datagrams =
            heap::filled(Descriptor { link, mdl: MDL::default(), pages: [0; _] }, size.datagrams)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size.bytes).map_err(heap::exhausted)?;
        heap::share(Self {
            irp: Irp::new()?,
            to: SOCKADDR_INET::default(),
            control: Messages::default(),
            datagrams,
            bytes,
            is_segmented: false,
            settable: None,
            socket: None,
            pool: core::ptr::null(),
        })
    }

    #[inline(never)]
    fn describe_control(&mut self, socket: &Socket, ip: IpFields, segment_bytes: u32) {
        self.control = Messages::default();
        // A raw socket's packets have the fields in their headers.
        let has_fields = ip != IpFields::DEFAULT && !socket.is_raw;
        self.settable = has_fields.then(|| Settable::from_code(socket.settable.load(Relaxed)));
        if let Some(settable) = self.settable {
            fields::set(&mut self.control, socket.address.is_ipv4(), ip, settable);
        }
        if self.is_segmented {
            self.control
                .push([wsk::IPPROTO_UDP as i32, wsk::UDP_SEND_MSG_SIZE as i32], segment_bytes);
        }
    }

    /// Copies the batch, which must fit, and describes it as datagrams of `each` bytes.
    #[expect(clippy::disallowed_methods, reason = "the buffer has room for a batch of its size")]
    #[inline(never)]
    fn fill(&mut self, raw_flow: Option<(&Flow, IpFields)>, batch: &[u8], mut each: usize) {
        self.bytes.clear();
        if let Some(flow) = raw_flow {
            for (headers, packet) in raw::ipv4_packets(flow, batch, each) {
                self.bytes.extend_from_slice(&headers);
                self.bytes.extend_from_slice(packet);
            }
            each += raw::HEADER_BYTES;
        } else {
            self.bytes.extend_from_slice(batch);
        }
        let mut next = null_mut();
        for (descriptor, datagram) in
            self.datagrams.iter_mut().zip(self.bytes.chunks_mut(each.max(1))).rev()
        {
            descriptor.describe(datagram, next);
            next = &raw mut descriptor.link;
        }
    }
}

impl Descriptor {
    fn describe(&mut self, datagram: &mut [u8], next: *mut WSK_BUF_LIST) {
        let (start, length) = (datagram.as_mut_ptr(), datagram.len());
        let offset = start.addr() % PAGE_BYTES;
        // What `MmInitializeMdl` does.
        self.mdl = MDL {
            Size: (size_of::<MDL>() + size_of::<usize>() * (offset + length).div_ceil(PAGE_BYTES))
                as i16,
            StartVa: start.wrapping_sub(offset).cast(),
            ByteOffset: offset as u32,
            ByteCount: length as u32,
            ..MDL::default()
        };
        let mdl = core::ptr::from_mut(self).wrapping_byte_add(offset_of!(Self, mdl)).cast();
        // SAFETY: the heap is non-paged pool, and `pages` has room for those of the largest send.
        unsafe { ntddk::MmBuildMdlForNonPagedPool(mdl) };
        self.link =
            WSK_BUF_LIST { Next: next, Buffer: WSK_BUF { Mdl: mdl, Offset: 0, Length: length } };
    }
}

/// A send that fails is a lost packet.
unsafe extern "C" fn sent(_: PDEVICE_OBJECT, irp: PIRP, send: PVOID) -> NTSTATUS {
    // SAFETY: this is the count that `send` gave up, and the IRP has completed.
    let (mut send, result) =
        unsafe { (Shared::from_raw(send.cast::<Send>()), irp::result_of(irp)) };
    let socket = Shared::get_mut(&mut send).and_then(|send| send.socket.take());
    if let (Some(socket), Err(status)) = (socket, result) {
        trace::socket_failed(socket.address.ip(), "send", status);
        let is_refused = matches!(
            status,
            Status::INVALID_PARAMETER | Status::INVALID_BUFFER_SIZE | Status::NOT_SUPPORTED
        );
        // The retransmission then goes with fewer fields, or if it had none, unsegmented.
        match send.settable.and_then(Settable::fewer) {
            _ if !is_refused => {}
            Some(fewer) => drop(socket.settable.fetch_min(fewer as u8, Relaxed)),
            None => drop(socket.can_segment.fetch_and(!send.is_segmented, Relaxed)),
        }
    }
    // SAFETY: by the invariant of `Sends`.
    unsafe { &*send.pool }.put(send);
    STATUS_MORE_PROCESSING_REQUIRED
}
