//! Lines on standard error, as the environment variable `WINVERBS_LOG` asks.
//!
//! It is `off`, `warn`, `info` or `debug`, and is read once. The default is `warn`.

use std::ffi::OsStr;
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::OnceLock;

const VARIABLE: &str = "WINVERBS_LOG";

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// A destroy that has waited for seconds for an event to be acknowledged.
    Warn,
    /// The events of connections, and why a call was refused.
    Info,
    /// Also what programs provoke on purpose: timeouts, cancels and full queues.
    Debug,
}

/// Whether lines of this level are written. This only reads memory.
#[inline]
pub fn is_enabled(level: Level) -> bool {
    matches!(setting(), Ok(Some(most)) if level <= *most)
}

/// Writes one line, if its level is enabled. Control characters are escaped.
#[inline]
pub fn write(level: Level, text: fmt::Arguments<'_>) {
    if is_enabled(level) {
        // A closed standard error is no reason to fail.
        let _ = std::io::stderr().write_all(line(text).as_bytes());
    }
}

/// Why the variable's value is refused, if it is.
pub(crate) fn bad_setting() -> Option<&'static str> {
    setting().as_ref().err().map(String::as_str)
}

#[inline]
fn setting() -> &'static Result<Option<Level>, String> {
    static SETTING: OnceLock<Result<Option<Level>, String>> = OnceLock::new();
    SETTING.get_or_init(|| parse(&std::env::var_os(VARIABLE).unwrap_or_default()))
}

fn parse(value: &OsStr) -> Result<Option<Level>, String> {
    match value.to_str().map(|value| value.trim().to_ascii_lowercase()).as_deref() {
        Some("off" | "0") => Ok(None),
        Some("warn" | "") => Ok(Some(Level::Warn)),
        Some("info" | "1") => Ok(Some(Level::Info)),
        Some("debug") => Ok(Some(Level::Debug)),
        _ => {
            Err(format!(r#"{VARIABLE} is {value:?}; it must be "off", "warn", "info" or "debug""#))
        }
    }
}

#[cold]
fn line(text: fmt::Arguments<'_>) -> String {
    let mut line = format!("winverbs[{}]: ", std::process::id());
    for character in text.to_string().chars() {
        match character.is_control() {
            true => drop(write!(line, "{}", character.escape_default())),
            false => line.push(character),
        }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_value_is_quoted_as_text_and_a_line_stays_one_line() {
        assert_eq!(parse(" Info".as_ref()), Ok(Some(Level::Info)));
        assert_eq!(
            parse("loud\x1b".as_ref()).unwrap_err(),
            r#"WINVERBS_LOG is "loud\u{1b}"; it must be "off", "warn", "info" or "debug""#
        );
        assert!(line(format_args!("a\nb\x1b[2J")).ends_with("]: a\\nb\\u{1b}[2J\n"));
    }
}
