//! The command against a peer that breaks the rules, or whose timing a test controls.

use std::fs;
use std::io::Write;

use tempfile::tempdir;

use crate::fake::{
    self, ABORT, BENCH, CHUNK_BYTES, DONE, FINISH, Fake, OFFER, PING, READY, STORED, TRANSFER,
    finish, offer,
};
use crate::process::{
    Ended, Running, assert_empty, listen, names_in, start_recv, start_send, winverbs,
};
use crate::transfer::source;

/// Runs `recv` against a script, and checks that nothing is left in its folder or beside it.
fn receive_from(script: impl FnOnce(&str) -> Fake) -> Ended {
    let outer = tempdir().unwrap();
    let folder = outer.path().join("inner");
    fs::create_dir(&folder).unwrap();
    let (receiver, address) = start_recv("--force", &folder);
    let _sender = script(&address);
    let ended = receiver.finish();
    assert_empty(folder);
    assert_eq!(names_in(outer), ["inner"]);
    ended
}

/// A sender whose first message is this.
fn saying(message: &[u8]) -> impl FnOnce(&str) -> Fake {
    |address| {
        let sender = Fake::connect(address, TRANSFER).unwrap();
        sender.send(message);
        sender
    }
}

/// Runs `send` against a script that begins after the offer.
fn send_to(script: impl FnOnce(&Fake, &std::path::Path)) -> Ended {
    let ((_source, file), (listener, address)) =
        (source(&vec![7; CHUNK_BYTES + 1]), fake::listen());
    let sender = start_send(&file, &address);
    let receiver = Fake::accept(&listener, TRANSFER);
    assert_eq!(receiver.receive(), offer(CHUNK_BYTES as u64 + 1, b"data"));
    script(&receiver, &file);
    sender.finish()
}

#[test]
fn a_name_cannot_leave_the_folder() {
    let elsewhere = tempdir().unwrap();
    let absolute = elsewhere.path().join("x");
    let names = [
        "",
        ".",
        "..",
        "../x",
        "a/../../x",
        "..\\x",
        "x/",
        "x\0",
        "x\n",
        "\x1B[2J",
        "\u{9B}2J",
        absolute.to_str().unwrap(),
    ];
    for name in names {
        receive_from(saying(&offer(0, name.as_bytes()))).failed(5, "bad_name", "is refused");
    }
    let (kind, words) =
        if cfg!(windows) { ("bad_name", "is longer") } else { ("file", "cannot create") };
    receive_from(saying(&offer(0, &[b'n'; 2000]))).failed(5, kind, words);
    assert_empty(elsewhere);
}

#[test]
fn malformed_messages_end_recv() {
    for (message, words) in [
        (&[][..], "cut short"),
        (&[OFFER, 0, 0], "cut short"),
        (&[0xEE], "unknown type"),
        (&[STORED, 0], "too long"),
        (&[OFFER; 4000], "too long"),
        (&[DONE], "out of turn"),
        (&finish(b""), "out of turn"),
    ] {
        receive_from(saying(message)).failed(4, "protocol", words);
    }
}

#[test]
fn chunks_must_be_those_that_were_offered() {
    for (offered, number, length, words) in [
        (5, 1, 5, "not due"),
        (5, 0, 4, "not due"),
        (5, 0, 6, "not due"),
        (u64::MAX, 0, CHUNK_BYTES + 1, "not due"),
        (0, 0, 1, "out of turn"),
    ] {
        let ended = receive_from(|address| {
            let (sender, ring) = Fake::offering(address, offered, b"x");
            sender.write_chunk(ring, number, &vec![0; length]);
            sender
        });
        ended.failed(4, "protocol", words);
    }
}

#[test]
fn a_write_outside_the_ring_ends_recv() {
    let ended = receive_from(|address| {
        let (sender, ring) = Fake::offering(address, 5, b"x");
        sender.write_chunk(ring.offset(8 * CHUNK_BYTES), 0, b"hello");
        sender
    });
    ended.failed(4, "peer_lost", "invalid request");
}

#[test]
fn an_early_finish_leaves_no_file() {
    let ended = receive_from(|address| {
        let (sender, _) = Fake::offering(address, 5, b"x");
        sender.send(&finish(b""));
        sender
    });
    ended.failed(4, "protocol", "out of turn");
}

/// Sends "hello" as `x`, up to the checksum.
fn hello(address: &str) -> Fake {
    let (sender, ring) = Fake::offering(address, 5, b"x");
    sender.write_chunk(ring, 0, b"hello");
    sender.expect(STORED);
    sender
}

#[test]
fn a_wrong_checksum_leaves_no_file() {
    let ended = receive_from(|address| {
        let sender = hello(address);
        sender.send(&finish(b"jello"));
        sender.expect(ABORT);
        sender
    });
    ended.failed(4, "corrupt", "checksum");
}

#[test]
fn a_file_that_appears_during_the_transfer_is_kept() {
    let folder = tempdir().unwrap();
    let (receiver, address) = start_recv("", folder.path());
    let sender = hello(&address);
    fs::write(folder.path().join("x"), b"mine").unwrap();
    sender.send(&finish(b"hello"));
    sender.expect(ABORT);
    receiver.finish().failed(5, "file_exists", "exists");
    assert_eq!(
        (fs::read(folder.path().join("x")).unwrap(), names_in(&folder).len()),
        (b"mine".into(), 1)
    );
}

#[test]
fn recv_succeeds_though_its_last_message_is_never_acknowledged() {
    let folder = tempdir().unwrap();
    let (receiver, address) = start_recv("", folder.path());
    let sender = hello(&address);
    sender.send(&finish(b"hello"));
    drop(sender.qp);
    receiver.finish().result("received");
    assert_eq!(fs::read(folder.path().join("x")).unwrap(), b"hello");
}

#[test]
fn send_succeeds_on_done_and_on_nothing_less() {
    let up_to_finish = |receiver: &Fake| (receiver.make_ready(), receiver.expect(FINISH));
    let confirmed = send_to(|receiver, _| {
        up_to_finish(receiver);
        receiver.send(&[DONE]);
    });
    confirmed.result("sent");
    let unconfirmed = send_to(|receiver, _| {
        up_to_finish(receiver);
        drop(receiver.endpoint.start_disconnect(&receiver.qp));
    });
    unconfirmed.failed(4, "peer_lost", "look whether the file is there");
}

#[test]
fn malformed_messages_end_send() {
    for (message, words) in
        [(&[READY, 1][..], "cut short"), (&[STORED], "out of turn"), (&[DONE], "out of turn")]
    {
        send_to(|receiver, _| receiver.send(message)).failed(4, "protocol", words);
    }
}

#[test]
fn a_file_that_changes_while_it_is_read_is_an_error() {
    let changes: [fn(&mut fs::File); 3] = [
        |file| file.set_len(1).unwrap(),
        |file| file.set_len(1 << 20).unwrap(),
        |file| {
            // The file system's clock may not have moved yet.
            let later =
                file.metadata().unwrap().modified().unwrap() + std::time::Duration::from_secs(2);
            file.write_all(b"new").and_then(|()| file.set_modified(later)).unwrap();
        },
    ];
    for change in changes {
        let ended = send_to(|receiver, path| {
            change(&mut fs::File::options().write(true).open(path).unwrap());
            let _ring = receiver.make_ready();
            receiver.expect(ABORT);
        });
        ended.failed(5, "file_changed", "changed while it was read");
    }
}

#[test]
fn a_peers_reason_cannot_steer_the_terminal_or_choose_the_exit_code() {
    const INTERRUPTED: u8 = 15;
    let abort = [&[ABORT, INTERRUPTED][..], b"\x1B[2J\n\xFF"].concat();
    send_to(|receiver, _| receiver.send(&abort)).failed(4, "peer_lost", "\\u{1b}[2J\\n");

    let (listener, address) = fake::listen();
    let client = Running::start(winverbs("ping").arg(address));
    let endpoint = listener.next_request(crate::process::PATIENCE).unwrap();
    endpoint.reject(&[PING, "\x1B[2J\u{202E}".as_bytes()].concat()).unwrap();
    let ended = client.finish();
    assert!(ended.stderr.ends_with("\\u{1b}[2J\\u{202e}"), "{ended:?}");
}

#[test]
fn a_server_of_another_program_is_recognised() {
    let (listener, address) = fake::listen();
    let client = start_send("Cargo.toml", &address);
    let _server = Fake::accept(&listener, b"");
    client.finish().failed(4, "protocol", "another program");
}

#[test]
fn listeners_reject_bad_terms_with_a_reason() {
    let [ping, bench] = ["ping", "bench latency"]
        .map(|name| listen(winverbs(name).args(["--listen", "127.0.0.1:0"])));
    for ((_, address), greeting, words) in [
        (&ping, vec![], "serves `winverbs ping --listen`"),
        (&ping, b"WVCL\x09\x01".to_vec(), "version 9"),
        (&ping, [PING, &[0xFF; 4]].concat(), "size of 4294967295"),
        (&bench, [BENCH, &[99]].concat(), "unknown benchmark"),
        (&bench, [BENCH, &[1, 0, 0, 0, 0]].concat(), "size of 0"),
        (&bench, [BENCH, &[1, 0, 0, 0, 8, 0, 1, 0, 0]].concat(), "depth of 65536"),
        (
            &bench,
            [BENCH, &[7, 0, 0, 0, 8, 0, 0, 0, 1], &[0; 12], &[0, 0, 0, 1, 0, 1]].concat(),
            "count of 65536",
        ),
    ] {
        let error = Fake::connect(address, &greeting).err().unwrap();
        let reason = String::from_utf8_lossy(error.rejection().unwrap().private_data());
        assert!(reason.contains(words), "{reason}");
    }
}
