//! Processes on one machine, with no daemon between them.

use std::net::{Ipv6Addr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};

use winverbs::{
    Access, BindOptions, Counter, ErrorKind, HostKind, LinkKind, ListenOptions, ProcessStatus,
    Provider, QpState, SendWork,
};
use winverbs_scenarios::{
    OtherProcess, PARAMS, Pair, Side, WAIT, kind_of, link_of, loopback, pattern,
};

const PEER: &str = env!("CARGO_BIN_EXE_scenario-peer");

fn start(mode: &str, address: SocketAddr) -> OtherProcess {
    OtherProcess::start(PEER, mode, address)
}

/// Wine reports the end of a process a moment before its sockets close.
#[track_caller]
fn assert_is_free(provider: &Provider, address: SocketAddr) {
    let start = Instant::now();
    while let Err(error) = provider.listen(address) {
        assert!(cfg!(windows) && start.elapsed() < WAIT, "{error}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn many_processes_serve_one_address() {
    let provider = Provider::open().unwrap();
    let servers: Vec<_> = (0..8).map(|_| start("echo", loopback())).collect();
    let clients: Vec<_> =
        servers.iter().map(|one| Side::connected_to(&provider, one.address())).collect();
    for (number, client) in (0..).zip(&clients) {
        assert_eq!(client.exchange(&[number]), [number]);
    }
}

#[test]
fn a_port_belongs_to_one_process_for_each_address_until_that_process_dies() {
    let first = start("echo", ([127, 0, 0, 21], 0).into());
    let (taken, port) = (first.address(), first.address().port());
    for address in [taken, ([0, 0, 0, 0], port).into()] {
        let refused = start("local", address).address.clone().unwrap_err();
        assert!(refused.contains("the port is already in use"), "{refused}");
    }
    let port = if winverbs_scenarios::skips(winverbs_scenarios::ONE_LOOPBACK) { 0 } else { port };
    let second = start("echo", ([127, 0, 0, 22], port).into());
    let provider = Provider::open().unwrap();
    drop(first);
    assert_eq!(Side::connected_to(&provider, second.address()).exchange(b"second"), b"second");
    assert_is_free(&provider, taken);
}

#[test]
fn a_wildcard_listener_in_another_process_is_found_and_excludes_the_port() {
    let (provider, server) = (Provider::open().unwrap(), start("local", ([0, 0, 0, 0], 0).into()));
    let address = ([127, 0, 0, 23], server.address().port()).into();
    assert_eq!(Side::connected_to(&provider, address).exchange(b"any"), b"any");
    assert_eq!(kind_of(provider.listen(address)), ErrorKind::AddressInUse);
}

#[test]
fn processes_share_a_port_by_the_rules_that_ids_of_one_process_do() {
    let provider = Provider::open().unwrap();
    let bound = |options: BindOptions, address| {
        let endpoint = provider.create_endpoint().unwrap();
        endpoint.set_options(&options).and_then(|()| endpoint.bind(address)).map(|()| endpoint)
    };
    let (reusing, options) = (BindOptions::new().reuse_address(true), ListenOptions::new());
    let other = start("share", loopback());
    assert_eq!(kind_of(bound(BindOptions::new(), other.address())), ErrorKind::AddressInUse);
    let refused = bound(reusing, other.address()).unwrap().listen(&options);
    assert_eq!(kind_of(refused), ErrorKind::AddressInUse);

    let ipv4 = start("local", ([0, 0, 0, 0], 0).into());
    let any = (Ipv6Addr::UNSPECIFIED, ipv4.address().port()).into();
    assert_eq!(kind_of(bound(BindOptions::new(), any)), ErrorKind::AddressInUse);
    let ipv6 = bound(BindOptions::new().ipv6_only(true), any).unwrap();
    let _listener = ipv6.listen(&options.local_only(true)).unwrap();
    let client = Side::connected_to(&provider, ([127, 0, 0, 1], any.port()).into());
    assert_eq!(client.exchange(b"IPv4"), b"IPv4");
}

#[test]
fn work_to_a_killed_peer_fails_and_a_disconnect_ends() {
    let (provider, server) = (Provider::open().unwrap(), start("echo", loopback()));
    let (client, address) = (Side::connected_to(&provider, server.address()), server.address());
    drop(server);
    client.post_inline(b"anyone?");
    assert!(client.next().result().unwrap_err().is_disconnect());
    client.endpoint.disconnect(&client.qp, WAIT).unwrap();
    let again = Side::new(provider.resolve(address).unwrap());
    assert_eq!(kind_of(again.endpoint.connect(&again.qp, &PARAMS, WAIT)), ErrorKind::Refused);
}

/// Under Wine that depends on the moment of the kill.
#[test]
#[cfg(windows)]
fn a_process_that_is_killed_while_requests_pour_in_frees_its_port() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    let provider = Provider::open().unwrap();
    for _ in 0..10 {
        let server = start("echo", loopback());
        let (address, is_dead) = (server.address(), AtomicBool::new(false));
        let ask = || {
            let client = Side::new(provider.resolve(address).unwrap());
            // It fails once the server is dead.
            let _ = client.endpoint.connect(&client.qp, &PARAMS, Duration::from_millis(50));
        };
        ask();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_dead.load(Relaxed) {
                    ask()
                }
            });
            ask();
            drop(server);
            is_dead.store(true, Relaxed);
        });
        assert_is_free(&provider, address);
    }
}

#[test]
fn a_process_that_exits_first_acknowledges_and_disconnects() {
    let (provider, server) = (Provider::open().unwrap(), start("exit", loopback()));
    let client = Side::connected_to(&provider, server.address());
    // Quick answers teach the peer to hold its ACKs back.
    for _ in 0..50 {
        client.exchange(b"again");
    }
    client.post_inline(b"exit");
    client.next().result().unwrap();
    client.endpoint.wait_for_disconnect(WAIT).unwrap();
}

#[test]
fn the_idle_peers_of_a_killed_process_get_a_disconnect_and_no_others_do() {
    let provider = Provider::open().unwrap();
    let [doomed, other] = [(); 2].map(|()| start("echo", loopback()));
    let connect = |server: &OtherProcess| Side::connected_to(&provider, server.address());
    let (orphans, client) = ([connect(&doomed), connect(&doomed)], connect(&other));
    drop(doomed);
    for orphan in orphans {
        orphan.endpoint.wait_for_disconnect(WAIT).unwrap();
        orphan.endpoint.disconnect(&orphan.qp, WAIT).unwrap();
    }
    assert_eq!(client.exchange(b"still here"), b"still here");
}

#[test]
fn both_ends_use_shared_memory_unless_either_is_told_not_to() {
    winverbs_scenarios::skip_on_devices!("only the embedded host shares memory");
    let provider = Provider::open().unwrap();
    let is_off = std::env::var("WINVERBS_LINK").is_ok_and(|link| link == "udp");
    let usual = match is_off || provider.host() == HostKind::Driver {
        true => LinkKind::Udp,
        false => LinkKind::SharedMemory,
    };
    let mut told_not_to = Command::new(PEER);
    told_not_to.env("WINVERBS_LINK", "udp");
    for (command, link) in [(Command::new(PEER), usual), (told_not_to, LinkKind::Udp)] {
        let server = OtherProcess::from_command(command, "echo", loopback());
        let client = Side::connected_to(&provider, server.address());
        assert_eq!(client.exchange(b"which way?"), b"which way?");
        let links =
            [link_of(&provider, &client), status_of(&server).queue_pairs[0].path.unwrap().link];
        assert_eq!(links, [link; 2]);
    }
    assert_eq!(link_of(&provider, &Pair::new().client), usual);
}

#[test]
fn shared_memory_carries_large_packets_whatever_the_mtu_and_also_to_a_late_receiver() {
    const SIZES: [usize; 6] = [257, 32_767, 32_768, 32_769, 3, 1_000_001];
    winverbs_scenarios::skip_on_devices!("only the embedded host shares memory");
    let (provider, params) = (Provider::open().unwrap(), PARAMS.max_mtu(256));
    let listener = provider.listen(loopback()).unwrap();
    let client = Side::new(provider.resolve(listener.local_address()).unwrap());
    let server = std::thread::scope(|scope| {
        scope.spawn(|| client.endpoint.connect(&client.qp, &params, WAIT).unwrap());
        let server = Side::new(listener.next_request(WAIT).unwrap());
        server.endpoint.accept(&server.qp, &params, WAIT).map(|_| server).unwrap()
    });
    for size in SIZES {
        let mut buffer = client.pd.create_buffer(size).unwrap();
        buffer.fill_from(&pattern(size)).unwrap();
        client.qp.post_send(SendWork::send(buffer)).unwrap();
    }
    let count = |counter| server.qp.counters().unwrap().get(counter);
    let start = Instant::now();
    for size in SIZES {
        // Each message is first refused, with those behind it already on their way.
        let refusals = count(Counter::RnrNaksSent);
        while count(Counter::RnrNaksSent) == refusals {
            assert!(start.elapsed() < WAIT);
            std::thread::yield_now();
        }
        server.post_receive(size);
        assert!(*server.next().take_buffer().unwrap() == *pattern(size), "{size}");
    }

    let region = client.pd.create_region(1 << 20, Access::REMOTE_READ).unwrap();
    region.write(0, &pattern(1 << 20)).unwrap();
    let before = count(Counter::PacketsReceived);
    let read = SendWork::read(server.pd.create_buffer(1 << 20).unwrap(), region.remote());
    server.qp.post_send(read).unwrap();
    assert!(*server.next().take_buffer().unwrap() == *pattern(1 << 20));
    let are_large = count(Counter::PacketsReceived) - before < 4096;
    assert_eq!(are_large, link_of(&provider, &client) == LinkKind::SharedMemory);
}

fn status_of(process: &OtherProcess) -> ProcessStatus {
    let all = Provider::open().unwrap().processes().unwrap();
    all.into_iter().find(|one| one.id == Some(process.child.id())).unwrap()
}

#[test]
fn the_status_of_another_process_has_its_listener_and_what_its_queue_pair_has_counted() {
    winverbs_scenarios::skip_on_devices!("only the software adapter lists processes");
    let (provider, server) = (Provider::open().unwrap(), start("local", loopback()));
    let client = Side::connected_to(&provider, server.address());
    for _ in 0..3 {
        client.exchange(b"count me");
    }
    let status = status_of(&server);
    let ([listener], [qp]) = (&status.listeners[..], &status.queue_pairs[..]) else {
        panic!("{status:?}")
    };
    assert_eq!((listener.address, listener.is_local_only), (server.address(), true));
    assert_eq!((qp.state, qp.path.unwrap().peer_qp), (QpState::ReadyToSend, client.qp.number()));
    assert!(qp.counters.get(Counter::PacketsReceived) >= 3, "{qp:?}");
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;

    #[test]
    fn a_stopped_process_holds_up_nobody_else_and_goes_on_where_it_was() {
        let provider = Provider::open().unwrap();
        let [stopped, other] = [(); 2].map(|()| start("echo", loopback()));
        let client = Side::connected_to(&provider, stopped.address());
        let id = stopped.child.id() as i32;
        // SAFETY: the only pointer is to one integer.
        unsafe {
            libc::kill(id, libc::SIGSTOP);
            assert_eq!(libc::waitpid(id, &mut 0, libc::WUNTRACED), id);
        }
        assert_eq!(Side::connected_to(&provider, other.address()).exchange(b"go"), b"go");
        let has_no_status = winverbs_scenarios::skips("only the software adapter lists processes");
        assert!(has_no_status || status_of(&stopped).counters.is_none());
        // SAFETY: the call takes no pointer.
        unsafe { libc::kill(id, libc::SIGCONT) };
        assert_eq!(client.exchange(b"again"), b"again");
    }

    #[test]
    fn children_that_outlive_a_process_keep_neither_its_port_nor_its_connections() {
        winverbs_scenarios::skip_on_devices!("the child of a fork keeps the kernel's objects open");
        let (provider, mut server) = (Provider::open().unwrap(), start("echo", loopback()));
        let (client, address) = (Side::connected_to(&provider, server.address()), server.address());
        assert_eq!(client.exchange(b"have children"), b"have children");
        assert_eq!(client.exchange(b"unharmed"), b"unharmed");
        let mut their_input = server.child.stdin.take().unwrap();
        drop(server);
        client.endpoint.wait_for_disconnect(WAIT).unwrap();
        provider.listen(address).unwrap();
        std::io::Write::write_all(&mut their_input, b"\n").expect("the children are alive");
    }

    #[test]
    fn a_process_that_scribbles_on_shared_memory_breaks_no_other_connection() {
        winverbs_scenarios::skip_on_devices!("only the embedded host shares memory");
        let provider = Provider::open().unwrap();
        let other = start("echo", loopback());
        let client = Side::connected_to(&provider, other.address());
        for _ in 0..2 {
            let scribbler = start("echo", loopback());
            let victim = Side::connected_to(&provider, scribbler.address());
            assert_eq!(victim.exchange(b"clean"), b"clean");
            let is_shared = link_of(&provider, &victim) == LinkKind::SharedMemory;
            let broken = victim.endpoint.start_wait_for_disconnect().unwrap();
            victim.post_inline(b"scribble");
            let start = Instant::now();
            while is_shared && !broken.is_complete() {
                assert!(start.elapsed() < WAIT, "the scribbles are never noticed");
                assert_eq!(client.exchange(b"sound"), b"sound");
            }
            assert_eq!(client.exchange(b"still"), b"still");
        }
    }
}
