//! Telling a queue pair's owner what has happened: completions and events.

use winverbs_abi::{QpEvents, QpHappened, QpState, Status};
use winverbs_framework::{Guard, Platform, Request};

use super::{Inner, Owner, Qp, QueuePairs};

impl<P: Platform> Qp<P> {
    pub(crate) fn notify(&self, request: Request<P>) {
        let Some(waiters) = self.waiters() else { return request.complete(Status::NOT_FOUND) };
        waiters.park(request);
        self.deliver_events();
    }

    /// Unlocks, and completes the requests that wait for what the queue pair has just done.
    #[inline(always)]
    pub(super) fn deliver(&self, qps: &QueuePairs<P>, mut inner: Guard<'_, P, Inner<P>>) {
        if inner.attributes.is_draining != 0 {
            inner.check_drained();
        }
        let is_raised =
            inner.source.rings().is_none_or(|rings| core::mem::take(&mut rings.state.is_raised));
        drop(inner);
        if is_raised {
            self.tell_owner(qps);
        }
    }

    #[inline(never)]
    fn tell_owner(&self, qps: &QueuePairs<P>) {
        match &self.owner {
            Owner::Provider(owner) => {
                owner.queues.deliver();
                self.deliver_events();
            }
            Owner::Rds(queues) => queues.change(qps, |_| {}),
        }
    }

    /// Events stay latched until a request takes them.
    fn deliver_events(&self) {
        let mut inner = self.inner.lock();
        let Some(rings) = inner.source.rings().filter(|rings| !rings.state.events.is_empty())
        else {
            return;
        };
        let Some(request) = self.waiters().and_then(|waiters| waiters.queue.take_oldest()) else {
            return;
        };
        let events = core::mem::take(&mut rings.state.events).bits();
        drop(inner);
        request.succeed(&QpHappened { events, reserved: 0 });
    }
}

impl<P: Platform> Inner<P> {
    pub(super) fn report_once(&mut self, event: QpEvents) {
        if !self.reported.contains(event) {
            self.reported |= event;
            self.source.report(event);
        }
    }

    #[cold]
    fn check_drained(&mut self) {
        let is_sending = self.reliable.as_ref().is_some_and(|it| it.transport.is_sending())
            || self.unreliable_sender().is_some_and(|sender| sender.is_busy());
        if self.state == QpState::SendDrained && is_sending {
            return;
        }
        if self.state == QpState::SendDrained && self.attributes.notify_when_drained != 0 {
            self.source.report(QpEvents::SEND_DRAINED);
        }
        (self.attributes.is_draining, self.attributes.notify_when_drained) = (0, 0);
    }
}
