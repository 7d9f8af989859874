//! The calls that `TcpStream` and `TcpListener` have.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use winverbs::stream::StreamOptions;
use winverbs::{Provider, Stream, StreamListener};
use winverbs_scenarios::{PARAMS, Side, WAIT, loopback, pattern};

use crate::{kind_of, pair, pair_with, small_buffers};

const SHORT: Duration = Duration::from_millis(30);

#[test]
fn a_client_finds_a_listener_by_name_and_both_know_the_addresses() {
    for (bound, name) in
        [("127.0.0.1:0", "localhost"), ("[::]:0", "[::1]"), ("0.0.0.0:0", "0.0.0.0")]
    {
        let options = StreamOptions::new().local_only(true);
        let listener = StreamListener::bind_with(bound, &options).unwrap();
        let port = listener.local_addr().unwrap().port();
        let client = Stream::connect(format!("{name}:{port}")).unwrap();
        let (server, peer) = listener.accept().unwrap();
        if !bound.starts_with("127") && winverbs_scenarios::skips(winverbs_scenarios::ONE_LOOPBACK)
        {
            continue;
        }
        assert_eq!([peer, server.peer_addr().unwrap()], [client.local_addr().unwrap(); 2]);
        assert_eq!(client.peer_addr().unwrap(), server.local_addr().unwrap());
    }
}

#[test]
fn four_threads_move_random_lengths_both_ways() {
    for options in [StreamOptions::new(), small_buffers()] {
        let ((client, server), bytes) = (pair_with(&options), &pattern(2 << 20));
        thread::scope(|scope| {
            for (seed, stream) in (0..).zip([client, server]) {
                let ((mut reader, mut writer), mut random) =
                    (stream.into_split(), fastrand::Rng::with_seed(seed));
                scope.spawn(move || {
                    let mut rest = &bytes[..];
                    while !rest.is_empty() {
                        let bits = random.u32(..18);
                        let length = random.usize(..=rest.len().min(1 << bits));
                        writer.write_all(rest.split_off(..length).unwrap()).unwrap();
                    }
                });
                scope.spawn(move || {
                    let mut received = Vec::new();
                    reader.read_to_end(&mut received).unwrap();
                    assert!(received == *bytes);
                });
            }
        });
    }
}

#[test]
fn many_short_writes_do_not_wait_for_a_reader_that_makes_no_call() {
    let ((mut client, mut server), bytes) = (pair(), pattern(5000));
    bytes.chunks(1).for_each(|byte| client.write_all(byte).unwrap());
    let mut received = vec![0; bytes.len()];
    server.read_exact(&mut received).unwrap();
    assert!(received == bytes);
}

#[test]
fn vectors_are_gathered_and_scattered_and_a_peek_takes_nothing() {
    let (mut client, mut server) = pair();
    let slices = ["one ", "", "two"].map(|text| IoSlice::new(text.as_bytes()));
    assert_eq!(client.write_vectored(&slices).unwrap(), 7);
    let (mut first, mut second) = ([0; 2], [0; 9]);
    assert_eq!((server.peek(&mut first).unwrap(), &first), (2, b"on"));
    assert_eq!(server.read(&mut []).unwrap(), 0);
    let count =
        server.read_vectored(&mut [IoSliceMut::new(&mut first), IoSliceMut::new(&mut second)]);
    assert_eq!((count.unwrap(), &first, &second[..5]), (7, b"on", &b"e two"[..]));
}

#[test]
fn a_timeout_ends_a_call_and_leaves_the_stream_whole() {
    let ((mut client, mut server), bytes) = (pair_with(&small_buffers()), pattern(10_000));
    assert_eq!(kind_of(server.set_read_timeout(Some(Duration::ZERO))), ErrorKind::InvalidInput);
    server.set_read_timeout(Some(SHORT)).and(client.set_write_timeout(Some(SHORT))).unwrap();
    let start = Instant::now();
    assert_eq!(kind_of(server.read(&mut [0])), ErrorKind::TimedOut);
    assert!(start.elapsed() >= SHORT);

    let mut written = 0;
    while written < 4096 {
        assert!(start.elapsed() < WAIT);
        written += client.write(&bytes[written..]).unwrap_or(0);
    }
    assert_eq!((written, kind_of(client.write(&bytes))), (4096, ErrorKind::TimedOut));
    drop(client);
    let mut received = Vec::new();
    server.read_to_end(&mut received).unwrap();
    assert!(received == bytes[..4096]);

    let listener = StreamListener::bind(loopback()).unwrap();
    assert_eq!(kind_of(listener.accept_timeout(SHORT)), ErrorKind::TimedOut);
    let silent = Provider::open().unwrap().listen(loopback()).unwrap();
    assert_eq!(
        kind_of(Stream::connect_timeout(&silent.local_address(), SHORT)),
        ErrorKind::TimedOut
    );
}

#[test]
fn a_shutdown_ends_the_calls_of_other_threads() {
    let (client, _server) = pair_with(&small_buffers());
    thread::scope(|scope| {
        let reader = scope.spawn(|| (&client).read(&mut [0]));
        let writer = scope.spawn(|| client.try_clone()?.write_all(&[0; 10_000]));
        thread::sleep(SHORT);
        client.shutdown(Shutdown::Both).unwrap();
        assert_eq!(reader.join().unwrap().unwrap(), 0);
        assert_eq!(kind_of(writer.join().unwrap()), ErrorKind::BrokenPipe);
    });
}

#[test]
fn more_clients_than_are_answered_ahead_all_get_their_turn() {
    const CLIENTS: u8 = 80;
    let listener = StreamListener::bind_with(loopback(), &small_buffers()).unwrap();
    let address = listener.local_addr().unwrap();
    thread::scope(|scope| {
        for number in 0..CLIENTS {
            scope.spawn(move || {
                Stream::connect_with(address, &small_buffers(), WAIT)
                    .unwrap()
                    .write_all(&[number])
                    .unwrap();
            });
        }
        thread::sleep(10 * SHORT);
        let mut numbers = Vec::new();
        for _ in 0..CLIENTS {
            listener.accept_timeout(WAIT).unwrap().0.read_to_end(&mut numbers).unwrap();
        }
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..CLIENTS));
    });
}

#[test]
fn what_cannot_work_is_refused_and_a_listener_outlives_a_client_of_another_protocol() {
    let (provider, listener) =
        (Provider::open().unwrap(), StreamListener::bind(loopback()).unwrap());
    let address = listener.local_addr().unwrap();
    assert_eq!(kind_of(StreamListener::bind(address)), ErrorKind::AddrInUse);
    let tiny = StreamOptions::new().receive_buffer(100);
    assert_eq!(kind_of(Stream::connect_with(address, &tiny, WAIT)), ErrorKind::InvalidInput);

    let other = Side::new(provider.resolve(address).unwrap());
    assert!(other.endpoint.connect(&other.qp, &PARAMS, WAIT).unwrap_err().rejection().is_some());
    let mut unaccepted = Stream::connect(address).unwrap();
    drop(listener);
    assert_eq!(kind_of(unaccepted.read(&mut [0])), ErrorKind::ConnectionReset);
    assert_eq!(kind_of(Stream::connect(address)), ErrorKind::ConnectionRefused);

    let plain = provider.listen(loopback()).unwrap();
    thread::scope(|scope| {
        let client = scope.spawn(|| Stream::connect(plain.local_address()));
        let server = Side::new(plain.next_request(WAIT).unwrap());
        let _accepting = server.endpoint.start_accept(&server.qp, &PARAMS).unwrap();
        assert!(
            client.join().unwrap().unwrap_err().to_string().contains("does not speak rsockets")
        );
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_thread_that_waits_is_asleep() {
    let (mut client, mut server) = pair();
    let (sender, receiver) = std::sync::mpsc::channel();
    let reader = thread::spawn(move || {
        sender.send(std::fs::read_link("/proc/thread-self").unwrap()).unwrap();
        server.read(&mut [0]).unwrap()
    });
    let path = std::path::Path::new("/proc").join(receiver.recv().unwrap()).join("status");
    // Its state, and how often it has been switched out.
    let look = || {
        let status = std::fs::read_to_string(&path).unwrap();
        status.lines().filter(|it| it.contains("State") || it.contains("ctxt")).collect::<String>()
    };
    let start = Instant::now();
    loop {
        let before = look();
        thread::sleep(10 * SHORT);
        if before.contains("sleeping") && look() == before {
            break;
        }
        assert!(start.elapsed() < WAIT / 2, "it keeps running: {before}");
    }
    client.write_all(b"x").unwrap();
    assert_eq!(reader.join().unwrap(), 1);
}
