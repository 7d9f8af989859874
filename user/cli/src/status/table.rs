//! A report of `status --watch`, for people.

use std::cmp::Reverse;

use winverbs::Counter::{PacketsReceived, PacketsSent, Retransmissions};
use winverbs::{Counter, QpState, QpStatus};

use super::rates::{Activity, Report};
use super::{SILENT, heading, name, title};
use crate::units;

const RATES: [Counter; 3] = [PacketsSent, PacketsReceived, Retransmissions];

struct Row {
    text: String,
    /// Rows with the least are left out first.
    weight: (bool, u64, u64),
}

/// At most `room` lines, if that is four or more.
pub(super) fn lines(report: &Report, room: usize) -> Vec<String> {
    let mut rows = Vec::new();
    for process in &report.processes {
        let mut label = title(process.status);
        label.extend(process.status.counters.is_none().then(|| format!(": {SILENT}")));
        rows.push(row(report, &process.activity, label, true));
        let of_qp = |(qp, activity): &(&QpStatus, _)| row(report, activity, qp_label(qp), false);
        rows.extend(process.queue_pairs.iter().map(of_qp));
    }
    rows.extend(report.ended.iter().map(|process| Row {
        text: in_columns(["-"; 4], &format!("{} has ended", title(process))),
        weight: (true, 0, 0),
    }));

    let mut lines = vec![heading(report.processes.len(), report.host)];
    if !report.processes.is_empty() {
        lines[0] +=
            &format!("; packets in the last {}", units::time(units::microseconds(report.span)));
    }
    if !rows.is_empty() {
        lines.push(in_columns(["sent/s", "received/s", "resent/s", "resent"], ""));
    }
    lines.extend(fitted(rows, room.saturating_sub(2)));
    lines
}

fn qp_label(qp: &QpStatus) -> String {
    let words = |name: String| name.replace('_', " ");
    let way = match qp.path {
        Some(path) => format!("to {} by {}", path.peer, words(name(path.link))),
        None => format!("on {}", qp.device),
    };
    let mut label = format!("  QP {:#08x} {way}", qp.number);
    label
        .extend((qp.state != QpState::ReadyToSend).then(|| format!(", {}", words(name(qp.state)))));
    label
}

fn row(report: &Report, activity: &Activity, mut label: String, is_process: bool) -> Row {
    let rise = |counter| activity.rise.as_ref().map(|rise| rise.get(counter));
    let [sent, received, resent] =
        RATES.map(|counter| rise(counter).map(|rise| rate(report.per_second(rise))));
    let total = activity.total.as_ref().map(|total| total.get(Retransmissions).to_string());
    for (counter, rise) in activity.rise.iter().flat_map(|rise| rise.iter()) {
        if rise != 0 && !RATES.contains(&counter) {
            label += &format!("; {} +{rise}", name(counter).replace('_', " "));
        }
    }
    let cells = [&sent, &received, &resent, &total].map(|cell| cell.as_deref().unwrap_or("-"));
    let [sent, received, resent] = RATES.map(|counter| rise(counter).unwrap_or(0));
    Row {
        text: in_columns(cells, &label),
        weight: (is_process, resent, sent.saturating_add(received)),
    }
}

/// Only nothing at all shows as 0.
fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".into(),
        ..0.1 => "<0.1".into(),
        ..10.0 => format!("{per_second:.1}"),
        _ => format!("{per_second:.0}"),
    }
}

/// The label comes last, so that a long one moves no figure.
fn in_columns([sent, received, resent, total]: [&str; 4], label: &str) -> String {
    format!("{sent:>9} {received:>10} {resent:>8} {total:>7}  {label}").trim_end().into()
}

/// Keeps the order, so that a row stays where the eye has found it.
fn fitted(rows: Vec<Row>, room: usize) -> Vec<String> {
    let mut kept: Vec<_> = rows.into_iter().enumerate().collect();
    let mut note = None;
    if kept.len() > room {
        kept.sort_by_key(|(_, row)| Reverse(row.weight));
        let left_out = kept.drain(room.saturating_sub(1)..).count();
        kept.sort_by_key(|(place, _)| *place);
        note = Some(format!("{left_out} quieter rows do not fit"));
    }
    kept.into_iter().map(|(_, row)| row.text).chain(note).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_screen_keeps_processes_then_retransmissions_then_traffic() {
        let fit = |room| {
            let rows = [
                ("idle", (false, 0, 0)),
                ("busy", (false, 0, 900)),
                ("process", (true, 0, 0)),
                ("slow", (false, 0, 1)),
                ("lossy", (false, 1, 2)),
            ];
            fitted(rows.map(|(text, weight)| Row { text: text.into(), weight }).into(), room)
        };
        assert_eq!(fit(5), ["idle", "busy", "process", "slow", "lossy"]);
        assert_eq!(fit(4), ["busy", "process", "lossy", "2 quieter rows do not fit"]);
        assert_eq!(fit(3), ["process", "lossy", "3 quieter rows do not fit"]);
        assert_eq!(fit(0), ["5 quieter rows do not fit"]);
    }

    #[test]
    fn a_low_rate_is_not_rounded_to_nothing() {
        assert_eq!([0.0, 0.01, 0.5, 1234.4].map(rate), ["0", "<0.1", "0.5", "1234"]);
    }
}
