//! Lookups of datagram services, and multicast groups, with a channel and without.

use std::net::IpAddr;

use winverbs::{
    CmEventKind as Kind, DATAGRAM_QKEY, Destination, ErrorKind, ListenOptions, Memory, PortSpace,
    Provider, QpName, RoutingHeader, SendWork,
};
use winverbs_scenarios::{PARAMS, Side, WAIT, kind_of, loopback};

use crate::rig::*;

#[track_caller]
fn assert_datagram_arrives(from: &Queues, destination: &Destination, to: &Queues) {
    let address = from.pd.create_address_handle(&destination.path()).unwrap();
    let send = SendWork::send(Memory::inline(b"found"));
    from.qp.post_send(send.to(&address, destination.qp_number, destination.qkey)).unwrap();
    from.next().result().unwrap();
    assert_eq!(to.next().take_buffer().unwrap()[RoutingHeader::BYTES..], *b"found");
}

#[test]
fn a_lookup_finds_a_queue_pair_that_datagrams_reach_and_the_service_gets_no_more_events() {
    let channel = new_channel();
    let listener = listening(&channel, PortSpace::Datagram, 4);
    let id = resolved(&new_channel(), PortSpace::Datagram, listener.local_address().unwrap());
    let ours = Queues::of(&id);
    assert_eq!(
        kind_of(id.connect(&ours.qp, &PARAMS.private_data(&[1; 181]))),
        ErrorKind::LimitExceeded
    );
    id.connect(&ours.qp, &PARAMS.private_data(&[1; 180])).unwrap();

    let mut event = expect(&channel, Kind::ConnectRequest);
    assert_eq!(event.peer().unwrap().private_data, [1; 180]);
    let request = event.take_request().unwrap();
    let theirs = Queues::of(&request);
    request.accept(&theirs.qp, &PARAMS.private_data(&[2; 136])).unwrap();

    let answer = expect(&id.channel(), Kind::Established);
    assert_eq!(answer.peer().unwrap().private_data, [2; 136]);
    assert_datagram_arrives(&ours, answer.destination().unwrap(), &theirs);
    [&channel, &id.channel()].into_iter().for_each(assert_quiet);
}

#[test]
fn a_lookup_that_is_refused_or_finds_no_service_is_unreachable() {
    let channel = new_channel();
    let listener = listening(&channel, PortSpace::Datagram, 4);
    let address = listener.local_address().unwrap();
    let refusal = |refuse: &mut dyn FnMut()| {
        let id = resolved(&new_channel(), PortSpace::Datagram, address);
        id.connect(QpName::number(0), &PARAMS).unwrap();
        refuse();
        let error = expect(&id.channel(), Kind::Unreachable).error().unwrap().clone();
        (error.rejection().unwrap().reason(), error.to_string())
    };
    let refused = format!("cannot look up {address}: the service refused the lookup");
    assert_eq!(refusal(&mut || next_request(&channel).reject(b"no").unwrap()), (2, refused));
    drop(listener);
    assert_eq!(refusal(&mut || {}).0, 1);
}

#[test]
fn endpoints_look_up_and_answer_with_no_channel() {
    let provider = Provider::open().unwrap();
    let [service, client] = [0, 1].map(|_| provider.create_datagram_endpoint().unwrap());
    service.bind(loopback()).unwrap();
    let listener = service.listen(&ListenOptions::new()).unwrap();
    client.resolve(listener.local_address()).unwrap();
    let lookup = client.start_lookup(b"who").unwrap();
    let server = Side::new(listener.next_request(WAIT).unwrap());
    server.endpoint.answer(&server.qp, b"me").unwrap();
    let found = lookup.wait(WAIT).unwrap();
    assert_eq!((found.qp_number, found.qkey), (server.qp.number(), DATAGRAM_QKEY));
    assert!(client.peer().unwrap().private_data.starts_with(b"me\0"));
}

#[test]
fn a_member_receives_from_its_group_and_leaving_withdraws_an_unread_join() {
    let [high, low] = (std::process::id() as u16).to_be_bytes();
    let (group, channel) = (IpAddr::from([239, 77, high, low]), new_channel());
    let [sender, member] = [0, 1].map(|_| channel.create_id(PortSpace::Datagram, 0).unwrap());
    assert_eq!(kind_of(member.join_multicast(group, None, 0)), ErrorKind::InvalidState);
    member.bind(loopback()).unwrap();
    sender.resolve_address(Some(loopback()), (group, 0).into()).unwrap();
    expect(&channel, Kind::AddressResolved);
    let (from, to) = (Queues::of(&sender), Queues::of(&member));

    member.join_multicast(group, None, 1).unwrap();
    assert_eq!(kind_of(member.join_multicast(group, None, 1)), ErrorKind::AddressInUse);
    member.leave_multicast(group).unwrap();
    assert_eq!(kind_of(member.leave_multicast(group)), ErrorKind::NotFound);
    assert_eq!(kind_of(member.join_multicast(loopback().ip(), None, 1)), ErrorKind::InvalidInput);
    assert_quiet(&channel);

    member.join_multicast(group, Some(&to.qp), 2).unwrap();
    sender.join_multicast(group, None, 3).unwrap();
    let joined = [0, 1].map(|_| expect(&channel, Kind::MulticastJoined));
    assert_eq!(joined.each_ref().map(|event| event.join_context()), [Some(2), Some(3)]);
    assert_datagram_arrives(&from, joined[1].destination().unwrap(), &to);
    drop(member);
    assert!(to.qp.detach_multicast(group).is_err(), "dropping the id has left the group");
}
