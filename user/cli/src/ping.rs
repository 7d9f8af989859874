//! `winverbs ping`: messages that the server sends back.

use std::time::{Duration, Instant};

use serde_json::json;
use winverbs::{Provider, ReceiveWork, Region, SendWork};

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::greeting::Service;
use crate::link::{self, Link};
use crate::output::Output;
use crate::server::{self, Request, Server, Side};
use crate::timings::Timings;
use crate::{pattern, units};

const MOST_BYTES: usize = 1 << 20;
const QUEUE_DEPTH: usize = 8;
const REPLY_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("side").args(["peer", "listen"]).required(true))]
pub(crate) struct Arguments {
    #[command(flatten)]
    side: Side,
    /// Messages to send; 0 goes on until Ctrl-C
    #[arg(short, long, default_value_t = 4, conflicts_with = "listen")]
    count: u64,
    /// Bytes in each message, up to 1M
    #[arg(short, long, default_value = "64", value_parser = units::parse_size::<MOST_BYTES>, conflicts_with = "listen")]
    size: usize,
    /// The pause after each reply
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = units::parse_duration, conflicts_with = "listen")]
    interval: Duration,
}

pub(crate) fn run(provider: &Provider, arguments: &Arguments, output: &Output) -> Result<()> {
    let Side { peer, listen, local_only } = &arguments.side;
    match (peer, listen) {
        (Some(peer), _) => ping(provider, peer, arguments, output),
        (None, Some(address)) => {
            Server::listen(provider, address, *local_only, Service::Ping, Some(output))?
                .serve_each(echo)
        }
        (None, None) => unreachable!("the parser requires one"),
    }
}

fn echo(request: Request) -> Result<()> {
    let size = request.agree(|mut terms| terms.count("size", MOST_BYTES))?;
    let queues = request.into_queues(QUEUE_DEPTH)?;
    // One takes the next message while the other waits for its ACK.
    queues
        .qp
        .post_receives(queues.pd().create_buffers(2, size)?.into_iter().map(ReceiveWork::new))?;
    server::until_client_leaves(queues.accept(Service::Ping, &[])?, |link| {
        let mut completion = link.wait()?;
        match completion.take_buffer() {
            Some(buffer) if completion.kind().is_receive() => link.post(SendWork::send(buffer)),
            Some(buffer) => link.post_receive(buffer),
            None => Ok(()),
        }
    })
}

fn ping(provider: &Provider, peer: &Address, arguments: &Arguments, output: &Output) -> Result<()> {
    let size = arguments.size;
    let terms = (size as u32).to_be_bytes();
    let (link, _) =
        link::dial(provider, peer, QUEUE_DEPTH, |queues| queues.connect(Service::Ping, &terms))?;
    let region = link.pd().create_region(2 * size, winverbs::Access::LOCAL_WRITE)?;
    let series = Series {
        peer: link.peer().to_string(),
        size,
        count: arguments.count,
        interval: arguments.interval,
    };
    let exchange =
        |link: &mut Link, sequence| exchange(link, &region, &pattern::bytes(sequence, size));
    series
        .run(output, link, exchange, |link, end| Ok(link.wait_until(end)?.is_some()))
        .map(Link::close)
}

/// The pings of `winverbs ping` or of `winverbs rds ping`.
pub(crate) struct Series {
    pub(crate) peer: String,
    pub(crate) size: usize,
    /// 0 has no end.
    pub(crate) count: u64,
    pub(crate) interval: Duration,
}

impl Series {
    /// Reports each reply, and a summary however it ends. `idle` waits until the time that it is
    /// given, or else tells that something came earlier.
    pub(crate) fn run<T>(
        self,
        output: &Output,
        mut via: T,
        exchange: impl Fn(&mut T, u64) -> Result<Duration>,
        idle: impl Fn(&mut T, Instant) -> Result<bool>,
    ) -> Result<T> {
        let (Self { peer, size, count, interval }, mut timings, mut sent) =
            (self, Timings::new(), 0);
        let bytes =
            if size == 0 { String::new() } else { format!(": {}", units::bytes(size as u64)) };
        let result: Result<()> = (|| loop {
            sent += 1;
            let time = exchange(&mut via, sent)?;
            timings.record(time);
            let time = units::microseconds(time);
            let event = json!({"event": "reply", "peer": peer, "sequence": sent, "size": size, "round_trip_us": time});
            output.report(
                &event,
                &format!("reply {sent} from {peer}{bytes} in {}", units::time(time)),
            );
            if sent == count || output.is_closed() {
                return Ok(());
            }
            let resume = Instant::now() + interval;
            while Instant::now() < resume && idle(&mut via, resume)? {}
        })();

        let received = timings.count();
        let figures = if received > 0 { format!("; round trip {timings}") } else { String::new() };
        let event = json!({"event": "ping", "peer": peer, "size": size, "sent": sent, "received": received});
        output
            .report(&timings.add_to(event), &format!("{sent} sent, {received} answered{figures}"));
        result.map(|()| via)
    }
}

/// The reply lands in the first half of the region, and the message leaves from the second.
fn exchange(link: &mut Link, region: &Region, message: &[u8]) -> Result<Duration> {
    let size = message.len();
    region.write(size, message)?;
    link.post_receive(region.slice(0, size)?)?;
    let start = Instant::now();
    link.post(SendWork::send(region.slice(size, size)?))?;
    while let Some(completion) = link.wait_until(start + REPLY_TIME)? {
        if completion.kind().is_receive() {
            let time = start.elapsed();
            return pattern::check(region, message).map(|()| time);
        }
    }
    Err(Failure::new(Kind::PeerLost, format!("{} has not replied for {REPLY_TIME:?}", link.peer())))
}
