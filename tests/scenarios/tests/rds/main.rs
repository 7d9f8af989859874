//! RDS sockets.

mod processes;
mod sockets;
mod traffic;
mod transfers;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use winverbs::rds::{Event, Options, Received, Socket, TransferStatus};
use winverbs::{ErrorKind, Provider};
use winverbs_scenarios::WAIT;

/// Loopback addresses that no other test of this process has, and that are unlikely to be another
/// process's.
fn fresh_addresses() -> impl Iterator<Item = SocketAddr> {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let [.., process] = std::process::id().to_be_bytes();
    let address = move |[.., high, low]: [u8; 4]| ([127, 1 + process % 64, high, low], 0).into();
    std::iter::repeat_with(move || address(NEXT.fetch_add(1, Relaxed).to_be_bytes())).take(500)
}

/// The first socket of a new node, with a provider of its own.
fn node_with(options: &Options) -> Socket {
    let provider = Provider::open().unwrap();
    let mut attempts =
        fresh_addresses().map(|address| Socket::bind_with(&provider, address, options));
    let is_taken = |error: &winverbs::Error| error.kind() == ErrorKind::AddressInUse;
    attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken)).unwrap().unwrap()
}

fn node() -> Socket {
    node_with(&Options::new())
}

fn beside(socket: &Socket, options: &Options) -> Socket {
    let address = (socket.local_address().ip(), 0).into();
    Socket::bind_with(&Provider::open().unwrap(), address, options).unwrap()
}

#[track_caller]
fn message(socket: &Socket) -> (Received, Vec<u8>) {
    let mut buffer = vec![0; winverbs::rds::MAX_BYTES];
    match socket.receive(&mut buffer, WAIT).unwrap() {
        Event::Message(message) => (message, buffer[..message.length].to_vec()),
        other => panic!("{other:?} is no message"),
    }
}

#[track_caller]
fn notification(socket: &Socket) -> (u64, TransferStatus) {
    match socket.receive(&mut [], WAIT).unwrap() {
        Event::Notification(done) => (done.token, done.status),
        other => panic!("{other:?} is no notification"),
    }
}
