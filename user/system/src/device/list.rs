//! The devices that one provider has open.

use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use winverbs_abi::Status;
use winverbs_locks::Mutex;

use super::Device;
use crate::failure::{Failure, Result};
use crate::ffi::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP, Libraries};

pub(crate) struct Devices {
    pub(crate) libraries: &'static Libraries,
    open: Mutex<Vec<Arc<Device>>>,
    /// It has the descriptors of each open device, with the device's GUID as their data.
    pub(crate) epoll: OwnedFd,
}

impl Devices {
    pub(crate) fn new(libraries: &'static Libraries, epoll: OwnedFd) -> Self {
        Self { libraries, open: Mutex::default(), epoll }
    }

    pub(crate) fn all(&self) -> Vec<Arc<Device>> {
        self.open.lock().clone()
    }

    pub(crate) fn with_guid(&self, guid: u64) -> Result<Arc<Device>> {
        let found = self.open.lock().iter().find(|device| device.guid == guid).cloned();
        Ok(found.ok_or(Status::NO_SUCH_DEVICE)?)
    }

    pub(crate) fn named(&self, name: &str) -> Result<Arc<Device>> {
        let find = || self.open.lock().iter().find(|device| device.name == name).cloned();
        let failures = if find().is_none() { self.open_new() } else { Vec::new() };
        find().ok_or_else(|| failures.into_iter().next().unwrap_or(Status::NO_SUCH_DEVICE.into()))
    }

    /// Opens the devices that have come since the last call. Returns why some cannot be opened.
    pub(crate) fn open_new(&self) -> Vec<Failure> {
        let (mut open, mut failures, mut count) = (self.open.lock(), Vec::new(), 0);
        // SAFETY: there is room for the count.
        let list = unsafe { (self.libraries.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            return failures;
        }
        for index in 0..count as usize {
            // SAFETY: the list has that many devices, and their names end in a zero.
            let (raw, transport, name) = unsafe {
                let raw = *list.add(index);
                (raw, (*raw).transport_type, CStr::from_ptr((*raw).name.as_ptr()).to_string_lossy())
            };
            // Others, such as Amazon's EFA, have neither reliable connections nor a connection manager.
            let is_rdma = matches!(transport, IBV_TRANSPORT_IB | IBV_TRANSPORT_IWARP);
            if is_rdma && !open.iter().any(|device| device.name == name) {
                // SAFETY: the list is freed only below.
                let device = unsafe { Device::open(self.libraries, raw, name.into_owned()) };
                failures.extend(device.and_then(|device| self.add(&mut open, device)).err());
            }
        }
        // SAFETY: it is not used again, and open devices outlive it.
        unsafe { (self.libraries.ibv_free_device_list)(list) };
        failures
    }

    fn add(&self, open: &mut Vec<Arc<Device>>, mut device: Device) -> Result<()> {
        device.guid = unique(device.guid, |guid| open.iter().any(|other| other.guid == guid));
        for descriptor in device.descriptors() {
            // SAFETY: the device keeps it open.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            // By edge, since a device that has gone stays readable.
            let flags = EventFlags::IN | EventFlags::ET;
            epoll::add(&self.epoll, descriptor, EventData::new_u64(device.guid), flags).map_err(
                |errno| Failure::of_call(&device.name, "epoll_ctl", errno.raw_os_error()),
            )?;
        }
        open.push(Arc::new(device));
        Ok(())
    }

    /// For one that has gone. Another may come with its name.
    pub(crate) fn forget(&self, gone: &Arc<Device>) {
        self.open.lock().retain(|device| !Arc::ptr_eq(device, gone));
    }
}

/// A virtual function may have no GUID, and software devices on one interface have the same.
fn unique(guid: u64, is_taken: impl Fn(u64) -> bool) -> u64 {
    (guid..=u64::MAX).chain(1..guid).find(|guid| *guid != 0 && !is_taken(*guid)).unwrap_or(guid)
}

#[test]
fn guids_that_are_missing_or_shared_are_told_apart() {
    assert_eq!(unique(0xAB, |_| false), 0xAB);
    assert_eq!(unique(0xAB, |guid| guid == 0xAB), 0xAC);
    assert_eq!(unique(0, |guid| guid == 1), 2);
    assert_eq!(unique(u64::MAX, |guid| guid == u64::MAX), 1);
}
