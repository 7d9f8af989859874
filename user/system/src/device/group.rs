//! Multicast groups. The connection manager joins them, since that takes IGMP on Ethernet, and on
//! InfiniBand the subnet manager, which gives the group its GID and its LID.

use std::net::IpAddr;

use winverbs_abi::Status;

use super::{Device, addresses};
use crate::failure::{Failure, Result};
use crate::ffi::id::CmId;
use crate::ffi::{RDMA_MC_JOIN_FLAG_FULLMEMBER, ibv_ah_attr};

/// A port's place in a group, until this is dropped.
pub(crate) struct Group {
    id: CmId,
    pub(crate) address: IpAddr,
    pub(crate) path: ibv_ah_attr,
}

impl Group {
    pub(crate) fn join(device: &Device, port: u8, address: IpAddr) -> Result<Self> {
        if !address.is_multicast() {
            return Err(Status::NOT_MULTICAST.into());
        }
        if device.limits.max_mcast_grp <= 0 {
            return Err(device.lacks("multicast"));
        }
        let mut bound = addresses::of_devices(device.libraries, address.is_ipv4())
            .filter(|(_, route)| (route.device.as_ref(), route.port) == (Some(&device.name), port));
        let (id, _) = bound.next().ok_or_else(|| {
            let detail =
                format!("port {port} of {} has no IP address of the group's family", device.name);
            Failure::new(Status::NETWORK_UNREACHABLE, detail)
        })?;
        Ok(Self { path: id.join(address, RDMA_MC_JOIN_FLAG_FULLMEMBER)?, id, address })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // The id's end leaves the group too, but would not free librdmacm's record of it.
        let _ = self.id.leave(self.address);
    }
}
