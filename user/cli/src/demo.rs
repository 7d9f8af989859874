//! `winverbs demo`: a short tour of two processes and the connections between them.

use std::path::Path;
use std::time::Duration;

use serde_json::json;
use winverbs::{Counter, HostKind, LinkKind, Provider};

use crate::address::Address;
use crate::bench::{Operation, Report, Run, bandwidth, connect, latency};
use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use crate::partner::Partner;
use crate::transfer::{self, Transferred};
use crate::units;

const EACH_MEASUREMENT: Duration = Duration::from_millis(600);

pub(crate) fn run(provider: &Provider, output: &Output) -> Result<()> {
    Partner::for_a_file_and_benchmarks()?.attend(|partner| tour(provider, partner, output))
}

fn tour(provider: &Provider, partner: &Partner, output: &Output) -> Result<()> {
    let row = |label: &str, figure: &str, remark: &str| {
        output.line(&format!("  {label:<12}{figure:>13}   {remark}"));
    };
    let (own_id, host) = (std::process::id(), provider.host());
    output.line(&format!("Process {own_id} connects to process {} by RDMA:", partner.id()));
    let adapter = match host {
        HostKind::Embedded => "embedded driver",
        HostKind::System => "machine's own RDMA device",
        _ => "installed driver",
    };
    output.line(&format!("both are on {}, with the {adapter}.", partner.bench.ip()));
    output.line("");

    let file = send_this_program(provider, partner, output)?;
    let time = units::time(units::microseconds(file.time));
    row(
        "file",
        &units::bytes(file.bytes),
        &format!("this program, by RDMA write, in {time}; identical"),
    );

    let peer = &Address::Numeric(partner.bench);
    let run = Run { provider, peer, duration: EACH_MEASUREMENT, processor: None };
    let (link, figure, remark) =
        match (host != HostKind::System).then(|| run.link_kind()).transpose()? {
            None => {
                ("device", "device", "WINVERBS_HOST=embedded measures the software adapter instead")
            }
            Some(LinkKind::SharedMemory) => {
                ("shared_memory", "shared memory", "WINVERBS_LINK=udp measures UDP instead")
            }
            _ => ("udp", "UDP", "RoCEv2, as between two machines"),
        };
    row("link", figure, remark);

    let latency = latency::measure(&run, Operation::Send, 8, false)?;
    let [median, p99] = [0.5, 0.99].map(|quantile| units::time(latency.timings.quantile(quantile)));
    row("latency", &median, &format!("8-byte sends, one way, median; 99% within {p99}"));

    let bandwidth = bandwidth::measure(&run, Operation::Write, 1 << 20, bandwidth::IN_FLIGHT)?;
    let remark =
        format!("1 MiB writes, {} in all; read back and checked", units::bytes(bandwidth.bytes()));
    row("bandwidth", &units::rate(bandwidth.bytes_per_second()), &remark);

    let rate = connect::measure(&run, connect::IN_FLIGHT)?;
    row(
        "connections",
        &format!("{:.0}/s", rate.per_second()),
        "each with its own queues and memory, made and ended",
    );

    if host != HostKind::System {
        let counters = provider.counters()?;
        let [sent, received] =
            [Counter::PacketsSent, Counter::PacketsReceived].map(|one| counters.get(one));
        output.line("");
        output.line(&format!("This process sent {sent} packets and received {received}."));
    }
    if cfg!(debug_assertions) {
        output.line("This is a debug build; --release is faster.");
    }
    output.line("");
    output.line("To move a file of your own, here or between two machines:");
    output.line("  winverbs recv --listen 127.0.0.1:7471 FOLDER");
    output.line("  winverbs send FILE 127.0.0.1:7471");
    output.event(&json!({
        "event": "demo",
        "host": host.to_string(),
    "link": link,
        "file": file.to_json("sent"),
        "latency": latency.to_json(),
        "bandwidth": bandwidth.to_json(),
        "connect": rate.to_json(),
    }));
    Ok(())
}

fn send_this_program(
    provider: &Provider,
    partner: &Partner,
    output: &Output,
) -> Result<Transferred> {
    let program = std::env::current_exe()
        .map_err(|error| Failure::io(Kind::File, "find this program", &error))?;
    let sent = transfer::send(
        provider,
        &program,
        &Address::Numeric(partner.files),
        output.progress_bar(),
    )?;
    let copy = partner.folder().join(program.file_name().unwrap_or_default());
    let read = |path: &Path| {
        std::fs::read(path).map_err(|error| transfer::file_failure("read", path, &error))
    };
    if read(&program)? != read(&copy)? {
        return Err(Failure::new(Kind::Corrupt, "the file that arrived differs from the one sent"));
    }
    Ok(sent)
}
