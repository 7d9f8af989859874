//! The ways in which a stream ends.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use winverbs::Stream;
use winverbs_scenarios::{OtherProcess, WAIT, loopback, pattern};

use crate::{kind_of, pair};

/// A process that sends `bytes` back, and then ends as `how` says.
fn echoed_by_another_process(how: u8, bytes: &[u8], faults: &str) -> (OtherProcess, Stream) {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_scenario-peer"));
    command.envs((!faults.is_empty()).then_some(("WINVERBS_FAULTS", faults)));
    let server = OtherProcess::from_command(command, "stream", loopback());
    let mut stream = Stream::connect(server.address()).unwrap();
    stream.set_read_timeout(Some(WAIT)).unwrap();
    stream.write_all(&[&[how], bytes].concat()).and(stream.shutdown(Shutdown::Write)).unwrap();
    (server, stream)
}

#[test]
fn each_direction_ends_by_itself() {
    let (mut client, mut server) = pair();
    client.write_all(b"question").and(client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(kind_of(client.write(b"more")), ErrorKind::BrokenPipe);
    assert_eq!(std::io::read_to_string(&server).unwrap(), "question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(std::io::read_to_string(&client).unwrap(), "answer");
}

#[test]
fn writing_to_a_closed_peer_fails_and_its_last_bytes_can_still_be_read() {
    let (mut client, mut server) = pair();
    server.write_all(b"goodbye").unwrap();
    drop(server);
    assert_eq!(kind_of(client.write_all(&pattern(1 << 20))), ErrorKind::BrokenPipe);
    assert_eq!(std::io::read_to_string(&client).unwrap(), "goodbye");
}

#[test]
fn a_drop_with_no_linger_is_a_reset() {
    let (mut client, server) = pair();
    server.set_linger(Duration::ZERO);
    drop(server);
    for _ in 0..2 {
        assert_eq!(kind_of(client.read(&mut [0])), ErrorKind::ConnectionReset);
    }
    assert_eq!(kind_of(client.write(b"x")), ErrorKind::ConnectionReset);
}

#[test]
fn what_a_process_wrote_arrives_though_it_exits_at_once_with_or_without_a_drop() {
    let is_embedded = winverbs::Provider::open().unwrap().host() == winverbs::HostKind::Embedded;
    // With loss, some of it has to be sent again after the write has returned.
    let faults = if is_embedded { "loss=10%,seed=1" } else { "" };
    for how in *b"df" {
        let (bytes, mut received) = (pattern(100_000), Vec::new());
        let (mut server, mut stream) = echoed_by_another_process(how, &bytes, faults);
        stream.read_to_end(&mut received).unwrap();
        assert!(received == bytes, "{} bytes have come", received.len());
        // It would exit by another way if its input ended, which `wait` causes.
        let start = Instant::now();
        while server.child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < WAIT);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn a_killed_peer_ends_a_waiting_read_with_an_error() {
    let (server, mut stream) = echoed_by_another_process(b'w', b"last words", "");
    stream.read_exact(&mut [0; 10]).unwrap();
    let reader = std::thread::spawn(move || stream.read(&mut [0]));
    std::thread::sleep(Duration::from_millis(30));
    drop(server);
    assert_eq!(kind_of(reader.join().unwrap()), ErrorKind::ConnectionReset);
}
