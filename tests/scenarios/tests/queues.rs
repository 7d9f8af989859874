//! Posting, polling and notification.

use std::time::Duration;

use winverbs::{
    Access, Completion, ErrorKind, Memory, NotifyOn, Provider, QpChange, QpConfig, QpState,
    QueuePair, ReceiveWork, RemoteMemory, SendWork, WorkStatus,
};
use winverbs_scenarios::{Pair, Side, WAIT, kind_of, loopback, skips};

fn keep_alive() -> SendWork<'static> {
    SendWork::write(Memory::default(), RemoteMemory::default())
}

fn blanks() -> [Completion; 16] {
    Default::default()
}

fn fail(qp: &QueuePair) {
    qp.modify(&QpChange::to(QpState::Error)).unwrap();
}

#[test]
fn a_slot_comes_back_only_when_its_completion_or_a_later_one_is_polled() {
    let pair = Pair::with(64, |config| config.send_depth(3));
    let client = &pair.client;
    assert_eq!(client.qp.send_depth(), 4);
    let done = client.cq.start_notify(NotifyOn::Completion).unwrap();
    client.qp.post_sends((0..3).map(|_| keep_alive().unsignalled())).unwrap();
    client.qp.post_send(keep_alive().id(4)).unwrap();
    done.wait(WAIT).unwrap();

    let refused = client.qp.post_send(SendWork::send(client.pd.create_buffer(5).unwrap()));
    let refused = refused.unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::QueueFull);
    assert_eq!(refused.into_work().into_memory().into_buffers()[0].len(), 5);

    assert_eq!(client.next().id(), 4);
    let mut five = (0..5).map(|id| keep_alive().id(id));
    assert_eq!(kind_of(client.qp.post_sends(&mut five)), ErrorKind::QueueFull);
    assert_eq!([(); 4].map(|()| client.next().id()), [0, 1, 2, 3]);
}

#[test]
fn an_overrun_raises_an_event_and_is_reported_after_the_completions_that_fitted() {
    winverbs_scenarios::skip_on_devices!("a device's queue may hold more than its depth");
    let pair = Pair::with(2, |config| config);
    let client = &pair.client;
    let failure = client.cq.start_notify(NotifyOn::Failure).unwrap();
    client.qp.post_sends((0..3).map(|id| keep_alive().id(id))).unwrap();
    assert_eq!(kind_of(failure.wait(WAIT)), ErrorKind::Overrun);
    assert_eq!(client.cq.poll(&mut blanks()).unwrap(), 2);
    assert_eq!(kind_of(client.cq.poll(&mut blanks())), ErrorKind::Overrun);
    assert_eq!(client.qp.query().unwrap().state, QpState::Error);
}

#[test]
fn one_poll_returns_good_failed_and_flushed_work_with_its_context() {
    winverbs_scenarios::skip_on_devices!("Soft-RoCE does not count failed work as solicited");
    let pair = Pair::with(64, |config| config.context(0xC0FFEE));
    let client = &pair.client;
    let done = client.cq.start_notify(NotifyOn::Solicited).unwrap();
    let bad = SendWork::write(Memory::inline(b"x"), RemoteMemory::default());
    let works = [keep_alive().id(1), bad.id(2), keep_alive().id(3).unsignalled()];
    client.qp.post_sends(works).unwrap();
    done.wait(WAIT).unwrap();
    // A query waits for the driver to finish the flush that it has begun.
    client.qp.query().unwrap();
    let mut all = blanks();
    let count = client.cq.poll(&mut all).unwrap();
    let seen: Vec<_> = all[..count].iter().map(|one| (one.id(), one.status())).collect();
    assert_eq!(
        seen,
        [(1, WorkStatus::Success), (2, WorkStatus::RemoteAccess), (3, WorkStatus::Flushed)]
    );
    let named =
        |one: &Completion| (one.qp_context(), one.qp_number()) == (0xC0FFEE, client.qp.number());
    assert!(all[..count].iter().all(named));
}

#[test]
fn a_shared_queue_tells_its_queue_pairs_apart_and_forgets_those_that_are_dropped_or_reset() {
    let device = Provider::open().unwrap().devices().unwrap().remove(0);
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(16).unwrap());
    let [dropped, kept, reset] = [1, 2, 3].map(|context| {
        let qp = pd.create_qp(&QpConfig::new(&cq).context(context)).unwrap();
        qp.modify(&QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::empty()))
            .unwrap();
        qp.post_receive(ReceiveWork::new(pd.create_buffer(8).unwrap())).unwrap();
        fail(&qp);
        qp
    });
    drop(dropped);
    reset.modify(&QpChange::to(QpState::Reset)).unwrap();
    kept.post_receive(ReceiveWork::new(Memory::default())).unwrap();
    let mut all = blanks();
    assert_eq!(cq.poll(&mut all).unwrap(), 2);
    assert_eq!([all[0].qp_context(), all[1].qp_context()], [2, 2]);
    assert_eq!(all[0].take_buffer().unwrap().capacity(), 8);
}

#[test]
fn a_solicited_notification_ignores_other_messages() {
    let Pair { client, server } = &Pair::new();
    let event = server.cq.start_notify(NotifyOn::Solicited).unwrap();
    server.post_receive(8);
    server.post_receive(8);
    client.post_inline(b"plain");
    client.next().result().unwrap();
    assert!(!event.is_complete());
    client.qp.post_send(SendWork::send(Memory::inline(b"urgent")).solicited()).unwrap();
    event.wait(WAIT).unwrap();
    assert_eq!(server.cq.poll(&mut blanks()).unwrap(), 2);
}

#[test]
fn a_buffer_stays_posted_through_a_timeout_and_comes_back_with_its_completion() {
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(4, Access::REMOTE_READ).unwrap();
    region.write(0, b"late").unwrap();
    // The read waits behind a send for which there is no receive yet.
    client.post_inline(b"first");
    let buffer = client.pd.create_buffer(4).unwrap();
    client.qp.post_send(SendWork::read(buffer, region.remote())).unwrap();
    assert_eq!(
        kind_of(client.cq.wait(&mut blanks(), Duration::from_millis(20))),
        ErrorKind::TimedOut
    );
    server.post_receive(8);
    assert!(client.next().take_buffer().is_none());
    assert_eq!(*client.next().take_buffer().unwrap(), *b"late");
}

#[test]
fn a_forgotten_queue_pair_keeps_its_buffers_alive() {
    let Pair { client, server } = Pair::new();
    server.post_receive(8);
    let Side { qp, endpoint: _endpoint, cq, pd } = server;
    std::mem::forget(qp);
    drop(pd);
    client.post_inline(b"later");
    let mut all = blanks();
    cq.wait(&mut all, WAIT).unwrap();
    assert_eq!(*all[0].take_buffer().unwrap(), *b"later");
}

#[test]
fn misuse_is_refused_with_its_cause() {
    let provider = Provider::open().unwrap();
    let side = Side::new(provider.resolve(loopback()).unwrap());
    let message = |result: winverbs::Result<()>| result.unwrap_err().to_string();
    assert_eq!(
        message(side.qp.post_send(keep_alive()).map_err(Into::into)),
        "cannot post a send: the queue pair is in the state Init"
    );
    assert_eq!(
        message(side.qp.modify(&QpChange::to(QpState::ReadyToSend))),
        "cannot move the queue pair from Init to ReadyToSend: a queue pair cannot go from its state to that one"
    );
    let partial =
        QpChange::to(QpState::ReadyToReceive).path(0, loopback().ip()).mtu(1024).peer_qp(9);
    assert!(
        message(side.qp.modify(&partial.receive_psn(0)))
            .ends_with("rnr_timer, responder_resources")
    );
    let most = provider.limits().queue_depth;
    let too_deep = QpConfig::new(&side.cq).send_depth(most + 1);
    assert_eq!(
        message(side.pd.create_qp(&too_deep).map(drop)),
        format!("cannot create a queue pair: the send depth is {}; the limit is {most}", most + 1)
    );

    let other_pd = side.pd.device().create_pd().unwrap();
    let receive = |memory: Memory| kind_of(side.qp.post_receive(ReceiveWork::new(memory)));
    assert_eq!(receive(other_pd.create_buffer(1).unwrap().into()), ErrorKind::InvalidInput);
    assert_eq!(receive(Memory::inline(b"x")), ErrorKind::InvalidInput);
    assert_eq!(receive(side.pd.create_buffers(2, 1).unwrap().into()), ErrorKind::LimitExceeded);
    let other_cq = Provider::open().unwrap().devices().unwrap()[0].create_cq(1).unwrap();
    assert_eq!(kind_of(side.pd.create_qp(&QpConfig::new(&other_cq))), ErrorKind::InvalidInput);
    assert_eq!(
        kind_of(side.pd.create_region(usize::MAX, Access::empty())),
        ErrorKind::OutOfResources
    );
    assert_eq!(
        kind_of(side.pd.create_region_at(u64::MAX, 2, Access::empty())),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        kind_of(side.pd.create_region(8, Access::empty()).unwrap().slice(1, usize::MAX)),
        ErrorKind::InvalidInput
    );
}

#[test]
fn the_first_device_connects_to_itself_by_hand_on_gid_0_and_on_gid_1() {
    let device = Provider::open().unwrap().devices().unwrap().remove(0);
    for gid_index in [0, 1] {
        let address = device.query_gid(1, gid_index).unwrap().unwrap();
        assert!(skips("a device has no loopback address") || address.is_loopback());
        let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(16).unwrap());
        let qps = [(); 2].map(|()| pd.create_qp(&QpConfig::new(&cq)).unwrap());
        for (qp, peer) in qps.iter().zip(qps.iter().rev()) {
            let init = QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::all());
            let receiving = QpChange::to(QpState::ReadyToReceive).path(gid_index, address).mtu(256);
            let receiving = receiving.peer_qp(peer.number()).receive_psn(0xFF_FFFF);
            let sending = QpChange::to(QpState::ReadyToSend).send_psn(0xFF_FFFF).initiator_depth(1);
            qp.modify(&init).unwrap();
            qp.modify(&receiving.responder_resources(1).rnr_timer(12)).unwrap();
            qp.modify(&sending.ack_timeout(18).retry_count(7).rnr_retry_count(7)).unwrap();
        }
        let region = pd.create_region(2000, Access::all()).unwrap();
        let write = SendWork::write(region.slice(0, 1000).unwrap(), region.remote().offset(1000));
        qps[0].post_send(write).unwrap();
        let mut all = blanks();
        cq.wait(&mut all, WAIT).unwrap();
        assert_eq!((all[0].result().unwrap(), qps[1].query().unwrap().receive_psn), (1000, 3));
    }
}

#[test]
fn the_iterator_of_a_list_may_post_to_the_same_queue() {
    let Pair { client, server } = &Pair::new();
    let send = |id| SendWork::send(Memory::default()).id(id);
    server.qp.post_receives((0..4).map(|_| ReceiveWork::new(Memory::default()))).unwrap();
    let each_after_another = [1, 3].into_iter().map(|id| {
        client.qp.post_send(send(id - 1)).unwrap();
        send(id)
    });
    client.qp.post_sends(each_after_another).unwrap();
    assert_eq!([(); 4].map(|()| client.next().id()), [0, 1, 2, 3]);
}

#[test]
fn queues_that_take_the_memory_of_dropped_ones_start_empty() {
    let provider = Provider::open().unwrap();
    let pd = provider.devices().unwrap()[0].create_pd().unwrap();
    let init = QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::empty());
    // More than fill the blocks that are kept.
    for round in 0..3 {
        let use_new_queues = |id| {
            let cq = pd.device().create_cq(4).unwrap();
            let qp = pd.create_qp(&QpConfig::new(&cq).context(id)).unwrap();
            let mut polled = <[Completion; 4]>::default();
            assert_eq!((qp.state(), cq.poll(&mut polled).unwrap()), (QpState::Reset, 0));
            qp.modify(&init).unwrap();
            qp.post_receives([0, 1].map(|_| ReceiveWork::new(Memory::default()).id(round)))
                .unwrap();
            qp.modify(&QpChange::to(QpState::Error)).unwrap();
            assert_eq!(cq.wait(&mut polled[..1], WAIT).unwrap(), 1);
            assert_eq!((polled[0].qp_context(), polled[0].id()), (id, round));
            qp
        };
        drop((0..200).map(use_new_queues).collect::<Vec<_>>());
    }
}

#[test]
fn a_long_list_goes_in_order_and_stops_at_what_is_refused() {
    let Pair { client, .. } = &Pair::with(128, |config| config.send_depth(64));
    let mut works = (0..50).map(|id| match id {
        37 => SendWork::send(Memory::inline(&[0; 81])).id(id),
        _ => keep_alive().id(id),
    });
    assert_eq!(kind_of(client.qp.post_sends(&mut works)), ErrorKind::LimitExceeded);
    assert_eq!(client.qp.send_room(), 64 - 37);
    let has_room = || (client.qp.send_room() > 15).then(|| works.next()).flatten();
    client.qp.post_sends(std::iter::from_fn(has_room)).unwrap();
    assert!((0..50).filter(|id| *id != 37).all(|id| client.next().id() == id));
}

#[test]
fn receives_that_are_posted_after_the_peer_has_gone_are_flushed_too() {
    let Pair { client, server } = Pair::new();
    server.post_receive(8);
    let woken = server.cq.start_notify(NotifyOn::Solicited).unwrap();
    drop(client);
    woken.wait(WAIT).unwrap();
    assert!(server.next().result().unwrap_err().is_disconnect());
    server.post_receive(5);
    let mut late = server.next();
    assert_eq!(
        (late.status(), late.kind()),
        (WorkStatus::Flushed, winverbs::CompletionKind::Receive)
    );
    assert_eq!(late.take_buffer().unwrap().capacity(), 5);
}

#[test]
fn the_completions_of_a_dropped_queue_pair_never_free_the_buffers_of_the_next() {
    let pd = Provider::open().unwrap().devices().unwrap()[0].create_pd().unwrap();
    let cq = pd.device().create_cq(16).unwrap();
    let with_a_receive = || {
        let qp = pd.create_qp(&QpConfig::new(&cq)).unwrap();
        qp.modify(&QpChange::to(QpState::Init).port(1).pkey_index(0).access(Access::empty()))
            .unwrap();
        qp.post_receive(ReceiveWork::new(pd.create_buffer(8).unwrap())).unwrap();
        qp
    };
    let (first, flushed) = (with_a_receive(), cq.start_notify(NotifyOn::Completion).unwrap());
    fail(&first);
    flushed.wait(WAIT).unwrap();
    drop(first);
    let _next = [with_a_receive(), with_a_receive()];
    assert_eq!(cq.poll(&mut blanks()).unwrap(), 0);
}
