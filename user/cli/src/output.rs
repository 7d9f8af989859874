//! Everything that is printed: lines for people, or one JSON object a line.

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::failure::{Failure, Kind, Result};

pub(crate) struct Output {
    is_json: bool,
    broken: OnceLock<io::Error>,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        Self { is_json, broken: OnceLock::new() }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.is_json
    }

    /// One result, in whichever form was asked for.
    pub(crate) fn report(&self, event: &Value, line: &str) {
        self.event(event);
        self.line(line);
    }

    pub(crate) fn listening(&self, address: SocketAddr) {
        let event =
            json!({"event": "listening", "address": address.to_string(), "port": address.port()});
        self.report(&event, &format!("listening on {address}"));
    }

    /// For programs only.
    pub(crate) fn event(&self, event: &Value) {
        if self.is_json {
            self.print(&event.to_string());
        }
    }

    /// For people only.
    pub(crate) fn line(&self, line: &str) {
        if !self.is_json {
            self.print(&escaped(line));
        }
    }

    /// For people only, on standard error, since standard output is another program's.
    pub(crate) fn remark(&self, line: &str) {
        if !self.is_json {
            // There is nowhere left to report a failure of this.
            let _ = writeln!(io::stderr(), "{}", escaped(line));
        }
    }

    /// Drawn on standard error, if that is a terminal.
    pub(crate) fn progress_bar(&self) -> ProgressBar {
        const LAYOUT: &str =
            "[{wide_bar}] {bytes:>10} of {total_bytes}, {bytes_per_sec:>12}, {eta:>3} left";
        if self.is_json {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template(LAYOUT).expect("the layout is valid");
        let bar = ProgressBar::no_length().with_style(style.progress_chars("=> "));
        bar.with_finish(ProgressFinish::AndClear)
    }

    /// Nobody reads any more, so a command whose only work is to print may stop.
    pub(crate) fn is_closed(&self) -> bool {
        self.broken.get().is_some()
    }

    /// A reader that has seen enough is no failure, but lost output is.
    pub(crate) fn check(&self) -> Result<()> {
        let lost = self.broken.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
        lost.map_or(Ok(()), |error| Err(Failure::io(Kind::Other, "write the output", error)))
    }

    pub(crate) fn fail(&self, failure: &Failure) -> ExitCode {
        let Failure { kind, message, hint } = failure;
        self.event(&json!({
            "event": "error",
            "kind": kind.name(),
            "message": escaped(message),
            "hint": hint.as_deref().map(escaped),
            "exit_code": kind.exit_code(),
        }));
        if !self.is_json || self.is_closed() {
            let hint = hint.as_ref().map(|hint| format!("hint: {}\n", escaped(hint)));
            // Over the "^C" that a terminal has echoed.
            let start = if io::stderr().is_terminal() { "\r" } else { "" };
            let text = format!("{start}error: {}\n{}", escaped(message), hint.unwrap_or_default());
            // There is nowhere left to report a failure of this.
            let _ = io::stderr().write_all(text.as_bytes());
        }
        kind.exit_code().into()
    }

    fn print(&self, line: &str) {
        if let Err(error) = writeln!(io::stdout(), "{line}") {
            self.broken.get_or_init(|| error);
        }
    }
}

/// Names and reasons come from users and peers, and must not steer a terminal.
pub(crate) fn escaped(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        let breaks_or_reorders =
            matches!(character, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || breaks_or_reorders {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}
