//! One past each limit is refused at once and by name, and what exists keeps working.

use std::net::SocketAddr;
use std::sync::Arc;

use winverbs_abi::ring::SendOpcode::Write;
use winverbs_abi::ring::{Shape, WorkStatus};
use winverbs_abi::{
    CqCreate, CqNotify, Destroy, EndpointBind, EndpointListen, Hello, HelloReply, PdCreate,
    QpAttach, QpCreate, QpKind, RingPlace, Status, limits,
};
use winverbs_sim::{Client, Node, Plan, Side, Terms, World};

const MACHINE_BYTES: u64 = 64 << 20;

/// A queue pair that is connected to itself.
fn looped(node: &Node) -> Side {
    looped_as(node, 0)
}

fn looped_as(node: &Node, user: u8) -> Side {
    let client = Client::try_open_as(node, user, true).unwrap();
    client.call(Hello { version: winverbs_abi::VERSION, ..Hello::default() }).unwrap();
    let plan =
        Plan { kind: QpKind::Reliable, depth: 8, memory_bytes: 4096, shares_receives: false };
    let side = Side::build(&Arc::new(client), plan);
    side.connect_by_hand(&side, Terms::default());
    side
}

#[track_caller]
fn assert_works(side: &Side) {
    side.post_send(side.target(Write, 0), &[side.segment(8, 8)]);
    assert_eq!(side.next_status(), WorkStatus::Success);
}

fn hello(side: &Side) -> HelloReply {
    side.client.call(Hello { version: winverbs_abi::VERSION, ..Hello::default() }).unwrap()
}

/// What was made before the first refusal, and that.
fn exhaust<T>(mut make: impl FnMut() -> Result<T, Status>) -> (Vec<T>, Status) {
    let mut made = Vec::new();
    loop {
        match make() {
            Ok(one) => made.push(one),
            Err(status) => return (made, status),
        }
    }
}

fn pending<T>(call: T, status: Status) -> Result<T, Status> {
    if status == Status::PENDING { Ok(call) } else { Err(status) }
}

#[test]
fn locked_memory_is_limited_for_one_user_and_for_all() {
    let node = World::new(1).add_node_with_memory(MACHINE_BYTES);
    let sides = [1, 2, 3].map(|user| looped_as(&node, user));
    assert_eq!(hello(&sides[0]).max_locked_bytes, MACHINE_BYTES / 4);
    let lock_all = |side: &Side| {
        exhaust(|| {
            let pages = side.client.pin(1 << 20);
            let status = pages.pin.status();
            pending(pages, status)
        })
    };
    let [first, second, third] = sides.each_ref().map(lock_all);
    assert_eq!((first.0.len(), first.1), (15, Status::LOCKED_QUOTA));
    assert_eq!((second.0.len(), third.1), (15, Status::MACHINE_LOCKED_QUOTA));
    assert!(node.holdings().2 <= MACHINE_BYTES / 2);
    sides.iter().for_each(assert_works);
    drop((first, third));
    assert_eq!(lock_all(&sides[2]).0.len(), 15);
}

#[test]
fn the_drivers_memory_is_limited_however_it_is_asked_for() {
    let node = World::new(1).add_node_with_memory(MACHINE_BYTES);
    let side = looped(&node);
    assert_eq!(hello(&side).max_driver_bytes, MACHINE_BYTES / 32);
    let (client, before) = (&side.client, node.holdings());

    let (domains, status) = exhaust(|| client.call(PdCreate { device: side.device }));
    assert_eq!(status, Status::MEMORY_QUOTA);
    assert_works(&side);
    for pd in domains {
        client.call(Destroy { object: pd.handle }).unwrap();
    }

    let (waits, status) = exhaust(|| {
        let wait = client.start(CqNotify { cq: side.cq, errors_only: 1, ..<_>::default() });
        let status = wait.status();
        pending(wait, status)
    });
    assert_eq!(status, Status::MEMORY_QUOTA);
    assert_works(&side);
    waits.iter().for_each(|wait| wait.cancel());

    let handles = [0, 1, 2].map(|user| exhaust(|| Client::try_open_as(&node, user, false)));
    assert_eq!([handles[0].1, handles[2].1], [Status::MEMORY_QUOTA, Status::MACHINE_MEMORY_QUOTA]);
    assert!(handles[1].0.len() >= handles[0].0.len());
    assert_works(&side);
    drop(handles);
    assert_eq!(node.holdings(), before);

    let (listeners, status) = exhaust(|| {
        let (endpoint, address) = (side.spare().endpoint, SocketAddr::new(node.ipv4, 0).into());
        client.call(EndpointBind { endpoint, address })?;
        client.call(EndpointListen { endpoint, backlog: limits::BACKLOG, ..<_>::default() })
    });
    assert!(status == Status::MEMORY_QUOTA && listeners.len() < 4, "{} listen", listeners.len());
}

#[test]
fn objects_and_pending_requests_are_limited_where_memory_is_not() {
    let side = looped(&World::new(1).add_node());
    let (client, limits) = (&side.client, hello(&side));
    assert_eq!([limits.max_driver_bytes, limits.max_locked_bytes], [u64::MAX; 2]);
    let (domains, status) = exhaust(|| client.call(PdCreate { device: side.device }));
    assert_eq!((domains.len() + 5, status), (limits.max_objects as usize, Status::OBJECT_LIMIT));
    let (waits, status) = exhaust(|| {
        let status = client.start(CqNotify { cq: side.cq, ..<_>::default() }).status();
        pending((), status)
    });
    assert_eq!((waits.len() + 2, status), (limits.max_requests as usize, Status::REQUEST_LIMIT));
    assert_works(&side);
}

#[test]
fn the_shapes_of_queues_and_the_count_of_queue_pairs_are_limited() {
    let side = looped(&World::new(1).add_node());
    let (client, limits, pages) = (&side.client, hello(&side), side.client.pin(4096));
    let place = |Shape { entries, entry_bytes }| RingPlace {
        pin: pages.id,
        offset: 0,
        entries,
        entry_bytes,
    };
    let ring = place(Shape::completions(2 * limits.max_cq_depth));
    assert_eq!(client.call(CqCreate { device: side.device, ring }), Err(Status::QUEUE_DEPTH_LIMIT));

    let least = QpCreate {
        pd: side.pd,
        send_cq: side.cq,
        receive_cq: side.cq,
        send_ring: place(Shape::sends(1, 0, 0)),
        receive_ring: place(Shape::receives(1, 0)),
        kind: QpKind::Datagram as u8,
        ..QpCreate::default()
    };
    let send_ring = place(Shape::sends(2 * limits.max_queue_depth, 0, 0));
    let refusals = [
        (QpCreate { send_ring, ..least }, Status::QUEUE_DEPTH_LIMIT),
        (
            QpCreate { max_send_segments: limits.max_segments as u16 + 1, ..least },
            Status::SEGMENT_LIMIT,
        ),
        (QpCreate { max_inline_bytes: limits.max_inline_bytes + 1, ..least }, Status::INLINE_LIMIT),
    ];
    refusals.into_iter().for_each(|(create, status)| assert_eq!(client.call(create), Err(status)));
    let (qps, status) = exhaust(|| client.call(least));
    assert_eq!((qps.len() + 1, status), (limits.max_queue_pairs as usize, Status::OBJECT_LIMIT));

    let (mut qps, group) = (qps.iter(), std::net::IpAddr::from([239, 0, 0, 1]).into());
    let (members, status) =
        exhaust(|| client.call(QpAttach { qp: qps.next().unwrap().handle, group }));
    assert_eq!(
        (members.len(), status),
        (limits.max_group_members as usize, Status::MULTICAST_LIMIT)
    );
    assert_works(&side);
}

#[test]
fn a_program_that_ignores_its_queues_depth_gets_no_more_work_in_progress() {
    let side = looped(&World::new(1).add_node());
    for _ in 0..16 {
        side.post_send(side.target(Write, 0), &[]);
    }
    let names = side.client.node.world.take_names();
    assert_eq!(names.iter().filter(|name| **name == "write").count(), 8);
}
