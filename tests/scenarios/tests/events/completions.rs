//! Completion channels, and a device's asynchronous events.

use std::time::Duration;

use winverbs::{
    Completion, CompletionChannel, DeviceEventKind as Kind, ErrorKind, Memory, NotifyOn, Provider,
    QpConfig, ReceiveWork, SendWork,
};
use winverbs_scenarios::{Pair, Side, WAIT, kind_of, loopback};

use crate::rig::{assert_quiet, assert_waits_for, is_ready_within, next};

fn channel_of(side: &Side) -> CompletionChannel {
    side.pd.device().create_completion_channel().unwrap()
}

/// Returns once the message has completed at both ends, and leaves the server's completion unpolled.
fn deliver(pair: &Pair, adjust: fn(SendWork<'_>) -> SendWork<'_>) {
    pair.server.post_receive(8);
    pair.client.qp.post_send(adjust(SendWork::send(Memory::inline(b"x")))).unwrap();
    pair.client.next().result().unwrap();
}

#[test]
fn one_channel_names_each_queue_once_for_each_arming() {
    let pairs = [Pair::new(), Pair::new(), Pair::new()];
    let channel = channel_of(&pairs[0].server);
    let watches = [0, 1, 2].map(|index| channel.watch(&pairs[index].server.cq, index as u64));
    for index in [2, 0, 1, 2] {
        (0..3).for_each(|_| watches[index].arm(NotifyOn::Completion).unwrap());
        assert!(!is_ready_within(&channel, Duration::ZERO));
        deliver(&pairs[index], |work| work);
        assert_eq!(next(&channel).context(), index as u64);
        deliver(&pairs[index], |work| work);
        assert_quiet(&channel);
    }
}

#[test]
fn a_solicited_arming_skips_other_messages_until_it_is_widened() {
    let pair = Pair::new();
    let channel = channel_of(&pair.server);
    let watch = channel.watch(&pair.server.cq, 0);
    watch.arm(NotifyOn::Solicited).unwrap();
    deliver(&pair, |work| work);
    assert_quiet(&channel);
    deliver(&pair, |work| work.solicited());
    next(&channel);
    for on in [NotifyOn::Solicited, NotifyOn::Completion, NotifyOn::Solicited] {
        watch.arm(on).unwrap();
    }
    deliver(&pair, |work| work);
    next(&channel);
    assert_quiet(&channel);
}

#[test]
fn a_dropped_watch_withdraws_its_event_and_a_closing_one_waits_for_those_that_were_kept() {
    let pair = Pair::new();
    let channel = channel_of(&pair.server);
    let raise = |watch: &winverbs::CqWatch| {
        watch.arm(NotifyOn::Completion).unwrap();
        deliver(&pair, |work| work);
        assert!(is_ready_within(&channel, WAIT));
    };
    raise(&channel.watch(&pair.server.cq, 0));
    assert_quiet(&channel);

    let watch = channel.watch(&pair.server.cq, 0);
    for _ in 0..3 {
        raise(&watch);
        next(&channel).keep();
    }
    watch.acknowledge(2);
    assert_waits_for(|| watch.close_and_wait("the queue"), || watch.acknowledge(1));
    assert_eq!(kind_of(watch.arm(NotifyOn::Completion)), ErrorKind::Cancelled);

    // An event that is merely held stops no drop.
    let watch = channel.watch(&pair.server.cq, 7);
    raise(&watch);
    let event = next(&channel);
    drop((watch, pair, channel));
    assert_eq!(event.context(), 7);
}

#[test]
fn an_overrun_is_an_event_and_wakes_the_queues_channel_once() {
    winverbs_scenarios::skip_on_devices!("a device's queue may hold more than its depth");
    let pair = Pair::with(2, |config| config);
    let (events, completions) =
        (pair.server.pd.device().create_event_channel().unwrap(), channel_of(&pair.server));
    let (_watch, armed) =
        (events.watch_cq(&pair.server.cq, 9).unwrap(), completions.watch(&pair.server.cq, 0));
    armed.arm(NotifyOn::Solicited).unwrap();
    (0..2).for_each(|_| deliver(&pair, |work| work));
    pair.server.post_receive(8);
    pair.client.post_inline(b"x");
    let event = std::iter::repeat_with(|| next(&events)).find(|event| event.port() == 0).unwrap();
    assert_eq!((event.kind(), event.context()), (Kind::CqError, 9));
    next(&completions);
    assert_eq!(kind_of(armed.arm(NotifyOn::Completion)), ErrorKind::Overrun);
    assert_eq!(pair.server.cq.poll(&mut <[Completion; 4]>::default()).unwrap(), 2);
    assert_quiet(&completions);
}

#[test]
fn a_shared_queues_limit_is_one_event_and_the_peer_knows_of_the_queue() {
    let provider = Provider::open().unwrap();
    let (listener, device) =
        (provider.listen(loopback()).unwrap(), provider.devices().unwrap().remove(0));
    let (pd, events) = (device.create_pd().unwrap(), device.create_event_channel().unwrap());
    let srq = pd.create_srq(4, 1).unwrap();
    let pair =
        Pair::through(&listener, provider.resolve(listener.local_address()).unwrap(), |endpoint| {
            let cq = device.create_cq(16).unwrap();
            let qp = endpoint.create_qp(&pd, &QpConfig::new(&cq).shared_receives(&srq)).unwrap();
            Side { qp, endpoint, cq, pd: pd.clone() }
        });
    assert!(pair.client.endpoint.peer().unwrap().has_shared_receives);
    for buffer in pd.create_buffers(4, 8).unwrap() {
        srq.post_receive(ReceiveWork::new(buffer)).unwrap();
    }
    let watch = events.watch_srq(&srq, 3);
    [4, 3].into_iter().for_each(|limit| watch.arm(limit).unwrap());
    (0..4).for_each(|_| pair.client.post_inline(b"x"));
    (0..4).for_each(|_| drop(pair.server.next()));
    let mut of_queues = std::iter::repeat_with(|| next(&events)).filter(|event| event.port() == 0);
    assert_eq!(
        of_queues.next().map(|event| (event.kind(), event.context())),
        Some((Kind::SrqLimit, 3))
    );
    assert!(std::iter::from_fn(|| events.try_take().unwrap()).all(|event| event.port() != 0));
}

#[test]
fn each_device_channel_sees_each_change_of_the_partition_table() {
    winverbs_scenarios::skip_on_devices!("a program cannot change a device's partition table");
    let device = Provider::open().unwrap().devices().unwrap().remove(0);
    let channels = [0, 1].map(|_| device.create_event_channel().unwrap());
    for pkey in [0x8077, 0] {
        device.set_pkey(1, 77, pkey).unwrap();
        for event in channels.iter().map(next) {
            assert_eq!((event.kind(), event.port()), (Kind::PkeyChange, 1));
        }
    }
}

#[test]
fn a_write_with_a_wrong_key_is_an_event_of_the_queue_pair_that_refused_it() {
    winverbs_scenarios::skip_on_devices!("Soft-RoCE raises no event for a refused access");
    let pair = Pair::new();
    let events = pair.server.pd.device().create_event_channel().unwrap();
    let _watch = events.watch_qp(&pair.server.qp, 4).unwrap();
    let nowhere = winverbs::RemoteMemory::from_bytes([9; 12]);
    pair.client.qp.post_send(SendWork::write(Memory::inline(b"x"), nowhere)).unwrap();
    let event = std::iter::repeat_with(|| next(&events)).find(|event| event.port() == 0).unwrap();
    assert_eq!((event.kind(), event.context()), (Kind::QpAccessError, 4));
}

#[test]
fn an_arming_outlives_the_thread_that_made_it() {
    let pair = Pair::new();
    let channel = channel_of(&pair.server);
    let watch = channel.watch(&pair.server.cq, 0);
    std::thread::scope(|scope| scope.spawn(|| watch.arm(NotifyOn::Completion)).join())
        .unwrap()
        .unwrap();
    deliver(&pair, |work| work);
    next(&channel);
}
