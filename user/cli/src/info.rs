//! `winverbs info`.

use serde_json::{Value, json};
use winverbs::{Device, Fabric, Provider};

use crate::failure::Result;
use crate::output::Output;

pub(crate) fn run(provider: &Provider, output: &Output) -> Result<()> {
    let (version, host) = (env!("CARGO_PKG_VERSION"), provider.host().to_string());
    let reason = provider.host_reason();
    output.line(&format!("winverbs {version}, on the {host} host, because {reason}"));
    let mut devices = Vec::new();
    for device in provider.devices()? {
        let (name, interface) = (device.name(), device.interface_index());
        let guid = format!("{:016x}", device.guid());
        output.line("");
        output.line(&format!("{name}: GUID {guid}, interface {interface}"));
        let ports = (1..=device.port_count()).map(|port| describe_port(&device, port, output));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        devices.push(
            json!({"name": name, "guid": guid, "interface_index": interface, "ports": ports}),
        );
    }
    let limits = describe_limits(provider, output);
    output.event(
        &json!({"event": "info", "version": version, "host": host, "host_reason": reason, "devices": devices, "limits": limits}),
    );
    Ok(())
}

fn describe_port(device: &Device, number: u8, output: &Output) -> Result<Value> {
    let port = device.query_port(number)?;
    let state = if port.is_active { "active" } else { "down" };
    let (fabric, lid) = match port.fabric {
        Fabric::InfiniBand => ("InfiniBand", format!(", LID {}", port.lid)),
        Fabric::Iwarp => ("iWARP", String::new()),
        _ => ("RoCE", String::new()),
    };
    output.line(&format!("  port {number}: {state}, MTU {}, {fabric}{lid}", port.mtu));
    let (mut gids, mut pkeys) = (Vec::new(), Vec::new());
    for (index, address) in device.gids(number)?.into_iter().enumerate() {
        let Some(address) = address else { continue };
        output.line(&format!("    GID  {index:<3} {address}"));
        gids.push(json!({"index": index, "address": address.to_string()}));
    }
    for (index, pkey) in device.pkeys(number)?.into_iter().enumerate().filter(|entry| entry.1 != 0)
    {
        output.line(&format!("    pkey {index:<3} {pkey:#06x}"));
        pkeys.push(json!({"index": index, "pkey": pkey}));
    }
    Ok(json!({
        "port": number,
        "active": port.is_active,
        "mtu": port.mtu,
        "fabric": fabric,
        "lid": port.lid,
        "gid_table_length": port.gid_table_length,
        "pkey_table_length": port.pkey_table_length,
        "gids": gids,
        "pkeys": pkeys,
    }))
}

fn describe_limits(provider: &Provider, output: &Output) -> Value {
    let limits = provider.limits();
    output.line("");
    output.line("limits");
    let rows = [
        ("objects", limits.objects, "objects in a provider"),
        ("queue_pairs", limits.queue_pairs, "queue pairs"),
        ("queue_depth", limits.queue_depth, "work requests in a queue"),
        ("cq_depth", limits.cq_depth, "entries in a completion queue"),
        ("segments", limits.segments, "segments in a work request"),
        ("inline_bytes", limits.inline_bytes, "bytes of inline data"),
        ("read_depth", limits.read_depth, "reads in flight on a queue pair"),
        ("message_bytes", limits.message_bytes, "bytes in a message"),
        ("backlog", limits.backlog, "requests waiting at a listener"),
        ("requests", limits.requests, "pending operations of a provider"),
        ("multicast_groups", limits.multicast_groups, "multicast groups"),
        ("group_members", limits.group_members, "queue pairs in a group"),
    ];
    let quotas = [
        ("locked_bytes", limits.locked_bytes, "bytes that a provider locks"),
        ("driver_bytes", limits.driver_bytes, "bytes of the driver's memory for a provider"),
    ];
    let describe = |(field, value, meaning): (_, Option<u64>, _)| {
        value.inspect(|value| output.line(&format!("  {value:>10} {meaning}")));
        (field, value)
    };
    let rows = rows.map(|(field, value, meaning)| (field, Some(value as u64), meaning));
    rows.into_iter().chain(quotas).map(describe).collect()
}
