//! Reading a device's events, and waiting for those of its ports.

use std::ptr::null_mut;
use std::sync::Arc;

use winverbs_abi::{Handle, PortChange, PortEvents, QpEvents, Status};
use zerocopy::IntoBytes;

use super::Device;
use crate::failure::Result;
use crate::ffi::*;
use crate::operation::{Operation, Waiting};

/// What has happened to a queue, or to all of them.
pub(crate) enum QueueEvent {
    Completion(Handle),
    Overrun(Handle),
    QueuePair(Handle, QpEvents),
    SharedLimit(Handle),
    DeviceGone,
}

#[derive(Default)]
pub(super) struct PortWatch {
    pub(super) generation: u64,
    /// Each kind of event, with the generation in which it last came.
    latest: Vec<(PortEvents, u64)>,
    waiting: Waiting,
}

impl PortWatch {
    fn change_since(&self, seen: u64) -> PortChange {
        let since = self.latest.iter().filter(|(_, generation)| *generation > seen);
        let events = since.fold(0, |all, (events, _)| all | events.bits());
        PortChange { generation: self.generation, events, reserved: 0 }
    }

    fn raise(&mut self, events: PortEvents) {
        self.generation += 1;
        self.latest.retain(|(earlier, _)| *earlier != events);
        self.latest.push((events, self.generation));
        let change = self.change_since(self.generation - 1);
        self.waiting.end_all(&Ok(change.as_bytes()));
    }

    fn is_gone(&self) -> bool {
        self.change_since(0).events & PortEvents::ERROR.bits() != 0
    }
}

impl Device {
    pub(crate) fn wait_for_port(
        &self,
        port: u8,
        seen: u64,
        operation: &Arc<Operation>,
    ) -> Result<()> {
        let watch = &mut self.ports.lock()[self.port_index(port)?];
        if watch.generation > seen {
            operation.end(Ok(watch.change_since(seen).as_bytes()));
        } else if watch.is_gone() {
            return Err(Status::DEVICE_REMOVED.into());
        } else {
            watch.waiting.add(operation);
        }
        Ok(())
    }

    /// Reads all events that are there. Each is acknowledged first, since a destroy waits for that.
    pub(crate) fn read_events(&self, mut report: impl FnMut(QueueEvent)) {
        let (libraries, mut cq, mut context) = (self.libraries, null_mut(), null_mut());
        // SAFETY: the channel is valid, and there is room for both pointers.
        while unsafe { (libraries.ibv_get_cq_event)(self.channel.0, &mut cq, &mut context) } == 0 {
            // SAFETY: the queue is valid until its event has been acknowledged.
            unsafe { (libraries.ibv_ack_cq_events)(cq, 1) };
            report(QueueEvent::Completion(handle_of(context)));
        }
        let mut event = ibv_async_event::default();
        // SAFETY: the context is valid, and there is room for the event.
        while unsafe { (libraries.ibv_get_async_event)(self.context.raw.0, &mut event) } == 0 {
            // SAFETY: it is acknowledged only afterwards, and once.
            let meaning = unsafe {
                let meaning = self.interpret(&event);
                (libraries.ibv_ack_async_event)(&mut event);
                meaning
            };
            meaning.map(&mut report);
        }
    }

    /// Raises the events of ports itself.
    ///
    /// # Safety
    /// The event must not have been acknowledged.
    unsafe fn interpret(&self, event: &ibv_async_event) -> Option<QueueEvent> {
        let element = event.element;
        // SAFETY: in each case the event's type says which member is valid.
        let (cq, qp, srq, port) = unsafe {
            (
                || handle_of((*element.cq).cq_context),
                |events| QueueEvent::QueuePair(handle_of((*element.qp).qp_context), events),
                || handle_of((*element.srq).srq_context),
                || element.port_num as u8,
            )
        };
        let raise = |events| {
            self.ports.lock()[self.port_index(port()).ok()?].raise(events);
            None
        };
        match event.event_type {
            IBV_EVENT_CQ_ERR => Some(QueueEvent::Overrun(cq())),
            IBV_EVENT_QP_FATAL => Some(qp(QpEvents::FATAL)),
            IBV_EVENT_QP_REQ_ERR => Some(qp(QpEvents::REQUEST_ERROR)),
            IBV_EVENT_QP_ACCESS_ERR => Some(qp(QpEvents::ACCESS_ERROR)),
            IBV_EVENT_COMM_EST => Some(qp(QpEvents::ESTABLISHED)),
            IBV_EVENT_SQ_DRAINED => Some(qp(QpEvents::SEND_DRAINED)),
            IBV_EVENT_QP_LAST_WQE_REACHED => Some(qp(QpEvents::LAST_RECEIVE)),
            IBV_EVENT_SRQ_LIMIT_REACHED => Some(QueueEvent::SharedLimit(srq())),
            IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => raise(PortEvents::STATE),
            IBV_EVENT_GID_CHANGE | IBV_EVENT_LID_CHANGE => raise(PortEvents::ADDRESS),
            IBV_EVENT_PKEY_CHANGE => raise(PortEvents::PARTITION),
            IBV_EVENT_DEVICE_FATAL => {
                self.ports.lock().iter_mut().for_each(|port| port.raise(PortEvents::ERROR));
                Some(QueueEvent::DeviceGone)
            }
            _ => None,
        }
    }
}
