//! Makes a doctest of each Rust block of the README and the manual. The pages cannot be doctests as
//! they are, because a block that continues another would need hidden lines, which Markdown shows.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let mut source = String::new();
    for top in ["README.md", "docs"] {
        println!("cargo::rerun-if-changed=../../{top}");
        source += &module(&Path::new("../..").join(top))?;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("blocks.rs"), source)
}

/// The module for a page or a folder of pages, or nothing if it has no Rust.
fn module(path: &Path) -> io::Result<String> {
    let inner = if path.is_dir() {
        fs::read_dir(path)?.map(|entry| module(&entry?.path())).collect::<io::Result<_>>()?
    } else if path.extension().is_some_and(|extension| extension == "md") {
        doctests(path, &fs::read_to_string(path)?)
    } else {
        String::new()
    };
    let stem = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = stem.replace(|letter: char| !letter.is_alphanumeric(), "_");
    Ok(if inner.is_empty() { inner } else { format!("mod r#{name} {{\n{inner}}}\n") })
}

/// A block marked `rust` is a whole program. One marked `rust continued` takes the place of the
/// `main` of the last such program.
fn doctests(path: &Path, page: &str) -> String {
    let (mut source, mut shared) = (String::new(), String::new());
    let mut lines = page.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        let Some(mark) = line.trim_start().strip_prefix("```rust") else { continue };
        let block: Vec<_> =
            lines.by_ref().map(|(line, _)| line).take_while(|line| line.trim() != "```").collect();
        let code = match mark {
            "" => {
                let is_main = |line: &str| line.starts_with("fn main") || line == "#[tokio::main]";
                shared = block.split(|line| is_main(line)).next().unwrap_or_default().join("\n");
                block.join("\n")
            }
            " continued" => format!("{shared}\n{}", block.join("\n")),
            _ => panic!("{}:{number}: mark a block `rust` or `rust continued`", path.display()),
        };
        let is_test = block.iter().any(|line| ["#[test]", "#[tokio::test]"].contains(line));
        let doc = format!("```{}\n{code}\n```", if is_test { "test_harness" } else { "" });
        source += &format!("#[doc = {doc:?}]\nmod line_{number} {{}}\n");
    }
    source
}
