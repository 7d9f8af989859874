//! Giving an endpoint its address, its device and its peer.

use std::ffi::c_int;
use std::net::SocketAddr;

use winverbs_abi::{EndpointConfigure, EndpointInfo, QpState, Status};

use super::{Endpoint, Inner, Manager, Stage};
use crate::device::addresses::{is_of_machine, on_a_device, source_for};
use crate::failure::{Failure, Result};
use crate::ffi::id::CmId;
use crate::ffi::*;

const OTHER_INTERFACES: &str = "with WINVERBS_HOST=embedded, any interface can be used";

impl Endpoint {
    pub(crate) fn configure(&self, options: EndpointConfigure) -> Result<()> {
        self.update(|inner| inner.require(&[Stage::Idle]).map(|()| inner.options = options))
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> Result<EndpointInfo> {
        self.update(|inner| {
            inner.require(&[Stage::Idle])?;
            inner.bind(&self.manager, address)?;
            inner.stage = Stage::Bound;
            Ok(inner.info())
        })
    }

    /// Finds the device, and does not wait for the peer's address.
    pub(crate) fn resolve(&self, peer: SocketAddr, pkey: u16) -> Result<EndpointInfo> {
        let mut inner = self.inner.lock();
        inner.require(&[Stage::Idle, Stage::Bound, Stage::Resolved])?;
        let before = inner.info;
        let mut result = inner.resolve(&self.manager, peer);
        // An endpoint on every address has no device before the answer.
        while result.is_ok() && inner.device.is_none() {
            match inner.resolution.clone() {
                None if inner.id.is_some() => self.changed.wait(&mut inner),
                ended => result = ended.unwrap_or(Ok(())).and(Err(inner.refusal())),
            }
        }
        if let (Ok(()), Some(device)) = (&result, &inner.device)
            && ![0, inner.info.pkey].contains(&pkey)
        {
            result = Err(device.lacks("way to connect in another partition than its interface's"));
        }
        if result.is_ok() {
            inner.stage = Stage::Resolved;
        } else if inner.stage == Stage::Idle {
            (inner.id, inner.device, inner.info) = (None, None, before);
        }
        result.map(|()| inner.info())
    }
}

impl Inner {
    fn bind(&mut self, manager: &Manager, address: SocketAddr) -> Result<()> {
        let real = on_a_device(manager.devices.libraries, address);
        let space = if self.is_datagram() { RDMA_PS_UDP } else { RDMA_PS_TCP };
        let id = CmId::new(&manager.channel, self.info.endpoint, space)?;
        if self.options.reuse_address != 0 {
            id.set_option::<c_int>(RDMA_OPTION_ID_REUSEADDR, 1)?;
        }
        if real.is_ipv6() {
            id.set_option::<c_int>(RDMA_OPTION_ID_AFONLY, self.options.ipv6_only.into())?;
        }
        id.bind(real).map_err(|failure| explain_bind(real, failure))?;
        let mut local = address;
        local.set_port(id.route().local.port());
        (self.id, self.info.local, self.resolution) = (Some(id), local.into(), None);
        self.note_device(manager)
    }

    pub(super) fn resolve(&mut self, manager: &Manager, peer: SocketAddr) -> Result<()> {
        if peer.ip().is_unspecified() {
            return Err(Status::INVALID_PARAMETER.into());
        }
        let local = SocketAddr::from(self.info.local);
        let is_outside = || !is_of_machine(peer.ip()) && !peer.ip().is_multicast();
        let is_other_family = !local.ip().is_unspecified() && local.is_ipv4() != peer.is_ipv4();
        if is_other_family || local.ip().is_loopback() && is_outside() {
            return Err(Status::NETWORK_UNREACHABLE.into());
        }
        if self.stage == Stage::Idle {
            self.bind(manager, source_for(peer)?).map_err(|failure| match failure.status {
                Status::INVALID_ADDRESS_COMPONENT => {
                    Failure { status: Status::NETWORK_UNREACHABLE, ..failure }
                }
                _ => failure,
            })?;
        } else if self.stage != Stage::Bound || self.resolution.is_some() {
            // An id resolves only once.
            self.id = None;
            self.bind(manager, local)?;
        }
        self.info.peer = peer.into();
        self.id()?.resolve_address(on_a_device(manager.devices.libraries, peer))
    }

    /// Takes what the id knows of its device.
    pub(super) fn note_device(&mut self, manager: &Manager) -> Result<()> {
        let route = self.id()?.route();
        let Some(name) = route.device else { return Ok(()) };
        let device = manager.devices.named(&name)?;
        // The table's own entry, which may be that of a limited member. iWARP has no partitions.
        if !device.is_iwarp {
            self.info.qp.pkey_index = self.id()?.qp_attributes(QpState::Init)?.0.pkey_index;
            self.info.pkey = device.pkey(route.port, self.info.qp.pkey_index)?;
        }
        (self.info.device_guid, self.info.qp.port) = (device.guid, route.port);
        self.device = Some(device);
        if self.info.local.ip.address().is_unspecified() {
            self.info.local = route.local.into();
        }
        Ok(())
    }
}

fn explain_bind(address: SocketAddr, failure: Failure) -> Failure {
    let ip = address.ip();
    let is_ours = || ip.is_unspecified() || is_of_machine(ip);
    match failure.status {
        Status::ADDRESS_ALREADY_EXISTS => failure.status.into(),
        // The kernel says that of a port that is taken, if either address is a wildcard.
        Status::INVALID_ADDRESS_COMPONENT if is_ours() => Status::PORT_HELD_EVERYWHERE.into(),
        Status::DEVICE_REMOVED | Status::INVALID_ADDRESS_COMPONENT if !is_ours() => {
            Status::INVALID_ADDRESS_COMPONENT.into()
        }
        Status::DEVICE_REMOVED => Failure::new(
            Status::INVALID_ADDRESS_COMPONENT,
            format!("the interface of {ip} has no RDMA device; {OTHER_INTERFACES}"),
        ),
        _ => failure,
    }
}
