//! What only Linux has to be asked.

use std::fs::read_to_string;
use std::path::Path;

use winverbs::HostKind;

use super::finding::Finding;

/// Enough for many senders on this machine, and for 1 Gbit/s over a path of 20 ms.
const WANTED_BUFFER_BYTES: u64 = 4 << 20;

pub(super) fn findings(host: Option<HostKind>) -> Vec<Finding> {
    // A device's packets pass through no socket.
    let buffers = (host != Some(HostKind::System)).then(buffers);
    [firewall()].into_iter().chain(buffers).collect()
}

/// Only root may read the rules, so this looks for the two usual managers.
fn firewall() -> Finding {
    let is_ufw = read_to_string("/etc/ufw/ufw.conf")
        .is_ok_and(|text| text.lines().any(|line| line == "ENABLED=yes"));
    let (name, command) = match (is_ufw, Path::new("/run/firewalld").exists()) {
        (true, _) => ("ufw", "ufw allow 4791/udp"),
        (_, true) => ("firewalld", "firewall-cmd --add-port=4791/udp"),
        _ => {
            return Finding::fine(
                "firewall",
                "neither ufw nor firewalld is on; other rules were not read",
            );
        }
    };
    Finding::warning(
        "firewall",
        format!("{name} is on, and may keep other machines out"),
        format!("as root: {command}"),
    )
}

fn buffers() -> Finding {
    const CHECK: &str = "socket buffers";
    let limit = |name| {
        read_to_string(format!("/proc/sys/net/core/{name}")).ok()?.trim().parse::<u64>().ok()
    };
    let remedy =
        format!("as root: sysctl net.core.rmem_max={0} net.core.wmem_max={0}", WANTED_BUFFER_BYTES);
    match limit("rmem_max").zip(limit("wmem_max")) {
        Some((receive, send)) if receive.min(send) >= WANTED_BUFFER_BYTES => {
            Finding::fine(CHECK, format!("up to {receive} bytes to receive, and {send} to send"))
        }
        Some((receive, send)) => Finding::warning(
            CHECK,
            format!(
                "only {receive} bytes to receive and {send} to send, so long paths are slow, and many senders at once lose packets"
            ),
            remedy,
        ),
        None => Finding::warning(
            CHECK,
            "their limits cannot be read from here",
            format!("outside any container, {remedy}"),
        ),
    }
}
