//! `status --watch`. The processes of other tests show too, so each test looks only for its own.

use std::time::Instant;

use serde_json::Value;

use crate::process::{PATIENCE, Running, listen, run, winverbs};

fn watch(options: &str) -> Running {
    Running::start(&mut winverbs(&format!("status --watch --interval 20ms {options}")))
}

fn start_server() -> (Running, String) {
    listen(&mut winverbs("ping --listen 127.0.0.1:0"))
}

/// It sends one message, and then stays connected.
fn start_idle_client(address: &str) -> Running {
    let client = Running::start(winverbs("ping --json -c 0 --interval 1000s").arg(address));
    client.next_event("reply");
    client
}

fn first_line(watcher: &Running, is_wanted: impl Fn(&str) -> bool) -> String {
    let start = Instant::now();
    loop {
        let line = watcher.next_line();
        if is_wanted(&line) {
            return line;
        }
        assert!(start.elapsed() < PATIENCE, "it has never come; the last is {line:?}");
    }
}

/// The entry for a process in a list of a report, or null.
fn entry(report: &Value, list: &str, id: u32) -> Value {
    let mut all = report[list].as_array().unwrap().iter();
    all.find(|one| one["id"] == id).cloned().unwrap_or_default()
}

fn first_report(watcher: &Running, is_wanted: impl Fn(&Value) -> bool) -> Value {
    first_line(watcher, |line| is_wanted(&line.parse().unwrap())).parse().unwrap()
}

#[test]
fn rates_are_the_rise_of_the_counters_and_show_where_packets_are_lost() {
    let mut server = winverbs("ping --listen 127.0.0.1:0");
    let (server, address) = listen(server.env("WINVERBS_FAULTS", "loss=5%"));
    let client = Running::start(winverbs("ping --json -c 0 -s 32K -i 5ms").arg(&address));
    client.next_event("reply");
    let (watcher, id) = (watch("--json"), client.child.id());

    let (start, mut old) = (Instant::now(), Value::Null);
    loop {
        assert!(start.elapsed() < PATIENCE, "nothing is sent again: {old}");
        let report = watcher.next_event("rates");
        let (new, seconds) = (entry(&report, "processes", id), report["seconds"].as_f64().unwrap());
        assert!(seconds >= 0.02, "{report}");
        if old["answers"] == true && new["answers"] == true {
            for (old, new) in [(&old, &new), (&old["queue_pairs"][0], &new["queue_pairs"][0])] {
                for (name, total) in new["counters"].as_object().unwrap() {
                    let rise = total.as_f64().unwrap() - old["counters"][name].as_f64().unwrap();
                    let rate = new["per_second"][name].as_f64().unwrap();
                    assert_eq!((rate * seconds).round(), rise, "{name} from {old} to {new}");
                }
            }
            let has_resent = |it: &Value| it["counters"]["retransmissions"].as_u64() > Some(0);
            if has_resent(&old) && new["per_second"]["retransmissions"].as_f64() > Some(0.0) {
                break;
            }
        }
        old = new;
    }

    let is_resending = |line: &str| {
        let mut figures =
            line.split_whitespace().take(4).map(|figure| figure.parse().unwrap_or(0.0));
        line.contains(&format!("process {id} ")) && figures.all(|it: f64| it > 0.0)
    };
    let watcher = watch("");
    first_line(&watcher, is_resending);
    assert!(watcher.next_line().contains("to 127.0.0.1 by udp"));
    // The gaps are seen at the other end.
    let label = format!("process {} ", server.child.id());
    first_line(&watcher, |line| line.contains(&label) && line.contains("; out of sequence +"));
}

#[test]
fn processes_come_rest_and_go() {
    let (programs, people) = (watch("--json"), watch(""));
    programs.next_event("rates");
    people.next_line();
    let (server, address) = start_server();
    // Only a process without a connection rests: the others send keep-alive probes.
    first_report(&programs, |report| {
        let server = entry(report, "processes", server.child.id());
        server["listeners"][0]["address"] == address && server["per_second"]["packets_sent"] == 0.0
    });
    let label = format!("process {} (winverbs", server.child.id());
    first_line(&people, |it| it.contains(&label) && it.split_whitespace().take(4).eq(["0"; 4]));
    let client = start_idle_client(&address);
    let id = client.child.id();

    // All that it has counted falls into the time in which it has appeared.
    let report = first_report(&programs, |it| !entry(it, "processes", id).is_null());
    let new = entry(&report, "processes", id);
    let sent = new["per_second"]["packets_sent"].as_f64().zip(report["seconds"].as_f64());
    let sent = sent.map(|(rate, seconds)| (rate * seconds).round());
    assert_eq!(sent, new["counters"]["packets_sent"].as_f64(), "{new}");
    first_line(&people, |line| line.contains(&format!("process {id} ")));

    client.kill();
    let report = first_report(&programs, |report| entry(report, "processes", id).is_null());
    assert_eq!(entry(&report, "ended", id)["instance"], new["instance"], "{report}");
    assert_eq!(entry(&programs.next_event("rates"), "ended", id), Value::Null);
    first_line(&people, |line| line.contains(&format!("process {id}")) && line.ends_with("ended"));
}

#[test]
fn a_pipe_gets_plain_tables_and_as_many_as_were_asked_for() {
    let _server = start_server();
    let ended = watch("--count 3").finish();
    let tables: Vec<_> = ended.text().split("\n\n").collect();
    assert_eq!(tables.len(), 3, "{ended:?}");
    for table in tables {
        let columns = table.lines().nth(1).unwrap().split_whitespace();
        assert!(columns.eq(["sent/s", "received/s", "resent/s", "resent"]), "{table}");
        assert!(!table.contains('\x1B'), "{table:?}");
    }
    let mut command = winverbs("status --json -w -c 2 -i");
    let ended = Running::start(command.arg(" 20 MS")).finish();
    assert_eq!((ended.result("rates")["host"].is_string(), ended.events().len()), (true, 2));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    for command in ["status -w -i 20ms", "status -w -i 20ms --json"] {
        let (_, writer) = std::io::pipe().unwrap();
        Running::start(winverbs(command).stdout(writer)).finish().text();
    }
}

#[test]
fn bad_options_are_named() {
    for (options, words) in [
        ("--interval 1", "--watch"),
        ("--count 1", "--watch"),
        ("--watch --interval 0", "from 10ms"),
        ("--watch --interval soon", "from 10ms"),
    ] {
        run(&format!("status --json {options}")).failed(2, "usage", words);
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::io::{Read, Write};
    use std::os::fd::FromRawFd;
    use std::process::Command;
    use std::ptr::{null, null_mut};

    use super::*;
    use crate::process::{signal, wait_until};

    /// What the command writes to a terminal of that size.
    fn on_terminal(command: &mut Command, ws_row: u16, ws_col: u16) -> String {
        let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        let (mut ours, mut its) = (0, 0);
        // SAFETY: the pointers are to live values, or null where the call allows it.
        assert_eq!(unsafe { libc::openpty(&mut ours, &mut its, null_mut(), null(), &size) }, 0);
        // SAFETY: both are new, and have no other owner.
        let [mut ours, mut its] = [ours, its].map(|it| unsafe { File::from_raw_fd(it) });
        let running = Running::start(command.stdout(its.try_clone().unwrap()));
        // Another test's child may have inherited the other end, so the text ends with a mark.
        let reader = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            while bytes.last() != Some(&0) {
                let mut part = [0; 4096];
                let length = ours.read(&mut part).unwrap();
                bytes.extend(&part[..length]);
            }
            String::from_utf8(bytes).unwrap()
        });
        running.finish().text();
        its.write_all(&[0]).unwrap();
        reader.join().unwrap().trim_end_matches('\0').into()
    }

    #[test]
    fn a_terminal_is_redrawn_within_its_size_unless_it_is_dumb() {
        let (_server, address) = start_server();
        let _clients = [(); 2].map(|()| start_idle_client(&address));
        let command = &mut winverbs("status -w -i 20ms -c 2");
        let text = on_terminal(command.env("TERM", "xterm"), 6, 50);
        // Home, and erase all below.
        let frames: Vec<_> = text.split("\x1B[1;1H\r\x1B[0J").skip(1).collect();
        assert_eq!(frames.len(), 2, "{text:?}");
        for frame in frames {
            assert_eq!(frame.lines().count(), 5, "{frame}");
            assert!(frame.lines().all(|line| line.chars().count() < 50), "{frame}");
            assert!(frame.ends_with("rows do not fit\r\n"), "{frame}");
        }
        let text = on_terminal(command.env("TERM", "dumb"), 6, 50);
        assert!(text.contains("by shared memory") && !text.contains('\x1B'), "{text:?}");
    }

    #[test]
    fn the_name_of_a_program_stays_text() {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let program = folder.path().join("a\x1B[31m\nb");
        std::fs::hard_link(env!("CARGO_BIN_EXE_winverbs"), &program).unwrap();
        let mut command = Command::new(program);
        command.args(["ping", "--listen", "127.0.0.1:0"]).stdout(std::process::Stdio::piped());
        let (server, _) = listen(&mut command);

        let on_screen =
            on_terminal(winverbs("status -w -i 20ms -c 1").env("TERM", "xterm"), 9999, 200);
        for text in [&on_screen, watch("-c 1").finish().text()] {
            assert!(text.contains(r"(a\u{1b}[31m\nb)") && !text.contains("\x1B[31m"), "{text:?}");
        }
        let report = watch("-c 1 --json").finish().result("rates");
        assert_eq!(entry(&report, "processes", server.child.id())["program"], "a\x1B[31m\nb");
    }

    #[test]
    fn a_stopped_process_has_no_rates_until_it_has_answered_twice() {
        let (server, _) = start_server();
        let (watcher, id) = (watch("--json"), server.child.id());
        let next = |answers: bool| {
            let report =
                first_report(&watcher, |it| entry(it, "processes", id)["answers"] == answers);
            assert_eq!(entry(&report, "ended", id), Value::Null);
            entry(&report, "processes", id)["per_second"].is_object()
        };
        assert!(next(true));
        signal(id, libc::SIGSTOP);
        assert!(!next(false));
        signal(id, libc::SIGCONT);
        assert_eq!([next(true), next(true)], [false, true]);
    }

    #[test]
    fn ctrl_c_ends_it_in_the_middle_of_an_interval() {
        let watcher = Running::start(&mut winverbs("status --watch --json --interval 1000s"));
        // It handles the signal from before it opens the driver.
        wait_until("it has started", || {
            !entry(&run("status --json").result("status"), "processes", watcher.child.id())
                .is_null()
        });
        watcher.interrupt().failed(130, "interrupted", "interrupted");
    }
}
