//! One message at a time.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use winverbs::{Memory, SendWork};

use super::session::{Mailboxes, Role};
use super::{Operation, Report, Run};
use crate::failure::Result;
use crate::link::Link;
use crate::timings::Timings;
use crate::{interrupt, pattern, server, units};

/// Unsignalled work keeps its place in the queue until some later work's completion is polled.
const SIGNAL_EVERY: u64 = 32;

pub(crate) struct Latency {
    operation: Operation,
    size: usize,
    is_unsignalled: bool,
    pub(crate) timings: Timings,
}

pub(crate) fn measure(
    run: &Run<'_>,
    operation: Operation,
    size: usize,
    is_unsignalled: bool,
) -> Result<Latency> {
    let role = match operation {
        Operation::Send => Role::AnswerSends,
        Operation::Write if is_unsignalled => Role::AnswerWritesUnsignalled,
        Operation::Write => Role::AnswerWrites,
        Operation::Read => Role::Idle,
    };
    let (mut link, boxes, _) = run.begin(role, size, 1)?;
    let mut player = Player::new(boxes, role)?;
    player.time(&mut link, run.warm_up())?;
    player.boxes.region.write(0, &vec![0; size])?;
    let timings = player.time(&mut link, run.duration)?;

    let mut expected = player.boxes.servers_message();
    if operation == Operation::Write {
        expected[size - 1] = player.mark();
    }
    pattern::check(&player.boxes.region, &expected)?;
    link.close();
    Ok(Latency { operation, size, is_unsignalled, timings })
}

pub(super) fn answer(link: Link, boxes: Mailboxes, role: Role) -> Result<()> {
    let mut player = Player::new(boxes, role)?;
    server::until_client_leaves(link, |link| {
        player.round += 1;
        player.await_message(link)?;
        player.send_message(link)?;
        player.restock(link)
    })
}

/// One end of a ping-pong.
struct Player {
    boxes: Mailboxes,
    role: Role,
    /// A copy of the outbox, if it is short enough.
    inline: Option<Vec<u8>>,
    round: u64,
}

impl Player {
    fn new(boxes: Mailboxes, role: Role) -> Result<Self> {
        Ok(Self { inline: boxes.inline_copy()?, boxes, role, round: 0 })
    }

    fn time(&mut self, link: &mut Link, duration: Duration) -> Result<Timings> {
        let mut timings = Timings::new();
        let mut last = Instant::now();
        let end = last + duration;
        loop {
            self.round += 1;
            let legs = if self.role == Role::Idle {
                link.post(self.boxes.work(Operation::Read)?)?;
                link.spin()?;
                1
            } else {
                self.send_message(link)?;
                self.restock(link)?;
                self.await_message(link)?;
                2
            };
            let now = Instant::now();
            timings.record((now - last) / legs);
            last = now;
            if now >= end {
                return Ok(timings);
            }
        }
    }

    /// The last byte of this round's writes: never 0, and never that of the round before.
    fn mark(&self) -> u8 {
        (self.round % 255) as u8 + 1
    }

    #[inline]
    fn send_message(&mut self, link: &mut Link) -> Result<()> {
        let (mark, size) = (self.mark(), self.boxes.size);
        let is_write = self.role != Role::AnswerSends;
        match &mut self.inline {
            Some(copy) if is_write => copy[size - 1] = mark,
            None if is_write => self.boxes.region.write(2 * size - 1, &[mark])?,
            _ => {}
        }
        let message = match &self.inline {
            Some(copy) => Memory::inline(copy),
            None => self.boxes.outbox()?.into(),
        };
        let work = if is_write {
            SendWork::write(message, self.boxes.remote)
        } else {
            SendWork::send(message)
        };
        let is_signalled =
            self.role == Role::AnswerWrites || self.round.is_multiple_of(SIGNAL_EVERY);
        link.post(if is_signalled { work } else { work.unsignalled() })
    }

    /// Makes room for later rounds, while the message is on its way.
    #[inline]
    fn restock(&self, link: &mut Link) -> Result<()> {
        match self.role {
            Role::AnswerSends => link.post_receive(self.boxes.inbox()?),
            Role::AnswerWrites => link.spin().map(drop),
            // The signalled write before the one just posted has long completed.
            _ if self.round.is_multiple_of(SIGNAL_EVERY) && self.round > SIGNAL_EVERY => {
                link.spin().map(drop)
            }
            _ => interrupt::check(),
        }
    }

    #[inline]
    fn await_message(&self, link: &mut Link) -> Result<()> {
        if self.role != Role::AnswerSends {
            return link.watch(&self.boxes.region, self.boxes.size - 1, self.mark());
        }
        while !link.spin()?.kind().is_receive() {}
        Ok(())
    }
}

impl Report for Latency {
    fn to_json(&self) -> Value {
        self.timings.add_to(json!({
            "event": "latency",
            "op": self.operation.to_string(),
            "size": self.size,
            "unsignalled": self.is_unsignalled,
            "one_way": self.operation != Operation::Read,
            "samples": self.timings.count(),
        }))
    }

    fn lines(&self) -> Vec<String> {
        let Self { operation, timings, .. } = self;
        let manner = if self.is_unsignalled { "unsignalled " } else { "" };
        let span = if *operation == Operation::Read { "there and back" } else { "one way" };
        let (size, count) = (units::bytes(self.size as u64), timings.count());
        vec![
            format!("{manner}{operation} of {size}, {span}, over {count} round trips"),
            format!("  {timings}"),
        ]
    }
}
