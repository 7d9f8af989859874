//! `winverbs status --watch`: the loop, and where its reports go.

use std::io;
use std::time::Instant;

use console::Term;
use serde_json::{Value, json};
use winverbs::{ProcessStatus, Provider};

use super::rates::{Activity, ProcessActivity, Report, Sample};
use super::{Arguments, describe_process, name, other_processes, table};
use crate::failure::{Failure, Kind, Result};
use crate::interrupt;
use crate::output::{Output, escaped};

pub(super) fn run(provider: &Provider, arguments: &Arguments, output: &Output) -> Result<()> {
    let sample = || -> Result<_> {
        Ok(Sample { time: Instant::now(), processes: other_processes(provider)? })
    };
    let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    let screen = Some(Term::buffered_stdout()).filter(|it| it.is_term() && !is_dumb);
    let mut old = sample()?;
    for number in 1.. {
        sleep_until(old.time + arguments.interval)?;
        let new = sample()?;
        let (report, is_first) = (Report::between(&old, &new, provider.host()), number == 1);
        if output.is_json() {
            output.event(&event(&report, output));
        } else if let Some(screen) = &screen {
            draw(screen, &report, is_first)
                .map_err(|error| Failure::io(Kind::Other, "write the output", &error))?;
        } else {
            let gap = (!is_first).then(String::new);
            for line in gap.into_iter().chain(table::lines(&report, usize::MAX)) {
                output.line(&line);
            }
        }
        if number == arguments.count || output.is_closed() {
            break;
        }
        old = new;
    }
    Ok(())
}

fn sleep_until(time: Instant) -> Result<()> {
    loop {
        interrupt::check()?;
        match time.checked_duration_since(Instant::now()) {
            Some(rest) => std::thread::sleep(rest.min(interrupt::TICK)),
            None => return Ok(()),
        }
    }
}

/// It changes no mode of the terminal, so there is none to restore however the command ends.
fn draw(screen: &Term, report: &Report, is_first: bool) -> io::Result<()> {
    if is_first {
        screen.clear_screen()?;
    }
    screen.move_cursor_to(0, 0)?;
    screen.clear_to_end_of_screen()?;
    // The last row is the cursor's, and on Windows a line that fills the last column wraps.
    let (rows, columns) = screen.size();
    for line in table::lines(report, usize::from(rows).saturating_sub(1)) {
        let line: String = escaped(&line).chars().take(usize::from(columns.max(1) - 1)).collect();
        screen.write_line(&line)?;
    }
    screen.flush()
}

/// The event of `status`, with rates added.
fn event(report: &Report, output: &Output) -> Value {
    let rates = |activity: &Activity| -> Value {
        let named = |(counter, rise)| (name(counter), report.per_second(rise));
        activity.rise.as_ref().map(|rise| rise.iter().map(named).collect::<Value>()).into()
    };
    let process = |process: &ProcessActivity| {
        let mut described = describe_process(process.status, report.host, output);
        described["per_second"] = rates(&process.activity);
        for (index, (_, activity)) in process.queue_pairs.iter().enumerate() {
            described["queue_pairs"][index]["per_second"] = rates(activity);
        }
        described
    };
    let ended = |ProcessStatus { id, program, instance, .. }: &ProcessStatus| json!({"id": id, "program": program, "instance": instance});
    json!({
        "event": "rates",
        "host": report.host.to_string(),
        "seconds": report.span.as_secs_f64(),
        "processes": report.processes.iter().map(process).collect::<Value>(),
        "ended": report.ended.iter().copied().map(ended).collect::<Value>(),
    })
}
