//! The machine's devices.

pub(crate) mod addresses;
mod events;
pub(crate) mod group;
pub(crate) mod list;
mod ports;

use std::ffi::c_int;

use winverbs_abi::{DeviceInfo, Status};
use winverbs_locks::Mutex;

use crate::failure::{Failure, Result, errno_of};
use crate::ffi::{
    Foreign, IBV_TRANSPORT_IWARP, Libraries, ibv_comp_channel, ibv_context, ibv_context_ops,
    ibv_device, ibv_device_attr, set_nonblocking,
};
use events::PortWatch;
pub(crate) use events::QueueEvent;
pub(crate) use ports::Path;

/// An open device. Each provider opens its own, so that nobody else takes its events.
pub(crate) struct Device {
    pub(crate) libraries: &'static Libraries,
    pub(crate) name: String,
    /// Unlike the device's own, it differs from those of the others.
    pub(crate) guid: u64,
    pub(crate) limits: ibv_device_attr,
    pub(crate) is_iwarp: bool,
    /// For the events of all its completion queues. It is valid until this is dropped.
    pub(crate) channel: Foreign<ibv_comp_channel>,
    pub(crate) context: Context,
    ports: Mutex<Vec<PortWatch>>,
}

/// Invariant: `raw` is valid until this is dropped.
pub(crate) struct Context {
    libraries: &'static Libraries,
    pub(crate) raw: Foreign<ibv_context>,
}

impl Device {
    /// # Safety
    /// `device` must be from a list that has not been freed.
    unsafe fn open(
        libraries: &'static Libraries,
        device: *mut ibv_device,
        name: String,
    ) -> Result<Self> {
        let subject = &name;
        let failure = |call| move |errno| Failure::of_call(subject, call, errno);
        // SAFETY: as the caller promises.
        let raw = Foreign::new(unsafe { (libraries.ibv_open_device)(device) });
        let context = Context { libraries, raw: raw.map_err(failure("ibv_open_device"))? };
        let (raw, mut limits) = (context.raw.0, ibv_device_attr::default());
        // SAFETY: the context is valid, and there is room for the attributes.
        match unsafe { (libraries.ibv_query_device)(raw, &mut limits) } {
            0 => {}
            code => return Err(failure("ibv_query_device")(errno_of(code))),
        }
        // SAFETY: the context is valid.
        let channel = Foreign::new(unsafe { (libraries.ibv_create_comp_channel)(raw) });
        let device = Self {
            libraries,
            guid: u64::from_be(limits.node_guid),
            limits,
            // SAFETY: as the caller promises.
            is_iwarp: unsafe { (*device).transport_type } == IBV_TRANSPORT_IWARP,
            channel: channel.map_err(failure("ibv_create_comp_channel"))?,
            context,
            ports: Mutex::new((0..limits.phys_port_cnt).map(|_| PortWatch::default()).collect()),
            name,
        };
        device.descriptors().into_iter().for_each(set_nonblocking);
        Ok(device)
    }

    /// Those on which its events come.
    pub(crate) fn descriptors(&self) -> [c_int; 2] {
        // SAFETY: both are valid.
        unsafe { [(*self.context.raw.0).async_fd, (*self.channel.0).fd] }
    }

    /// The provider's functions for the data path.
    pub(crate) fn operations(&self) -> ibv_context_ops {
        // SAFETY: the context is valid.
        unsafe { (*self.context.raw.0).ops }
    }

    pub(crate) fn info(&self) -> DeviceInfo {
        let entries = self.gid_entries().unwrap_or_default();
        let interface = entries.first().map_or(0, |entry| entry.ndev_ifindex);
        let (guid, ports) = (self.guid, self.limits.phys_port_cnt);
        let mut info = DeviceInfo { guid, interface, ports, ..DeviceInfo::default() };
        info.name.iter_mut().zip(self.name.bytes()).for_each(|(to, from)| *to = from);
        info
    }

    pub(crate) fn has(&self, capabilities: u32) -> bool {
        self.limits.device_cap_flags & capabilities != 0
    }

    #[cold]
    pub(crate) fn lacks(&self, feature: &str) -> Failure {
        Failure::new(Status::UNSUPPORTED, format!("{} has no {feature}", self.name))
    }

    /// For a call that returns 0 when it succeeds.
    pub(crate) fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(Failure::of_call(&self.name, call, errno_of(code))) }
    }

    /// For a call that has just returned a new `object`, and may have locked memory for it.
    pub(crate) fn made<T>(&self, call: &str, object: &str, made: *mut T) -> Result<Foreign<T>> {
        Foreign::new(made).map_err(|errno| match Failure::of_locking(&self.name, call, errno) {
            failure if failure.status == Status::UNSUPPORTED => self.lacks(object),
            failure => failure,
        })
    }

    /// Refuses a `value` above one of the device's limits.
    pub(crate) fn check_limit(&self, status: Status, value: usize, most: c_int) -> Result<()> {
        let failure =
            || Failure::new(status, format!("{} takes {most}, and not {value}", self.name));
        if value <= most.max(0) as usize { Ok(()) } else { Err(failure()) }
    }

    /// A power of two, as on the other hosts, unless the device's limit is lower.
    pub(crate) fn granted_depth(&self, wanted: usize, most: c_int) -> Result<u32> {
        self.check_limit(Status::QUEUE_DEPTH_LIMIT, wanted, most)?;
        Ok(wanted.next_power_of_two().min(most as usize) as u32)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: its completion queues keep the device alive, so they have gone.
        unsafe { (self.libraries.ibv_destroy_comp_channel)(self.channel.0) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: its objects keep the device alive, so they have gone.
        unsafe { (self.libraries.ibv_close_device)(self.raw.0) };
    }
}
