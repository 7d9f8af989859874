//! The event channel, used as librdmacm's programs use theirs.

use std::net::SocketAddr;

use winverbs::{
    BindOptions, CmEventKind as Kind, ErrorKind, PortSpace, QpName, QpState, Rejection, WorkStatus,
};
use winverbs_scenarios::{OtherProcess, PARAMS, WAIT, kind_of, loopback};

use crate::rig::*;

#[test]
fn a_connection_carries_data_both_ways_and_each_side_gets_each_event_once() {
    let (channel, listener) = new_listener();
    let active = resolved(&new_channel(), PortSpace::Connected, listener.local_address().unwrap());
    let ours = Queues::of(&active);
    active.connect(&ours.qp, &PARAMS.private_data(&[1; 56]).initiator_depth(3)).unwrap();

    let mut request = expect(&channel, Kind::ConnectRequest);
    let peer = request.peer().unwrap();
    assert_eq!((&peer.private_data[..], peer.responder_resources), (&[1; 56][..], 3));
    assert!(*request.id() == *listener);
    let passive = request.take_request().unwrap();
    assert_eq!(passive.context(), listener.context());
    assert_eq!(passive.peer_address().unwrap(), active.local_address().unwrap());
    let theirs = Queues::of(&passive);
    passive.accept(&theirs.qp, &PARAMS.private_data(&[2; 196])).unwrap();

    // The client has made no call since its connect, and has confirmed the reply all the same.
    expect(&channel, Kind::Established);
    let established = expect(&active.channel(), Kind::Established);
    assert_eq!(established.peer().unwrap().private_data, [2; 196]);
    ours.assert_reaches(&theirs);
    theirs.assert_reaches(&ours);
    [&channel, &active.channel()].into_iter().for_each(assert_quiet);
}

#[test]
fn an_id_without_a_queue_pair_gets_the_response_and_establishes_or_rejects() {
    for establishes in [true, false] {
        let (channel, listener) = new_listener();
        let id = resolved(&new_channel(), PortSpace::Connected, listener.local_address().unwrap());
        let queues = Queues::of(&id);
        id.connect(QpName::number(queues.qp.number()), &PARAMS).unwrap();
        let server = End::accepting(next_request(&channel));
        expect(&id.channel(), Kind::ConnectResponse);
        assert_quiet(&channel);
        if establishes {
            for state in [QpState::ReadyToReceive, QpState::ReadyToSend] {
                queues.qp.modify(&id.qp_change(state).unwrap()).unwrap();
            }
            id.establish().unwrap();
            server.expect(Kind::Established);
            queues.assert_reaches(&server.queues);
        } else {
            id.reject(&[]).unwrap();
            server.expect(Kind::Rejected);
        }
        assert_quiet(&id.channel());
    }
}

#[test]
fn a_rejection_has_its_reason_and_data_and_the_id_can_go_before_its_event() {
    let (channel, listener) = new_listener();
    let client = End::connecting_to(&listener);
    let request = next_request(&channel);
    assert_eq!(kind_of(request.reject(&[3; 149])), ErrorKind::LimitExceeded);
    request.reject(&[3; 148]).unwrap();
    let event = client.expect(Kind::Rejected);
    drop(client);
    let rejection = event.error().unwrap().rejection().unwrap();
    assert_eq!((rejection.reason(), rejection.private_data()), (28, &[3; 148][..]));
    assert_quiet(&channel);

    let bound = channel.create_id(PortSpace::Connected, 0).unwrap();
    bound.bind(loopback()).unwrap();
    let event = End::connecting_to(&bound).expect(Kind::Rejected);
    assert_eq!(event.error().unwrap().rejection().unwrap().reason(), Rejection::NO_LISTENER);
}

#[test]
fn an_unbound_id_listens_on_a_free_port_and_a_client_picks_its_source() {
    let channel = new_channel();
    let listener = channel.create_id(PortSpace::Datagram, 0).unwrap();
    listener.listen(0).unwrap();
    let address = listener.local_address().unwrap();
    assert!(address.ip().is_unspecified() && address.port() != 0);

    let client = new_channel().create_id(PortSpace::Datagram, 0).unwrap();
    let source = SocketAddr::from(([127, 0, 0, 9], 0));
    client.resolve_address(Some(source), ([127, 0, 0, 3], address.port()).into()).unwrap();
    client.resolve_route().and_then(|()| client.connect(QpName::number(0), &PARAMS)).unwrap();
    let request = next_request(&channel);
    winverbs_scenarios::skip_on_devices!(winverbs_scenarios::ONE_LOOPBACK);
    assert_eq!(request.peer_address().unwrap().ip(), source.ip());
    assert_eq!(request.local_address().unwrap(), client.peer_address().unwrap());
}

#[test]
fn ids_that_ask_for_it_share_a_port_until_one_listens() {
    let channel = new_channel();
    let [first, second] = [0, 1].map(|_| channel.create_id(PortSpace::Connected, 0).unwrap());
    for id in [&first, &second] {
        id.set_options(&BindOptions::new().reuse_address(true)).unwrap();
    }
    first.bind(loopback()).and_then(|()| second.bind(first.local_address()?)).unwrap();
    assert_eq!(kind_of(second.listen(1)), ErrorKind::AddressInUse);
    drop(first);
    second.listen(1).unwrap();
    let _client = End::connecting_to(&second);
    next_request(&channel);
}

#[test]
fn a_wrong_call_is_refused_at_once_by_name_and_a_wrong_address_by_an_event() {
    let (channel, listener) = new_listener();
    let id = new_channel().create_id(PortSpace::Connected, 0).unwrap();
    let error = id.connect(QpName::number(17), &PARAMS).unwrap_err();
    assert_eq!(error.to_string(), "cannot connect: the id has not resolved an address");
    let nobody = QpName::number(17);
    for refused in [id.resolve_route(), id.establish(), id.reject(&[]), id.disconnect(nobody)] {
        assert_eq!(kind_of(refused), ErrorKind::InvalidState);
    }
    id.resolve_address(Some(loopback()), "[::1]:1".parse().unwrap()).unwrap();
    assert_eq!(
        expect(&id.channel(), Kind::AddressError).error().unwrap().kind(),
        ErrorKind::Unreachable
    );

    id.resolve_address(None, listener.local_address().unwrap()).unwrap();
    id.resolve_route().unwrap();
    for params in
        [PARAMS.private_data(&[0; 57]), PARAMS.initiator_depth(129), PARAMS.retry_count(8)]
    {
        assert_eq!(kind_of(id.connect(nobody, &params)), ErrorKind::LimitExceeded);
    }
    id.connect(nobody, &PARAMS).unwrap();
    next_request(&channel);
}

#[test]
fn a_queue_pair_that_is_dropped_in_mid_connect_is_one_error_here_and_a_rejection_there() {
    let (channel, listener) = new_listener();
    let End { id: _id, queues, channel: ours } = End::connecting_to(&listener);
    let request = next_request(&channel);
    drop(queues);
    let server = End::accepting(request);
    expect(&ours, Kind::ConnectError);
    server.expect(Kind::Rejected);
    assert_quiet(&ours);
}

#[test]
fn requests_beyond_the_backlog_wait_in_the_driver_and_all_arrive() {
    let channel = new_channel();
    let listener = listening(&channel, PortSpace::Connected, 1);
    let clients: Vec<_> = (0..5).map(|_| End::connecting_to(&listener)).collect();
    let requests: Vec<_> = clients.iter().map(|_| next_request(&channel)).collect();
    for client in &clients {
        let address = client.id.local_address().unwrap();
        assert_eq!(requests.iter().filter(|id| id.peer_address().unwrap() == address).count(), 1);
    }
    assert_quiet(&channel);
}

#[test]
fn a_disconnect_flushes_at_once_and_ends_once_even_if_the_peer_only_drops_its_id() {
    let [client, server] = connected();
    client.disconnect();
    assert_eq!(client.queues.next().status(), WorkStatus::Flushed);
    server.expect(Kind::Disconnected);
    assert!(server.queues.next().result().unwrap_err().is_disconnect());
    drop(server.id);
    client.expect(Kind::Disconnected);
    [&client.channel, &server.channel].into_iter().for_each(assert_quiet);
}

#[test]
fn a_disconnect_from_a_peer_that_was_killed_ends_once() {
    let peer = OtherProcess::start(env!("CARGO_BIN_EXE_scenario-peer"), "echo", loopback());
    let channel = new_channel();
    let id = resolved(&channel, PortSpace::Connected, peer.address());
    let queues = Queues::of(&id);
    id.connect(&queues.qp, &PARAMS).unwrap();
    expect(&channel, Kind::Established);
    drop(peer);
    id.disconnect(&queues.qp).unwrap();
    assert_eq!(queues.next().status(), WorkStatus::Flushed);
    assert_eq!(channel.take(2 * WAIT).unwrap().kind(), Kind::Disconnected);
    assert_quiet(&channel);
}

#[test]
fn a_client_that_abandons_each_step_leaves_the_server_one_final_event() {
    let first =
        winverbs_scenarios::skips("Linux tells of a withdrawn request only when it is answered");
    for step in u8::from(first)..4 {
        let (channel, listener) = new_listener();
        let id = resolved(&new_channel(), PortSpace::Connected, listener.local_address().unwrap());
        id.connect(QpName::number(17), &PARAMS).unwrap();
        let request = next_request(&channel);
        let queues = Queues::of(&request);
        if step >= 1 {
            request.accept(&queues.qp, &PARAMS).unwrap();
        }
        if step >= 2 {
            expect(&id.channel(), Kind::ConnectResponse);
        }
        if step >= 3 {
            id.establish().unwrap();
            expect(&channel, Kind::Established);
        }
        drop(id);
        expect(&channel, if step >= 3 { Kind::Disconnected } else { Kind::Rejected });
        assert_quiet(&channel);
    }
}

#[test]
fn a_listener_on_one_loopback_address_is_no_wildcard() {
    winverbs_scenarios::skip_on_devices!(winverbs_scenarios::ONE_LOOPBACK);
    let (channel, listener) = new_listener();
    let beside = ([127, 0, 0, 2], listener.local_address().unwrap().port()).into();
    let id = resolved(&channel, PortSpace::Connected, beside);
    id.connect(QpName::number(17), &PARAMS).unwrap();
    expect(&channel, Kind::Rejected);
}

#[test]
fn a_port_on_which_nobody_listens_any_more_rejects_though_its_connections_last() {
    let (channel, listener) = new_listener();
    let address = listener.local_address().unwrap();
    let ends = [End::connecting_to(&listener), End::accepting(next_request(&channel))];
    ends.iter().for_each(|end| drop(end.expect(Kind::Established)));
    drop(listener);
    let id = resolved(&ends[0].channel, PortSpace::Connected, address);
    id.connect(QpName::number(17), &PARAMS).unwrap();
    let rejected = ends[0].expect(Kind::Rejected);
    assert_eq!(rejected.error().unwrap().rejection().unwrap().reason(), Rejection::NO_LISTENER);
}

#[test]
fn a_patient_id_finds_a_listener_that_starts_late_and_keeps_the_port_that_it_shares() {
    let server = new_channel().create_id(PortSpace::Connected, 0).unwrap();
    server.bind(loopback()).unwrap();
    let sharing = |address| {
        let id = new_channel().create_id(PortSpace::Connected, 0).unwrap();
        id.set_options(&BindOptions::new().reuse_address(true)).unwrap();
        id.bind(address).map(|()| id).unwrap()
    };
    let client = sharing(loopback());
    let (local, channel) = (client.local_address().unwrap(), client.channel());
    let _other = sharing(local);
    client.resolve_address(None, server.local_address().unwrap()).unwrap();
    client.resolve_route().unwrap();
    expect(&channel, Kind::AddressResolved);
    expect(&channel, Kind::RouteResolved);
    client.set_patience(WAIT).and_then(|()| client.connect(QpName::number(17), &PARAMS)).unwrap();
    assert_quiet(&channel);
    server.listen(1).unwrap();
    assert_eq!(next_request(&server.channel()).peer_address().unwrap(), local);
}
