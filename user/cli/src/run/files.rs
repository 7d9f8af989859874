//! The libraries and their headers, which this program carries inside itself.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use twox_hash::XxHash3_128;

use crate::failure::{Failure, Kind, Result};

pub(crate) struct Files(Vec<(&'static str, &'static [u8])>);

impl Files {
    pub(super) fn embedded() -> Result<Self> {
        use winverbs_capi::{HEADERS, LIBRARIES, SHARED_LIBRARY};
        let shared =
            winverbs_embed::shared_library!(winverbs_capi).filter(|_| !LIBRARIES.is_empty());
        let shared = shared.ok_or_else(|| {
            Failure::new(Kind::Other, "this build of winverbs has no C libraries")
                .hint("they need Linux with glibc on x86-64 or AArch64, or Windows with MSVC")
        })?;
        let files = [&[(SHARED_LIBRARY, shared)], LIBRARIES, HEADERS].concat();
        #[cfg(windows)]
        let files = {
            let catalog = winverbs_embed::shared_library!(winverbs_catalog);
            let catalog = (winverbs_catalog::SHARED_LIBRARY, catalog.ok_or_else(no_provider)?);
            [files, Self::provider()?.0, vec![catalog, winverbs_networkdirect::HEADER]].concat()
        };
        Ok(Self(files))
    }

    /// The NetworkDirect provider alone.
    #[cfg(windows)]
    pub(crate) fn provider() -> Result<Self> {
        let provider = winverbs_embed::shared_library!(winverbs_networkdirect);
        Ok(Self(vec![(winverbs_catalog::PROVIDER_LIBRARY, provider.ok_or_else(no_provider)?)]))
    }

    /// A folder's name that no other build has.
    pub(crate) fn build_name(&self) -> String {
        let hash =
            |sum: u128, (_, bytes): &(_, &[u8])| sum.rotate_left(1) ^ XxHash3_128::oneshot(bytes);
        format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), self.0.iter().fold(0, hash) as u64)
    }

    pub(super) fn are_in(&self, folder: &Path) -> bool {
        self.0.iter().all(|(name, bytes)| holds(&folder.join(name), bytes))
    }

    /// Each file that is missing or differs appears in one step, so runs may race, and a program
    /// that has the old one mapped keeps it.
    pub(crate) fn write_to(&self, folder: &Path) -> io::Result<()> {
        for (name, bytes) in &self.0 {
            let path = folder.join(name);
            // On Windows the rename fails if another run has won and already uses the file.
            if !holds(&path, bytes)
                && let Err(error) = replace(&path, bytes)
                && !holds(&path, bytes)
            {
                return Err(error);
            }
        }
        Ok(())
    }
}

#[cfg(windows)]
fn no_provider() -> Failure {
    Failure::new(Kind::Other, "this build of winverbs has no NetworkDirect provider")
}

/// Only the owner may write there, whatever the umask allows.
pub(super) fn create_folders(folder: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o755);
    builder.recursive(true).create(folder)
}

fn holds(path: &Path, bytes: &[u8]) -> bool {
    let is_likely = |file: fs::Metadata| file.is_file() && file.len() == bytes.len() as u64;
    path.symlink_metadata().is_ok_and(is_likely) && fs::read(path).is_ok_and(|found| found == bytes)
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("it was joined to one");
    create_folders(folder)?;
    let builder = &mut tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644));
    let mut file = builder.tempfile_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.into_temp_path().persist(path)?)
}
