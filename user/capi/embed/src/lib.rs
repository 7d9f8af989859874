//! What artifact dependencies would do, on stable Rust.
//!
//! Cargo builds every crate type of a dependency in one run of the compiler, so its `cdylib` lies
//! beside the `rlib` that `--extern` names. Unlike Cargo run from a build script, this compiles
//! nothing twice, and assumes nothing about the layout of the target folder.

use std::path::{Path, PathBuf};

use proc_macro::TokenStream;

/// `shared_library!(name)` is an `Option<&[u8]>` of that dependency's `cdylib`. It is `None` where
/// none is built: under `cargo check`, and for targets that link statically.
#[proc_macro]
pub fn shared_library(name: TokenStream) -> TokenStream {
    let prefix = format!("{name}=");
    let rlib = arguments().find_map(|word| word.strip_prefix(&prefix).map(PathBuf::from));
    let code = match rlib.as_deref().and_then(sibling) {
        Some(path) => format!("Some::<&[u8]>(include_bytes!({path:?}))"),
        None => "None::<&[u8]>".to_owned(),
    };
    code.parse().expect("an expression")
}

/// The compiler's. Cargo moves them into a file when they are too long for the system.
fn arguments() -> impl Iterator<Item = String> {
    std::env::args().flat_map(|word| match word.strip_prefix('@').map(std::fs::read_to_string) {
        Some(Ok(lines)) => lines.lines().map(String::from).collect(),
        _ => vec![word],
    })
}

fn sibling(rlib: &Path) -> Option<PathBuf> {
    let name = rlib.file_name()?.to_str()?.strip_prefix("lib")?.strip_suffix(".rlib")?;
    let paths = [format!("lib{name}.so"), format!("{name}.dll")].map(|it| rlib.with_file_name(it));
    std::path::absolute(paths.into_iter().find(|path| path.exists())?).ok()
}
