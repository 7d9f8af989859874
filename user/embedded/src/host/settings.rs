//! What the environment asks of an instance. It is read once, when the instance starts.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use winverbs_abi::{Status, limits, traffic};
use winverbs_framework::network::KEEP_ALIVE as USUAL_KEEP_ALIVE;

use super::OpenError;
use crate::link::faults::Plan;

const FAULTS: &str = "WINVERBS_FAULTS";
const KEEP_ALIVE: &str = "WINVERBS_KEEP_ALIVE";
const LINK: &str = "WINVERBS_LINK";
const PKEYS: &str = "WINVERBS_PKEYS";
pub(crate) const PCAP: &str = "WINVERBS_PCAP";

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Settings {
    pub(crate) shares_memory: bool,
    pub(crate) capture: Option<PathBuf>,
    /// The start of every port's partition table. Empty for the default.
    pub(crate) pkeys: Vec<u16>,
    pub(crate) faults: Plan,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) traffic_folder: Option<PathBuf>,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self, OpenError> {
        Self::from(|name| std::env::var_os(name).unwrap_or_default())
    }

    fn from(variable: impl Fn(&str) -> OsString) -> Result<Self, OpenError> {
        let refusal = |name| {
            let value = variable(name);
            move |rule| OpenError::new(Status::BAD_SETTING, format!("{name} is {value:?}; {rule}"))
        };
        let path_in =
            |name| Some(variable(name)).filter(|path| !path.is_empty()).map(PathBuf::from);
        let capture = path_in(PCAP);
        let faults: Plan = variable(FAULTS).to_string_lossy().parse().map_err(refusal(FAULTS))?;
        Ok(Self {
            shares_memory: allows_memory(&variable(LINK)).map_err(refusal(LINK))?
                && capture.is_none()
                && !faults.does_anything(),
            capture,
            faults,
            keep_alive: keep_alive(&variable(KEEP_ALIVE)).map_err(refusal(KEEP_ALIVE))?,
            traffic_folder: path_in(traffic::FOLDER_VARIABLE),
            pkeys: pkeys(&variable(PKEYS)).map_err(refusal(PKEYS))?,
        })
    }
}

fn allows_memory(link: &OsStr) -> Result<bool, String> {
    match link.to_str() {
        Some("" | "auto") => Ok(true),
        Some("udp") => Ok(false),
        _ => Err(r#"it must be "udp" or "auto""#.into()),
    }
}

fn keep_alive(value: &OsStr) -> Result<Option<Duration>, String> {
    let value = value.to_string_lossy().trim().to_lowercase();
    match (value.as_str(), value.trim_end_matches('s').trim_end().parse()) {
        ("", _) => Ok(Some(USUAL_KEEP_ALIVE)),
        ("off", _) | (_, Ok(0)) => Ok(None),
        (_, Ok(seconds @ ..=86_400)) => Ok(Some(Duration::from_secs(seconds))),
        _ => Err(r#"it must be "off", or whole seconds up to 86400"#.into()),
    }
}

fn pkeys(list: &OsStr) -> Result<Vec<u16>, String> {
    let list = list.to_string_lossy();
    let mut table = Vec::new();
    for word in list.split(',').map(str::trim).filter(|_| !list.trim().is_empty()) {
        let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
        let digits = digits.filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        match digits.and_then(|digits| u16::from_str_radix(digits, 16).ok()) {
            None => return Err(format!("{word:?} is not a 16-bit key, as in 0xffff,0x8001")),
            Some(0 | 0x8000) => return Err(format!("{word} names partition 0, which is invalid")),
            Some(pkey) if table.contains(&pkey) => return Err(format!("{word} is there twice")),
            Some(_) if table.len() == limits::PKEYS.into() => {
                return Err(format!("a table holds at most {} keys", limits::PKEYS));
            }
            Some(pkey) => table.push(pkey),
        }
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        let variable = |asked: &str| if asked == name { value } else { "" }.into();
        Settings::from(variable).map_err(|error| error.detail.unwrap())
    }

    #[test]
    fn memory_is_shared_unless_udp_a_capture_or_faults_are_asked_for() {
        let shares = |name, value| with(name, value).unwrap().shares_memory;
        assert!(shares(LINK, "") && shares(LINK, "auto"));
        assert!(!shares(LINK, "udp") && !shares(PCAP, "out.pcap") && !shares(FAULTS, "loss=1%"));
        let refusal = r#"WINVERBS_LINK is "tcp\u{1b}"; it must be "udp" or "auto""#;
        assert_eq!(with(LINK, "tcp\x1b").unwrap_err(), refusal);
    }

    #[test]
    fn the_keep_alive_time_is_in_seconds_or_off() {
        let seconds =
            |value| with(KEEP_ALIVE, value).map(|it| it.keep_alive.map(|it| it.as_secs()));
        assert_eq!(
            ["", "5", " 5 S ", "OFF", "0"].map(seconds),
            [Some(30), Some(5), Some(5), None, None].map(Ok)
        );
        for value in ["5m", "5ms", "-1", "1.5", "86401", "s"] {
            assert!(seconds(value).unwrap_err().contains("whole seconds"), "{value}");
        }
    }

    #[test]
    fn partition_keys_keep_their_order_and_a_bad_one_is_named() {
        assert_eq!(with(PKEYS, " 0x8001, 0XFFFF,0x1 ").unwrap().pkeys, [0x8001, 0xFFFF, 1]);
        let keys = |count: u16| (1..=count).map(|key| format!("{key:#x}")).collect::<Vec<_>>();
        assert_eq!(with(PKEYS, &keys(128).join(",")).unwrap().pkeys.len(), 128);
        for (list, cause) in [
            ("0xffff,8001", r#""8001" is not a 16-bit key"#),
            ("0x10000", r#""0x10000" is not"#),
            ("0x+1", r#""0x+1" is not"#),
            ("0xffff,", r#""" is not"#),
            ("0x8000", "0x8000 names partition 0"),
            ("0x1,0x01", "0x01 is there twice"),
            (&keys(129).join(","), "at most 128 keys"),
        ] {
            let refusal = with(PKEYS, list).unwrap_err();
            assert!(refusal.starts_with(PKEYS) && refusal.contains(cause), "{refusal}");
        }
    }
}
