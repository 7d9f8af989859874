//! The way in.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use winverbs_abi::{CounterList, DeviceList, Status};
use winverbs_locks::Mutex;

use crate::host::session::{CallCounts, Session};
use crate::host::{self, Choice, Host};
use crate::{Counters, Device, Error, ErrorKind, HostKind, Result, log};

/// An open handle to the driver. Clones share it, and it closes when its last object is dropped.
#[derive(Clone)]
pub struct Provider {
    pub(crate) session: Arc<Session>,
    /// Kept open, so that their caches outlive any one connection.
    devices: Arc<Mutex<Vec<Device>>>,
    reason: Arc<str>,
}

/// What the host allows, on every one of its devices. One more is refused with [`LimitExceeded`](crate::ErrorKind).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Objects of all kinds in one provider.
    pub objects: usize,
    /// Queue pairs in one instance of the driver.
    pub queue_pairs: usize,
    /// Work requests in a send or receive queue.
    pub queue_depth: usize,
    /// Entries in a completion queue.
    pub cq_depth: usize,
    /// Scatter/gather segments in one work request.
    pub segments: usize,
    /// Inline data in one work request.
    pub inline_bytes: usize,
    /// Reads and atomics in flight on one queue pair, in each direction.
    pub read_depth: usize,
    /// The length of one message.
    pub message_bytes: usize,
    /// Connection requests that wait unseen at one listener.
    pub backlog: usize,
    /// Operations that one provider has pending. Registrations and rings count too.
    pub requests: usize,
    /// Memory that one provider has registered or uses for its queues, if the host locks it.
    pub locked_bytes: Option<u64>,
    /// The driver's own memory for one provider, if the host has any of its own.
    pub driver_bytes: Option<u64>,
    /// Multicast groups that one instance of the driver has joined.
    pub multicast_groups: usize,
    /// Queue pairs attached to one group.
    pub group_members: usize,
    /// Whether memory can be [registered on demand](crate::raw::register_on_demand).
    pub on_demand_paging: bool,
}

impl Provider {
    /// Opens the best host that the machine has. On Linux that is the system host if an RDMA device is
    /// active, and on Windows the installed driver. Otherwise it is the embedded host, as it is on Linux
    /// when `WINVERBS_FAULTS` or `WINVERBS_PCAP` is set.
    ///
    /// The environment variable `WINVERBS_HOST`, set to `embedded`, `system` or `driver`, forces the
    /// choice. A driver that is installed but refuses is an error.
    pub fn open() -> Result<Self> {
        check_log_setting()?;
        Self::chosen(host::open()?)
    }

    /// Like [`open`](Self::open), but never takes the system host. Only the software adapter has
    /// [RDS](crate::rds), counters, and partition tables that a program can change.
    pub fn open_software() -> Result<Self> {
        check_log_setting()?;
        Self::chosen(host::open_software()?)
    }

    /// Opens this host or fails, whatever `WINVERBS_HOST` says.
    pub fn open_on(host: HostKind) -> Result<Self> {
        check_log_setting()?;
        Self::on(host::open_kind(host)?)
    }

    pub(crate) fn on(host: Box<dyn Host>) -> Result<Self> {
        Self::chosen(Choice { host, reason: "the program has asked for it".into() })
    }

    fn chosen(Choice { host, reason }: Choice) -> Result<Self> {
        Ok(Self { session: Session::new(host)?, devices: Arc::default(), reason })
    }

    /// What serves it.
    pub fn host(&self) -> HostKind {
        self.session.host.kind()
    }

    /// Why it has that host, in words that can follow "because".
    pub fn host_reason(&self) -> &str {
        &self.reason
    }

    /// Whether the program has closed the descriptors of the embedded host, as `closefrom` does. The
    /// provider's devices are then removed, and a new provider starts afresh.
    pub fn has_lost_descriptors(&self) -> bool {
        self.session.host.has_lost_descriptors()
    }

    /// What the driver allows.
    pub fn limits(&self) -> Limits {
        let limits = &self.session.limits;
        Limits {
            objects: limits.max_objects as usize,
            queue_pairs: limits.max_queue_pairs as usize,
            queue_depth: limits.max_queue_depth as usize,
            cq_depth: limits.max_cq_depth as usize,
            segments: limits.max_segments as usize,
            inline_bytes: limits.max_inline_bytes as usize,
            read_depth: limits.max_read_depth as usize,
            message_bytes: limits.max_message_bytes as usize,
            backlog: limits.max_backlog as usize,
            requests: limits.max_requests as usize,
            locked_bytes: Some(limits.max_locked_bytes).filter(|most| *most != u64::MAX),
            driver_bytes: Some(limits.max_driver_bytes).filter(|most| *most != u64::MAX),
            multicast_groups: limits.max_groups as usize,
            group_members: limits.max_group_members as usize,
            on_demand_paging: limits.has_on_demand_paging != 0,
        }
    }

    /// Reads the driver's counters.
    pub fn counters(&self) -> Result<Counters> {
        Counters::read(&self.session, CounterList::default())
    }

    /// The calls that it has made so far.
    #[doc(hidden)]
    pub fn call_counts(&self) -> CallCounts {
        let CallCounts { ioctls, cancels, pkey_cache_hits } = &self.session.counts;
        let [ioctls, cancels, pkey_cache_hits] =
            [ioctls, cancels, pkey_cache_hits].map(|count| count.load(Relaxed));
        CallCounts { ioctls, cancels, pkey_cache_hits }
    }

    /// One device for each network interface that is up or has been, loopback first. On the system host
    /// they are the machine's RDMA devices, active ones first.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let mut open = self.devices.lock();
        let mut present = Vec::new();
        for info in self.session.list("list the devices", DeviceList::default(), 16)? {
            let known = open.iter().find(|device| device.guid() == info.guid).cloned();
            match known.map_or_else(|| Device::open(&self.session, info), Ok) {
                // It has gone since it was listed.
                Err(error) if error.status() == Some(Status::NO_SUCH_DEVICE) => {}
                device => present.push(device?),
            }
        }
        open.clone_from(&present);
        Ok(present)
    }

    pub(crate) fn device(&self, guid: u64) -> Result<Device> {
        let find = |devices: &[Device]| devices.iter().find(|one| one.guid() == guid).cloned();
        let known = find(&self.devices.lock());
        match known {
            Some(device) => Ok(device),
            None => find(&self.devices()?)
                .ok_or_else(|| Error::driver("find the endpoint's device", Status::DEVICE_REMOVED)),
        }
    }
}

fn check_log_setting() -> Result<()> {
    let refusal = |cause| Err(Error::new(ErrorKind::InvalidInput, "set up logging", cause));
    log::bad_setting().map_or(Ok(()), refusal)
}

debug_as!(Provider, |it| "Provider({})", it.host());
