//! Ports, their tables, and paths from them.

use winverbs_abi::{Fabric, Gid, IpFields, Pkey, PortInfo, Status};

use super::Device;
use crate::failure::{Failure, Result};
use crate::ffi::*;

/// What IP has by default. With 0, the first router would drop the packet.
const USUAL_HOP_LIMIT: u8 = 64;

/// The way to a peer, as a program gives it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    pub(crate) port: u8,
    pub(crate) gid_index: u16,
    pub(crate) peer_gid: Gid,
    pub(crate) peer_lid: u16,
    pub(crate) service_level: u8,
    pub(crate) ip: IpFields,
}

impl Device {
    pub(super) fn port_index(&self, port: u8) -> Result<usize> {
        let index = port.checked_sub(1).filter(|index| *index < self.limits.phys_port_cnt);
        Ok(index.ok_or(Status::INVALID_PARAMETER_1)?.into())
    }

    fn port_attributes(&self, port: u8) -> Result<ibv_port_attr> {
        self.port_index(port)?;
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is valid, and there is room for the attributes.
        let code =
            unsafe { (self.libraries.ibv_query_port)(self.context.raw.0, port, &mut attributes) };
        self.check("ibv_query_port", code).map(|()| attributes)
    }

    fn ports(&self) -> impl Iterator<Item = ibv_port_attr> {
        (1..=self.limits.phys_port_cnt).filter_map(|port| self.port_attributes(port).ok())
    }

    pub(crate) fn is_active(&self) -> bool {
        self.ports().any(|port| port.state == IBV_PORT_ACTIVE)
    }

    pub(crate) fn most_message_bytes(&self) -> u32 {
        self.ports().map(|port| port.max_msg_sz).min().unwrap_or(u32::MAX)
    }

    pub(crate) fn port_info(&self, port: u8) -> Result<PortInfo> {
        // First, so that a change during the query has a later generation.
        let generation = self.ports.lock()[self.port_index(port)?].generation;
        let attributes = self.port_attributes(port)?;
        Ok(PortInfo {
            generation,
            bad_pkey_packets: attributes.bad_pkey_cntr.into(),
            mtu: 128 << attributes.active_mtu.min(IBV_MTU_4096),
            gid_table_length: attributes.gid_tbl_len.try_into().unwrap_or(u16::MAX),
            pkey_table_length: attributes.pkey_tbl_len,
            active: (attributes.state == IBV_PORT_ACTIVE).into(),
            fabric: self.fabric(&attributes) as u8,
            lid: attributes.lid,
            ..PortInfo::default()
        })
    }

    fn fabric(&self, port: &ibv_port_attr) -> Fabric {
        match u32::from(port.link_layer) {
            _ if self.is_iwarp => Fabric::Iwarp,
            IBV_LINK_LAYER_ETHERNET => Fabric::Roce,
            _ => Fabric::InfiniBand,
        }
    }

    /// Those of all ports that are not empty.
    pub(crate) fn gid_entries(&self) -> Result<Vec<ibv_gid_entry>> {
        let room = self.ports().map(|port| port.gid_tbl_len.max(0) as usize).sum();
        let (mut entries, size) =
            (vec![ibv_gid_entry::default(); room], size_of::<ibv_gid_entry>());
        let query = self.libraries._ibv_query_gid_table;
        // SAFETY: the context is valid, and there is room for that many.
        let count = unsafe { query(self.context.raw.0, entries.as_mut_ptr(), room, 0, size) };
        if count < 0 {
            return Err(Failure::of_call(&self.name, "ibv_query_gid_table", -count as i32));
        }
        entries.truncate(count as usize);
        Ok(entries)
    }

    pub(crate) fn gids(&self, port: u8) -> Result<Vec<Gid>> {
        let length = self.port_info(port)?.gid_table_length;
        Ok(gid_table(&self.gid_entries()?, port, length))
    }

    pub(crate) fn gid(&self, port: u8, index: u16) -> Result<Gid> {
        let found = self.gids(port)?.get(usize::from(index)).copied();
        Ok(found.filter(|gid| *gid != Gid::EMPTY).ok_or(Status::INVALID_ADDRESS)?)
    }

    pub(crate) fn pkeys(&self, port: u8) -> Result<Vec<Pkey>> {
        let read = |index| self.pkey(port, index).map(|value| Pkey { value });
        (0..self.port_attributes(port)?.pkey_tbl_len).map(read).collect()
    }

    pub(crate) fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let (query, mut pkey) = (self.libraries.ibv_query_pkey, 0);
        // SAFETY: the context is valid, and there is room for the key.
        let code = unsafe { query(self.context.raw.0, port, index.into(), &mut pkey) };
        self.check("ibv_query_pkey", code).map(|()| u16::from_be(pkey))
    }

    pub(crate) fn address_vector(&self, path: Path) -> Result<ibv_ah_attr> {
        let port = self.port_attributes(path.port)?;
        match self.fabric(&port) {
            Fabric::Iwarp => {
                Err(self.lacks("paths but those of the connection manager, as it is iWARP"))
            }
            fabric => path.address_vector(fabric, port.lid, self.gid(path.port, path.gid_index)?),
        }
    }
}

impl Path {
    /// From the port with this LID and GID. A loopback address stands for that port itself.
    fn address_vector(mut self, fabric: Fabric, lid: u16, gid: Gid) -> Result<ibv_ah_attr> {
        if self.peer_gid.address().is_loopback() {
            (self.peer_gid, self.peer_lid) = (gid, lid);
        }
        let is_roce = fabric == Fabric::Roce;
        if is_roce && gid.address().is_ipv4() != self.peer_gid.address().is_ipv4() {
            return Err(Status::NETWORK_UNREACHABLE.into());
        }
        if !is_roce && self.peer_lid == 0 {
            let detail = "a path on InfiniBand needs the peer's LID";
            return Err(Failure::new(Status::INVALID_PARAMETER, detail));
        }
        let IpFields { flow_label, traffic_class, hop_limit, .. } = self.ip;
        Ok(ibv_ah_attr {
            grh: ibv_global_route {
                dgid: self.peer_gid.into(),
                flow_label,
                sgid_index: self.gid_index.try_into().map_err(|_| Status::INVALID_PARAMETER_2)?,
                hop_limit: if hop_limit == 0 && is_roce { USUAL_HOP_LIMIT } else { hop_limit },
                traffic_class,
            },
            dlid: if is_roce { 0 } else { self.peer_lid },
            sl: self.service_level,
            is_global: (is_roce || self.peer_gid != Gid::EMPTY).into(),
            port_num: self.port,
            ..ibv_ah_attr::default()
        })
    }
}

impl From<ibv_ah_attr> for Path {
    fn from(vector: ibv_ah_attr) -> Self {
        let route = if vector.is_global != 0 { vector.grh } else { <_>::default() };
        Self {
            port: vector.port_num,
            gid_index: route.sgid_index.into(),
            peer_gid: route.dgid.into(),
            peer_lid: vector.dlid,
            service_level: vector.sl,
            ip: IpFields::new(route.traffic_class, route.hop_limit, route.flow_label),
        }
    }
}

/// A card lists each address for RoCE v1 and again for v2. The first does not cross routers or reach
/// the software adapter, so it is shown as empty, and a search finds the second.
fn gid_table(entries: &[ibv_gid_entry], port: u8, length: u16) -> Vec<Gid> {
    let of_port = || entries.iter().filter(|entry| entry.port_num == u32::from(port));
    let is_superseded = |old: &ibv_gid_entry| {
        let is_same = |new: &ibv_gid_entry| new.gid.halves == old.gid.halves;
        old.gid_type == IBV_GID_TYPE_ROCE_V1
            && of_port().any(|new| new.gid_type == IBV_GID_TYPE_ROCE_V2 && is_same(new))
    };
    let mut table = vec![Gid::EMPTY; length.into()];
    for entry in of_port().filter(|entry| !is_superseded(entry)) {
        table.get_mut(entry.gid_index as usize).into_iter().for_each(|gid| *gid = entry.gid.into());
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(address: &str) -> Gid {
        address.parse::<std::net::IpAddr>().unwrap().into()
    }

    #[test]
    fn a_table_keeps_its_holes_and_its_own_port_and_prefers_roce_v2() {
        let entry = |port_num, gid_index, address, gid_type| ibv_gid_entry {
            gid: gid(address).into(),
            gid_index,
            port_num,
            gid_type,
            ndev_ifindex: 2,
        };
        let entries = [
            entry(1, 0, "192.0.2.9", IBV_GID_TYPE_ROCE_V2),
            entry(2, 0, "192.0.2.1", IBV_GID_TYPE_ROCE_V1),
            entry(2, 1, "192.0.2.1", IBV_GID_TYPE_ROCE_V2),
            entry(2, 3, "192.0.2.9", IBV_GID_TYPE_ROCE_V1),
        ];
        let expected = [Gid::EMPTY, gid("192.0.2.1"), Gid::EMPTY, gid("192.0.2.9"), Gid::EMPTY];
        assert_eq!(gid_table(&entries, 2, 5), expected);
    }

    #[test]
    fn infiniband_goes_by_lid_and_has_a_routing_header_only_with_a_gid() {
        let vector = |path: Path| path.address_vector(Fabric::InfiniBand, 7, gid("fe80::7"));
        let local = Path { port: 2, peer_lid: 9, service_level: 3, ..Path::default() };
        let made = vector(local).unwrap();
        assert_eq!((made.port_num, made.dlid, made.sl, made.is_global), (2, 9, 3, 0));
        let routed = Path::from(vector(Path { peer_gid: gid("fe80::9"), ..local }).unwrap());
        assert_eq!((routed.peer_lid, routed.peer_gid), (9, gid("fe80::9")));
        assert_eq!(vector(Path { peer_gid: gid("127.0.0.1"), ..local }).unwrap().dlid, 7);
        let refusal = vector(Path { peer_lid: 0, ..local }).map(drop).unwrap_err();
        assert!(refusal.detail.unwrap().contains("needs the peer's LID"));
    }

    #[test]
    fn roce_goes_by_gid_within_one_family_and_crosses_routers() {
        let to = |peer| {
            let path = Path { port: 1, peer_gid: gid(peer), peer_lid: 9, ..Path::default() };
            path.address_vector(Fabric::Roce, 0, gid("192.0.2.1")).map(Path::from)
        };
        let made = to("198.51.100.1").unwrap();
        assert_eq!((made.peer_gid, made.peer_lid, made.ip.hop_limit), (gid("198.51.100.1"), 0, 64));
        assert_eq!(to("127.0.0.1").unwrap().peer_gid, gid("192.0.2.1"));
        assert_eq!(to("2001:db8::1").map(drop), Err(Status::NETWORK_UNREACHABLE.into()));
    }
}
