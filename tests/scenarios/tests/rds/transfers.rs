use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use winverbs::rds::{
    Cookie, MAX_BYTES, Message, NotifyWhen, Options, Socket, Transfer, TransferStatus::*,
};
use winverbs::{Access, ErrorKind, Region};
use winverbs_scenarios::{WAIT, kind_of, pattern};

use crate::{beside, message, node, node_with, notification};

const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn send(from: &Socket, to: SocketAddr, transfer: Transfer<'_>) {
    from.send(&Message::new(b"note").transfer(transfer), to, WAIT).unwrap();
}

#[test]
fn writes_and_reads_of_many_pieces_are_notified_once_under_each_semantics() {
    use NotifyWhen::{MessageAcknowledged, MessageSent, TransferDone};
    const BYTES: usize = MAX_BYTES - 3;
    for when in [TransferDone, MessageSent, MessageAcknowledged] {
        let (client, server) = (node(), node_with(&Options::new().notify_when(when)));
        let theirs = client.create_region(MAX_BYTES + 1).unwrap();
        let lent = client.register(theirs.slice(1, MAX_BYTES).unwrap(), BOTH).unwrap();
        client
            .send(&Message::new(b"").cookie(lent.cookie()), server.local_address(), WAIT)
            .unwrap();
        let (request, _) = message(&server);
        let (cookie, ours) = (request.cookie.unwrap(), server.create_region(BYTES).unwrap());
        let piece = |start: usize| ours.slice(start, 1025.min(BYTES - start)).unwrap();
        let pieces: Vec<_> = (0..BYTES).step_by(1025).map(piece).collect();

        ours.write(0, &pattern(BYTES)).unwrap();
        send(&server, request.source, Transfer::write(&pieces, cookie).offset(3).notify(u64::MAX));
        assert_eq!(notification(&server), (u64::MAX, Success));
        assert!(contents(&theirs) == [vec![0; 4], pattern(BYTES)].concat());
        if when == MessageAcknowledged {
            assert!(client.peek(&mut [], Duration::ZERO).is_ok());
            assert_eq!(server.usage().unwrap().send_bytes, 0);
        }
        assert_eq!(message(&client).1, b"note");

        ours.write(0, &vec![0; BYTES]).unwrap();
        send(&server, request.source, Transfer::read(&pieces, cookie).offset(3).fence().notify(2));
        message(&client);
        assert!(contents(&ours) == pattern(BYTES));
        assert_eq!(notification(&server), (2, Success));
        server.flush(WAIT).unwrap();
        assert_eq!(server.try_receive(&mut []).unwrap(), None);
    }
}

#[test]
fn a_cookie_ends_with_its_registration_or_with_its_one_use() {
    let (client, server) = (node(), node_with(&Options::new().report_failures(true)));
    let memory = client.create_region(8).unwrap().slice(0, 8).unwrap();
    let source = [server.create_region(8).unwrap().slice(0, 8).unwrap()];
    let write = |cookie, token| {
        send(&server, client.local_address(), Transfer::write(&source, cookie).token(token));
        server.flush(WAIT).unwrap();
    };
    let once = client.register_once(memory.clone(), BOTH).unwrap();
    write(once.cookie(), 1);
    assert_eq!((message(&client).1, server.try_receive(&mut []).unwrap()), (b"note".into(), None));
    let freed = client.register(memory, BOTH).unwrap().cookie();
    for (cookie, token) in [(once.cookie(), 2), (freed, 3)] {
        write(cookie, token);
        assert_eq!(notification(&server), (token, RemoteError));
    }
    assert_eq!(client.try_receive(&mut []).unwrap(), None);
}

#[test]
fn dropping_its_memory_cancels_a_transfer_and_wakes_the_receiver() {
    let socket = node();
    let source = [socket.create_region(8).unwrap().slice(0, 8).unwrap()];
    send(&socket, ([127, 65, 0, 1], 9).into(), Transfer::write(&source, Cookie(1)).notify(5));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| notification(&socket));
        thread::sleep(Duration::from_millis(20));
        drop(source);
        assert_eq!(sleeper.join().unwrap(), (5, Cancelled));
    });
    socket.flush(WAIT).unwrap();
}

#[test]
fn memory_and_cookies_of_another_provider_are_refused() {
    let owner = node();
    let other = beside(&owner, &Options::new());
    let memory = [owner.create_region(8).unwrap().slice(0, 8).unwrap()];
    let lent = owner.register(memory[0].clone(), BOTH).unwrap();
    let (empty, write) = (Message::new(b""), Transfer::write(&memory, lent.cookie()));
    for message in [empty.cookie(lent.cookie()), empty.transfer(write)] {
        assert_eq!(
            kind_of(other.try_send(&message, owner.local_address())),
            ErrorKind::InvalidInput
        );
    }
    assert_eq!(kind_of(other.register(memory[0].clone(), BOTH)), ErrorKind::InvalidInput);
    let long = owner.create_region(MAX_BYTES + 1).unwrap().slice(0, MAX_BYTES + 1).unwrap();
    assert_eq!(kind_of(owner.register(long, BOTH)), ErrorKind::LimitExceeded);
}
