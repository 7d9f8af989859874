//! The way of a connect or an accept: the work queue, a worker, the endpoint's own queue.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use winverbs_abi::{
    Cancel, ConnectParameters, EndpointConnect, EndpointState, Handle, PrivateData, QpState, Status,
};
use winverbs_sim::{Client, Fate, Link, Pair, Side, World};

const A_WHILE: Duration = Duration::from_millis(10);

#[test]
fn a_connect_waits_on_the_work_queue_and_then_on_its_endpoints_queue() {
    let world = World::new(1);
    let client = Arc::new(Client::new(&world.add_node()));
    let (work_queue, side) = (client.newest_queue(), Side::new(&client));
    let link = side.resolve([10, 0, 0, 2].into(), 1);
    let endpoint_queue = client.newest_queue();
    assert_ne!(work_queue, endpoint_queue);

    world.hold_workers(true);
    let connect = link.connect();
    world.run_for(A_WHILE);
    assert_eq!((connect.status(), client.queue_of(&connect)), (Status::PENDING, Some(work_queue)));
    assert_eq!((world.take_names(), link.state()), (vec![], EndpointState::RouteResolved));

    // The request is already where the answer will look for it when the message leaves.
    let (connect, observer) = (Arc::new(connect), Arc::downgrade(&client));
    let (watched, places) = (connect.clone(), Arc::new(Mutex::new(Vec::new())));
    let seen = places.clone();
    client.node.before_send(move || {
        seen.lock().extend(observer.upgrade().map(|client| client.queue_of(&watched)))
    });
    world.hold_workers(false);
    world.run_for(A_WHILE);
    assert_eq!(
        (connect.status(), places.lock().clone()),
        (Status::PENDING, vec![Some(endpoint_queue)])
    );
    assert_eq!((world.take_names(), link.state()), (vec!["REQ"], EndpointState::ActiveConnect));
}

#[test]
fn a_connect_can_be_cancelled_in_both_places_and_in_every_way() {
    type Way = fn(&Link<'_>, &winverbs_sim::Call<EndpointConnect>);
    let ways: [Way; 4] = [
        |_, connect| connect.cancel(),
        |link, _| _ = link.side.client.call(Cancel { object: link.endpoint }).unwrap(),
        |link, _| link.destroy(),
        |link, _| link.side.client.close(),
    ];
    for (way, cancel) in ways.into_iter().enumerate() {
        for is_held in [true, false] {
            let pair = Pair::unconnected(1);
            let (_, link) = pair.endpoints();
            pair.world.hold_workers(is_held);
            let connect = link.connect();
            pair.world.run_for(A_WHILE);
            pair.world.take_log();
            cancel(&link, &connect);
            assert_eq!(connect.status(), Status::CANCELLED);
            pair.world.hold_workers(false);
            pair.world.run_for(A_WHILE);
            let keeps_endpoint = way < 2;
            let told = if is_held || keeps_endpoint { vec![] } else { vec!["REJ"] };
            assert_eq!(pair.world.take_names(), told);
            if keeps_endpoint {
                let again = link.connect();
                pair.world.run_for(A_WHILE);
                assert_eq!(
                    again.status(),
                    if is_held { Status::PENDING } else { Status::NOT_SUPPORTED }
                );
            }
        }
    }
}

#[test]
fn one_callers_two_accepts_run_on_two_workers_at_once() {
    let pair = Pair::unconnected(1);
    let (listener, first) = pair.endpoints();
    let (other_client, other_server) =
        (Side::new(&pair.client.client), Side::new(&pair.server.client));
    let second = other_client.resolve(pair.server.client.node.ipv4, Pair::PORT);
    let connects = [first.connect(), second.connect()];
    let passives = [listener.next_request(&pair.server), listener.next_request(&other_server)];
    let _accepts = passives.map(|passive| passive.accept());

    // Each worker stops in the send of its reply until the test has seen both there.
    let server = &pair.server.client;
    let ((arrive, arrivals), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    server.node.before_send(move || {
        if arrive.send(std::thread::current().id()).is_ok() {
            released.lock().recv().unwrap_err();
        }
    });
    let workers = server.take_scheduled_workers();
    assert_eq!(workers, [0, 1]);
    std::thread::scope(|scope| {
        for worker in workers {
            scope.spawn(move || server.run_worker(worker));
        }
        let threads = [(); 2].map(|()| arrivals.recv_timeout(Duration::from_secs(60)));
        drop((arrivals, release));
        assert_ne!(threads[0].unwrap(), threads[1].unwrap());
    });
    assert_eq!(connects.map(|connect| connect.wait()), [Status::SUCCESS; 2]);
}

#[test]
fn the_work_queue_is_first_in_first_out_with_a_worker_for_each_processor() {
    let pair = Pair::unconnected(1);
    pair.world.set_rule(|_| Fate::Drop);
    let links: Vec<_> =
        (1..=5).map(|port| pair.client.resolve(pair.server.client.node.ipv4, port)).collect();
    let _connects: Vec<_> = links.iter().map(Link::connect).collect();
    assert_eq!(pair.client.client.take_scheduled_workers(), [0, 1]);
    pair.client.client.run_worker(1);
    let port_of = |body| match body {
        winverbs_roce::cm::Body::Request(request) => request.service.unwrap().1,
        other => panic!("{other:?}"),
    };
    let ports: Vec<_> =
        pair.world.take_log().iter().map(|one| port_of(one.message().unwrap().body)).collect();
    assert_eq!(ports, [1, 2, 3, 4, 5]);
}

#[test]
fn the_dispatcher_refuses_at_once_and_the_worker_by_a_completion() {
    let pair = Pair::unconnected(1);
    let ((_, link), client) = (pair.endpoints(), &pair.client.client);
    let start = |parameters| client.start(EndpointConnect { parameters });
    let long = ConnectParameters { data: PrivateData::new(&[0; 57]).unwrap(), ..link.parameters() };
    assert_eq!(start(long).status(), Status::INVALID_BUFFER_SIZE);
    assert_eq!(
        start(ConnectParameters { initiator_depth: 129, ..link.parameters() }).status(),
        Status::READ_DEPTH_LIMIT
    );

    let bad_qp = start(ConnectParameters { qp: Handle(99), ..link.parameters() });
    assert_eq!(
        (bad_qp.status(), link.connect().status()),
        (Status::PENDING, Status::TOO_MANY_COMMANDS)
    );
    assert_eq!((bad_qp.wait(), link.accept().wait()), (Status::NOT_FOUND, Status::NOT_SUPPORTED));
    assert_eq!((link.state(), pair.world.take_names()), (EndpointState::RouteResolved, vec![]));
}

#[test]
fn an_active_accept_whose_queue_pair_cannot_move_rejects_and_fails() {
    let pair = Pair::unconnected(1);
    let (listener, active) = pair.endpoints();
    let connect = active.connect();
    let accept = listener.next_request(&pair.server).accept();
    connect.output();
    for state in [QpState::Init, QpState::Error] {
        pair.client.move_to(state, winverbs_sim::Terms::default().0).unwrap();
    }
    assert_eq!(
        (active.accept().wait(), accept.wait()),
        (Status::QP_TRANSITION_ILLEGAL, Status::CONNECTION_REFUSED)
    );
    assert_eq!(pair.world.take_names(), ["REQ", "REP", "REJ"]);
}
