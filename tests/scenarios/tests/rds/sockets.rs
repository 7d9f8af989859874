use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use winverbs::rds::{Event, MAX_BYTES, Message, Options, Socket};
use winverbs::{ErrorKind, Provider};
use winverbs_scenarios::{WAIT, kind_of, pattern};

use crate::{beside, message, node, node_with};

const BRIEFLY: Duration = Duration::from_millis(20);

#[cfg(unix)]
fn is_ready_within(socket: &Socket, timeout: Duration) -> bool {
    use std::os::fd::{AsFd, AsRawFd};
    let mut wanted =
        libc::pollfd { fd: socket.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one entry.
    unsafe { libc::poll(&mut wanted, 1, timeout.as_millis() as i32) == 1 }
}

#[cfg(windows)]
fn is_ready_within(socket: &Socket, timeout: Duration) -> bool {
    use std::os::windows::io::{AsHandle, AsRawHandle};
    let (handle, timeout) = (socket.as_handle().as_raw_handle(), timeout.as_millis() as u32);
    // SAFETY: the handle is open.
    unsafe { windows_sys::Win32::System::Threading::WaitForSingleObject(handle, timeout) == 0 }
}

#[test]
fn messages_of_any_length_cross_between_nodes_and_within_one() {
    let (near, far) = (node(), node());
    for peer in [&far, &beside(&near, &Options::new()), &near] {
        for length in [0, 1, 4096, 4097, MAX_BYTES] {
            near.send_to(&pattern(length), peer.local_address(), WAIT).unwrap();
            let (received, bytes) = message(peer);
            assert_eq!((received.source, received.cookie), (near.local_address(), None));
            assert!(bytes == pattern(length), "{length} bytes");
        }
    }
    near.flush(WAIT).unwrap();
    assert_eq!(near.usage().unwrap().send_bytes, 0);
    let too_long = near.send_to(&vec![0; MAX_BYTES + 1], far.local_address(), WAIT);
    assert_eq!(kind_of(too_long), ErrorKind::LimitExceeded);
}

#[test]
fn a_peek_leaves_the_message_and_a_short_buffer_cuts_it() {
    let (near, far) = (node(), node());
    assert_eq!(far.try_receive(&mut []).unwrap(), None);
    assert_eq!(kind_of(far.peek(&mut [], BRIEFLY)), ErrorKind::TimedOut);
    for text in [&b"truncated"[..], b"next"] {
        near.send_to(text, far.local_address(), WAIT).unwrap();
    }
    let (mut peeked, mut taken) = ([b'.'; 12], [0; 5]);
    let events = [far.peek(&mut peeked, WAIT).unwrap(), far.receive(&mut taken, WAIT).unwrap()];
    assert!(events[0] == events[1] && matches!(events[0], Event::Message(got) if got.length == 9));
    assert_eq!((&peeked, &taken), (b"truncated...", b"trunc"));
    assert_eq!(message(&far).1, b"next");
}

#[test]
fn port_0_answers_a_ping() {
    let (near, far) = (node(), node());
    let port_0 = SocketAddr::new(far.local_address().ip(), 0);
    near.send_to(b"ping", port_0, WAIT).unwrap();
    let (pong, bytes) = message(&near);
    assert_eq!((pong.source, bytes, far.try_receive(&mut []).unwrap()), (port_0, vec![], None));
}

#[test]
fn a_bind_that_fails_says_why() {
    let (taken, provider) = (node(), Provider::open().unwrap());
    for (address, kind, words) in [
        (taken.local_address(), ErrorKind::AddressInUse, "already in use"),
        (([0, 0, 0, 0], 0).into(), ErrorKind::InvalidInput, "specific unicast address"),
        (([203, 0, 113, 9], 0).into(), ErrorKind::AddressNotAvailable, "no interface"),
    ] {
        let error = Socket::bind(&provider, address).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == kind && text.contains(words) && text.contains(&address.to_string())
        );
    }
    let outside = taken.send_to(b"", ([203, 0, 113, 9], 9).into(), WAIT);
    assert_eq!(kind_of(outside), ErrorKind::Unreachable);
}

#[test]
fn threads_that_bind_and_close_on_one_address_never_find_it_in_use() {
    let (provider, first) = (Provider::open().unwrap(), node());
    let address = (first.local_address().ip(), 0).into();
    // It keeps other processes from an address that the embedded host cannot tell from this one.
    let twin = match first.local_address().ip() {
        std::net::IpAddr::V4(ip) => std::net::Ipv4Addr::from_bits(ip.to_bits() + 89 * 256),
        other => panic!("{other}"),
    };
    let _guard = Socket::bind(&provider, (twin, 0).into()).unwrap();
    drop(first);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..50).for_each(|_| drop(Socket::bind(&provider, address).unwrap())));
        }
    });
}

#[test]
fn a_full_send_buffer_blocks_until_the_messages_are_cancelled() {
    let near = node_with(&Options::new().send_buffer(100));
    let absent = SocketAddr::from(([127, 65, 0, 1], 9));
    near.send_to(&[0; 100], absent, WAIT).unwrap();
    assert_eq!(kind_of(near.try_send(&Message::new(b""), absent)), ErrorKind::QueueFull);
    let late = near.send_to(b"", absent, BRIEFLY).unwrap_err();
    assert!(late.kind() == ErrorKind::TimedOut && late.to_string().contains("buffer is full"));
    assert_eq!(kind_of(near.flush(BRIEFLY)), ErrorKind::TimedOut);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| near.send_to(b"at last", near.local_address(), WAIT));
        thread::sleep(BRIEFLY);
        assert!(!blocked.is_finished());
        near.cancel_sent_to(absent).unwrap();
    });
    assert_eq!(message(&near).1, b"at last");
}

#[test]
fn the_system_can_wait_for_a_socket() {
    let (near, far) = (node(), node());
    for _ in 0..3 {
        assert!(!is_ready_within(&far, BRIEFLY));
        (0..2).for_each(|_| near.send_to(b"wake", far.local_address(), WAIT).unwrap());
        near.flush(WAIT).unwrap();
        for _ in 0..2 {
            assert!(is_ready_within(&far, WAIT) && is_ready_within(&far, Duration::ZERO));
            assert!(far.try_receive(&mut []).unwrap().is_some());
        }
    }
    let waiting = far.start_receivable().unwrap();
    drop(far);
    assert_eq!(kind_of(waiting.wait(WAIT)), ErrorKind::Cancelled);
}
