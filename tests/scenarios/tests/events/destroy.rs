//! Destroying an id beside its readers. The races that need a thread stopped at one instruction
//! are in tests/models.

use std::time::Duration;

use winverbs::{CmEventKind as Kind, ErrorKind, PortSpace};
use winverbs_scenarios::{WAIT, kind_of, loopback};

use crate::rig::*;

#[test]
fn race_01_an_id_with_a_request_pending_needs_no_reader_and_leaves_no_event() {
    let (channel, listener) = new_listener();
    let client = End::connecting_to(&listener);
    let _unanswered = next_request(&channel);
    client.id.destroy_and_wait("the client");
    assert_quiet(&client.channel);
}

#[test]
fn race_02_queued_events_are_withdrawn_and_the_others_keep_their_order() {
    let channel = new_channel();
    let mut ids: Vec<_> =
        (0..3).map(|context| channel.create_id(PortSpace::Connected, context).unwrap()).collect();
    ids.iter().for_each(|id| id.resolve_address(None, loopback()).unwrap());
    ids.iter().for_each(|id| id.resolve_route().unwrap());
    ids.remove(1);
    let contexts = [0; 3].map(|_| next(&channel).id().context());
    assert_eq!(contexts, [0, 2, 0]);
    assert!(is_ready_within(&channel, Duration::ZERO));
    ids.pop();
    assert!(!is_ready_within(&channel, Duration::ZERO));
}

#[test]
fn race_05_a_held_event_stays_valid_and_only_the_waiting_destroy_waits_for_it() {
    let channel = new_channel();
    let held = || {
        let id = channel.create_id(PortSpace::Connected, 5).unwrap();
        id.resolve_address(None, loopback()).unwrap();
        (id, next(&channel))
    };
    let (id, event) = held();
    assert_waits_for(|| id.destroy_and_wait("the id"), || drop(event));

    let (id, event) = held();
    drop((id, channel));
    assert_eq!(
        (event.id().context(), kind_of(event.id().resolve_route())),
        (5, ErrorKind::Cancelled)
    );
}

#[test]
fn race_06_a_listeners_cancelled_wait_is_no_event_and_its_port_is_free_at_once() {
    let (channel, listener) = new_listener();
    let address = listener.local_address().unwrap();
    drop(listener);
    channel.create_id(PortSpace::Connected, 0).unwrap().bind(address).unwrap();
    assert_quiet(&channel);
}

#[test]
fn race_07_requests_that_nobody_has_seen_are_rejected_with_their_listener() {
    let channel = new_channel();
    let listener = listening(&channel, PortSpace::Connected, 2);
    let clients = [0; 4].map(|_| End::connecting_to(&listener));
    assert!(is_ready_within(&channel, WAIT));
    drop(listener);
    assert_quiet(&channel);
    clients.iter().for_each(|client| drop(client.expect(Kind::Rejected)));
}

#[test]
fn race_09_a_listener_waits_for_its_delivered_request_and_the_child_lives_on() {
    let (channel, listener) = new_listener();
    let client = End::connecting_to(&listener);
    let mut event = expect(&channel, Kind::ConnectRequest);
    let child = event.take_request().unwrap();
    assert_waits_for(|| listener.destroy_and_wait("the listener"), || drop(event));
    // Long enough for the client to repeat its request.
    std::thread::sleep(Duration::from_millis(300));
    let server = End::accepting(child);
    [&client, &server].iter().for_each(|end| drop(end.expect(Kind::Established)));
    client.queues.assert_reaches(&server.queues);
}

#[test]
fn race_10_a_child_is_destroyed_without_waiting_for_its_request_event() {
    let (channel, listener) = new_listener();
    let clients = [0; 2].map(|_| End::connecting_to(&listener));
    let mut event = expect(&channel, Kind::ConnectRequest);
    event.take_request().unwrap().destroy_and_wait("the child");
    // The second is never taken from its event.
    expect(&channel, Kind::ConnectRequest);
    clients.iter().for_each(|client| drop(client.expect(Kind::Rejected)));
}

#[test]
fn race_13_crossing_and_repeated_disconnects_give_each_side_one_event() {
    let ends = connected();
    std::thread::scope(|scope| {
        for end in ends.iter().chain(&ends) {
            scope.spawn(|| end.disconnect());
        }
    });
    for end in &ends {
        end.expect(Kind::Disconnected);
        end.disconnect();
        assert_quiet(&end.channel);
    }
}

#[test]
fn race_14_each_event_goes_to_one_of_several_readers_and_a_shutdown_wakes_them_all() {
    const IDS: u64 = 200;
    let (channel, (report, reports)) = (new_channel(), std::sync::mpsc::channel());
    let mut seen: Vec<_> = std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let ending = loop {
                    match channel.take(Duration::MAX) {
                        Ok(event) => report.send(event.id().context()).unwrap(),
                        Err(error) => break error.kind(),
                    }
                };
                assert_eq!(ending, ErrorKind::Cancelled);
            });
        }
        let ids: Vec<_> = (0..IDS)
            .map(|context| channel.create_id(PortSpace::Connected, context).unwrap())
            .collect();
        ids.iter().for_each(|id| id.resolve_address(None, loopback()).unwrap());
        let seen = (0..IDS).map_while(|_| reports.recv_timeout(WAIT).ok()).collect();
        channel.shut_down();
        seen
    });
    seen.extend(reports.try_iter());
    seen.sort_unstable();
    assert_eq!(seen, (0..IDS).collect::<Vec<_>>());
    assert!(is_ready_within(&channel, Duration::ZERO), "a thread in the system's wait wakes too");
}

#[test]
fn race_16_a_migration_waits_for_acknowledgements_and_moves_queued_and_future_events() {
    let ((server, listener), old, new) = (new_listener(), new_channel(), new_channel());
    let id = old.create_id(PortSpace::Connected, 0).unwrap();
    id.resolve_address(None, listener.local_address().unwrap()).unwrap();
    let held = next(&old);
    id.resolve_route().unwrap();
    let queues = Queues::of(&id);
    id.connect(&queues.qp, &winverbs_scenarios::PARAMS).unwrap();
    assert_waits_for(|| id.migrate_and_wait(&new, "the id"), || drop(held));

    assert!(is_ready_within(&server, WAIT));
    let moved = new_channel();
    listener.migrate(&moved);
    let _server = End::accepting(next_request(&moved));
    expect(&new, Kind::RouteResolved);
    expect(&new, Kind::Established);
    expect(&moved, Kind::Established);
    [&old, &server].into_iter().for_each(assert_quiet);
}
