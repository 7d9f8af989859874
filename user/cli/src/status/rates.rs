//! What has changed between two looks at the processes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use winverbs::{Counter, Counters, HostKind, ProcessStatus, QpStatus};

pub(super) struct Sample {
    /// When the asking began. Its end would be far from the answers if one process is silent.
    pub(super) time: Instant,
    pub(super) processes: Vec<ProcessStatus>,
}

/// A value for each [`Counter`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Counts(Vec<u64>);

impl Counts {
    fn of(counters: &Counters) -> Self {
        Self(counters.iter().map(|(_, value)| value).collect())
    }

    pub(super) fn get(&self, counter: Counter) -> u64 {
        self.0.get(counter as usize).copied().unwrap_or(0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Counter, u64)> {
        (0..=u8::MAX).map_while(Counter::from_code).map(|counter| (counter, self.get(counter)))
    }

    /// A count that has fallen belongs to a new owner of the old number, which began at zero.
    fn since(&self, old: &Self) -> Self {
        let rises = self.iter().map(|(counter, value)| value.checked_sub(old.get(counter)));
        rises.collect::<Option<_>>().map_or_else(|| self.clone(), Self)
    }

    fn plus(self, other: &Self) -> Self {
        Self(self.iter().map(|(counter, value)| value.saturating_add(other.get(counter))).collect())
    }
}

#[derive(Default)]
pub(super) struct Activity {
    pub(super) total: Option<Counts>,
    /// Known if the process has answered both times, or is new.
    pub(super) rise: Option<Counts>,
}

pub(super) struct ProcessActivity<'a> {
    pub(super) status: &'a ProcessStatus,
    pub(super) activity: Activity,
    pub(super) queue_pairs: Vec<(&'a QpStatus, Activity)>,
}

pub(super) struct Report<'a> {
    pub(super) host: HostKind,
    pub(super) span: Duration,
    pub(super) processes: Vec<ProcessActivity<'a>>,
    pub(super) ended: Vec<&'a ProcessStatus>,
}

impl<'a> Report<'a> {
    pub(super) fn between(old: &'a Sample, new: &'a Sample, host: HostKind) -> Self {
        let find = |sample: &'a Sample, one| sample.processes.iter().find(|it| is_same(it, one));
        Self {
            host,
            span: new.time - old.time,
            processes: new.processes.iter().map(|it| compare(find(old, it), it, host)).collect(),
            ended: old.processes.iter().filter(|it| find(new, it).is_none()).collect(),
        }
    }

    pub(super) fn per_second(&self, rise: u64) -> f64 {
        rise as f64 / self.span.as_secs_f64()
    }
}

/// Windows gives no id for a process that does not answer.
fn is_same(one: &ProcessStatus, other: &ProcessStatus) -> bool {
    one.instance == other.instance && one.id.zip(other.id).is_none_or(|(one, other)| one == other)
}

fn compare<'a>(
    old: Option<&ProcessStatus>,
    status: &'a ProcessStatus,
    host: HostKind,
) -> ProcessActivity<'a> {
    let was_silent = old.is_some_and(|old| old.counters.is_none());
    let activity = |old: Option<&Counters>, new: &Counters| {
        let (old, total) = (old.map(Counts::of).unwrap_or_default(), Counts::of(new));
        Activity { rise: (!was_silent).then(|| total.since(&old)), total: Some(total) }
    };
    let old_qps = old.into_iter().flat_map(|old| &old.queue_pairs);
    let old_qps: HashMap<_, _> = old_qps.map(|qp| (qp.number, &qp.counters)).collect();
    let of_qp = |qp: &'a QpStatus| (qp, activity(old_qps.get(&qp.number).copied(), &qp.counters));
    let queue_pairs: Vec<_> = status.queue_pairs.iter().map(of_qp).collect();
    let activity = match &status.counters {
        None => Activity::default(),
        Some(new) if host == HostKind::Embedded => {
            activity(old.and_then(|old| old.counters.as_ref()), new)
        }
        // The installed driver's counters are those of the whole machine.
        Some(_) => {
            let sum = |part: fn(&Activity) -> Option<&Counts>| {
                let mut parts = queue_pairs.iter().map(|(_, activity)| part(activity));
                parts.try_fold(Counts::default(), |sum, part| Some(sum.plus(part?)))
            };
            Activity { total: sum(|it| it.total.as_ref()), rise: sum(|it| it.rise.as_ref()) }
        }
    };
    ProcessActivity { status, activity, queue_pairs }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_that_fall_have_begun_again() {
        let rise = |new: [u64; 2], old: [u64; 2]| {
            let rise = Counts(new.into()).since(&Counts(old.into()));
            [Counter::PacketsSent, Counter::PacketsReceived].map(|counter| rise.get(counter))
        };
        assert_eq!(rise([9, 5], [2, 5]), [7, 0]);
        assert_eq!(rise([9, 4], [2, 5]), [9, 4]);
    }
}
