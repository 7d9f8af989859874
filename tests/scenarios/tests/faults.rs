//! Injected faults. They belong to the whole process, so one test tries each in turn.

use std::process::Command;
use std::time::{Duration, Instant};

use winverbs::{
    Access, ConnectParams, Counter, ErrorKind, Faults, HostKind, Provider, SendWork, WorkStatus,
};
use winverbs_scenarios::{Pair, Side, WAIT, kind_of, loopback, pattern};

/// Writes 200 KiB in small messages, which stay single packets on every link.
fn write(Pair { client, server }: &Pair) {
    const BYTES: usize = 200 << 10;
    let source = client.pd.create_region(BYTES, Access::empty()).unwrap();
    let target = server.pd.create_region(BYTES, Access::REMOTE_WRITE).unwrap();
    source.write(0, &pattern(BYTES)).unwrap();
    for batch in (0..BYTES).step_by(8 << 10) {
        let work =
            |at| SendWork::write(source.slice(at, 1024).unwrap(), target.remote().offset(at));
        client.qp.post_sends((batch..).step_by(1024).take(8).map(work)).unwrap();
        (0..8).for_each(|_| assert_eq!(client.next().status(), WorkStatus::Success));
    }
    let mut bytes = vec![0; BYTES];
    target.read(0, &mut bytes).unwrap();
    assert!(bytes == pattern(BYTES));
}

#[test]
fn each_fault_shows_and_transfers_stay_intact_until_a_connection_breaks() {
    let (provider, faults) = (Provider::open().unwrap(), Faults::new().seed(1));
    if provider.host() == HostKind::Driver {
        return assert_eq!(kind_of(provider.set_faults(&faults)), ErrorKind::Unavailable);
    }
    provider.set_faults(&faults.loss(0.0)).unwrap();
    write(&Pair::new());
    assert_eq!(provider.injected_faults(), 0);
    let cases = [
        (faults.loss(0.1), Counter::NaksSent),
        (faults.corrupt(0.1), Counter::NaksSent),
        (faults.reorder(0.1), Counter::OutOfSequence),
        (faults.duplicate(0.5), Counter::Duplicates),
    ];
    for (faults, sign) in cases {
        provider.set_faults(&faults).unwrap();
        let (before, pair) = (provider.injected_faults(), Pair::new());
        write(&pair);
        assert!(provider.injected_faults() >= before + 3);
        assert!(pair.server.qp.counters().unwrap().get(sign) >= 3, "no sign of {faults:?}");
    }

    let (pair, delay) = (Pair::new(), Duration::from_millis(30));
    provider.set_faults(&faults.delay(delay)).unwrap();
    let start = Instant::now();
    pair.assert_works();
    assert!(start.elapsed() >= 2 * delay, "a message and its ACK are both delayed");

    provider.set_faults(&faults.breakage(1.0)).unwrap();
    let listener = provider.listen(loopback()).unwrap();
    let client = Side::new(provider.resolve(listener.local_address()).unwrap());
    let impatient = ConnectParams::new().retry_count(0).ack_timeout(1);
    std::thread::scope(|scope| {
        scope.spawn(|| client.endpoint.connect(&client.qp, &impatient, WAIT).unwrap());
        let server = Side::new(listener.next_request(WAIT).unwrap());
        server.endpoint.accept(&server.qp, &impatient, WAIT).unwrap();
        server.post_inline(b"lost");
        let error = server.next().result().unwrap_err();
        assert_eq!(error.work_status(), Some(WorkStatus::RetryExceeded));
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::ConnectionReset);
    });
    provider.set_faults(&Faults::new()).unwrap();
    pair.assert_works();
    assert_eq!(kind_of(provider.set_faults(&faults.loss(2.0))), ErrorKind::InvalidInput);
}

#[test]
fn the_variable_gives_faults_and_a_bad_one_is_named() {
    let run = |faults| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_load"));
        command.args(["open", "1"]).env("WINVERBS_HOST", "embedded").env("WINVERBS_FAULTS", faults);
        command.output().unwrap()
    };
    let start = Instant::now();
    assert!(run("delay=50ms").status.success());
    assert!(start.elapsed() >= Duration::from_millis(500), "two connections trade ten packets");
    let refusal = String::from_utf8(run("loss=1").stderr).unwrap();
    assert!(refusal.contains("WINVERBS_FAULTS") && refusal.contains("a percentage"), "{refusal}");
}
