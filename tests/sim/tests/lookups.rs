//! Datagram endpoints, and the options and notifications that an event channel needs.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use winverbs_abi::{
    ConnectParameters, DATAGRAM_QKEY, EndpointAccept, EndpointAnswer, EndpointBind,
    EndpointConfigure, EndpointConnect, EndpointEndNotify, EndpointEstablish, EndpointListen,
    EndpointLookup, EndpointReject, EndpointResolve, EndpointState, PrivateData, Status,
};
use winverbs_roce::cm::{LookupBody, LookupMessage};
use winverbs_roce::wire::Packet;
use winverbs_sim::{Call, Datagram, Fate, Link, Pair, Side};

fn configured(side: &Side, options: EndpointConfigure) -> Link<'_> {
    let link = side.spare();
    side.client.call(EndpointConfigure { endpoint: link.endpoint, ..options }).unwrap();
    link
}

fn datagram(side: &Side) -> Link<'_> {
    configured(side, EndpointConfigure { is_datagram: 1, ..<_>::default() })
}

fn bind(link: Link<'_>, ip: IpAddr) -> Result<(), Status> {
    let address = SocketAddr::new(ip, Pair::PORT).into();
    link.side.client.call(EndpointBind { endpoint: link.endpoint, address }).map(drop)
}

fn listen(Link { side, endpoint }: Link<'_>) -> Result<(), Status> {
    side.client.call(EndpointListen { endpoint, backlog: 4, ..<_>::default() }).map(drop)
}

fn service(pair: &Pair) -> Link<'_> {
    let link = datagram(&pair.server);
    bind(link, Ipv6Addr::UNSPECIFIED.into()).and_then(|()| listen(link)).unwrap();
    link
}

fn asker(pair: &Pair, ip: IpAddr) -> Link<'_> {
    let (link, peer) = (datagram(&pair.client), SocketAddr::new(ip, Pair::PORT).into());
    let resolve = EndpointResolve { endpoint: link.endpoint, peer, ..<_>::default() };
    pair.client.client.call(resolve).unwrap();
    link
}

fn ask(Link { side, endpoint }: Link<'_>, data: &[u8]) -> Call<EndpointLookup> {
    side.client.start(EndpointLookup { endpoint, data: PrivateData::new(data).unwrap() })
}

fn answer(Link { side, endpoint }: Link<'_>, data: &[u8]) -> Result<(), Status> {
    let data = PrivateData::new(data).unwrap();
    side.client.call(EndpointAnswer { endpoint, qp_number: 77, data, ..<_>::default() }).map(drop)
}

fn end_of(link: Link<'_>) -> Call<EndpointEndNotify> {
    link.side.client.start(EndpointEndNotify { endpoint: link.endpoint })
}

fn is_question(datagram: &Datagram) -> bool {
    let message = LookupMessage::parse(Packet::parse(&datagram.bytes).unwrap().payload);
    matches!(message.unwrap().body, LookupBody::Question(_))
}

#[test]
fn a_lookup_takes_two_messages_and_carries_the_most_data_each_way() {
    let pair = Pair::unconnected(1);
    let (listener, node) = (service(&pair), &pair.server.client.node);
    for ip in [node.ipv4, node.ipv6] {
        let active = asker(&pair, ip);
        assert_eq!(ask(active, &[1; 181]).status(), Status::INVALID_BUFFER_SIZE);
        assert_eq!(active.connect().wait(), Status::NOT_SUPPORTED);
        let lookup = ask(active, &[1; 180]);
        let passive = listener.next_request(&pair.server);
        let asked = passive.info();
        assert_eq!((asked.local, asked.peer), (active.info().peer, active.info().local));
        assert_eq!(asked.data.within(180), Ok(&[1; 180][..]));
        assert_eq!(passive.accept().wait(), Status::NOT_SUPPORTED);
        assert_eq!(answer(passive, &[2; 137]), Err(Status::INVALID_BUFFER_SIZE));
        answer(passive, &[2; 136]).unwrap();
        assert_eq!(answer(passive, &[]), Err(Status::NOT_SUPPORTED));
        assert_eq!(lookup.wait(), Status::SUCCESS);
        let found = active.info();
        assert_eq!((found.qp.peer_qp, found.peer_qkey), (77, DATAGRAM_QKEY));
        assert_eq!(found.data.within(136), Ok(&[2; 136][..]));
        pair.world.settle();
        assert_eq!(pair.world.take_log().len(), 2);
    }
}

#[test]
fn a_lookup_is_refused_by_no_service_a_reject_a_destroy_and_the_listeners_end() {
    let pair = Pair::unconnected(1);
    let ip = pair.server.client.node.ipv4;
    let refusal = |refuse: &dyn Fn()| {
        let active = asker(&pair, ip);
        let lookup = ask(active, &[]);
        pair.world.run_for(Duration::from_millis(1));
        refuse();
        assert_eq!(lookup.wait(), Status::CONNECTION_REFUSED);
        (active.info().reject_reason, active.info().data.bytes[0])
    };
    // The same port in the other space is no service.
    pair.server.listen(ip, Pair::PORT, 1);
    assert_eq!(refusal(&|| {}), (1, 0));
    let listener = service(&pair);
    let reject = || {
        let endpoint = listener.next_request(&pair.server).endpoint;
        let data = PrivateData::new(b"n").unwrap();
        pair.server.client.call(EndpointReject { endpoint, data }).unwrap();
    };
    assert_eq!(refusal(&reject), (2, b'n'));
    assert_eq!(refusal(&|| listener.next_request(&pair.server).destroy()), (2, 0));
    assert_eq!(refusal(&|| listener.destroy()), (2, 0));
}

#[test]
fn a_lost_question_is_repeated_a_doubled_one_is_seen_once_and_silence_times_out() {
    let pair = Pair::unconnected(1);
    let (listener, active) = (service(&pair), asker(&pair, pair.server.client.node.ipv4));
    pair.world.set_rule(|_| Fate::Drop);
    assert_eq!(ask(active, &[]).wait(), Status::IO_TIMEOUT);
    assert_eq!((pair.world.take_log().len(), pair.world.now().as_secs()), (16, 68));
    assert_eq!(active.state(), EndpointState::RouteResolved);

    let mut fates = [Fate::Drop].into_iter();
    pair.world.set_rule(move |_| fates.next().unwrap_or(Fate::Duplicate));
    let lookup = ask(active, &[]);
    let passive = listener.next_request(&pair.server);
    let second = listener.get_request(pair.server.spare());
    pair.world.run_for(Duration::from_secs(10));
    answer(passive, &[]).unwrap();
    assert_eq!(lookup.wait(), Status::SUCCESS);
    pair.world.settle();
    assert_eq!(second.status(), Status::PENDING);
}

#[test]
fn a_lost_answer_makes_the_next_question_a_new_request() {
    let pair = Pair::unconnected(1);
    let (listener, active) = (service(&pair), asker(&pair, pair.server.client.node.ipv4));
    let mut answers = 0..;
    pair.world.set_rule(move |datagram| {
        match !is_question(datagram) && answers.next() == Some(0) {
            true => Fate::Drop,
            false => Fate::Deliver,
        }
    });
    let lookup = ask(active, &[]);
    for _ in 0..2 {
        answer(listener.next_request(&pair.server), &[]).unwrap();
    }
    assert_eq!(lookup.wait(), Status::SUCCESS);
}

#[test]
fn mangled_lookups_never_panic_or_strand_a_request() {
    for seed in 0..100 {
        let pair = Pair::unconnected(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        pair.world.set_rule(move |datagram| {
            datagram.bytes[20 + random.usize(..80)] ^= 1 << random.u8(..8);
            datagram.reseal();
            Fate::Deliver
        });
        let (listener, passive) = (service(&pair), pair.server.spare());
        let request = listener.get_request(passive);
        let lookup = ask(asker(&pair, pair.server.client.node.ipv4), &[]);
        pair.world.run_for(Duration::from_secs(10));
        assert_eq!(answer(passive, &[]).is_ok(), request.status() == Status::SUCCESS);
        assert_ne!(lookup.wait(), Status::CANCELLED);
    }
}

#[test]
fn a_port_is_shared_only_by_those_who_ask_and_never_with_a_listener() {
    let pair = Pair::unconnected(1);
    let (side, ip) = (&pair.server, pair.server.client.node.ipv4);
    let sharer = || configured(side, EndpointConfigure { reuse_address: 1, ..<_>::default() });
    let (first, second, taken) = (sharer(), sharer(), Err(Status::ADDRESS_ALREADY_EXISTS));
    assert_eq!([bind(first, ip), bind(second, ip)], [Ok(()); 2]);
    assert_eq!([bind(side.spare(), ip), listen(second)], [taken; 2]);
    first.destroy();
    assert_eq!([listen(second), bind(sharer(), ip)], [Ok(()), taken]);
}

#[test]
fn an_ipv6_only_listener_refuses_ipv4() {
    let pair = Pair::unconnected(1);
    let listener = configured(&pair.server, EndpointConfigure { ipv6_only: 1, ..<_>::default() });
    bind(listener, Ipv6Addr::UNSPECIFIED.into()).and_then(|()| listen(listener)).unwrap();
    let node = &pair.server.client.node;
    let connect = |ip| pair.client.resolve(ip, Pair::PORT).connect();
    assert_eq!(connect(node.ipv4).wait(), Status::CONNECTION_REFUSED);
    let _connect = connect(node.ipv6);
    assert_eq!(listener.next_request(&pair.server).info().local.ip.address(), node.ipv6);
}

#[test]
fn each_side_learns_of_a_shared_receive_queue_and_a_notify_stands_in_for_the_confirmation() {
    for [asks, replies] in [[0, 1], [1, 0]] {
        let pair = Pair::unconnected(1);
        let (listener, active) = pair.endpoints();
        let parameters = ConnectParameters { shared_receives: asks, ..active.parameters() };
        let connect = pair.client.client.start(EndpointConnect { parameters });
        let passive = listener.next_request(&pair.server);
        let establish =
            || pair.server.client.call(EndpointEstablish { endpoint: passive.endpoint });
        assert_eq!(establish(), Err(Status::NOT_SUPPORTED));
        let parameters = ConnectParameters { shared_receives: replies, ..passive.parameters() };
        let accept = pair.server.client.start(EndpointAccept { parameters });
        assert_eq!((connect.wait(), accept.status()), (Status::SUCCESS, Status::PENDING));
        assert_eq!([passive, active].map(|link| link.info().peer_shares_receives), [asks, replies]);
        establish().unwrap();
        assert_eq!((accept.status(), passive.state()), (Status::SUCCESS, EndpointState::Connected));
    }
}

#[test]
fn an_endpoint_with_nothing_pending_is_told_of_its_end() {
    let pair = Pair::unconnected(1);
    let (listener, active) = pair.endpoints();
    let (listening, _connect) = (end_of(listener), active.connect());
    let unanswered = end_of(listener.next_request(&pair.server));
    active.destroy();
    assert_eq!(unanswered.wait(), Status::CONNECTION_REFUSED);
    assert_eq!(listening.status(), Status::PENDING);
    pair.server.client.node.remove_interface();
    assert_eq!(listening.status(), Status::DEVICE_REMOVED);

    let pair = Pair::unconnected(1);
    let (active, passive) = pair.establish();
    let (told, _asked) = (end_of(passive), active.disconnect());
    assert_eq!(told.wait(), Status::SUCCESS);
}

#[test]
fn the_peers_message_completes_only_the_request_that_waits_for_it() {
    let pair = Pair::unconnected(1);
    let (listener, active) = pair.endpoints();
    let (bystander, connect) = (end_of(active), active.connect());
    let passive = listener.next_request(&pair.server);
    let (other_bystander, accept) = (end_of(passive), passive.accept());
    assert_eq!([connect.wait(), active.accept().wait(), accept.wait()], [Status::SUCCESS; 3]);
    assert_eq!([bystander.status(), other_bystander.status()], [Status::PENDING; 2]);
}
