//! What the objects of one adapter share.

use std::net::SocketAddr;
use std::sync::Arc;

use winverbs::{Device, Endpoint, ProtectionDomain, Provider};
use winverbs_locks::Mutex;

use crate::address::has_address;
use crate::module::ModuleUse;
use crate::overlapped::Files;
use crate::status::{Result, Status, require};

pub(crate) struct Domain {
    pub(crate) provider: Provider,
    pub(crate) pd: ProtectionDomain,
    pub(crate) files: Files,
    /// The addresses to which its listeners are bound.
    pub(crate) listeners: Mutex<Vec<SocketAddr>>,
    _module: ModuleUse,
}

impl Domain {
    pub(crate) fn open(provider: &Provider, device: &Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            provider: provider.clone(),
            pd: device.create_pd()?,
            files: Files::default(),
            listeners: Mutex::default(),
            _module: ModuleUse::new(),
        }))
    }

    pub(crate) fn device(&self) -> &Device {
        self.pd.device()
    }

    /// Refuses an address that is neither this adapter's nor a wildcard.
    pub(crate) fn check_local(&self, address: SocketAddr) -> Result {
        let is_own = address.ip().is_unspecified() || has_address(self.device(), address)?;
        require(is_own, Status::INVALID_ADDRESS)
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> Result<Endpoint> {
        let endpoint = self.provider.create_endpoint()?;
        endpoint.bind(address)?;
        Ok(endpoint)
    }

    /// Whether its path goes through this adapter.
    pub(crate) fn carries(&self, endpoint: &Endpoint) -> bool {
        endpoint.device().is_ok_and(|device| device.guid() == self.device().guid())
    }
}
