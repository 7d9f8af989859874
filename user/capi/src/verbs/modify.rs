//! The attributes of a queue pair, both ways.

use std::ffi::c_int;

use winverbs::{Access, AddressPath, QpAttributes, QpChange, QpState};
use winverbs_abi::QpMask;
use winverbs_abi::limits::READ_DEPTH;

use super::ah::{ah_attributes, path_of};
use super::mtu_code;
use crate::abi::*;
use crate::call::or_errno;
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref, get};

fn state_of(code: u32) -> Result<QpState> {
    let state = u8::try_from(code).ok().and_then(QpState::from_code);
    state.ok_or_else(|| Errno::INVALID.because("there is no such state of a queue pair"))
}

fn change_of(given: &ibv_qp_attr, mask: u32) -> Result<QpChange> {
    let has = |bits| mask & bits != 0;
    // With one path, a queue pair is always in the migrated state.
    let is_plain = !has(!(QpMask::all().bits() | IBV_QP_PATH_MIG_STATE))
        && (!has(IBV_QP_PATH_MIG_STATE) || given.path_mig_state == IBV_MIG_MIGRATED);
    Errno::lacking_unless(is_plain, "alternate paths, rate limits and resizing of queue pairs")?;
    let mut change = match has(IBV_QP_STATE) {
        true => QpChange::to(state_of(given.qp_state)?),
        false => QpChange::same_state(),
    };
    if has(IBV_QP_AV) {
        let path = path_of(&given.ah_attr)?;
        change = change.path(path.gid_index, path.peer).ip_header(path.ip_header);
    }
    let mtu = || match given.path_mtu {
        code @ IBV_MTU_256..=IBV_MTU_4096 => Ok(128 << code),
        _ => Err(Errno::INVALID.because("there is no such MTU")),
    };
    macro_rules! take {
        ($($bit:ident => $setter:ident($value:expr),)*) => {$(
            if has($bit) {
                change = change.$setter($value);
            }
        )*};
    }
    take! {
        IBV_QP_CUR_STATE => expect_state(state_of(given.cur_qp_state)?),
        IBV_QP_EN_SQD_ASYNC_NOTIFY => notify_when_drained(given.en_sqd_async_notify != 0),
        // Programs pass the flags of their regions here.
        IBV_QP_ACCESS_FLAGS => access(Access::from_bits_truncate(given.qp_access_flags)),
        IBV_QP_PKEY_INDEX => pkey_index(given.pkey_index),
        IBV_QP_PORT => port(given.port_num),
        IBV_QP_QKEY => qkey(given.qkey),
        IBV_QP_PATH_MTU => mtu(mtu()?),
        IBV_QP_TIMEOUT => ack_timeout(given.timeout),
        IBV_QP_RETRY_CNT => retry_count(given.retry_cnt),
        IBV_QP_RNR_RETRY => rnr_retry_count(given.rnr_retry),
        IBV_QP_RQ_PSN => receive_psn(given.rq_psn),
        // perftest asks for all that the peer offers. Using fewer does no harm.
        IBV_QP_MAX_QP_RD_ATOMIC => initiator_depth(given.max_rd_atomic.min(READ_DEPTH)),
        IBV_QP_MIN_RNR_TIMER => rnr_timer(given.min_rnr_timer),
        IBV_QP_SQ_PSN => send_psn(given.sq_psn),
        IBV_QP_MAX_DEST_RD_ATOMIC => responder_resources(given.max_dest_rd_atomic),
        IBV_QP_DEST_QPN => peer_qp(given.dest_qp_num),
    }
    Ok(change)
}

pub(crate) fn qp_attributes(ours: &QpAttributes) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: ours.state as u32,
        cur_qp_state: ours.state as u32,
        path_mtu: mtu_code(ours.mtu),
        qkey: ours.qkey,
        rq_psn: ours.receive_psn,
        sq_psn: ours.send_psn,
        dest_qp_num: ours.peer_qp,
        qp_access_flags: ours.access.bits(),
        ah_attr: match ours.peer.is_unspecified() {
            true => ibv_ah_attr::default(),
            false => ah_attributes(
                AddressPath::new(ours.gid_index, ours.peer)
                    .port(ours.port)
                    .ip_header(ours.ip_header),
            ),
        },
        pkey_index: ours.pkey_index,
        sq_draining: ours.is_draining.into(),
        max_rd_atomic: ours.initiator_depth,
        max_dest_rd_atomic: ours.responder_resources,
        min_rnr_timer: ours.rnr_timer,
        port_num: ours.port,
        timeout: ours.ack_timeout,
        retry_cnt: ours.retry_count,
        rnr_retry: ours.rnr_retry_count,
        ..<_>::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_modify_qp(qp: Ref<Qp>, given: Ref<ibv_qp_attr>, mask: u32) -> c_int {
    or_errno(|| {
        let (qp, given) = (qp.get()?, given.get()?);
        let mut path = qp.path.lock();
        let is_reset = mask & IBV_QP_STATE != 0 && given.qp_state == QpState::Reset as u32;
        let _no_posting = is_reset.then(|| (qp.posting_sends.lock(), qp.posting_receives.lock()));
        qp.pair.modify(&change_of(given, mask)?)?;
        if mask & IBV_QP_AV != 0 || qp.pair.state() == QpState::Reset {
            *path = (mask & IBV_QP_AV != 0).then_some(given.ah_attr);
        }
        qp.publish_state();
        Ok(())
    })
}

/// Fills in everything, whatever the mask asks for.
#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_query_qp(
    qp: Ref<Qp>,
    out: Out<ibv_qp_attr>,
    _mask: u32,
    creation_out: Out<ibv_qp_init_attr>,
) -> c_int {
    or_errno(|| {
        let qp = qp.get()?;
        let (known, cap) = (qp_attributes(&qp.pair.query()?), qp.granted);
        out.put(ibv_qp_attr { cap, ah_attr: qp.path.lock().unwrap_or(known.ah_attr), ..known })?;
        qp.publish_state();
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = get!(qp.qp_base);
        let sq_sig_all = qp.signals_all.into();
        creation_out.put(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        })
    })
}
