//! Posts and polls for callgrind to count, as `tests/bench/post-cost.c` does from C.
//!
//! Usage: `post-cost send|inline|receive ROUNDS`. Callgrind's counting is toggled at the start and the end
//! of each function `toggle_*`, so it takes in a loop but not the loop's waits.

use std::hint::black_box;

use winverbs::{
    Access, Buffer, Completion, Memory, NotifyOn, Pending, ReceiveWork, RemoteMemory, SendWork,
};
use winverbs_scenarios::{Pair, WAIT};

struct Rig {
    pair: Pair,
    completion: Option<Pending<()>>,
}

/// Returns once the next poll will find the completion.
#[unsafe(no_mangle)]
#[inline(never)]
fn toggle_wait(rig: &mut Rig, peers_part: fn(&Pair)) {
    peers_part(&rig.pair);
    rig.completion.take().unwrap().wait(WAIT).unwrap();
    rig.completion = rig.pair.client.cq.start_notify(NotifyOn::Completion).ok();
}

#[inline(always)]
fn poll<'a>(rig: &Rig, room: &'a mut [Completion; 1]) -> &'a mut Completion {
    assert!(rig.pair.client.cq.poll(room).unwrap() == 1);
    room[0].result().unwrap();
    &mut room[0]
}

#[unsafe(no_mangle)]
#[inline(never)]
fn toggle_sends(rig: &mut Rig, rounds: u32, room: &mut [Completion; 1], mut buffer: Buffer) {
    for _ in 0..rounds {
        rig.pair.client.qp.post_send(SendWork::send(buffer)).unwrap();
        toggle_wait(rig, |Pair { server, .. }| {
            server.post_receive(8);
            server.next();
        });
        buffer = poll(rig, room).take_buffer().unwrap();
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn toggle_receives(rig: &mut Rig, rounds: u32, room: &mut [Completion; 1], mut buffer: Buffer) {
    for _ in 0..rounds {
        rig.pair.client.qp.post_receive(ReceiveWork::new(buffer)).unwrap();
        toggle_wait(rig, |Pair { server, .. }| {
            server.post_inline(&[0; 8]);
            server.next();
        });
        buffer = poll(rig, room).take_buffer().unwrap();
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn toggle_inline(
    rig: &mut Rig,
    rounds: u32,
    room: &mut [Completion; 1],
    data: &[u8; 8],
    to: RemoteMemory,
) {
    for _ in 0..rounds {
        rig.pair.client.qp.post_send(SendWork::write(Memory::inline(data), to)).unwrap();
        toggle_wait(rig, |_| {});
        poll(rig, room);
    }
}

fn main() {
    let (arguments, pair) = (Vec::from_iter(std::env::args()), Pair::new());
    let region = pair.server.pd.create_region(8, Access::REMOTE_WRITE).unwrap();
    let (buffer, room) = (pair.client.pd.create_buffer(8).unwrap(), &mut Default::default());
    let rig = &mut Rig { completion: pair.client.cq.start_notify(NotifyOn::Completion).ok(), pair };
    let rounds = arguments[2].parse().unwrap();
    match arguments[1].as_str() {
        "send" => toggle_sends(rig, rounds, room, buffer),
        "receive" => toggle_receives(rig, rounds, room, buffer),
        _ => toggle_inline(rig, rounds, room, black_box(&[0; 8]), region.remote()),
    }
}
