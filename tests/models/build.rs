//! Makes the library's modules this crate's own, all but the one that starts threads.

use std::path::Path;
use std::{env, fs};

fn main() {
    let folder =
        Path::new(&env::var("CARGO_MANIFEST_DIR").unwrap()).join("../../user/winverbs/src");
    let root = folder.join("lib.rs");
    println!("cargo::rerun-if-changed={}", root.display());
    let mut items = String::new();
    for line in fs::read_to_string(root).unwrap().lines() {
        let module = line.trim_start_matches("pub ").strip_prefix("mod ");
        let module = module.and_then(|rest| rest.strip_suffix(';'));
        if line.starts_with("//!") || line.starts_with("#![") || module == Some("thread") {
            continue;
        }
        if let Some(name) = module {
            let file = folder.join(format!("{name}.rs"));
            let file = if file.exists() { file } else { folder.join(name).join("mod.rs") };
            // It is linted where it lives. Here its locks have other sizes.
            items += "#[allow(clippy::all, unfulfilled_lint_expectations)]\n";
            items += &format!("#[path = {file:?}]\n");
        }
        items += &format!("{line}\n");
    }
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("library.rs"), items).unwrap();
}
