//! Data crosses whole, and failures say what they are.

use winverbs::{
    Access, CompletionKind, ErrorKind, Memory, QpState, ReceiveWork, RemoteMemory, SendWork,
    WorkStatus,
};
use winverbs_scenarios::{Pair, WAIT, kind_of, pattern};

#[test]
fn every_operation_arrives_whole_around_each_multiple_of_the_mtu() {
    let Pair { client, server } = &Pair::new();
    let mtu = usize::from(client.qp.query().unwrap().mtu);
    let sizes = [1, 2, 15, 16, 300].into_iter().flat_map(|k| [k * mtu - 1, k * mtu, k * mtu + 1]);
    for size in sizes.chain([0, 1]) {
        let (data, mut buffer) = (pattern(size), client.pd.create_buffer(size).unwrap());
        buffer.fill_from(&data).unwrap();

        server.post_receive(size + 1);
        client.qp.post_send(SendWork::send(buffer).immediate(7)).unwrap();
        let mut received = server.next();
        assert_eq!((received.result().unwrap(), received.immediate()), (size, Some(7)));
        assert_eq!((received.has_routing_header(), received.invalidated_key()), (false, None));
        assert!(*received.take_buffer().unwrap() == *data, "send of {size}");

        let region = server.pd.create_region(size + 1, Access::all()).unwrap();
        server.post_receive(0);
        let write = SendWork::write(client.next().take_buffer().unwrap(), region.remote());
        client.qp.post_send(write.immediate(8)).unwrap();
        let received = server.next();
        assert_eq!(
            (received.kind(), received.immediate()),
            (CompletionKind::ReceiveWrite, Some(8))
        );
        assert_eq!(received.result().unwrap(), size);
        client.next().result().unwrap();

        let into = client.pd.create_buffer(size + 1).unwrap();
        client.qp.post_send(SendWork::read(into, region.remote())).unwrap();
        let fetched = client.next().take_buffer().unwrap();
        assert!(fetched[..size] == *data && fetched[size] == 0, "write and read of {size}");
    }
}

#[test]
fn a_message_is_gathered_and_scattered() {
    let Pair { client, server } =
        &Pair::with(64, |config| config.max_send_segments(3).max_receive_segments(3));
    let (data, region) = (pattern(9000), client.pd.create_region(9000, Access::empty()).unwrap());
    region.write(0, &data).unwrap();
    let pieces = [(0, 1), (1, 0), (1, 8999)].map(|(at, length)| region.slice(at, length).unwrap());
    server.qp.post_receive(ReceiveWork::new(server.pd.create_buffers(3, 5000).unwrap())).unwrap();
    client.qp.post_send(SendWork::send(pieces.to_vec())).unwrap();
    let buffers = server.next().take_buffers();
    assert_eq!(buffers.iter().map(|one| one.len()).collect::<Vec<_>>(), [5000, 4000, 0]);
    assert!([&*buffers[0], &*buffers[1]].concat() == data);
}

#[test]
fn the_peer_names_a_region_by_the_address_of_its_owners_choice() {
    let Pair { client, server } = &Pair::new();
    for start in [0, 4093] {
        let region = server.pd.create_region_at(start, 100, Access::REMOTE_WRITE).unwrap();
        let remote = RemoteMemory::from_bytes(region.remote().offset(96).to_bytes());
        assert_eq!(remote.address, start + 96);
        client.qp.post_send(SendWork::write(Memory::inline(b"last"), remote)).unwrap();
        client.next().result().unwrap();
        let mut end = [0; 5];
        region.read(95, &mut end).unwrap();
        assert_eq!(&end, b"\0last");
    }
}

#[test]
fn empty_reads_and_writes_need_no_region_and_take_one_sequence_number() {
    let Pair { client, server } = &Pair::new();
    let before = server.qp.query().unwrap().receive_psn;
    for work in [SendWork::write, SendWork::read] {
        client.qp.post_send(work(Memory::default(), RemoteMemory::default())).unwrap();
        assert_eq!(client.next().result().unwrap(), 0);
    }
    assert_eq!(server.qp.query().unwrap().receive_psn, (before + 2) & 0xFF_FFFF);
}

#[test]
fn inline_data_is_copied_before_the_call_returns() {
    let Pair { client, server } = &Pair::new();
    let mut data = *b"first";
    client.post_inline(&data);
    data.copy_from_slice(b"later");
    // Only now can the send succeed, by a retransmission.
    server.post_receive(8);
    assert_eq!(*server.next().take_buffer().unwrap(), *b"first");
    assert_eq!(
        kind_of(client.qp.post_send(SendWork::send(Memory::inline(&[0; 81])))),
        ErrorKind::LimitExceeded
    );
}

#[test]
fn a_write_lands_last_byte_last_while_its_target_makes_no_call() {
    const SIZE: usize = 300_000;
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(SIZE, Access::REMOTE_WRITE).unwrap();
    let (mut buffer, mut seen) = (client.pd.create_buffer(SIZE).unwrap(), vec![0; SIZE]);
    for round in 1..=20 {
        buffer.fill(round);
        client.qp.post_send(SendWork::write(buffer, region.remote())).unwrap();
        let start = std::time::Instant::now();
        while region.watch(SIZE - 1).unwrap() != round {
            assert!(start.elapsed() < WAIT);
        }
        region.read(0, &mut seen).unwrap();
        assert!(seen.iter().all(|byte| *byte == round));
        buffer = client.next().take_buffer().unwrap();
    }
}

#[test]
fn access_past_a_region_or_its_rights_fails_and_changes_nothing() {
    let attempts = [(Access::all(), 93, 0), (Access::REMOTE_READ, 0, 0), (Access::all(), 0, 1)];
    for (access, offset, key_error) in attempts {
        let Pair { client, server } = &Pair::new();
        let region = server.pd.create_region(100, access).unwrap();
        let mut remote = region.remote().offset(offset);
        remote.key ^= key_error;
        client.qp.post_send(SendWork::write(Memory::inline(&[1; 8]), remote)).unwrap();
        let error = client.next().result().unwrap_err();
        assert_eq!(error.work_status(), Some(WorkStatus::RemoteAccess));
        assert_eq!(error.to_string(), "cannot write: the peer refused access to its memory");
        let mut contents = [9; 100];
        region.read(0, &mut contents).unwrap();
        assert_eq!((contents, client.qp.state()), ([0; 100], QpState::Error));
    }
}

#[test]
fn a_dropped_region_is_out_of_reach() {
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(8, Access::all()).unwrap();
    let write = || SendWork::write(Memory::inline(&[1; 8]), region.remote());
    let (first, second) = (write(), write());
    client.qp.post_send(first).unwrap();
    client.next().result().unwrap();
    drop(region);
    client.qp.post_send(second).unwrap();
    assert_eq!(client.next().status(), WorkStatus::RemoteAccess);
}

#[test]
fn a_message_too_long_for_its_receive_fails_on_both_sides() {
    let Pair { client, server } = &Pair::new();
    server.post_receive(4);
    client.post_inline(b"12345");
    let statuses = [server.next().status(), client.next().status()];
    assert!(!statuses.contains(&WorkStatus::Success));
    winverbs_scenarios::skip_on_devices!("Soft-RoCE gives other causes");
    assert_eq!(statuses, [WorkStatus::LocalLength, WorkStatus::RemoteInvalidRequest]);
}

#[test]
fn threads_on_their_own_connections_do_not_disturb_each_other() {
    std::thread::scope(|scope| {
        for thread in 0..4_u8 {
            scope.spawn(move || {
                let Pair { client, server } = &Pair::new();
                for round in 0..200_u8 {
                    server.post_receive(2);
                    client.post_inline(&[thread, round]);
                    assert_eq!(*server.next().take_buffer().unwrap(), [thread, round]);
                    client.next().result().unwrap();
                }
            });
        }
    });
}

#[test]
fn atomics_change_a_word_and_return_what_it_held() {
    let Pair { client, server } = &Pair::new();
    let region = server.pd.create_region(16, Access::REMOTE_ATOMIC).unwrap();
    let (word, old) = (region.remote().offset(8), || client.pd.create_buffer(8).unwrap());
    let works = [
        SendWork::fetch_add(old(), word, 5),
        SendWork::compare_swap(old(), word, 4, 100),
        SendWork::compare_swap(old(), word, 5, u64::MAX),
        SendWork::fetch_add(old(), word, 3),
    ];
    client.qp.post_sends(works).unwrap();
    let (add, swap) = (CompletionKind::FetchAdd, CompletionKind::CompareSwap);
    for (kind, held) in [(add, 0), (swap, 5), (swap, 5), (add, u64::MAX)] {
        let mut done = client.next();
        assert_eq!((done.kind(), done.result().unwrap()), (kind, 8));
        assert_eq!(*done.take_buffer().unwrap(), held.to_ne_bytes());
    }
    let mut contents = [0; 16];
    region.read(0, &mut contents).unwrap();
    assert_eq!(contents[..], [[0; 8], 2_u64.to_ne_bytes()].concat());
}

#[test]
fn the_most_inline_data_is_taken_whatever_the_device_takes_itself() {
    let most = winverbs::Provider::open().unwrap().limits().inline_bytes;
    let Pair { client, server } = &Pair::with(64, |config| config.max_inline(most));
    let data = pattern(most + 20);
    // Each of the queue's entries is used several times, by short and by long messages.
    for round in 0..5 {
        let messages = [most, 3, most - 1, most]
            .into_iter()
            .zip(4 * round..)
            .map(|(length, at)| &data[at..][..length]);
        client
            .qp
            .post_sends(messages.clone().map(|it| SendWork::send(Memory::inline(it))))
            .unwrap();
        for message in messages {
            server.post_receive(most);
            assert!(*server.next().take_buffer().unwrap() == *message);
            assert_eq!(client.next().result().unwrap(), message.len());
        }
    }
}

#[test]
fn a_completion_becomes_its_buffer_only_if_it_has_one_and_has_succeeded() {
    let Pair { client, server } = &Pair::new();
    let region = server.pd.region_from(b"value", Access::REMOTE_READ).unwrap();
    let name = [&region.remote().to_bytes()[..], b"and more"].concat();
    assert_eq!(kind_of(RemoteMemory::parse(&name[..11])), ErrorKind::InvalidInput);
    let read = |offset| {
        let (into, from) =
            (client.pd.buffer_from(b"?????").unwrap(), RemoteMemory::parse(&name).unwrap());
        client.qp.post_send(SendWork::read(into, from.offset(offset))).unwrap();
        client.next().into_buffer()
    };
    assert_eq!(*read(0).unwrap(), *b"value");
    client.qp.post_send(SendWork::write(Memory::default(), RemoteMemory::default())).unwrap();
    assert_eq!(kind_of(client.next().into_buffer()), ErrorKind::InvalidState);
    assert_eq!(read(1).unwrap_err().work_status(), Some(WorkStatus::RemoteAccess));
}
