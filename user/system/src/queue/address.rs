//! Address handles.

use std::sync::Arc;

use crate::device::Path;
use crate::device::group::Group;
use crate::failure::Result;
use crate::ffi::{Foreign, ibv_ah};
use crate::memory::Domain;

/// Invariant: `raw` is valid until this is dropped.
pub(crate) struct AddressHandle {
    pub(crate) raw: Foreign<ibv_ah>,
    domain: Arc<Domain>,
    /// InfiniBand's switches forward only what a member sends.
    _group: Option<Group>,
}

impl AddressHandle {
    pub(crate) fn new(domain: Arc<Domain>, mut path: Path) -> Result<Self> {
        let (device, peer) = (&domain.device, path.peer_gid.address());
        let must_join = peer.is_multicast() && path.peer_lid == 0;
        let group = must_join.then(|| Group::join(device, path.port, peer)).transpose()?;
        if let Some(group) = &group {
            path = Path { port: path.port, ip: path.ip, ..group.path.into() };
        }
        let mut vector = device.address_vector(path)?;
        // SAFETY: the domain is valid, and so is the vector.
        let raw = unsafe { (device.libraries.ibv_create_ah)(domain.raw.0, &mut vector) };
        let raw = device.made("ibv_create_ah", "address handles", raw)?;
        Ok(Self { raw, domain, _group: group })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the library keeps it while work names it.
        unsafe { (self.domain.device.libraries.ibv_destroy_ah)(self.raw.0) };
    }
}
