//! Protection domains.

use std::fmt;
use std::sync::Arc;

use winverbs_abi::{Access, PdCreate, WindowKind};

use crate::host::session::Object;
use crate::{
    AddressHandle, AddressPath, Buffer, Device, MemoryWindow, QpConfig, QueuePair, Region, Result,
    SharedReceiveQueue,
};

/// A set of queue pairs and the memory that they may use.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    object: Object,
    device: Device,
}

impl ProtectionDomain {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let Object { session, handle } = device.object();
        let created = session.call("create a protection domain", PdCreate { device: *handle })?;
        Ok(Self(Arc::new(Inner { object: session.own(created.handle), device: device.clone() })))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A zeroed buffer of this length and capacity.
    pub fn create_buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(Buffer::create(self, 1, capacity)?.next().expect("one buffer"))
    }

    /// Many buffers in one registration, which is cheaper than one each.
    pub fn create_buffers(&self, count: usize, capacity: usize) -> Result<Vec<Buffer>> {
        Ok(Buffer::create(self, count, capacity)?.collect())
    }

    /// A zeroed region. A remote right to change it brings [`Access::LOCAL_WRITE`] with it.
    pub fn create_region(&self, length: usize, access: Access) -> Result<Region> {
        Region::create(self, length, access, None)
    }

    /// A region whose first byte the peer names by `remote_address`, such as 0, and not by where
    /// it lies in this process.
    pub fn create_region_at(
        &self,
        remote_address: u64,
        length: usize,
        access: Access,
    ) -> Result<Region> {
        Region::create(self, length, access, Some(remote_address))
    }

    /// A queue pair in the reset state, to connect by hand with [`QueuePair::modify`]. For the
    /// connection manager, use [`Endpoint::create_qp`](crate::Endpoint::create_qp).
    pub fn create_qp(&self, config: &QpConfig<'_>) -> Result<QueuePair> {
        QueuePair::new(self, config)
    }

    /// A receive queue for queue pairs of this domain to [share](QpConfig::shared_receives), with
    /// room for at least `depth` receives of up to `max_segments` pieces each.
    pub fn create_srq(&self, depth: usize, max_segments: usize) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, depth, max_segments)
    }

    /// An unbound memory window.
    pub fn create_window(&self, kind: WindowKind) -> Result<MemoryWindow> {
        MemoryWindow::new(self, kind)
    }

    /// A path for the datagrams of this domain's queue pairs. It fails if there is no route.
    pub fn create_address_handle(&self, path: &AddressPath) -> Result<AddressHandle> {
        AddressHandle::new(self, path)
    }

    pub(crate) fn object(&self) -> &Object {
        &self.0.object
    }
}

impl PartialEq for ProtectionDomain {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ProtectionDomain({})", self.device().name())
    }
}
