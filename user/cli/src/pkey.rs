//! `winverbs pkey`.

use serde_json::json;
use winverbs::{Device, ErrorKind, HostKind, Provider};

use crate::failure::{Failure, Kind, Result};
use crate::output::Output;

const PARTITION: u16 = 0x7FFF;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show the partition tables
    List(Devices),
    /// Put a key in the first empty entry of each table that lacks it
    Add(Change),
    /// Take a key out. Queue pairs that use it stop at once
    Remove(Change),
}

#[derive(clap::Args)]
pub(crate) struct Devices {
    /// One device of `winverbs info`, instead of all
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Change {
    /// In hexadecimal, as in 0x8001. The top bit makes a full member
    #[arg(value_parser = parse)]
    pkey: u16,
    #[command(flatten)]
    devices: Devices,
}

struct Table {
    device: Device,
    port: u8,
    pkeys: Vec<u16>,
}

fn parse(text: &str) -> std::result::Result<u16, &'static str> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let digits = digits.filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
    match digits.and_then(|digits| u16::from_str_radix(digits, 16).ok()) {
        None => Err("a key is 0x and up to four hexadecimal digits, as in 0x8001"),
        Some(pkey) if pkey & PARTITION == 0 => Err("partition 0 is invalid"),
        Some(pkey) => Ok(pkey),
    }
}

pub(crate) fn run(provider: &Provider, command: &Command, output: &Output) -> Result<()> {
    let (Command::List(devices)
    | Command::Add(Change { devices, .. })
    | Command::Remove(Change { devices, .. })) = command;
    let tables = read(provider, devices)?;
    match command {
        Command::List(_) => {}
        _ if provider.host() == HostKind::Embedded => {
            let cause =
                "without the installed driver, each process has a partition table of its own";
            let hint = "start each program with its keys, as in WINVERBS_PKEYS=0xffff,0x8001";
            return Err(Failure::new(Kind::Other, cause).hint(hint));
        }
        Command::Add(change) => add(&tables, change.pkey)?,
        Command::Remove(change) => remove(&tables, change.pkey)?,
    }
    show(&read(provider, devices)?, output);
    Ok(())
}

fn read(provider: &Provider, wanted: &Devices) -> Result<Vec<Table>> {
    let mut devices = provider.devices()?;
    if let Some(name) = &wanted.device {
        devices.retain(|device| device.name() == name);
        if devices.is_empty() {
            let failure = Failure::new(Kind::Usage, format!("there is no device \"{name}\""));
            return Err(failure.hint("`winverbs info` lists the devices"));
        }
    }
    let ports =
        devices.iter().flat_map(|device| (1..=device.port_count()).map(move |port| (device, port)));
    ports
        .map(|(device, port)| {
            Ok(Table { device: device.clone(), port, pkeys: device.pkeys(port)? })
        })
        .collect()
}

/// Changes no table unless all have room.
fn add(tables: &[Table], pkey: u16) -> Result<()> {
    let mut places = Vec::new();
    for table in tables.iter().filter(|table| !table.pkeys.contains(&pkey)) {
        let full = || {
            let cause = format!("the partition table of {} is full", table.device.name());
            Failure::new(Kind::Other, cause).hint("remove a key first")
        };
        places.push((table, table.indexes_of(0).next().ok_or_else(full)?));
    }
    places.into_iter().try_for_each(|(table, index)| table.set(index, pkey))
}

fn remove(tables: &[Table], pkey: u16) -> Result<()> {
    if tables.iter().all(|table| !table.pkeys.contains(&pkey)) {
        let failure = Failure::new(Kind::Other, format!("no table has the key {pkey:#06x}"));
        return Err(failure.hint("`winverbs pkey list` shows the keys; all 16 bits must match"));
    }
    tables
        .iter()
        .try_for_each(|table| table.indexes_of(pkey).try_for_each(|index| table.set(index, 0)))
}

impl Table {
    fn indexes_of(&self, wanted: u16) -> impl Iterator<Item = u16> {
        (0..).zip(&self.pkeys).filter(move |(_, pkey)| **pkey == wanted).map(|(index, _)| index)
    }

    fn set(&self, index: u16, pkey: u16) -> Result<()> {
        self.device.set_pkey(self.port, index, pkey).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                Failure::from(error).hint("run this as an administrator")
            }
            _ => error.into(),
        })
    }
}

fn show(tables: &[Table], output: &Output) {
    let mut described = Vec::new();
    for Table { device, port, pkeys } in tables {
        output.line(&format!("{} port {port}", device.name()));
        let mut entries = Vec::new();
        for (index, pkey) in pkeys.iter().enumerate().filter(|(_, pkey)| **pkey != 0) {
            let membership = if pkey & !PARTITION != 0 { "full" } else { "limited" };
            output.line(&format!("  {index:<3} {pkey:#06x} {membership} member"));
            entries.push(json!({"index": index, "pkey": pkey}));
        }
        described.push(json!({"device": device.name(), "port": port, "pkeys": entries}));
    }
    output.event(&json!({"event": "pkeys", "tables": described}));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The embedded host's table stands in for the installed driver's.
    #[test]
    fn a_key_is_added_once_and_removed_and_another_providers_cache_follows() {
        let [changer, watcher] = [(); 2].map(|()| Provider::open_on(HostKind::Embedded).unwrap());
        let tables = || read(&changer, &Devices { device: None }).unwrap();
        let seen = |count| watcher.devices().unwrap()[0].pkeys(1).unwrap()[..count].to_vec();
        assert_eq!(seen(2), [0xFFFF, 0]);
        for pkey in [0x8001, 0x0002, 0x8001] {
            add(&tables(), pkey).unwrap();
        }
        assert_eq!(seen(4), [0xFFFF, 0x8001, 0x0002, 0]);
        remove(&tables(), 0x8001).unwrap();
        assert_eq!(seen(3), [0xFFFF, 0, 0x0002]);
        assert!(remove(&tables(), 0x8002).unwrap_err().message.contains("no table has"));

        (3..=128).try_for_each(|pkey| add(&tables(), pkey)).unwrap();
        assert!(add(&tables(), 129).unwrap_err().message.contains("is full"));
    }
}
