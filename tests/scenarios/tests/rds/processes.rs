use winverbs::rds::{Message, Socket, Transfer, TransferStatus};
use winverbs::{ErrorKind, HostKind, Provider};
use winverbs_scenarios::{OtherProcess, WAIT};

use crate::{fresh_addresses, message, node, notification};

const PEER: &str = env!("CARGO_BIN_EXE_scenario-peer");

fn other_node() -> OtherProcess {
    let mut attempts = fresh_addresses().map(|address| OtherProcess::start(PEER, "rds", address));
    attempts.find(|other| other.address.is_ok()).unwrap()
}

#[test]
fn an_address_is_shared_through_the_installed_driver_and_else_belongs_to_its_first_process() {
    let (other, provider) = (other_node(), Provider::open().unwrap());
    let bound = Socket::bind(&provider, (other.address().ip(), 0).into());
    let socket = match provider.host() {
        HostKind::Driver => bound.unwrap(),
        _ => {
            let error = bound.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AddressInUse);
            assert!(error.to_string().contains("address in use"), "{error}");
            node()
        }
    };
    socket.send_to(b"across", other.address(), WAIT).unwrap();
    assert_eq!(message(&socket).1, b"across");
}

#[test]
fn a_process_that_takes_a_killed_ones_place_gets_messages_but_not_its_regions() {
    let (socket, first) = (node(), other_node());
    let address = first.address();
    socket.send_to(b"first", address, WAIT).unwrap();
    let cookie = message(&socket).0.cookie.unwrap();
    let source = [socket.create_region(8).unwrap().slice(0, 8).unwrap()];
    let write = |token| {
        let write = Transfer::write(&source, cookie).silent().notify(token);
        socket.send(&Message::new(b"").transfer(write), address, WAIT).unwrap();
        notification(&socket)
    };
    assert_eq!(write(1), (1, TransferStatus::Success));
    socket.flush(WAIT).unwrap();
    drop(first);

    // Another test may hold an address that the embedded host cannot tell from this one.
    let start = std::time::Instant::now();
    let mut attempts = std::iter::repeat_with(|| OtherProcess::start(PEER, "rds", address));
    let second = attempts.find(|it| it.address.is_ok() || start.elapsed() > WAIT).unwrap();
    assert_eq!(second.address, Ok(address));
    socket.send_to(b"second", address, WAIT).unwrap();
    assert_eq!(message(&socket).1, b"second");
    assert_eq!(write(2), (2, TransferStatus::RemoteError));
}
