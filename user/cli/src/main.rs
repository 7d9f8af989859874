//! The `winverbs` command. `docs/reference/command.md` describes it.

mod address;
mod bench;
mod demo;
mod doctor;
mod failure;
mod greeting;
mod help;
mod info;
mod interrupt;
mod link;
#[cfg(windows)]
mod networkdirect;
mod output;
mod partner;
mod partner_server;
mod pattern;
mod ping;
mod pkey;
mod rds;
mod run;
mod server;
mod status;
mod timings;
mod transfer;
mod units;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use winverbs::Provider;

use failure::{Failure, Kind, Result};
use output::Output;

const EXIT_CODES: &str = "\
Exit codes:
  0    success
  1    another failure
  2    bad arguments
  3    cannot listen or connect
  4    the connection broke, or the peer misbehaved
  5    a file cannot be read or stored
  6    `run --require` saw no RDMA message
  126  `run` cannot start the program
  127  `run` cannot find it
  130  interrupted";

/// RDMA over software RoCEv2, with no RDMA hardware. Start with `winverbs demo`.
#[derive(Parser)]
#[command(name = "winverbs", version, after_help = EXIT_CODES)]
struct Arguments {
    /// Print one JSON object a line, for errors too
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Connect two processes, move a file between them, and measure the connection
    Demo,
    /// Show the host in use and why, its devices and its limits
    Info,
    /// Check this machine, and a peer if one is given, and say how to mend what is wrong
    Doctor(doctor::Arguments),
    /// List this user's processes, with their listeners, queue pairs and counters
    Status(status::Arguments),
    /// Show or change the partition tables
    #[command(subcommand)]
    Pkey(pkey::Command),
    /// Check that a peer answers, or answer others
    Ping(ping::Arguments),
    /// Send a file to `winverbs recv`
    Send(transfer::SendArguments),
    /// Receive one file from `winverbs send`
    Recv(transfer::ReceiveArguments),
    /// Measure latency, bandwidth, the message or connection rate, or RDS
    #[command(subcommand)]
    Bench(bench::Command),
    /// Run a program that uses libibverbs, librdmacm or NetworkDirect on WinVerbs
    Run(run::Arguments),
    /// Unpack the libraries and headers for those, and print the folder
    Libs(run::LibsArguments),
    /// Offer the NetworkDirect provider to every program on this machine, or stop doing so
    #[cfg(windows)]
    #[command(subcommand, name = "networkdirect")]
    NetworkDirect(networkdirect::Command),
    /// Use reliable datagram sockets
    #[command(subcommand)]
    Rds(rds::Command),
    #[command(flatten)]
    Help(help::Command),
    #[command(hide = true)]
    Partner(partner_server::Arguments),
}

impl Command {
    fn needs_software_adapter(&self) -> bool {
        match self {
            Self::Partner(arguments) => arguments.rds,
            other => matches!(
                other,
                Self::Status(_) | Self::Rds(_) | Self::Bench(bench::Command::Rds(_))
            ),
        }
    }

    fn run(self, output: &Output) -> Result<()> {
        // These need no driver, and the program must inherit the signals as they are.
        match &self {
            Self::Run(arguments) => return run::run(arguments, output),
            Self::Libs(arguments) => return run::run_libs(arguments, output),
            Self::Help(command) => return help::run(command, output),
            #[cfg(windows)]
            Self::NetworkDirect(command) => return networkdirect::run(command, output),
            _ => interrupt::install()?,
        }
        // It has most to say when there is no provider.
        if let Self::Doctor(arguments) = &self {
            return doctor::run(arguments, output);
        }
        let provider = &if self.needs_software_adapter() {
            Provider::open_software()
        } else {
            Provider::open()
        }?;
        match self {
            Self::Demo => demo::run(provider, output),
            Self::Info => info::run(provider, output),
            Self::Status(arguments) => status::run(provider, &arguments, output),
            Self::Pkey(command) => pkey::run(provider, &command, output),
            Self::Ping(arguments) => ping::run(provider, &arguments, output),
            Self::Send(arguments) => transfer::run_send(provider, &arguments, output),
            Self::Recv(arguments) => transfer::run_receive(provider, &arguments, output),
            Self::Bench(command) => bench::run(provider, &command, output),
            Self::Rds(command) => rds::run(provider, &command, output),
            Self::Partner(arguments) => partner_server::run(provider, &arguments, output),
            Self::Run(_) | Self::Libs(_) | Self::Help(_) | Self::Doctor(_) => Ok(()),
            #[cfg(windows)]
            Self::NetworkDirect(_) => Ok(()),
        }?;
        output.check()
    }
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return refuse(&error),
    };
    let output = Output::new(arguments.json);
    match arguments.command.run(&output) {
        Ok(()) => ExitCode::SUCCESS,
        // Ctrl-C also ends a second process, and the loss of that one is not the cause.
        Err(failure) => output.fail(&interrupt::check().err().unwrap_or(failure)),
    }
}

fn refuse(error: &clap::Error) -> ExitCode {
    let mut options = std::env::args_os().take_while(|word| word != "--");
    if !error.use_stderr() || !options.any(|word| word == "--json") {
        error.exit();
    }
    let text = error.to_string();
    let first_paragraph = text.lines().take_while(|line| !line.is_empty()).map(str::trim);
    let message = first_paragraph.collect::<Vec<_>>().join(" ");
    let failure = Failure::new(Kind::Usage, message.trim_start_matches("error: "));
    Output::new(true).fail(&failure.hint("see --help"))
}
