//! Address handles, and GIDs as C has them.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use winverbs::{AddressHandle, AddressPath, IpHeader, RoutingHeader};

use crate::abi::*;
use crate::call::{or_errno, or_minus_one, or_null};
use crate::errno::{Errno, Result};
use crate::pointer::{Out, Ref, get, state_of};

state_of!(ibv_ah => AhState);

pub(crate) struct AhState {
    pub(super) handle: AddressHandle,
    _pd: Arc<Pd>,
}

const HOP_LIMIT: u8 = 64;

pub(crate) fn gid_of(address: IpAddr) -> ibv_gid {
    let bits = u128::from_be_bytes(winverbs_abi::Gid::from(address).bytes);
    ibv_gid { halves: [(bits >> 64) as u64, bits as u64].map(u64::to_be) }
}

pub(super) fn address_of(gid: &ibv_gid) -> IpAddr {
    let [high, low] = gid.halves.map(|half| u128::from(u64::from_be(half)));
    Ipv6Addr::from_bits(high << 64 | low).to_canonical()
}

pub(crate) fn ah_attributes(path: AddressPath) -> ibv_ah_attr {
    let header = path.ip_header;
    let grh = ibv_global_route {
        dgid: gid_of(path.peer),
        sgid_index: path.gid_index as u8,
        flow_label: header.flow_label(),
        hop_limit: if header.hop_limit() == 0 { HOP_LIMIT } else { header.hop_limit() },
        traffic_class: header.traffic_class(),
    };
    ibv_ah_attr { grh, is_global: 1, port_num: path.port, ..<_>::default() }
}

pub(super) fn path_of(attributes: &ibv_ah_attr) -> Result<AddressPath> {
    let cause = "RoCE addresses by GID, not by LID: set is_global, or give the program a GID index";
    Errno::INVALID.unless(attributes.is_global != 0, cause)?;
    let ibv_global_route { dgid, sgid_index, flow_label, hop_limit, traffic_class } =
        attributes.grh;
    let header = IpHeader::new().with_traffic_class(traffic_class).with_hop_limit(hop_limit);
    let path = AddressPath::new(sgid_index.into(), address_of(&dgid)).port(attributes.port_num);
    Ok(path.ip_header(header.with_flow_label(flow_label)))
}

fn create(pd: Ref<Pd>, attributes: &ibv_ah_attr) -> Result<Ref<Ah>> {
    let (context, path) = (pd.context()?, path_of(attributes)?);
    let owner = context.state()?;
    let state = AhState { handle: pd.get()?.create_address_handle(&path)?, _pd: owner.share(pd)? };
    Ok(owner.adopt(Ah::new(ibv_ah { context, pd, handle: owner.new_handle() }, state)))
}

fn reply_attributes(
    context: Ref<ibv_context>,
    port: u8,
    wc: Ref<ibv_wc>,
    header: Ref<[u8; 40]>,
) -> Result<ibv_ah_attr> {
    Errno::INVALID
        .unless(wc.get()?.wc_flags & IBV_WC_GRH != 0, "the completion has no routing header")?;
    let path = context.state()?.device.reply_path(port, &RoutingHeader::parse(header.get()?)?)?;
    Ok(ah_attributes(path))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_create_ah(pd: Ref<Pd>, attributes: Ref<ibv_ah_attr>) -> Ref<Ah> {
    or_null(|| create(pd, attributes.get()?))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_init_ah_from_wc(
    context: Ref<ibv_context>,
    port: u8,
    wc: Ref<ibv_wc>,
    header: Ref<[u8; 40]>,
    out: Out<ibv_ah_attr>,
) -> c_int {
    or_minus_one(|| out.put(reply_attributes(context, port, wc, header)?))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_ibv_create_ah_from_wc(
    pd: Ref<Pd>,
    wc: Ref<ibv_wc>,
    header: Ref<[u8; 40]>,
    port: u8,
) -> Ref<Ah> {
    or_null(|| create(pd, &reply_attributes(pd.context()?, port, wc, header)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn winverbs_ibv_destroy_ah(ah: Ref<Ah>) -> c_int {
    or_errno(|| {
        let owner = ah.get().and_then(|handle| get!(handle.context).state())?;
        // SAFETY: C is done with it.
        unsafe { owner.release(ah) }.map(drop)
    })
}
