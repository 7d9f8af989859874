//! Posting lists of work requests.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use winverbs::{Access, Memory, ReceiveWork, RemoteMemory, SendWork, raw};
use winverbs_abi::limits::INLINE_BYTES;

use super::{Mw, Qp, Srq};
use crate::abi::*;
use crate::call::{Errno, Result, or_errno};
use crate::pointer::{Out, Ref, get, set};

/// Room to join the pieces of inline data.
type Scratch = MaybeUninit<[u8; INLINE_BYTES as usize]>;

const _: () = assert!(size_of::<ibv_sge>() == size_of::<raw::Segment>());

#[inline]
fn list_of<'a>(list: Ref<ibv_sge>, count: c_int) -> Result<&'a [ibv_sge]> {
    list.slice(count.try_into().map_err(|_| Errno::INVALID)?)
}

#[inline]
fn registered(list: &[ibv_sge]) -> Memory<'_> {
    // SAFETY: the two have one layout, and no Rust reference covers C's memory.
    unsafe { raw::segments(std::slice::from_raw_parts(list.as_ptr().cast(), list.len())) }
}

/// # Safety
/// The result must be out of use before `scratch` is used again.
#[inline]
unsafe fn inline_data<'a>(list: &[ibv_sge], scratch: *mut Scratch) -> Result<&'a [u8]> {
    let bytes_of = |piece: &ibv_sge| {
        // SAFETY: in inline work C gives the addresses of its own memory.
        unsafe { Ref::<u8>::from_token(piece.addr) }.slice(piece.length as usize)
    };
    if let [piece] = list {
        return bytes_of(piece);
    }
    let (start, mut length) = (scratch.cast::<u8>(), 0);
    for piece in list {
        let bytes = bytes_of(piece)?;
        let fits = length + bytes.len() <= size_of::<Scratch>();
        Errno::INVALID.unless(fits, "the inline data is too long")?;
        // SAFETY: it fits, and the caller lends the room.
        unsafe { start.add(length).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        length += bytes.len();
    }
    // SAFETY: that much has been written.
    Ok(unsafe { std::slice::from_raw_parts(start, length) })
}

/// Only the low byte of the key is the caller's to choose.
pub(super) fn bind_work<'a>(bind: &Bind, kind: u32) -> Result<SendWork<'a>> {
    let (window, info) = (bind.mw.get()?, &bind.bind_info);
    let cause = "ibv_bind_mw binds windows of type 1, and work requests those of type 2";
    Errno::INVALID.unless(get!(window.kind) == kind, cause)?;
    let range = raw::WindowRange {
        region_key: info.mr.optional().map_or(0, |region| get!(region.lkey)),
        address: info.addr,
        length: info.length,
        is_zero_based: info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0,
    };
    let key = get!(window.rkey) & !0xFF | bind.rkey & 0xFF;
    Ok(raw::bind(key, range, Access::from_bits_truncate(info.mw_access_flags)))
}

#[inline]
fn with_flags<'a>(qp: &Qp, mut work: SendWork<'a>, id: u64, flags: u32) -> SendWork<'a> {
    if flags & IBV_SEND_SIGNALED == 0 && !qp.signals_all {
        work = work.unsignalled();
    }
    if flags & IBV_SEND_SOLICITED != 0 {
        work = work.solicited();
    }
    if flags & IBV_SEND_FENCE != 0 {
        work = work.fenced();
    }
    work.id(id)
}

/// # Safety
/// The result must be out of use before `scratch` is used again.
#[inline]
unsafe fn send_work<'a>(
    qp: &Qp,
    wr: &'a ibv_send_wr,
    scratch: *mut Scratch,
) -> Result<SendWork<'a>> {
    // Not read in advance, as programs leave the list unset in work that has none.
    let memory = || match list_of(wr.sg_list, wr.num_sge)? {
        list if wr.send_flags & IBV_SEND_INLINE != 0 => {
            // SAFETY: as the caller promises.
            unsafe { inline_data(list, scratch) }.map(Memory::inline)
        }
        list => Ok(registered(list)),
    };
    // Inline means nothing to these, and Linux's adapters ignore it.
    let results = || list_of(wr.sg_list, wr.num_sge).map(registered);
    // SAFETY: any bits make these, and only the one that the work means is used.
    let (rdma, atomic, ud) = unsafe { (&wr.wr.rdma, &wr.wr.atomic, &wr.wr.ud) };
    let remote = || RemoteMemory { address: rdma.remote_addr, key: rdma.rkey };
    let word = || RemoteMemory { address: atomic.remote_addr, key: atomic.rkey };
    let immediate = || u32::from_be(wr.imm_data);
    let mut work = match wr.opcode {
        IBV_WR_RDMA_WRITE => SendWork::write(memory()?, remote()),
        IBV_WR_RDMA_WRITE_WITH_IMM => SendWork::write(memory()?, remote()).immediate(immediate()),
        IBV_WR_SEND => SendWork::send(memory()?),
        IBV_WR_SEND_WITH_IMM => SendWork::send(memory()?).immediate(immediate()),
        IBV_WR_SEND_WITH_INV => SendWork::send(memory()?).invalidating(wr.imm_data),
        IBV_WR_RDMA_READ => SendWork::read(results()?, remote()),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            SendWork::compare_swap(results()?, word(), atomic.compare_add, atomic.swap)
        }
        IBV_WR_ATOMIC_FETCH_AND_ADD => SendWork::fetch_add(results()?, word(), atomic.compare_add),
        IBV_WR_LOCAL_INV => SendWork::invalidate(wr.imm_data),
        IBV_WR_BIND_MW => bind_work(&wr.bind_mw, IBV_MW_TYPE_2)?,
        _ => return Err(Errno::INVALID.because("there is no such send operation")),
    };
    if get!(qp.qp_base.qp_type) == IBV_QPT_UD
        && matches!(wr.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
    {
        work = work.to(&ud.ah.get()?.handle, ud.remote_qpn, ud.remote_qkey);
    }
    Ok(with_flags(qp, work, wr.wr_id, wr.send_flags))
}

/// Walks C's list, and ends early at a request that cannot be translated.
struct List<Wr> {
    next: Ref<Wr>,
    current: Ref<Wr>,
    failure: Result<()>,
}

impl<Wr> List<Wr> {
    #[inline]
    fn new(first: Ref<Wr>) -> Self {
        Self { next: first, current: first, failure: Ok(()) }
    }

    #[inline]
    fn take<'a, Work>(
        &mut self,
        translate: impl FnOnce(&'a Wr) -> (Ref<Wr>, Result<Work>),
    ) -> Option<Work>
    where
        Wr: 'a,
    {
        let (next, work) = translate(self.next.optional()?);
        self.current = std::mem::replace(&mut self.next, next);
        work.map_err(|errno| self.failure = Err(errno)).ok()
    }

    /// The request that was taken last is the one that either side has refused.
    #[inline]
    fn finish(self, posted: Result<()>, refused: Out<Ref<Wr>>) -> Result<()> {
        posted.and(self.failure).inspect_err(|_| {
            // Some programs pass a null, having no use for it.
            let _ = refused.put(self.current);
        })
    }
}

impl List<ibv_recv_wr> {
    #[inline]
    fn receives<'a>(&mut self) -> impl Iterator<Item = ReceiveWork<'a>> {
        std::iter::from_fn(|| {
            self.take(|wr| {
                let memory = list_of(wr.sg_list, wr.num_sge).map(registered);
                (wr.next, memory.map(|memory| ReceiveWork::new(memory).id(wr.wr_id)))
            })
        })
    }
}

#[inline]
pub(super) fn post_sends(
    qp: &Qp,
    first: Ref<ibv_send_wr>,
    refused: Out<Ref<ibv_send_wr>>,
) -> Result<()> {
    let (mut list, mut scratch) = (List::new(first), Scratch::uninit());
    let scratch = &raw mut scratch;
    // SAFETY: posting copies each work before it asks for the next.
    let sends =
        std::iter::from_fn(|| list.take(|wr| (wr.next, unsafe { send_work(qp, wr, scratch) })));
    let posted = qp.pair.post_sends(sends).map_err(Errno::from);
    list.finish(posted, refused)
}

pub(super) extern "C" fn post_send(
    qp: Ref<Qp>,
    first: Ref<ibv_send_wr>,
    refused: Out<Ref<ibv_send_wr>>,
) -> c_int {
    or_errno(|| post_sends(qp.get()?, first, refused))
}

pub(super) extern "C" fn post_recv(
    qp: Ref<Qp>,
    first: Ref<ibv_recv_wr>,
    refused: Out<Ref<ibv_recv_wr>>,
) -> c_int {
    or_errno(|| {
        let mut list = List::new(first);
        let posted = qp.get()?.pair.post_receives(list.receives()).map_err(Errno::from);
        list.finish(posted, refused)
    })
}

pub(super) extern "C" fn post_srq_recv(
    srq: Ref<Srq>,
    first: Ref<ibv_recv_wr>,
    refused: Out<Ref<ibv_recv_wr>>,
) -> c_int {
    or_errno(|| {
        let (mut list, srq) = (List::new(first), srq.get()?);
        let posted = list.receives().try_for_each(|work| Ok(srq.queue.post_receive(work)?));
        list.finish(posted, refused)
    })
}

pub(super) extern "C" fn bind_mw(qp: Ref<Qp>, mw: Ref<Mw>, request: Ref<ibv_mw_bind>) -> c_int {
    or_errno(|| {
        let (qp, window, request) = (qp.get()?, mw.get()?, request.get()?);
        let old = get!(window.rkey);
        let rkey = old & !0xFF | old.wrapping_add(1) & 0xFF;
        let work = bind_work(&Bind { mw, rkey, bind_info: request.bind_info }, IBV_MW_TYPE_1)?;
        qp.pair.post_send(with_flags(qp, work, request.wr_id, request.send_flags))?;
        set!(window.rkey = rkey);
        Ok(())
    })
}
