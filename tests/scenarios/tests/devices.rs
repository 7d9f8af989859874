//! What only the system host does. `tests/run system` runs these in a guest, whose network they change.

#![cfg(target_os = "linux")]

use std::net::IpAddr;
use std::process::Command;

use winverbs::{
    Access, Completion, ErrorKind, Fabric, HostKind, Memory, NotifyOn, PortEvents, Provider,
    QpConfig, RemoteMemory, SendWork, rds,
};
use winverbs_scenarios::{PARAMS, Pair, Side, WAIT, kind_of, loopback};

fn run(command: &str) {
    assert!(Command::new("sh").args(["-ec", command]).status().unwrap().success(), "{command}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn it_is_chosen_because_a_device_is_active() {
    let provider = Provider::open().unwrap();
    assert_eq!((provider.host(), provider.host_reason()), (HostKind::System, "rxe0 is active"));
    let port = provider.devices().unwrap()[0].query_port(1).unwrap();
    assert_eq!((port.is_active, port.fabric, port.lid), (true, Fabric::Roce, 0));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn what_a_device_lacks_is_unsupported_and_names_both() {
    let provider = Provider::open().unwrap();
    let client = Side::new(provider.resolve(([127, 0, 0, 1], 9).into()).unwrap());
    let refusals = [
        (provider.counters().map(drop), "counters"),
        (client.pd.device().set_pkey(1, 0, 1), "partition table"),
        (rds::Socket::bind(&provider, loopback()).map(drop), "RDS"),
        (client.endpoint.connect(&client.qp, &PARAMS.max_mtu(256), WAIT).map(drop), "smaller MTU"),
    ];
    for (refusal, feature) in refusals {
        let error = refusal.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(["rxe0", feature].iter().all(|word| error.to_string().contains(word)), "{error}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_depth_is_rounded_up_only_as_far_as_the_device_goes() {
    let provider = Provider::open().unwrap();
    let (device, most) = (provider.devices().unwrap().remove(0), provider.limits().cq_depth);
    assert!(!most.is_power_of_two());
    assert_eq!(device.create_cq(most - 1).unwrap().depth(), most);
    assert_eq!(kind_of(device.create_cq(most + 1)), ErrorKind::LimitExceeded);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn an_overrun_ends_the_waits_and_follows_the_completions_that_fitted() {
    let Pair { client, .. } = &Pair::with(2, |config| config);
    let failure = client.cq.start_notify(NotifyOn::Failure).unwrap();
    let write = |_| SendWork::write(Memory::default(), RemoteMemory::default());
    client.qp.post_sends((0..8).map(write)).unwrap();
    assert_eq!(kind_of(failure.wait(WAIT)), ErrorKind::Overrun);
    let mut room = <[Completion; 8]>::default();
    let polls: Vec<_> = std::iter::repeat_with(|| client.cq.poll(&mut room)).take(8).collect();
    assert!(*polls[0].as_ref().unwrap() >= 2);
    assert_eq!(kind_of(polls[7].clone()), ErrorKind::Overrun);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn work_that_the_provider_refuses_comes_back_with_its_buffer_and_takes_no_place() {
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(16, Access::REMOTE_ATOMIC).unwrap();
    let add = |offset| {
        let old = client.pd.buffer_from(b"8 bytes.").unwrap();
        SendWork::fetch_add(old, region.remote().offset(offset), 1).id(offset as u64)
    };
    // Soft-RoCE's provider checks the alignment of the word.
    for refused in [client.qp.post_send(add(1)), client.qp.post_sends([add(8), add(1), add(8)])] {
        let refused = refused.unwrap_err();
        assert_eq!((refused.error().kind(), refused.is_posted()), (ErrorKind::InvalidInput, false));
        assert_eq!(*refused.into_work().into_memory().into_buffers()[0], *b"8 bytes.");
    }
    assert_eq!(client.qp.send_room(), client.qp.send_depth() - 1);
    client.qp.post_send(add(0)).unwrap();
    assert_eq!([client.next().id(), client.next().id()], [8, 0]);
}

#[test]
#[ignore = "needs Soft-RoCE, and changes the network"]
fn an_address_that_goes_leaves_a_hole_and_those_after_it_work() {
    let provider = Provider::open().unwrap();
    let device = provider.devices().unwrap().remove(0);
    let watcher = device.watch_port(1).unwrap();
    let [first, second]: [IpAddr; 2] = [[198, 51, 100, 1].into(), [203, 0, 113, 1].into()];
    let change = |verb, address| {
        run(&format!("ip address {verb} {address}/32 dev eth0"));
        while device.find_gid(1, address).is_ok() != (verb == "add") {
            assert!(watcher.next_events(WAIT).unwrap().contains(PortEvents::ADDRESS));
        }
    };
    [first, second].into_iter().for_each(|address| change("add", address));
    let hole = device.find_gid(1, first).unwrap();
    change("delete", first);
    assert_eq!(
        (device.query_gid(1, hole).unwrap(), device.find_gid(1, second).unwrap()),
        (None, hole + 1)
    );

    let listener = provider.listen((second, 0).into()).unwrap();
    let pair =
        Pair::through(&listener, provider.resolve(listener.local_address()).unwrap(), Side::new);
    pair.assert_works();
    assert_eq!(pair.client.qp.query().unwrap().gid_index, hole + 1);
    drop((pair, listener));
    change("delete", second);
}

#[test]
#[ignore = "needs Soft-RoCE, and changes the network"]
fn a_second_device_is_found_when_it_comes_and_keeps_its_objects_apart() {
    let provider = Provider::open().unwrap();
    let address = ([192, 0, 2, 1], 0).into();
    run("/run/modprobe dummy numdummies=0; ip link add second type dummy
        ip address add 192.0.2.1/24 dev second; ip link set second up");
    let refusal = provider.listen(address).unwrap_err().to_string();
    assert!(refusal.contains("the interface of 192.0.2.1 has no RDMA device"), "{refusal}");
    assert_eq!(kind_of(provider.resolve(([192, 0, 2, 2], 9).into())), ErrorKind::Unreachable);

    run("rdma link add rxe1 type rxe netdev second");
    let listener = provider.listen(address).unwrap();
    let pair =
        Pair::through(&listener, provider.resolve(listener.local_address()).unwrap(), Side::new);
    pair.assert_works();
    assert_eq!(pair.client.pd.device().name(), "rxe1");
    let other = provider.devices().unwrap().into_iter().find(|it| it.name() == "rxe0").unwrap();
    let foreign = pair.client.pd.create_qp(&QpConfig::new(&other.create_cq(1).unwrap()));
    assert!(foreign.unwrap_err().to_string().contains("different devices"));

    // The device cannot be deleted before this process ends, as librdmacm keeps it open.
    run("ip link set second down");
}
