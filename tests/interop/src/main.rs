//! The other end of Linux's `rping`, `ucmatose` and `rstream`, and of `rds-peer.c`, on the library.
//!
//! ```text
//! winverbs-interop rping-server ADDRESS:PORT COUNT
//! winverbs-interop rping-client ADDRESS:PORT COUNT SIZE [IDLE_SECONDS]
//! winverbs-interop ucmatose-server|ucmatose-client ADDRESS:PORT CONNECTIONS COUNT SIZE
//! winverbs-interop rstream-server|rstream-client ADDRESS:PORT ITERATIONS COUNT SIZE
//! winverbs-interop rds-server|rds-client LOCAL_IP PEER_IP connect|accept
//! winverbs-interop check-capture FILE SOURCE...
//! ```

mod peer;
mod rds;
mod rping;
mod rstream;
mod ucmatose;

use std::error::Error;
use std::net::IpAddr;
use std::process::ExitCode;
use std::time::Duration;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("winverbs-interop: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Outcome {
    match *arguments {
        ["rping-server", address, count] => rping::serve(address.parse()?, count.parse()?),
        ["rping-client", address, count, size, ref idle @ ..] => {
            let idle = Duration::from_secs(idle.first().map_or(Ok(0), |seconds| seconds.parse())?);
            rping::ping(address.parse()?, count.parse()?, size.parse()?, idle)
        }
        [role @ ("ucmatose-server" | "ucmatose-client"), address, connections, count, size] => {
            let run = if role == "ucmatose-server" { ucmatose::serve } else { ucmatose::join };
            run(address.parse()?, connections.parse()?, count.parse()?, size.parse()?)
        }
        [role @ ("rstream-server" | "rstream-client"), address, iterations, count, size] => {
            let run = if role == "rstream-server" { rstream::serve } else { rstream::join };
            run(address, [iterations.parse()?, count.parse()?, size.parse()?])
        }
        [role @ ("rds-server" | "rds-client"), local, peer, start @ ("connect" | "accept")] => {
            let run = if role == "rds-server" { rds::serve } else { rds::join };
            run(local.parse()?, peer.parse()?, start == "connect")
        }
        ["check-capture", file, ref sources @ ..] => check_capture(file, sources),
        _ => Err("unknown arguments".into()),
    }
}

/// Checks every packet, and requires some from each of `sources`.
fn check_capture(file: &str, sources: &[&str]) -> Outcome {
    let all = winverbs_interop::read_capture(file.as_ref())?;
    for (number, packet) in (1..).zip(&all) {
        packet.check().map_err(|error| format!("packet {number}: {error}"))?;
    }
    for source in sources {
        let source: IpAddr = source.parse()?;
        let theirs: Vec<_> = all.iter().filter(|packet| packet.flow.source == source).collect();
        let segments = theirs.iter().filter(|packet| packet.identification != 0).count();
        println!("{source}: {} packets, {segments} with a non-zero identification", theirs.len());
        if theirs.is_empty() || (source.is_ipv4() && segments == 0) {
            return Err(format!("the capture shows too little of {source}").into());
        }
    }
    Ok(())
}
