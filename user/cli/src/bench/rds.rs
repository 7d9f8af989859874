//! `winverbs bench rds`: plain messages, and RDMA writes under each notification semantics.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde_json::json;
use winverbs::rds::{
    Cookie, Event, MAX_BYTES, Message, Notification, NotifyWhen, Options, Received, Socket,
    Transfer, TransferStatus,
};
use winverbs::{Access, ErrorKind, Provider, Region};

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use crate::partner::Partner;
use crate::rds::{bind_towards, listen, receive_until};
use crate::timings::Timings;
use crate::{interrupt, pattern, units};

const REPLY_TIME: Duration = Duration::from_secs(10);
const MOST_CLIENTS: usize = 1024;
/// The same for all clients, as they all write to the same memory.
const SEED: u64 = 1;
/// The bytes of a message, and of a write with how many are in flight, for bandwidth.
const LONG_MESSAGE: usize = 64 << 10;
const LONG_WRITES: (usize, u64) = (MAX_BYTES, 4);
const SHORT_WRITES_IN_FLIGHT: u64 = 64;

// The first byte of a message says what the server is to do with it.
const COUNT: u8 = b'c';
const ECHO: u8 = b'e';
const TELL_COUNT: u8 = b't';

const SEMANTICS: [(NotifyWhen, &str); 3] = [
    (NotifyWhen::TransferDone, "transfer_done"),
    (NotifyWhen::MessageSent, "message_sent"),
    (NotifyWhen::MessageAcknowledged, "message_acknowledged"),
];

#[derive(clap::Args)]
#[command(after_help = "With no address and no --listen, a second process here is the other end.")]
pub(crate) struct Arguments {
    /// The listener: an IPv4 address, [an IPv6 address] or a host name, and its RDS port
    #[arg(value_name = "ADDR:PORT", value_parser = Address::of_peer, conflicts_with = "listen")]
    peer: Option<Address>,
    /// Serve clients here until Ctrl-C; port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<Address>,
    /// Bytes in each message or write, for the rate and the delay; up to 1M
    #[arg(long, default_value = "64", value_parser = units::parse_size::<MAX_BYTES>, conflicts_with = "listen")]
    size: usize,
    /// How long to measure each of the twelve figures, after a warm-up of a tenth as long
    #[arg(long, value_name = "TIME", default_value = "0.5s", value_parser = units::parse_duration, conflicts_with = "listen")]
    duration: Duration,
}

pub(super) fn run(provider: &Provider, arguments: &Arguments, output: &Output) -> Result<()> {
    let measure_against = |peer: &Address| {
        let (socket, peer) = peer.try_each(provider, |one| bind_towards(provider, one))?;
        Client::new(socket, peer)?.measure(arguments, output)
    };
    match (&arguments.peer, &arguments.listen) {
        (_, Some(address)) => serve(&listen(provider, address, output)?),
        (Some(peer), _) => measure_against(peer),
        (None, None) => {
            Partner::for_rds()?.attend(|partner| measure_against(&Address::Numeric(partner.bench)))
        }
    }
}

pub(crate) fn serve(socket: &Socket) -> Result<()> {
    let memory = socket.create_region(MAX_BYTES)?.slice(0, MAX_BYTES)?;
    let lent = socket.register(memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let (mut buffer, mut counts) = (vec![0; MAX_BYTES], HashMap::<SocketAddr, u64>::new());
    loop {
        let event = receive_until(socket, &mut buffer, Instant::now() + REPLY_TIME)?;
        let Some(Event::Message(Received { source, length, .. })) = event else { continue };
        let replied = match buffer[..length] {
            [ECHO, ..] => socket.try_send(&Message::new(&buffer[..length]), source),
            [TELL_COUNT] => {
                let count = counts.remove(&source).unwrap_or(0).to_be_bytes();
                socket.try_send(&Message::new(&count).cookie(lent.cookie()), source)
            }
            [COUNT, ..] if counts.len() < MOST_CLIENTS || counts.contains_key(&source) => {
                *counts.entry(source).or_default() += 1;
                Ok(())
            }
            _ => Ok(()),
        };
        if replied.is_err() {
            // Replies to a client that has gone would fill the buffer for all others.
            socket.cancel_sent_to(source)?;
        }
    }
}

struct Client {
    socket: Socket,
    peer: SocketAddr,
    memory: Region,
    cookie: Cookie,
}

struct Figures {
    messages_per_second: f64,
    bytes_per_second: f64,
    delay: Timings,
}

impl Client {
    fn new(socket: Socket, peer: SocketAddr) -> Result<Self> {
        let memory = socket.create_region(MAX_BYTES)?;
        let mut client = Self { socket, peer, memory, cookie: Cookie(0) };
        let first = client.ask_count().map_err(|failure| match failure.kind {
            Kind::PeerLost => Failure { kind: Kind::Unreachable, ..failure }
                .hint("run `winverbs bench rds --listen ADDR:PORT` there"),
            _ => failure,
        });
        client.cookie = first?.1.ok_or_else(|| Failure::protocol("lent no memory"))?;
        Ok(client)
    }

    fn measure(
        &self,
        &Arguments { size, duration, .. }: &Arguments,
        output: &Output,
    ) -> Result<()> {
        let sizes = [size, LONG_MESSAGE, LONG_WRITES.0].map(|size| units::bytes(size as u64));
        output.line(&format!(
            "rate and delay with {}; bandwidth with messages of {} and writes of {}",
            sizes[0], sizes[1], sizes[2]
        ));
        let plain = self.measure_messages(size, duration)?;
        output.line(&plain.line("plain messages", "round trip"));
        let mut writes = serde_json::Map::new();
        for (when, name) in SEMANTICS {
            self.socket.configure(&Options::new().notify_when(when))?;
            let figures = self.measure_writes(size, duration)?;
            output.line(&figures.line(&format!("writes, {}", name.replace('_', " ")), "notified"));
            writes.insert(name.into(), figures.to_json());
        }
        output.event(
            &json!({"event": "rds", "size": size, "messages": plain.to_json(), "writes": writes}),
        );
        Ok(())
    }

    fn measure_messages(&self, size: usize, duration: Duration) -> Result<Figures> {
        let stream = |size: usize| {
            let payload = vec![COUNT; size];
            self.rate(duration, |_| self.send(&Message::new(&payload)), |_| Ok(()))
        };
        let (question, mut answer) = (vec![ECHO; size], vec![0; size]);
        Ok(Figures {
            messages_per_second: stream(size)?,
            bytes_per_second: stream(LONG_MESSAGE)? * LONG_MESSAGE as f64,
            delay: time_each(duration, || {
                self.send(&Message::new(&question))?;
                self.next(&mut answer).map(drop)
            })?,
        })
    }

    /// Each write has a message of one byte.
    fn measure_writes(&self, size: usize, duration: Duration) -> Result<Figures> {
        let bytes = pattern::bytes(SEED, MAX_BYTES);
        self.memory.write(0, &bytes)?;
        let write = |size| -> Result<()> {
            let pieces = [self.memory.slice(0, size)?];
            let write = Transfer::write(&pieces, self.cookie).notify(0);
            self.send(&Message::new(&[COUNT]).transfer(write))
        };
        let stream = |(size, in_flight): (usize, u64)| {
            let step = |sent| {
                if sent >= in_flight { self.await_notification() } else { Ok(()) }?;
                write(size)
            };
            let finish =
                |sent: u64| (0..sent.min(in_flight)).try_for_each(|_| self.await_notification());
            self.rate(duration, step, finish)
        };
        let messages_per_second = stream((size, SHORT_WRITES_IN_FLIGHT))?;
        let bytes_per_second = stream(LONG_WRITES)? * LONG_WRITES.0 as f64;
        let delay = time_each(duration, || write(size).and_then(|()| self.await_notification()))?;
        self.ask_count()?;

        self.memory.write(0, &vec![0; MAX_BYTES])?;
        let whole = [self.memory.slice(0, MAX_BYTES)?];
        self.send(
            &Message::new(&[]).transfer(Transfer::read(&whole, self.cookie).silent().notify(0)),
        )?;
        self.await_notification()?;
        pattern::check(&self.memory, &bytes)?;
        Ok(Figures { messages_per_second, bytes_per_second, delay })
    }

    /// Messages a second, up to the server's word that it has received them all. Both calls are given
    /// the count so far.
    fn rate(
        &self,
        duration: Duration,
        send: impl Fn(u64) -> Result<()>,
        finish: impl Fn(u64) -> Result<()>,
    ) -> Result<f64> {
        let run = |duration| {
            let (start, mut sent) = (Instant::now(), 0);
            while sent == 0 || start.elapsed() < duration {
                send(sent)?;
                sent += 1;
            }
            finish(sent)?;
            match self.ask_count()?.0 {
                count if count == sent => Ok(sent as f64 / start.elapsed().as_secs_f64()),
                count => {
                    Err(Failure::new(Kind::Corrupt, format!("{count} of {sent} messages came")))
                }
            }
        };
        run(duration / 10)?;
        run(duration)
    }

    fn ask_count(&self) -> Result<(u64, Option<Cookie>)> {
        self.send(&Message::new(&[TELL_COUNT]))?;
        let mut count = [0; 8];
        match self.next(&mut count)? {
            Event::Message(Received { length: 8, cookie, .. }) => {
                Ok((u64::from_be_bytes(count), cookie))
            }
            _ => Err(Failure::protocol("did not answer as a benchmark does")),
        }
    }

    fn await_notification(&self) -> Result<()> {
        match self.next(&mut [])? {
            Event::Notification(Notification { status: TransferStatus::Success, .. }) => Ok(()),
            Event::Notification(Notification { status, .. }) => {
                Err(Failure::new(Kind::PeerLost, format!("a transfer has failed ({status:?})")))
            }
            _ => Err(Failure::protocol("sent a message out of turn")),
        }
    }

    fn send(&self, message: &Message<'_>) -> Result<()> {
        for _ in 0..REPLY_TIME.div_duration_f32(interrupt::TICK) as u32 {
            interrupt::check()?;
            match self.socket.send(message, self.peer, interrupt::TICK) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                sent => return Ok(sent?),
            }
        }
        Err(self.silence())
    }

    fn next(&self, buffer: &mut [u8]) -> Result<Event> {
        let event = receive_until(&self.socket, buffer, Instant::now() + REPLY_TIME)?;
        event.ok_or_else(|| self.silence())
    }

    fn silence(&self) -> Failure {
        Failure::new(Kind::PeerLost, format!("{} has not answered for {REPLY_TIME:?}", self.peer))
    }
}

fn time_each(duration: Duration, mut exchange: impl FnMut() -> Result<()>) -> Result<Timings> {
    let (mut timings, counted_from) = (Timings::new(), Instant::now() + duration / 10);
    while timings.count() == 0 || counted_from.elapsed() < duration {
        let start = Instant::now();
        exchange()?;
        if start >= counted_from {
            timings.record(start.elapsed());
        }
    }
    Ok(timings)
}

impl Figures {
    fn line(&self, name: &str, delay: &str) -> String {
        let [median, p99] = [0.5, 0.99].map(|share| units::time(self.delay.quantile(share)));
        format!(
            "  {name:<28} {:>8.0} messages/s {:>11}   {delay} in {median} (p99 {p99})",
            self.messages_per_second,
            units::rate(self.bytes_per_second)
        )
    }

    fn to_json(&self) -> serde_json::Value {
        self.delay.add_to(json!({
            "messages_per_second": self.messages_per_second,
            "bytes_per_second": self.bytes_per_second,
            "samples": self.delay.count(),
        }))
    }
}
