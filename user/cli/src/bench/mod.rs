//! `winverbs bench`.

pub(crate) mod bandwidth;
pub(crate) mod connect;
pub(crate) mod latency;
mod pace;
mod rate;
pub(crate) mod rds;
mod session;
mod stream;

use std::time::Duration;

use serde_json::Value;
use winverbs::Provider;

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::greeting::Service;
use crate::output::Output;
use crate::partner::Partner;
use crate::server::{Server, Side};
use crate::units;
use Verbs::{Bandwidth, Connect, Latency, Rate};
use rate::{MOST_LIST, MOST_QUEUE_PAIRS, Spread};
use session::{MOST_BYTES, MOST_IN_FLIGHT};
pub(crate) use session::{Operation, Run, serve};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    Verbs(Verbs),
    /// Send RDS messages, and RDMA writes under each notification semantics
    Rds(rds::Arguments),
    /// Compare a byte stream with TCP on loopback: the round trip, and the throughput
    Stream(stream::Arguments),
}

#[derive(clap::Subcommand)]
pub(crate) enum Verbs {
    /// Time one message at a time: half of a ping-pong, or a whole read
    Latency {
        /// The operation
        #[arg(long, default_value = "send", conflicts_with = "listen")]
        op: Operation,
        /// Bytes in each message, up to 64M
        #[arg(long, default_value = "8", value_parser = units::parse_size::<MOST_BYTES>, conflicts_with = "listen")]
        size: usize,
        /// With --op write: only watch memory, and do not poll for each write's completion first
        #[arg(long, conflicts_with = "listen")]
        unsignalled: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Move data one way as fast as it goes
    Bandwidth {
        /// The operation
        #[arg(long, default_value = "write", conflicts_with = "listen")]
        op: Operation,
        /// Bytes in each message, up to 64M
        #[arg(long, default_value = "1M", value_parser = units::parse_size::<MOST_BYTES>, conflicts_with = "listen")]
        size: usize,
        /// Messages in flight
        #[arg(long, value_name = "COUNT", default_value_t = bandwidth::IN_FLIGHT, value_parser = up_to(MOST_IN_FLIGHT), conflicts_with = "listen")]
        in_flight: usize,
        #[command(flatten)]
        common: Common,
    },
    /// Send small messages in lists, over one queue pair or many
    Rate {
        /// Bytes in each message, up to 64M
        #[arg(long, default_value = "64", value_parser = units::parse_size::<MOST_BYTES>, conflicts_with = "listen")]
        size: usize,
        /// Messages in each post
        #[arg(long, value_name = "COUNT", default_value_t = 32, value_parser = up_to(MOST_LIST), conflicts_with = "listen")]
        list: usize,
        /// Connections, which take the lists in turn
        #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = up_to(MOST_QUEUE_PAIRS), conflicts_with = "listen")]
        queue_pairs: usize,
        #[command(flatten)]
        common: Common,
    },
    /// Make and end whole connections, each with its own PD, CQ, QP and MR
    Connect {
        /// Connections in flight
        #[arg(long, value_name = "COUNT", default_value_t = connect::IN_FLIGHT, value_parser = up_to(MOST_IN_FLIGHT), conflicts_with = "listen")]
        in_flight: usize,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
#[command(after_help = "With no address and no --listen, a second process here is the other end.
A listener serves latency, bandwidth, rate and connect alike.")]
pub(crate) struct Common {
    #[command(flatten)]
    side: Side,
    /// How long to measure, after a warm-up of a tenth as long
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::parse_duration, conflicts_with = "listen")]
    duration: Duration,
    /// Pin the client's measuring thread to processor A, and the server's to B
    #[arg(long, value_name = "A,B", value_parser = parse_processors)]
    cpus: Option<(usize, usize)>,
}

fn up_to(most: usize) -> clap::builder::RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

fn parse_processors(text: &str) -> std::result::Result<(usize, usize), &'static str> {
    let pair = text.split_once(',').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    pair.ok_or("give two processor numbers, such as 0,1")
}

/// The result of a benchmark.
pub(crate) trait Report {
    fn to_json(&self) -> Value;

    fn lines(&self) -> Vec<String>;
}

pub(crate) fn run(provider: &Provider, command: &Command, output: &Output) -> Result<()> {
    match command {
        Command::Verbs(command) => run_verbs(provider, command, output),
        Command::Rds(arguments) => rds::run(provider, arguments, output),
        Command::Stream(arguments) => stream::run(provider, arguments, output),
    }
}

fn run_verbs(provider: &Provider, command: &Verbs, output: &Output) -> Result<()> {
    if matches!(command, Latency { unsignalled: true, op, .. } if *op != Operation::Write) {
        return Err(Failure::new(Kind::Usage, "--unsignalled needs --op write"));
    }
    let (Latency { common, .. }
    | Bandwidth { common, .. }
    | Rate { common, .. }
    | Connect { common, .. }) = command;
    let Side { peer, listen, local_only } = &common.side;
    let (processor, server_processor) = common.cpus.unzip();
    if peer.is_none() {
        session::check_processor(server_processor)?;
    }
    if let Some(address) = listen {
        let server = Server::listen(provider, address, *local_only, Service::Bench, Some(output))?;
        return server
            .serve_each(|request| serve(provider, request, *local_only, server_processor));
    }

    session::check_processor(processor)?;
    let measure_against = |peer: &Address| {
        measure(&Run { provider, peer, duration: common.duration, processor }, command, output)
    };
    match peer {
        Some(peer) => measure_against(peer),
        None => Partner::for_benchmarks(server_processor)?
            .attend(|partner| measure_against(&Address::Numeric(partner.bench))),
    }
}

fn measure(run: &Run<'_>, command: &Verbs, output: &Output) -> Result<()> {
    let report: &dyn Report = match *command {
        Latency { op, size, unsignalled, .. } => &latency::measure(run, op, size, unsignalled)?,
        Bandwidth { op, size, in_flight, .. } => &bandwidth::measure(run, op, size, in_flight)?,
        Rate { size, list, queue_pairs, .. } => {
            &rate::measure(run, size, Spread { list, queue_pairs })?
        }
        Connect { in_flight, .. } => &connect::measure(run, in_flight)?,
    };
    output.event(&report.to_json());
    report.lines().iter().for_each(|line| output.line(line));
    Ok(())
}
