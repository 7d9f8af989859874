//! `ping`, and with it what all clients and listeners share.

use crate::fake::{self, Fake, PING};
use crate::process::{Running, listen, run, winverbs};

fn start_server(address: &str) -> (Running, String) {
    listen(winverbs("ping --listen").arg(address))
}

fn start_endless_client(address: &str) -> Running {
    let client = Running::start(winverbs("ping --json --count 0 --interval 1000").arg(address));
    client.next_event("reply");
    client
}

#[test]
fn replies_are_counted_and_summed_up() {
    for (local, size) in [("127.0.0.1:0", 1), ("[::1]:0", 1 << 20)] {
        let (server, address) = start_server(local);
        let ended = run(&format!("ping {address} --json -c 20 -i 0 -s {size}"));
        let (summary, events) = (ended.result("ping"), ended.events());
        assert_eq!(events.len(), 21);
        assert!(events[19]["sequence"] == 20 && events[19]["size"] == size);
        assert!(summary["sent"] == 20 && summary["received"] == 20 && summary["peer"] == address);
        let times = ["min_us", "median_us", "p99_us", "max_us"]
            .map(|field| summary[field].as_f64().unwrap());
        assert!(times[0] > 0.0 && times.is_sorted(), "{summary}");
        for state in ["connected", "left"] {
            assert_eq!(server.next_event("client")["state"], state);
        }
        assert!(run(&format!("ping {address} -c 1")).text().contains("1 sent, 1 answered"));
    }
}

#[test]
fn a_name_reaches_a_listener_on_any_of_its_addresses() {
    let addresses = std::net::ToSocketAddrs::to_socket_addrs("localhost:0").unwrap();
    for local in addresses.map(|address| address.to_string()).chain(["localhost:0".into()]) {
        let (_server, address) = start_server(&local);
        let port = address.rsplit(':').next().unwrap();
        assert_eq!(
            run(&format!("ping localhost:{port} -c 1 --json")).result("ping")["peer"],
            address
        );
    }
}

#[test]
fn a_scope_must_name_an_interface() {
    run("ping [::1%nowhere]:1 --json").failed(3, "address", "no interface \"nowhere\"");
}

#[test]
fn no_listener_says_what_to_start() {
    // Bound, so that no other test can listen there.
    let endpoint = winverbs::Provider::open().unwrap().create_endpoint().unwrap();
    endpoint.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = endpoint.local_address().unwrap();
    for (client, server) in
        [("ping", "ping --listen"), ("send Cargo.toml", "recv"), ("bench connect", "bench")]
    {
        run(&format!("{client} {address} --json")).failed(
            3,
            "no_listener",
            &format!("start `winverbs {server}"),
        );
    }
    let ended = run(&format!("ping {address}"));
    assert!(
        ended.stderr.starts_with("error: cannot connect") && ended.stderr.contains("\nhint: "),
        "{ended:?}"
    );
}

#[test]
fn a_port_in_use_is_refused() {
    let (_server, address) = listen(&mut winverbs("ping --listen 127.0.0.1:0 --local-only"));
    for server in ["ping", "recv .", "bench latency"] {
        run(&format!("{server} --listen {address} --json")).failed(
            3,
            "address_in_use",
            "another port",
        );
    }
}

#[test]
fn a_server_has_several_clients_and_survives_their_death() {
    let (server, address) = start_server("127.0.0.1:0");
    let [doomed, _other] = [(); 2].map(|()| start_endless_client(&address));
    doomed.kill();
    let events = [(); 3].map(|()| server.next_event("client"));
    assert_eq!(events.each_ref().map(|event| &event["state"]), ["connected", "connected", "left"]);
    assert_eq!(events[2]["peer"], events[0]["peer"]);
    run(&format!("ping {address} -c 1 --json")).result("ping");
}

#[test]
fn a_server_turns_away_one_client_too_many() {
    let (_server, address) = start_server("127.0.0.1:0");
    let greeting = [PING, &1_u32.to_be_bytes()].concat();
    let _clients: Vec<_> = (0..64).map(|_| Fake::connect(&address, &greeting).unwrap()).collect();
    run(&format!("ping {address} --json")).failed(3, "rejected", "64 clients");
}

#[test]
fn a_client_that_only_waits_notices_a_dead_server() {
    let (server, address) = start_server("127.0.0.1:0");
    let client = start_endless_client(&address);
    server.kill();
    client.finish().failed(4, "peer_lost", "the peer closed it");
}

#[test]
fn a_wrong_echo_is_an_error() {
    let (listener, address) = fake::listen();
    let client = Running::start(winverbs("ping --json").arg(address));
    let server = Fake::accept(&listener, PING);
    let mut message = server.receive();
    message[9] ^= 1;
    server.send(&message);
    client.finish().failed(4, "corrupt", "at byte 9");
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_either_side_and_tells_the_other() {
    let (server, address) = start_server("127.0.0.1:0");
    let ended = start_endless_client(&address).interrupt();
    ended.failed(130, "interrupted", "interrupted");
    assert_eq!(ended.events()[0]["received"], 1);
    assert_eq!([(); 2].map(|()| server.next_event("client"))[1]["state"], "left");

    let client = start_endless_client(&address);
    server.interrupt().failed(130, "interrupted", "interrupted");
    client.finish().failed(4, "peer_lost", "closed");
}
