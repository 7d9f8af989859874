//! The ways to peers: destinations and their windows, address handles and multicast groups, and
//! the batches that leave and arrive on them.

pub(crate) mod address_handle;
pub(crate) mod arrivals;
pub(crate) mod destination;
pub(crate) mod multicast;
pub(crate) mod output;
pub(crate) mod pacing;
pub(crate) mod window;

use alloc::vec::Vec;
use core::ops::Deref;

use winverbs_abi::Status;
use winverbs_framework::heap::Owned;
use winverbs_framework::network::MAX_BATCH_BYTES;
use winverbs_framework::{Lock, Platform, Shared, TryLock, heap};
use winverbs_roce::rc::Budget;

use crate::device::Devices;
use destination::Destinations;
use multicast::Groups;
use pacing::SenderCount;

const MAX_BATCH_BUFFERS: usize = 16;

pub(crate) struct Paths<P: Platform> {
    pub(crate) destinations: Destinations<P>,
    pub(crate) groups: Lock<P, Groups<P>>,
    pub(crate) budget: Budget,
    senders: Lock<P, SenderCount>,
    batch_buffers: Vec<TryLock<Vec<u8>>>,
    pub(crate) devices: Shared<Devices<P>>,
}

impl<P: Platform> Paths<P> {
    pub(crate) fn new(devices: Owned<Devices<P>>) -> Result<Self, Status> {
        let (host, mut batch_buffers) = (&devices.host, Vec::new());
        for _ in 0..(host.processors() + 1).min(MAX_BATCH_BUFFERS) {
            heap::push(&mut batch_buffers, TryLock::new(heap::filled(0, MAX_BATCH_BYTES)?))?;
        }
        Ok(Self {
            destinations: Destinations::new(host)?,
            groups: Lock::new(Groups::new(host)),
            budget: Budget::new()?,
            senders: Lock::new(SenderCount::default()),
            batch_buffers,
            devices: heap::share_owned(devices),
        })
    }
}

impl<P: Platform> Deref for Paths<P> {
    type Target = Devices<P>;

    fn deref(&self) -> &Devices<P> {
        &self.devices
    }
}
