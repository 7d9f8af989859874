//! `winverbs completions` and `winverbs manual`, both made from the definition behind `--help`.

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::failure::Result;
use crate::output::Output;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the script with which a shell completes these commands
    Completions {
        /// The shell that is to read it
        #[arg(ignore_case = true)]
        shell: Shell,
    },
    /// Write the manual pages of these commands
    #[cfg(unix)]
    Manual {
        /// Where to put them, such as ~/.local/share/man/man1
        folder: std::path::PathBuf,
    },
}

pub(crate) fn run(command: &Command, output: &Output) -> Result<()> {
    match command {
        Command::Completions { shell } => print_completions(*shell, output),
        #[cfg(unix)]
        Command::Manual { folder } => write_manual(folder, output)?,
    }
    output.check()
}

/// The generators would offer hidden commands too.
fn public_definition() -> clap::Command {
    let whole = crate::Arguments::command();
    clap::Command::new("winverbs")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(crate::EXIT_CODES)
        .args(whole.get_arguments())
        .subcommands(whole.get_subcommands().filter(|command| !command.is_hide_set()))
        .subcommand_required(true)
        .disable_help_subcommand(true)
}

fn print_completions(shell: Shell, output: &Output) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_definition(), "winverbs", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.event(&json!({"event": "completions", "shell": shell.to_string(), "script": script}));
    script.lines().for_each(|line| output.line(&line.replace('\t', "    ")));
}

#[cfg(unix)]
fn write_manual(folder: &std::path::Path, output: &Output) -> Result<()> {
    use crate::failure::{Failure, Kind};

    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(public_definition(), folder))
        .map_err(|error| {
            Failure::io(Kind::File, format!("write the manual to {}", folder.display()), &error)
        })?;
    let folder = folder.to_string_lossy();
    output.report(&json!({"event": "manual", "folder": folder}), &folder);
    Ok(())
}
