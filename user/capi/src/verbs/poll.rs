//! Polling: into an array, and one by one through the extended interface.

use std::ffi::c_int;

use winverbs::Completion;

use super::Cq;
use super::turn::Turn;
use crate::abi::*;
use crate::call::{Errno, Result, guard};
use crate::pointer::{Out, Ref, set};

/// The current completion, for the thread that is between `start_poll` and `end_poll`.
pub(super) type Cursor = Turn<ibv_wc>;

const BATCH: usize = 8;

#[inline]
fn translate(completion: &Completion) -> ibv_wc {
    let (imm_data, meaning) = match (completion.immediate(), completion.invalidated_key()) {
        (Some(immediate), _) => (immediate.to_be(), IBV_WC_WITH_IMM),
        (_, Some(key)) => (key, IBV_WC_WITH_INV),
        _ => (0, 0),
    };
    ibv_wc {
        wr_id: completion.id(),
        status: completion.status() as u32,
        opcode: completion.kind() as u32,
        byte_len: completion.result().unwrap_or(0) as u32,
        imm_data,
        qp_num: completion.qp_number(),
        src_qp: completion.peer_qp(),
        wc_flags: meaning | if completion.has_routing_header() { IBV_WC_GRH } else { 0 },
        pkey_index: completion.pkey_index(),
        ..<_>::default()
    }
}

/// Takes `N` at a time.
#[inline]
fn poll_into<const N: usize>(cq: &Cq, wanted: usize, out: Out<ibv_wc>) -> Result<usize> {
    let (mut batch, mut total) = (std::array::from_fn::<_, N, _>(|_| Completion::default()), 0);
    while total < wanted {
        let count = match cq.queue.poll(&mut batch[..N.min(wanted - total)]) {
            // The next call reports it again.
            Err(_) if total != 0 => break,
            count => count?,
        };
        for completion in &batch[..count] {
            out.put_at(total, translate(completion))?;
            total += 1;
        }
        if count < N {
            break;
        }
    }
    Ok(total)
}

pub(super) extern "C" fn poll_cq(cq: Ref<Cq>, wanted: c_int, out: Out<ibv_wc>) -> c_int {
    let count = guard(|| match wanted {
        ..=0 => Ok(0),
        1 => poll_into::<1>(cq.get()?, 1, out.check()?),
        _ => poll_into::<BATCH>(cq.get()?, wanted as usize, out.check()?),
    });
    count.map_or_else(|errno| -errno.set(), |count| count as c_int)
}

pub(super) fn operations() -> ibv_cq_ex {
    macro_rules! read {
        ($field:ident: $type:ty) => {{
            extern "C" fn read(cq: Ref<Cq>) -> $type {
                // SAFETY: C reads a completion only between `start_poll` and `end_poll`.
                cq.optional().map_or(0, |cq| unsafe { cq.cursor.value() }.$field.into())
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: read!(opcode: u32),
        read_vendor_err: read!(vendor_err: u32),
        read_byte_len: read!(byte_len: u32),
        read_imm_data: read!(imm_data: u32),
        read_qp_num: read!(qp_num: u32),
        read_src_qp: read!(src_qp: u32),
        read_wc_flags: read!(wc_flags: u32),
        read_slid: read!(slid: u32),
        read_sl: read!(sl: u8),
        read_dlid_path_bits: read!(dlid_path_bits: u8),
        ..<_>::default()
    }
}

/// After a failure C does not call `end_poll`.
extern "C" fn start_poll(cq: Ref<Cq>, mask: Ref<u32>) -> c_int {
    let Some(queue) = cq.optional().filter(|_| mask.optional().is_none_or(|mask| *mask == 0))
    else {
        return Errno::INVALID.set();
    };
    queue.cursor.begin();
    let result = next_poll(cq);
    if result != 0 {
        end_poll(cq);
    }
    result
}

extern "C" fn next_poll(cq: Ref<Cq>) -> c_int {
    let result = guard(|| {
        let (cq, mut completion) = (cq.get()?, [Completion::default()]);
        if cq.queue.poll(&mut completion)? == 0 {
            return Ok(libc::ENOENT);
        }
        let wc = translate(&completion[0]);
        set!(cq.status = wc.status);
        set!(cq.wr_id = wc.wr_id);
        // SAFETY: C calls this only between `start_poll` and `end_poll`.
        *unsafe { cq.cursor.value() } = wc;
        Ok(0)
    });
    result.unwrap_or_else(Errno::set)
}

extern "C" fn end_poll(cq: Ref<Cq>) {
    if let Some(cq) = cq.optional() {
        // SAFETY: C calls this once after each `start_poll` that has succeeded.
        unsafe { cq.cursor.end() };
    }
}
