//! `winverbs run` and `winverbs libs`: programs on our libibverbs, librdmacm and NetworkDirect.

pub(crate) mod files;
mod folder;
mod place;
#[cfg(windows)]
mod preload;
mod process;
mod summary;

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use winverbs::traffic::{FOLDER_VARIABLE, Traffic};

use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use files::Files;
use folder::RunFolder;

const SEARCH_PATH: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Fail if the program ends well without having moved one RDMA message
    #[arg(long)]
    require: bool,
    /// Print what the program and its children have moved, to standard error
    #[arg(long)]
    summary: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct LibsArguments {
    /// Write the libraries here, and the headers into its `include`; by default, where `run` does
    folder: Option<PathBuf>,
}

/// Returns only with a failure of its own. Else this process ends as the program does.
pub(crate) fn run(arguments: &Arguments, output: &Output) -> Result<()> {
    let (program, words) = arguments.words.split_first().expect("clap requires one");
    let cannot_run = |error: io::Error| {
        let kind =
            if error.kind() == io::ErrorKind::NotFound { Kind::NoProgram } else { Kind::CannotRun };
        Failure::io(kind, format_args!("run {}", Path::new(program).display()), &error)
    };
    let mut command = Command::new(program);
    let libraries = place::provide(&Files::embedded()?)?;
    lead_to_libraries(command.args(words), &libraries);
    let is_counted = arguments.require || arguments.summary;
    if cfg!(windows) && is_counted {
        // The installed driver records nothing.
        command.env("WINVERBS_HOST", "embedded");
    }
    let folder = RunFolder::choose(is_counted)?;
    command.env(FOLDER_VARIABLE, folder.path());
    #[cfg(unix)]
    if !is_counted {
        // Signals and the exit status then need no passing on.
        return Err(cannot_run(std::os::unix::process::CommandExt::exec(&mut command)));
    }
    #[cfg(unix)]
    let status = process::wait_for(&mut command).map_err(cannot_run)?;
    #[cfg(windows)]
    let status = process::wait_for(&mut command, &libraries).map_err(cannot_run)?;
    let traffic = Traffic::read(folder.path());
    folder.remove();
    let traffic =
        traffic.map_err(|error| Failure::io(Kind::File, "read what was moved", &error))?;
    if arguments.summary {
        summary::print(&traffic, output);
    }
    if arguments.require && status.success() {
        summary::require_a_message(&traffic)?;
    }
    process::end_with(status)
}

fn lead_to_libraries(command: &mut Command, folder: &Path) {
    let old = |variable| std::env::var_os(variable).unwrap_or_default();
    command.env(SEARCH_PATH, joined([folder.into(), old(SEARCH_PATH)]));
    if cfg!(unix) {
        // A search path alone loses to a program's RPATH.
        let ours = winverbs_capi::PRELOADED.iter().map(|name| folder.join(name).into());
        command.env("LD_PRELOAD", joined([old("LD_PRELOAD")].into_iter().chain(ours)));
        // AddressSanitizer would refuse to start behind them. They pass its calls on.
        command
            .env("ASAN_OPTIONS", joined(["verify_asan_link_order=0".into(), old("ASAN_OPTIONS")]));
    }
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

/// Has no empty entry, which in a search path would stand for the current folder.
fn joined(entries: impl IntoIterator<Item = OsString>) -> OsString {
    let entries: Vec<_> = entries.into_iter().filter(|entry| !entry.is_empty()).collect();
    entries.join(OsStr::new(if cfg!(windows) { ";" } else { ":" }))
}
