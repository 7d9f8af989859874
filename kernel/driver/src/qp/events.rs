//! Telling a queue pair's owner what has happened: completions, events and counts.

use winverbs_abi::{CounterValue, QpCounterList, QpEvents, QpHappened, QpNotify, QpState, Status};
use winverbs_framework::{Guard, Passive, Platform, Request};
use winverbs_roce::rc::WorkQueues;

use super::{Inner, Owner, Qp};
use crate::ioctl::dispatch::{Entries, List, Pend, or_fail};
use crate::{Driver, Provider};

impl<P: Platform> Qp<P> {
    /// Unlocks, and completes the requests that wait for what the queue pair has just done.
    #[inline]
    pub(super) fn deliver(&self, driver: &Driver<P>, mut inner: Guard<'_, P, Inner<P>>) {
        if inner.attributes.is_draining != 0 {
            inner.check_drained();
        }
        let has_news =
            inner.queues.rings().is_some_and(|rings| core::mem::take(&mut rings.has_news));
        drop(inner);
        match &self.owner {
            Owner::Provider { cqs, srq, .. } => {
                cqs.iter().for_each(|cq| cq.deliver());
                srq.iter().for_each(|srq| srq.deliver());
            }
            Owner::Rds(node) => node.change(driver, |_| {}),
        }
        if has_news {
            self.deliver_events();
        }
    }

    /// Events stay latched until a request takes them.
    fn deliver_events(&self) {
        let mut inner = self.inner.lock();
        let Some(rings) = inner.queues.rings().filter(|rings| !rings.events.is_empty()) else {
            return;
        };
        let Some(request) = self.waiters().and_then(|waiters| waiters.queue.take_oldest()) else {
            return;
        };
        let events = core::mem::take(&mut rings.events).bits();
        drop(inner);
        request.succeed(&QpHappened { events, reserved: 0 });
    }
}

impl<P: Platform> Inner<P> {
    fn check_drained(&mut self) {
        let is_sending = self.link.as_ref().is_some_and(|link| link.transport.is_sending())
            || self.unreliable_sender().is_some_and(|sender| sender.is_busy());
        if self.state == QpState::SendDrained && is_sending {
            return;
        }
        if self.state == QpState::SendDrained && self.attributes.notify_when_drained != 0 {
            self.queues.report(QpEvents::SEND_DRAINED);
        }
        (self.attributes.is_draining, self.attributes.notify_when_drained) = (0, 0);
    }
}

impl<P: Platform> Pend<P> for QpNotify {
    fn begin(self, _: &Passive, provider: &Provider<P>, request: Request<P>) {
        let qp = or_fail!(request, provider.objects.qp(self.qp));
        or_fail!(request, qp.waiters().ok_or(Status::NOT_FOUND)).park(request);
        qp.deliver_events();
    }
}

impl<P: Platform> List<P> for QpCounterList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        let values = provider.objects.qp(self.qp)?.inner.lock().queues.counters().values;
        entries.extend(values.into_iter().map(|value| CounterValue { value }));
        Ok(())
    }
}
