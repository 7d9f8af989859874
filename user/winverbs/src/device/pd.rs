//! Protection domains.

use std::sync::Arc;

use winverbs_abi::PdCreate;

use crate::host::session::Object;
use crate::{Device, Result};

/// A set of queue pairs and the memory that they may use.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Inner>);

struct Inner {
    object: Object,
    device: Device,
}

impl Device {
    /// A new protection domain.
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        let Object { session, handle } = self.object();
        let created = session.call("create a protection domain", PdCreate { device: *handle })?;
        let (object, device) = (session.own(created.handle), self.clone());
        Ok(ProtectionDomain(Arc::new(Inner { object, device })))
    }
}

impl ProtectionDomain {
    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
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

debug_as!(ProtectionDomain, |it| "ProtectionDomain({})", it.device().name());

impl Drop for Inner {
    fn drop(&mut self) {
        self.object.destroy_later();
    }
}
