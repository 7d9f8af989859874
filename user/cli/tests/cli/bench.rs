//! `bench` and `demo`. No figure is judged here, only that it was measured.

use serde_json::Value;

use crate::process::{Running, assert_empty, listen, run, winverbs};

fn number(event: &Value, field: &str) -> f64 {
    let number = event[field].as_f64().unwrap_or_else(|| panic!("no {field} in {event}"));
    assert!(number > 0.0, "{field} in {event}");
    number
}

fn assert_rate(event: &Value, rate: &str, count: &str) {
    let ratio = number(event, rate) * number(event, "seconds") / number(event, count);
    assert!((ratio - 1.0).abs() < 1e-6, "{event}");
}

fn bench(name: &str, options: &str) -> Value {
    run(&format!("bench {name} {options} --duration 50ms --json")).result(name)
}

#[test]
fn latency_is_measured_for_each_operation_inline_or_not() {
    for options in ["send", "write", "write --unsignalled", "read"] {
        for size in [1, 9001] {
            let result = bench("latency", &format!("--op {options} --size {size}"));
            assert!(options.starts_with(result["op"].as_str().unwrap()) && result["size"] == size);
            assert_eq!(result["unsignalled"], options.ends_with("unsignalled"));
            assert_eq!(result["one_way"], options != "read");
            assert!(number(&result, "median_us") <= number(&result, "p99_us"));
            let legs = number(&result, "samples") * if options == "read" { 1.0 } else { 2.0 };
            let timed = legs * number(&result, "mean_us");
            assert!(timed > 49_900.0, "the samples do not cover the duration: {result}");
        }
    }
}

#[test]
fn bandwidth_is_measured_for_each_operation() {
    for operation in ["write", "read", "send"] {
        for (options, size) in [("", 1 << 20), ("--size 777 --in-flight 300", 777)] {
            let result = bench("bandwidth", &format!("--op {operation} {options}"));
            assert_eq!(result["op"], operation);
            assert_eq!(number(&result, "bytes"), number(&result, "messages") * f64::from(size));
            assert_rate(&result, "bytes_per_second", "bytes");
        }
    }
}

#[test]
fn the_rate_counts_whole_lists_on_one_queue_pair_or_many() {
    for (size, list, queue_pairs) in [(64, 32, 1), (1, 1, 3), (5000, 7, 100)] {
        let options = format!("--size {size} --list {list} --queue-pairs {queue_pairs}");
        let result = bench("rate", &options);
        assert!(result["size"] == size && result["queue_pairs"] == queue_pairs, "{result}");
        assert_eq!(result["messages"].as_u64().unwrap() % list, 0);
        assert_rate(&result, "messages_per_second", "messages");
    }
}

#[test]
fn connect_times_every_step() {
    for options in ["", "--in-flight 1"] {
        let result = bench("connect", options);
        assert_rate(&result, "connections_per_second", "connections");
        assert!(number(&result, "ioctls_per_connection") < 11.0, "{result}");
        assert_eq!(number(&result, "ioctls_saved_by_pkey_cache"), 1.0);
        for step in
            ["resolve", "create", "register", "transitions", "cm_exchange", "disconnect", "destroy"]
        {
            number(&result["steps_us"], step);
        }
    }
}

#[test]
fn one_listener_serves_every_benchmark() {
    let (_server, address) = listen(&mut winverbs("bench latency --listen [::1]:0"));
    for (name, words) in [
        ("latency", "median"),
        ("bandwidth", "B/s"),
        ("rate", "messages/s"),
        ("connect", "cm_exchange"),
    ] {
        assert!(run(&format!("bench {name} {address} --duration 0")).text().contains(words));
    }
}

#[test]
fn every_benchmark_notices_a_dead_server() {
    let (server, address) = listen(&mut winverbs("bench latency --listen 127.0.0.1:0"));
    let clients = ["latency", "latency --op write --unsignalled", "bandwidth", "rate", "connect"]
        .map(|name| {
            let client = Running::start(&mut winverbs(&format!(
                "bench {name} {address} --duration 999 --json"
            )));
            server.next_event("client");
            client
        });
    server.kill();
    for ended in clients.map(Running::finish) {
        // It may have died during a handshake.
        assert!(matches!(ended.code, Some(3 | 4)), "{ended:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn cpus_pins_one_thread_of_each_end() {
    let cpu = core_affinity::get_core_ids().unwrap().pop().unwrap().id;
    let start = |side: &str| winverbs(&format!("bench latency {side} --cpus {cpu},{cpu}"));
    let (server, address) = listen(&mut start("--listen 127.0.0.1:0"));
    let client = Running::start(&mut start(&format!("{address} --duration 999")));
    let allowed = |task: std::path::PathBuf| {
        let status = std::fs::read_to_string(task.join("status")).unwrap_or_default();
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t"));
        (status.contains("winverbs-engine"), list.unwrap_or_default().to_owned())
    };
    let (_, unpinned) = allowed("/proc/self".into());
    for process in [&server, &client] {
        crate::process::wait_until("a thread is pinned, and the engine is not", || {
            let tasks = std::fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
            let threads: Vec<_> = tasks.flatten().map(|task| allowed(task.path())).collect();
            threads.contains(&(false, cpu.to_string()))
                && threads.contains(&(true, unpinned.clone()))
        });
    }
}

fn start_demo(options: &str) -> (Running, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let variables = [("TMPDIR", folder.path()), ("TMP", folder.path())];
    (Running::start(winverbs(&format!("demo {options}")).envs(variables)), folder)
}

#[test]
fn the_demo_moves_a_file_and_measures_and_leaves_nothing() {
    let (demo, folder) = start_demo("--json");
    let result = demo.finish().result("demo");
    assert_eq!(
        result["file"]["bytes"],
        std::fs::metadata(env!("CARGO_BIN_EXE_winverbs")).unwrap().len()
    );
    number(&result["latency"], "median_us");
    number(&result["bandwidth"], "bytes_per_second");
    number(&result["connect"], "connections_per_second");
    assert_empty(folder);
}

#[test]
fn the_demo_names_the_link_that_it_measures() {
    for (setting, name, text) in [("auto", "shared_memory", "shared memory"), ("udp", "udp", "UDP")]
    {
        let run = |words| Running::start(winverbs(words).env("WINVERBS_LINK", setting));
        let result = run("demo --json").finish().result("demo");
        // The installed driver has no shared memory.
        let (name, text) = if result["host"] == "embedded" { (name, text) } else { ("udp", "UDP") };
        assert_eq!(result["link"], name);
        let demo = run("demo");
        let line =
            std::iter::repeat_with(|| demo.next_line()).find(|line| line.starts_with("  link"));
        assert!(line.unwrap()["  link".len()..].trim_start().starts_with(text));
        demo.finish();
    }
}

#[test]
fn the_second_process_ends_and_cleans_up_when_the_demo_is_killed() {
    let (demo, folder) = start_demo("");
    while !demo.next_line().contains("identical") {}
    demo.kill();
    assert_empty(folder);
}

#[cfg(unix)]
#[test]
fn the_demo_ends_and_cleans_up_when_the_second_process_is_killed() {
    let (demo, folder) = start_demo("");
    let second = demo.next_line().trim_end_matches(" by RDMA:").rsplit(' ').next().unwrap().parse();
    crate::process::signal(second.unwrap(), libc::SIGKILL);
    let ended = demo.finish();
    assert!(
        matches!(ended.code, Some(3 | 4)) && ended.stderr.contains("second process"),
        "{ended:?}"
    );
    assert_empty(folder);
}

#[test]
fn a_stream_is_measured_beside_tcp() {
    let report =
        run("bench stream --duration 10ms --size 5000 --block 3000 --json").result("stream");
    let figure = |socket: &str, field: &str| report[socket][field].as_f64().unwrap();
    for (ratio, field) in
        [("round_trip_ratio", "median_us"), ("throughput_ratio", "bytes_per_second")]
    {
        let expected = figure("stream", field) / figure("tcp", field);
        assert!(
            expected > 0.0 && (report[ratio].as_f64().unwrap() / expected - 1.0).abs() < 0.01,
            "{report}"
        );
    }
}
