//! Compare-and-swap and fetch-and-add.

use std::time::Duration;

use winverbs_abi::ring::SendOpcode::{self, CompareSwap, FetchAdd, Read, Write};
use winverbs_abi::ring::{SendEntry, WorkStatus};
use winverbs_abi::{Access, MrRegister};
use winverbs_roce::wire::{Atomic, Headers};
use winverbs_sim::{Fate, Pair, Side, Terms};

fn atomic(server: &Side, opcode: SendOpcode, compare: u64, swap_or_add: u64) -> SendEntry {
    SendEntry { compare, swap_or_add, ..server.target(opcode, 0) }
}

fn word(side: &Side, offset: usize) -> u64 {
    u64::from_ne_bytes(side.read(offset, 8).try_into().unwrap())
}

#[test]
fn our_packets_match_linuxs_field_by_field() {
    let captured = crate::linuxs("atomics");
    let linux: Vec<Headers> = captured.iter().map(|one| one.check().unwrap().headers).collect();

    let mut terms = Terms::default();
    (terms.0.send_psn, terms.0.receive_psn) = (linux[0].psn.value(), linux[0].psn.value());
    let Pair { world, client, server } = &Pair::connected(terms);
    let first = 0x0102_0304_0506_0708;
    for (opcode, compare, operand) in
        [(FetchAdd, 0, first), (CompareSwap, first, 42), (CompareSwap, 7, 9)]
    {
        client.post_send(atomic(server, opcode, compare, operand), &[client.segment(0, 8)]);
        client.next();
    }
    // Queue pair numbers, addresses and keys are each stack's own.
    let comparable = |headers: Headers| Headers {
        destination_qp: 0,
        atomic: Atomic { address: 0, key: 0, ..headers.atomic },
        ..headers
    };
    let ours: Vec<_> = world.take_log().iter().map(|one| comparable(one.headers())).collect();
    assert_eq!(ours, linux.into_iter().map(comparable).collect::<Vec<_>>());
}

#[test]
fn each_atomic_is_done_once_and_returns_its_own_result_under_every_fault() {
    const COUNT: usize = 60;
    for seed in 0..100 {
        let (mut random, mut terms) = (fastrand::Rng::with_seed(seed), Terms::default());
        terms.0.initiator_depth = [1, 2, 16][random.usize(..3)];
        terms.0.responder_resources = terms.0.initiator_depth;
        let Pair { world, client, server } = &Pair::connected(terms);
        let mut faults = random.fork();
        world.set_rule(move |_| match faults.u8(..100) {
            0..10 => Fate::Drop,
            10..20 => Fate::Duplicate,
            20..25 => Fate::Delay(Duration::from_micros(faults.u64(..20_000))),
            _ => Fate::Deliver,
        });
        for index in 0..COUNT {
            let (held, opcode) = (index as u64, [FetchAdd, CompareSwap][random.usize(..2)]);
            let operand = if opcode == FetchAdd { 1 } else { held + 1 };
            client
                .post_send(atomic(server, opcode, held, operand), &[client.segment(index * 8, 8)]);
            let other = server.target([Read, Write][random.usize(..2)], 4096);
            client.post_send(other, &[client.segment(4096, random.usize(..3000))]);
        }
        world.settle();
        let all_succeed: Vec<_> =
            (0..2 * COUNT as u64).map(|id| (id, WorkStatus::Success)).collect();
        assert_eq!((client.drain(), word(server, 0)), (all_succeed, COUNT as u64), "seed {seed}");
        assert!((0..COUNT).all(|index| word(client, index * 8) == index as u64), "seed {seed}");
    }
}

#[test]
fn a_misaligned_forbidden_or_wrongly_sized_atomic_fails_and_changes_nothing() {
    let (all, no_atomics) = (Access::all(), Access::all() - Access::REMOTE_ATOMIC);
    let cases = [
        (all, all, 0, 4, 8, WorkStatus::RemoteInvalidRequest),
        (no_atomics, all, 0, 0, 8, WorkStatus::RemoteInvalidRequest),
        (all, no_atomics, 0, 0, 8, WorkStatus::RemoteAccess),
        (all, all, 0, 16, 8, WorkStatus::RemoteAccess),
        // The address is aligned, but the memory behind it is not.
        (all, all, 4, 0, 8, WorkStatus::RemoteAccess),
        (all, all, 0, 0, 4, WorkStatus::LocalLength),
    ];
    for (qp_access, region_access, offset, remote_address, local_length, expected) in cases {
        let mut terms = Terms::default();
        terms.0.access = qp_access.bits();
        let Pair { client, server, .. } = &Pair::connected(terms);
        let (pd, pin, access) = (server.pd, server.memory.id, region_access.bits());
        let region = server.client.call(MrRegister {
            pd,
            pin,
            offset,
            length: 20,
            access,
            ..<_>::default()
        });
        let work = SendEntry {
            remote_address,
            remote_key: region.unwrap().remote_key,
            ..atomic(server, FetchAdd, 0, u64::MAX)
        };
        client.post_send(work, &[client.segment(0, local_length)]);
        assert_eq!((client.next_status(), server.read(0, 32)), (expected, vec![0; 32]));
    }
}
