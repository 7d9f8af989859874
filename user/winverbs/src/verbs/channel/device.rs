//! A device's asynchronous events: what happens without a completion to tell of it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use winverbs_abi::{PortEvents, QpEvents, QpNotify, Status};

use super::watch::Subscription;
use super::{Channel, Inner, Receipt, Source, Watch};
use crate::error::is_lack_of_room;
use crate::host::dispatcher::Reactor;
use crate::host::session::{Object, Session};
use crate::{
    CompletionQueue, Device, Error, NotifyOn, Pending, QueuePair, Result, SharedReceiveQueue,
};

const WATCH: &str = "watch for events";

/// The events of a device's ports, and of the queues that it is asked to watch.
pub type DeviceChannel = Channel<DeviceEvent>;

/// What a [`DeviceEvent`] tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEventKind {
    /// The network interface has gone.
    DeviceFatal,
    /// The port is up, after a change of its state or its MTU.
    PortActive,
    /// The port is down.
    PortDown,
    /// The GID table has changed.
    GidChange,
    /// The partition table has changed.
    PkeyChange,
    /// The completion queue has overflowed, or has been corrupted.
    CqError,
    /// The shared receive queue has fallen below its limit.
    SrqLimit,
    /// The queue pair has failed with its completion queue, its rings or its address.
    QpFatal,
    /// The queue pair has failed because the peer's request was invalid.
    QpRequestError,
    /// The queue pair has failed because the peer's key, range or right was wrong.
    QpAccessError,
    /// The queue pair's first packet came before it was ready to send.
    QpEstablished,
    /// The sends that the queue pair had begun have finished.
    SendDrained,
    /// The queue pair has failed, and takes no more from its shared receive queue.
    LastReceive,
}

/// One asynchronous event. Dropping it acknowledges it.
pub struct DeviceEvent {
    kind: DeviceEventKind,
    subject: Subject,
    receipt: Receipt,
}

#[derive(Clone, Copy)]
struct Subject {
    context: u64,
    port: u8,
}

/// A shared receive queue's place in a [`DeviceChannel`].
#[must_use = "dropping the watch ends its events"]
pub struct SrqWatch {
    watch: Watch,
    one_shot: Arc<OneShot>,
    srq: SharedReceiveQueue,
}

impl Device {
    /// A channel with the events of every port from now on, one for each kind of change.
    pub fn create_event_channel(&self) -> Result<DeviceChannel> {
        let mut inner = Inner::new(&self.object().session)?;
        for port in 1..=self.port_count() {
            let (watcher, device) = (self.watch_port(port)?, self.clone());
            let start = move || watcher.start_next_events();
            let kinds = move |events| port_kinds(&device, port, events);
            let (source, subject) = (Source::new(&inner.events), Subject { context: 0, port });
            inner._own_watches.push(follow(&inner.session, source, subject, start, kinds)?);
        }
        Ok(Channel(Arc::new(inner)))
    }
}

fn port_kinds(device: &Device, port: u8, events: PortEvents) -> Vec<DeviceEventKind> {
    let is_active = || device.query_port(port).is_ok_and(|port| port.is_active);
    let kind_of = |event| match event {
        PortEvents::STATE if is_active() => Some(DeviceEventKind::PortActive),
        PortEvents::STATE => Some(DeviceEventKind::PortDown),
        PortEvents::ADDRESS => Some(DeviceEventKind::GidChange),
        PortEvents::PARTITION => Some(DeviceEventKind::PkeyChange),
        _ => None,
    };
    let last = events.contains(PortEvents::ERROR).then_some(DeviceEventKind::DeviceFatal);
    events.iter().filter_map(kind_of).chain(last).collect()
}

fn qp_kinds(events: u32) -> Vec<DeviceEventKind> {
    let in_order = [
        (QpEvents::ESTABLISHED, DeviceEventKind::QpEstablished),
        (QpEvents::SEND_DRAINED, DeviceEventKind::SendDrained),
        (QpEvents::REQUEST_ERROR, DeviceEventKind::QpRequestError),
        (QpEvents::ACCESS_ERROR, DeviceEventKind::QpAccessError),
        (QpEvents::FATAL, DeviceEventKind::QpFatal),
        (QpEvents::LAST_RECEIVE, DeviceEventKind::LastReceive),
    ];
    in_order.into_iter().filter(|(bit, _)| events & bit.bits() != 0).map(|(_, kind)| kind).collect()
}

impl DeviceChannel {
    /// Has the queue's failure come here, with `context`.
    pub fn watch_cq(&self, cq: &CompletionQueue, context: u64) -> Result<Watch> {
        let (one_shot, watch) = OneShot::new(self, context);
        one_shot.set(
            || cq.start_notify(NotifyOn::Failure),
            |status| {
                let has_failed = matches!(status, Status::CQ_OVERRUN | Status::RING_CORRUPT);
                has_failed.then_some(DeviceEventKind::CqError)
            },
        )?;
        Ok(watch)
    }

    /// Has the queue pair's events come here, with `context`, one for each kind. They then no
    /// longer come to [`QueuePair::next_events`].
    pub fn watch_qp(&self, qp: &QueuePair, context: u64) -> Result<Watch> {
        let Object { session, handle } = qp.object();
        let (own_session, notify) = (session.clone(), QpNotify { qp: *handle });
        let start = move || Pending::start(&own_session, WATCH, notify, |done| Ok(done?.events));
        follow(session, self.new_source(), Subject { context, port: 0 }, start, qp_kinds)
    }

    /// Has the queue's limit event come here, with `context`, whenever the watch has been armed.
    pub fn watch_srq(&self, srq: &SharedReceiveQueue, context: u64) -> SrqWatch {
        let (one_shot, watch) = OneShot::new(self, context);
        SrqWatch { watch, one_shot, srq: srq.clone() }
    }
}

impl SrqWatch {
    /// Asks for one event when a message leaves fewer than `limit` receives. It replaces the
    /// limit before, and 0 asks for none.
    pub fn arm(&self, limit: usize) -> Result<()> {
        if limit == 0 {
            self.one_shot.request.lock().as_mut().map(Option::take);
            return Ok(());
        }
        let kind_of = |status| (status == Status::SUCCESS).then_some(DeviceEventKind::SrqLimit);
        self.one_shot.set(|| self.srq.start_wait_for_limit(limit), kind_of)
    }
}

fn post(source: &Source<DeviceEvent>, subject: Subject, kind: DeviceEventKind) {
    source.post(0, move |receipt| DeviceEvent { kind, subject, receipt });
}

/// One request whose end may be an event.
struct OneShot {
    source: Arc<Source<DeviceEvent>>,
    subject: Subject,
    /// The outer is absent once closed.
    request: Mutex<Option<Option<Pending<()>>>>,
}

impl OneShot {
    fn new(channel: &DeviceChannel, context: u64) -> (Arc<Self>, Watch) {
        let (source, subject) = (Arc::new(channel.new_source()), Subject { context, port: 0 });
        let unacknowledged = source.unacknowledged.clone();
        let one_shot = Arc::new(Self { source, subject, request: Mutex::new(Some(None)) });
        (one_shot.clone(), Watch { subscription: one_shot, unacknowledged })
    }

    fn set(
        &self,
        start: impl FnOnce() -> Result<Pending<()>>,
        kind_of: fn(Status) -> Option<DeviceEventKind>,
    ) -> Result<()> {
        let mut request = self.request.lock();
        let request = request.as_mut().ok_or_else(|| Error::driver(WATCH, Status::CANCELLED))?;
        let (source, subject) = (self.source.clone(), self.subject);
        request.insert(start()?.unless_out_of_room()?).on_end(move |status| {
            kind_of(status).into_iter().for_each(|kind| post(&source, subject, kind));
        });
        Ok(())
    }
}

impl Subscription for OneShot {
    fn close(&self) {
        self.source.close();
        let _request = self.request.lock().take();
    }
}

/// A request that is made again whenever it has brought events.
struct Repeating<T> {
    source: Source<DeviceEvent>,
    subject: Subject,
    /// Absent once closed, or once the object has gone.
    state: Mutex<Option<RepeatState<T>>>,
}

struct RepeatState<T> {
    request: Option<Pending<T>>,
    paused_until: Option<Instant>,
    start: Box<dyn Fn() -> Result<Pending<T>> + Send>,
    kinds: Box<dyn Fn(T) -> Vec<DeviceEventKind> + Send>,
    session: Arc<Session>,
}

fn follow<T: 'static>(
    session: &Arc<Session>,
    source: Source<DeviceEvent>,
    subject: Subject,
    start: impl Fn() -> Result<Pending<T>> + Send + 'static,
    kinds: impl Fn(T) -> Vec<DeviceEventKind> + Send + 'static,
) -> Result<Watch> {
    session.dispatcher.start(WATCH)?;
    let (start, kinds, session) = (Box::new(start), Box::new(kinds), session.clone());
    let following = RepeatState { request: None, paused_until: None, start, kinds, session };
    let unacknowledged = source.unacknowledged.clone();
    let follower = Arc::new(Repeating { source, subject, state: Mutex::new(Some(following)) });
    follower.clone().react();
    Ok(Watch { subscription: follower, unacknowledged })
}

impl<T: 'static> Repeating<T> {
    fn advance(self: &Arc<Self>, following: &mut RepeatState<T>) -> Result<()> {
        if let Some(ended) = following.request.take_if(|request| request.is_complete()) {
            let kinds = (following.kinds)(ended.wait(Duration::ZERO)?);
            kinds.into_iter().for_each(|kind| post(&self.source, self.subject, kind));
        }
        following.paused_until.take_if(|end| *end <= Instant::now());
        if following.request.is_none() && following.paused_until.is_none() {
            following.request.insert((following.start)()?).report_to(self);
        }
        Ok(())
    }
}

impl<T: 'static> Reactor for Repeating<T> {
    fn react(self: Arc<Self>) {
        let mut state = self.state.lock();
        let Some(following) = &mut *state else { return };
        match self.advance(following) {
            Ok(()) => {}
            Err(error) if error.status().is_some_and(is_lack_of_room) => {
                let trigger = following.session.dispatcher.trigger(Arc::downgrade(&self));
                following.paused_until = Some(trigger.fire_later());
            }
            Err(_) => *state = None,
        }
    }
}

impl<T> Subscription for Repeating<T> {
    fn close(&self) {
        self.source.close();
        let _following = self.state.lock().take();
    }
}

impl DeviceEvent {
    /// What has happened.
    pub fn kind(&self) -> DeviceEventKind {
        self.kind
    }

    /// The value that was given when the queue was watched; 0 for a port's event.
    pub fn context(&self) -> u64 {
        self.subject.context
    }

    /// The port; 0 for a queue's event.
    pub fn port(&self) -> u8 {
        self.subject.port
    }

    /// Leaves the event for [`Watch::acknowledge`].
    pub fn keep(self) {
        self.receipt.keep();
    }
}

impl Deref for SrqWatch {
    type Target = Watch;

    fn deref(&self) -> &Watch {
        &self.watch
    }
}

impl fmt::Debug for SrqWatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SrqWatch({})", self.one_shot.subject.context)
    }
}

impl fmt::Debug for DeviceEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Subject { context, port } = self.subject;
        write!(formatter, "DeviceEvent({:?}, context {context}, port {port})", self.kind)
    }
}

#[cfg(all(test, feature = "embedded"))]
#[test]
fn changes_that_have_coalesced_are_one_event_each() {
    use DeviceEventKind::{DeviceFatal, GidChange, PkeyChange, PortActive};
    let device = crate::Provider::open().unwrap().devices().unwrap().remove(0);
    let kinds = port_kinds(&device, 1, PortEvents::all());
    assert_eq!(kinds, [PortActive, GidChange, PkeyChange, DeviceFatal]);
}
