//! CM messages that one instance leaves with another, to be sent when it dies.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::net::IpAddr;

use winverbs_abi::Gid;
use winverbs_roce::cm::Mad;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::sys::Stream;

/// For each other instance. The peers of connections beyond this are not told.
const MOST_KEPT: usize = 4096;
const READS_PER_TURN: usize = 256;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DisconnectOnExit {
    connection: u32,
    pub(crate) pkey: u16,
    /// Zero withdraws the connection's request.
    is_present: u16,
    peer: [u8; 16],
    pub(crate) message: Mad,
}

impl DisconnectOnExit {
    pub(crate) fn new(connection: u32, peer: IpAddr, pkey: u16, message: Mad) -> Self {
        Self { connection, pkey, is_present: 1, peer: Gid::from(peer).bytes, message }
    }

    pub(crate) fn peer(&self) -> IpAddr {
        Gid { bytes: self.peer }.address()
    }
}

/// Another instance on the same outside address: the holder, or one that it relays for.
pub(crate) struct Sharer {
    pub(crate) stream: Stream,
    pub(crate) disconnects: HashMap<u32, DisconnectOnExit>,
    incoming: DisconnectOnExit,
    incoming_bytes: usize,
    /// Our connections whose requests it has yet to be sent. It may be stopped, so no send waits.
    unsent: BTreeSet<u32>,
    outgoing: Vec<u8>,
}

impl Sharer {
    pub(crate) fn new(stream: Stream) -> Self {
        let (disconnects, unsent, outgoing) = Default::default();
        Self {
            stream,
            disconnects,
            incoming: DisconnectOnExit::new_zeroed(),
            incoming_bytes: 0,
            unsent,
            outgoing,
        }
    }

    pub(crate) fn note_change(&mut self, connection: u32) {
        self.unsent.insert(connection);
    }

    /// Sends what the stream takes, and tells whether that was everything.
    pub(crate) fn flush(&mut self, own: &HashMap<u32, DisconnectOnExit>) -> bool {
        loop {
            if self.outgoing.is_empty() {
                let Some(connection) = self.unsent.pop_first() else { return true };
                let withdrawal = DisconnectOnExit { connection, ..DisconnectOnExit::new_zeroed() };
                self.outgoing.extend(own.get(&connection).unwrap_or(&withdrawal).as_bytes());
            }
            let Ok(sent) = self.stream.send(&self.outgoing) else { return false };
            self.outgoing.drain(..sent);
        }
    }

    /// Takes what has come, and tells whether the other instance is still there.
    pub(crate) fn receive(&mut self) -> bool {
        for _ in 0..READS_PER_TURN {
            match self.stream.receive(&mut self.incoming.as_mut_bytes()[self.incoming_bytes..]) {
                Ok(0) => return false,
                Ok(bytes) => {
                    self.incoming_bytes =
                        (self.incoming_bytes + bytes) % size_of::<DisconnectOnExit>()
                }
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
            if self.incoming_bytes == 0 {
                self.disconnects.remove(&self.incoming.connection);
                if self.incoming.is_present != 0 && self.disconnects.len() < MOST_KEPT {
                    self.disconnects.insert(self.incoming.connection, self.incoming);
                }
            }
        }
        true
    }
}
