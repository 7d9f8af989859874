//! What the second process of `demo` and `bench` does.
//!
//! It serves on loopback for as long as its standard input is open, so it ends with its parent,
//! however that ends.

use std::net::Ipv4Addr;
use std::{io, thread};

use serde_json::json;
use winverbs::Provider;

use crate::address::Address;
use crate::failure::{Failure, Kind, Result};
use crate::greeting::Service;
use crate::output::Output;
use crate::server::Server;
use crate::transfer::{self, Destination};
use crate::{bench, interrupt, rds};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(long)]
    cpu: Option<usize>,
    /// Also receive one file, into a temporary folder
    #[arg(long)]
    file: bool,
    /// Serve the RDS benchmark and nothing else
    #[arg(long)]
    pub(crate) rds: bool,
}

pub(crate) fn run(provider: &Provider, arguments: &Arguments, output: &Output) -> Result<()> {
    let watch_parent = || {
        // An error means the same as the end.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        interrupt::request();
    };
    thread::Builder::new().spawn(watch_parent).map_err(interrupt::no_thread)?;
    if arguments.rds {
        let socket = rds::bind_on_loopback(provider, None)?;
        let (ip, port) = (socket.local_address().ip(), socket.local_address().port());
        output.event(&json!({"address": ip.to_string(), "bench": port, "files": 0}));
        return bench::rds::serve(&socket);
    }
    let any_port = Address::Numeric((Ipv4Addr::LOCALHOST, 0).into());
    let listen = |service| Server::listen(provider, &any_port, true, service, None);
    let (benchmarks, files) = (listen(Service::Bench)?, listen(Service::Transfer)?);
    let folder =
        arguments.file.then(|| tempfile::TempDir::with_prefix("winverbs-demo-")).transpose();
    let folder =
        folder.map_err(|error| Failure::io(Kind::File, "make a temporary folder", &error))?;
    output.event(&json!({
        "bench": benchmarks.address().port(),
        "files": files.address().port(),
        "folder": folder.as_ref().and_then(|folder| folder.path().file_name()?.to_str()),
    }));
    if let Some(folder) = &folder {
        transfer::receive(files, &Destination::new(folder.path(), false)?, output.progress_bar())?;
    }
    benchmarks.serve_each(|request| bench::serve(provider, request, true, arguments.cpu))
}
