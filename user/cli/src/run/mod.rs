//! `winverbs run` and `winverbs libs`: C programs on our libibverbs and librdmacm.

mod files;
mod place;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use files::Files;

const SEARCH_PATH: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct LibsArguments {
    /// Write the libraries here, and the headers into its `include`; by default, where `run` does
    folder: Option<PathBuf>,
}

/// Returns only if the program cannot be started.
pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let folder = place::provide(&Files::embedded()?)?;
    let (program, words) = arguments.words.split_first().expect("clap requires one");
    let error =
        become_program(Command::new(program).args(words).env(SEARCH_PATH, path_with(folder)));
    let kind =
        if error.kind() == io::ErrorKind::NotFound { Kind::NoProgram } else { Kind::CannotRun };
    Err(Failure::io(kind, format_args!("run {}", Path::new(program).display()), &error))
}

pub(crate) fn run_libs(arguments: &LibsArguments, output: &Output) -> Result<()> {
    let files = Files::embedded()?;
    let folder = match &arguments.folder {
        None => place::provide(&files)?,
        Some(folder) => {
            let written = files.write_to(folder).and_then(|()| std::path::absolute(folder));
            let action = format!("write the libraries to {}", folder.display());
            written.map_err(|error| Failure::io(Kind::File, action, &error))?
        }
    };
    let folder = folder.to_string_lossy();
    output.report(&json!({ "event": "libraries", "folder": folder }), &folder);
    output.check()
}

/// Adds no empty entry, which would stand for the current folder.
fn path_with(folder: PathBuf) -> OsString {
    let mut path = folder.into_os_string();
    if let Some(rest) = std::env::var_os(SEARCH_PATH).filter(|rest| !rest.is_empty()) {
        path.push(if cfg!(windows) { ";" } else { ":" });
        path.push(rest);
    }
    path
}

/// The program takes this process over, so signals and the exit status need no passing on.
#[cfg(unix)]
fn become_program(command: &mut Command) -> io::Error {
    std::os::unix::process::CommandExt::exec(command)
}

/// The console gives Ctrl-C to the program too, and that decides what it means.
#[cfg(windows)]
fn become_program(command: &mut Command) -> io::Error {
    if let Err(failure) = crate::interrupt::install() {
        return io::Error::other(failure.message);
    }
    match command.status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => error,
    }
}
