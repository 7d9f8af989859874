//! Whether a peer answers, and what it is.

use std::net::SocketAddr;
use std::time::Instant;

use winverbs::{ConnectParams, ErrorKind, HostKind, Provider, Rejection};

use super::finding::Finding;
use crate::failure::Result;
use crate::greeting::Service;
use crate::link::{ANSWER_TIME, Queues};
use crate::{interrupt, units};

const CHECK: &str = "peer";

/// It asks as `winverbs ping` does, and goes no further than the reply.
pub(super) fn finding(
    provider: &Provider,
    peer: SocketAddr,
    should_listen: bool,
) -> Result<Finding> {
    let endpoint = match provider.resolve(peer) {
        Ok(endpoint) => endpoint,
        Err(error) => {
            return Ok(Finding::problem(
                CHECK,
                error.to_string(),
                "check the address, and this machine's routes",
            ));
        }
    };
    let (Queues { qp, endpoint, .. }, greeting) =
        (&Queues::new(endpoint, 1)?, Service::Ping.greeting(&1_u32.to_be_bytes()));
    let (params, start) = (ConnectParams::new().private_data(&greeting), Instant::now());
    let reply = interrupt::within(ANSWER_TIME, endpoint.start_request(qp, &params)?)?;
    let time = units::time(units::microseconds(start.elapsed()));
    let is_own = endpoint.local_address()?.ip() == peer.ip();
    let what = match endpoint.peer()?.is_winverbs {
        _ if is_own => "this machine",
        true => "WinVerbs",
        // The kernel does not show us the mark.
        false if provider.host() == HostKind::System => "an RDMA device, or WinVerbs",
        false => "Soft-RoCE, a card, or the first release of WinVerbs",
    };
    let (answers, port) = (format!("{} answers in {time}, and is {what}", peer.ip()), peer.port());
    let Err(error) = reply else {
        return Ok(Finding::fine(CHECK, format!("{answers}; a program listens on port {port}")));
    };
    Ok(match (error.rejection().map(Rejection::reason), error.kind()) {
        (Some(_), _) if !should_listen => Finding::fine(CHECK, answers),
        (Some(Rejection::BY_APPLICATION), _) => Finding::fine(
            CHECK,
            format!("{answers}; another program than `winverbs ping` listens on port {port}"),
        ),
        (Some(Rejection::NO_LISTENER), _) => Finding::problem(
            CHECK,
            format!("{answers}, but nothing listens on port {port}"),
            "start the server there first, and check the port",
        ),
        (Some(_), _) => Finding::problem(
            CHECK,
            format!("{answers}, but {error}"),
            "check the server, and both links' MTUs",
        ),
        (None, ErrorKind::Refused) => Finding::problem(
            CHECK,
            format!("{} is up, but its UDP port 4791 is closed", peer.ip()),
            "start a WinVerbs server there, or add Soft-RoCE with `rdma link add rxe0 type rxe netdev INTERFACE`",
        ),
        (None, ErrorKind::AddressInUse) => {
            Finding::problem(CHECK, error.to_string(), "free UDP port 4791 on this machine")
        }
        (None, _) => Finding::problem(
            CHECK,
            error.to_string(),
            "check the address, that firewalls pass UDP port 4791 both ways, and that no NAT lies between",
        ),
    })
}
