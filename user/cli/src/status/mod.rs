//! `winverbs status`.

mod rates;
mod table;
mod watch;

use std::fmt::Debug;
use std::time::Duration;

use serde_json::{Value, json};
use winverbs::{Counters, HostKind, ListenerStatus, ProcessStatus, Provider, QpStatus};

use crate::failure::Result;
use crate::output::Output;
use crate::{interrupt, units};

const SILENT: &str = "it does not answer, and may be stopped";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Go on, and show the packets a second that each sends, receives and sends again
    #[arg(short, long)]
    watch: bool,
    /// The time between reports
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = parse_interval, requires = "watch")]
    interval: Duration,
    /// Reports to make; 0 goes on until Ctrl-C
    #[arg(short, long, default_value_t = 0, requires = "watch")]
    count: u64,
}

/// Every report costs each process some work, so there is a shortest.
fn parse_interval(text: &str) -> std::result::Result<Duration, &'static str> {
    let time = units::parse_duration(&text.to_ascii_lowercase().replace(' ', "")).ok();
    time.filter(|time| *time >= Duration::from_millis(10))
        .ok_or("give a time from 10ms to a day, such as 2, 0.5s or 100ms")
}

pub(crate) fn run(provider: &Provider, arguments: &Arguments, output: &Output) -> Result<()> {
    if arguments.watch {
        return watch::run(provider, arguments, output);
    }
    let (host, processes) = (provider.host(), other_processes(provider)?);
    output.line(&heading(processes.len(), host));
    let described: Vec<_> =
        processes.iter().map(|one| describe_process(one, host, output)).collect();
    output.event(&json!({"event": "status", "host": host.to_string(), "processes": described}));
    Ok(())
}

fn other_processes(provider: &Provider) -> Result<Vec<ProcessStatus>> {
    let provider = provider.clone();
    let mut processes = interrupt::blocking(move || provider.processes())??;
    processes.retain(|process| process.id != Some(std::process::id()));
    Ok(processes)
}

fn heading(processes: usize, host: HostKind) -> String {
    match processes {
        0 => format!("no other process of this user is on the {host} host"),
        1 => format!("1 process on the {host} host"),
        count => format!("{count} processes on the {host} host"),
    }
}

fn title(process: &ProcessStatus) -> String {
    let mut title = format!("process {}", process.id.map_or("?".into(), |id| id.to_string()));
    title.extend(process.program.as_ref().map(|program| format!(" ({program})")));
    title
}

fn describe_process(process: &ProcessStatus, host: HostKind, output: &Output) -> Value {
    let ProcessStatus { id, program, instance, counters, .. } = process;
    let mut title = title(process);
    title.extend((*instance != 0).then(|| format!(", instance {instance}")));
    title.extend(counters.is_none().then(|| format!(": {SILENT}")));
    output.line("");
    output.line(&title);
    // The installed driver's are those of the whole machine.
    let counters = counters.as_ref().filter(|_| host == HostKind::Embedded);
    json!({
        "id": id,
        "program": program,
        "instance": instance,
        "answers": process.counters.is_some(),
        "counters": counters.map(|counters| describe_counters(counters, "  ", output)),
        "listeners": process.listeners.iter().map(|one| describe_listener(one, output)).collect::<Value>(),
        "queue_pairs": process.queue_pairs.iter().map(|one| describe_qp(one, output)).collect::<Value>(),
    })
}

fn describe_listener(listener: &ListenerStatus, output: &Output) -> Value {
    let ListenerStatus { address, is_local_only, waiting, .. } = listener;
    let (space, reach) = (name(listener.space), if *is_local_only { ", local only" } else { "" });
    output.line(&format!("  listener {address}: {space}{reach}, {waiting} waiting"));
    json!({"address": address.to_string(), "space": space, "local_only": is_local_only, "waiting": waiting})
}

fn describe_qp(qp: &QpStatus, output: &Output) -> Value {
    let (QpStatus { number, device, .. }, kind, state) = (qp, name(qp.kind), name(qp.state));
    output.line(&format!("  QP {number:#08x} on {device}: {kind}, {}", state.replace('_', " ")));
    let path = qp.path.map(|path| {
        let (local, peer, link) = (path.local.to_string(), path.peer.to_string(), name(path.link));
        let (peer_qp, by) = (path.peer_qp, link.replace('_', " "));
        output.line(&format!("    from {local} to QP {peer_qp:#08x} at {peer}, by {by}"));
        json!({"local": local, "peer": peer, "peer_qp": peer_qp, "link": link})
    });
    let counters = describe_counters(&qp.counters, "    ", output);
    json!({"number": number, "device": device, "kind": kind, "state": state, "path": path, "counters": counters})
}

/// People are shown only those that are not zero.
fn describe_counters(counters: &Counters, indent: &str, output: &Output) -> Value {
    let all = || counters.iter().map(|(counter, value)| (name(counter), value));
    let shown = all().filter(|(_, value)| *value != 0);
    let shown: Vec<_> =
        shown.map(|(name, value)| format!("{} {value}", name.replace('_', " "))).collect();
    if !shown.is_empty() {
        output.line(&format!("{indent}{}", shown.join(", ")));
    }
    all().collect()
}

/// `ReadyToSend` gives `ready_to_send`. The library's names are released, so these stay too.
fn name(variant: impl Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}
