//! The thread that turns the events of the kernel into the ends of operations.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use winverbs_abi::{QpEvents, Status};

use super::Shared;
use crate::cm::{Endpoint, Manager};
use crate::device::{Device, QueueEvent};
use crate::failure::Result;
use crate::ffi::id::CmEvent;
use crate::queue::{CompletionQueue, QueuePair, SharedQueue};

/// The data of the descriptors that are no device's. No device has this GUID.
const OWN: u64 = 0;

/// Run it on a thread of its own. It ends when its [`System`](super::System) has been dropped.
pub struct EventThread(pub(super) Arc<Shared>);

/// Returns the descriptor that stops the thread.
pub(super) fn prepare(manager: &Manager) -> rustix::io::Result<OwnedFd> {
    let stop = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let watch = |descriptor: BorrowedFd<'_>| {
        epoll::add(&manager.devices.epoll, descriptor, EventData::new_u64(OWN), EventFlags::IN)
    };
    // SAFETY: the channel keeps it open.
    watch(unsafe { BorrowedFd::borrow_raw(manager.channel.descriptor()) })?;
    watch(std::os::fd::AsFd::as_fd(&stop)).map(|()| stop)
}

impl EventThread {
    pub fn run(self) {
        let (shared, mut room) = (&*self.0, [MaybeUninit::uninit(); 16]);
        let Manager { devices, channel } = &*shared.manager;
        loop {
            let ready = match epoll::wait(&devices.epoll, &mut room, None) {
                Ok((ready, _)) => ready,
                Err(rustix::io::Errno::INTR) => continue,
                Err(_) => return,
            };
            for guid in ready.iter().map(|event| event.data.u64()) {
                if let Ok(device) = devices.with_guid(guid) {
                    // An event may come for an object that has just gone.
                    device.read_events(|event| _ = shared.handle_queue_event(&device, event));
                } else if let Some(event) = channel.next_event() {
                    _ = shared.handle_cm_event(event);
                } else if rustix::io::read(&shared.stop, &mut [0; 8]).is_ok() {
                    return;
                }
            }
        }
    }
}

impl Shared {
    fn handle_cm_event(&self, event: CmEvent) -> Result<()> {
        let endpoint = self.objects.get::<Endpoint>(event.endpoint)?;
        if event.request.is_none() {
            endpoint.handle_event(&event);
            return Ok(());
        }
        let (handle, new) = self.objects.add(|handle| Ok(Endpoint::new(&self.manager, handle)))?;
        if !endpoint.handle_request(event, &new) {
            self.objects.destroy(handle);
        }
        Ok(())
    }

    fn handle_queue_event(&self, device: &Arc<Device>, event: QueueEvent) -> Result<()> {
        let objects = &self.objects;
        match event {
            QueueEvent::Completion(cq) => objects.get::<CompletionQueue>(cq)?.handle_completion(),
            QueueEvent::Overrun(cq) => objects.get::<CompletionQueue>(cq)?.fail(Status::CQ_OVERRUN),
            QueueEvent::QueuePair(qp, events) => objects.get::<QueuePair>(qp)?.raise(events),
            QueueEvent::SharedLimit(srq) => objects.get::<SharedQueue>(srq)?.end_waits(Ok(())),
            QueueEvent::DeviceGone => {
                self.manager.devices.forget(device);
                let is_its = |other| Arc::ptr_eq(other, device);
                let (cqs, qps) = (objects.all::<CompletionQueue>(), objects.all::<QueuePair>());
                cqs.iter()
                    .filter(|cq| is_its(&cq.device))
                    .for_each(|cq| cq.fail(Status::DEVICE_REMOVED));
                qps.iter()
                    .filter(|qp| is_its(&qp.domain.device))
                    .for_each(|qp| qp.raise(QpEvents::FATAL));
                for srq in objects.all::<SharedQueue>() {
                    if Arc::ptr_eq(&srq.domain.device, device) {
                        srq.end_waits(Err(Status::DEVICE_REMOVED.into()));
                    }
                }
            }
        }
        Ok(())
    }
}
