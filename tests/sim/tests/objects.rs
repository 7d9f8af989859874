//! Ioctls, handles, events and closing.

use std::sync::atomic::Ordering::SeqCst;

use winverbs_abi::ring::{Arm, SendOpcode, WorkStatus};
use winverbs_abi::{
    CqCreate, CqNotify, Destroy, DeviceList, DeviceNotify, GidList, Handle, Hello, Ioctl,
    MrRegister, PdCreate, PinPages, PkeyList, PkeySet, PortEvents, PortQuery, QpState, RingPlace,
    Status, VERSION, control_code, pends,
};
use winverbs_sim::{Client, Pair, Side, Terms, World};
use zerocopy::IntoBytes;

fn side() -> Side {
    Side::on(&World::new(1).add_node())
}

#[test]
fn nothing_works_before_a_hello_with_a_known_version() {
    let client = Client::silent(&World::new(1).add_node(), false);
    let hello =
        |version| client.call(Hello { version, ..Hello::default() }).map(|reply| reply.version);
    assert_eq!([hello(VERSION - 1), hello(VERSION + 1)], [Err(Status::REVISION_MISMATCH); 2]);
    assert_eq!(client.list(DeviceList::default()), Err(Status::REVISION_MISMATCH));
    assert_eq!(hello(VERSION), Ok(VERSION));
    let set =
        PkeySet { device: client.open_device(), port: 1, index: 1, pkey: 1, ..<_>::default() };
    assert_eq!(client.call(set), Err(Status::ACCESS_DENIED));
}

#[test]
fn sizes_and_reserved_fields_are_checked_and_a_short_listing_gives_the_full_count() {
    let side = side();
    let query = PortQuery { device: side.device, port: 1, ..<_>::default() };
    let call =
        |input: &[u8], room| side.client.call_bytes(PortQuery::CODE, input, &mut vec![0; room]);
    let mut reserved = query.as_bytes().to_vec();
    reserved[15] = 1;
    assert_eq!(call(query.as_bytes(), 99), Ok(32));
    assert_eq!(call(query.as_bytes(), 31), Err(Status::BUFFER_TOO_SMALL));
    assert_eq!(call(&query.as_bytes()[1..], 32), Err(Status::INFO_LENGTH_MISMATCH));
    assert_eq!(call(&reserved, 32), Err(Status::INVALID_PARAMETER));
    assert_eq!(side.client.call(PortQuery { port: 0, ..query }), Err(Status::INVALID_PARAMETER_1));

    let mut output = [0; 11];
    let length = side.client.call_bytes(PkeyList::CODE, query.as_bytes(), &mut output);
    assert_eq!((length, output), (Ok(10), [128, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 0]));
}

#[test]
fn handles_are_private_typed_and_never_reused_and_parents_outlive_children() {
    let side = side();
    let destroy = |object| side.client.call(Destroy { object }).map(drop);
    assert_eq!([side.device, side.pd, side.cq].map(destroy), [Err(Status::ACCESS_DENIED); 3]);
    assert_eq!(side.client.call(PdCreate { device: side.cq }), Err(Status::NO_SUCH_DEVICE));
    assert_eq!(
        Client::new(&side.client.node).call(Destroy { object: side.qp }),
        Err(Status::NOT_FOUND)
    );
    assert_eq!([side.qp, side.region.handle, side.pd].map(destroy), [Ok(()); 3]);
    let newer = side.client.create(PdCreate { device: side.device });
    assert_eq!([side.pd, Handle::NONE].map(destroy), [Err(Status::NOT_FOUND); 2]);
    assert_eq!(destroy(newer), Ok(()));
}

#[test]
fn regions_and_rings_must_lie_within_their_pin() {
    let side = side();
    let pages = side.client.pin(4096);
    let region = |offset, length| {
        side.client
            .call(MrRegister { pd: side.pd, pin: pages.id, offset, length, ..<_>::default() })
            .err()
    };
    assert_eq!(
        [region(0, 4096), region(1, 4096), region(u64::MAX, 2)],
        [None, Some(Status::INVALID_PARAMETER), Some(Status::INVALID_PARAMETER)]
    );
    let cq = |offset, entries, entry_bytes| {
        side.client
            .call(CqCreate {
                device: side.device,
                ring: RingPlace { pin: pages.id, offset, entries, entry_bytes },
            })
            .err()
    };
    assert_eq!([cq(64, 32, 64), cq(0, 1 << 21, 64)], [None, Some(Status::QUEUE_DEPTH_LIMIT)]);
    assert_eq!(
        [
            cq(0, 64, 64),
            cq(4, 2, 64),
            cq(0, 3, 64),
            cq(0, 0, 64),
            cq(0, 2, 32),
            cq(u64::MAX - 63, 2, 64)
        ],
        [Some(Status::INVALID_PARAMETER); 6]
    );
    pages.pin.cancel();
    assert_eq!(region(0, 1), Some(Status::NOT_FOUND));
}

#[test]
fn a_completion_event_needs_an_armed_ring_and_spares_those_who_wait_for_errors() {
    let Pair { world, client, server } = &Pair::connected(Terms::default());
    let waiters = [0, 0, 1].map(|errors_only| {
        client.client.start(CqNotify { cq: client.cq, errors_only, ..<_>::default() })
    });
    let complete_work = || {
        client.post_send(server.target(SendOpcode::Write, 0), &[]);
        world.settle();
        waiters.each_ref().map(|waiter| waiter.status())
    };
    assert_eq!(complete_work(), [Status::PENDING; 3]);
    client.completion_ring().signal.store(Arm::ANY.bits(), SeqCst);
    assert_eq!(complete_work(), [Status::SUCCESS, Status::SUCCESS, Status::PENDING]);
    assert_eq!(client.completion_ring().signal.load(SeqCst), 0);
}

#[test]
fn each_subscriber_sees_every_port_event_and_addresses_keep_their_indexes() {
    let side = side();
    let (node, device) = (&side.client.node, side.device);
    let notify = |seen| side.client.start(DeviceNotify { device, seen, port: 1, ..<_>::default() });
    let start = notify(0).output().generation;
    let prompt = notify(start);
    assert_eq!(prompt.status(), Status::PENDING);
    node.set_interface(9000, &[node.ipv6]);
    side.client.call(PkeySet { device, port: 1, index: 127, pkey: 1, ..<_>::default() }).unwrap();
    let events = |bits| PortEvents::from_bits(bits).unwrap();
    assert_eq!(events(prompt.output().events), PortEvents::ADDRESS);
    assert_eq!(events(notify(prompt.output().generation).output().events), PortEvents::PARTITION);
    assert_eq!(events(notify(start).output().events), PortEvents::ADDRESS | PortEvents::PARTITION);
    let gids = side.client.list(GidList { device, port: 1, ..<_>::default() }).unwrap();
    assert_eq!(gids, [winverbs_abi::Gid::EMPTY, node.ipv6.into()]);
}

#[test]
fn removing_the_interface_wakes_every_waiter_and_leaves_objects_that_can_be_destroyed() {
    let pair = Pair::unconnected(1);
    let (_, passive) = pair.establish();
    let (side, client) = (&pair.server, &pair.server.client);
    let seen = client
        .call(PortQuery { device: side.device, port: 1, ..<_>::default() })
        .unwrap()
        .generation;
    let event = client.start(DeviceNotify { device: side.device, seen, port: 1, ..<_>::default() });
    let (listener, outgoing) =
        (side.listen(client.node.ipv4, 1, 1), side.resolve([10, 0, 0, 9].into(), 1));
    let second = Side::new(client);
    let connect = winverbs_sim::Link { side: &second, ..outgoing }.connect();
    let (completion, ended, request) = (
        client.start(CqNotify { cq: side.cq, ..<_>::default() }),
        passive.notify_disconnect(),
        listener.get_request(side.spare()),
    );
    side.post_receive(&[]);
    pair.world.run_for(std::time::Duration::from_millis(1));

    client.node.remove_interface();
    assert_eq!(event.output().events, PortEvents::ERROR.bits());
    assert_eq!(
        [completion.status(), ended.status(), request.status(), connect.status()],
        [Status::DEVICE_REMOVED; 4]
    );
    assert_eq!((side.drain(), side.state()), (vec![(0, WorkStatus::Flushed)], QpState::Error));
    assert_eq!(client.call(PdCreate { device: side.device }), Err(Status::DEVICE_REMOVED));
    assert_eq!(outgoing.connect().wait(), Status::DEVICE_REMOVED);
    for object in [
        passive.endpoint,
        listener.endpoint,
        side.qp,
        side.region.handle,
        side.pd,
        side.cq,
        side.device,
    ] {
        client.call(Destroy { object }).unwrap();
    }
    pair.world.settle();
}

#[test]
fn closing_cancels_everything_tells_the_peer_and_refuses_what_comes_later() {
    let pair = Pair::unconnected(1);
    let (active, passive) = pair.establish();
    let (side, client) = (&pair.server, &pair.server.client);
    let (completion, ended) =
        (client.start(CqNotify { cq: side.cq, ..<_>::default() }), passive.notify_disconnect());
    client.close();
    assert_eq!(
        [completion.status(), ended.status(), side.memory.pin.status(), side.rings.pin.status()],
        [Status::CANCELLED; 4]
    );
    assert_eq!(active.notify_disconnect().wait(), Status::SUCCESS);
    assert_eq!(client.pin(64).pin.status(), Status::FILE_CLOSED);
    assert_eq!(client.call(winverbs_abi::EndpointCreate::default()), Err(Status::FILE_CLOSED));
    Side::on(&client.node).listen(client.node.ipv4, Pair::PORT, 1);
}

#[test]
fn random_ioctls_never_panic_and_closing_ends_them_all() {
    let mut successes = 0;
    for seed in 0..40 {
        let (pair, mut random) = (Pair::unconnected(seed), fastrand::Rng::with_seed(seed));
        let ((listener, active), side) = (pair.endpoints(), &pair.client);
        let words = [
            side.device.0,
            side.pd.0,
            side.cq.0,
            side.qp.0,
            side.region.handle.0,
            active.endpoint.0,
            listener.endpoint.0,
            1,
            2,
            u64::MAX,
        ];
        let mut pended = Vec::new();
        for _ in 0..3000 {
            let code = control_code(random.u32(3..0x5C));
            let mut word = || if random.bool() { 0 } else { words[random.usize(..words.len())] };
            let input: Vec<u64> = (0..32).map(|index| if index < 4 { word() } else { 0 }).collect();
            let input =
                &input.as_bytes()[..[8, 16, 24, 32, 40, 48, 80, 104, 208, 240][random.usize(..10)]];
            if !pends(code) {
                successes +=
                    usize::from(side.client.call_bytes(code, input, &mut [0; 400]).is_ok());
            } else if code != PinPages::CODE {
                // SAFETY: only a pin locks pages.
                pended.push(unsafe { side.client.start_bytes::<()>(code, input, 16) });
            }
            pair.world.run_for(std::time::Duration::from_micros(50));
        }
        side.client.close();
        assert!(pended.iter().all(|call| call.status() != Status::PENDING), "seed {seed}");
    }
    assert!(successes > 200, "only {successes} calls were well-formed");
}
