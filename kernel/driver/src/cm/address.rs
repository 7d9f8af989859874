//! Giving an endpoint its addresses.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use winverbs_abi::cm::RNR_TIMER;
use winverbs_abi::{Address, QpAttributes, Status};
use winverbs_framework::network::{ClaimTerms, Network, Service, on_interface};
use winverbs_framework::{Charge, Passive, Platform, Shared};
use winverbs_roce::cm::{CONNECTION_SPACE, DATAGRAM_SPACE};

use super::ConnectionManager;
use super::ports::Binding;
use super::{Endpoint, Inner, Stage};
use crate::device::adapter::{Adapter, PORT};

fn checked(address: Address, may_be_group: bool) -> Result<(IpAddr, u16, u32), Status> {
    let ip = address.ip.address();
    if address.reserved != 0 || (ip.is_multicast() && !may_be_group) || ip == Ipv4Addr::BROADCAST {
        return Err(Status::INVALID_PARAMETER);
    }
    Ok((ip, address.port, address.scope))
}

impl<P: Platform> Inner<P> {
    /// Records the path, and what follows from it for the queue pair.
    pub(super) fn set_path(
        &mut self,
        adapter: Shared<Adapter<P>>,
        [local, peer]: [(IpAddr, u16); 2],
        (pkey_index, pkey): (u16, u16),
    ) {
        self.local = on_interface(local.0, local.1, adapter.interface);
        self.peer = on_interface(peer.0, peer.1, adapter.interface);
        self.pkey = pkey;
        self.qp = QpAttributes {
            peer_gid: peer.0.into(),
            mtu: adapter.mtu().bytes() as u16,
            pkey_index,
            gid_index: adapter.gid_index(local.0).unwrap_or(0),
            port: PORT,
            rnr_timer: RNR_TIMER,
            ..QpAttributes::default()
        };
        self.adapter = Some(adapter);
    }
}

impl<P: Platform> Endpoint<P> {
    /// Gives `binding` to an idle endpoint, or releases it if another thread came first.
    fn adopt(
        &self,
        manager: &ConnectionManager<P>,
        binding: Binding<P>,
        set_up: impl FnOnce(&mut Inner<P>),
    ) -> Result<(), Status> {
        let mut inner = self.inner.lock();
        if !matches!(inner.stage, Stage::Idle) || inner.space != binding.service.space {
            drop(inner);
            binding.release(manager);
            return Err(Status::NOT_SUPPORTED);
        }
        inner.binding = Some(binding);
        set_up(&mut inner);
        Ok(())
    }

    pub(crate) fn configure(&self, is_datagram: bool, terms: ClaimTerms) -> Result<(), Status> {
        let space = if is_datagram { DATAGRAM_SPACE } else { CONNECTION_SPACE };
        let mut inner = self.inner.lock();
        if !matches!(inner.stage, Stage::Idle) {
            return Err(inner.refusal());
        }
        (inner.space, inner.terms) = (space, terms);
        Ok(())
    }

    pub(crate) fn bind(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        address: Address,
        charge: Charge,
    ) -> Result<(), Status> {
        let inner = self.inner.lock();
        if !matches!(inner.stage, Stage::Idle) {
            return Err(Status::NOT_SUPPORTED);
        }
        let (space, terms) = (inner.space, inner.terms);
        drop(inner);
        let (ip, port, scope) = checked(address, false)?;
        let adapter = if ip.is_unspecified() { None } else { Some(manager.adapter_of(ip, scope)?) };
        let mut binding =
            Binding::claim(irql, manager, Service { space, address: ip, port }, terms)?;
        binding.charge = Some(charge);
        let local =
            on_interface(ip, binding.service.port, adapter.as_ref().map_or(0, |one| one.interface));
        self.adopt(manager, binding, |inner| {
            (inner.stage, inner.local, inner.adapter) = (Stage::Bound, local, adapter);
        })
    }

    /// A `wanted_pkey` of 0 stands for the first in the port's table.
    pub(crate) fn resolve(
        &self,
        irql: &Passive,
        manager: &ConnectionManager<P>,
        peer: Address,
        wanted_pkey: u16,
    ) -> Result<(), Status> {
        let space = self.inner.lock().space;
        let (peer, peer_port, scope) = checked(peer, space == DATAGRAM_SPACE)?;
        let peer = match peer {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            peer => peer,
        };
        let inner = self.inner.lock();
        let (bound, bound_adapter) = match inner.stage {
            Stage::Idle => (None, None),
            Stage::Bound => (Some(inner.local), inner.adapter.clone()),
            _ => return Err(inner.refusal()),
        };
        drop(inner);

        let (local, adapter) = match bound.zip(bound_adapter) {
            Some((bound, adapter)) => (bound.ip(), adapter),
            None => {
                let local = manager
                    .host
                    .network()
                    .source_for(irql, on_interface(peer, peer_port, scope))?;
                (local, manager.adapter_of(local, scope)?)
            }
        };
        if local.is_ipv4() != peer.is_ipv4() {
            return Err(Status::NETWORK_UNREACHABLE);
        }
        let pkey = adapter.find_pkey(|pkey| wanted_pkey == 0 || pkey == wanted_pkey);
        let pkey = pkey.ok_or(Status::INVALID_ADDRESS)?;
        let resolve = |inner: &mut Inner<P>, port| {
            inner.set_path(adapter, [(local, port), (peer, peer_port)], pkey);
            inner.stage = Stage::Resolved;
        };
        let Some(bound) = bound else {
            let binding = Binding::for_outgoing(manager, space, local)?;
            let port = binding.service.port;
            return self.adopt(manager, binding, |inner| resolve(inner, port));
        };
        let mut inner = self.inner.lock();
        if !matches!(inner.stage, Stage::Bound) {
            return Err(inner.refusal());
        }
        resolve(&mut inner, bound.port());
        Ok(())
    }
}
