//! A queue pair's attributes, in the library's form and in the device's.

use winverbs_abi::{QpAttributes, QpKind, QpMask, QpState, Status};

use crate::device::{Device, Path};
use crate::failure::Result;
use crate::ffi::ibv_qp_attr;

/// Checks a change as the driver does, since a device would only say that it is invalid.
/// Returns the state that it leads to.
pub(super) fn check(
    kind: QpKind,
    from: QpState,
    mask: QpMask,
    given: &QpAttributes,
) -> Result<QpState> {
    let to = match mask.contains(QpMask::STATE) {
        true => QpState::from_code(given.state).ok_or(Status::INVALID_PARAMETER)?,
        false => from,
    };
    let (required, optional) =
        QpMask::for_kind(kind, from, to).ok_or(Status::QP_TRANSITION_ILLEGAL)?;
    Err(match () {
        _ if !mask.contains(required) => Status::QP_ATTRIBUTE_MISSING,
        _ if !(required | optional).contains(mask) => Status::QP_ATTRIBUTE_UNEXPECTED,
        _ if mask.contains(QpMask::EXPECTED_STATE) && given.expected_state != from as u8 => {
            Status::INVALID_DEVICE_STATE
        }
        _ => return Ok(to),
    }
    .into())
}

/// For a queue pair on `port`.
pub(super) fn to_device(
    device: &Device,
    port: u8,
    mask: QpMask,
    given: &QpAttributes,
) -> Result<ibv_qp_attr> {
    let QpAttributes { gid_index, peer_gid, peer_lid, service_level, ip, mtu, .. } = *given;
    if mask.contains(QpMask::PORT) {
        device.port_info(port)?;
    }
    if mask.contains(QpMask::MTU) {
        if !mtu.is_power_of_two() || !(256..=4096).contains(&mtu) {
            return Err(Status::INVALID_PARAMETER.into());
        }
        device.check_limit(Status::MTU_LIMIT, mtu.into(), device.port_info(port)?.mtu.into())?;
    }
    for (bit, depth, most) in [
        (QpMask::INITIATOR_DEPTH, given.initiator_depth, device.limits.max_qp_init_rd_atom),
        (QpMask::RESPONDER_RESOURCES, given.responder_resources, device.limits.max_qp_rd_atom),
    ] {
        device.check_limit(
            Status::READ_DEPTH_LIMIT,
            if mask.contains(bit) { depth.into() } else { 0 },
            most,
        )?;
    }
    let path = Path { port, gid_index, peer_gid, peer_lid, service_level, ip };
    let vector = mask.contains(QpMask::PATH).then(|| device.address_vector(path)).transpose()?;
    Ok(ibv_qp_attr {
        qp_state: given.state.into(),
        path_mtu: (mtu >> 7).checked_ilog2().unwrap_or(0),
        qkey: given.qkey,
        rq_psn: given.receive_psn,
        sq_psn: given.send_psn,
        dest_qp_num: given.peer_qp,
        qp_access_flags: given.access,
        ah_attr: vector.unwrap_or_default(),
        pkey_index: given.pkey_index,
        en_sqd_async_notify: given.notify_when_drained,
        max_rd_atomic: given.initiator_depth,
        max_dest_rd_atomic: given.responder_resources,
        min_rnr_timer: given.rnr_timer,
        port_num: port,
        timeout: given.ack_timeout,
        retry_cnt: given.retry_count,
        rnr_retry: given.rnr_retry_count,
        ..ibv_qp_attr::default()
    })
}

pub(crate) fn from_device(found: &ibv_qp_attr) -> QpAttributes {
    let Path { gid_index, peer_gid, peer_lid, service_level, ip, .. } = found.ah_attr.into();
    QpAttributes {
        peer_gid,
        access: found.qp_access_flags,
        peer_qp: found.dest_qp_num,
        receive_psn: found.rq_psn,
        send_psn: found.sq_psn,
        mtu: if (1..=5).contains(&found.path_mtu) { 128 << found.path_mtu } else { 0 },
        pkey_index: found.pkey_index,
        gid_index,
        state: found.qp_state as u8,
        port: found.port_num,
        ack_timeout: found.timeout,
        retry_count: found.retry_cnt,
        rnr_retry_count: found.rnr_retry,
        rnr_timer: found.min_rnr_timer,
        initiator_depth: found.max_rd_atomic,
        responder_resources: found.max_dest_rd_atomic,
        qkey: found.qkey,
        ip,
        is_draining: found.sq_draining,
        service_level,
        peer_lid,
        ..QpAttributes::default()
    }
}
