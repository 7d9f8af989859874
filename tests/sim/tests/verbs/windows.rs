//! Memory windows and invalidation.

use winverbs_abi::WindowKind::{self, One, Two};
use winverbs_abi::ring::SendOpcode::{
    BindWindow, LocalInvalidate, Read, Send, SendInvalidate, Write,
};
use winverbs_abi::ring::{CompletionFlags, Segment, SendEntry, SendFlags, WorkStatus, ZERO_BASED};
use winverbs_abi::{
    Access, Destroy, MrQuery, MrRegister, MwCreate, MwCreated, MwQuery, QpKind, QpState,
};
use winverbs_sim::{Fate, Pair, Side, Terms};

fn create(side: &Side, kind: WindowKind) -> MwCreated {
    side.client.call(MwCreate { pd: side.pd, kind: kind as u8, ..<_>::default() }).unwrap()
}

/// Lets the peer write 100 bytes at 1000.
fn bind(side: &Side, key: u32) -> SendEntry {
    SendEntry {
        remote_key: key,
        immediate: Access::REMOTE_WRITE.bits(),
        compare: 100,
        swap_or_add: side.region.local_key.into(),
        ..side.target(BindWindow, 1000)
    }
}

fn run(side: &Side, work: SendEntry, length: usize) -> WorkStatus {
    side.post_send(work, &[side.segment(0, length)]);
    side.next_status()
}

fn write(pair: &Pair, key: u32, address: usize, length: usize) -> WorkStatus {
    run(&pair.client, SendEntry { remote_key: key, ..pair.server.target(Write, address) }, length)
}

fn bound(kind: WindowKind) -> (Pair, MwCreated, u32) {
    let pair = Pair::connected(Terms::default());
    let window = create(&pair.server, kind);
    assert_eq!(run(&pair.server, bind(&pair.server, window.key ^ 1), 0), WorkStatus::Success);
    pair.client.write(0, &[7; 200]);
    (pair, window, window.key ^ 1)
}

#[test]
fn a_window_gives_its_range_and_rights_and_no_more() {
    for kind in [One, Two] {
        let (pair, _, key) = bound(kind);
        assert_eq!(write(&pair, key, 1000, 100), WorkStatus::Success);
        assert_eq!(pair.server.read(999, 102), [&[0][..], &[7; 100], &[0]].concat());
        let local = Segment { address: 1000, length: 1, key };
        pair.server.post_send(pair.client.target(Write, 0), &[local]);
        assert_eq!(pair.server.next_status(), WorkStatus::LocalProtection);

        for (opcode, stale, address, length) in
            [(Write, 0, 999, 1), (Write, 0, 1000, 101), (Write, 1, 1000, 1), (Read, 0, 1000, 1)]
        {
            let (Pair { client, server, .. }, _, key) = &bound(kind);
            let work = SendEntry { remote_key: key ^ stale, ..server.target(opcode, address) };
            assert_eq!(run(client, work, length), WorkStatus::RemoteAccess);
            assert_eq!(server.read(900, 300), [0; 300]);
        }
    }
}

#[test]
fn each_way_of_ending_a_window_ends_the_access_that_the_queue_pair_remembers() {
    type Ending = fn(&Pair, MwCreated, u32);
    fn destroy(side: &Side, object: winverbs_abi::Handle) {
        side.client.call(Destroy { object }).unwrap();
    }
    fn succeed(side: &Side, work: SendEntry) {
        assert_eq!(run(side, work, 0), WorkStatus::Success);
    }
    let endings: [(WindowKind, Ending); 6] = [
        (One, |pair, _, key| succeed(&pair.server, bind(&pair.server, key ^ 2))),
        (One, |pair, _, key| {
            succeed(&pair.server, SendEntry { compare: 0, ..bind(&pair.server, key) });
        }),
        (One, |pair, window, _| destroy(&pair.server, window.handle)),
        (Two, |pair, _, _| destroy(&pair.server, pair.server.region.handle)),
        (Two, |Pair { server, .. }, _, immediate| {
            succeed(server, SendEntry { immediate, ..server.target(LocalInvalidate, 0) });
        }),
        (Two, |Pair { client, server, .. }, _, immediate| {
            server.post_receive(&[]);
            succeed(client, SendEntry { immediate, ..server.target(SendInvalidate, 0) });
            let done = server.next();
            assert_eq!(
                (done.flags, done.immediate),
                (CompletionFlags::INVALIDATED.bits(), immediate)
            );
        }),
    ];
    for (kind, end) in endings {
        let (pair, window, key) = bound(kind);
        assert_eq!(write(&pair, key, 1000, 1), WorkStatus::Success);
        end(&pair, window, key);
        assert_eq!(write(&pair, key, 1001, 1), WorkStatus::RemoteAccess);
        assert_eq!(pair.server.read(1000, 2), [7, 0]);
    }
}

#[test]
fn a_bind_that_breaks_a_rule_fails_and_leaves_the_window_unbound() {
    type Change = fn(&Side, &mut SendEntry);
    fn region_with(side: &Side, access: Access) -> u64 {
        let (pd, pin, access) = (side.pd, side.memory.id, access.bits());
        let register = MrRegister { pd, pin, length: 2000, access, ..<_>::default() };
        side.client.call(register).unwrap().local_key.into()
    }
    let cases: [(WindowKind, Change); 8] = [
        (One, |_, work| work.immediate |= ZERO_BASED),
        (Two, |_, work| work.compare = 0),
        (One, |_, work| work.compare = Side::MEMORY_BYTES as u64 - 999),
        (Two, |_, work| work.compare = u64::MAX),
        (One, |side, work| work.swap_or_add = region_with(side, Access::LOCAL_WRITE)),
        (Two, |side, work| work.swap_or_add = region_with(side, Access::WINDOW_BIND)),
        (One, |_, work| work.swap_or_add ^= 1),
        (Two, |side, work| work.remote_key = side.region.remote_key),
    ];
    for (kind, change) in cases {
        let Pair { server, .. } = &Pair::connected(Terms::default());
        let window = create(server, kind);
        let mut work = bind(server, window.key);
        change(server, &mut work);
        assert_eq!(
            (run(server, work, 0), server.state()),
            (WorkStatus::WindowBind, QpState::Error)
        );
        assert_eq!(server.client.call(MwQuery { window: window.handle }).unwrap().length, 0);
    }
    let (Pair { server, .. }, _, key) = &bound(Two);
    assert_eq!(run(server, bind(server, key ^ 2), 0), WorkStatus::WindowBind);
    let Pair { server, .. } = &Pair::connected(Terms::default());
    let other_domain = create(&Side::new(&server.client), One);
    assert_eq!(run(server, bind(server, other_domain.key), 0), WorkStatus::WindowBind);
}

#[test]
fn only_a_bound_window_of_type_two_can_be_invalidated() {
    for is_region in [false, true] {
        let (Pair { client, server, .. }, _, key) = &bound(One);
        let immediate = if is_region { server.region.remote_key } else { *key };
        server.post_receive(&[]);
        let work = SendEntry { immediate, ..server.target(SendInvalidate, 0) };
        assert_eq!(run(client, work, 0), WorkStatus::RemoteInvalidRequest);
        assert_eq!(server.next_status(), WorkStatus::RemoteInvalidRequest);
    }
    let (Pair { server, .. }, _, key) = &bound(One);
    let work = SendEntry { immediate: *key, ..server.target(LocalInvalidate, 0) };
    assert_eq!(run(server, work, 0), WorkStatus::LocalOperation);
}

#[test]
fn an_unreliable_connection_binds_a_window_from_zero() {
    let pair = Pair::of_kind(QpKind::Unreliable, Terms::default());
    let (server, key) = (&pair.server, create(&pair.server, Two).key);
    let mut work = bind(server, key);
    work.immediate |= ZERO_BASED;
    assert_eq!(run(server, work, 0), WorkStatus::Success);
    pair.client.write(0, &[7]);
    write(&pair, key, 99, 1);
    pair.world.settle();
    let windows =
        server.client.call(MrQuery { region: server.region.handle }).unwrap().bound_windows;
    assert_eq!((server.read(1099, 1), windows), (vec![7], 1));
}

#[test]
fn local_work_is_done_once_and_completes_in_order_under_loss() {
    for seed in 0..50 {
        let Pair { world, client, server } = &Pair::connected(Terms::default());
        let mut random = fastrand::Rng::with_seed(seed);
        let mut faults = random.fork();
        world.set_rule(move |_| if faults.u8(..100) < 15 { Fate::Drop } else { Fate::Deliver });
        // Doing either twice would fail.
        let (key, mut count) = (create(client, Two).key, 0);
        let invalidate = SendEntry { immediate: key, ..client.target(LocalInvalidate, 0) };
        for mut work in [bind(client, key), invalidate].into_iter().cycle().take(160) {
            if random.u8(..4) == 0 {
                work.flags |= SendFlags::FENCE.bits();
            }
            client.post_send(work, &[]);
            count += 1;
            if count < 250 && random.u8(..3) == 0 && seed != 0 {
                server.post_receive(&[server.segment(0, 3000)]);
                let other = server.target([Send, Read][random.usize(..2)], 0);
                client.post_send(other, &[client.segment(0, random.usize(..3000))]);
                count += 1;
            }
        }
        world.settle();
        let all_succeed: Vec<_> = (0..count).map(|id| (id, WorkStatus::Success)).collect();
        assert_eq!(client.drain(), all_succeed, "seed {seed}");
    }
}
