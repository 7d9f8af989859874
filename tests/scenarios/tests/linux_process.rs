//! What the embedded host does to its process. One test, since it looks at the whole of it.
#![cfg(target_os = "linux")]

use std::time::{Duration, Instant};

use winverbs::{ErrorKind, Memory, Provider, SendWork};
use winverbs_scenarios::{Pair, WAIT, loopback};

fn entries(folder: &str) -> Vec<std::path::PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The context switches of the library's threads.
fn wake_ups() -> Vec<String> {
    let statuses = entries("/proc/self/task").into_iter().map(|task| task.join("status"));
    let statuses = statuses.filter_map(|path| std::fs::read_to_string(path).ok());
    let ours = statuses.filter(|status| status.starts_with("Name:\twinverbs-"));
    ours.map(|status| status.lines().filter(|line| line.contains("ctxt_switches")).collect())
        .collect()
}

fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < WAIT, "never: {what}");
    }
}

fn fork_and_check(pair: Pair) -> Pair {
    // SAFETY: the child uses only the library and the allocator, which both handle a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_refused =
            pair.client.qp.query().is_err_and(|error| error.kind() == ErrorKind::InvalidState);
        let unheard = pair.client.qp.post_send(SendWork::send(Memory::inline(b"from the child")));
        let is_refused = is_refused
            && unheard
                .is_err_and(|it| it.is_posted() && it.error().kind() == ErrorKind::InvalidState);
        drop(pair);
        let has_own = std::panic::catch_unwind(|| Pair::new().assert_works()).is_ok();
        std::process::exit(i32::from(!(is_refused && has_own)));
    }
    let mut status = -1;
    // SAFETY: the pointer is to one integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    pair
}

#[test]
fn an_idle_process_sleeps_a_fork_harms_neither_side_and_nothing_outlasts_the_last_provider() {
    let resources = || (entries("/proc/self/fd").len(), entries("/proc/self/task").len());
    let before = resources();
    let (pair, listener) = (Pair::new(), Provider::open().unwrap().listen(loopback()).unwrap());
    pair.assert_works();
    eventually("the threads sleep", || {
        let earlier = wake_ups();
        std::thread::sleep(Duration::from_millis(500));
        !earlier.is_empty() && earlier == wake_ups()
    });

    let pair = fork_and_check(pair);
    let disconnected = pair.server.endpoint.start_wait_for_disconnect().unwrap();
    pair.assert_works();
    assert!(!disconnected.is_complete(), "the child spoke for the parent");
    drop((pair, listener, disconnected));
    eventually("descriptors and threads end", || resources() == before);
}
