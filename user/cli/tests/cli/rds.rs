use serde_json::Value;

use crate::process::{Running, run, winverbs};

/// Another process may hold any one loopback address.
fn listen_somewhere(command: &str, port: &str) -> (Running, String) {
    let attempt = |host| {
        let server = Running::start(&mut winverbs(&format!(
            "{command} --json --listen 127.0.1.{host}{port}"
        )));
        let event: Value = server.next_line().parse().unwrap();
        assert!(event["event"] == "listening" || event["kind"] == "address_in_use", "{event}");
        Some((server, event["address"].as_str()?.to_owned()))
    };
    (1..=88).find_map(attempt).unwrap()
}

#[test]
fn a_ping_is_answered_by_any_process_with_a_socket_on_the_address() {
    let (_server, address) = listen_somewhere("rds ping", "");
    let ip = address.split_once(':').unwrap().0;
    let ended = run(&format!("rds ping {ip} --count 3 --interval 0 --timeout 100 --json"));
    let summary = ended.result("ping");
    assert_eq!(
        (&summary["sent"], &summary["received"], &summary["peer"]),
        (&3.into(), &3.into(), &ip.into())
    );
    assert_eq!(ended.events().iter().filter(|event| event["event"] == "reply").count(), 3);
    let text = run(&format!("rds ping {ip} -c 1 --timeout 100"));
    assert!(text.text().starts_with(&format!("reply 1 from {ip} in ")), "{text:?}");
    run(&format!("rds ping --listen {ip} --json")).failed(3, "address_in_use", "another process");
}

#[test]
fn a_ping_that_cannot_work_says_why() {
    run("rds ping 127.65.0.1 --timeout 50ms --json").failed(3, "unreachable", "rds ping --listen");
    run("rds ping 127.0.0.1:7471 --json").failed(2, "usage", "with no port");
    run("rds ping 0.0.0.0 --json").failed(3, "address", "not one machine");
    run("rds ping --listen 0.0.0.0 --json").failed(3, "address", "specific unicast address");
    run("rds ping --listen 203.0.113.9 --json").failed(3, "address", "no interface");
}

#[test]
fn the_benchmark_reports_every_semantics_against_its_own_partner_or_a_listener() {
    let (_server, address) = listen_somewhere("bench rds", ":0");
    for peer in ["", &address] {
        let report = run(&format!("bench rds {peer} --duration 5ms --json")).result("rds");
        let semantics = ["transfer_done", "message_sent", "message_acknowledged"];
        for figures in
            semantics.map(|name| &report["writes"][name]).into_iter().chain([&report["messages"]])
        {
            for field in ["messages_per_second", "bytes_per_second", "median_us", "samples"] {
                assert!(figures[field].as_f64().unwrap() > 0.0, "{field} in {report}");
            }
        }
    }
}
