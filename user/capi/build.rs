//! Links `libibverbs` and `librdmacm`. They hold only the names and versions of `exports.txt`, and
//! lead into this crate's shared library, so both share one driver. rustc cannot version symbols.

use std::fmt::Write;
use std::process::Command;
use std::{env, fs};

struct Export {
    library: &'static str,
    /// The last is the one that new programs get.
    versions: Vec<&'static str>,
    name: &'static str,
    target: &'static str,
    /// The way to fail, if its function is made here.
    refusal: Option<&'static str>,
}

/// The one export that is not a function.
const DATA: &str = "zero_byte";

fn main() {
    println!("cargo::rerun-if-changed=exports.txt");
    env::set_current_dir(variable("OUT_DIR")).expect("Cargo has made the folder");
    let (exports, mut files) = (exports(), Vec::new());
    for library in ["libibverbs", "librdmacm"] {
        let exports: Vec<_> = exports.iter().filter(|export| export.library == library).collect();
        match ["OS", "ENV"]
            .map(|part| variable(&format!("CARGO_CFG_TARGET_{part}")))
            .join("-")
            .as_str()
        {
            "linux-gnu" => files.extend(link_elf(library, &exports)),
            "windows-msvc" => files.extend(link_dll(library, &exports)),
            _ => {}
        }
    }
    if variable("CARGO_CFG_TARGET_OS") == "linux" {
        let has_libraries = !files.is_empty();
        files.extend(has_libraries.then(link_preload));
        // The driver's threads outlive a `dlclose`.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
        // librspreload.so replaces `socket`, and would make the driver's own sockets rsockets.
        println!("cargo::rustc-cdylib-link-arg=-Wl,--defsym=socket=winverbs_system_socket");
    }
    let refuse = |Export { name, refusal, .. }: &Export| {
        refusal
            .map(|way| format!("refuse!(#[unsafe(no_mangle)] winverbs_{name}, {name:?}, {way});\n"))
    };
    write("refusals.rs", &exports.iter().filter_map(refuse).collect::<String>());
    let entry = |(name, file): &(String, String)| {
        format!("({name:?}, include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{file}\"))),")
    };
    write("libraries.rs", &format!("&[{}]", files.iter().map(entry).collect::<String>()));
}

fn exports() -> Vec<Export> {
    let (mut exports, mut section) = (Vec::new(), None);
    for line in include_str!("exports.txt").lines().filter(|line| !line.starts_with('#')) {
        if line.starts_with('[') {
            section = line.trim_matches(['[', ']']).split_once(' ');
            continue;
        }
        let (target, names) = line.split_once(':').map_or((None, line), |(to, it)| (Some(to), it));
        for name in names.split_whitespace() {
            let (library, versions) = section.expect("a section comes first");
            let refusal = target.and_then(|target| target.strip_prefix("refuse_with_"));
            let target = target.filter(|_| refusal.is_none()).unwrap_or(name);
            exports.push(Export {
                library,
                versions: versions.split(' ').collect(),
                name,
                target,
                refusal,
            });
        }
    }
    exports
}

/// Returns the names to install it by, each with the file.
fn link_elf(library: &str, exports: &[&Export]) -> Vec<(String, String)> {
    let jump = match variable("CARGO_CFG_TARGET_ARCH").as_str() {
        "x86_64" => "jmp",
        "aarch64" => "b",
        _ => return Vec::new(),
    };
    let exports: Vec<_> = exports.iter().filter(|export| export.versions != ["WINDOWS"]).collect();
    let mut code = String::from(".section .note.GNU-stack,\"\",%progbits\n");
    for Export { name, target, versions, .. } in &exports {
        let (section, kind, body) = match *target {
            DATA => (".data", "object", ".byte 0".to_owned()),
            _ => (".text", "function", format!("{jump} winverbs_{target}")),
        };
        for (later, version) in versions.iter().rev().enumerate() {
            let (label, at) = (format!("{name}.{later}"), if later == 0 { "@@" } else { "@" });
            let _ =
                writeln!(code, "{section}\n.globl {label}\n.type {label},%{kind}\n{label}: {body}");
            let _ = writeln!(code, ".size {label},.-{label}\n.symver {label},{name}{at}{version}");
        }
    }
    let mut versions: Vec<_> = exports
        .chunk_by(|one, next| one.versions == next.versions)
        .flat_map(|node| &node[0].versions)
        .collect();
    let last = versions.pop().expect("there are some");
    let mut script: String = versions.iter().map(|version| format!("{version} {{}};\n")).collect();
    script += &format!("{last} {{ local: *.?; }};\n");
    write("jumps.s", &code);
    write("versions", &script);
    write("empty.s", ".section .note.GNU-stack,\"\",%progbits\n");

    let link = |soname, inputs: &[&str]| link_shared(soname, &[&["-nostdlib"], inputs].concat());
    // The real one is not built yet, and only its name is needed.
    link("libwinverbs_capi.so", &["empty.s"]);
    let soname = format!("{library}.so.1");
    let options = "-Wl,--version-script=versions,--no-as-needed,-z,now,-rpath,$ORIGIN";
    // Programs that link only librdmacm expect it to bring libibverbs.
    let verbs = if library == "librdmacm" { &["./libibverbs.so.1"][..] } else { &[] };
    link(&soname, &[&["jumps.s", options, "./libwinverbs_capi.so"], verbs].concat());
    vec![(format!("{library}.so"), soname.clone()), (soname.clone(), soname)]
}

/// The part that stands between programs and the C library.
fn link_preload() -> (String, String) {
    const NAME: &str = "libwinverbs_preload.so";
    println!("cargo::rerun-if-changed=preload.c");
    let source = format!("{}/preload.c", variable("CARGO_MANIFEST_DIR"));
    // Programs that ask for the older `glob` must go on getting it.
    write("glob", "GLIBC_2.27 { glob; glob64; };");
    let options = "-Wl,--version-script=glob,--no-as-needed,-z,now,-rpath,$ORIGIN";
    link_shared(
        NAME,
        &["-O2", "-fPIC", "-fno-builtin", &source, options, "./libwinverbs_capi.so", "-ldl"],
    );
    (NAME.into(), NAME.into())
}

fn link_shared(soname: &str, inputs: &[&str]) {
    let mut cc = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()));
    run(cc.args(["-shared", "-s", "-o", soname, &format!("-Wl,-soname,{soname}")]).args(inputs));
}

/// A DLL of forwarded exports, and its import library. rustc knows where the linker is.
fn link_dll(library: &str, exports: &[&Export]) -> Vec<(String, String)> {
    let public = exports.iter().filter(|export| !export.versions[0].contains("PRIVATE"));
    let forward = |Export { name, target, .. }: &&Export| {
        format!("-Clink-arg=/EXPORT:{name}=winverbs_capi.winverbs_{target}\n")
    };
    write("forwards", &public.map(forward).collect::<String>());
    write("empty.rs", "");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["empty.rs", "@forwards", "--crate-type=cdylib", "-O", "-Cstrip=symbols"]);
    rustc.args(["--crate-name", library, "--target", &variable("TARGET")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    run(rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}"))));
    let dll = format!("{library}.dll");
    vec![(format!("{library}.lib"), format!("{dll}.lib")), (dll.clone(), dll)]
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
}

fn write(name: &str, text: &str) {
    fs::write(name, text).unwrap_or_else(|error| panic!("cannot write {name}: {error}"));
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
