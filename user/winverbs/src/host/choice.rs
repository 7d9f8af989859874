//! Which host to open.

use std::ffi::OsStr;
use std::sync::Arc;

#[cfg(windows)]
use super::driver::open_if_present;
#[cfg(feature = "embedded")]
use super::embedded::open as open_embedded;
#[cfg(all(feature = "system", target_os = "linux"))]
use super::system::open as open_system;
use super::{Host, HostKind};
use crate::{Error, ErrorKind, Result};

const VARIABLE: &str = "WINVERBS_HOST";
/// A card would ignore these, and a test would then pass without the faults that it has asked for.
const SOFTWARE_SETTINGS: [&str; 2] = ["WINVERBS_FAULTS", "WINVERBS_PCAP"];

pub(crate) struct Choice {
    pub(crate) host: Box<dyn Host>,
    /// Follows "because".
    pub(crate) reason: Arc<str>,
}

pub(crate) fn open() -> Result<Choice> {
    if let Some(kind) = forced()? {
        return open_forced(kind);
    }
    let software_only = software_setting().map(|name| format!("{name} is set"));
    match software_only.map_or_else(open_system, Err) {
        Ok((host, Some(device))) => {
            Ok(Choice { host, reason: format!("{device} is active").into() })
        }
        Ok((_, None)) => {
            open_instead("no RDMA device of this machine has a port that is up".into())
        }
        Err(why_not) => open_instead(why_not),
    }
}

pub(crate) fn open_software() -> Result<Choice> {
    match forced()? {
        Some(HostKind::System) => {
            let cause = format!("{VARIABLE} is \"system\", but this needs the software adapter");
            Err(Error::new(ErrorKind::Unsupported, "choose a host", cause))
        }
        Some(kind) => open_forced(kind),
        None => open_instead("the program needs the software adapter".into()),
    }
}

fn open_forced(kind: HostKind) -> Result<Choice> {
    Ok(Choice { host: open_kind(kind)?, reason: format!("{VARIABLE} says so").into() })
}

/// The software adapter, where the machine's own devices are not used for that reason.
fn open_instead(reason: String) -> Result<Choice> {
    if let Some(host) = open_if_present()? {
        return Ok(Choice { host, reason: "winverbs.sys is installed".into() });
    }
    if cfg!(windows) {
        return Ok(Choice {
            host: open_embedded()?,
            reason: "winverbs.sys is not installed".into(),
        });
    }
    let host = open_embedded().map_err(|error| match error.kind() {
        // Soft-RoCE, for one, stands in the way of the embedded host and could serve in its place.
        ErrorKind::AddressInUse | ErrorKind::Unavailable => {
            error.explained(format!("the system host is not used because {reason}"))
        }
        _ => error,
    })?;
    Ok(Choice { host, reason: reason.into() })
}

pub(crate) fn open_kind(kind: HostKind) -> Result<Box<dyn Host>> {
    const SYSTEM: &str = "use the machine's RDMA devices";
    let absence = match cfg!(windows) {
        true => "winverbs.sys is not installed, or its device is not started",
        false => "winverbs.sys runs on Windows only; use the embedded host",
    };
    match (kind, software_setting()) {
        (HostKind::Embedded, _) => open_embedded(),
        (HostKind::Driver, _) => open_if_present()?.ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "open the installed driver", absence)
        }),
        (HostKind::System, Some(name)) => {
            let cause = format!("{name} is set, and only the embedded host can follow it");
            Err(Error::new(ErrorKind::Unsupported, SYSTEM, cause))
        }
        (HostKind::System, None) => open_system()
            .map(|(host, _)| host)
            .map_err(|cause| Error::new(ErrorKind::Unavailable, SYSTEM, cause)),
    }
}

fn software_setting() -> Option<&'static str> {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    SOFTWARE_SETTINGS.into_iter().find(is_set)
}

fn forced() -> Result<Option<HostKind>> {
    forced_by(&std::env::var_os(VARIABLE).unwrap_or_default())
}

fn forced_by(value: &OsStr) -> Result<Option<HostKind>> {
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" => Ok(None),
        "driver" => Ok(Some(HostKind::Driver)),
        "embedded" => Ok(Some(HostKind::Embedded)),
        "system" => Ok(Some(HostKind::System)),
        _ => {
            let cause = format!(
                "{VARIABLE} is {value:?}; it must be \"embedded\", \"system\" or \"driver\""
            );
            Err(Error::new(ErrorKind::InvalidInput, "choose a host", cause))
        }
    }
}

#[cfg(not(all(feature = "system", target_os = "linux")))]
fn open_system() -> Result<(Box<dyn Host>, Option<String>), String> {
    Err(match cfg!(target_os = "linux") {
        true => "the library was built without its `system` feature".into(),
        false => "the system host runs on Linux only".into(),
    })
}

#[cfg(not(windows))]
fn open_if_present() -> Result<Option<Box<dyn Host>>> {
    Ok(None)
}

#[cfg(not(feature = "embedded"))]
fn open_embedded() -> Result<Box<dyn Host>> {
    let cause = "the library was built without its `embedded` feature";
    Err(Error::new(ErrorKind::Unavailable, "start the embedded driver", cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_takes_the_names_that_hosts_print() {
        for kind in [HostKind::Driver, HostKind::Embedded, HostKind::System] {
            assert_eq!(forced_by(kind.to_string().as_ref()).unwrap(), Some(kind));
        }
        assert_eq!(forced_by(" System\r".as_ref()).unwrap(), Some(HostKind::System));
        assert_eq!(forced_by("".as_ref()).unwrap(), None);
    }

    #[test]
    fn a_bad_value_is_refused_and_quoted_as_text() {
        let error = forced_by("kernel\x1b[2J".as_ref()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(
            error.to_string(),
            r#"cannot choose a host: WINVERBS_HOST is "kernel\u{1b}[2J"; it must be "embedded", "system" or "driver""#
        );
    }

    #[test]
    #[cfg(not(windows))]
    fn forcing_the_driver_says_that_it_needs_windows() {
        let error = crate::Provider::open_on(HostKind::Driver).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("Windows only"), "{error}");
    }
}
