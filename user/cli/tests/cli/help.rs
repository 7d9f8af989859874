//! Completions and manual pages. The package suite gives them to the shells and to `man`.

use crate::process::run;

#[test]
fn completions_offer_the_public_commands_and_their_options() {
    for shell in ["bash", "Zsh", "fish", "PowerShell", "elvish"] {
        let ended = run(&format!("completions {shell}"));
        let script = ended.text();
        assert!(["demo", "watch", "json"].iter().all(|word| script.contains(word)), "{shell}");
        assert!(!script.contains("partner"), "{shell}");
        let event = run(&format!("completions {shell} --json")).result("completions");
        assert_eq!(event["script"].as_str().unwrap().trim_end(), script.trim_end());
    }
    run("completions csh --json").failed(2, "usage", "bash");
}

#[cfg(unix)]
#[test]
fn each_public_command_has_a_manual_page() {
    use crate::process::{Running, names_in, winverbs};

    let write = |folder| Running::start(winverbs("manual --json").arg(folder)).finish();
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("man 1");
    write(folder.clone()).result("manual");
    let page = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    assert!(page("winverbs.1").contains("130  interrupted"));
    assert!(page("winverbs-status.1").contains(r"\-\-watch"));
    assert!(page("winverbs-bench-latency.1").contains(r"\-\-json"));
    assert!(!names_in(&folder).concat().contains("partner"));
    write(folder.join("winverbs.1")).failed(5, "file", "cannot write the manual");
}
