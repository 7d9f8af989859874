//! `winverbs networkdirect`: the provider's entry in the Winsock catalog.

use std::os::windows::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::json;
use windows_sys::Win32::Networking::WinSock::{WSCDeinstallProvider, WSCInstallProvider};
use winverbs_catalog::{PROVIDER_ID, PROVIDER_LIBRARY, entry, is_ours, listed};

use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use crate::run::files::Files;

const WITHOUT_CATALOG: &str = "`winverbs run -- PROGRAM` needs no installation";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Copy the provider to Program Files and add it to the Winsock catalog, as an administrator
    Install,
    /// Undo that
    Uninstall,
}

pub(crate) fn run(command: &Command, output: &Output) -> Result<()> {
    let home = home()?;
    match command {
        Command::Install => {
            let library = install(&home)?.to_string_lossy().into_owned();
            let event = json!({"event": "networkdirect", "installed": true, "library": library});
            output.report(&event, &format!("installed {library}"));
        }
        Command::Uninstall => {
            let line = if remove_entry()? { "uninstalled" } else { "it is not installed" };
            let is_clean = remove_builds(&home, None);
            output.report(
                &json!({"event": "networkdirect", "installed": false, "library": null}),
                line,
            );
            if !is_clean {
                output.line(&format!("{} is in use; remove it later", home.display()));
            }
        }
    }
    output.check()
}

/// Every user's programs will load the DLL, so it goes where only administrators can write.
fn home() -> Result<PathBuf> {
    let programs =
        std::env::var_os("ProgramFiles").map(PathBuf::from).filter(|it| it.is_absolute());
    let missing = || Failure::new(Kind::File, "the variable ProgramFiles names no folder");
    Ok(programs.ok_or_else(missing)?.join("WinVerbs").join("NetworkDirect"))
}

/// Each build has a folder of its own, because a DLL that is in use cannot be replaced.
fn install(home: &Path) -> Result<PathBuf> {
    let files = Files::provider()?;
    let folder = home.join(files.build_name());
    let library = folder.join(PROVIDER_LIBRARY);
    let written = files.write_to(&folder);
    written
        .map_err(|error| refusal(Kind::File, &format!("write {}", library.display()), &error))?;
    remove_entry()?;
    let added = add_entry(&library);
    remove_builds(home, added.is_ok().then_some(&folder));
    added.map(|()| library)
}

fn is_installed() -> Result<bool> {
    let entries = listed().map_err(|code| catalog_refusal("read", code))?;
    Ok(entries.iter().any(|entry| is_ours(&entry.ProviderId)))
}

fn add_entry(library: &Path) -> Result<()> {
    let (path, mut code): (Vec<_>, _) = (library.as_os_str().encode_wide().chain([0]).collect(), 0);
    // SAFETY: the path is a terminated string, and there is one entry.
    if unsafe { WSCInstallProvider(&PROVIDER_ID, path.as_ptr(), &entry(), 1, &mut code) } != 0 {
        return Err(catalog_refusal("add to", code));
    }
    let message = "the Winsock catalog has not kept the entry; Wine's never does";
    is_installed()?
        .then_some(())
        .ok_or_else(|| Failure::new(Kind::Other, message).hint(WITHOUT_CATALOG))
}

/// Tells whether there was one.
fn remove_entry() -> Result<bool> {
    let (was_installed, mut code) = (is_installed()?, 0);
    // SAFETY: the pointers are to an id and a code.
    if was_installed && unsafe { WSCDeinstallProvider(&PROVIDER_ID, &mut code) } != 0 {
        return Err(catalog_refusal("remove from", code));
    }
    Ok(was_installed)
}

/// Tells whether all but `kept` are gone. A build that a program has loaded stays until the next time.
fn remove_builds(home: &Path, kept: Option<&Path>) -> bool {
    let builds = fs::read_dir(home).into_iter().flatten().flatten().map(|entry| entry.path());
    let left = builds.filter(|build| Some(&**build) != kept && fs::remove_dir_all(build).is_err());
    let is_clean = left.count() == 0;
    // These fail unless the folders are empty.
    let _ = home.ancestors().take(2).try_for_each(fs::remove_dir);
    is_clean
}

fn catalog_refusal(verb: &str, code: i32) -> Failure {
    refusal(
        Kind::Other,
        &format!("{verb} the Winsock catalog"),
        &io::Error::from_raw_os_error(code),
    )
}

fn refusal(kind: Kind, action: &str, error: &io::Error) -> Failure {
    Failure::io(kind, action, error)
        .hint(format!("run this as an administrator; {WITHOUT_CATALOG}"))
}
