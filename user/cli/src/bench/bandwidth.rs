//! Many messages, one way. They all share one buffer at each end.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::session::{Mailboxes, Role};
use super::{Operation, Report, Run};
use crate::failure::Result;
use crate::link::Link;
use crate::{pattern, server, units};

pub(crate) const IN_FLIGHT: usize = 4;

pub(crate) struct Bandwidth {
    operation: Operation,
    size: usize,
    in_flight: usize,
    messages: u64,
    time: Duration,
}

pub(crate) fn measure(
    run: &Run<'_>,
    operation: Operation,
    size: usize,
    in_flight: usize,
) -> Result<Bandwidth> {
    let role = if operation == Operation::Send { Role::TakeSends } else { Role::Idle };
    let (mut link, boxes, _) = run.begin(role, size, in_flight)?;
    stream(&mut link, &boxes, operation, in_flight, run.warm_up())?;

    let message = boxes.renew()?;
    let start = Instant::now();
    let messages = stream(&mut link, &boxes, operation, in_flight, run.duration)?;
    let time = start.elapsed();

    if operation == Operation::Read {
        pattern::check(&boxes.region, &boxes.servers_message())?;
    } else {
        boxes.check_delivery(&mut link, &message)?;
    }
    link.close();
    Ok(Bandwidth { operation, size, in_flight, messages, time })
}

/// Posts for `duration`, waits for all of it, and returns the count of messages.
fn stream(
    link: &mut Link,
    boxes: &Mailboxes,
    operation: Operation,
    in_flight: usize,
    duration: Duration,
) -> Result<u64> {
    let end = Instant::now() + duration;
    let (mut posted, mut completed) = (0, 0);
    loop {
        if posted - completed < in_flight as u64 && (posted == 0 || Instant::now() < end) {
            link.post(boxes.work(operation)?)?;
            posted += 1;
        } else if completed < posted {
            link.spin()?;
            completed += 1;
        } else {
            return Ok(completed);
        }
    }
}

pub(super) fn take_sends(link: Link, boxes: &Mailboxes) -> Result<()> {
    server::until_client_leaves(link, |link| {
        boxes.check_whole(&link.spin()?)?;
        link.post_receive(boxes.inbox()?)
    })
}

impl Bandwidth {
    pub(crate) fn bytes(&self) -> u64 {
        self.messages * self.size as u64
    }

    pub(crate) fn bytes_per_second(&self) -> f64 {
        self.bytes() as f64 / self.time.as_secs_f64()
    }
}

impl Report for Bandwidth {
    fn to_json(&self) -> Value {
        json!({
            "event": "bandwidth",
            "op": self.operation.to_string(),
            "size": self.size,
            "in_flight": self.in_flight,
            "messages": self.messages,
            "bytes": self.bytes(),
            "seconds": self.time.as_secs_f64(),
            "bytes_per_second": self.bytes_per_second(),
        })
    }

    fn lines(&self) -> Vec<String> {
        let Self { operation, in_flight, .. } = self;
        let (size, moved) = (units::bytes(self.size as u64), units::bytes(self.bytes()));
        let rate = self.bytes_per_second();
        vec![
            format!("{operation}s of {size}, {in_flight} in flight, {moved} in all"),
            format!(
                "  {} ({:.2} Gbit/s), {:.0} messages/s",
                units::rate(rate),
                rate * 8e-9,
                rate / self.size as f64
            ),
        ]
    }
}
