//! Ids with queue pairs, and waits by the system's own means.

use std::net::SocketAddr;
use std::time::Duration;

use winverbs::{
    Channel, CmEvent, CmEventKind as Kind, CmId, CmRef, Completion, CompletionQueue, EventChannel,
    Memory, PortSpace, ProtectionDomain, Provider, QpConfig, QueuePair, ReceiveWork, SendWork,
};
use winverbs_scenarios::{PARAMS, WAIT, loopback};

/// Long enough for a stray event to show on most runs. No test needs anything to happen within it.
pub(crate) const MOMENT: Duration = Duration::from_millis(50);

pub(crate) fn new_channel() -> EventChannel {
    Provider::open().unwrap().create_event_channel().unwrap()
}

/// Sleeps in the system, so no call of ours helps the event along.
#[cfg(unix)]
pub(crate) fn is_ready_within<E>(channel: &Channel<E>, timeout: Duration) -> bool {
    let fd = std::os::fd::AsRawFd::as_raw_fd(channel);
    let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one entry.
    unsafe { libc::poll(&mut wanted, 1, timeout.as_millis() as i32) == 1 }
}

#[cfg(windows)]
pub(crate) fn is_ready_within<E>(channel: &Channel<E>, timeout: Duration) -> bool {
    use std::os::windows::io::{AsHandle, AsRawHandle};
    let (handle, timeout) = (channel.as_handle().as_raw_handle(), timeout.as_millis() as u32);
    // SAFETY: the handle is open.
    unsafe { windows_sys::Win32::System::Threading::WaitForSingleObject(handle, timeout) == 0 }
}

#[track_caller]
pub(crate) fn next<E>(channel: &Channel<E>) -> E {
    assert!(is_ready_within(channel, WAIT), "no event has come");
    channel.try_take().unwrap().expect("a channel that is ready has an event")
}

#[track_caller]
pub(crate) fn expect(channel: &EventChannel, kind: Kind) -> CmEvent {
    let event = next(channel);
    assert_eq!(event.kind(), kind, "{event:?}");
    event
}

#[track_caller]
pub(crate) fn assert_quiet<E: std::fmt::Debug>(channel: &Channel<E>) {
    assert!(!is_ready_within(channel, MOMENT), "{:?}", channel.try_take());
    assert!(channel.try_take().unwrap().is_none());
}

pub(crate) fn listening(channel: &EventChannel, space: PortSpace, backlog: usize) -> CmId {
    let listener = channel.create_id(space, 100).unwrap();
    listener.bind(loopback()).and_then(|()| listener.listen(backlog)).unwrap();
    listener
}

pub(crate) fn resolved(channel: &EventChannel, space: PortSpace, peer: SocketAddr) -> CmId {
    let id = channel.create_id(space, 200).unwrap();
    id.resolve_address(None, peer).unwrap();
    expect(channel, Kind::AddressResolved).id().resolve_route().unwrap();
    assert!(*expect(channel, Kind::RouteResolved).id() == *id);
    id
}

pub(crate) struct Queues {
    pub(crate) qp: QueuePair,
    pub(crate) cq: CompletionQueue,
    pub(crate) pd: ProtectionDomain,
}

impl Queues {
    /// With one receive posted.
    pub(crate) fn of(id: &CmRef) -> Self {
        let device = id.device().unwrap();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(16).unwrap());
        let qp = id.create_qp(&pd, &QpConfig::new(&cq)).unwrap();
        qp.post_receive(ReceiveWork::new(pd.create_buffer(64).unwrap())).unwrap();
        Self { qp, cq, pd }
    }

    #[track_caller]
    pub(crate) fn next(&self) -> Completion {
        let mut one = [Completion::default()];
        self.cq.wait(&mut one, WAIT).unwrap();
        std::mem::take(&mut one[0])
    }

    #[track_caller]
    pub(crate) fn assert_reaches(&self, peer: &Self) {
        self.qp.post_send(SendWork::send(Memory::inline(b"works"))).unwrap();
        assert_eq!(peer.next().take_buffer().as_deref(), Some(&b"works"[..]));
        self.next().result().unwrap();
    }
}

/// One side of a connection, on a channel and a provider of its own.
pub(crate) struct End {
    pub(crate) id: CmId,
    pub(crate) queues: Queues,
    pub(crate) channel: EventChannel,
}

impl End {
    pub(crate) fn connecting_to(listener: &CmRef) -> Self {
        let channel = new_channel();
        let id = resolved(&channel, PortSpace::Connected, listener.local_address().unwrap());
        let queues = Queues::of(&id);
        id.connect(&queues.qp, &PARAMS).unwrap();
        Self { id, queues, channel }
    }

    pub(crate) fn accepting(id: CmId) -> Self {
        let queues = Queues::of(&id);
        id.accept(&queues.qp, &PARAMS).unwrap();
        Self { channel: id.channel(), id, queues }
    }

    #[track_caller]
    pub(crate) fn expect(&self, kind: Kind) -> CmEvent {
        expect(&self.channel, kind)
    }

    pub(crate) fn disconnect(&self) {
        self.id.disconnect(&self.queues.qp).unwrap();
    }
}

pub(crate) fn new_listener() -> (EventChannel, CmId) {
    let channel = new_channel();
    let listener = listening(&channel, PortSpace::Connected, 16);
    (channel, listener)
}

#[track_caller]
pub(crate) fn next_request(channel: &EventChannel) -> CmId {
    expect(channel, Kind::ConnectRequest).take_request().unwrap()
}

/// A client and a server.
pub(crate) fn connected() -> [End; 2] {
    let (channel, listener) = new_listener();
    let ends = [End::connecting_to(&listener), End::accepting(next_request(&channel))];
    ends.iter().for_each(|end| drop(end.expect(Kind::Established)));
    ends
}

/// Checks that `wait` sleeps until `release` has run.
pub(crate) fn assert_waits_for(wait: impl FnOnce() + Send, release: impl FnOnce()) {
    std::thread::scope(|scope| {
        let waiter = scope.spawn(wait);
        std::thread::sleep(MOMENT);
        assert!(!waiter.is_finished(), "it has not waited");
        release();
    });
}
