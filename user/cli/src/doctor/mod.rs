//! `winverbs doctor`: what stands in the way of a connection, and how to mend it.

mod finding;
mod peer;
mod port;
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(unix, path = "linux.rs")]
mod system;

use serde_json::json;
use winverbs::{HostKind, Provider};

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use finding::{Finding, Level};

/// Discard's. A refusal tells as much as a connection, and disturbs no server.
const UNUSED_PORT: u16 = 9;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A machine to ask too. With a port, also check that something listens there
    #[arg(value_name = "ADDR[:PORT]", value_parser = |text: &str| Address::of_machine(text, UNUSED_PORT))]
    peer: Option<Address>,
}

pub(crate) fn run(arguments: &Arguments, output: &Output) -> Result<()> {
    let (provider, mut problems) = (Provider::open(), 0);
    let mut report = |finding: Finding| {
        problems += usize::from(finding.level == Level::Problem);
        print(&finding, output);
    };
    report(host(&provider));
    let kind = provider.as_ref().ok().map(Provider::host);
    system::findings(kind).into_iter().for_each(&mut report);
    match &provider {
        Ok(provider) if kind == Some(HostKind::System) => report(locked_memory(provider)),
        _ => report(port::finding(provider.as_ref().ok())),
    }
    if let Ok(provider) = &provider {
        report(devices(provider)?);
        let addresses = arguments.peer.iter().map(|peer| peer.look_up(provider));
        for address in addresses.collect::<Result<Vec<_>>>()?.concat() {
            report(peer::finding(provider, address, address.port() != UNUSED_PORT)?);
        }
    }
    match problems {
        0 => output.check(),
        1 => Err(Failure::new(Kind::Other, "there is a problem")),
        _ => Err(Failure::new(Kind::Other, format!("there are {problems} problems"))),
    }
}

fn print(Finding { check, level, detail, remedy }: &Finding, output: &Output) {
    let level = match level {
        Level::Fine => "ok",
        Level::Warning => "warning",
        Level::Problem => "problem",
    };
    let event = json!({"event": "finding", "check": check, "level": level, "detail": detail, "remedy": remedy});
    output.report(&event, &format!("{level:<8}{check}: {detail}"));
    remedy.iter().for_each(|remedy| output.line(&format!("        remedy: {remedy}")));
}

fn host(provider: &winverbs::Result<Provider>) -> Finding {
    let (host, why) = match provider {
        Ok(provider) => (provider.host(), provider.host_reason()),
        Err(error) => {
            return Finding::problem(
                "host",
                error.to_string(),
                "mend that, and see the other findings for its cause",
            );
        }
    };
    Finding::fine(
        "host",
        format!("winverbs {} uses the {host} host, because {why}", env!("CARGO_PKG_VERSION")),
    )
}

/// Many systems allow 8 MiB, which a few connections with large buffers use up.
fn locked_memory(provider: &Provider) -> Finding {
    const CHECK: &str = "locked memory";
    match provider.limits().locked_bytes {
        None => Finding::fine(CHECK, "there is no limit"),
        Some(bytes) => Finding::warning(
            CHECK,
            format!("a process may register {} in all", crate::units::bytes(bytes)),
            "`ulimit -l unlimited`, or raise `memlock` in /etc/security/limits.conf",
        ),
    }
}

fn devices(provider: &Provider) -> Result<Finding> {
    let mut usable = Vec::new();
    let devices = provider.devices()?;
    for (device, number) in
        devices.iter().flat_map(|it| (1..=it.port_count()).map(move |port| (it, port)))
    {
        let addresses =
            device.gids(number)?.into_iter().flatten().filter(|address| !address.is_loopback());
        let (addresses, port) =
            (Vec::from_iter(addresses.map(|it| it.to_string())), device.query_port(number)?);
        if port.is_active && !addresses.is_empty() {
            usable.push(format!(
                "{} has {}, and MTU {}",
                device.name(),
                addresses.join(", "),
                port.mtu
            ));
        }
    }
    Ok(match usable.is_empty() {
        true => Finding::warning(
            "devices",
            "only loopback works, so no other machine can be reached",
            "bring a network interface up, and give it an address",
        ),
        false => Finding::fine("devices", usable.join("; ")),
    })
}
