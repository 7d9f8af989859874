//! One outside address, as one instance sees it.
//!
//! The instance that listens at the address's control address holds its RoCE port, and relays for
//! the others. They keep a stream to it, and race to listen when that ends. Each sends for itself.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use winverbs_framework::network::{Flow, on_interface};
use winverbs_roce::wire::Batch;
use winverbs_roce::{UDP_PORT, cm};

use super::sharer::{DisconnectOnExit, Sharer};
use crate::link::sockets::{Lease, Purpose, Sockets};
use crate::rendezvous::ControlListener;
use crate::sys::{ControlAddress, Listener, Sharing, Stream, Watched, crc32};

pub(crate) struct OutsideAddress {
    /// With RoCE's port.
    address: SocketAddr,
    interface: u32,
    pub(crate) users: usize,
    /// The RoCE port if this instance has held it from the start, which suits stateful firewalls.
    pub(crate) sender: Arc<Lease>,
    role: Role,
    /// The holder, or else all others. The first keeps this instance's disconnect requests.
    sharers: Vec<Sharer>,
    disconnects: HashMap<u32, DisconnectOnExit>,
}

/// The port closes before the listener, so that it is free for the next instance that listens.
enum Role {
    /// Without a listener where the system forbids streams.
    Holder {
        port: Arc<Lease>,
        listener: Option<ControlListener>,
    },
    Client,
    /// The address is changing hands, or another program has taken it.
    Waiting,
}

/// `AddrInUse` means that the port's holder is no instance, or is one in the act of dying.
fn find_role(sockets: &Arc<Sockets>, address: SocketAddr) -> io::Result<(Role, Option<Sharer>)> {
    let listener = match Listener::bind(ControlAddress::Address(address)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let holder = Stream::connect(ControlAddress::Address(address)).ok().map(Sharer::new);
            return Ok((if holder.is_some() { Role::Client } else { Role::Waiting }, holder));
        }
        listener => listener.ok().map(ControlListener::new),
    };
    let port = sockets.lease(Purpose::Bound(address, Sharing::Exclusive))?.into();
    Ok((Role::Holder { port, listener }, None))
}

impl OutsideAddress {
    pub(crate) fn take(
        sockets: &Arc<Sockets>,
        address: SocketAddr,
        interface: u32,
    ) -> io::Result<Self> {
        let (role, holder) = find_role(sockets, address)?;
        let sender = match &role {
            Role::Holder { port, .. } => port.clone(),
            _ => {
                let any_port = on_interface(address.ip(), 0, interface);
                sockets.lease(Purpose::Bound(any_port, Sharing::Exclusive))?.into()
            }
        };
        let sharers = holder.into_iter().collect();
        Ok(Self {
            address,
            interface,
            users: 0,
            sender,
            role,
            sharers,
            disconnects: HashMap::new(),
        })
    }

    /// Tells whether the control thread has to send the rest.
    pub(crate) fn set_disconnect(
        &mut self,
        connection: u32,
        disconnect: Option<DisconnectOnExit>,
    ) -> bool {
        let earlier = match disconnect {
            Some(disconnect) => self.disconnects.insert(connection, disconnect),
            None => self.disconnects.remove(&connection),
        };
        let keeper = self.sharers.first_mut().filter(|_| earlier.or(disconnect).is_some());
        keeper.is_some_and(|keeper| {
            keeper.note_change(connection);
            !keeper.flush(&self.disconnects)
        })
    }

    pub(crate) fn watched(&self) -> impl Iterator<Item = Watched> {
        let listener = match &self.role {
            Role::Holder { listener: Some(listener), .. } => listener.watched(),
            _ => None,
        };
        self.sharers.iter().map(|sharer| sharer.stream.watched()).chain(listener)
    }

    /// Tells whether it must be served again soon, even if nothing happens.
    pub(crate) fn serve(&mut self, sockets: &Arc<Sockets>, ready: &[Watched]) -> bool {
        let keeper = self.sharers.first().map(|sharer| sharer.stream.watched());
        let has_gone = |one: &mut Sharer| ready.contains(&one.stream.watched()) && !one.receive();
        let gone: Vec<_> = self.sharers.extract_if(.., has_gone).collect();
        let mut is_unsettled = false;
        match &mut self.role {
            Role::Holder { listener: Some(listener), .. } => {
                self.sharers
                    .extend(listener.admit(self.sharers.len()).into_iter().map(Sharer::new));
                is_unsettled = listener.watched().is_none();
            }
            Role::Client | Role::Waiting if self.sharers.is_empty() => {
                let (role, holder) =
                    find_role(sockets, self.address).unwrap_or((Role::Waiting, None));
                is_unsettled = matches!(role, Role::Waiting);
                self.role = role;
                self.sharers.extend(holder);
            }
            _ => {}
        }
        // After the race for the port, so that the answers find it open.
        gone.iter()
            .flat_map(|sharer| sharer.disconnects.values())
            .for_each(|disconnect| self.send_disconnect(disconnect));
        if let Some(first) = self.sharers.first_mut() {
            if Some(first.stream.watched()) != keeper {
                self.disconnects.keys().for_each(|connection| first.note_change(*connection));
            }
            is_unsettled |= !first.flush(&self.disconnects);
        }
        is_unsettled
    }

    /// It is sent once: its owner is dead, so nobody repeats it or learns of a failure.
    fn send_disconnect(&self, disconnect: &DisconnectOnExit) {
        let (udp, mut buffer) = (self.sender.udp(), [0; 512]);
        let flow = Flow {
            source: self.address.ip(),
            destination: disconnect.peer(),
            source_port: udp.address().port(),
            destination_port: UDP_PORT,
        };
        let mut batch = Batch::new(&mut buffer, 1);
        batch.push_bytes(&cm::headers(disconnect.pkey), &disconnect.message);
        let packet = batch.sizes().seal(crc32, &flow, &mut buffer);
        let _ = udp.send(
            on_interface(disconnect.peer(), UDP_PORT, self.interface),
            packet,
            packet.len(),
        );
    }
}
