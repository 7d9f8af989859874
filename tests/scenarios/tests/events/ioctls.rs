//! The ioctls that a whole connection takes at each end: its endpoint, domain, completion queue,
//! queue pair and region, from the resolve or the request until all of them are dropped.

use winverbs::{Access, CmEventKind as Kind, PortSpace, Provider, Region};
use winverbs_scenarios::{PARAMS, Side, WAIT, loopback};

use crate::futures::block_on;
use crate::rig::*;

const CONNECTIONS: u64 = 20;

/// Returns the most ioctls that one connection takes.
fn count(name: &str, provider: &Provider, connect: impl Fn()) -> u64 {
    // The first also opens the device, reads its partition table and pins memory for rings.
    connect();
    let start = provider.call_counts();
    let one = |_| {
        let before = provider.call_counts().ioctls;
        connect();
        provider.call_counts().ioctls - before
    };
    let (most, end) = ((0..CONNECTIONS).map(one).max().unwrap(), provider.call_counts());
    let cancels = (end.cancels - start.cancels) / CONNECTIONS;
    let saved = (end.pkey_cache_hits - start.pkey_cache_hits) / CONNECTIONS;
    println!("{name}: {most} ioctls and {cancels} cancel(s); the pkey cache saves {saved}");
    assert_eq!(saved, 1);
    most
}

/// The client's count and the server's.
fn count_both(
    name: &str,
    (client, connect): (&Provider, impl Fn()),
    (server, serve): (&Provider, impl Fn() + Send),
) -> [u64; 2] {
    std::thread::scope(|scope| {
        let server = scope.spawn(|| count(&format!("{name}, server"), server, serve));
        [count(&format!("{name}, client"), client, connect), server.join().unwrap()]
    })
}

fn with_region(side: Side) -> (Side, Region) {
    let region = side.pd.create_region(4096, Access::REMOTE_WRITE).unwrap();
    (side, region)
}

fn count_with(name: &str, connect: fn(&Side), accept: fn(&Side)) -> [u64; 2] {
    let [client, server] = [(); 2].map(|()| Provider::open().unwrap());
    let listener = server.listen(loopback()).unwrap();
    let connect = || {
        let (side, _region) =
            with_region(Side::new(client.resolve(listener.local_address()).unwrap()));
        connect(&side);
        side.endpoint.disconnect(&side.qp, WAIT).unwrap();
    };
    let serve = || {
        let (side, _region) = with_region(Side::new(listener.next_request(WAIT).unwrap()));
        accept(&side);
        side.endpoint.wait_for_disconnect(WAIT).unwrap();
    };
    count_both(name, (&client, connect), (&server, serve))
}

#[test]
fn a_blocking_connection_takes_at_most_10_ioctls_at_each_end() {
    let counts = count_with(
        "blocking",
        |side| drop(side.endpoint.connect(&side.qp, &PARAMS, WAIT).unwrap()),
        |side| side.endpoint.accept(&side.qp, &PARAMS, WAIT).unwrap(),
    );
    assert!(counts.iter().all(|count| *count <= 10), "{counts:?}");
}

#[test]
fn a_connection_in_a_task_takes_at_most_10_ioctls_at_each_end() {
    let counts = count_with(
        "future",
        |side| drop(block_on(side.endpoint.connect_async(&side.qp, &PARAMS)).unwrap()),
        |side| block_on(side.endpoint.accept_async(&side.qp, &PARAMS)).unwrap(),
    );
    assert!(counts.iter().all(|count| *count <= 10), "{counts:?}");
}

/// An id exists before it resolves, watches for its end, and flushes its queue pair by itself.
#[test]
fn a_connection_on_an_event_channel_takes_at_most_14_ioctls_at_each_end() {
    let [client, server] = [(); 2].map(|()| Provider::open().unwrap());
    let [ours, theirs] = [&client, &server].map(|it| it.create_event_channel().unwrap());
    let listener = listening(&theirs, PortSpace::Connected, 1);
    // Requests come on the listener's channel, and all else on another.
    let accepted = server.create_event_channel().unwrap();
    let connect = || {
        let id = resolved(&ours, PortSpace::Connected, listener.local_address().unwrap());
        let queues = Queues::of(&id);
        id.connect(&queues.qp, &PARAMS).unwrap();
        drop(expect(&ours, Kind::Established));
        id.disconnect(&queues.qp).unwrap();
        drop(expect(&ours, Kind::Disconnected));
    };
    let serve = || {
        let id = next_request(&theirs);
        id.migrate(&accepted);
        let end = End::accepting(id);
        drop([end.expect(Kind::Established), end.expect(Kind::Disconnected)]);
    };
    let counts = count_both("event channel", (&client, connect), (&server, serve));
    assert!(counts.iter().all(|count| *count <= 14), "{counts:?}");
}
