//! Listening and resolving by name.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::{Endpoint, Error, ErrorKind, Listener, Provider, Result};

impl Provider {
    /// Like [`listen`](Self::listen), on a text such as `localhost:7471`. Of a name's addresses it takes
    /// the first that this machine has, and IPv4 before IPv6.
    pub fn listen_on(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        first_usable(address, |address| self.listen(address))
    }

    /// Like [`resolve`](Self::resolve), for a text such as `example.org:7471`. Of a name's addresses it
    /// takes the first to which there is a route, and IPv4 before IPv6. Looking a name up blocks.
    pub fn resolve_name(&self, peer: impl ToSocketAddrs) -> Result<Endpoint> {
        first_usable(peer, |peer| self.resolve(peer))
    }
}

/// An endpoint has one peer, so both sides prefer the same family in order to meet.
fn first_usable<T>(
    name: impl ToSocketAddrs,
    attempt: impl Fn(SocketAddr) -> Result<T>,
) -> Result<T> {
    let failure = |kind, cause: String| Error::new(kind, "look up the address", cause);
    let mut addresses =
        Vec::from_iter(name.to_socket_addrs().map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidInput => {
                failure(ErrorKind::InvalidInput, format!("{error}; write HOST:PORT"))
            }
            _ => failure(ErrorKind::NotFound, error.to_string()),
        })?);
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let is_absent = |error: &Error| {
        matches!(error.kind(), ErrorKind::AddressNotAvailable | ErrorKind::Unreachable)
    };
    let mut last = None;
    for address in addresses {
        match attempt(address) {
            Err(error) if is_absent(&error) => last = Some(error),
            result => return result,
        }
    }
    Err(last.unwrap_or_else(|| failure(ErrorKind::NotFound, "the name has none".into())))
}
