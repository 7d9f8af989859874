//! Posting: from the library's entries to the provider's requests.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use winverbs_abi::ring::{ReceiveEntry, Segment, SendEntry, SendFlags, SendOpcode, ZERO_BASED};
use winverbs_abi::{Access, QpKind, Status, WindowKind};

use super::QueuePair;
use crate::device::Device;
use crate::failure::{Failure, Result, errno_of};
use crate::ffi::*;
use crate::memory::{Domain, Region, pages};

type PostFunction<Request> =
    Option<unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int>;

/// One of a queue pair's two queues, by the header `H` of its work.
///
/// Inline data is one segment with no key. A datagram names its address handle by its address. The
/// low bits of an id must count the queue's work.
pub trait Post<H> {
    /// Whether the work can be in a list. Other work is posted alone.
    fn is_plain(&self, header: &H, segments: &[Segment]) -> bool;

    /// Posts the first `count` of at most `N`, and at least one, which `work` gives by position. A failure has the position
    /// of the first that is not posted.
    ///
    /// # Safety
    /// The queue pair must not have been destroyed, the queue must have room, and no other thread may be
    /// posting to it. What the work names is the device's until it has completed, or the queue pair has
    /// been reset or destroyed.
    unsafe fn post<'a, const N: usize>(
        &self,
        count: usize,
        work: impl Fn(usize) -> (H, &'a [Segment]),
    ) -> Result<(), (usize, Failure)>;
}

/// What posting needs, in one place.
pub(super) struct Poster {
    send: PostFunction<ibv_send_wr>,
    receive: PostFunction<ibv_recv_wr>,
    /// A bit for each opcode that needs no more than a request.
    plain_opcodes: u32,
    max_inline: u32,
    staging: Option<Staging>,
}

/// Registered room for inline data that is longer than the device takes, a place for each send.
struct Staging {
    region: Option<Region>,
    memory: Foreign<u8>,
    places: usize,
    place_bytes: usize,
}

/// The feature that the device lacks for this work.
fn missing_feature(device: &Device, opcode: SendOpcode) -> Option<&'static str> {
    const INVALIDATION: u32 = IBV_DEVICE_MEM_MGT_EXTENSIONS
        | IBV_DEVICE_MEM_WINDOW_TYPE_2A
        | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    match opcode {
        SendOpcode::SendImmediate | SendOpcode::WriteImmediate if device.is_iwarp => {
            Some("immediate data, as it is iWARP")
        }
        _ if opcode.is_atomic() && device.limits.atomic_cap == IBV_ATOMIC_NONE => Some("atomics"),
        SendOpcode::LocalInvalidate | SendOpcode::SendInvalidate if !device.has(INVALIDATION) => {
            Some("invalidation of keys")
        }
        _ => None,
    }
}

impl Poster {
    pub(super) fn new(device: &Device, max_inline: u32) -> Self {
        let is_plain = |opcode: &SendOpcode| match opcode {
            SendOpcode::BindWindow => false,
            SendOpcode::Read => !device.is_iwarp,
            _ => missing_feature(device, *opcode).is_none(),
        };
        let plain = (0..).map_while(SendOpcode::from_code).filter(is_plain);
        let plain_opcodes = plain.fold(0, |bits, opcode| bits | 1 << opcode as u8);
        let ibv_context_ops { post_send: send, post_recv: receive, .. } = device.operations();
        Self { send, receive, plain_opcodes, max_inline, staging: None }
    }

    pub(super) fn stage_up_to(
        &mut self,
        domain: &Arc<Domain>,
        bytes: usize,
        depth: u32,
    ) -> Result<()> {
        if bytes > self.max_inline as usize {
            let places = depth.next_power_of_two() as usize;
            let start =
                pages::allocate(places * bytes).ok_or(Status::INSUFFICIENT_RESOURCES)?.as_ptr();
            let staging =
                Staging { region: None, memory: Foreign(start), places, place_bytes: bytes };
            let (staging, memory) = (
                self.staging.insert(staging),
                std::ptr::slice_from_raw_parts_mut(start, places * bytes),
            );
            // SAFETY: the device only reads it, and the region goes before the memory.
            staging.region =
                Some(unsafe { Region::new(domain, memory, start.addr() as u64, Access::empty()) }?);
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: `allocate` has made it, with this size.
        unsafe {
            pages::free(NonNull::new_unchecked(self.memory.0), self.places * self.place_bytes)
        };
    }
}

#[inline(always)]
pub(super) fn receive_request(wr_id: u64, segments: &[Segment]) -> ibv_recv_wr {
    let (sg_list, num_sge) = (segments.as_ptr().cast_mut().cast(), segments.len() as c_int);
    ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge, _padding: 0 }
}

/// Writes only the fields that a provider reads for this work, which must not be a bind.
#[inline(always)]
fn write_send_request(
    to: &mut MaybeUninit<ibv_send_wr>,
    kind: QpKind,
    entry: &SendEntry,
    segments: &[Segment],
) {
    let SendEntry { remote_address: remote_addr, remote_key: rkey, compare, swap_or_add, .. } =
        *entry;
    let opcode = u32::from(entry.opcode);
    let atomic = |compare_add, swap| Atomic { remote_addr, compare_add, swap, rkey, _padding: 0 };
    let target = match opcode {
        IBV_WR_ATOMIC_CMP_AND_SWP => Target { atomic: atomic(compare, swap_or_add) },
        IBV_WR_ATOMIC_FETCH_AND_ADD => Target { atomic: atomic(swap_or_add, 0) },
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if kind == QpKind::Datagram => {
            let ah = std::ptr::with_exposed_provenance_mut(remote_addr as usize);
            Target { ud: Datagram { ah, remote_qpn: compare as u32, remote_qkey: rkey } }
        }
        _ => Target { rdma: Remote { remote_addr, rkey } },
    };
    let is_key = matches!(opcode, IBV_WR_LOCAL_INV | IBV_WR_SEND_WITH_INV);
    let to = to.as_mut_ptr();
    // SAFETY: these are fields of the request, which hold nothing to drop.
    unsafe {
        ((*to).wr_id, (*to).next) = (entry.id, null_mut());
        ((*to).sg_list, (*to).num_sge) =
            (segments.as_ptr().cast_mut().cast(), segments.len() as c_int);
        ((*to).opcode, (*to).send_flags) = (opcode, entry.flags.into());
        (*to).imm_data = if is_key { entry.immediate } else { entry.immediate.to_be() };
        (*to).wr = target;
    }
}

impl QueuePair {
    /// Links the requests, whose link is at `next`, and gives them to the provider.
    ///
    /// # Safety
    /// As for [`Post::post`]. There must be at least one request, and each must have been written.
    #[inline(always)]
    unsafe fn submit<Request>(
        &self,
        post: PostFunction<Request>,
        requests: &mut [MaybeUninit<Request>],
        next: usize,
    ) -> Result<(), (usize, Failure)> {
        let (first, mut refused) = (requests.as_mut_ptr().cast::<Request>(), MaybeUninit::uninit());
        for later in 1..requests.len() {
            // SAFETY: both are requests of the slice, and the link is a pointer inside the first.
            unsafe {
                first
                    .add(later - 1)
                    .byte_add(next)
                    .cast::<*mut Request>()
                    .write_unaligned(first.add(later))
            };
        }
        let refused = refused.write(first);
        // SAFETY: as the caller promises.
        match post.map_or(libc::EOPNOTSUPP, |post| unsafe { post(self.raw.0, first, refused) }) {
            0 => Ok(()),
            code => {
                // A provider that has queued them all, and then failed, names none.
                let position = refused.addr().wrapping_sub(first.addr()) / size_of::<Request>();
                Err((position.min(requests.len()), self.refusal(code)))
            }
        }
    }

    #[cold]
    fn refusal(&self, code: c_int) -> Failure {
        Failure::of_call(&self.domain.device.name, "posting", errno_of(code))
    }

    /// # Safety
    /// As for [`Post::post`].
    #[cold]
    unsafe fn post_alone(
        &self,
        mut entry: SendEntry,
        segments: &[Segment],
    ) -> Result<(), (usize, Failure)> {
        let device = &self.domain.device;
        let opcode =
            SendOpcode::from_code(entry.opcode).ok_or((0, Status::INVALID_PARAMETER.into()))?;
        let is_sink = |it: &Segment| self.domain.access_of(it.key).contains(Access::REMOTE_WRITE);
        let staged;
        let segments = match (missing_feature(device, opcode), &self.poster.staging, segments) {
            (Some(feature), ..) => return Err((0, device.lacks(feature))),
            _ if opcode == SendOpcode::BindWindow => {
                // SAFETY: as the caller promises.
                return unsafe { self.bind(&entry) }.map_err(|why| (0, why));
            }
            // The peer answers with a write, which a `Buffer` must never allow.
            _ if opcode == SendOpcode::Read
                && (segments.len() > 1 || !segments.iter().all(is_sink)) =>
            {
                let feature =
                    "reads but into one slice of a region with REMOTE_WRITE, as it is iWARP";
                return Err((0, device.lacks(feature)));
            }
            (_, Some(staging), [data]) if entry.flags & SendFlags::INLINE.bits() != 0 => {
                // SAFETY: as the caller promises.
                staged = [unsafe { staging.copy(entry.id, data) }];
                entry.flags &= !SendFlags::INLINE.bits();
                &staged
            }
            _ => segments,
        };
        let mut request = [MaybeUninit::uninit()];
        write_send_request(&mut request[0], self.kind, &entry, segments);
        // SAFETY: as the caller promises.
        unsafe { self.submit(self.poster.send, &mut request, 0) }
    }

    /// # Safety
    /// As for [`Post::post`].
    unsafe fn bind(&self, entry: &SendEntry) -> Result<()> {
        let SendEntry {
            id: wr_id, remote_key: rkey, remote_address: addr, compare: length, ..
        } = *entry;
        const { assert!(ZERO_BASED == IBV_ACCESS_ZERO_BASED) };
        self.domain.bind(rkey, entry.swap_or_add as u32, |kind, mw, mr| {
            let (device, send_flags) = (&self.domain.device, entry.flags.into());
            let bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags: entry.immediate };
            if kind == WindowKind::One {
                let bind =
                    device.operations().bind_mw.ok_or_else(|| device.lacks("windows of type 1"))?;
                // SAFETY: all three objects are valid.
                let code = unsafe {
                    bind(self.raw.0, mw, &mut ibv_mw_bind { wr_id, send_flags, bind_info })
                };
                return device.check("ibv_bind_mw", code);
            }
            let (opcode, bind_mw) = (IBV_WR_BIND_MW, Bind { mw, rkey, bind_info });
            let request = ibv_send_wr { wr_id, opcode, send_flags, bind_mw, ..<_>::default() };
            // SAFETY: as the caller promises.
            unsafe { self.submit(self.poster.send, &mut [MaybeUninit::new(request)], 0) }
                .map_err(|(_, why)| why)
        })
    }
}

impl Staging {
    /// # Safety
    /// `data` must be readable, and the earlier work with this place must have completed.
    unsafe fn copy(&self, id: u64, data: &Segment) -> Segment {
        let place =
            self.memory.0.wrapping_add((id as usize & (self.places - 1)) * self.place_bytes);
        let (from, length) =
            (std::ptr::with_exposed_provenance(data.address as usize), data.length as usize);
        assert!(length <= self.place_bytes, "the library has checked the inline data's length");
        // SAFETY: it fits the place, and the caller promises the rest.
        unsafe { place.copy_from_nonoverlapping(from, length) };
        let key = self.region.as_ref().map_or(0, |region| region.local_key);
        Segment { address: place.addr() as u64, length: data.length, key }
    }
}

impl Post<SendEntry> for QueuePair {
    #[inline(always)]
    fn is_plain(&self, entry: &SendEntry, segments: &[Segment]) -> bool {
        let is_inline = entry.flags & SendFlags::INLINE.bits() != 0;
        self.poster.plain_opcodes >> entry.opcode & 1 != 0
            && !(is_inline && segments.iter().any(|data| data.length > self.poster.max_inline))
    }

    #[inline(always)]
    unsafe fn post<'a, const N: usize>(
        &self,
        count: usize,
        work: impl Fn(usize) -> (SendEntry, &'a [Segment]),
    ) -> Result<(), (usize, Failure)> {
        let mut requests = [const { MaybeUninit::uninit() }; N];
        for (position, request) in requests[..count].iter_mut().enumerate() {
            let (entry, segments) = work(position);
            if count == 1 && !self.is_plain(&entry, segments) {
                // SAFETY: as the caller promises.
                return unsafe { self.post_alone(entry, segments) };
            }
            write_send_request(request, self.kind, &entry, segments);
        }
        // SAFETY: as the caller promises.
        unsafe {
            self.submit(
                self.poster.send,
                &mut requests[..count],
                std::mem::offset_of!(ibv_send_wr, next),
            )
        }
    }
}

impl Post<ReceiveEntry> for QueuePair {
    #[inline(always)]
    fn is_plain(&self, _: &ReceiveEntry, _: &[Segment]) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn post<'a, const N: usize>(
        &self,
        count: usize,
        work: impl Fn(usize) -> (ReceiveEntry, &'a [Segment]),
    ) -> Result<(), (usize, Failure)> {
        let mut requests = [const { MaybeUninit::uninit() }; N];
        for (position, request) in requests[..count].iter_mut().enumerate() {
            let (entry, segments) = work(position);
            request.write(receive_request(entry.id, segments));
        }
        let next = std::mem::offset_of!(ibv_recv_wr, next);
        // SAFETY: as the caller promises.
        unsafe { self.submit(self.poster.receive, &mut requests[..count], next) }?;
        self.flush_late_receives();
        Ok(())
    }
}
