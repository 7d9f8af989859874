//! `WINVERBS_LOG` and the application's logger, as a child process's standard error shows it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use winverbs::{CmEventKind as Kind, PortSpace, Provider};
use winverbs_scenarios::loopback;

use crate::rig::*;

fn child(test: &str, setting: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "--exact", &format!("logging::{test}")]);
    command.env("WINVERBS_LOG", setting).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

#[test]
#[ignore = "runs in a child process"]
fn connect_and_be_refused() {
    if let Err(error) = Provider::open() {
        return eprintln!("{error}");
    }
    let [client, server] = connected();
    client.id.resolve_route().unwrap_err();
    client.disconnect();
    server.expect(Kind::Disconnected);
}

#[test]
fn the_log_has_connections_and_refusals_if_asked_and_a_bad_value_is_an_error() {
    let log = |setting| {
        let output = child("connect_and_be_refused", setting).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(!log("").contains("winverbs["));
    assert!(log("loud").contains(r#"cannot set up logging: WINVERBS_LOG is "loud"; it must be"#));
    let log = log("info");
    let lines: Vec<_> = log.lines().filter(|line| line.starts_with("winverbs[")).collect();
    let mut endings: Vec<_> = lines.iter().map(|line| line.rsplit(": ").next().unwrap()).collect();
    endings.sort_unstable();
    let expected = [
        "connecting",
        "disconnected",
        "disconnecting",
        "established",
        "established",
        "listening",
        "reply received",
        "request received",
        "the id is connected",
    ];
    endings.dedup_by(|later, earlier| later == earlier && *later == "disconnected");
    assert_eq!(endings, expected, "{log}");
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("the logger has {} {}: {}", record.target(), record.level(), record.args());
    }

    fn flush(&self) {}
}

#[test]
#[ignore = "runs in a child process"]
fn connect_and_be_refused_with_a_logger() {
    log::set_logger(&Logger).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    connect_and_be_refused();
}

#[test]
fn the_log_reaches_the_applications_logger_whatever_the_variable_says() {
    for setting in ["", "off", "info"] {
        let output = child("connect_and_be_refused_with_a_logger", setting).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        let refusal = "the logger has winverbs INFO: cannot resolve a route: the id is connected";
        assert!(output.status.success() && log.contains(refusal), "{log}");
        assert!(log.contains(": established") && !log.contains("DEBUG"), "{log}");
        assert_eq!(log.contains("winverbs["), setting == "info", "{log}");
    }
}

#[test]
#[ignore = "runs in a child process"]
fn destroy_with_an_event_held_until_a_line_is_read() {
    let channel = new_channel();
    let id = channel.create_id(PortSpace::Connected, 0).unwrap();
    id.resolve_address(None, loopback()).unwrap();
    let event = next(&channel);
    std::thread::spawn(move || {
        (std::io::stdin().read_line(&mut String::new()).is_ok(), drop(event))
    });
    id.destroy_and_wait("the forgetful id");
}

#[test]
fn a_destroy_that_waits_for_long_says_what_it_waits_for() {
    let mut command = child("destroy_with_an_event_held_until_a_line_is_read", "");
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("winverbs[")).unwrap();
    writeln!(child.stdin.take().unwrap()).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(
        line.ends_with("waiting for 1 event(s) of the forgetful id to be acknowledged"),
        "{line}"
    );
}
