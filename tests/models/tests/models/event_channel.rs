//! `race_N` is row N of the table of races in docs/internals/events.md. One thread destroys while others
//! read, and the driver's engine, its workers and the library's dispatcher run beside them.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use shuttle::future::block_on;
use shuttle::rand::{Rng, thread_rng};
use shuttle::thread::{self, JoinHandle};
use winverbs_models::{
    CmEvent, CmEventKind as Kind, CmId, ConnectParams, EventChannel, File, Machine, PortSpace,
    QpName, explore,
};

const PARAMS: ConnectParams<'static> = ConnectParams::new();
const QP: QpName<'static> = QpName::number(17);

fn address() -> SocketAddr {
    ([127, 0, 0, 1], 7471).into()
}

fn next(channel: &EventChannel) -> CmEvent {
    channel.take(Duration::MAX).unwrap()
}

/// Lets the other threads get to any of their next steps.
fn dawdle(most_steps: usize) {
    (0..thread_rng().gen_range(0..most_steps)).for_each(|_| thread::sleep(Duration::ZERO));
}

fn is_readable(channel: &EventChannel) -> bool {
    let mut wanted = libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one entry.
    unsafe { libc::poll(&mut wanted, 1, 0) == 1 }
}

/// An id with a channel and a provider of its own.
struct Side {
    id: CmId,
    channel: EventChannel,
    file: Arc<File>,
}

impl Side {
    fn new(machine: &Machine) -> Self {
        let file = machine.open();
        let channel = file.provider().create_event_channel().unwrap();
        assert!(!is_readable(&channel));
        Self { id: channel.create_id(PortSpace::Connected, 0).unwrap(), channel, file }
    }

    fn listening(machine: &Machine) -> Self {
        let side = Self::new(machine);
        side.id.bind(address()).and_then(|()| side.id.listen(1)).unwrap();
        side
    }

    fn connecting(machine: &Machine) -> Self {
        let side = Self::new(machine);
        side.id.resolve_address(None, address()).and_then(|()| side.id.resolve_route()).unwrap();
        (0..2).for_each(|_| drop(next(&side.channel)));
        side.id.connect(QP, &PARAMS).unwrap();
        side
    }

    /// Destroys the id while a reader handles its events. No event may name the id once that has
    /// returned, none may be an error, and no request may be made afterwards.
    fn destroy_beside(self, handle: fn(CmEvent)) {
        let Self { id, channel, file } = self;
        let is_destroyed = Arc::new(AtomicBool::new(false));
        let (for_reader, has_returned) = (channel.clone(), is_destroyed.clone());
        let reader = read_until_shut_down(for_reader, move |event| {
            thread::yield_now();
            assert!(!has_returned.load(SeqCst), "{event:?} has outlived its id's destroy");
            assert!(event.error().is_none(), "{event:?}");
            handle(event);
        });
        dawdle(300);
        id.destroy_and_wait("the id");
        is_destroyed.store(true, SeqCst);
        let (made, _) = file.requests();
        assert!(!is_readable(&channel), "an event has stayed in the channel");
        channel.shut_down();
        reader.join().unwrap();
        assert_eq!(file.requests().0, made, "a request has followed the destroy");
    }
}

fn read_until_shut_down(
    channel: EventChannel,
    handle: impl Fn(CmEvent) + Send + 'static,
) -> JoinHandle<()> {
    thread::spawn(move || std::iter::from_fn(|| channel.take(Duration::MAX).ok()).for_each(handle))
}

#[test]
fn race_03_04_an_event_in_flight_or_just_taken_never_outlives_the_destroy() {
    explore(300, |machine| {
        let side = Side::new(machine);
        side.id.resolve_address(None, address()).unwrap();
        // This fails if the destroy has begun.
        side.destroy_beside(|event| _ = event.id().resolve_route());
    });
}

#[test]
fn race_06_07_08_a_listener_goes_while_its_spare_is_replaced_and_every_client_is_rejected() {
    explore(100, |machine| {
        let listener = Side::listening(machine);
        let (file, clients) = (listener.file.clone(), [0, 1].map(|_| Side::connecting(machine)));
        listener.destroy_beside(|event| assert_eq!(event.kind(), Kind::ConnectRequest));
        for client in &clients {
            assert_eq!(next(&client.channel).kind(), Kind::Rejected);
        }
        assert_eq!(file.requests().1, 0, "a request is still pending");
    });
}

#[test]
fn race_01_11_12_a_client_goes_at_any_step_and_the_server_gets_one_final_event() {
    explore(100, |machine| {
        let listener = Side::listening(machine);
        let client = Side::connecting(machine);
        let server = next(&listener.channel).take_request().unwrap();
        server.accept(QP, &PARAMS).unwrap();
        client.destroy_beside(|event| _ = event.id().establish());
        let kinds = match next(&listener.channel).kind() {
            Kind::Established => [Kind::Disconnected, next(&listener.channel).kind()],
            kind => [Kind::Rejected, kind],
        };
        assert_eq!(kinds[0], kinds[1]);
        assert!(listener.channel.try_take().unwrap().is_none());
    });
}

#[test]
fn race_13_disconnects_that_cross_or_come_early_give_each_side_one_event() {
    explore(100, |machine| {
        let listener = Side::listening(machine);
        let client = Side::connecting(machine);
        let server = next(&listener.channel).take_request().unwrap();
        server.accept(QP, &PARAMS).unwrap();
        assert_eq!(next(&client.channel).kind(), Kind::ConnectResponse);
        client.id.establish().unwrap();
        let callers = [&server, &client.id, &client.id].map(|id| {
            let id = (**id).clone();
            thread::spawn(move || id.disconnect(QP).unwrap())
        });
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        assert_eq!(next(&listener.channel).kind(), Kind::Established);
        for (id, channel) in [(&server, &listener.channel), (&client.id, &client.channel)] {
            assert_eq!(next(channel).kind(), Kind::Disconnected);
            id.disconnect(QP).unwrap();
            assert!(!is_readable(channel));
        }
    });
}

#[test]
fn race_14_a_thread_and_a_task_each_get_one_of_two_events() {
    explore(300, |machine| {
        let Side { id, channel, .. } = Side::new(machine);
        let (for_thread, for_task) = (channel.clone(), channel.clone());
        let readers = [
            thread::spawn(move || next(&for_thread).kind()),
            thread::spawn(move || block_on(for_task.take_async()).unwrap().kind()),
        ];
        id.resolve_address(None, address()).and_then(|()| id.resolve_route()).unwrap();
        let [first, second] = readers.map(|reader| reader.join().unwrap());
        assert!(first != second && !is_readable(&channel));
    });
}

#[test]
fn race_16_events_that_race_with_a_migration_arrive_once_and_in_order() {
    explore(300, |machine| {
        let (Side { id, channel: old, .. }, new) = (Side::new(machine), Side::new(machine).channel);
        id.resolve_address(None, address()).unwrap();
        let caller = (*id).clone();
        let calls = thread::spawn(move || caller.resolve_route());
        dawdle(20);
        id.migrate_and_wait(&new, "the id");
        calls.join().unwrap().unwrap();
        assert_eq!([0, 1].map(|_| next(&new).kind()), [Kind::AddressResolved, Kind::RouteResolved]);
        assert!(!is_readable(&old) && !is_readable(&new));
    });
}
