//! Unreliable connections.

use winverbs_abi::ring::SendOpcode::{Read, Send, Write, WriteImmediate};
use winverbs_abi::ring::{SendEntry, WorkStatus};
use winverbs_abi::{Counter, QpKind, QpState};
use winverbs_sim::{Fate, Pair, Terms, pattern};

use crate::{assert_sent_as, first_speakers, linuxs};

fn pair() -> Pair {
    Pair::of_kind(QpKind::Unreliable, Terms::default())
}

#[test]
fn our_packets_match_linuxs_field_by_field() {
    let all = linuxs("uc-pingpong");
    let (linux, mut terms) = (first_speakers(&all), Terms::default());
    terms.0.send_psn = linux[0].check().unwrap().headers.psn.value();
    let Pair { world, client, server } = &Pair::of_kind(QpKind::Unreliable, terms);
    for message in linux.chunks(3) {
        let bytes = message.iter().map(|one| one.check().unwrap().payload).collect::<Vec<_>>();
        client.write(0, &bytes.concat());
        client.post_send(server.target(Send, 0), &[client.segment(0, bytes.concat().len())]);
    }
    world.settle();
    assert_sent_as(world, &linux);
}

#[test]
fn every_opcode_arrives_whole_around_each_multiple_of_the_mtu() {
    let Pair { world, client, server } = &pair();
    client.write(0, &pattern(4000));
    for length in [0, 1, 1023, 1024, 1025, 3071, 3072, 3073] {
        for opcode in [Send, Write, WriteImmediate] {
            server.write(0, &[0; 4000]);
            if opcode != Write {
                server.post_receive(&[server.segment(0, 4000)]);
            }
            client.post_send(server.target(opcode, 0), &[client.segment(0, length)]);
            world.settle();
            assert_eq!(server.read(0, length + 1), [pattern(length), vec![0]].concat());
            let received = server.poll().map(|done| done.length as usize);
            assert_eq!(received, (opcode != Write).then_some(length));
            assert_eq!(client.next_status(), WorkStatus::Success);
        }
    }
}

#[test]
fn a_message_that_loses_a_packet_is_dropped_and_its_receive_serves_the_next() {
    for lost in 0..3 {
        let Pair { world, client, server } = &pair();
        world.disturb("send", Fate::Drop, move |turn| turn == lost);
        client.write(0, &pattern(3001));
        server.post_receive(&[server.segment(0, 3000)]);
        server.post_receive(&[server.segment(4000, 3000)]);
        client.post_send(server.target(Send, 0), &[client.segment(0, 3000)]);
        client.post_send(server.target(Send, 0), &[client.segment(1, 2500)]);
        world.settle();
        let done = server.next();
        assert_eq!((done.id, done.length, server.poll()), (0, 2500, None));
        assert_eq!(server.read(0, 2500), pattern(2501)[1..]);
        assert_eq!(server.counter(Counter::OutOfSequence), 2 - lost as u64);
    }
}

#[test]
fn a_forbidden_write_changes_nothing_and_a_read_stops_the_send_queue() {
    let Pair { world, client, server } = &pair();
    client.write(0, &[7; 2000]);
    let wrong_key = SendEntry { remote_key: 5, ..server.target(Write, 0) };
    client.post_send(wrong_key, &[client.segment(0, 2000)]);
    client.post_send(server.target(Read, 0), &[client.segment(0, 1)]);
    world.settle();
    assert_eq!((server.read(0, 2000), server.counter(Counter::Refused)), (vec![0; 2000], 1));
    assert_eq!(client.drain(), [(0, WorkStatus::Success), (1, WorkStatus::LocalOperation)]);
    assert_eq!((client.state(), server.state()), (QpState::SendError, QpState::ReadyToSend));
}
