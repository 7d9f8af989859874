use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use winverbs::rds::{
    Cookie, Event, Message, NotifyWhen, Options, Socket, Transfer, TransferStatus,
};
use winverbs::{Access, ErrorKind};
use winverbs_scenarios::{WAIT, kind_of, pattern};

use crate::{beside, message, node, node_with};

/// Under Wine each takes long, so there they are a thousand only with `WINVERBS_TEST_SIZE=full`.
fn breaks() -> u64 {
    let is_full = std::env::var("WINVERBS_TEST_SIZE").is_ok_and(|size| size == "full");
    if cfg!(windows) && !is_full { 50 } else { 1000 }
}

/// What one socket has sent and received. A message is its kind, its number among those of that kind
/// to that peer, and filling.
#[derive(Default)]
struct Ledger {
    sent: HashMap<(u16, bool), u64>,
    received: HashMap<(u16, bool), u64>,
    owed: HashSet<u64>,
    statuses: HashMap<TransferStatus, u64>,
}

impl Ledger {
    fn take(&mut self, socket: &Socket) {
        let mut buffer = [0; 9];
        while let Some(event) = socket.try_receive(&mut buffer).unwrap() {
            match (event, buffer) {
                (Event::Message(got), [kind, number @ ..]) => {
                    let (has_transfer, number) = (kind == 1, u64::from_be_bytes(number));
                    let last = self.received.insert((got.source.port(), has_transfer), number);
                    let next = last.unwrap_or(0) + 1;
                    assert!(
                        number == next || (has_transfer && number > next),
                        "{number} for {next}"
                    );
                }
                (Event::Notification(done), _) => {
                    assert!(self.owed.remove(&done.token), "{done:?} came again");
                    *self.statuses.entry(done.status).or_default() += 1;
                }
                _ => panic!("{event:?}"),
            }
        }
    }
}

/// Sends to all `peers` at random. One transfer in four has a bad cookie, which breaks the connection.
fn trade(socket: &Socket, peers: &[(&Socket, Cookie)], seed: u64, is_over: &AtomicBool) -> Ledger {
    let (mut random, mut ledger) = (fastrand::Rng::with_seed(seed), Ledger::default());
    let local = [socket.create_region(5000).unwrap().slice(0, 5000).unwrap()];
    let (breaks, mut last_send) = (breaks(), Instant::now());
    for token in (0..).take_while(|_| !is_over.load(Relaxed)) {
        assert!(last_send.elapsed() < WAIT, "it is stuck at {:?}", socket.usage());
        ledger.take(socket);
        let (peer, cookie) = peers[random.usize(..peers.len())];
        let (peer, has_transfer) = (peer.local_address(), random.u8(..4) == 0);
        let number = ledger.sent.entry((peer.port(), has_transfer)).or_default();
        let filling = vec![0; random.usize(..6000)];
        let bytes = [&[has_transfer.into()], &(*number + 1).to_be_bytes()[..], &filling].concat();
        let mut message = Message::new(&bytes);
        if has_transfer {
            let cookie = Cookie(cookie.0 ^ u64::from(random.u8(..4) == 0));
            let transfer = if random.bool() { Transfer::write } else { Transfer::read };
            message = message.transfer(transfer(&local, cookie).notify(token));
        }
        match socket.send(&message, peer, Duration::from_millis(2)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => continue,
            result => result.unwrap(),
        }
        (*number, last_send) = (*number + 1, Instant::now());
        ledger.owed.extend(has_transfer.then_some(token));
        if socket.usage().unwrap().connects > breaks {
            is_over.store(true, Relaxed);
        }
    }
    ledger
}

#[test]
fn random_breaks_lose_repeat_and_reorder_nothing() {
    use NotifyWhen::{MessageAcknowledged, MessageSent, TransferDone};
    let sides = [node(), node()].map(|first| {
        let bind = |(port, when)| {
            let options = Options::new().notify_when(when).send_buffer(8000).receive_buffer(30_000);
            let address = (first.local_address().ip(), port).into();
            Socket::bind_with(&winverbs::Provider::open().unwrap(), address, &options).unwrap()
        };
        [(2, TransferDone), (3, MessageSent), (4, MessageAcknowledged), (5, MessageSent)].map(bind)
    });
    let lend = |socket: &Socket| {
        let memory = socket.create_region(5000).unwrap().slice(0, 5000).unwrap();
        socket.register(memory, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap()
    };
    let lent = sides.each_ref().map(|side| side.each_ref().map(lend));
    let peers = [1, 0].map(|side| {
        Vec::from_iter(sides[side].iter().zip(lent[side].iter().map(|one| one.cookie())))
    });
    let (sockets, is_over) = (sides.as_flattened(), &AtomicBool::new(false));
    let mut ledgers: Vec<_> = thread::scope(|scope| {
        let start = |(index, socket): (usize, _)| {
            let peers = &peers[index / 4];
            scope.spawn(move || {
                // A panic must end the others too.
                let ledger = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    trade(socket, peers, index as u64, is_over)
                }));
                is_over.store(true, Relaxed);
                ledger.unwrap()
            })
        };
        let threads: Vec<_> = sockets.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    let (flushes, start): (Vec<_>, _) =
        (sockets.iter().map(|socket| socket.start_flush().unwrap()).collect(), Instant::now());
    loop {
        let is_flushed = flushes.iter().all(|flush| flush.is_complete());
        ledgers.iter_mut().zip(sockets).for_each(|(ledger, socket)| ledger.take(socket));
        if is_flushed && ledgers.iter().all(|ledger| ledger.owed.is_empty()) {
            break;
        }
        assert!(start.elapsed() < WAIT, "messages or notifications are missing");
        thread::sleep(Duration::from_millis(1));
    }
    for (from, to) in (0..8).flat_map(|from| (0..4).map(move |to| (from, to + 4 - from / 4 * 4))) {
        let plain = |index: usize| (sockets[index].local_address().port(), false);
        let count =
            |counts: &HashMap<_, u64>, index| counts.get(&plain(index)).copied().unwrap_or(0);
        assert_eq!(count(&ledgers[from].sent, to), count(&ledgers[to].received, from));
    }
    let count =
        |status| ledgers.iter().filter_map(|ledger| ledger.statuses.get(&status)).sum::<u64>();
    let counts =
        [TransferStatus::Success, TransferStatus::RemoteError, TransferStatus::Dropped].map(count);
    // A few breaks need not show every outcome.
    let outcomes = counts.iter().filter(|count| **count > 0).count();
    assert!(outcomes >= if breaks() < 1000 { 1 } else { 3 }, "{counts:?}");
    assert!(sockets.iter().any(|socket| socket.usage().unwrap().connects > breaks()));
    println!("transfers done, refused and dropped: {counts:?}");
}

#[test]
fn a_slow_receiver_stalls_no_other_port_and_holds_little() {
    const BYTES: usize = 50_000;
    let sender = node_with(&Options::new().monitor_congestion(true));
    let slow = node_with(&Options::new().receive_buffer(100_000));
    let (fast, payload) = (beside(&slow, &Options::new()), pattern(BYTES));
    let (offer, mut queued) =
        (|| sender.try_send(&Message::new(&payload), slow.local_address()), 0);
    for _ in 0..200 {
        queued += std::iter::from_fn(|| offer().ok()).count();
        sender.send_to(&payload, fast.local_address(), WAIT).unwrap();
        assert!(message(&fast).1 == payload);
    }
    assert_eq!(kind_of(offer()), ErrorKind::Congested);
    let held = slow.usage().unwrap().receive_bytes;
    assert!(
        held > 100_000 && queued * BYTES < 4 << 20,
        "it holds {held} bytes of {queued} messages"
    );

    thread::scope(|scope| {
        scope.spawn(|| sender.send_to(b"last", slow.local_address(), WAIT).unwrap());
        (0..queued).for_each(|_| assert!(message(&slow).1 == payload));
    });
    assert_eq!(message(&slow).1, b"last");
    let cleared = sender.receive(&mut [], WAIT).unwrap();
    assert!(
        matches!(cleared, Event::Uncongested(ports) if ports.may_contain(slow.local_address().port()))
    );
}
