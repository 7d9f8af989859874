//! What every `--listen` shares.

use std::net::SocketAddr;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use serde_json::json;
use winverbs::{Endpoint, ErrorKind, ListenOptions, Listener, Provider};

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::greeting::{Fields, Service};
use crate::interrupt;
use crate::link::{Link, Queues};
use crate::output::{Output, escaped};

/// The arguments of a command that can be either end.
#[derive(clap::Args)]
pub(crate) struct Side {
    /// The listener: an IPv4 address, [an IPv6 address] or a host name, and its port
    #[arg(value_name = "ADDR:PORT", value_parser = Address::of_peer, conflicts_with_all = ["listen", "local_only"])]
    pub(crate) peer: Option<Address>,
    /// Serve clients here until Ctrl-C; port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT")]
    pub(crate) listen: Option<Address>,
    /// Serve only programs on this machine
    #[arg(long, requires = "listen")]
    pub(crate) local_only: bool,
}

pub(crate) struct Server<'a> {
    listener: Listener,
    service: Service,
    /// Where to tell of clients.
    log: Option<&'a Output>,
}

/// A client's request for the server's service.
pub(crate) struct Request {
    pub(crate) endpoint: Endpoint,
    service: Service,
    terms: Vec<u8>,
}

impl<'a> Server<'a> {
    pub(crate) fn listen(
        provider: &Provider,
        address: &Address,
        local_only: bool,
        service: Service,
        log: Option<&'a Output>,
    ) -> Result<Self> {
        let listener = address.try_each(provider, |one| listen_on(provider, one, local_only))?;
        log.inspect(|log| log.listening(listener.local_address()));
        Ok(Self { listener, service, log })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.listener.local_address()
    }

    /// Turns away clients of other services until one of this service comes.
    pub(crate) fn next_request(&self) -> Result<(SocketAddr, Request)> {
        loop {
            interrupt::check()?;
            let endpoint = interrupt::within(Duration::MAX, self.listener.start_next_request()?)??;
            let (peer, greeting) = (endpoint.peer_address()?, endpoint.peer()?.private_data);
            let terms = self.service.terms(&greeting).map(|terms| terms.0.to_vec());
            let is_stray = terms.is_none();
            let request =
                Request { endpoint, service: self.service, terms: terms.unwrap_or_default() };
            if !is_stray {
                return Ok((peer, request));
            }
            self.turn_away(peer, &request, &self.service.mismatch(&greeting));
        }
    }

    /// Serves each client on a thread of its own, until Ctrl-C.
    pub(crate) fn serve_each(&self, serve: impl Fn(Request) -> Result<()> + Sync) -> Result<()> {
        let (serve, most) = (&serve, self.service.most_clients());
        thread::scope(|scope| {
            let mut sessions: Vec<ScopedJoinHandle<'_, ()>> = Vec::new();
            loop {
                let (peer, request) = self.next_request()?;
                sessions.retain(|session| !session.is_finished());
                if sessions.len() >= most {
                    self.turn_away(peer, &request, &format!("it has {most} clients already"));
                    continue;
                }
                self.note(peer, "connected", None);
                let session = move || match serve(request) {
                    Ok(()) => self.note(peer, "left", None),
                    Err(failure) if failure.kind == Kind::Interrupted => {}
                    Err(failure) => self.note(peer, "failed", Some(&failure.message)),
                };
                match thread::Builder::new().spawn_scoped(scope, session) {
                    Ok(session) => sessions.push(session),
                    Err(error) => {
                        self.note(peer, "failed", Some(&interrupt::no_thread(error).message))
                    }
                }
            }
        })
    }

    pub(crate) fn note(&self, peer: SocketAddr, state: &str, reason: Option<&str>) {
        let Some(log) = self.log else { return };
        let event = json!({"event": "client", "peer": peer.to_string(), "state": state, "reason": reason.map(escaped)});
        let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        log.report(&event, &format!("{peer} {state}{reason}"));
    }

    fn turn_away(&self, peer: SocketAddr, request: &Request, reason: &str) {
        self.note(peer, "rejected", Some(reason));
        request.reject(reason);
    }
}

impl Request {
    /// Reads the client's terms, and tells it why if they will not do.
    pub(crate) fn agree<T>(&self, read: impl FnOnce(Fields<'_>) -> Result<T>) -> Result<T> {
        read(Fields(&self.terms)).inspect_err(|failure| self.reject(&failure.message))
    }

    pub(crate) fn into_queues(self, depth: usize) -> Result<Queues> {
        Queues::new(self.endpoint, depth)
    }

    fn reject(&self, reason: &str) {
        // This fails only if the client has given up already.
        let _ = self.endpoint.reject(&self.service.rejection(reason));
    }
}

/// Repeats a server's `step` until the client ends the session, which it does by disconnecting.
pub(crate) fn until_client_leaves(
    mut link: Link,
    mut step: impl FnMut(&mut Link) -> Result<()>,
) -> Result<()> {
    let failure = loop {
        if let Err(failure) = step(&mut link) {
            break failure;
        }
    };
    if failure.kind != Kind::PeerLost || !link.has_peer_left() {
        return Err(failure);
    }
    link.close();
    Ok(())
}

pub(crate) fn listen_on(
    provider: &Provider,
    address: SocketAddr,
    local_only: bool,
) -> Result<Listener> {
    let explain = |error: winverbs::Error, if_in_use| match error.kind() {
        ErrorKind::AddressInUse => Failure::from(error).hint(if_in_use),
        ErrorKind::InvalidInput => Failure::new(Kind::Address, error.to_string())
            .hint("give an address from `winverbs info`; a link-local one needs %INTERFACE"),
        _ => error.into(),
    };
    let endpoint = provider.create_endpoint()?;
    endpoint
        .bind(address)
        .map_err(|error| explain(error, "choose another port, or 0 for a free one"))?;
    endpoint
        .listen(&ListenOptions::new().local_only(local_only))
        .map_err(|error| explain(error, "add --local-only to serve programs on this machine only"))
}
