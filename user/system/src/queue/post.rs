//! Posting: from the library's entries to the provider's requests.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use winverbs_abi::ring::{ReceiveEntry, Segment, SendEntry, SendFlags, SendOpcode, ZERO_BASED};
use winverbs_abi::{Access, QpState, Status, WindowKind};

use super::QueuePair;
use super::staging::Staging;
use crate::device::Device;
use crate::failure::{Failure, Result, errno_of};
use crate::ffi::*;
use crate::memory::Domain;

type PostFunction<Request> =
    unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// One of a queue pair's two queues, by the header `H` of its work.
///
/// Inline data is one segment with no key. A datagram names its address handle by its address. A
/// failure has the position of the first work that is not
/// posted, which is past the last if only telling the device has failed.
pub trait Post<H> {
    /// Whether the queue takes a segment, its state allows the work, and that needs no more than a request.
    fn is_plain(&self, header: &H, segments: &[Segment]) -> bool;

    /// Posts from 1 to `N` pieces of plain work, which `work` gives by position. A failure has an errno.
    ///
    /// # Safety
    /// The queue pair must not have been destroyed, the queue must have room, and no other thread may be
    /// posting to it. What the work names is the device's until it has completed, or the queue pair has
    /// been reset or destroyed.
    unsafe fn post<'a, const N: usize>(
        &self,
        count: usize,
        work: impl Fn(usize) -> (H, &'a [Segment]),
    ) -> Result<(), (usize, i32)>;

    /// Posts any work. `place` is below the depth, and no other unpolled work of the queue has it.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn post_alone(
        &self,
        header: H,
        segments: &[Segment],
        place: usize,
    ) -> Result<(), (usize, Failure)>;
}

/// What posting needs, in one place.
pub(super) struct Poster {
    send: PostFunction<ibv_send_wr>,
    receive: PostFunction<ibv_recv_wr>,
    /// A bit for each opcode that needs no more than a request, and [`RECEIVE`] if it has receives.
    plain_work: u32,
    /// Those of them that the state allows.
    ready: AtomicU32,
    max_inline: u32,
    staging: Option<Staging>,
}

const RECEIVE: u32 = 1 << 31;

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
    /// Only a queue that takes a segment has plain work.
    pub(super) fn new(device: &Device, [has_sends, has_receives]: [bool; 2]) -> Result<Self> {
        let is_plain = |opcode: &SendOpcode| match opcode {
            SendOpcode::BindWindow => false,
            SendOpcode::Read => !device.is_iwarp,
            _ => missing_feature(device, *opcode).is_none(),
        };
        let plain =
            (0..).map_while(SendOpcode::from_code).filter(|opcode| has_sends && is_plain(opcode));
        let plain_work = plain
            .fold(if has_receives { RECEIVE } else { 0 }, |bits, opcode| bits | 1 << opcode as u8);
        let ibv_context_ops { post_send, post_recv, .. } = device.operations();
        let (send, receive) =
            post_send.zip(post_recv).ok_or_else(|| device.lacks("way to post work"))?;
        Ok(Self { send, receive, plain_work, ready: 0.into(), max_inline: 0, staging: None })
    }

    /// What is wanted beyond what the device has granted is staged.
    pub(super) fn allow_inline(
        &mut self,
        domain: &Arc<Domain>,
        granted: u32,
        wanted: usize,
        depth: u32,
    ) -> Result<()> {
        self.max_inline = granted;
        self.staging =
            (wanted > granted as usize).then(|| Staging::new(domain, wanted, depth)).transpose()?;
        Ok(())
    }

    pub(super) fn note_state(&self, state: u8) {
        let from = |first: QpState, bits| if state >= first as u8 { bits } else { 0 };
        self.ready.store(
            (from(QpState::Init, RECEIVE) | from(QpState::ReadyToSend, !RECEIVE)) & self.plain_work,
            Release,
        );
    }
}

#[inline(always)]
pub(super) fn receive_request(wr_id: u64, segments: &[Segment]) -> ibv_recv_wr {
    let (sg_list, num_sge) = (segments.as_ptr().cast_mut().cast(), segments.len() as c_int);
    ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge, _padding: 0 }
}

/// Writes only the fields that a provider reads for this work, which must not be a bind.
#[inline(always)]
fn write_send_request(to: &mut MaybeUninit<ibv_send_wr>, entry: &SendEntry, segments: &[Segment]) {
    let SendEntry { remote_address: remote_addr, remote_key: rkey, compare, swap_or_add, .. } =
        *entry;
    let opcode = u32::from(entry.opcode);
    let atomic = |compare_add, swap| Atomic { remote_addr, compare_add, swap, rkey, _padding: 0 };
    let to = to.as_mut_ptr();
    // SAFETY: these are fields of the request, which hold nothing to drop.
    unsafe {
        ((*to).wr_id, (*to).next) = (entry.id, null_mut());
        ((*to).sg_list, (*to).num_sge) =
            (segments.as_ptr().cast_mut().cast(), segments.len() as c_int);
        ((*to).opcode, (*to).send_flags) = (opcode, entry.flags.into());
        match opcode {
            IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => {
                (*to).imm_data = entry.immediate.to_be()
            }
            IBV_WR_LOCAL_INV | IBV_WR_SEND_WITH_INV => (*to).imm_data = entry.immediate,
            _ => {}
        }
        match opcode {
            IBV_WR_ATOMIC_CMP_AND_SWP => (*to).wr.atomic = atomic(compare, swap_or_add),
            IBV_WR_ATOMIC_FETCH_AND_ADD => (*to).wr.atomic = atomic(swap_or_add, 0),
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if remote_addr == 0 => {}
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                let ah = std::ptr::with_exposed_provenance_mut(remote_addr as usize);
                (*to).wr.ud = Datagram { ah, remote_qpn: compare as u32, remote_qkey: rkey };
            }
            _ => (*to).wr.rdma = Remote { remote_addr, rkey },
        }
    }
}

impl Post<SendEntry> for QueuePair {
    #[inline(always)]
    fn is_plain(&self, entry: &SendEntry, segments: &[Segment]) -> bool {
        let is_inline = entry.flags & SendFlags::INLINE.bits() != 0;
        self.poster.ready.load(Acquire) & 1 << entry.opcode != 0
            && !(is_inline && segments.iter().any(|data| data.length > self.poster.max_inline))
    }

    #[inline(always)]
    unsafe fn post<'a, const N: usize>(
        &self,
        count: usize,
        work: impl Fn(usize) -> (SendEntry, &'a [Segment]),
    ) -> Result<(), (usize, i32)> {
        let mut requests = [const { MaybeUninit::uninit() }; N];
        for (position, request) in requests[..count].iter_mut().enumerate() {
            let (entry, segments) = work(position);
            write_send_request(request, &entry, segments);
        }
        // SAFETY: as the caller promises.
        unsafe { self.submit(self.poster.send, &mut requests[..count]) }
    }

    unsafe fn post_alone(
        &self,
        mut entry: SendEntry,
        segments: &[Segment],
        place: usize,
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
                staged = [unsafe { staging.copy(place, data) }];
                entry.flags &= !SendFlags::INLINE.bits();
                &staged
            }
            _ => segments,
        };
        // SAFETY: as the caller promises.
        unsafe { self.post::<1>(1, |_| (entry, segments)) }
            .map_err(|(at, errno)| (at, self.refusal(errno)))
    }
}

impl Post<ReceiveEntry> for QueuePair {
    #[inline(always)]
    fn is_plain(&self, _: &ReceiveEntry, _: &[Segment]) -> bool {
        self.poster.ready.load(Acquire) & RECEIVE != 0
    }

    #[inline(always)]
    unsafe fn post<'a, const N: usize>(
        &self,
        count: usize,
        work: impl Fn(usize) -> (ReceiveEntry, &'a [Segment]),
    ) -> Result<(), (usize, i32)> {
        let mut requests = [const { MaybeUninit::uninit() }; N];
        for (position, request) in requests[..count].iter_mut().enumerate() {
            let (entry, segments) = work(position);
            request.write(receive_request(entry.id, segments));
        }
        // SAFETY: as the caller promises.
        unsafe { self.submit(self.poster.receive, &mut requests[..count]) }?;
        self.flush_late_receives();
        Ok(())
    }

    unsafe fn post_alone(
        &self,
        entry: ReceiveEntry,
        segments: &[Segment],
        _: usize,
    ) -> Result<(), (usize, Failure)> {
        // SAFETY: as the caller promises.
        unsafe { self.post::<1>(1, |_| (entry, segments)) }
            .map_err(|(at, errno)| (at, self.refusal(errno)))
    }
}

impl QueuePair {
    /// For the errno of a post.
    #[cold]
    pub fn refusal(&self, errno: i32) -> Failure {
        Failure::of_call(&self.domain.device.name, "posting", errno)
    }

    /// Links the requests, and gives them to the provider.
    ///
    /// # Safety
    /// As for [`Post::post`]. There must be at least one request, and each must have been written.
    #[inline(always)]
    unsafe fn submit<Request>(
        &self,
        post: PostFunction<Request>,
        requests: &mut [MaybeUninit<Request>],
    ) -> Result<(), (usize, i32)> {
        const NEXT: usize = offset_of!(ibv_send_wr, next);
        const { assert!(NEXT == offset_of!(ibv_recv_wr, next)) };
        let first = requests.as_mut_ptr().cast::<Request>();
        for later in 1..requests.len() {
            // SAFETY: both are requests of the slice, and the link is a pointer inside the first.
            unsafe {
                first
                    .add(later - 1)
                    .byte_add(NEXT)
                    .cast::<*mut Request>()
                    .write_unaligned(first.add(later))
            };
        }
        let mut refused = first;
        // SAFETY: as the caller promises.
        match unsafe { post(self.raw.0, first, &mut refused) } {
            0 => Ok(()),
            code => {
                // A provider that has queued them all, and then failed, names none.
                let position = refused.addr().wrapping_sub(first.addr()) / size_of::<Request>();
                Err((position.min(requests.len()), errno_of(code)))
            }
        }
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
            unsafe { self.submit(self.poster.send, &mut [MaybeUninit::new(request)]) }
                .map_err(|(_, errno)| self.refusal(errno))
        })
    }
}
