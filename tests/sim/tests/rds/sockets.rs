use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use winverbs_abi::RdsNotifyWhen::MessageSent;
use winverbs_abi::RdsTransferStatus::{Cancelled, RemoteError, Success};
use winverbs_abi::{
    Destroy, RdsBind, RdsFree, RdsOptions, RdsRange, RdsReady, RdsRegister, RdsSend,
    RdsTransferFlags as Flags, RdsWait, Status, limits,
};
use winverbs_sim::rds::{Got, Socket, Stage, TwoNodes, options, slow_port_stalls_no_other};
use winverbs_sim::{Call, Client, Fate, pattern};

use crate::greeted;

const MEBIBYTE: usize = 1 << 20;

fn wait(socket: &Socket<Client>, until: RdsReady, peer: SocketAddr) -> Call<RdsWait> {
    let (peer, until) = (peer.into(), until as u8);
    socket.process.start(RdsWait { socket: socket.handle, peer, until, ..<_>::default() })
}

/// How often `attempt` succeeds, and how it then fails.
fn exhaust<T>(mut attempt: impl FnMut(usize) -> Result<T, Status>) -> (usize, Status) {
    (0..).find_map(|count| attempt(count).err().map(|status| (count, status))).unwrap()
}

#[test]
fn a_slow_receiver_stalls_no_other_port_and_holds_little() {
    println!("it held {} bytes", slow_port_stalls_no_other(&TwoNodes::new(1)));
}

#[test]
fn boundaries_are_kept_at_every_edge_of_a_fragment() {
    let (stage, near, far) = greeted(1);
    for length in [0, 1, 4047, 4048, 4049, 4095, 4096, 4097, 8192, 8193, MEBIBYTE - 1, MEBIBYTE] {
        stage.until(|| near.send(far.address, &pattern(length)).ok());
        assert!(far.next(&stage).into_bytes() == pattern(length), "{length} bytes");
    }
}

#[test]
fn port_0_answers_and_an_unbound_port_discards() {
    let (stage, near, far) = greeted(1);
    let [ping, unbound] = [0, 9].map(|port| SocketAddr::new(far.address.ip(), port));
    near.send(unbound, b"for nobody").unwrap();
    near.send(ping, b"anything").unwrap();
    stage.world.settle();
    assert_eq!(near.poll(), Some(Got::Message { from: ping, bytes: vec![], cookie: 0 }));
    assert_eq!((near.poll(), far.poll(), near.info().send_bytes), (None, None, 0));
}

#[test]
fn the_send_buffer_counts_until_the_ack_and_one_message_may_overshoot() {
    let (stage, _, far) = greeted(1);
    let near =
        Socket::with(&stage.start(0), RdsOptions { send_buffer: 1000, ..options(MessageSent) });
    assert_eq!(near.send(far.address, &[0; 1001]), Err(Status::RDS_MESSAGE_LIMIT));
    assert_eq!(exhaust(|_| near.send(far.address, &[0; 600])), (2, Status::RDS_SEND_BUFFER_FULL));
    let waits = [RdsReady::Send, RdsReady::Flushed].map(|until| wait(&near, until, far.address));
    assert_eq!(waits.each_ref().map(Call::status), [Status::PENDING; 2]);
    assert_eq!((waits.map(|wait| wait.wait()), near.info().send_bytes), ([Status::SUCCESS; 2], 0));
    let empties = exhaust(|_| near.send(far.address, &[]));
    assert_eq!(empties, (limits::RDS_SEND_MESSAGES, Status::RDS_SEND_BUFFER_FULL));
}

#[test]
fn a_port_is_congested_above_its_buffer_and_clears_below_half() {
    let stage = TwoNodes::new(1);
    let near =
        Socket::with(&stage.start(0), RdsOptions { monitor_congestion: 1, ..options(MessageSent) });
    let far =
        Socket::with(&stage.start(1), RdsOptions { receive_buffer: 4000, ..options(MessageSent) });
    let a_thousand = vec![0; 1000 - limits::RDS_MESSAGE_OVERHEAD];
    let sent = exhaust(|_| {
        stage.world.run_for(Duration::from_millis(1));
        near.send(far.address, &a_thousand)
    });
    assert_eq!(sent, (5, Status::RDS_PORT_CONGESTED));
    let blocked = wait(&near, RdsReady::Send, far.address);
    for _ in 0..4 {
        stage.world.run_for(Duration::from_millis(1));
        assert_eq!((blocked.status(), near.poll()), (Status::PENDING, None));
        far.poll().unwrap();
    }
    assert_eq!(blocked.wait(), Status::SUCCESS);
    assert_eq!(near.poll(), Some(Got::Uncongested(1 << (far.address.port() % 64))));
}

#[test]
fn a_cancel_concerns_one_socket_and_one_port() {
    let stage = TwoNodes::new(1);
    let [near, other, far, beside] = [0, 0, 1, 1].map(|side| Socket::on(&stage, side));
    for (from, to) in [(&near, &far), (&other, &far), (&near, &beside)] {
        from.send(to.address, &from.address.port().to_be_bytes()).unwrap();
    }
    near.cancel_sent_to(far.address);
    stage.world.settle();
    let ports = |socket: &Socket<_>| {
        std::iter::from_fn(|| socket.poll()).map(Got::into_bytes).collect::<Vec<_>>()
    };
    assert_eq!(ports(&far), [other.address.port().to_be_bytes()]);
    assert_eq!(ports(&beside), [near.address.port().to_be_bytes()]);
}

#[test]
fn bad_addresses_and_arguments_are_refused() {
    let (_stage, near, far) = greeted(1);
    let ip = near.address.ip();
    let bind = |ip: IpAddr, port, options| {
        near.process
            .call(RdsBind { address: SocketAddr::new(ip, port).into(), options })
            .unwrap_err()
    };
    let good = options(MessageSent);
    for many in ["0.0.0.0", "::", "255.255.255.255", "224.0.0.1"].map(|ip| ip.parse().unwrap()) {
        assert_eq!(bind(many, 0, good), Status::RDS_BAD_ADDRESS);
        assert_eq!(near.send(SocketAddr::new(many, 9), b""), Err(Status::RDS_BAD_ADDRESS));
    }
    assert_eq!(bind(ip, 1, good), Status::RDS_BAD_ADDRESS);
    assert_eq!(bind(ip, near.address.port(), good), Status::ADDRESS_ALREADY_EXISTS);
    assert_eq!(bind(far.address.ip(), 0, good), Status::INVALID_ADDRESS_COMPONENT);
    assert_eq!(bind(ip, 0, RdsOptions { notify_when: 3, ..good }), Status::INVALID_PARAMETER);
    for send_buffer in [0, limits::RDS_BUFFER_BYTES as u32 + 1] {
        assert_eq!(bind(ip, 0, RdsOptions { send_buffer, ..good }), Status::RDS_BUFFER_LIMIT);
    }
    assert_eq!(near.send("[fd00::2]:9".parse().unwrap(), b""), Err(Status::NETWORK_UNREACHABLE));

    let transfer =
        |range, flags| near.transfer(near.message(far.address, b""), (range, 1), (flags, 0));
    let overflowing = RdsRange { offset: u64::MAX, ..near.range(0, 2) };
    assert_eq!(transfer(near.range(0, 0), Flags::WRITE), Err(Status::RDS_TRANSFER_LIMIT));
    for (range, flags) in [
        (near.range(1, MEBIBYTE), Flags::WRITE),
        (overflowing, Flags::WRITE),
        (near.range(0, 1), Flags::WRITE | Flags::READ),
        (near.range(0, 1), Flags::NOTIFY),
        (near.range(0, 1), Flags::empty()),
    ] {
        assert_eq!(transfer(range, flags), Err(Status::INVALID_PARAMETER));
    }
    assert_eq!(near.info().send_bytes, 0);
}

#[test]
fn one_process_can_neither_pass_nor_free_the_cookie_of_another() {
    let (stage, owner, far) = greeted(1);
    let (thief, cookie) = (Socket::on(&stage, 0), owner.lend());
    let pass = |socket: &Socket<Client>| {
        socket.process.call(RdsSend { cookie, ..socket.message(far.address, b"") }).map(drop)
    };
    let free = |socket: &Socket<Client>| {
        socket.process.call(RdsFree { socket: socket.handle, cookie }).map(drop)
    };
    assert_eq!([pass(&thief), free(&thief)], [Err(Status::RDS_UNKNOWN_COOKIE); 2]);
    pass(&owner).unwrap();
    assert_eq!(far.next(&stage), Got::Message { from: owner.address, bytes: vec![], cookie });
    assert_eq!(
        [free(&owner), free(&owner), pass(&owner)].map(|it| it.is_ok()),
        [true, false, false]
    );
}

#[test]
fn a_process_that_ends_in_mid_transfer_harms_no_other_and_its_regions_are_gone() {
    for (flags, only_the_pin) in
        [Flags::WRITE, Flags::READ].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (stage, survivor, far) = greeted(1);
        let (doomed, cookie) = (Socket::on(&stage, 0), far.lend());
        let pages = doomed.process.pin(MEBIBYTE);
        let whole = RdsRange { pin: pages.id, offset: 0, length: MEBIBYTE as u64 };
        let lent = doomed.process.call(RdsRegister { memory: whole, ..doomed.registration() });
        let notified = |token| (flags | Flags::NOTIFY, token);
        for token in [1, 2] {
            doomed
                .transfer(doomed.message(far.address, b""), (whole, cookie), notified(token))
                .unwrap();
        }
        let small = (survivor.range(0, 100), cookie);
        survivor.transfer(survivor.message(far.address, b""), small, notified(3)).unwrap();
        stage.world.run_for(Duration::from_micros(100));

        if only_the_pin {
            pages.pin.cancel();
            let cancelled = [1, 2].map(|token| Some(Got::Notification(token, Cancelled)));
            assert_eq!([doomed.poll(), doomed.poll()], cancelled);
        } else {
            doomed.process.close();
        }
        assert_eq!(pages.pin.status(), Status::CANCELLED);
        assert_eq!(
            (survivor.next(&stage), far.info().connects),
            (Got::Notification(3, Success), 1)
        );

        stage.world.settle();
        while far.poll().is_some() {}
        let stale = (far.range(0, 8), lent.unwrap().cookie);
        far.transfer(far.message(survivor.address, b""), stale, notified(4)).unwrap();
        assert_eq!(far.next(&stage), Got::Notification(4, RemoteError));
    }
}

#[test]
fn a_socket_is_held_to_its_limits() {
    let (stage, near, far) = greeted(1);
    let regions = exhaust(|_| near.process.call(near.registration()));
    assert_eq!(regions, (limits::RDS_SOCKET_REGIONS, Status::RDS_REGION_LIMIT));

    let waits: Vec<_> =
        (0..=limits::RDS_WAITS).map(|_| wait(&near, RdsReady::Receive, far.address)).collect();
    let refused = waits.iter().position(|wait| wait.status() == Status::RDS_WAIT_LIMIT);
    assert_eq!(refused, Some(limits::RDS_WAITS));
    waits[0].cancel();
    assert_eq!(wait(&near, RdsReady::Receive, far.address).status(), Status::PENDING);

    let (memory, flags) =
        ((near.range(0, 1), far.lend()), Flags::WRITE | Flags::SILENT | Flags::NOTIFY);
    let transfer = || {
        stage.pause();
        near.transfer(near.message(far.address, b""), memory, (flags, 0))
    };
    assert_eq!(
        exhaust(|_| transfer()),
        (limits::RDS_NOTIFICATIONS, Status::RDS_NOTIFICATION_LIMIT)
    );
    near.poll().unwrap();
    assert_eq!(transfer(), Ok(()));
}

#[test]
fn the_driver_is_held_to_its_limits_and_recovers() {
    let stage = TwoNodes::new(1);
    stage.world.set_rule(|_| Fate::Drop);
    let (process, nowhere) =
        (stage.start(0), |n: usize| SocketAddr::from(([10, 1, (n >> 8) as u8, n as u8], 9)));
    let roomy = RdsOptions { send_buffer: limits::RDS_BUFFER_BYTES as u32, ..options(MessageSent) };
    let sockets: Vec<_> = (0..17).map(|_| Socket::with(&process, roomy)).collect();
    let peers = exhaust(|n| sockets[n % 17].send(nowhere(n), b""));
    assert_eq!(peers, (limits::RDS_CONNECTIONS, Status::RDS_CONNECTION_LIMIT));
    sockets[0].cancel_sent_to(nowhere(0));
    sockets[0].send(nowhere(5000), b"").unwrap();

    let payload = vec![0; MEBIBYTE];
    let mebibytes = exhaust(|n| sockets[n % 17].send(nowhere(1), &payload));
    assert_eq!(mebibytes, (limits::RDS_DRIVER_BYTES / MEBIBYTE - 1, Status::RDS_MEMORY_LIMIT));
    let regions = exhaust(|n| process.0.call(sockets[n % 17].registration()));
    assert_eq!(regions, (limits::RDS_REGIONS, Status::RDS_REGION_LIMIT));
    drop(sockets);

    let (address, mut bound) = (SocketAddr::new(process.1, 0).into(), Vec::new());
    let bind =
        |_| process.0.call(RdsBind { address, options: roomy }).map(|it| bound.push(it.handle));
    assert_eq!(exhaust(bind), (limits::RDS_SOCKETS, Status::RDS_SOCKET_LIMIT));
    process.0.call(Destroy { object: bound[0] }).unwrap();
    stage.world.set_rule(|_| Fate::Deliver);
    Socket::on(&stage, 0).greet(&stage, &Socket::on(&stage, 1));
}
