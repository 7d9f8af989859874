//! The ways in which a stream ends.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::process::Command;
use std::time::Duration;

use winverbs::Stream;
use winverbs_scenarios::{OtherProcess, WAIT, loopback, pattern};

use crate::{kind_of, pair};

const PEER: &str = env!("CARGO_BIN_EXE_scenario-peer");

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
    for mode in ["stream-drop", "stream-forget"] {
        // The reader loses packets, so some have to be sent again after the write has returned.
        let mut command = Command::new(PEER);
        if !winverbs_scenarios::skips("only the embedded host injects faults") {
            command.env("WINVERBS_FAULTS", "loss=10%,delay=2ms,seed=1");
        }
        let mut reader = OtherProcess::from_command(command, "stream-sink", loopback());
        let mut writer = OtherProcess::start(PEER, mode, reader.address());
        assert!(writer.child.wait().unwrap().success() && reader.child.wait().unwrap().success());
    }
}

#[test]
fn a_killed_peer_ends_a_waiting_read_with_an_error() {
    let server = OtherProcess::start(PEER, "stream-sink", loopback());
    let mut stream = Stream::connect(server.address()).unwrap();
    stream.set_read_timeout(Some(WAIT)).unwrap();
    let reader = std::thread::spawn(move || stream.read(&mut [0]));
    std::thread::sleep(Duration::from_millis(30));
    drop(server);
    assert_eq!(kind_of(reader.join().unwrap()), ErrorKind::ConnectionReset);
}
