//! The framework's queue, as a manual `WDFQUEUE`.

use core::ptr::null_mut;

use wdk_sys::_WDF_IO_QUEUE_DISPATCH_TYPE::WdfIoQueueDispatchManual;
use wdk_sys::_WDF_TRI_STATE::WdfFalse;
use wdk_sys::{
    WDF_IO_QUEUE_CONFIG, WDFQUEUE, WDFQUEUE__, WDFREQUEST, call_unsafe_wdf_function_binding as wdf,
};
use winverbs_abi::Status;
use winverbs_framework::{HostQueue, Label, Shared};

use crate::deferred_delete::{DeferredDelete, NextRetired};

use crate::object::{Handle, Reference, attributes, check, size};
use crate::request::{self, Request};

/// Not power-managed: there is no hardware, and a request may wait through any number of sleeps.
pub(crate) fn manual_config() -> WDF_IO_QUEUE_CONFIG {
    WDF_IO_QUEUE_CONFIG {
        Size: size::<WDF_IO_QUEUE_CONFIG>(),
        DispatchType: WdfIoQueueDispatchManual,
        PowerManaged: WdfFalse,
        ..Default::default()
    }
}

/// `EvtIoCanceledOnQueue`.
pub(crate) type OnCancel = unsafe extern "C" fn(WDFQUEUE, WDFREQUEST);

/// Invariant: the queue is alive.
pub(crate) struct Queue {
    handle: Handle<WDFQUEUE__>,
    deferred: Shared<DeferredDelete>,
}

impl Queue {
    pub(crate) fn new(
        deferred: &Shared<DeferredDelete>,
        on_cancel: OnCancel,
    ) -> Result<Self, Status> {
        let mut config =
            WDF_IO_QUEUE_CONFIG { EvtIoCanceledOnQueue: Some(on_cancel), ..manual_config() };
        let (mut attributes, mut queue) = (attributes::<NextRetired>(), null_mut());
        let device = deferred.device.0;
        // SAFETY: the device outlives `deferred`, and the rest is initialised.
        check(unsafe { wdf!(WdfIoQueueCreate, device, &mut config, &mut attributes, &mut queue) })?;
        Ok(Self { handle: Handle(queue), deferred: deferred.clone() })
    }

    /// Looks at the request after `previous`, or at the first.
    fn find(&self, previous: Option<&Reference>) -> Result<Reference, Status> {
        let (queue, mut found) = (self.handle.0, null_mut());
        let previous = previous.map_or(null_mut(), Reference::handle);
        // SAFETY: by the invariant; and a request that is found comes with a reference.
        unsafe {
            check(wdf!(
                WdfIoQueueFindRequest,
                queue,
                previous,
                null_mut(),
                null_mut(),
                &mut found
            ))?;
            Ok(Reference::adopt(found.cast()))
        }
    }
}

impl HostQueue for Queue {
    type Request = Request;

    fn forward(&self, request: Request) -> Result<(), (Request, Status)> {
        // SAFETY: by both invariants, and every `Request` has come from a queue.
        check(unsafe { wdf!(WdfRequestForwardToIoQueue, request.handle(), self.handle.0) })
            .map_err(|status| (request, status))
    }

    fn take(&self, wanted: &dyn Fn(Label) -> bool) -> Option<Request> {
        let mut previous = None;
        loop {
            previous = match self.find(previous.as_ref()) {
                // SAFETY: the reference keeps the request's context.
                Ok(found) if !wanted(unsafe { request::label(found.handle()) }) => Some(found),
                // SAFETY: by the invariant.
                Ok(found) => match unsafe { Request::retrieve(self.handle.0, &found) } {
                    Ok(request) => return Some(request),
                    Err(Status::NOT_FOUND) => None,
                    Err(_) => return None,
                },
                // The last one seen has left the queue meanwhile, so start again.
                Err(Status::NOT_FOUND) => None,
                Err(_) => return None,
            };
        }
    }

    fn is_empty(&self) -> bool {
        let mut waiting = 0;
        // SAFETY: by the invariant.
        let _ = unsafe { wdf!(WdfIoQueueGetState, self.handle.0, &mut waiting, null_mut()) };
        waiting == 0
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: `new` gave it that context, and this is its last use.
        unsafe { self.deferred.retire(self.handle.0) };
    }
}
