//! `winverbs bench stream`: a `Stream` beside a TCP socket, with the same blocking calls on each.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use winverbs::stream::StreamOptions;
use winverbs::{Provider, Stream, StreamListener};

use super::session::{check_processor, pin};
use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use crate::timings::Timings;
use crate::{interrupt, units};

const MOST_BYTES: usize = 64 << 20;
/// The two kinds of socket take turns, so that a change in the machine's load meets both.
const TURNS: u32 = 10;

// A message's first byte says whether to send it back, or only to say that all has been read.
const ECHO: u8 = b'e';
const MORE: u8 = b'm';
const LAST: u8 = b'l';

#[derive(clap::Args)]
#[command(after_help = "A second process here is the other end.")]
pub(crate) struct Arguments {
    /// Bytes in each message of the round trips, up to 64M
    #[arg(long, default_value = "64", value_parser = units::parse_size::<MOST_BYTES>)]
    size: usize,
    /// Bytes in each write and read for the throughput, up to 64M
    #[arg(long, default_value = "128K", value_parser = units::parse_size::<MOST_BYTES>)]
    block: usize,
    /// How long to measure each of the four figures, after a warm-up of a tenth as long
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::parse_duration)]
    duration: Duration,
    /// Pin the client's measuring thread to processor A, and the server's to B
    #[arg(long, value_name = "A,B", value_parser = super::parse_processors)]
    cpus: Option<(usize, usize)>,
    /// Be the second process
    #[arg(long, hide = true)]
    serve: bool,
}

trait Socket: Read + Write {}

impl<T: Read + Write> Socket for T {}

/// It ends by itself when its sockets do. This is for a failure before they are connected.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) fn run(provider: &Provider, arguments: &Arguments, output: &Output) -> Result<()> {
    if arguments.size == 0 || arguments.block == 0 {
        return Err(Failure::new(Kind::Usage, "a stream cannot carry an empty message"));
    }
    let (processor, server_processor) = arguments.cpus.unzip();
    [processor, server_processor].into_iter().try_for_each(check_processor)?;
    let options = StreamOptions::new().provider(provider).local_only(true);
    if arguments.serve {
        let sockets = accept(&options).map_err(lost)?;
        pin(server_processor)?;
        return serve(sockets, arguments).map_err(lost);
    }
    let (_server, mut sockets) = connect(&options)
        .map_err(|error| Failure::io(Kind::Other, "start a second process", &error))?;
    pin(processor)?;
    let [stream, tcp] = measure(&mut sockets, arguments)?;
    report(arguments, &stream, &tcp, output);
    Ok(())
}

fn lost(error: io::Error) -> Failure {
    Failure::io(Kind::PeerLost, "reach the other process", &error)
}

fn accept(options: &StreamOptions) -> io::Result<[Box<dyn Socket>; 2]> {
    let any_port = (Ipv4Addr::LOCALHOST, 0);
    let (streams, tcp) =
        (StreamListener::bind_with(any_port, options)?, TcpListener::bind(any_port)?);
    writeln!(io::stdout(), "{} {}", streams.local_addr()?, tcp.local_addr()?)?;
    // The client connects this one last, so the wait ends even if the client has gone.
    let (stream, _) = streams.accept_timeout(Duration::from_secs(60))?;
    let (tcp, _) = tcp.accept()?;
    tcp.set_nodelay(true)?;
    Ok([Box::new(stream), Box::new(tcp)])
}

fn connect(options: &StreamOptions) -> io::Result<(Server, [Box<dyn Socket>; 2])> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).arg("--serve");
    let mut server = Server(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
    let mut line = String::new();
    BufReader::new(server.0.stdout.as_mut().expect("it is piped")).read_line(&mut line)?;
    let addresses: Vec<SocketAddr> = line.split_whitespace().flat_map(str::parse).collect();
    let [stream, tcp] = addresses[..] else { return Err(io::Error::other("it ended at once")) };
    let tcp = TcpStream::connect(tcp)?;
    tcp.set_nodelay(true)?;
    let stream = Stream::connect_with(stream, options, Duration::MAX)?;
    Ok((server, [Box::new(stream), Box::new(tcp)]))
}

/// Each turn is round trips and then blocks on one socket, and the same on the other.
fn serve(mut sockets: [Box<dyn Socket>; 2], arguments: &Arguments) -> io::Result<()> {
    let (mut message, mut block) = (vec![0; arguments.size], vec![0; arguments.block]);
    loop {
        for socket in &mut sockets {
            while socket.read_exact(&mut message).map(|()| message[0] == ECHO)? {
                socket.write_all(&message)?;
            }
            while socket.read_exact(&mut block).map(|()| block[0] == MORE)? {}
            socket.write_all(&[LAST])?;
        }
    }
}

struct Figures {
    round_trips: Timings,
    bytes: u64,
    time: Duration,
}

impl Figures {
    fn new() -> Self {
        Self { round_trips: Timings::new(), bytes: 0, time: Duration::ZERO }
    }

    fn take_turn(
        &mut self,
        socket: &mut dyn Socket,
        [message, block]: &mut [Vec<u8>; 2],
        duration: Duration,
    ) -> Result<()> {
        let (start, mut last) = (Instant::now(), Instant::now());
        message[0] = ECHO;
        while message[0] == ECHO {
            interrupt::check()?;
            socket.write_all(message).and_then(|()| socket.read_exact(message)).map_err(lost)?;
            let earlier = std::mem::replace(&mut last, Instant::now());
            self.round_trips.record(last - earlier);
            message[0] = if last - start < duration { ECHO } else { LAST };
        }
        socket.write_all(message).map_err(lost)?;

        let start = Instant::now();
        block[0] = MORE;
        while block[0] == MORE {
            interrupt::check()?;
            block[0] = if start.elapsed() < duration { MORE } else { LAST };
            socket.write_all(block).map_err(lost)?;
            self.bytes += block.len() as u64;
        }
        socket.read_exact(&mut [0]).map_err(lost)?;
        self.time += start.elapsed();
        Ok(())
    }

    fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.time.as_secs_f64()
    }

    fn to_json(&self) -> Value {
        let (samples, rate) = (self.round_trips.count(), self.bytes_per_second());
        self.round_trips.add_to(json!({"bytes_per_second": rate, "samples": samples}))
    }
}

fn measure(sockets: &mut [Box<dyn Socket>; 2], arguments: &Arguments) -> Result<[Figures; 2]> {
    let mut buffers = [arguments.size, arguments.block].map(|length| vec![1; length]);
    let mut take_turns = |count| {
        let mut all = [Figures::new(), Figures::new()];
        for _ in 0..count {
            for (figures, socket) in all.iter_mut().zip(&mut *sockets) {
                figures.take_turn(socket, &mut buffers, arguments.duration / TURNS)?;
            }
        }
        Ok(all)
    };
    take_turns(1).and_then(|_warm_up| take_turns(TURNS))
}

fn report(arguments: &Arguments, stream: &Figures, tcp: &Figures, output: &Output) {
    let [ours, theirs] =
        [stream, tcp].map(|it| (it.round_trips.quantile(0.5), it.bytes_per_second()));
    let ratios = (ours.0 / theirs.0, ours.1 / theirs.1);
    output.event(&json!({
        "event": "stream",
        "size": arguments.size,
        "block": arguments.block,
        "stream": stream.to_json(),
        "tcp": tcp.to_json(),
        "round_trip_ratio": ratios.0,
        "throughput_ratio": ratios.1,
    }));
    let [size, block] = [arguments.size, arguments.block].map(|it| units::bytes(it as u64));
    let (times, rates) = ([ours.0, theirs.0].map(units::time), [ours.1, theirs.1].map(units::rate));
    for (what, [ours, theirs], ratio) in [
        (format!("median round trip of {size}"), times, ratios.0),
        (format!("throughput in blocks of {block}"), rates, ratios.1),
    ] {
        output.line(&format!("{what}: {ours}, which is {ratio:.2} × TCP's {theirs}"));
    }
}
