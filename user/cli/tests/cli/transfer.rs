//! `send` and `recv`, against each other.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};

use crate::process::{
    Ended, Running, assert_empty, listen, names_in, run, start_recv, start_send, wait_until,
    winverbs,
};

/// A file named `data`, in a folder of its own.
pub(crate) fn source(contents: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let file = folder.path().join("data");
    fs::write(&file, contents).unwrap();
    (folder, file)
}

/// The sender's end and the receiver's.
fn transfer(file: &Path, options: &str, destination: &Path) -> [Ended; 2] {
    let (receiver, address) = start_recv(options, destination);
    [start_send(file, &address), receiver].map(Running::finish)
}

#[test]
fn files_of_awkward_sizes_arrive_identical() {
    let (chunk, mut random) = (crate::fake::CHUNK_BYTES, fastrand::Rng::with_seed(1));
    let sizes = [0, 1, 4097, chunk - 1, chunk, chunk + 1, 8 * chunk, 8 * chunk + 1, 9_000_001];
    for (local, size) in
        ["127.0.0.1:0", "[::1]:0"].into_iter().flat_map(|local| sizes.map(|size| (local, size)))
    {
        let mut contents = vec![0; size];
        random.fill(&mut contents);
        let ((_source, file), folder) = (source(&contents), tempdir().unwrap());
        let (receiver, address) = listen(winverbs("recv --listen").arg(local).arg(folder.path()));

        let sent = start_send(&file, &address).finish().result("sent");
        let copy = folder.path().join("data");
        assert!(fs::read(&copy).unwrap() == contents, "{size} bytes over {local}");
        let received = receiver.finish().result("received");
        assert_eq!(received["path"], copy.to_str().unwrap());
        let checksum = format!("{:032x}", twox_hash::XxHash3_128::oneshot(&contents));
        for event in [sent, received] {
            assert!(event["bytes"] == size && event["xxh128"] == checksum, "{event}");
        }
        assert_eq!(names_in(folder), ["data"]);
    }
}

#[test]
fn a_destination_that_is_no_folder_names_the_file() {
    let ((_source, file), folder) = (source(b"contents"), tempdir().unwrap());
    let receiver = Running::start(winverbs("recv --listen 127.0.0.1:0 copy").current_dir(&folder));
    let address = receiver.next_line().replace("listening on ", "");
    let sender = Running::start(winverbs("send").arg(file).arg(address));
    assert!(sender.finish().text().contains("8 bytes"));
    assert!(receiver.finish().text().starts_with("received copy from 127.0.0.1:"));
    assert_eq!(fs::read(folder.path().join("copy")).unwrap(), b"contents");
}

#[test]
fn an_existing_file_is_kept_unless_forced() {
    let ((_source, file), (folder, old)) = (source(b"new"), source(b"the old"));
    for ended in transfer(&file, "", folder.path()) {
        ended.failed(5, "file_exists", "--force");
    }
    Running::start(winverbs("recv --json --listen 127.0.0.1:0").arg(&old)).finish().failed(
        5,
        "file_exists",
        "--force",
    );
    assert_eq!(fs::read(&old).unwrap(), b"the old");

    for destination in [folder.path(), &old] {
        fs::write(&old, b"the old").unwrap();
        transfer(&file, "--force", destination)[1].result("received");
        assert_eq!(
            (fs::read(&old).unwrap(), names_in(&folder)),
            (b"new".into(), vec!["data".into()])
        );
    }
}

#[cfg(unix)]
#[test]
fn force_keeps_a_file_private_and_never_follows_a_link() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let ((_source, file), (_folder, old), links) =
        (source(b"new"), source(b"old"), tempdir().unwrap());
    symlink(&old, links.path().join("data")).unwrap();
    transfer(&file, "--force", links.path())[0].failed(5, "file", "not a regular file");
    assert_eq!(fs::read(&old).unwrap(), b"old");

    fs::set_permissions(&old, fs::Permissions::from_mode(0o600)).unwrap();
    transfer(&file, "--force", &old)[0].result("sent");
    assert_eq!(fs::metadata(&old).unwrap().permissions().mode() & 0o777, 0o600);
}

#[cfg(target_os = "linux")]
#[test]
fn long_names_and_names_that_are_not_utf8_are_kept() {
    use std::os::unix::ffi::OsStrExt;
    let [from, to] = [(); 2].map(|()| tempdir().unwrap());
    for name in [&b"caf\xE9 12:00"[..], &[b'n'; 255]].map(std::ffi::OsStr::from_bytes) {
        fs::write(from.path().join(name), b"x").unwrap();
        transfer(&from.path().join(name), "", to.path())[1].result("received");
        assert_eq!(fs::read(to.path().join(name)).unwrap(), b"x");
    }
}

#[test]
fn bad_paths_are_refused_before_any_connection() {
    for (arguments, words) in [
        ("send missing 127.0.0.1:1", "cannot read missing"),
        ("send src 127.0.0.1:1", "not a regular file"),
        ("recv --listen 127.0.0.1:0 missing/", "no folder missing"),
        ("recv --listen 127.0.0.1:0 missing/file", "no folder missing"),
        ("recv --listen 127.0.0.1:0 Cargo.toml/file", "no folder Cargo.toml"),
    ] {
        run(&format!("{arguments} --json")).failed(5, "file", words);
    }
}

#[test]
fn a_stray_client_is_told_why_and_does_not_end_recv() {
    let ((_source, file), folder) = (source(b"x"), tempdir().unwrap());
    let (receiver, address) = start_recv("", folder.path());
    for stray in ["ping", "bench latency"] {
        run(&format!("{stray} {address} --json")).failed(3, "rejected", "serves `winverbs recv`");
        assert_eq!(receiver.next_event("client")["state"], "rejected");
    }
    start_send(file, &address).finish().result("sent");
    receiver.finish().result("received");
}

#[cfg(unix)]
#[test]
fn a_failed_write_reaches_the_sender_with_its_reason() {
    use std::os::unix::process::CommandExt;
    let ((_source, file), folder) = (source(&vec![1; 8 << 20]), tempdir().unwrap());
    let mut command = winverbs("recv --listen 127.0.0.1:0");
    let limit = libc::rlimit { rlim_cur: 1 << 20, rlim_max: 1 << 20 };
    // SAFETY: `setrlimit` only reads the limit, and may be called between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
            Ok(())
        })
    };
    let (receiver, address) = listen(command.arg(folder.path()));
    for ended in [start_send(file, &address), receiver].map(Running::finish) {
        ended.failed(5, "file", "too large");
    }
    assert_empty(folder);
}

/// A transfer that has begun, and is far too long to end.
struct Underway {
    sender: Running,
    receiver: Running,
    folder: TempDir,
    _source: TempDir,
}

fn underway() -> Underway {
    let ((_source, file), folder) = (source(b""), tempdir().unwrap());
    fs::File::create(&file).unwrap().set_len(16 << 30).unwrap();
    let (receiver, address) = start_recv("", folder.path());
    let sender = start_send(&file, &address);
    wait_until("data arrives", || {
        let has_data =
            |name| fs::metadata(folder.path().join(name)).is_ok_and(|file| file.len() > 0);
        names_in(&folder).iter().any(has_data)
    });
    Underway { sender, receiver, folder, _source }
}

#[test]
fn a_killed_sender_leaves_nothing() {
    let transfer = underway();
    transfer.sender.kill();
    transfer.receiver.finish().failed(4, "peer_lost", "the peer closed it");
    assert_empty(transfer.folder);
}

#[test]
fn a_killed_receiver_leaves_nothing_that_looks_whole() {
    let transfer = underway();
    transfer.receiver.kill();
    transfer.sender.finish().failed(4, "peer_lost", "the peer closed it");
    let names = names_in(&transfer.folder);
    assert!(
        names.iter().all(|name| name.starts_with(".winverbs-") && name.ends_with(".part")),
        "{names:?}"
    );
}

#[cfg(unix)]
#[test]
fn ctrl_c_on_either_side_tells_the_other_and_leaves_nothing() {
    for role in ["sender", "receiver"] {
        let Underway { sender, receiver, folder, _source } = underway();
        let (stopped, other) =
            if role == "sender" { (sender, receiver) } else { (receiver, sender) };
        stopped.interrupt().failed(130, "interrupted", "interrupted");
        other.finish().failed(4, "peer_lost", &format!("the {role} gave up: interrupted"));
        assert_empty(folder);
    }
}

#[cfg(unix)]
#[test]
fn other_signals_clean_up_too() {
    let transfer = underway();
    crate::process::signal(transfer.receiver.child.id(), libc::SIGTERM);
    transfer.receiver.finish().failed(130, "interrupted", "interrupted");
    assert_empty(transfer.folder);
}
