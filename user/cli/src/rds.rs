//! `winverbs rds`, and what `winverbs bench rds` shares with it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use winverbs::rds::{Event, Socket};
use winverbs::{ErrorKind, Provider};

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use crate::ping::Series;
use crate::{interrupt, units};

/// Of 127.0.0.0/8. Different processes can hold all of these at once.
const LOOPBACK_HOSTS: std::ops::RangeInclusive<u8> = 2..=88;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check that a peer's RDS answers, be it WinVerbs or Linux, or answer others
    Ping(Ping),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("side").args(["peer", "listen"]).required(true))]
pub(crate) struct Ping {
    /// The peer: an IP address or a host name, with no port
    #[arg(value_name = "ADDR", value_parser = parse_host)]
    peer: Option<Address>,
    /// Answer on this address until Ctrl-C, as any program with an RDS socket there does
    #[arg(long, value_name = "ADDR", value_parser = parse_host)]
    listen: Option<Address>,
    /// Pings to send; 0 goes on until Ctrl-C
    #[arg(short, long, default_value_t = 4, conflicts_with = "listen")]
    count: u64,
    /// The pause after each reply
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = units::parse_duration, conflicts_with = "listen")]
    interval: Duration,
    /// How long to wait for each reply
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::parse_duration, conflicts_with = "listen")]
    timeout: Duration,
}

fn parse_host(text: &str) -> std::result::Result<Address, &'static str> {
    const FORMS: &str = "write it as 192.0.2.1, 2001:db8::1 or a host name, with no port";
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_ipv6 = bare.is_some() || text.contains(':');
    let with_port =
        if is_ipv6 { format!("[{}]:0", bare.unwrap_or(text)) } else { format!("{text}:0") };
    with_port.parse().map_err(|_| FORMS)
}

pub(crate) fn run(provider: &Provider, command: &Command, output: &Output) -> Result<()> {
    let Command::Ping(arguments) = command;
    match (&arguments.peer, &arguments.listen) {
        (Some(peer), _) => {
            let (socket, peer) = peer.try_each(provider, |one| bind_towards(provider, one))?;
            let Ping { count, interval, timeout, .. } = *arguments;
            let series = Series { peer: peer.ip().to_string(), size: 0, count, interval };
            let idle =
                |socket: &mut Socket, end| Ok(receive_until(socket, &mut [], end)?.is_some());
            series.run(output, socket, |socket, _| exchange(socket, peer, timeout), idle).map(drop)
        }
        (None, Some(address)) => {
            let socket = listen(provider, address, output)?;
            loop {
                receive_until(&socket, &mut [], Instant::now() + interrupt::TICK)?;
            }
        }
        (None, None) => unreachable!("the parser requires one"),
    }
}

pub(crate) fn listen(provider: &Provider, address: &Address, output: &Output) -> Result<Socket> {
    let socket = address.try_each(provider, |one| Socket::bind(provider, one).map_err(explain))?;
    output.listening(socket.local_address());
    Ok(socket)
}

/// A socket that can reach `peer`, and that peer.
pub(crate) fn bind_towards(provider: &Provider, peer: SocketAddr) -> Result<(Socket, SocketAddr)> {
    if peer.ip().is_unspecified() || peer.ip().is_multicast() || peer.ip() == Ipv4Addr::BROADCAST {
        return Err(Failure::new(Kind::Address, format!("{} is not one machine", peer.ip())));
    }
    if peer.is_ipv4() && peer.ip().is_loopback() {
        return Ok((bind_on_loopback(provider, Some(peer.ip()))?, peer));
    }
    let mut any_port = peer;
    any_port.set_port(1);
    let mut source = provider.resolve(any_port)?.local_address()?;
    source.set_port(0);
    Ok((Socket::bind(provider, source).map_err(explain)?, peer))
}

/// A socket on an address that no other process holds.
pub(crate) fn bind_on_loopback(provider: &Provider, avoid: Option<IpAddr>) -> Result<Socket> {
    // From the top, as people pick from the bottom.
    let addresses = LOOPBACK_HOSTS.rev().map(|host| IpAddr::from([127, 0, 0, host]));
    let mut attempts =
        addresses.filter(|ip| Some(*ip) != avoid).map(|ip| Socket::bind(provider, (ip, 0).into()));
    let is_taken = |error: &winverbs::Error| error.kind() == ErrorKind::AddressInUse;
    let bound = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken));
    let all_taken = "other processes hold RDS on all of 127.0.0.2 to 127.0.0.88";
    Ok(bound.ok_or_else(|| Failure::new(Kind::AddressInUse, all_taken))??)
}

fn explain(error: winverbs::Error) -> Failure {
    match error.kind() {
        ErrorKind::InvalidInput => Failure::new(Kind::Address, error.to_string()),
        _ => error.into(),
    }
}

/// The next event, unless Ctrl-C or the deadline comes first.
pub(crate) fn receive_until(
    socket: &Socket,
    buffer: &mut [u8],
    deadline: Instant,
) -> Result<Option<Event>> {
    loop {
        interrupt::check()?;
        let left = deadline.saturating_duration_since(Instant::now());
        match socket.receive(buffer, left.min(interrupt::TICK)) {
            Err(error) if error.kind() == ErrorKind::TimedOut && left.is_zero() => return Ok(None),
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            event => return Ok(Some(event?)),
        }
    }
}

/// RDS repeats a ping until it arrives, so one that is not answered ends the command.
fn exchange(socket: &Socket, peer: SocketAddr, timeout: Duration) -> Result<Duration> {
    let start = Instant::now();
    socket.send_to(&[], peer, timeout)?;
    while let Some(event) = receive_until(socket, &mut [], start + timeout)? {
        let is_reply = |from: SocketAddr| (from.ip(), from.port()) == (peer.ip(), 0);
        if matches!(event, Event::Message(message) if is_reply(message.source)) {
            return Ok(start.elapsed());
        }
    }
    let kind = if socket.usage()?.connects == 0 { Kind::Unreachable } else { Kind::PeerLost };
    Err(Failure::new(kind, format!("RDS on {} has not replied for {timeout:?}", peer.ip()))
        .hint("run `winverbs rds ping --listen ADDR` there, or on Linux `modprobe rds_rdma`"))
}
