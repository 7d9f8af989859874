//! Making, refusing and ending connections.

use std::net::{IpAddr, SocketAddrV6};
use std::time::Duration;

use winverbs::{
    Completion, EndpointState, ErrorKind, Listener, Provider, QpName, QpState, Rejection,
    WorkStatus,
};
use winverbs_scenarios::{PARAMS, Pair, Side, WAIT, kind_of, loopback, skips};

fn listener_and_client() -> (Listener, Side) {
    let provider = Provider::open().unwrap();
    let listener = provider.listen(loopback()).unwrap();
    let client = Side::new(provider.resolve(listener.local_address()).unwrap());
    (listener, client)
}

#[test]
fn each_side_sees_the_others_address_data_and_depths() {
    let (listener, client) = listener_and_client();
    let port = client.pd.device().query_port(1).unwrap().mtu as u16;
    let mtu = if skips("Linux connects with the MTU of the interface") { port } else { 512 };
    let asked =
        PARAMS.private_data(&[1; 56]).initiator_depth(3).responder_resources(2).max_mtu(mtu);
    let requested = client.endpoint.start_request(&client.qp, &asked).unwrap();
    let server = Side::new(listener.next_request(WAIT).unwrap());
    let peer = server.endpoint.peer().unwrap();
    assert_eq!((peer.responder_resources, peer.initiator_depth), (3, 2));
    assert_eq!((peer.private_data, peer.qp_number), (vec![1; 56], client.qp.number()));
    assert_eq!(server.endpoint.peer_address().unwrap(), client.endpoint.local_address().unwrap());
    assert_eq!(server.endpoint.local_address().unwrap(), listener.local_address());

    let offered = PARAMS.private_data(&[2; 196]).responder_resources(3);
    let accepted = server.endpoint.start_accept(&server.qp, &offered).unwrap();
    assert_eq!(requested.wait(WAIT).unwrap().private_data, [2; 196]);
    assert_eq!(client.qp.state(), QpState::Init, "a reply alone does not connect");
    client.endpoint.accept(&client.qp, &PARAMS, WAIT).unwrap();
    accepted.wait(WAIT).unwrap();
    let terms = |side: &Side| {
        side.qp.query().map(|qp| (qp.initiator_depth, qp.responder_resources, qp.mtu))
    };
    let three = if skips("Soft-RoCE rounds depths up to a power of two") { 4 } else { 3 };
    assert_eq!(
        (terms(&client).unwrap(), terms(&server).unwrap()),
        ((three, 2, mtu), (2, three, mtu))
    );
    drop(listener);
    Pair { client, server }.assert_works();
}

#[test]
fn every_address_of_the_first_device_and_of_loopback_connects() {
    let provider = Provider::open().unwrap();
    let device = provider.devices().unwrap().remove(0);
    for ip in device.gids(1).unwrap().into_iter().flatten().chain([[127, 0, 0, 2].into()]) {
        let address = match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, 0, 0, device.interface_index()).into()
            }
            _ => (ip, 0).into(),
        };
        let listener = provider.listen(address).unwrap();
        let client = provider.resolve(listener.local_address()).unwrap();
        Pair::through(&listener, client, Side::new).assert_works();
    }
}

#[test]
fn a_rejection_carries_its_data() {
    let (listener, client) = listener_and_client();
    let requested = client.endpoint.start_request(&client.qp, &PARAMS).unwrap();
    let endpoint = listener.next_request(WAIT).unwrap();
    assert_eq!(kind_of(endpoint.reject(&[0; 149])), ErrorKind::LimitExceeded);
    endpoint.reject(&[3; 148]).unwrap();
    let error = requested.wait(WAIT).unwrap_err();
    let rejection = error.rejection().unwrap();
    assert_eq!(
        (rejection.reason(), rejection.private_data()),
        (Rejection::BY_APPLICATION, &[3; 148][..])
    );
    assert_eq!(client.endpoint.state().unwrap(), EndpointState::Disconnected);
}

#[test]
fn no_listener_is_refused_by_name() {
    let provider = Provider::open().unwrap();
    let bound = provider.create_endpoint().unwrap();
    bound.bind(loopback()).unwrap();
    let held = bound.local_address().unwrap();
    // A port that is bound but not listening, and the same port on an address that nobody holds.
    for address in [held, ([127, 0, 0, 9], held.port()).into(), ([127, 0, 0, 1], 9).into()] {
        let client = Side::new(provider.resolve(address).unwrap());
        let error = client.endpoint.connect(&client.qp, &PARAMS, WAIT).unwrap_err();
        assert_eq!(error.rejection().map(Rejection::reason), Some(Rejection::NO_LISTENER));
        let expected =
            format!("cannot connect to {address}: nothing listens on that address and port");
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Refused, expected));
    }
}

#[test]
fn a_taken_port_and_a_foreign_address_are_refused_by_name() {
    let (listener, _) = listener_and_client();
    let (provider, address) = (Provider::open().unwrap(), listener.local_address());
    let taken = provider.listen(address).unwrap_err();
    assert_eq!(taken.to_string(), format!("cannot bind {address}: the port is already in use"));
    let foreign = provider.listen(([198, 51, 100, 77], 0).into()).unwrap_err();
    assert_eq!(foreign.kind(), ErrorKind::AddressNotAvailable);
    let first = provider.devices().unwrap()[0].query_gid(1, 0).unwrap().unwrap();
    assert!(foreign.to_string().contains(&format!("it has {first}")), "{foreign}");
    drop(listener);
    provider.listen(address).unwrap();
}

#[test]
fn a_port_is_not_tcps() {
    let tcp = std::net::TcpListener::bind("127.0.0.44:0").unwrap();
    let address = tcp.local_addr().unwrap();
    assert_eq!(Provider::open().unwrap().listen(address).unwrap().local_address(), address);
}

#[test]
fn a_wait_that_times_out_is_cancelled_and_loses_no_request() {
    let (listener, client) = listener_and_client();
    assert_eq!(kind_of(listener.next_request(Duration::from_millis(5))), ErrorKind::TimedOut);
    let requested = client.endpoint.start_request(&client.qp, &PARAMS).unwrap();
    let endpoint = listener.next_request(WAIT).unwrap();
    requested.cancel();
    assert_eq!(kind_of(requested.wait(WAIT)), ErrorKind::Cancelled);
    let server = Side::new(endpoint);
    let accepted = server.endpoint.start_accept(&server.qp, &PARAMS).unwrap();
    drop(client);
    assert_eq!(kind_of(accepted.wait(WAIT)), ErrorKind::Refused);
}

#[test]
fn dropping_a_listener_ends_its_waits_and_rejects_what_nobody_took() {
    let (listener, client) = listener_and_client();
    let (unseen, waiting) =
        (listener.start_next_request().unwrap(), listener.start_next_request().unwrap());
    let requested = client.endpoint.start_request(&client.qp, &PARAMS).unwrap();
    assert!(unseen.completes_within(WAIT));
    drop((listener, unseen));
    assert_eq!(kind_of(waiting.wait(WAIT)), ErrorKind::Cancelled);
    assert_eq!(kind_of(requested.wait(WAIT)), ErrorKind::Refused);
}

#[test]
fn a_disconnect_flushes_at_once_and_wakes_waiters_even_if_the_peer_never_answers() {
    let Pair { client, server } = &Pair::new();
    client.post_receive(8);
    let told = server.endpoint.start_wait_for_disconnect().unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| client.next().status());
        let disconnected = client.endpoint.start_disconnect(&client.qp).unwrap();
        assert_eq!(waiter.join().unwrap(), WorkStatus::Flushed);
        told.wait(WAIT).unwrap();
        assert_eq!((disconnected.is_complete(), server.qp.state()), (false, QpState::Error));
        server.endpoint.disconnect(&server.qp, WAIT).unwrap();
        disconnected.wait(WAIT).unwrap();
    });
    client.endpoint.wait_for_disconnect(WAIT).unwrap();
    assert_eq!(client.cq.poll(&mut [Completion::default()]).unwrap(), 0);
    assert_eq!(kind_of(client.endpoint.disconnect(&client.qp, WAIT)), ErrorKind::InvalidState);
}

#[test]
fn callers_that_move_their_own_queue_pairs_connect_by_number() {
    let (listener, client) = listener_and_client();
    let number = |side: &Side| QpName::number(side.qp.number());
    let move_qp = |side: &Side| {
        for state in [QpState::ReadyToReceive, QpState::ReadyToSend] {
            side.qp.modify(&side.endpoint.qp_change(state).unwrap()).unwrap();
        }
    };
    assert_eq!(
        kind_of(client.endpoint.qp_change(QpState::ReadyToReceive)),
        ErrorKind::InvalidState
    );
    let requested = client.endpoint.start_request(number(&client), &PARAMS).unwrap();
    let server = Side::new(listener.next_request(WAIT).unwrap());
    move_qp(&server);
    let accepted = server.endpoint.start_accept(number(&server), &PARAMS).unwrap();
    requested.wait(WAIT).unwrap();
    move_qp(&client);
    client.endpoint.accept(number(&client), &PARAMS, WAIT).unwrap();
    accepted.wait(WAIT).unwrap();
    Pair { client, server }.assert_works();
}

#[test]
fn many_threads_connect_to_one_listener_at_once() {
    const THREADS: usize = 4;
    const EACH: usize = 50;
    let provider = Provider::open().unwrap();
    let listener = provider.listen(loopback()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                for _ in 0..EACH {
                    let client = Side::connected_to(&provider, listener.local_address());
                    client.endpoint.disconnect(&client.qp, WAIT).unwrap();
                }
            });
            scope.spawn(|| {
                for _ in 0..EACH {
                    let server = Side::new(listener.next_request(WAIT).unwrap());
                    server.endpoint.accept(&server.qp, &PARAMS, WAIT).unwrap();
                    server.endpoint.wait_for_disconnect(WAIT).unwrap();
                }
            });
        }
    });
}

#[test]
fn dropping_a_wait_that_has_got_its_request_rejects_that() {
    let listener = Provider::open().unwrap().listen(loopback()).unwrap();
    let wait = listener.start_next_request().unwrap();
    let client = Side::new(Provider::open().unwrap().resolve(listener.local_address()).unwrap());
    let request = client.endpoint.start_request(&client.qp, &PARAMS).unwrap();
    assert!(wait.completes_within(WAIT));
    drop(wait);
    assert_eq!(kind_of(request.wait(WAIT)), ErrorKind::Refused);
}

#[test]
fn both_sides_meet_by_name_and_a_text_that_is_no_address_says_so() {
    let provider = Provider::open().unwrap();
    let listener = provider.listen_on("localhost:0").unwrap();
    let (v6, v4) = ("[::1]:0".parse().unwrap(), listener.local_address());
    assert!(
        v4.is_ipv4()
            && provider.listen_on(&[v6, loopback()][..]).unwrap().local_address().is_ipv4()
    );
    let client = provider.resolve_name(format!("localhost:{}", v4.port())).unwrap();
    Pair::through(&listener, client, Side::new).assert_works();

    let absent = ([198, 51, 100, 77], 0).into();
    provider.listen_on(&[absent, loopback()][..]).unwrap();
    assert_eq!(kind_of(provider.listen_on(&[v4, v6][..])), ErrorKind::AddressInUse);
    let refusal = provider.resolve_name("localhost").unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::InvalidInput
            && refusal.to_string().ends_with("write HOST:PORT")
    );
}
