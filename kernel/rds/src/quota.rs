//! Limits that many owners share.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use winverbs_abi::{Status, limits};
use winverbs_framework::{Shared, heap};

/// In buffers that are kept for reuse.
const SPARE_BYTES: usize = 8 << 20;

/// What all nodes of one driver draw on.
#[derive(Clone)]
pub struct Quotas {
    pub(crate) sockets: Quota,
    pub(crate) connections: Quota,
    pub(crate) regions: Quota,
    pub(crate) send_bytes: Quota,
    pub(crate) receive_bytes: Quota,
    pub(crate) spare_bytes: Quota,
}

impl Quotas {
    pub fn new() -> Result<Self, Status> {
        Ok(Self {
            sockets: Quota::new(limits::RDS_SOCKETS, Status::RDS_SOCKET_LIMIT)?,
            connections: Quota::new(limits::RDS_CONNECTIONS, Status::RDS_CONNECTION_LIMIT)?,
            regions: Quota::new(limits::RDS_REGIONS, Status::RDS_REGION_LIMIT)?,
            send_bytes: Quota::new(limits::RDS_DRIVER_BYTES, Status::RDS_MEMORY_LIMIT)?,
            receive_bytes: Quota::new(limits::RDS_DRIVER_BYTES, Status::RDS_MEMORY_LIMIT)?,
            spare_bytes: Quota::new(SPARE_BYTES, Status::RDS_MEMORY_LIMIT)?,
        })
    }
}

#[derive(Clone)]
pub(crate) struct Quota(Shared<Account>);

struct Account {
    used: AtomicUsize,
    most: usize,
    refusal: Status,
}

/// Gives its amount back when it is dropped.
pub(crate) struct Charge {
    quota: Quota,
    amount: usize,
}

impl Quota {
    pub(crate) fn new(most: usize, refusal: Status) -> Result<Self, Status> {
        heap::share(Account { used: AtomicUsize::new(0), most, refusal }).map(Self)
    }

    pub(crate) fn charge(&self, amount: usize) -> Result<Charge, Status> {
        let add = |used: usize| used.checked_add(amount).filter(|sum| *sum <= self.0.most);
        self.0.used.fetch_update(Relaxed, Relaxed, add).map_err(|_| self.0.refusal)?;
        Ok(Charge { quota: self.clone(), amount })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.quota.0.used.fetch_sub(self.amount, Relaxed);
    }
}
