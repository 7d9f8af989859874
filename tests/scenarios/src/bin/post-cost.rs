//! Posts and polls for callgrind to count, as `tests/bench/post-cost.c` does from C.
//!
//! Usage: `post-cost send|inline|receive ROUNDS`. Only the functions `counted_*` are counted.

use winverbs::{Access, Buffer, Completion, Memory, NotifyOn, ReceiveWork, RemoteMemory, SendWork};
use winverbs_scenarios::{Pair, Side, WAIT};

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_send(side: &Side, buffer: Buffer) {
    side.qp.post_send(SendWork::send(buffer)).unwrap();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_inline(side: &Side, data: &[u8], to: RemoteMemory) {
    side.qp.post_send(SendWork::write(Memory::inline(data), to)).unwrap();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_receive(side: &Side, buffer: Buffer) {
    side.qp.post_receive(ReceiveWork::new(buffer)).unwrap();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted_poll(side: &Side, room: &mut [Completion]) -> Option<Buffer> {
    assert!(side.cq.poll(room).unwrap() == 1);
    room[0].result().unwrap();
    room[0].take_buffer()
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(8, Access::REMOTE_WRITE).unwrap();
    let (mut buffer, mut room) = (client.pd.create_buffer(8).ok(), [Completion::default()]);
    for _ in 0..arguments[2].parse::<u32>().unwrap() {
        // The one poll must find the completion.
        let done = client.cq.start_notify(NotifyOn::Completion).unwrap();
        match arguments[1].as_str() {
            "send" => {
                server.post_receive(8);
                counted_send(client, buffer.take().unwrap());
                server.next();
            }
            "receive" => {
                counted_receive(client, buffer.take().unwrap());
                server.post_inline(&[0; 8]);
                server.next();
            }
            _ => counted_inline(client, &[0; 8], region.remote()),
        }
        done.wait(WAIT).unwrap();
        buffer = counted_poll(client, &mut room);
    }
}
