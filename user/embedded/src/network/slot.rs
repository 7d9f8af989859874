//! Becoming one of the machine's instances.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use winverbs_abi::Status;
use winverbs_roce::UDP_PORT;

use super::{local, probe_route, status_of};
use crate::sys::{ControlAddress, Listener, Sharing, Udp};

pub(super) struct Slot {
    pub(super) number: u8,
    pub(super) socket: Udp,
    /// Absent where the system forbids streams.
    pub(super) listener: Option<Listener>,
}

/// A slot picked at `random` is unlikely to be one whose last owner still has peers.
pub(super) fn take(random: u64) -> Result<Slot, Status> {
    let bind = |ip| Udp::bind(SocketAddr::new(ip, UDP_PORT), Sharing::Exclusive);
    let (count, mut without_listener) = (local::SLOTS.len(), None);
    for number in local::SLOTS.cycle().skip(random as usize % count).take(count) {
        match bind(local::slot(number)) {
            Ok(socket) if has_loopback() => {
                match Listener::bind(ControlAddress::Instance(number)) {
                    // Its last owner is still dying, or another program has the door.
                    Err(error) if error.kind() == ErrorKind::AddrInUse => {
                        without_listener = Some(Slot { number, socket, listener: None });
                    }
                    listener => return Ok(Slot { number, socket, listener: listener.ok() }),
                }
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) if error.kind() != ErrorKind::AddrNotAvailable => {
                return Err(status_of(error));
            }
            _ => return Err(Status::LOOPBACK_DOWN),
        }
    }
    without_listener.ok_or_else(|| match bind(local::UNUSED.into()) {
        Ok(_) => Status::TOO_MANY_PROCESSES,
        Err(_) => Status::ROCE_PORT_IN_USE,
    })
}

/// Binding alone proves nothing in a namespace that has no addresses at all.
fn has_loopback() -> bool {
    let probe = probe_route((Ipv4Addr::UNSPECIFIED, 0).into(), (local::UNUSED, UDP_PORT).into());
    probe != Err(Status::NETWORK_UNREACHABLE)
}
